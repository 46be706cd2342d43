"""A tensor beside each weight, for sums of gradients and for averages."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from operator import is_
from typing import NamedTuple

from unistep._engines.queueing import Gate
from unistep._tracing.program import HALF_TYPES
from unistep.backends._backend import Backend, WeightInfo
from unistep.backends._tensors import Tensor, TensorInfo
from unistep.optimizers._base import Optimizer


class Shadow(NamedTuple):
    weight: Tensor
    tensor: Tensor
    info: TensorInfo  # The weight's shape, type and device.


def widened(info: TensorInfo) -> TensorInfo:
    """The shape, type and device of a weight's shadow."""
    return TensorInfo(info.shape, "float32" if info.dtype in HALF_TYPES else info.dtype, info.device)


class Shadows:
    """Shadows are float32 or wider, and follow their weights to another device or type.

    They are written by rules, as weights are, so that their arithmetic too runs on the engines.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.by_identity: dict[int, Shadow] = {}
        self.leader: Optimizer | None = None  # The step's. If it keeps clear of a GPU's kernels, so do the shadows.
        self._names: dict[int, str] = {}
        self._forget()

    def _forget(self) -> None:
        """Drop all that holds on to the present shadows."""
        self._rules: dict[type[Optimizer], Optimizer] = {}
        self._bound: set[type[Optimizer]] = set()  # The rules that know all of them.
        self._last: tuple[Sequence[Tensor], Callable[[], bool]] = ((), lambda: True)

    def __getstate__(self) -> object:
        # Copied weights have new identities.
        return self.backend, self.leader, [(shadow, self.name(shadow.weight)) for shadow in self.by_identity.values()]

    def __setstate__(self, state: tuple[Backend, Optimizer | None, list[tuple[Shadow, str]]]) -> None:
        self.backend, self.leader, named = state
        self.by_identity = {self.backend.tensors.identity(shadow.weight): shadow for shadow, _ in named}
        self._names = {key: name for key, (_, name) in zip(self.by_identity, named, strict=True)}
        self._forget()

    def track(self, infos: Sequence[WeightInfo], *, replaced: bool = False) -> dict[int, int]:
        """Take the names of all of a step's weights, and let go of those that it no longer has.

        Moving a model can replace its weights, which then hand their shadows on. Gives their heirs' identities.
        With `replaced`, any tensor that has taken another's name is its heir.
        """
        tensors, old_names, heirs = self.backend.tensors, self._names, {}
        self._names = {tensors.identity(info.weight): info.name for info in infos}
        new = {i.name: i.weight for i in infos if i.name and tensors.identity(i.weight) not in self.by_identity}
        for key in (gone := self.by_identity.keys() - self._names.keys()):
            shadow, heir = self.by_identity[key], new.get(old_names.get(key, ""))
            if heir is not None and (replaced or tensors.describe(heir).is_moved(tensors.describe(shadow.weight))):
                heirs[key] = tensors.identity(heir)
                self.by_identity[heirs[key]] = shadow._replace(weight=heir)
        self.keep_only(self._names.keys(), are_handed_on=replaced and len(heirs) == len(gone))
        return heirs

    def keep_only(self, identities: Set[int], *, are_handed_on: bool = False) -> None:
        if self.by_identity.keys() - identities:
            self.by_identity = {key: shadow for key, shadow in self.by_identity.items() if key in identities}
            if not are_handed_on:  # A buffer may be replaced in every pass, which must not cost a new plan.
                self._forget()

    def name(self, weight: Tensor) -> str:
        return self._names.get(self.backend.tensors.identity(weight), "")

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Give each weight a shadow that suits it. A new one starts as a copy of its weight."""
        seen, unchanged = self._last
        if len(weights) == len(seen) and all(map(is_, weights, seen)) and unchanged():
            return
        tensors = self.backend.tensors
        infos = [tensors.describe(weight) for weight in weights]
        for weight, info in zip(weights, infos, strict=True):
            old, kind = self.by_identity.get(tensors.identity(weight)), TensorInfo(info.shape, info.dtype, info.device)
            if old is not None and old.info == kind:
                continue
            with tensors.evaluating(info.device):
                if old is not None and old.info.shape == info.shape:
                    value = tensors.from_numpy(tensors.to_numpy(old.tensor), info.device)
                else:
                    value = tensors.detach(weight)
                tensor = tensors.new_weight(tensors.cast(value, widened(info).dtype), info.device)
            self.by_identity[tensors.identity(weight)] = Shadow(weight, tensor, kind)
            self._bound.clear()
            if old is not None:  # Otherwise the rules keep their counts, which tell that the set of weights changes.
                self._forget()
        self._last = list(weights), tensors.watch_weights(weights, infos)

    def __getitem__(self, weight: Tensor) -> Tensor:
        return self.by_identity[self.backend.tensors.identity(weight)].tensor

    def apply(
        self,
        rule: type[Optimizer],
        factor: float,
        sources: Sequence[Tensor],
        weights: Sequence[Tensor],
        gate: Gate | None = None,
    ) -> None:
        """Update some weights' shadows, with `sources` as the rule's gradients and `factor` as its rate."""
        if not weights:
            return
        targets = [self[weight] for weight in weights]
        if rule not in self._bound:
            self._rules[rule] = optimizer = self._rules.get(rule) or rule(on_nonfinite="ignore")
            named = [WeightInfo(self.name(shadow.weight), shadow.tensor) for shadow in self.by_identity.values()]
            optimizer._bind(self.backend, named, None)
            for shadow in self.by_identity.values():
                if shadow.info.dtype in HALF_TYPES:
                    optimizer._planner.roster.member(shadow.tensor).narrow_type = shadow.info.dtype
            self._bound.add(rule)
        if self._rules[rule].engine != (engine := self._engine()):
            self._rules[rule].engine = engine
        self._rules[rule]._edit("lr", factor)
        self._rules[rule]._apply(list(sources), targets, gate=gate)

    def _engine(self) -> str:
        if self.leader is None or self.leader.engine != "ops":
            return "auto"
        devices = {shadow.info.device for shadow in self.by_identity.values()}
        return "ops" if any(map(self.backend.tensors.accelerator, devices)) else "auto"
