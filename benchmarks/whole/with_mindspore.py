import itertools

import mindspore
from mindspore import nn, ops

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.whole.shapes import CLASSES, DEPTH, HEADS, LENGTH, MLP_WIDTHS, VOCABULARY, WIDTH, Loop

ops.ones(2) * 2  # Under NumPy 2, some operations fail if they are the first to run.
loss_fn = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")


def tensor(array):
    return mindspore.Tensor(array.astype("int32") if array.dtype.kind == "i" else array)


def _mlp():
    mindspore.set_seed(0)
    first, second, last = itertools.starmap(nn.Dense, itertools.pairwise(MLP_WIDTHS))
    return nn.SequentialCell(first, nn.GELU(), second, nn.GELU(), last)


def _cnn():
    mindspore.set_seed(0)
    first, second = (nn.Conv2d(*channels, 3, 2, "pad", 1, has_bias=True) for channels in ((1, 16), (16, 32)))
    head = [nn.Flatten(), nn.Dense(7 * 7 * 32, 128), nn.GELU(), nn.Dense(128, CLASSES)]
    return nn.SequentialCell(first, nn.GELU(), second, nn.GELU(), *head)


class _Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm((WIDTH,)), nn.LayerNorm((WIDTH,))
        self.into, self.out = nn.Dense(WIDTH, 3 * WIDTH, has_bias=False), nn.Dense(WIDTH, WIDTH, has_bias=False)
        self.up, self.down = nn.Dense(WIDTH, 4 * WIDTH), nn.Dense(4 * WIDTH, WIDTH)

    def construct(self, x, mask):
        heads = self.into(self.first_norm(x)).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)
        queries, keys, values = ops.unstack(heads)
        scores = ops.matmul(queries, keys.transpose(0, 1, 3, 2)) * (WIDTH // HEADS) ** -0.5
        mixed = ops.matmul(ops.softmax(scores + mask), values)
        x = x + self.out(mixed.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.down(ops.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class _Transformer(nn.Cell):
    def __init__(self):
        super().__init__()
        mindspore.set_seed(0)
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.CellList([_Block() for _ in range(DEPTH)])
        self.norm, self.head = nn.LayerNorm((WIDTH,)), nn.Dense(WIDTH, VOCABULARY)
        self.mask = ops.triu(ops.ones((LENGTH, LENGTH)), 1) * -1e9

    def construct(self, tokens):
        x = self.tokens(tokens) + self.places.embedding_table
        for block in self.blocks:
            x = block(x, self.mask)
        return self.head(self.norm(x)).reshape(-1, VOCABULARY)


def weights(model):
    return [weight.asnumpy() for weight in model.trainable_params()]


def _loop(model, wrap):
    optimizer = nn.AdamWeightDecay(model.set_train().trainable_params(), LR, weight_decay=WEIGHT_DECAY)

    def forward(data, labels):
        return loss_fn(model(data), labels)

    differentiate = mindspore.value_and_grad(forward, None, optimizer.parameters)

    @wrap
    def step(data, labels):
        loss, grads = differentiate(data, labels)
        optimizer(ops.clip_by_global_norm(grads, CLIP_NORM))
        return loss

    def waiting(data, labels):
        loss = step(data, labels).asnumpy()
        optimizer.parameters[-1].data_ptr()  # The update may still be queued, and this waits for it.
        return loss

    return waiting


MODELS = {"MLP": _mlp, "CNN": _cnn, "Transformer": _Transformer}
# AdamWeightDecay has no bias correction.
LOOPS = [
    Loop("AdamWeightDecay, eager", lambda model: _loop(model, lambda function: function), same_maths=False),
    Loop("mindspore.jit", lambda model: _loop(model, mindspore.jit), same_maths=False),
]
