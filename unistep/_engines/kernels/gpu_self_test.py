"""Compares a program's GPU kernels with the ops engine on scratch tensors, before they touch a real weight.

A missing or faulty Triton then costs speed, and never gives a wrong update.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unistep._engines.kernels import gpu_codegen
from unistep._engines.kernels.gpu import GpuRunner
from unistep._engines.ops.runner import CompileCache, make_ops_runner
from unistep._engines.runner import GlobalReductions
from unistep._engines.state import place_state, placement_for
from unistep._engines.tasks import Clock, Cohort, Order, ParameterState, Task
from unistep._tracing.program import HALF_TYPES, MASTER, Program, ReductionId
from unistep._utils.errors import UnistepError, UnsupportedError
from unistep.backends._interface.tensor_info import PART_TYPE, Array, Tensor
from unistep.backends._interface.tensors import Tensors

# For half types, one unit in the last place. The others allow for two libraries' exp, log, tanh and pow.
_TOLERANCE = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 1e-5, "float64": 1e-11}
# The share of bfloat16 values that may differ. Rounding errors in float32 flip few; wrong noise flips one in three.
_MAX_FLIPPED = 0.1

_VERDICTS: dict[tuple[object, ...], str] = {}


@functools.lru_cache(maxsize=1024)
def failure(tensors: Tensors, device: str, program: Program, grad_type: str) -> str:
    """Why the program's kernels cannot be used on a device, or an empty string. The first call waits for the device."""
    # Under FSDP2, programs differ from weight to weight and their kernels do not.
    key = device, *(kernel.source for kernel in gpu_codegen.generate(program, grad_type))
    if key not in _VERDICTS:
        tensors.refuse_capture(device)
        with tensors.evaluating(device):
            _VERDICTS[key] = _compare(tensors, device, program, grad_type)
    return _VERDICTS[key]


def _compare(tensors: Tensors, device: str, program: Program, grad_type: str) -> str:
    on_gpu = _ScratchUpdate(tensors, device, program, grad_type, (0,))
    try:
        on_gpu.run()
    except UnistepError:
        raise
    except Exception as error:  # Triton's errors have no common base: they come from Python, MLIR, ptxas and cc.
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed (pip install triton)"
        last_line = str(error).strip().rpartition("\n")[2]
        return f"Triton could not build its kernel ({type(error).__name__}: {last_line})"
    try:
        results = on_gpu.results()
    except RuntimeError as error:  # A GPU reports a kernel's fault at the next wait, and is of no use after it.
        raise UnsupportedError(
            f"{device} failed during a trial of unistep's kernel on scratch tensors. Run again with engine='ops'."
        ) from error
    reference = _ScratchUpdate(tensors, "cpu", program, grad_type, None)
    reference.run()
    for (label, dtype, found), (_, _, expected) in zip(results, reference.results(), strict=True):
        flipped = np.mean((found < expected) | (found > expected)) if dtype == "bfloat16" else 0.0
        if flipped > _MAX_FLIPPED or not _agree(found, expected, _TOLERANCE[PART_TYPE.get(dtype, dtype)]):
            return f"its GPU kernel and the ops engine gave different values for {label} in a trial"
    return ""


def _agree(found: Array, expected: Array, tolerance: float) -> bool:
    # A small element may come from cancellation, so the absolute tolerance follows the typical magnitude.
    sizes = np.abs(expected[np.isfinite(expected)])
    usual = float(np.median(sizes)) if sizes.size else 0.0
    with np.errstate(all="ignore"):
        return bool(np.allclose(found, expected, rtol=tolerance, atol=tolerance * usual, equal_nan=True))


class _ScratchUpdate:
    """One update of random weights by one engine. Its scalars are random too, so that no zero hides a term."""

    def __init__(self, tensors: Tensors, device: str, program: Program, grad_type: str, order: Order) -> None:
        self._tensors, self._device, self._program, self._order = tensors, device, program, order
        self._random = np.random.default_rng(0)
        self._tasks: list[Task] = []
        self._grads: list[Tensor] = []
        self._totals: dict[ReductionId, Tensor] = {}
        # Two chunks with a ragged end, and a tensor that starts off a 16-byte boundary.
        for size, offset in ((gpu_codegen.GEOMETRY.chunk + 5, 0), (gpu_codegen.GEOMETRY.reducing.tile + 3, 1)):
            self._add(size, offset, grad_type)

    def _add(self, size: int, offset: int, grad_type: str) -> None:
        tensors, program = self._tensors, self._program
        shape = (size, 2) if program.storage in PART_TYPE else (size,)
        values = self._random.standard_normal(shape)
        weight = self._tensor(values, offset, program.storage)
        self._grads.append(self._tensor(self._random.standard_normal(shape), offset, grad_type))
        state = {entry.name: self._random.uniform(0.5, 1.5, shape) for entry in program.tensors}
        if MASTER in state:
            state[MASTER][::2] = values[::2]  # The other elements look overwritten by the user.
        info, (address,) = tensors.describe(weight), tensors.addresses([weight])
        parameter = ParameterState(weight, "", len(self._tasks), clock=Clock(1), state=state, address=address)
        parameter.narrow_type = grad_type if grad_type in HALF_TYPES else ""
        task = Task(parameter, info, parameter.real_layout(info), program, 0)
        place_state(tensors, task, placement_for(tensors, task, self._order), defaultdict(lambda: 0.5))
        self._tasks.append(task)

    def _tensor(self, values: Array, offset: int, dtype: str) -> Tensor:
        padded = np.concatenate([values[:offset], values]).astype(self._program.dtype)
        whole = self._tensors.from_numpy(padded.view(dtype)[:, 0] if dtype in PART_TYPE else padded, self._device)
        return self._tensors.read_block(self._tensors.cast(whole, dtype), (slice(offset, len(padded)),))

    def run(self) -> None:
        tensors, tasks, reductions = self._tensors, self._tasks, GlobalReductions([self._program])
        cohorts = [Cohort(task) for task in tasks]
        for cohort in cohorts:
            numbers = self._random.uniform(0.25, 0.75, len(self._program.host_inputs))
            if self._program.rounded:
                numbers[self._program.host_inputs.index(self._program.count)] = 3
            cohort.inputs = tuple(numbers.tolist())
        if self._order is None:
            runner = make_ops_runner(tensors, tasks, range(len(tasks)), cohorts, reductions, CompileCache())
        else:
            grad_types = [tensors.describe(grad).dtype for grad in self._grads]
            runner = GpuRunner(tensors, tasks, range(len(tasks)), cohorts, grad_types)
        runner.start(self._grads, np.array(tensors.addresses(self._grads), np.int64))
        for reduction in reductions.operations:
            self._totals[reduction] = runner.partial_on_device(reduction, self._totals)
        if self._order is not None:  # A kernel that ignored `found_inf` would update twice.
            runner.write_on_device(self._totals, tensors.scalar(math.nan, self._device))
        runner.write_on_device(self._totals, None)
        runner.finish()

    def results(self) -> Sequence[tuple[str, str, Array]]:
        """Each result, after its name for a message and the type whose precision it has."""
        tensors, program = self._tensors, self._program
        found = [("a global reduction", program.dtype, tensors.to_numpy(total)) for total in self._totals.values()]
        for parameter in (task.parameter for task in self._tasks):
            found.append(("the weight", program.storage, tensors.to_numpy(parameter.weight)))
            for name in parameter.state:
                found.append((f"the state {name!r}", program.type_of(name), parameter.array(tensors, name)))
        return found
