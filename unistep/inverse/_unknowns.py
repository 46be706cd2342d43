"""`x0` as one float64 vector, and the way back to the user's tensors and networks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep import _networks
from unistep._networks import has_constraint
from unistep._utils import trees
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, some, type_name, warn
from unistep.backends import _registry
from unistep.backends._capabilities import attributes
from unistep.backends._capabilities.copies import copier_for
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.tensors import PART_TYPE, Array, Tensor
from unistep.backends._shared.weights import prefixed

_TYPES = ("float32", "float64", "complex64", "complex128")
_CONSTRAINED = "{} carries a constraint, which minimize cannot apply. Use bounds instead."


class Leaf(NamedTuple):
    """A tensor of `x0`, or a trainable weight of one of its networks."""

    info: WeightInfo
    shape: tuple[int, ...]
    dtype: str
    device: str
    place: slice  # In the vector, where a complex entry is a pair of reals.
    is_held: bool  # Whether it has a learning rate of 0, which is a way to freeze a weight in Paddle.

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def is_complex(self) -> bool:
        return self.dtype in PART_TYPE

    @property
    def real_type(self) -> str:
        return PART_TYPE.get(self.dtype, self.dtype)

    def within(self, vector: Array) -> Array:
        """A view of its entries, in its shape."""
        return vector[self.place].view(np.complex128 if self.is_complex else np.float64).reshape(self.shape)


class Copy(NamedTuple):
    """The things that `x0` holds, with a tensor for each leaf. None stands for a bare tensor, yet to be made."""

    things: list[Any]
    tensors: list[Tensor]


class Unknowns:
    def __init__(self, x0: Any) -> None:
        self._things, self._structure = trees.flatten(x0)
        self._paths = [".".join(map(str, path)) for path in trees.paths(self._structure)]
        self.backend = backend = _backend_of(self._things, self._paths)
        self.copies = copier_for(backend)
        self._networks = [index for index, thing in enumerate(self._things) if backend.is_module(thing)]
        self.leaves: list[Leaf] = []
        # For each thing, the number of its leaf, or for a network those of its leaves by name.
        self._numbers: list[int | dict[str, int]] = []
        known: dict[int, int] = {}
        for thing, path in zip(self._things, self._paths, strict=True):
            if not backend.is_module(thing):
                self._numbers.append(self._add(WeightInfo(path or "x", thing)))
                continue
            if has_constraint(backend, thing):
                raise UnsupportedError(_CONSTRAINED.format(f"A weight of {path!r} in x0" if path else "A weight of x0"))
            numbers = {}
            for info in _networks.all_weights(backend, thing):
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
        self.size = self.leaves[-1].place.stop if self.leaves else 0
        if not self.size:
            raise InvalidValueError(
                "x0 has nothing to fit: no entries, or no trainable weights. Unfreeze some, or build the network by "
                "calling it once."
            )
        self.start = np.empty(self.size)
        for leaf in self.leaves:
            leaf.within(self.start)[...] = backend.tensors.to_numpy(leaf.info.weight)
        self.eps = max(float(np.finfo(leaf.real_type).eps) for leaf in self.leaves)
        # By their number among `_constants`, the values that rank 0 has and this rank does not.
        self._adopted: dict[int, Array] = {}

    @property
    def has_networks(self) -> bool:
        return bool(self._networks)

    def values(self, vector: Array) -> Any:
        """Something new of the form of `x0`, for the user."""
        copy = self.copy()
        self.write(copy, vector)
        for index, _, leaf in self._bare():
            copy.things[index] = self.copies.like(leaf.info.weight, self.tensor(leaf, vector))
        return self.nest(copy.things)

    def nest(self, things: Sequence[Any]) -> Any:
        return trees.unflatten(self._structure, things)

    def tensor(self, leaf: Leaf, vector: Array, device: str = "") -> Tensor:
        with np.errstate(over="ignore"):  # A trial point beyond float32's range gives a loss that is not finite.
            return self.copies.from_host(leaf.within(vector), leaf.dtype, device or leaf.device)

    def copy(self, device: str = "") -> Copy:
        backend, things = self.backend, [None] * len(self._things)
        tensors = [None] * len(self.leaves)
        networks = self._copied_networks(device)
        for index, network in zip(self._networks, networks, strict=True):
            things[index], numbers = network, self._numbers[index]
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
        return Copy(things, tensors)

    def working_copy(self, device: str) -> Copy:
        """A copy in which the bare tensors are weights too, so that one backward pass serves all."""
        copy = self.copy(device)
        for leaf, weight in zip(self.leaves, copy.tensors, strict=True):
            if weight is not None:
                self.copies.share_hooks(leaf.info.weight, weight)
        for index, number, leaf in self._bare():
            weight = self.copies.trainable(self.tensor(leaf, self.start, device), device or leaf.device)
            copy.things[index] = copy.tensors[number] = weight
        self.copies.make_distinct(copy.tensors)
        return copy

    def write(self, copy: Copy, vector: Array) -> None:
        pairs = zip(copy.tensors, self.leaves, strict=True)
        self._assign([(tensor, leaf.within(vector)) for tensor, leaf in pairs if tensor is not None])

    def describe(self) -> list[Any]:
        """What must be equal on every rank."""
        constants = [tuple(tensor.shape) for tensor in self._constants(self._originals())]
        return [*((leaf.name, leaf.shape, leaf.dtype) for leaf in self.leaves), constants]

    def export(self) -> tuple[Array, list[Array]]:
        return self.start, list(map(self.backend.tensors.to_numpy, self._constants(self._originals())))

    def adopt(self, start: Array, constants: list[Array]) -> None:
        """Take another rank's values, those of frozen weights and buffers too."""
        pairs = enumerate(zip(constants, self.export()[1], strict=True))
        self.start, self._adopted = start, {n: new for n, (new, own) in pairs if not np.array_equal(new, own)}

    def spread(self, label: str, given: Any) -> list[tuple[Leaf, Any]]:
        """Each leaf with its part of something that is nested as `x0` is. A number serves all the leaves below it.

        A weight that networks share comes once for each that is given a part for it.
        """
        found: list[tuple[int, Any]] = []
        _match(label, self.nest(self._numbers), given, found)
        return [(self.leaves[number], part) for number, part in found]

    def name_at(self, position: int) -> str:
        return next(leaf.name for leaf in self.leaves if position < leaf.place.stop)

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
        start = self.leaves[-1].place.stop if self.leaves else 0
        place = slice(start, start + math.prod(described.shape) * (2 if described.dtype in PART_TYPE else 1))
        info = info._replace(name=_networks.free_name(info.name, {leaf.name for leaf in self.leaves}))
        device = self.copies.device_of(info.weight)
        self.leaves.append(Leaf(info, described.shape, described.dtype, device, place, own.lr_scale == 0))
        return len(self.leaves) - 1

    def _bare(self) -> Iterator[tuple[int, int, Leaf]]:
        return ((index, n, self.leaves[n]) for index, n in enumerate(self._numbers) if isinstance(n, int))

    def _originals(self) -> list[Module]:
        return [self._things[index] for index in self._networks]

    def _copied_networks(self, device: str) -> list[Module]:
        try:
            return self.copies.copy_modules(self._originals(), device) if self._networks else []
        except Exception as error:
            raise UnsupportedError(
                f"minimize works on a copy of x0, whose network cannot be copied ({type(error).__name__}: {error}). "
                "Keep files, locks and the like out of its attributes."
            ) from error

    def _constants(self, networks: Sequence[Module]) -> list[Tensor]:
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


def _backend_of(things: Sequence[Any], paths: Sequence[str]) -> Backend:
    labels = [f"{path!r} in x0" if path else "x0" for path in paths]
    backend = _registry.resolve(zip(labels, things, strict=True))
    for label, thing in zip(labels, things, strict=True):
        if backend is None or not (backend.is_module(thing) or backend.tensors.owns(thing)):
            raise InvalidTypeError(
                f"{label} must be a tensor, a network, or a tuple, list or dict of them, not {type_name(thing)}."
            )
    if not things or backend is None:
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
