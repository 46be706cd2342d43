"""The rounding of bfloat16 state, written out again in NumPy. A resumed run relies on it, so it must never change."""

import hashlib

import numpy as np

from unistep import maths
from unistep.optimizers import Optimizer
from unistep.optimizers._base import core_of

NAMES = ("first", "second", "third")
LARGEST = float(np.array(0x7F7F0000, "uint32").view("float32"))
_WORD, _GOLDEN = 2**32, 0x9E3779B9


class Keep(Optimizer):
    """Each entry of its state is the last gradient."""

    def init(self, weight, state):
        for name in NAMES:
            setattr(state, name, maths.zeros_like(weight))

    def update(self, weight, grad, state):
        for name in NAMES:
            setattr(state, name, grad)
        return weight


def keep(**options):
    return Keep(state_dtype="bfloat16", **{"on_nonfinite": "ignore", **options})


def _hashed(word):
    word = (word ^ word // 65536) * 0x7FEB352D % _WORD
    word = (word ^ word // 32768) * 0x846CA68B % _WORD
    return word ^ word // 65536


def noise(shape, entry, count, position=0, seed=0):
    """From 0 to 65,535, for a weight of this shape in torch's layout."""
    salt = int.from_bytes(hashlib.sha256(f"{seed} {entry // 2}".encode()).digest()[:4], "little")
    key = _hashed((count * _GOLDEN + salt) % _WORD)
    indices = np.arange(np.prod(shape, dtype=int), dtype="uint64")
    word = _hashed(((indices + position * _GOLDEN % _WORD) % _WORD * _GOLDEN + key) % _WORD)
    return (word % 65536 if entry % 2 else word // 65536).reshape(shape)


def expected(values, count, position=0, seed=0):
    """Each entry of `Keep`. A value goes away from zero if its share of the gap and the noise add up to a whole."""
    with np.errstate(all="ignore"):
        values = np.asarray(values, "float32").astype(float)
        gap = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 8, -133))
        sizes = (np.floor(abs(values) / gap + noise(values.shape, e, count, position, seed) / 65536) for e in range(3))
        found = [
            np.where(np.isfinite(values), np.copysign(np.minimum(s * gap, LARGEST), values), values) for s in sizes
        ]
    return dict(zip(NAMES, (each.astype("float32") for each in found), strict=True))


def awkward(size, seed=0):
    """Every kind of float32: random bits, after zeros, infinities, the largest numbers and NaNs that a carry spoils."""
    bits = np.random.default_rng(seed).integers(0, _WORD, size, "uint32")
    edges = np.array([0, 1, 0x7FFFFF, 0x7F7EFFFF, 0x7F7F0000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF], "uint32")
    bits[:18] = np.concatenate([edges, edges | 0x80000000])
    return bits.view("float32")


def draw(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def states(optimizer):
    return [saved["state"] for saved in optimizer.state_dict()["weights"].values()]


def assert_same(found, wanted):
    """Bit for bit, but for which NaN it is."""
    assert found.keys() == wanted.keys()
    for name in wanted:
        a, b = (np.where(np.isnan(each[name]), np.float32("nan"), each[name]) for each in (found, wanted))
        np.testing.assert_array_equal(a.view("uint32"), b.view("uint32"), name, strict=True)


def is_bfloat16(array):
    return not (np.asarray(array).view("uint32") % 65536).any()


def held_bytes(optimizer):
    """Of the tensors that the optimizer really holds."""
    core = core_of(optimizer)
    entries = (entry for parameter in core.parameters for entry in parameter.state.values())
    return sum((e if isinstance(e, np.ndarray) else core.backend.tensors.to_numpy(e)).nbytes for e in entries)
