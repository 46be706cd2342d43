"""Ends a run that has stopped improving."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from unistep._model import weights
from unistep._model.run import Callback, Run
from unistep._utils import checks
from unistep.callbacks._monitor import Monitor


class EarlyStop(Callback):
    """Stops after `patience` epochs in a row in which `monitor` has not beaten its best by more than `min_delta`.

    Args:
        mode: "min" or "max". The loss and the built-in metrics need none.
        restore_best: When `train` returns, give the network the weights and buffers that the best epoch was
            evaluated with. A copy of them is kept on the host, and in checkpoints.
    """

    _leaves_schedules_alone = True
    _best_epoch: int | None
    _weights: dict[str, Any]

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
        restore_best: bool = False,
    ) -> None:
        self._monitor = Monitor("EarlyStop", monitor, mode, min_delta)
        self._patience = checks.integer("patience", patience, at_least=1)
        self._restores = checks.flag("restore_best", restore_best)
        self._forget()

    @property
    def best(self) -> float | None:
        """The best value of `monitor` so far, or None before there is one."""
        return self._monitor.best

    @property
    def best_epoch(self) -> int | None:
        """The epoch that gave `best`."""
        return self._best_epoch

    def on_train_begin(self, run: Run) -> None:
        if not run.resumed:
            self._forget()
        elif self._waited >= self._patience:
            run.stop()

    def on_epoch_end(self, run: Run, logs: Mapping[str, float]) -> None:
        if self._monitor.improves(run, logs):
            self._best_epoch, self._waited, self._weights = run.epoch, 0, {}
            if self._restores:
                self._weights = weights.copy(run.model._network, run._averaged)
        else:
            self._waited += 1
            if self._waited >= self._patience:
                run.stop()

    def on_train_end(self, run: Run) -> None:
        if self._restores and self._weights:
            weights.restore(run.model._network, self._weights)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_epoch": self._best_epoch, "waited": self._waited, "weights": self._weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._monitor.best, self._best_epoch = state["best"], state["best_epoch"]
        self._waited, self._weights = state["waited"], state["weights"]

    def _forget(self) -> None:
        self._monitor.best, self._best_epoch, self._waited, self._weights = None, None, 0, {}

    def _check(self, run: Run) -> None:
        self._monitor.mode(run)

    def _key(self) -> str:
        return f"{type(self).__name__}({self._monitor.name}{', restore_best' * self._restores})"
