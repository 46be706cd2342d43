"""Accumulators: a float32 tensor beside each weight or buffer, for a sum of gradients or a moving average."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from unistep._engines.plan import FoundInf
from unistep._networks import free_name
from unistep._tracing.program import HALF_TYPES
from unistep.backends._interface.backend import Backend, Module, WeightInfo
from unistep.backends._interface.tensors import Array, Tensor, TensorInfo
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.maths import State, Value, where
from unistep.optimizers._base import Optimizer, core_of
from unistep.optimizers._core import UpdateRequest
from unistep.optimizers._parameters import match_replacements, overlaid

_LARGEST = 3e38  # A little below float32's largest number.


class WeightAccumulator(NamedTuple):
    weight: Tensor
    tensor: Tensor
    info: TensorInfo  # The weight's shape, type and device.


def widened(info: TensorInfo) -> TensorInfo:
    """The shape, type and device of a weight's accumulator."""
    return TensorInfo(info.shape, "float32" if info.dtype in HALF_TYPES else info.dtype, info.device)


class Accumulators:
    """One accumulator for each weight, in float32 or wider. It follows its weight to another device, type or size.

    They are written by rules, as weights are, so that their arithmetic too runs on the engines.
    """

    def __init__(self, backend: Backend, *, are_sums: bool = False) -> None:
        self.backend, self._are_sums = backend, are_sums
        self.by_identity: dict[int, WeightAccumulator] = {}
        self._known: dict[int, WeightInfo] = {}
        self._clear_rules()

    def _clear_rules(self) -> None:
        """Drop all that holds on to the present accumulators."""
        self._rules: dict[type[Optimizer], Optimizer] = {}
        self._bound: set[type[Optimizer]] = set()  # The rules that know all of them.
        self._last: tuple[Sequence[Tensor], Callable[[], bool]] = ((), lambda: True)

    def __getstate__(self) -> object:
        # Copied weights have new identities.
        named = [(accumulator, self.name(accumulator.weight)) for accumulator in self.by_identity.values()]
        return self.backend, self._are_sums, named

    def __setstate__(self, state: tuple[Backend, bool, list[tuple[WeightAccumulator, str]]]) -> None:
        self.backend, self._are_sums, named = state
        identity = self.backend.tensors.identity
        self.by_identity = {identity(each.weight): each for each, _ in named}
        self._known = {identity(each.weight): WeightInfo(name, each.weight) for each, name in named}
        self._clear_rules()

    def track(
        self, infos: Sequence[WeightInfo], *, replaced: bool = False, others: Set[int] = frozenset()
    ) -> dict[int, int]:
        """Take the names of all of a step's weights, and drop the accumulators of those that it no longer has.

        Moving or resizing a model can replace its weights, and the new ones then get the old ones' accumulators.
        Returns the new identities by the old, for those weights and for `others`. With `replaced`, any tensor that
        has taken another's name counts as its replacement.
        """
        tensors, old = self.backend.tensors, self._known
        self._known = known = {tensors.identity(info.weight): info for info in infos}
        tracked = {key: info for key, info in old.items() if key in self.by_identity or key in others}
        gone = {key: info for key, info in tracked.items() if key not in known}
        new = {key: info for key, info in known.items() if key not in old and key not in self.by_identity}
        if replaced:
            by_name = {info.name: key for key, info in new.items()}
            replacements = {key: by_name[info.name] for key, info in gone.items() if info.name in by_name}
        else:
            renamed = {key: info for key, info in tracked.items() if key in known and known[key].name != info.name}
            replacements = match_replacements(tensors, gone, new, renamed)
        for key in [key for key in replacements if key in self.by_identity]:
            self.by_identity[replacements[key]] = self.by_identity[key]._replace(weight=known[replacements[key]].weight)
        self.keep_only(known.keys(), are_replaced=replaced and len(replacements) == len(gone))
        return replacements

    def keep_only(self, identities: Set[int], *, are_replaced: bool = False) -> None:
        if self.by_identity.keys() - identities:
            self.by_identity = {key: accumulator for key, accumulator in self.by_identity.items() if key in identities}
            if not are_replaced:  # A buffer may be replaced in every pass, which must not cost a new plan.
                self._clear_rules()

    def name(self, weight: Tensor) -> str:
        info = self._known.get(self.backend.tensors.identity(weight))
        return info.name if info else ""

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Give each weight an accumulator that suits it. New elements start from the weight, or from 0 in a sum."""
        seen, unchanged = self._last
        if len(weights) == len(seen) and all(map(is_, weights, seen)) and unchanged():
            return
        tensors = self.backend.tensors
        infos = [tensors.describe(w).require_readable(f"Weight {self.name(w)!r}") for w in weights]
        for weight, info in zip(weights, infos, strict=True):
            old, kind = self.by_identity.get(tensors.identity(weight)), TensorInfo(info.shape, info.dtype, info.device)
            if old is not None and old.info == kind and self._is_sharded_like(weight, old.tensor):
                continue
            with tensors.evaluating(info.device):
                value = tensors.detach(weight) if old is None else self._carried_over(old, weight, info)
                tensor = tensors.new_weight(tensors.cast(value, widened(info).dtype), info.device)
            self.by_identity[tensors.identity(weight)] = WeightAccumulator(weight, tensor, kind)
            self._bound.clear()
            if old is not None:  # Otherwise the rules keep their counts, which show that the set of weights changes.
                self._clear_rules()
        self._last = list(weights), tensors.validators.for_weights(weights, infos)

    def _is_sharded_like(self, weight: Tensor, tensor: Tensor) -> bool:
        sharding = self.backend.tensors.sharding
        return not sharding.is_spread(weight) or sharding.lies_like(weight, tensor)

    def _carried_over(self, old: WeightAccumulator, weight: Tensor, info: TensorInfo) -> Tensor:
        """The old values, in the weight's present shape and place."""
        tensors = self.backend.tensors
        array = tensors.to_numpy(old.tensor)
        if old.info.shape != info.shape:
            start = np.zeros(info.shape) if self._are_sums else tensors.to_numpy(weight)
            array = overlaid(start.astype(widened(info).dtype), array)
        if tensors.sharding.is_spread(weight):
            return tensors.sharding.spread_like(weight, array)
        return tensors.from_numpy(array, info.device)

    def __getitem__(self, weight: Tensor) -> Tensor:
        return self.by_identity[self.backend.tensors.identity(weight)].tensor

    def apply(
        self,
        rule: type[Optimizer],
        factor: float,
        sources: Sequence[Tensor],
        weights: Sequence[Tensor],
        found_inf: FoundInf | None = None,
        engine: str = "auto",
    ) -> None:
        """Update some weights' accumulators, with `sources` as the rule's gradients and `factor` as its rate.

        `engine` is that of the step's optimizer: if that avoids the GPU kernels, so do the accumulators.
        """
        if not weights:
            return
        tensors, targets = self.backend.tensors, [self[weight] for weight in weights]
        optimizer = self._rules.get(rule) or self._rules.setdefault(rule, rule(on_nonfinite="ignore"))
        core, accumulators = core_of(optimizer), self.by_identity.values()
        if rule not in self._bound:
            core.bind_weights(self.backend, [WeightInfo(self.name(each.weight), each.tensor) for each in accumulators])
            for each in accumulators:
                if each.info.dtype in HALF_TYPES:
                    core.parameter(each.tensor).narrow_type = each.info.dtype
            self._bound.add(rule)
        if engine != "ops" or not any(map(tensors.kernels.accelerator, {each.info.device for each in accumulators})):
            engine = "auto"
        if optimizer.engine != engine:
            optimizer.engine = engine
        core.update(UpdateRequest(list(sources), targets, found_inf=found_inf, lr=factor))


