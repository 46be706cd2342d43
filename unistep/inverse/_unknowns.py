"""`x0` as one float64 vector, its mapping to the user's tensors and networks, and the mask and bounds on it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import _networks
from unistep._utils import trees
from unistep._utils.errors import (
    InvalidTypeError,
    InvalidValueError,
    NonFiniteError,
    UnsupportedError,
    some,
    type_name,
    warn,
)
from unistep.backends import _registry
from unistep.backends._capabilities import attributes
from unistep.backends._capabilities.copies import copier_for
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.tensors import PART_TYPE, Array, Tensor
from unistep.backends._shared.weights import prefixed

_TYPES = ("float32", "float64", "complex64", "complex128")
_CONSTRAINED = "{} carries a constraint, which minimize cannot apply. Use bounds instead."
_BOUNDS_FORM = "bounds must be (lower, upper), each None, a number, an array of x0's shape or a nest like x0"


class Unknown(NamedTuple):
    """A tensor of `x0`, or a trainable weight of one of its networks."""

    info: WeightInfo
    shape: tuple[int, ...]
    dtype: str
    device: str
    span: slice  # In the vector, where a complex entry is a pair of reals.
    has_zero_lr: bool  # A learning rate of 0 is a way to freeze a weight in Paddle.

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def is_complex(self) -> bool:
        return self.dtype in PART_TYPE

    @property
    def real_type(self) -> str:
        return PART_TYPE.get(self.dtype, self.dtype)

    def view(self, vector: Array) -> Array:
        """Its entries in the vector, in its shape."""
        return vector[self.span].view(np.complex128 if self.is_complex else np.float64).reshape(self.shape)


class UnknownsCopy(NamedTuple):
    """A copy of the items in `x0`, and a tensor for each leaf. None stands for a bare tensor that is not yet made."""

    items: list[Any]
    tensors: list[Tensor]


class Unknowns:
    """Flattens `x0`, a tree whose *items* are networks and bare tensors.

    Attributes:
        leaves: The bare tensors and the networks' trainable weights, each once.
        start: Their values in `x0`, as one vector.
        eps: The machine epsilon of the coarsest type among them.
    """

    def __init__(self, x0: Any) -> None:
        self._items, self._structure = trees.flatten(x0)
        self._paths = [".".join(map(str, path)) for path in trees.paths(self._structure)]
        self.backend = backend = _backend_of(self._items, self._paths)
        self.copier = copier_for(backend)
        self.network_indices = [index for index, item in enumerate(self._items) if backend.is_module(item)]
        self.leaves: list[Unknown] = []
        # For each item, the index of its leaf, or for a network those of its leaves by name.
        self._numbers: list[int | dict[str, int]] = []
        known: dict[int, int] = {}
        for item, path in zip(self._items, self._paths, strict=True):
            if not backend.is_module(item):
                self._numbers.append(self._add(WeightInfo(path or "x", item)))
                continue
            if _networks.has_constraint(backend, item):
                raise UnsupportedError(_CONSTRAINED.format(f"A weight of {path!r} in x0" if path else "A weight of x0"))
            numbers = {}
            for info in _networks.all_weights(backend, item):
                if info.trainable:
                    if (key := backend.tensors.identity(info.weight)) not in known:
                        known[key] = self._add(prefixed(f"{path}." if path else "", info))
                    numbers[info.name] = known[key]
            self._numbers.append(numbers)
        for _, _, leaf in self._bare():
            if (number := known.get(backend.tensors.identity(leaf.info.weight))) is not None:
                raise InvalidValueError(
                    f"{leaf.name!r} in x0 is the weight {self.leaves[number].name!r} again, and the two would be "
                    "fitted apart. Leave it out, and read it from the network."
                )
        self.size = self.leaves[-1].span.stop if self.leaves else 0
        if not self.size:
            raise InvalidValueError(
                "x0 has nothing to fit: no entries, or no trainable weights. Unfreeze some, or build the network by "
                "calling it once."
            )
        self.start = np.empty(self.size)
        for leaf in self.leaves:
            leaf.view(self.start)[...] = backend.tensors.to_numpy(leaf.info.weight)
        self.eps = max(float(np.finfo(leaf.real_type).eps) for leaf in self.leaves)
        # By their index in `_constants`, rank 0's values where they differ from this rank's.
        self._adopted: dict[int, Array] = {}

    def values(self, vector: Array) -> Any:
        """A new tree of the form of `x0` with these values, for the user."""
        copy = self.copy()
        self.write(copy, vector)
        for index, _, leaf in self._bare():
            copy.items[index] = self.copier.like(leaf.info.weight, self.tensor(leaf, vector))
        return self.nest(copy.items)

    def nest(self, items: Sequence[Any]) -> Any:
        return trees.unflatten(self._structure, items)

    def tensor(self, leaf: Unknown, vector: Array, device: str = "") -> Tensor:
        with np.errstate(over="ignore"):  # A trial point beyond float32's range gives a loss that is not finite.
            return self.copier.from_host(leaf.view(vector), leaf.dtype, device or leaf.device)

    def copy(self, device: str = "") -> UnknownsCopy:
        backend, items = self.backend, [None] * len(self._items)
        tensors = [None] * len(self.leaves)
        try:
            networks = self.copier.copy_modules(self._originals(), device) if self.network_indices else []
        except Exception as error:
            raise UnsupportedError(
                f"minimize works on a copy of x0, whose network cannot be copied ({type(error).__name__}: {error}). "
                "Keep files, locks and the like out of its attributes."
            ) from error
        for index, network in zip(self.network_indices, networks, strict=True):
            items[index], numbers = network, self._numbers[index]
            assert isinstance(numbers, dict)
            weights = {info.name: info.weight for info in backend.weights(network)}
            for name, number in numbers.items():
                tensors[number] = weight = weights.get(name)
                original = self.leaves[number].info.weight
                if weight is None or backend.tensors.identity(weight) == backend.tensors.identity(original):
                    raise UnsupportedError(f"A copy of the network in x0 has no weight {name!r} of its own.")
        if self._adopted:
            constants = self._constants(networks)
            self._assign([(constants[number], array) for number, array in self._adopted.items()])
        return UnknownsCopy(items, tensors)

    def trainable_copy(self, device: str) -> UnknownsCopy:
        """A copy in which the bare tensors are weights too, so that one backward pass serves all."""
        copy = self.copy(device)
        for leaf, weight in zip(self.leaves, copy.tensors, strict=True):
            if weight is not None:
                self.copier.share_hooks(leaf.info.weight, weight)
        for index, number, leaf in self._bare():
            weight = self.copier.trainable(self.tensor(leaf, self.start, device), device or leaf.device)
            copy.items[index] = copy.tensors[number] = weight
        self.copier.make_distinct(copy.tensors)
        return copy

    def write(self, copy: UnknownsCopy, vector: Array) -> None:
        pairs = zip(copy.tensors, self.leaves, strict=True)
        self._assign([(tensor, leaf.view(vector)) for tensor, leaf in pairs if tensor is not None])

    def describe(self) -> list[Any]:
        """What must be equal on every rank."""
        constants = [tuple(tensor.shape) for tensor in self._constants(self._originals())]
        return [*((leaf.name, leaf.shape, leaf.dtype) for leaf in self.leaves), constants]

    def export(self) -> tuple[Array, list[Array]]:
        """The arguments for `adopt` on the other ranks."""
        return self.start, list(map(self.backend.tensors.to_numpy, self._constants(self._originals())))

    def adopt(self, start: Array, constants: list[Array]) -> None:
        """Take another rank's values, including those of frozen weights and buffers."""
        pairs = enumerate(zip(constants, self.export()[1], strict=True))
        self.start, self._adopted = start, {n: new for n, (new, own) in pairs if not np.array_equal(new, own)}

    def match(self, label: str, given: Any) -> list[tuple[Unknown, Any]]:
        """Pair each leaf with its part of `given`, which is nested like `x0`. A scalar serves all the leaves below it.

        A weight that networks share appears once for each of them that is given a part for it.
        """
        found: list[tuple[int, Any]] = []
        _match(label, self.nest(self._numbers), given, found)
        return [(self.leaves[number], part) for number, part in found]

    def _add(self, info: WeightInfo) -> int:
        backend, label = self.backend, f"{info.name!r} in x0"
        described = backend.tensors.describe(info.weight)
        if described.defect or described.sparse:
            raise InvalidValueError(f"{label} {described.defect or 'is sparse; make it dense'}.")
        if described.dtype not in _TYPES:
            raise InvalidTypeError(f"{label} has type {described.dtype}. Cast it to one of {', '.join(_TYPES)}.")
        if getattr(info.weight, "constraint", None) is not None:
            raise UnsupportedError(_CONSTRAINED.format(label))
        own = attributes.reader(backend)(info.name, info.weight)
        if own.regularizer is not None or not own.need_clip:
            warn(f"{label} carries a regularizer or need_clip=False, which minimize does not apply. Use a term.")
        if own.lr_scale not in (0, 1):
            warn(f"{label} carries a learning rate of its own, which minimize does not apply. Use a Group.")
        start = self.leaves[-1].span.stop if self.leaves else 0
        span = slice(start, start + math.prod(described.shape) * (2 if described.dtype in PART_TYPE else 1))
        info = info._replace(name=_networks.free_name(info.name, {leaf.name for leaf in self.leaves}))
        device = self.copier.device_of(info.weight)
        self.leaves.append(Unknown(info, described.shape, described.dtype, device, span, own.lr_scale == 0))
        return len(self.leaves) - 1

    def _bare(self) -> Iterator[tuple[int, int, Unknown]]:
        """The tensors outside networks, each with its index among the items and among the leaves."""
        return ((index, n, self.leaves[n]) for index, n in enumerate(self._numbers) if isinstance(n, int))

    def _originals(self) -> list[Module]:
        return [self._items[index] for index in self.network_indices]

    def _constants(self, networks: Sequence[Module]) -> list[Tensor]:
        """Their frozen weights and their buffers."""
        backend = self.backend
        frozen = [info.weight for network in networks for info in backend.weights(network) if not info.trainable]
        return [*frozen, *(buffer for network in networks for buffer in backend.buffers(network).values())]

    def _assign(self, pairs: Sequence[tuple[Tensor, Array]]) -> None:
        tensors = self.backend.tensors
        for tensor, array in pairs:
            info = tensors.describe(tensor)
            with tensors.evaluating(info.device), np.errstate(over="ignore"):
                if info.size:
                    typed = array.astype(info.dtype, copy=False) if info.dtype in _TYPES else array
                    tensors.assign(tensor, tensors.restored(typed, info.device, info.dtype))
        if pairs:
            tensors.after_write([tensor for tensor, _ in pairs])


