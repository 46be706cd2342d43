"""Notices when a step's model has other weights or names than its optimizer was told of."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_

from unistep import _networks
from unistep._steps.ema import MovingAverage
from unistep._steps.objective import Objective
from unistep._steps.window import Window
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Tensor
from unistep.optimizers._base import Optimizer
from unistep.optimizers._legacy import _model_edits


class Binding:
    """Gives the model's weights to the parts of a step that keep something for each of them."""

    def __init__(self, objective: Objective, optimizer: Optimizer, window: Window, ema: MovingAverage | None) -> None:
        self._objective, self._optimizer, self._window, self._ema = objective, optimizer, window, ema
        self.weights: Sequence[Tensor] = ()  # The trainable ones of the last call.
        self._models: object = None  # None until the next call has bound them.
        self._structure: list[object] | None = None
        self._tracked: list[object] = []

    def __getstate__(self) -> object:
        return vars(self) | {"_models": None, "_tracked": []}  # A copied optimizer does not know its models.

    def notice(self, weights: Sequence[Tensor]) -> bool:
        """On every call: True if it binds. Names are slow to read, so they are watched only if a group needs them."""
        seen, models = self.weights, self._objective.used.trained
        if weights is seen and models is self._models:  # From a graph, whose guard has seen no change.
            return False
        structure = self._read_structure() if self._optimizer.groups else None
        is_same = len(weights) == len(seen) and all(map(is_, weights, seen)) and models is self._models
        if binds := not (is_same and structure == self._structure):
            self._track(_model_edits.bind(self._optimizer, self._objective, _described))
        self.weights, self._models, self._structure = weights, models, structure
        return binds

    def review(self) -> None:
        """For a save or a load: look for the edits that leave the trainable weights as they were, too."""
        if not _model_edits.is_fully_sharded(self._optimizer):
            self._track(self.review_optimizer())

    def review_optimizer(self) -> Sequence[WeightInfo]:
        """The part of that which `_model_edits.remembered` can take back."""
        self._models = None
        return _model_edits.bind(self._optimizer, self._objective, _described)

    def _track(self, infos: Sequence[WeightInfo]) -> None:
        tensors = self._objective.backend.tensors
        described = [(info, tensors.describe(info.weight)) for info in infos]
        outline: list[object] = [(info.name, tensors.identity(info.weight), each[:2]) for info, each in described]
        if outline != self._tracked:
            self._tracked, infos = outline, [info for info, each in described if each.dtype in ITEM_SIZE]
            self._window.track(infos)
            if self._ema is not None:
                self._ema.accumulators.track(infos)

    def _read_structure(self) -> list[object] | None:
        if not any(group._may_select_by_name for group in self._optimizer.groups):
            return None
        return list(map(self._objective.backend.structure, self._objective.modules().values()))


def _described(objective: Objective) -> tuple[Backend, Sequence[WeightInfo], object]:
    return objective.backend, objective.describe_weights(), _networks.root(objective.function)