class _BufferStep(Optimizer):
    def update(self, weight: Value, grad: Value, state: State) -> Value:
        # An attention mask holds infinities, and so does a quantization observer until its first batch.
        gap = grad - weight
        return where(abs(gap) < _LARGEST, weight + self.lr * gap, grad)


@dataclasses.dataclass
class _WatchedModel:
    module: weakref.ref[Module]
    prefix: str
    signature: list[Any] | None = None  # Objects whose identities change if a buffer is replaced.
    buffers: dict[str, Tensor] = dataclasses.field(default_factory=dict)


class BufferAverages:
    """Moving averages of floating-point buffers, so that averaged weights get BatchNorm statistics that fit them.

    An average starts from its buffer's value after the first update: before that, a statistic fits no weights. It
    follows its buffer's name, since a forward pass may put a new tensor in that place. No model is kept alive.
    """

    def __init__(self, backend: Backend) -> None:
        self.accumulators = Accumulators(backend)
        self._models: dict[int, _WatchedModel] = {}
        self._named: dict[str, Tensor] = {}
        self._unclaimed: Mapping[str, Array] = {}  # Loaded averages, until their models are known.

    def __getstate__(self) -> object:
        return vars(self) | {"_models": {}}

    def watch(self, modules: Mapping[str, Module], *, quickly: bool = False) -> None:
        """Average these models' buffers too, and look up all buffers. `quickly` reuses the names found earlier."""
        for prefix, module in modules.items():
            if id(module) not in self._models or self._models[id(module)].module() is not module:
                self._models[id(module)] = _WatchedModel(weakref.ref(module), prefix)
        self._models = {key: model for key, model in self._models.items() if model.module() is not None}
        if not any([self._look_up(model, quickly) for model in self._models.values()]):  # noqa: C419
            return
        identity = self.accumulators.backend.tensors.identity
        found: dict[int, tuple[str, Tensor]] = {}
        for model in self._models.values():
            for name, buffer in model.buffers.items():
                found.setdefault(identity(buffer), (model.prefix + name, buffer))
        self._named = {}
        for name, buffer in found.values():
            self._named[free_name(name, self._named)] = buffer
        self.accumulators.track([WeightInfo(*each) for each in self._named.items()], replaced=True)
        self._claim_loaded()

    def modules(self) -> list[Module]:
        return [module for model in self._models.values() if (module := model.module()) is not None]

    def buffers(self) -> list[Tensor]:
        return list(self._named.values())

    def update(
        self, modules: Mapping[str, Module] | None, rate: Callable[[], float], engine: str, found_inf: FoundInf | None
    ) -> None:
        """Move the averages of these models' buffers towards them. None stands for all the models."""
        self.watch(modules or {}, quickly=True)
        if buffers := self.buffers():
            self.accumulators.follow(buffers)
            if modules is not None and len(modules) < len(self._models):
                own = {id(each) for module in modules.values() for each in self._models[id(module)].buffers.values()}
                buffers = [buffer for buffer in buffers if id(buffer) in own]
            self.accumulators.apply(_BufferStep, rate(), buffers, buffers, found_inf, engine)

    def averages(self, other_than: Container[int] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """The buffers that have an average, and those averages."""
        self.watch({})
        buffers = [each.weight for key, each in self.accumulators.by_identity.items() if key not in other_than]
        self.accumulators.follow(buffers)
        return buffers, [self.accumulators[buffer] for buffer in buffers]

    def forget(self, identities: Iterable[int]) -> None:
        self.accumulators.keep_only(self.accumulators.by_identity.keys() - set(identities))

    def state_dict(self) -> dict[str, Array]:
        tensors, averaged = self.accumulators.backend.tensors, set(map(id, self.averages()[0]))
        found = {name: tensors.to_numpy(self.accumulators[b]) for name, b in self._named.items() if id(b) in averaged}
        return {**self._unclaimed, **found}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._unclaimed = state
        self.accumulators.keep_only(set())
        self._claim_loaded()

    def _claim_loaded(self) -> None:
        """Give the buffers that are known by now their loaded averages."""
        tensors, unclaimed = self.accumulators.backend.tensors, self._unclaimed
        for name, buffer in self._named.items():
            if name in unclaimed and unclaimed[name].shape == tuple(buffer.shape):
                self.accumulators.follow([buffer])
                info = tensors.describe(average := self.accumulators[buffer])
                with tensors.evaluating(info.device):
                    tensors.assign(average, tensors.restored(unclaimed[name], info.device, info.dtype))
        self._unclaimed = {name: array for name, array in unclaimed.items() if name not in self._named}

    def _look_up(self, model: _WatchedModel, quickly: bool) -> bool:
        """Read a model's buffers again if they may have changed, and tell whether it did.

        Naming them is slow. Of unistep's own backends, only those with a tree of layers can replace one.
        """
        backend, module = self.accumulators.backend, model.module()
        signature: list[Any] | None = None
        if quickly and isinstance(backend, LayerTreeBackend):
            layers = backend.layers_with_buffers(module)
            signature = [each for layer in layers for each in backend.own_mutable_buffers(layer).values()]
        elif quickly and type(backend).__module__.startswith("unistep."):
            signature = []
        known = model.signature
        if known is not None and signature is not None and list(map(id, known)) == list(map(id, signature)):
            return False
        model.signature, model.buffers = signature, dict(_floating_buffers(backend, module))
        return True


def _floating_buffers(backend: Backend, module: Module) -> Iterator[tuple[str, Tensor]]:
    """A model's writable float buffers, including the statistics that its framework keeps among the weights."""
    tensors, found = backend.tensors, backend.buffers(module)
    if statistics := set(map(tensors.identity, backend.running_statistics(module))):
        found = found | {i.name: i.weight for i in backend.weights(module) if tensors.identity(i.weight) in statistics}
    for name, buffer in found.items():
        info = tensors.describe(buffer)
        is_float = info.dtype in ("float32", "float64", *HALF_TYPES) and info.size and not (info.sparse or info.defect)
        if is_float and not tensors.why_not_writable(buffer, info) and tensors.sharding.shard(buffer) is None:
            yield name, buffer
