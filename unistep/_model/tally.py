"""The loss and the metrics of one pass over the data, as figures for the whole of it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unistep._errors import UnistepError, some, warn
from unistep._interrupts import Uninterrupted
from unistep._model.meters import Meter
from unistep._model.network import Batch, Network


class Tally:
    def __init__(self, network: Network, meters: Sequence[Meter]) -> None:
        self._network, self.meters, self._tensors = network, meters, network.backend.tensors
        self._total = self._weight = 0.0
        self.nonfinite, self._measured, self._is_tried = 0, False, False

    def reset(self) -> None:
        self._total = self._weight = 0.0
        self.nonfinite, self._measured = 0, False
        for meter in self.meters:
            meter.reset(self._tensors)

    def add(self, batch: Batch, weight: float, loss: float, output: Any) -> None:
        """`output` is None if there is none for the metrics."""
        if not weight:
            return
        self._total += loss if self._network.window.reduction == "sum" else loss * weight
        self._weight += weight
        if output is None or not self.meters:
            return
        label = batch.label
        if not all(meter.takes_arrays for meter in self.meters):
            label = self._network.as_tensors(label)
        for meter in self.meters:
            meter.update(output, label, weight)
        self._measured = True
        if not self._is_tried:
            self._try_results()

    @property
    def loss(self) -> float:
        if not self._weight:
            return math.nan
        return self._total if self._network.window.reduction == "sum" else self._total / self._weight

    def figures(self) -> dict[str, float]:
        return {"loss": self.loss} | {m.name: m.result() if self._measured else math.nan for m in self.meters}

    def state(self) -> dict[str, Any]:
        meters = {
            m.name: {"state": m.state(self._tensors), "result": _result(m)} for m in self.meters if self._measured
        }
        return {"total": self._total, "weight": self._weight, "nonfinite": self.nonfinite, "metrics": meters}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._total, self._weight, self.nonfinite = state["total"], state["weight"], state["nonfinite"]
        partial = []
        for meter in self.meters if self._weight else ():
            if (saved := state["metrics"].get(meter.name)) is not None:
                self._measured = True
                meter.load_state(saved["state"], self._tensors)
            if saved is None or _result(meter) != saved["result"]:
                partial.append(meter.name)
        if partial:
            warn(
                f"This epoch's training figure for {some(partial)} will lack its earlier batches: the metric is new, "
                "or keeps its counts out of reach. Give it state_dict() and load_state_dict()."
            )

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """A context for another pass. The metrics are the user's objects, so one set serves every pass."""
        state = self.state()
        try:
            self.reset()
            yield
        finally:
            with Uninterrupted():
                self.load_state(state)

    def _try_results(self) -> None:
        """A metric that cannot go into a history fails on the first batch, and not after an epoch."""
        for meter in self.meters:
            try:
                meter.result()
            except UnistepError:
                raise
            except Exception:  # Some have no value yet, such as an AUC that has seen one class.
                continue
        self._is_tried = True


def _result(meter: Meter) -> str | None:
    """As text, in which NaN equals NaN."""
    try:
        return repr(meter.result())
    except Exception:
        return None
