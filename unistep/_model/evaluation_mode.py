"""Evaluation mode for a pass over some data, which steps aside between batches for whoever may want to save."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from unistep._interrupts import Abortable, Uninterrupted, edge
from unistep._model.network import Network


class EvaluationMode:
    """In this block the modes and the weights are not those of training, so other threads and handlers wait."""

    call: Callable[..., Any]  # In the backbone's place.

    def __init__(self, network: Network, averaged: bool) -> None:
        self._network, self._averaged = network, averaged
        self._block, self._stack = Abortable(), contextlib.ExitStack()

    @edge
    def __enter__(self) -> EvaluationMode:
        self._block.__enter__()
        try:
            with Uninterrupted():
                self._stack.enter_context(self._network.lock)
                self.call = self._stack.enter_context(self._network.evaluating(self._averaged))
        except BaseException:
            self.__exit__()
            raise
        return self

    @edge
    def __exit__(self, *_: object) -> None:
        try:
            with Uninterrupted():
                self._stack.close()
        finally:
            self._block.__exit__()

    def between_batches(self, *, in_step: bool) -> None:
        """`in_step` says that all ranks are here."""
        team = self._network.team
        has_signals = in_step and team.has_signals
        # A sharded average takes all ranks to make, so one cannot step aside alone.
        if has_signals or (team.is_alone and (self._block.keeps_any or self._network.lock.is_wanted)):
            self.__exit__()
            if has_signals:
                team.handle_signals()
            self.__enter__()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        lock = self._network.lock
        outer = lock.users_code
        try:
            lock.users_code = outer or ["an evaluation's loader"]
            yield
        finally:
            lock.users_code = outer
