"""Evaluation mode for a pass over some data, which steps aside between batches for whoever may want to save."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from unistep._model.network import Network
from unistep._utils.signals import DeferSignals, DeferUserHandlers, signal_atomic


class EvaluationMode:
    """In this block the modes and the weights are not those of training, so other threads and handlers wait."""

    call: Callable[..., Any]  # In the backbone's place.

    def __init__(self, network: Network, averaged: bool) -> None:
        self._network, self._averaged, self._lock, self._team = network, averaged, network.lock, network.team
        self._block, self._modes = DeferUserHandlers(), contextlib.ExitStack()

    @signal_atomic
    def __enter__(self) -> EvaluationMode:
        self._block.__enter__()
        try:
            self._lock.__enter__()
        except BaseException:
            self._block.__exit__()
            raise
        # Training or another evaluation would count its batches into this one's figures.
        self._reserved_before, self._lock.reserved_for = self._lock.reserved_for, threading.get_ident()
        try:
            self._set_modes()
        except BaseException:
            self.__exit__()
            raise
        return self

    @signal_atomic
    def __exit__(self, *_: object) -> None:
        try:
            self._modes.close()
        finally:
            self._lock.reserved_for = self._reserved_before
            self._lock.__exit__()
            self._block.__exit__()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Round the loader, which may wait for long. Handlers run at once there."""
        # A sharded average takes all ranks to make, so one cannot step aside alone.
        aside = self._aside if self._team.is_alone else contextlib.nullcontext
        with self._lock.running("an evaluation's loader"), self._block.admitting(aside):
            yield

    def between_batches(self, *, in_step: bool) -> None:
        """`in_step` says that all ranks are here."""
        if in_step and self._team.has_signals:
            with self._aside():
                self._team.handle_signals()
        elif self._team.is_alone and self._lock.is_wanted_for_a_save:
            with self._aside(), DeferSignals():
                self._lock.__exit__()
                self._lock.__enter__()

    def _set_modes(self) -> None:
        self.call = self._modes.enter_context(self._network.evaluating(self._averaged))

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        with DeferSignals():
            self._modes.close()
        try:
            yield
        finally:
            with DeferSignals():
                self._set_modes()
