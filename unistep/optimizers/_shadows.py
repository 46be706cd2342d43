"""A tensor beside each weight, for sums of gradients and for averages."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from operator import is_
from typing import NamedTuple

import numpy as np

from unistep._engines.queueing import Gate
from unistep._tracing.program import HALF_TYPES
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.tensors import Tensor, TensorInfo
from unistep.optimizers._base import Optimizer
from unistep.optimizers._heirs import find_heirs, overlaid


class Shadow(NamedTuple):
    weight: Tensor
    tensor: Tensor
    info: TensorInfo  # The weight's shape, type and device.


def widened(info: TensorInfo) -> TensorInfo:
    """The shape, type and device of a weight's shadow."""
    return TensorInfo(info.shape, "float32" if info.dtype in HALF_TYPES else info.dtype, info.device)


class Shadows:
    """Shadows are float32 or wider, and follow their weights to another device, type or size.

    They are written by rules, as weights are, so that their arithmetic too runs on the engines.
    """

    def __init__(self, backend: Backend, *, are_sums: bool = False) -> None:
        self.backend, self._are_sums = backend, are_sums
        self.by_identity: dict[int, Shadow] = {}
        self.leader: Optimizer | None = None  # The step's. If it keeps clear of a GPU's kernels, so do the shadows.
        self._known: dict[int, WeightInfo] = {}
        self._forget()

    def _forget(self) -> None:
        """Drop all that holds on to the present shadows."""
        self._rules: dict[type[Optimizer], Optimizer] = {}
        self._bound: set[type[Optimizer]] = set()  # The rules that know all of them.
        self._last: tuple[Sequence[Tensor], Callable[[], bool]] = ((), lambda: True)

    def __getstate__(self) -> object:
        # Copied weights have new identities.
        named = [(shadow, self.name(shadow.weight)) for shadow in self.by_identity.values()]
        return self.backend, self.leader, self._are_sums, named

    def __setstate__(self, state: tuple[Backend, Optimizer | None, bool, list[tuple[Shadow, str]]]) -> None:
        self.backend, self.leader, self._are_sums, named = state
        identity = self.backend.tensors.identity
        self.by_identity = {identity(shadow.weight): shadow for shadow, _ in named}
        self._known = {identity(shadow.weight): WeightInfo(name, shadow.weight) for shadow, name in named}
        self._forget()

    def track(
        self, infos: Sequence[WeightInfo], *, replaced: bool = False, others: Set[int] = frozenset()
    ) -> dict[int, int]:
        """Take the names of all of a step's weights, and let go of those that it no longer has.

        Moving or resizing a model can replace its weights, which then hand their shadows on. Gives their heirs'
        identities, and those of `others`. With `replaced`, any tensor that has taken another's name is its heir.
        """
        tensors, old = self.backend.tensors, self._known
        self._known = known = {tensors.identity(info.weight): info for info in infos}
        shadowed = {key: info for key, info in old.items() if key in self.by_identity or key in others}
        gone = {key: info for key, info in shadowed.items() if key not in known}
        new = {key: info for key, info in known.items() if key not in old and key not in self.by_identity}
        if replaced:
            by_name = {info.name: key for key, info in new.items()}
            heirs = {key: by_name[info.name] for key, info in gone.items() if info.name in by_name}
        else:
            renamed = {key: info for key, info in shadowed.items() if key in known and known[key].name != info.name}
            heirs = find_heirs(tensors, gone, new, renamed)
        for key in [key for key in heirs if key in self.by_identity]:
            self.by_identity[heirs[key]] = self.by_identity[key]._replace(weight=known[heirs[key]].weight)
        self.keep_only(known.keys(), are_handed_on=replaced and len(heirs) == len(gone))
        return heirs

    def keep_only(self, identities: Set[int], *, are_handed_on: bool = False) -> None:
        if self.by_identity.keys() - identities:
            self.by_identity = {key: shadow for key, shadow in self.by_identity.items() if key in identities}
            if not are_handed_on:  # A buffer may be replaced in every pass, which must not cost a new plan.
                self._forget()

    def name(self, weight: Tensor) -> str:
        info = self._known.get(self.backend.tensors.identity(weight))
        return info.name if info else ""

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Give each weight a shadow that suits it. A new one, or a new part of one, starts as its weight or as 0."""
        seen, unchanged = self._last
        if len(weights) == len(seen) and all(map(is_, weights, seen)) and unchanged():
            return
        tensors = self.backend.tensors
        infos = [tensors.describe(w).require_readable(f"Weight {self.name(w)!r}") for w in weights]
        for weight, info in zip(weights, infos, strict=True):
            old, kind = self.by_identity.get(tensors.identity(weight)), TensorInfo(info.shape, info.dtype, info.device)
            is_spread = tensors.is_spread(weight)
            if old is not None and old.info == kind and (not is_spread or tensors.lies_like(weight, old.tensor)):
                continue
            with tensors.evaluating(info.device):
                if old is not None:
                    array = tensors.to_numpy(old.tensor)
                    if old.info.shape != info.shape:
                        start = np.zeros(info.shape) if self._are_sums else tensors.to_numpy(weight)
                        array = overlaid(start.astype(widened(info).dtype), array)
                    value = tensors.spread_like(weight, array) if is_spread else tensors.from_numpy(array, info.device)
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
