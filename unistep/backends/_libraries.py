"""Lets a backend serve the models of a library that runs on top of its framework, such as Keras on torch.

A library has a folder here, with a `LibraryBackend` for each framework that needs one. Once the program has imported
the library, `attach` makes the framework's backend pass every call about one of the library's models to that class.
Until then the backend is untouched, so other programs pay nothing.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.copies import COPIES
from unistep.backends._capabilities.layers import LAYERS, LayerInfo, LayerInspector, Link, TensorRole
from unistep.backends._interface.backend import Backend, BufferSnapshot, Capability, Caster, LazyMapping, Module
from unistep.backends._interface.tensor_info import Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend


class LibraryBackend(Backend):
    """A backend whose `is_module` is true for one library's models alone. It usually extends the framework's.

    Its compiler, its copier and the members in `replaces` are used for all models, so they must also serve the
    framework's own.
    """

    replaces: ClassVar[tuple[str, ...]] = ()  # Members that are not about one model, such as "tensors".

    def former_ending(self, weight: Tensor, position: int) -> str:
        """What followed the last dot in the name that unistep 0.1's files have for this weight, if that is known."""
        return ""

    def former_generators(self, modules: Mapping[str, Module]) -> dict[int, str]:
        """The names of the random sources whose state unistep 0.1's files have as a weight, by its identity."""
        return {}


class _Library(NamedTuple):
    title: str
    variable: str  # The environment variable that chooses its framework.
    running_on: Callable[[Any], str]  # Takes the imported package, and gives the framework that it has chosen.
    # Its `LibraryBackend` on each supported framework, named so as not to import either. None if it needs none.
    backends: Mapping[str, str | None]


_LIBRARIES = {  # By package.
    "keras": _Library(
        "Keras",
        "KERAS_BACKEND",
        lambda keras: keras.backend.backend(),
        {"tensorflow": None, "torch": "_keras.on_torch:KerasOnTorch", "jax": "_keras.on_jax:KerasOnJax"},
    ),
    "tensorlayerx": _Library(
        "TensorLayerX",
        "TL_BACKEND",
        lambda tlx: tlx.BACKEND,
        {
            "tensorflow": "_tensorlayerx.on_tensorflow:TensorLayerXOnTensorFlow",
            "torch": "_tensorlayerx.on_torch:TensorLayerXOnTorch",
        },
    ),
}
# The methods whose first argument is a model.
_PER_MODEL: tuple[Callable[..., Any], ...] = (
    *(Backend.weights, Backend.trainable, Backend.buffers, Backend.is_built),
    *(Backend.is_training, Backend.training, Backend.predicting, Backend.computes_in_float16),
    *(Backend.snapshot_buffers, Backend.running_statistics, Backend.unreadable_random_layers, Backend.structure),
    *(Backend.after_load, Backend.extra_states, Backend.custom_loaders, Backend.reshape_buffers),
    *(Backend.frozen_layers, Backend.set_trainable),
)
# The predicates that are true if they are for the plain backend or for any library.
_TRUE_IF_ANY = (Backend.is_module, Backend.is_trainable, Backend.metric_adds_up)

_LOCK = threading.RLock()
_attached: dict[str, dict[str, LibraryBackend | None]] = {}  # By backend and package. None if it needs no class there.


def backend_name(packages: Collection[str]) -> str | None:
    """The backend for an object whose classes come from these packages, if one of them is a library."""
    for package, library in reversed(_LIBRARIES.items()):
        if package in packages and (imported := sys.modules.get(package)):
            if (name := library.running_on(imported)) not in library.backends:
                raise UnsupportedError(
                    f"{library.title} is running on {name}, where unistep cannot train its models. "
                    f"Set {library.variable} to {' or '.join(library.backends)} before importing it."
                )
            return name
    return None


def attach(backend: Backend) -> None:
    """Make a built-in backend serve the libraries that the program has imported by now."""
    for package, library in _LIBRARIES.items():
        if package in sys.modules and backend.name in library.backends:
            with _LOCK:
                if package not in _attached.get(backend.name, ()):
                    _attach(backend, package)


def _attach(backend: Backend, package: str) -> None:
    library, imported = _LIBRARIES[package], sys.modules[package]
    path = library.backends[backend.name] if imported and library.running_on(imported) == backend.name else None
    instance = pkgutil.resolve_name(f"unistep.backends.{path}")() if path else None
    _attached.setdefault(backend.name, {})[package] = instance
    if instance:
        _Dispatcher(backend, attached_to(backend)).install()


def attached_to(backend: Backend) -> dict[str, LibraryBackend]:
    """The libraries that `backend` serves through a class of their own, by package."""
    return {package: library for package, library in _attached.get(backend.name, {}).items() if library}


def serving(backend: Backend, module: Module) -> Backend:
    """The `LibraryBackend` of the library that `module` belongs to, or else `backend`."""
    return next((library for library in attached_to(backend).values() if library.is_module(module)), backend)


def former_endings(backend: Backend, weight: Tensor, position: int) -> list[str]:
    """Each library's `former_ending`, where it has one."""
    return [ending for library in attached_to(backend).values() if (ending := library.former_ending(weight, position))]


