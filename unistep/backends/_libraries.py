"""Lets a backend serve the models of a library that runs on top of its framework, such as Keras on torch.

A library has a folder here, with a module `on_<backend>` for each backend that needs one. Its class `Models` is a
`Backend`, mostly a subclass of that backend's, whose `is_module` is true for the library's models alone. Once the
program has imported the library, the backend hands every question about such a model to that class. Until then the
backend's methods are untouched, so other programs pay nothing.

`Models.replaces` can name members that are not about one model, such as `tensors`, and `Models.copies` can be a
`Copier` class. The backend then uses those for everything, so they must serve its own models too.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from unistep._utils.errors import UnsupportedError
from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import Backend, Caster, Module
from unistep.backends._interface.tensors import Tensor


class _Library(NamedTuple):
    title: str
    backends: tuple[str, ...]
    variable: str  # The environment variable that chooses its framework.
    running_on: Callable[[Any], str]  # Takes the imported package, and gives the framework that it has chosen.


# By package. The folder has the same name, after an underscore.
_LIBRARIES = {
    "keras": _Library("Keras", ("tensorflow", "torch", "jax"), "KERAS_BACKEND", lambda keras: keras.backend.backend()),
    "tensorlayerx": _Library("TensorLayerX", ("tensorflow", "torch"), "TL_BACKEND", lambda tlx: tlx.BACKEND),
}
# The methods whose first argument is a model.
_OF_ONE_MODEL = (
    *("weights", "trainable", "buffers", "is_built", "is_training", "training", "predicting", "computes_in_float16"),
    *("snapshot_buffers", "running_statistics", "unreadable_random_layers", "layers", "structure"),
    *("extra_states", "own_loaders", "reshape_buffers", "frozen_layers", "set_trainable"),
)
# Those that hold if they do for the backend or for any library.
_OF_ANYTHING = ("is_module", "is_trainable", "metric_adds_up")

_LOCK = threading.RLock()
_attached: dict[str, dict[str, Backend | None]] = {}  # By backend and package. None if it needs no class there.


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


def serving(backend: Backend, module: Module) -> Backend:
    """The `Models` of the library that `module` belongs to, or else the backend."""
    return next((models for models in _models_on(backend).values() if models.is_module(module)), backend)


def former_endings(backend: Backend, weight: Tensor, position: int) -> list[str]:
    """What came after the last dot in unistep 0.1's name for a library's weight, where `Models.former_ending` knows."""
    knowing: list[Any] = [models for models in _models_on(backend).values() if hasattr(models, "former_ending")]
    return [ending for models in knowing if (ending := models.former_ending(weight, position))]


def _models_on(backend: Backend) -> dict[str, Backend]:
    return {package: models for package, models in _attached.get(backend.name, {}).items() if models}


def _attach(backend: Backend, package: str) -> None:
    path, imported = f"unistep.backends._{package}.on_{backend.name}", sys.modules[package]
    is_needed = imported and _LIBRARIES[package].running_on(imported) == backend.name and importlib.util.find_spec(path)
    models = importlib.import_module(path).Models() if is_needed else None
    _attached.setdefault(backend.name, {})[package] = models
    if models:
        _Dispatch(backend, _models_on(backend)).install()


class _Dispatch:
    """The backend's methods, for when some models are a library's."""

    def __init__(self, backend: Backend, libraries: Mapping[str, Backend]) -> None:
        self._backend, self._libraries = backend, libraries
        self._plain = type(backend)()  # Its methods do not dispatch.
        self._all = [self._plain, *libraries.values()]

    def install(self) -> None:
        methods: dict[str, Any] = {
            **{name: self._by_first_argument(name) for name in _OF_ONE_MODEL if hasattr(self._plain, name)},
            **{name: self._for_any(name) for name in _OF_ANYTHING},
            **{name: getattr(self, name) for name in ("random_sources", "mixed_precision", "penalties")},
            "has_penalties": any(each.has_penalties for each in self._all),
            "compiler": self._compiling().compiler,
            "has_part": self.has_part,
            "part": self.part,
            "__reduce__": lambda: (_loaded_with, (self._plain.name, list(self._libraries))),
        }
        for models in self._libraries.values():
            methods |= {name: getattr(models, name) for name in getattr(models, "replaces", ())}
        vars(self._backend).update(methods)

    def _compiling(self) -> Backend:
        """A library's compiler extends the backend's, so it serves all models."""
        own = type(self._plain).compiler
        return next((each for each in self._libraries.values() if type(each).compiler is not own), self._plain)

    def _serving(self, module: Module) -> Backend:
        claims = [package for package, models in self._libraries.items() if models.is_module(module)]
        if claims[1:]:
            raise UnsupportedError(
                f"This model has layers of both {' and '.join(_LIBRARIES[each].title for each in claims)}, which "
                "unistep cannot train together. Hold each library's part as a network of its own in a WithLoss."
            )
        return self._libraries[claims[0]] if claims else self._plain

    def _by_first_argument(self, name: str) -> Callable[..., Any]:
        def method(module: Module, *args: Any, **kwargs: Any) -> Any:
            return getattr(self._serving(module), name, own)(module, *args, **kwargs)

        own = getattr(self._plain, name)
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
    def penalties(self, modules: Sequence[Module], *args: Any, **kwargs: Any) -> Iterator[list[Tensor]]:
        found: list[Tensor] = []
        with contextlib.ExitStack() as stack:
            groups = self._grouped(modules).items()
            lists = [stack.enter_context(each.penalties(own, *args, **kwargs)) for each, own in groups]
            yield found
        found.extend(term for terms in lists for term in terms)

    def has_part(self, name: str) -> bool:
        return self._plain.has_part(name) or (name == "derived" and bool(self._parts(name)))

    def part(self, name: str, purpose: str) -> Any:
        """A library's folder can have the parts `layers` and `derived` too, for its own models."""
        if name == "layers":
            return _Layers(functools.partial(self._plain.part, name, purpose), self._parts(name))
        if name == "derived":
            return _Derived(self._parts(name) | self._own_part(name), self._grouped)
        kinds = [getattr(each, name) for each in self._libraries.values() if name == "copies" and hasattr(each, name)]
        return SimpleNamespace(Copier=kinds[0]) if kinds else self._plain.part(name, purpose)

    def _own_part(self, name: str) -> dict[Backend, ModuleType]:
        return {self._plain: self._plain.part(name, "")} if self._plain.has_part(name) else {}

    def _parts(self, name: str) -> dict[Backend, ModuleType]:
        paths = {models: f"unistep.backends._{package}.{name}" for package, models in self._libraries.items()}
        return {each: importlib.import_module(path) for each, path in paths.items() if importlib.util.find_spec(path)}


