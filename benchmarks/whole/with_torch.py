import functools
import itertools

import torch
from torch import nn

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.whole.shapes import CLASSES, DEPTH, HEADS, LENGTH, MLP_WIDTHS, VOCABULARY, WIDTH, Loop

tensor, loss_fn = torch.tensor, nn.functional.cross_entropy


def _mlp():
    torch.manual_seed(0)
    first, second, last = itertools.starmap(nn.Linear, itertools.pairwise(MLP_WIDTHS))
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), last)


def _cnn():
    torch.manual_seed(0)
    maps = [nn.Conv2d(1, 16, 3, 2, 1), nn.GELU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GELU(), nn.Flatten()]
    return nn.Sequential(*maps, nn.Linear(7 * 7 * 32, 128), nn.GELU(), nn.Linear(128, CLASSES))


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        # The gradient of the keys' bias is rounding noise, on which no two optimizers agree.
        self.into, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.into(self.first_norm(x)).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.rest = nn.Sequential(*(_Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens):
        return self.rest(self.tokens(tokens) + self.places.weight).flatten(0, 1)


def weights(model):
    return [weight.detach().numpy() for weight in model.parameters()]


def _loop(model, fastest):
    listed = list(model.parameters())
    optimizer = torch.optim.AdamW(listed, LR, weight_decay=WEIGHT_DECAY, fused=fastest or None)

    def step(data, labels):
        optimizer.zero_grad()
        loss = loss_fn(model(data), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(listed, CLIP_NORM, foreach=fastest or None)
        optimizer.step()
        return loss.item()

    return step


MODELS = {"MLP": _mlp, "CNN": _cnn, "Transformer": _Transformer}
LOOPS = [
    Loop("AdamW", functools.partial(_loop, fastest=False)),
    Loop("AdamW(fused=True)", functools.partial(_loop, fastest=True)),
]
