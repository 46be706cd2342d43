"""The loss and the metrics of one pass over the data, as figures for the whole of it."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unistep._batch_weight import BatchWeight
from unistep._model.meters import Meter
from unistep._model.network import Batch, Network, host_copy
from unistep._model.pass_loss import PassLoss
from unistep._model.scoring import Scored, Scorer
from unistep._utils.errors import UnistepError, some, warn
from unistep._utils.signals import DeferSignals
from unistep._utils.trees import map_leaves

_BYTES_AN_EXCHANGE = 1 << 24  # From all ranks together.
_LABEL = "an exchange of metrics"


class Tally:
    """With other ranks, the loss is always that of them all, and a metric is of one of two kinds.

    One that can combine sees this rank's batches alone. Any other is shown every rank's outputs and labels, batch
    by batch and rank by rank. Those are held back on the host, to be sent many at a time.
    """

    def __init__(self, network: Network, meters: Sequence[Meter]) -> None:
        self._network, self.meters, self._tensors = network, meters, network.backend.tensors
        self._team, is_sharded = network.team, network.team.data_comm.size > 1
        self._shown = [meter for meter in meters if is_sharded and not meter.can_combine(network.backend)]
        self._own = [meter for meter in meters if meter not in self._shown]
        for meter in meters:
            meter.is_across_ranks = not self._team.is_alone
        self._loss = PassLoss()
        self._held: list[Scored | None] = []
        self._scorer = Scorer(network)
        self.nonfinite = self._held_bytes = 0
        self._tried: set[str] = set()
        self._set_aside: list[dict[str, Any]] = []

    def facts(self) -> dict[str, Any]:
        """What must be alike on all ranks."""
        return {
            "metrics": [m.name for m in self.meters],
            "the list of metrics without merge()": [m.name for m in self._shown],
        }

    def reset(self) -> None:
        self._loss = PassLoss()
        self.nonfinite, self._held, self._held_bytes = 0, [], 0
        for meter in self.meters:
            meter.reset(self._tensors)

    def count(self, weight: BatchWeight, loss: float, *, is_exact: bool = True) -> None:
        self._loss.add(weight, loss, is_exact=is_exact)

    def measure(self, batch: Batch, own: BatchWeight, loss: float, output: Any) -> None:
        """Take one of this rank's batches, with its own loss. `output` is None if there is none for the metrics."""
        weight = own.rows if self._loss.counts_rows else own.items
        counts = weight and output is not None and self.meters
        scored = self._scorer(batch, weight, output, float(loss)) if counts else None
        if self._shown:
            self._held.append(host_copy(scored))
            map_leaves(self._note_size, self._held[-1])
        if scored and self._own:
            self._update(self._own, scored)

    @property
    def is_full(self) -> bool:
        return self._held_bytes * self._team.data_comm.size >= _BYTES_AN_EXCHANGE

    def exchange(self) -> None:
        """Show the metrics what has been held back. All ranks call it, and when they do changes no figure."""
        if self._shown:
            everyones = self._team.data_comm._wire.gather(_LABEL, self._held)
            self._held, self._held_bytes = [], 0
            for scored in filter(None, itertools.chain(*itertools.zip_longest(*everyones))):
                self._update(self._shown, scored._replace(output=self._network.as_tensors(scored.output)))

    @property
    def loss(self) -> float:
        return self._loss.value

    def figures(self) -> dict[str, float]:
        """All ranks call it, and get the same."""
        team, parts = self._team, []
        self.exchange()
        if team.data_comm.size > 1 and self._own:
            own = {meter.name: meter.part(self._tensors) for meter in self._own if meter.has_measured}
            parts = team.data_comm._wire.gather(_LABEL, own)
        found = {"loss": self.loss}
        with team.together(_LABEL):
            # Only a metric that has seen a batch is sure to have made its variables.
            for meter in (meter for meter in self.meters if meter.has_measured):
                of_ranks = [part[meter.name] for part in parts if meter.name in part]
                found[meter.name] = meter.combined(of_ranks, self._tensors) if of_ranks else meter.result()
        for of_rank in reversed(team.gather(_LABEL, found)):
            found |= of_rank
        return {"loss": found["loss"]} | {meter.name: found.get(meter.name, math.nan) for meter in self.meters}

    def state(self) -> dict[str, Any]:
        """Without what is held back."""
        meters = {
            m.name: {"state": m.state(self._tensors), "result": _result(m)} for m in self.meters if m.has_measured
        }
        idle = [] if self._team.is_alone else [meter.name for meter in self.meters if not meter.has_measured]
        return self._loss.state() | {"nonfinite": self.nonfinite, "metrics": meters, "idle": idle}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._loss = PassLoss.from_state(state, self._network.weigher.reduction == "sum")
        self.nonfinite = state["nonfinite"]
        partial = []
        for meter in self.meters if self._loss.weight else ():
            if (saved := state["metrics"].get(meter.name)) is not None:
                meter.load_state(saved["state"], self._tensors)
            if _result(meter) != saved["result"] if saved else meter.name not in state.get("idle", ()):
                partial.append(meter.name)
        if partial:
            warn(
                f"This epoch's training figure for {some(partial)} will lack its earlier batches: the metric is new, "
                "or keeps its counts out of reach. Give it state_dict() and load_state_dict()."
            )

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """A context for another pass. The metrics are the user's objects, so one set serves every pass."""
        self.exchange()
        depth = len(self._set_aside)
        try:
            self._set_aside.append(self.state())
            self.reset()
            yield
        finally:
            with DeferSignals(), self._network.lock:
                while len(self._set_aside) > depth:
                    self.load_state(self._set_aside.pop())

    def state_of_training(self) -> dict[str, Any]:
        """For a checkpoint, which can be saved between an evaluation's batches."""
        return self._set_aside[0] if self._set_aside else self.state()

    def _update(self, meters: Sequence[Meter], scored: Scored) -> None:
        for meter in meters:
            meter.update(scored, self._network.as_tensors)
            if meter.name not in self._tried:
                _try_result(meter)
                self._tried.add(meter.name)

    def _note_size(self, leaf: Any) -> Any:
        self._held_bytes += getattr(leaf, "nbytes", 8)
        return leaf


def _try_result(meter: Meter) -> None:
    """A metric that cannot go into a history fails on the first batch, and not after an epoch."""
    try:
        meter.result()
    except UnistepError:
        raise
    except Exception:  # Some have no value yet, such as an AUC that has seen one class.
        return


def _result(meter: Meter) -> str | None:
    """As text, in which NaN equals NaN."""
    try:
        return repr(meter.result())
    except Exception:
        return None