def joined_snapshots(parts: Sequence[BufferSnapshot], values: Callable[[], dict[str, Tensor]]) -> BufferSnapshot:
    """One snapshot of several models, or of a library's layers and the framework's. `values` names all buffers."""

    def undo() -> None:
        for part in parts:
            part.undo()

    def pairs() -> list[tuple[Tensor, Tensor]] | None:
        found = [part.pairs() if part.pairs else None if part.values else [] for part in parts]
        return None if any(each is None for each in found) else [pair for each in found for pair in each or ()]

    return BufferSnapshot(LazyMapping(values), undo, pairs)


class _Dispatcher:
    """Replaces methods on a backend instance with ones that route each model to its library, or to the plain class.

    It changes the instance in place, because steps and optimizers may hold it from before the library was imported.
    """

    def __init__(self, backend: Backend, libraries: Mapping[str, LibraryBackend]) -> None:
        self._backend, self._libraries = backend, libraries
        self._plain = type(backend)()  # Its methods do not dispatch.
        self._all: list[Backend] = [self._plain, *libraries.values()]

    def install(self) -> None:
        methods: dict[str, Any] = {
            **{each.__name__: self._by_first_argument(each.__name__) for each in _PER_MODEL},
            **{each.__name__: self._for_any(each.__name__) for each in _TRUE_IF_ANY},
            **{each.__name__: each for each in (self.get, self.random_sources, self.mixed_precision, self.penalties)},
            "has_penalties": any(each.has_penalties for each in self._all),
            "compiler": self._compiling().compiler,
        }
        if isinstance(self._plain, LayerTreeBackend):
            methods["layers"] = self._by_first_argument("layers")
        for library in self._libraries.values():
            methods |= {name: getattr(library, name) for name in library.replaces}
        vars(self._backend).update(methods)

    def _compiling(self) -> Backend:
        """A library's compiler extends the backend's, so it serves all models."""
        own = type(self._plain).compiler
        return next((each for each in self._libraries.values() if type(each).compiler is not own), self._plain)

    def _serving(self, module: Module) -> Backend:
        claims = [package for package, library in self._libraries.items() if library.is_module(module)]
        if claims[1:]:
            raise UnsupportedError(
                f"This model has layers of both {' and '.join(_LIBRARIES[each].title for each in claims)}, which "
                "unistep cannot train together. Hold each library's part as a network of its own in a WithLoss."
            )
        return self._libraries[claims[0]] if claims else self._plain

    def _by_first_argument(self, name: str) -> Callable[..., Any]:
        def method(module: Module, *args: Any, **kwargs: Any) -> Any:
            return getattr(self._serving(module), name)(module, *args, **kwargs)

        return method

    def _for_any(self, name: str) -> Callable[[object], bool]:
        tests = [getattr(each, name) for each in self._all]
        return lambda thing: any(test(thing) for test in tests)

    def _grouped(self, modules: Iterable[Module]) -> dict[Backend, list[Module]]:
        groups: dict[Backend, list[Module]] = {}
        for module in modules:
            groups.setdefault(self._serving(module), []).append(module)
        return groups

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        found: dict[str, RandomSource] = {}
        for each in self._all:
            own = {prefix: module for prefix, module in modules.items() if self._serving(module) is each}
            found |= each.random_sources(own)
        return found

    @contextlib.contextmanager
    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> Iterator[Caster]:
        with contextlib.ExitStack() as stack:
            groups = self._grouped(modules) or {self._plain: []}
            casters = [stack.enter_context(each.mixed_precision(dtype, own, device)) for each, own in groups.items()]
            yield lambda forward: functools.reduce(lambda inner, cast: cast(inner), casters, forward)

    @contextlib.contextmanager
    def penalties(self, modules: Sequence[Module], of_weights: bool) -> Iterator[list[Tensor]]:
        found: list[Tensor] = []
        with contextlib.ExitStack() as stack:
            groups = self._grouped(modules).items()
            lists = [stack.enter_context(each.penalties(own, of_weights)) for each, own in groups]
            yield found
        found.extend(term for terms in lists for term in terms)

    def get(self, capability: Capability[Any]) -> Any:
        if capability is LAYERS:
            return _DispatchingInspector(self._plain, list(self._libraries.values()))
        if capability is COPIES:
            own = self._plain.get(COPIES)
            return next((copier for each in self._libraries.values() if (copier := each.get(COPIES)) is not own), own)
        return Backend.get(self._backend, capability)


class _DispatchingInspector:
    """A `LayerInspector` that asks the library of each layer. It keeps the layers alive, so it serves one job."""

    def __init__(self, plain: Backend, libraries: Sequence[Backend]) -> None:
        self._plain, self._libraries = plain, libraries
        self._found: dict[int, tuple[Module, LayerInspector]] = {}  # `is_module` can take a walk over the whole layer.

    def _inspector(self, layer: Module) -> LayerInspector:
        if id(layer) not in self._found:
            backend = next((library for library in self._libraries if library.is_module(layer)), self._plain)
            self._found[id(layer)] = layer, backend.require(LAYERS)
        return self._found[id(layer)][1]

    def named_layers(self, module: Module) -> dict[str, Module]:
        return self._inspector(module).named_layers(module)

    def tensor_role(self, layer: Module, name: str) -> TensorRole | None:
        return self._inspector(layer).tensor_role(layer, name)

    def layer_info(self, layer: Module) -> LayerInfo:
        return self._inspector(layer).layer_info(layer)

    def links(self, module: Module) -> Iterable[Link]:
        return self._inspector(module).links(module)
