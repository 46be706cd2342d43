"""A step's update, and what follows from it once the host knows whether it was applied."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from unistep._steps.lookahead import Owed
from unistep._utils.signals import DeferSignals
from unistep.backends._interface.backend import Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._averaging import AveragingOptimizer
from unistep.optimizers._core import UpdateReport

if TYPE_CHECKING:
    from unistep._steps.train_one_step import TrainOneStep


class StepReport(NamedTuple):
    """What the last call of a step did."""

    loss: np.floating[Any]
    grad_norm: float | None  # Before clipping. None for a micro-batch that does not end its window.
    lr: float
    updated: bool
    skipped: bool  # Whether a gradient that was not finite, or too large, stopped the update.


def wait_for_more(step: TrainOneStep) -> None:
    """End a call whose micro-batch has not filled the window."""
    _owe(step, Owed(step._window.losses, UpdateReport(None, step._optimizer.current_lr, False, False)))


def update(step: TrainOneStep) -> None:
    """Use up the window, whatever comes of it. The caller has unfolded the model."""
    optimizer, window, ema = step._optimizer, step._window, step._ema
    count, losses = optimizer._count, window.losses
    averaged = frozenset(ema.accumulators.by_identity if ema else ())
    try:
        grads, weights, factor = window.gradients(step._objective.weights)
        grads, factor = step._ranks.summed(step, grads, weights, factor)
        if ema is not None:
            ema.include([weight for grad, weight in zip(grads, weights, strict=True) if grad is not None])
        step._observer.before_update(grads, weights, factor)
        report = _apply(step, grads, weights, factor)
        if report.updated:
            step._ranks.after_update(step)
    finally:
        unsettled = optimizer._unsettled
        stands = unsettled is not None or optimizer._count > count
        window.close(applied=stands)
        if ema is not None and not stands:
            ema.accumulators.keep_only(averaged)  # A weight can still be overwritten before its first update.
        step._observer.after_update()
    if stands:
        gate = unsettled.queued.gate if unsettled else None
        if ema is not None:
            ema.update(step._objective.modules(), optimizer, gate)
        if AveragingOptimizer in type(optimizer).__mro__:  # isinstance is slow for an abstract class.
            cast(AveragingOptimizer, optimizer)._average_buffers(step._objective.modules(), gate)
    _owe(step, Owed(losses, unsettled or report, averaged))


def settle(step: TrainOneStep) -> None:
    """Wait for what a step with sync=False has queued, on this optimizer, and finish this step's last call."""
    ahead = step._lookahead
    if ahead is None or (owed := ahead.owed) is None:
        step._optimizer._settle()
        return
    with DeferSignals():
        try:
            step._optimizer._settle()
        finally:  # The alarm for a skip can raise.
            if owed.report is not None:
                ahead.owed = None
                _conclude(step, owed)


def _apply(step: TrainOneStep, grads: Gradients, weights: Sequence[Tensor], factor: float | None) -> UpdateReport:
    optimizer, window, ahead = step._optimizer, step._window, step._lookahead
    may_overflow = functools.partial(step._loss_scale.can_explain_overflow, window.losses)
    apply = functools.partial(optimizer._apply, grads, weights, step._clip, True, factor, may_overflow)
    if ahead is None:
        return apply(before_write=window.losses.read)
    if step._observer.reads_results or (moved := ahead.moved(window.statistics, weights)) is None:
        return apply()
    report = apply(ahead.note_wait)
    if optimizer._unsettled is not None and (gate := optimizer._unsettled.queued.gate):
        ahead.put_back_if_skipped(moved, gate)
    return report


def _owe(step: TrainOneStep, owed: Owed) -> None:
    if step._lookahead is None:
        _conclude(step, owed)
    else:
        step._lookahead.owed = owed


def _conclude(step: TrainOneStep, owed: Owed) -> None:
    report, loss_scale = owed.report, step._loss_scale
    assert report is not None
    step._last = StepReport(owed.losses.last, *report)
    if report.updated:
        loss_scale.after_update()
    elif report.skipped:
        if step._ema is not None:
            step._ema.accumulators.keep_only(owed.averaged)
            if not owed.averaged:  # It would have been the first update.
                step._ema.buffers.accumulators.keep_only(set())
        # A finite norm is that of the true gradients, so a lower scale would not help.
        if not np.isfinite(report.grad_norm or 0.0) and loss_scale.can_explain_overflow(owed.losses):
            loss_scale.after_overflow()
