"""Makes sure that the ranks have one model and one optimizer, and gives them all rank 0's values."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any

import numpy as np

from unistep._checkpoint import tensor_io
from unistep._checkpoint.model import ModelTensors
from unistep._configurable import Edits
from unistep._distributed.buckets import Broadcast, stays_on_device
from unistep._distributed.process_group import ProcessGroup, digest
from unistep._utils.errors import InvalidValueError
from unistep.backends._interface.tensors import PART_TYPE, Tensor, TensorInfo
from unistep.optimizers._legacy import _changes
from unistep.optimizers._rule import rate_at

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep

_LABEL = "a check of the models"


class Likeness:
    def __init__(
        self, wire: ProcessGroup, shards: bool, part: Callable[[ModelTensors], ModelTensors] = lambda m: m
    ) -> None:
        """`part` picks what the ranks have in common, if that is not the whole model."""
        self._wire, self._shards, self._part = wire, shards, part
        self._shared: dict[int, Tensor] = {}  # By identity, what has been given rank 0's values.
        self._weights: Sequence[Tensor] | None = None
        self._unchanged: Callable[[], bool] = bool
        self._of_weights = self._of_settings = 0.0
        self._edits, self._has_new = -1, False

    def signature(self, step: TrainOneStep, weights: Sequence[Tensor]) -> float:
        """A quick number for a roll call. Unless all ranks give the same positive one, they must call `restore`."""
        seen, tensors = self._weights, step._objective.backend.tensors
        if seen is None or len(weights) != len(seen) or not all(map(is_, weights, seen)) or not self._unchanged():
            infos = [tensors.describe(weight) for weight in weights]
            self._weights, self._unchanged = list(weights), tensors.validators.for_weights(weights, infos)
            self._of_weights = digest((_trained(step, weights), [(info.shape, info.dtype) for info in infos]))
            with_frozen = self._part(step._model_tensors()).weights.values()
            self._has_new = any(tensors.identity(info.weight) not in self._shared for info in with_frozen)
        if self._edits != Edits.count:
            self._edits, self._of_settings = Edits.count, digest(_optimizer_settings(step))
        of_rates = digest(rates) if (rates := _scheduled_rates(step)) else 0.0
        of_models = step._objective.used.signature
        return -1.0 if self._has_new else 1 + self._of_weights + self._of_settings + of_rates + of_models

    def restore(self, step: TrainOneStep) -> None:
        """Raise on all ranks if they differ. Otherwise, weights and buffers that are new get rank 0's values."""
        wire, tensors = self._wire, step._objective.backend.tensors
        with wire.together(_LABEL):
            model = self._part(step._model_tensors())
            named = model.named()
            infos = {name: tensors.describe(tensor) for name, tensor in named.items()}
            named = {name: tensor for name, tensor in named.items() if _can_be_written(model, tensor, infos[name])}
            facts = self._facts(step, model, infos, named)
        new = [name for name, tensor in named.items() if tensors.identity(tensor) not in self._shared]
        digests, news = zip(*wire.gather(_LABEL, (digest(facts), new)), strict=True)
        if len(set(digests)) > 1:
            odd = next(rank for rank, each in enumerate(digests) if each != digests[0])
            first, other = (wire.broadcast(_LABEL, facts, root) for root in (0, odd))
            raise InvalidValueError(_difference(first, other, odd))
        if wanted := set().union(*news):
            Broadcast(wire, tensors, 0, [tensor for name, tensor in named.items() if name in wanted])()
            model.after_write()
        self._shared = {tensors.identity(each): each for each in step._model_tensors().named().values()}
        self._weights = None

    def _facts(
        self, step: TrainOneStep, model: ModelTensors, infos: Mapping[str, TensorInfo], named: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """All that must be equal, each under the words that an error would use for it."""
        window, objective = step._window, step._objective
        devices = list(dict.fromkeys(info.device for info in infos.values()))
        facts: dict[str, Any] = {"The framework": model.backend.name}
        for name, info in infos.items():
            facts[repr(name)] = f"{info.dtype} of shape {info.shape}"
        for name, info in infos.items():
            direct = name in named and stays_on_device(self._wire, model.backend.tensors, named[name])
            way = "directly" if direct else "through the host" if name in named else "not at all"
            facts[f"The place of {name!r}"] = f"on its device number {devices.index(info.device)}, and sent {way}"
        common = [name for name in _trained(step, objective.weights()) if name in model.weights]
        trained = {name: place for place, name in enumerate(common)}
        facts |= {f"The weight {name!r}": "trained" if name in trained else "frozen" for name in model.weights}
        facts |= {f"The position of {name!r} among the trained weights": place for name, place in trained.items()}
        options: dict[str, Any] = {
            "accumulate": window.size,
            "loss_reduction": window.reduction,
            "shard_state": self._shards,
        }
        options |= {"batch_weight": "given" if step._weigher.has_batch_weight else "left out"}
        options |= {"ema": step._ema and step._ema.decay, "A dynamic loss scale": step._loss_scale.is_dynamic}
        return facts | options | _optimizer_settings(step) | _scheduled_rates(step) | self._in_optimizer(step, model)

    def _in_optimizer(self, step: TrainOneStep, model: ModelTensors) -> dict[str, Any]:
        """Each weight's group, and any state that it brings from elsewhere, as from training on each rank alone."""
        planner, tensors, facts = step.optimizer._planner, model.backend.tensors, {}
        names = {tensors.identity(info.weight): name for name, info in model.weights.items()}
        for member, (groups, attributes) in planner.combinations(step.optimizer, planner.roster).items():
            if (key := tensors.identity(member.weight)) not in names:
                continue
            facts[f"The group of {names[key]!r}"] = ", ".join(f"groups.{index}" for index in groups) or "none"
            facts[f"What {names[key]!r} says of its own training"] = repr(attributes)
            if member.clock.step and key not in self._shared and planner.sharding is None:
                arrays = (np.ascontiguousarray(member.array(tensors, entry)) for entry in sorted(member.state))
                marks = [zlib.crc32(array.data) for array in arrays], sorted(member.clock.scalars.items())
                state = f"of update {member.clock.step} with checksum {int(digest(marks)):x}"
                facts[f"The optimizer's state for {names[key]!r}"] = state
        return facts


def _can_be_written(model: ModelTensors, tensor: Tensor, info: TensorInfo) -> bool:
    is_numeric = (info.dtype in tensor_io.TYPES or info.dtype in PART_TYPE) and not (info.sparse or info.defect)
    tensors = model.backend.tensors
    return is_numeric and not tensors.why_not_writable(tensor, info) and tensors.sharding.shard(tensor) is None


def _trained(step: TrainOneStep, weights: Sequence[Tensor]) -> list[str]:
    identity = step._objective.backend.tensors.identity
    names = {identity(info.weight): name for name, info in step._model_tensors().weights.items()}
    return [names[identity(weight)] for weight in weights]


def _optimizer_settings(step: TrainOneStep) -> dict[str, Any]:
    """Numbers, flags and text alone: the repr of anything else may hold what differs harmlessly, such as a device."""
    found: dict[str, Any] = {}
    for path, owner in (_changes.owners(step.optimizer) | {"gradient_clipping": step._clip}).items():
        values = {**getattr(owner, "__dict__", {}), **getattr(owner, "_overrides", {})}
        found[path] = type(owner).__name__
        found |= {
            f"{path}.{name}": float(value) if isinstance(value, np.floating) else value
            for name, value in sorted(values.items())
            if isinstance(value, numbers.Real | str) and not name.startswith("_")
        }
    found.pop("optimizer.lr", None)  # Every roll call compares the present rate.
    return found


def _scheduled_rates(step: TrainOneStep) -> dict[str, float]:
    """Those of the groups that have a schedule of their own, which can move without an edit."""
    optimizer = step.optimizer
    return {
        f"groups.{index}.lr": rate_at(rate, optimizer.step_count)
        for index, group in enumerate(optimizer.groups)
        if callable(rate := group._overrides.get("lr"))
    }


def _difference(first: Mapping[str, Any], other: Mapping[str, Any], rank: int) -> str:
    missing = "missing"
    keys = (key for key in (*first, *other) if first.get(key, missing) != other.get(key, missing))
    key = next(keys, None)
    found = (
        f"{key} is {first.get(key, missing)} on rank 0 and {other.get(key, missing)} on rank {rank}."
        if key
        else f"Rank {rank} has its layers in another order than rank 0."
    )
    return (
        f"The ranks must have the same model, optimizer and options. {found} "
        "A model that makes its weights in its first call needs that call on every rank."
    )
