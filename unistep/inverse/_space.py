"""The entries that may move, and how far: `mask` and `bounds`. A search sees only those entries."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, NonFiniteError, type_name
from unistep.backends._interface.tensors import Array
from unistep.inverse._unknowns import Leaf, Unknowns

_BOUNDS_FORM = "bounds must be (lower, upper), each None, a number, an array of x0's shape or a nest like x0"


class Space:
    def __init__(self, unknowns: Unknowns, mask: Any, bounds: Any) -> None:
        self._unknowns = unknowns
        is_all_free = mask is None and not any(leaf.is_held for leaf in unknowns.leaves)
        self.free: Array | slice = slice(None) if is_all_free else _free(unknowns, mask)
        self.bounds: tuple[Array, Array] | None = None
        if bounds is not None:
            if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
                length = f" of length {len(bounds)}" if isinstance(bounds, tuple | list) else ""
                raise InvalidTypeError(f"{_BOUNDS_FORM}, not a {type_name(bounds)}{length}.")
            lower, upper = (_bound(unknowns, side, bounds[side])[self.free] for side in (0, 1))
            if (wrong := ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)).any():
                raise InvalidValueError(
                    f"bounds leave no value for {self._describe(wrong)}: a bound is NaN, or the lower is above the "
                    "upper once both are rounded inwards to its type."
                )
            self.bounds = lower, upper

    def start(self) -> Array:
        free = self._unknowns.start[self.free]
        if (wrong := ~np.isfinite(free)).any():
            raise NonFiniteError(f"x0 is not finite in {self._describe(wrong)}. Replace them, or mask them.")
        return self.clip(free.copy())

    def whole(self, free: Array) -> Array:
        """With the masked entries, as `x0` has them."""
        if isinstance(self.free, slice):
            return free
        vector = self._unknowns.start.copy()
        vector[self.free] = free
        return vector

    def clip(self, x: Array) -> Array:
        return x if self.bounds is None else np.clip(x, *self.bounds)

    def projected(self, x: Array, gradient: Array) -> Array:
        """The gradient, cut to the room that there is against it, as L-BFGS-B measures it."""
        return gradient if self.bounds is None else np.clip(gradient, x - self.bounds[1], x - self.bounds[0])

    def unblocked(self, x: Array, gradient: Array) -> Array:
        """The gradient, without the entries that press on a bound."""
        return gradient if self.bounds is None else np.where(self.projected(x, gradient) == 0, 0.0, gradient)

    def fingerprints(self) -> dict[str, object]:
        arrays = {"mask": [] if isinstance(self.free, slice) else [self.free], "bounds": self.bounds or []}
        return {name: [hashlib.blake2b(array.tobytes()).digest() for array in each] for name, each in arrays.items()}

    def _describe(self, wrong: Array) -> str:
        first = np.arange(self._unknowns.size)[self.free][wrong][0]
        return f"{wrong.sum()} of its entries, the first in {self._unknowns.name_at(first)!r}"


def _free(unknowns: Unknowns, mask: Any) -> Array:
    free = np.ones(unknowns.size, bool)
    for leaf in unknowns.leaves:
        free[leaf.place] = not leaf.is_held
    for leaf, part in unknowns.spread("mask", mask):
        array = _array(unknowns, "mask", leaf, part)
        if not ((array == 0) | (array == 1)).all():
            raise InvalidValueError(
                f"The mask of {leaf.name!r} must hold only True or 1, where x may move, and False or 0. "
                "To weight entries, do so in the loss."
            )
        free[leaf.place] &= np.repeat(np.broadcast_to(array != 0, leaf.shape), 1 + leaf.is_complex)
    if not free.any():
        raise InvalidValueError(
            "Every weight of x0 has a learning rate of 0, so nothing can move."
            if mask is None
            else "mask lets nothing move. It must be True where x may change."
        )
    return np.flatnonzero(free)


def _bound(unknowns: Unknowns, side: int, given: Any) -> Array:
    label, outwards = (("the lower bound", -np.inf), ("the upper bound", np.inf))[side]
    vector = np.full(unknowns.size, outwards)
    for leaf, part in unknowns.spread(label.capitalize(), given):
        if isinstance(part, tuple | list):
            raise InvalidTypeError(f"{_BOUNDS_FORM}. SciPy's pair for each entry is not taken: pass two arrays.")
        array = _array(unknowns, label, leaf, part)
        if (array.dtype.kind == "c") != leaf.is_complex:
            raise InvalidTypeError(
                f"{leaf.name!r} is {leaf.dtype}, and {label} is {array.dtype}. A complex x takes complex bounds, such "
                "as -1-1j, which limit the real and the imaginary part; a real x takes real ones."
            )
        earlier = vector[leaf.place].copy()  # A weight that networks share keeps the bounds of them all.
        leaf.within(vector)[...] = array
        # The user gets x in its own type, where the nearest number to a bound can be beyond it.
        exact = vector[leaf.place]
        with np.errstate(over="ignore"):
            near = exact.astype(leaf.real_type)
        is_beyond = near > exact if side else near < exact
        exact[...] = np.where(is_beyond, np.nextafter(near, near.dtype.type(-outwards)), near)
        (np.minimum if side else np.maximum)(exact, earlier, out=exact)
    return vector


def _array(unknowns: Unknowns, label: str, leaf: Leaf, part: Any) -> Array:
    tensors = unknowns.backend.tensors
    try:
        array = tensors.to_numpy(part) if tensors.owns(part) else np.asarray(part)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise InvalidTypeError(f"For {leaf.name!r}, {label} must be a number or an array, not {type_name(part)}.")
    if array.shape not in ((), leaf.shape):
        raise InvalidValueError(
            f"{leaf.name!r} has shape {leaf.shape}, but {label} has {array.shape}. Nothing is broadcast but a single "
            "number: use np.broadcast_to."
        )
    return array
