"""Eager passes that leave no effect, to hold a graph against."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import mindspore
import numpy as np

from unistep.backends._interface.compilers import CompilerError, Job, Outcome, Program
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._mindspore.tensors import MindSporeTensors
from unistep.backends._mindspore.usage import is_zero

_TENSORS = MindSporeTensors()


def rehearse(job: Job) -> Outcome:
    with leaving_no_trace(job):
        return job.run(job.inputs, 1.0)


class Branching:
    """A graph whose branches may use different weights. It gives zeros to those that a call leaves out.

    So when a gradient is all zeros, an eager pass shows whether its weight is in use. A strict job's graph branches
    only on sizes, and that answer holds for all inputs of the same shapes.
    """

    def __init__(self, job: Job, program: Program) -> None:
        self._job, self._program = job, program
        self._unused: dict[object, set[int]] = {}

    def __call__(self, inputs: Sequence[Tensor], loss_scale: float) -> Outcome:
        loss, aux, grads = self._program(inputs, loss_scale)
        shapes = tuple(tensor.shape for tensor in inputs)
        doubtful = self._unused.get(shapes, range(len(grads)))
        unused = {place for place in doubtful if grads[place] is not None and is_zero(grads[place])}
        if unused and shapes not in self._unused:
            eager = rehearse(self._job._replace(inputs=inputs))[2]
            confirmed = {place for place, grad in enumerate(eager) if grad is None}
            if self._job.is_strict:
                self._unused[shapes] = confirmed
            unused &= confirmed
        return loss, aux, [None if place in unused else grad for place, grad in enumerate(grads)]


def numbers(outcome: Outcome) -> list[list[Array]]:
    loss, _, grads = outcome
    return [[_TENSORS.to_numpy(loss)], [_TENSORS.to_numpy(grad) for grad in grads if grad is not None]]


def require_agreement(job: Job, found: list[list[Array]], expected: list[list[Array]]) -> None:
    """The compiler gets some code wrong without a word. Only a pass that draws random numbers cannot be checked."""
    # Wide enough for half precision. Gradients are judged together, since one that should be zero is all rounding.
    with np.errstate(all="ignore"):
        errors = [_norm(map(np.subtract, *pair)) for pair in zip(found, expected, strict=True)]
        sizes = [_norm(arrays) for arrays in expected]
    # A batch that overflows shows nothing.
    if not np.isfinite(sizes).all() or all(e <= 0.02 * size + 1e-5 for e, size in zip(errors, sizes, strict=True)):
        return
    for _ in range(3):
        again = itertools.chain(*numbers(rehearse(job)))
        if not all(map(np.array_equal, again, itertools.chain(*expected))):
            return
    raise CompilerError("its loss or its gradients differ from those of an eager pass")


def _norm(arrays: Iterable[Array]) -> float:
    return math.sqrt(sum(float(np.square(np.abs(array), dtype=np.float64).sum()) for array in arrays))


@contextlib.contextmanager
def leaving_no_trace(job: Job) -> Iterator[None]:
    """Put back what a pass can move: tensors and the default generator. Only parameters may move in a graph."""
    parameters = [(each, _TENSORS.copy(each)) for each in job.tensors if isinstance(each, mindspore.Parameter)]
    plain = [each for each in (*job.tensors, *job.inputs) if not isinstance(each, mindspore.Parameter)]
    others, random_state = [(each, _TENSORS.to_numpy(each)) for each in plain], mindspore.get_rng_state()
    try:
        yield
    finally:
        moved = [
            (tensor, mindspore.Tensor(value, tensor.dtype))
            for tensor, value in others
            if _TENSORS.to_numpy(tensor).tobytes() != value.tobytes()
        ]
        for tensor, value in (*parameters, *moved):
            _TENSORS.assign(tensor, value)
        mindspore.set_rng_state(random_state)
    if moved:
        raise CompilerError("the forward pass writes to a tensor that is not a Parameter, which a graph may freeze")
