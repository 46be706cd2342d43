"""Three Flax models, each with a function that makes its batch."""

import jax.numpy as jnp
from flax import nnx

CLASSES, VOCABULARY, WIDTH, LENGTH, DEPTH = 10, 1000, 128, 32, 4


def mlp():
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(*sizes, rngs=rngs) for sizes in ((784, 256), (256, 256), (256, CLASSES))]
    return nnx.Sequential(layers[0], nnx.gelu, layers[1], nnx.gelu, layers[2])


class Convolutional(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(1, 16, (3, 3), strides=2, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 32, 128, rngs=rngs)
        self.head = nnx.Linear(128, CLASSES, rngs=rngs)

    def __call__(self, images):
        maps = nnx.gelu(self.second(nnx.gelu(self.first(images))))
        return self.head(nnx.gelu(self.hidden(maps.reshape(len(maps), -1))))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.first_norm, self.second_norm = (nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        # The gradient of the keys' bias is rounding noise, on which no two optimizers agree.
        self.attention = nnx.MultiHeadAttention(4, WIDTH, use_bias=False, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.first_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.second_norm(x))))


class Transformer(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tokens, self.places = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(DEPTH)])
        self.norm, self.head = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        x, mask = self.tokens(tokens) + self.places(jnp.arange(LENGTH)), nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def _labelled(*shape):
    return lambda random: (
        jnp.array(random.normal(size=shape), "float32"),
        jnp.array(random.integers(CLASSES, size=shape[0]), "int32"),
    )


def _text(random):
    tokens = jnp.array(random.integers(VOCABULARY, size=(4, LENGTH + 1)), "int32")
    return tokens[:, :-1], tokens[:, 1:]


MODELS = {
    "MLP": (mlp, _labelled(32, 784)),
    "CNN": (Convolutional, _labelled(32, 28, 28, 1)),
    "Transformer": (Transformer, _text),
}