def _backend_of(items: Sequence[Any], paths: Sequence[str]) -> Backend:
    labels = [f"{path!r} in x0" if path else "x0" for path in paths]
    backend = _registry.resolve(zip(labels, items, strict=True))
    for label, item in zip(labels, items, strict=True):
        if backend is None or not (backend.is_module(item) or backend.tensors.owns(item)):
            raise InvalidTypeError(
                f"{label} must be a tensor, a network, or a tuple, list or dict of them, not {type_name(item)}."
            )
    if not items or backend is None:
        raise InvalidValueError("x0 is empty. Give it a tensor or a network.")
    backend.tensors.require_eager()
    return backend


def _match(label: str, numbers: Any, given: Any, found: list[tuple[int, Any]]) -> None:
    if given is None:
        return
    if isinstance(numbers, int):
        found.append((numbers, given))
        return
    children: dict[Any, Any] = numbers if isinstance(numbers, dict) else dict(enumerate(numbers))
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in children]:
            raise InvalidValueError(f"{label} has {some(unknown)}, but x0 has {some(list(children))} to fit there.")
        parts = dict(given)
    elif isinstance(given, list | tuple):
        if len(given) != len(children):
            raise InvalidValueError(f"{label} has {len(given)} items where x0 has {len(children)}.")
        parts = dict(zip(children, given, strict=True))
    elif not tuple(getattr(given, "shape", ())):
        parts = dict.fromkeys(children, given)
    else:
        raise InvalidValueError(
            f"{label} is one array, of shape {tuple(given.shape)}, where x0 has {some(list(children))}. "
            "Nest it as x0 is nested; for a network, use a dict by the names of unistep.named_weights."
        )
    for key, part in parts.items():
        _match(f"{label}[{key!r}]", children[key], part, found)


