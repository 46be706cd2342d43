import functools
import itertools

import paddle
from paddle import nn

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.whole.shapes import CLASSES, DEPTH, HEADS, LENGTH, MLP_WIDTHS, VOCABULARY, WIDTH, Loop

tensor, loss_fn = paddle.to_tensor, nn.functional.cross_entropy


def _mlp():
    paddle.seed(0)
    first, second, last = itertools.starmap(nn.Linear, itertools.pairwise(MLP_WIDTHS))
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), last)


def _cnn():
    paddle.seed(0)
    maps = [nn.Conv2D(1, 16, 3, 2, 1), nn.GELU(), nn.Conv2D(16, 32, 3, 2, 1), nn.GELU(), nn.Flatten()]
    return nn.Sequential(*maps, nn.Linear(7 * 7 * 32, 128), nn.GELU(), nn.Linear(128, CLASSES))


class _Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        # The gradient of the keys' bias is rounding noise, on which no two optimizers agree.
        options = {"dropout": 0.0, "activation": "gelu", "normalize_before": True, "bias_attr": [False, None]}
        self.blocks = nn.LayerList(nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.mask = paddle.triu(paddle.full([LENGTH, LENGTH], -1e9), 1)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight
        for block in self.blocks:
            x = block(x, self.mask)
        return self.head(self.norm(x)).flatten(0, 1)


def weights(model):
    return [weight.numpy() for weight in model.parameters()]


def _loop(kind, model, **options):
    optimizer = kind(LR, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(CLIP_NORM), **options)

    def step(data, labels):
        loss = loss_fn(model(data), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=not options.get("use_multi_tensor"))
        return loss.item()

    return step


MODELS = {"MLP": _mlp, "CNN": _cnn, "Transformer": _Transformer}
LOOPS = [
    Loop("AdamW", functools.partial(_loop, paddle.optimizer.AdamW, weight_decay=WEIGHT_DECAY)),
    # Paddle's AdamW has no multi-tensor form. Its Adam does less work, which can only favour it.
    Loop("Adam(use_multi_tensor=True)", functools.partial(_loop, paddle.optimizer.Adam, use_multi_tensor=True), False),
]