class _Layers:
    """Each function of the part `layers` goes to the library of the layer that it is asked about."""

    def __init__(self, own: Callable[[], ModuleType], libraries: Mapping[Backend, ModuleType]) -> None:
        self._own, self._libraries = own, libraries
        self._parts: dict[int, tuple[Module, ModuleType | None]] = {}  # Telling takes a walk over the whole layer.

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def function(layer: Module, *args: Any) -> Any:
            if id(layer) not in self._parts:
                found = (part for models, part in self._libraries.items() if models.is_module(layer))
                self._parts[id(layer)] = layer, next(found, None)
            return getattr(self._parts[id(layer)][1] or self._own(), name)(layer, *args)

        return function


class _Derived(NamedTuple):
    parts: Mapping[Backend, ModuleType]
    grouped: Callable[[Iterable[Module]], Mapping[Backend, list[Module]]]

    def refresh(self, modules: Iterable[Module]) -> None:
        for models, own in self.grouped(modules).items():
            if models in self.parts:
                self.parts[models].refresh(own)


def _loaded_with(name: str, packages: Sequence[str]) -> Backend:
    """A process that unpickles a backend may meet the library's models only afterwards."""
    from unistep.backends._registry import load

    for package in packages:
        importlib.import_module(package)
    return load(name)