class SearchSpace:
    """The entries that `mask` leaves free, and their `bounds`. A search sees only those entries."""

    def __init__(self, unknowns: Unknowns, mask: Any, bounds: Any) -> None:
        self._unknowns = unknowns
        is_all_free = mask is None and not any(leaf.has_zero_lr for leaf in unknowns.leaves)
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
        """The vector of all unknowns, with the masked entries as `x0` has them."""
        if isinstance(self.free, slice):
            return free
        vector = self._unknowns.start.copy()
        vector[self.free] = free
        return vector

    def values(self, free: Array) -> Any:
        return self._unknowns.values(self.whole(free))

    def clip(self, x: Array) -> Array:
        return x if self.bounds is None else np.clip(x, *self.bounds)

    def projected(self, x: Array, gradient: Array) -> Array:
        """The projected gradient, as L-BFGS-B defines it: clipped to the distance from each bound."""
        return gradient if self.bounds is None else np.clip(gradient, x - self.bounds[1], x - self.bounds[0])

    def unblocked(self, x: Array, gradient: Array) -> Array:
        """The gradient, with zeros where a bound is active."""
        return gradient if self.bounds is None else np.where(self.projected(x, gradient) == 0, 0.0, gradient)

    def fingerprints(self) -> dict[str, object]:
        """Hashes of the mask and the bounds, to compare across ranks."""
        arrays = {"mask": [] if isinstance(self.free, slice) else [self.free], "bounds": self.bounds or []}
        return {name: [hashlib.blake2b(array.tobytes()).digest() for array in each] for name, each in arrays.items()}

    def _describe(self, wrong: Array) -> str:
        first = np.arange(self._unknowns.size)[self.free][wrong][0]
        name = next(leaf.name for leaf in self._unknowns.leaves if first < leaf.span.stop)
        return f"{wrong.sum()} of its entries, the first in {name!r}"


