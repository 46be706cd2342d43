"""Layers that rewrite their weights when their mode changes, as one that folds an adapter in on `eval()` does.

It takes the adapter out again on `train()`, which is right only if the adapter has not changed in between. So
whatever writes a model's weights, or reads them for a file, does so in training mode.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from unistep.backends._interface.backend import Backend, Module
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.backends._shared.reach import FRAMEWORKS

_SWITCHES = frozenset({"train", "eval", "set_train", "set_eval"})
_AS_IT_IS: AbstractContextManager[None] = contextlib.nullcontext()


def unfolded(backend: Backend, modules: Iterable[Module]) -> AbstractContextManager[None]:
    """A context in which the modules that may fold their weights are in training mode. The others are left alone."""
    folded = [module for module in modules if not backend.is_training(module) and _may_fold(backend, module)]
    return _training(backend, folded) if folded else _AS_IT_IS


@contextlib.contextmanager
def _training(backend: Backend, modules: Iterable[Module]) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        for module in modules:
            modes.enter_context(backend.training(module))
        yield


def _may_fold(backend: Backend, module: Module) -> bool:
    """Whether a change of mode runs any code but the framework's own. Of a plug-in's there is no telling."""
    if not type(backend).__module__.startswith("unistep."):
        return backend.is_module(module)
    if not isinstance(backend, LayerTreeBackend):  # There `train` and `eval` are not called.
        return not _overridden(module.__class__).isdisjoint(("set_train", "set_eval")) and backend.is_module(module)
    layers = backend.walk(module) if backend.is_module(module) else ()
    return any(_overridden(layer.__class__) or not vars(layer).keys().isdisjoint(_SWITCHES) for layer in layers)


@functools.lru_cache(maxsize=1024)
def _overridden(kind: Any) -> frozenset[str]:
    bases = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in FRAMEWORKS)
    return _SWITCHES.intersection(name for base in bases for name in vars(base))
