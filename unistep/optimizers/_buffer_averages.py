"""Averages of a model's floating-point buffers, so that averaged weights get statistics that fit them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from unistep._engines.queueing import Gate
from unistep._networks import free_name
from unistep._tracing.program import HALF_TYPES
from unistep._tracing.state import State
from unistep._tracing.value import Value
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.maths import where
from unistep.optimizers._base import Optimizer
from unistep.optimizers._shadows import Shadows

_LARGEST = 3e38  # A little below float32's largest number.


class _Approach(Optimizer):
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        # A mask holds infinities, and so does an observer of a range until its first batch.
        gap = grad - weight
        result: Value = where(abs(gap) < _LARGEST, weight + self.lr * gap, grad)
        return result


@dataclasses.dataclass
class _Model:
    module: weakref.ref[Module]
    prefix: str
    signature: list[Any] | None = None
    buffers: dict[str, Tensor] = dataclasses.field(default_factory=dict)


class BufferAverages:
    """An average starts from its buffer's value after the first update: before that, a statistic fits no weights.

    It follows its buffer's name, since a forward pass may put a new tensor in that place. No model is kept alive.
    """

    def __init__(self, backend: Backend) -> None:
        self.shadows = Shadows(backend)
        self._models: dict[int, _Model] = {}
        self._named: dict[str, Tensor] = {}
        self._waiting: Mapping[str, Array] = {}  # Loaded averages, until their models are known.

    def __getstate__(self) -> object:
        return vars(self) | {"_models": {}}

    def watch(self, modules: Mapping[str, Module], *, quickly: bool = False) -> None:
        """Average these models' buffers too, and look up all buffers. `quickly` trusts the last update's look."""
        for prefix, module in modules.items():
            if id(module) not in self._models or self._models[id(module)].module() is not module:
                self._models[id(module)] = _Model(weakref.ref(module), prefix)
        self._models = {key: model for key, model in self._models.items() if model.module() is not None}
        if not any([self._look_up(model, quickly) for model in self._models.values()]):  # noqa: C419
            return
        identity = self.shadows.backend.tensors.identity
        found: dict[int, tuple[str, Tensor]] = {}
        for model in self._models.values():
            for name, buffer in model.buffers.items():
                found.setdefault(identity(buffer), (model.prefix + name, buffer))
        self._named = {}
        for name, buffer in found.values():
            self._named[free_name(name, self._named)] = buffer
        self.shadows.track([WeightInfo(*each) for each in self._named.items()], replaced=True)
        self._deliver()

    def modules(self) -> list[Module]:
        return [module for model in self._models.values() if (module := model.module()) is not None]

    def buffers(self) -> list[Tensor]:
        return list(self._named.values())

    def update(
        self, modules: Mapping[str, Module] | None, rate: Callable[[], float], leader: Optimizer, gate: Gate | None
    ) -> None:
        """Move the averages of these models' buffers towards them. None stands for all the models."""
        self.watch(modules or {}, quickly=True)
        if buffers := self.buffers():
            self.shadows.follow(buffers)
            if modules is not None and len(modules) < len(self._models):
                own = {id(each) for module in modules.values() for each in self._models[id(module)].buffers.values()}
                buffers = [buffer for buffer in buffers if id(buffer) in own]
            self.shadows.leader = leader  # It may own this object, so it is not kept.
            try:
                self.shadows.apply(_Approach, rate(), buffers, buffers, gate)
            finally:
                self.shadows.leader = None

    def averages(self, other_than: Container[int] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """The buffers that have an average, and those averages."""
        self.watch({})
        buffers = [shadow.weight for key, shadow in self.shadows.by_identity.items() if key not in other_than]
        self.shadows.follow(buffers)
        return buffers, [self.shadows[buffer] for buffer in buffers]

    def forget(self, identities: Iterable[int]) -> None:
        self.shadows.keep_only(self.shadows.by_identity.keys() - set(identities))

    def state_dict(self) -> dict[str, Array]:
        tensors, averaged = self.shadows.backend.tensors, set(map(id, self.averages()[0]))
        found = {name: tensors.to_numpy(self.shadows[b]) for name, b in self._named.items() if id(b) in averaged}
        return {**self._waiting, **found}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._waiting = state
        self.shadows.keep_only(set())
        self._deliver()

    def _deliver(self) -> None:
        tensors, waiting = self.shadows.backend.tensors, self._waiting
        for name, buffer in self._named.items():
            if name in waiting and waiting[name].shape == tuple(buffer.shape):
                self.shadows.follow([buffer])
                info = tensors.describe(self.shadows[buffer])
                with tensors.evaluating(info.device):
                    tensors.assign(self.shadows[buffer], tensors.restored(waiting[name], info.device, info.dtype))
        self._waiting = {name: array for name, array in waiting.items() if name not in self._named}

    def _look_up(self, model: _Model, quickly: bool) -> bool:
        """Whether its buffers have changed. Naming them is slow, and only in a tree of layers can they be replaced."""
        backend, module = self.shadows.backend, model.module()
        signature: list[Any] | None = None
        if quickly and isinstance(backend, LayerTreeBackend):
            layers = backend.layers_with_buffers(module)
            signature = [each for layer in layers for each in backend.own_mutable_buffers(layer).values()]
        elif quickly and type(backend).__module__.startswith("unistep."):
            signature = []
        known = model.signature
        if None not in (known, signature) and list(map(id, known or ())) == list(map(id, signature or ())):
            return False
        model.signature, model.buffers = signature, dict(_floating_buffers(backend, module))
        return True


def _floating_buffers(backend: Backend, module: Module) -> Iterator[tuple[str, Tensor]]:
    """With the statistics that a framework keeps among its weights."""
    tensors, found = backend.tensors, backend.buffers(module)
    if statistics := set(map(tensors.identity, backend.running_statistics(module))):
        found = found | {i.name: i.weight for i in backend.weights(module) if tensors.identity(i.weight) in statistics}
    for name, buffer in found.items():
        info = tensors.describe(buffer)
        is_float = info.dtype in ("float32", "float64", *HALF_TYPES) and info.size and not (info.sparse or info.defect)
        if is_float and not tensors.why_not_writable(buffer, info) and tensors.shard(buffer) is None:
            yield name, buffer