def _free(unknowns: Unknowns, mask: Any) -> Array:
    free = np.ones(unknowns.size, bool)
    for leaf in unknowns.leaves:
        free[leaf.span] = not leaf.has_zero_lr
    for leaf, part in unknowns.match("mask", mask):
        array = _array(unknowns, "mask", leaf, part)
        if not ((array == 0) | (array == 1)).all():
            raise InvalidValueError(
                f"The mask of {leaf.name!r} must hold only True or 1, where x may move, and False or 0. "
                "To weight entries, do so in the loss."
            )
        free[leaf.span] &= np.repeat(np.broadcast_to(array != 0, leaf.shape), 1 + leaf.is_complex)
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
    for leaf, part in unknowns.match(label.capitalize(), given):
        if isinstance(part, tuple | list):
            raise InvalidTypeError(f"{_BOUNDS_FORM}. SciPy's pair for each entry is not taken: pass two arrays.")
        array = _array(unknowns, label, leaf, part)
        if (array.dtype.kind == "c") != leaf.is_complex:
            raise InvalidTypeError(
                f"{leaf.name!r} is {leaf.dtype}, and {label} is {array.dtype}. A complex x takes complex bounds, such "
                "as -1-1j, which limit the real and the imaginary part; a real x takes real ones."
            )
        earlier = vector[leaf.span].copy()  # A weight that networks share keeps the bounds of them all.
        leaf.view(vector)[...] = array
        # The user gets x in its own type, where the nearest number to a bound can be beyond it.
        exact = vector[leaf.span]
        with np.errstate(over="ignore"):
            near = exact.astype(leaf.real_type)
        is_beyond = near > exact if side else near < exact
        exact[...] = np.where(is_beyond, np.nextafter(near, near.dtype.type(-outwards)), near)
        (np.minimum if side else np.maximum)(exact, earlier, out=exact)
    return vector


def _array(unknowns: Unknowns, label: str, leaf: Unknown, part: Any) -> Array:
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
