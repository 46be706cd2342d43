"""Creates a weight's optimizer state, and moves it to where its engine needs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from unistep._engines import bfloat16
from unistep._engines.ops.interpreter import Interpreter, as_reals, script
from unistep._engines.tasks import Clock, Order, ParameterState, Placement, Task
from unistep._tracing.graph import REDUCTIONS, ancestors, host_function, host_inputs
from unistep._tracing.program import Entry, Program
from unistep._utils.errors import InvalidValueError
from unistep._utils.lazy_array import LazyArray
from unistep.backends._interface.layout import Layout, inverse
from unistep.backends._interface.tensor_info import PART_TYPE, Array, Tensor, block_shape
from unistep.backends._interface.tensors import Tensors

_CACHE_LINE = 64
_UNKNOWN_DEVICE = "?"  # Marks state that is not where its placement says, so that it is moved.
_NEED_A_SHAPE = frozenset({"weight", "reshape", "transpose", "matmul", *REDUCTIONS})


def stored_shape(entry: Entry, layout: Layout) -> tuple[int, ...]:
    return layout.native if entry.shape is None else entry.shape


def placement_for(tensors: Tensors, task: Task, order: Order) -> Placement:
    """Where the weight's engine needs its state. A kernel needs it laid out in memory like the weight."""
    if order is None:
        return Placement(task.program.dtype, task.info.device, None, task.program.rounded)
    device = task.info.device if tensors.kernels.accelerator(task.info.device) else None
    order = (*order, len(order)) if task.info.dtype in PART_TYPE else order
    return Placement(task.program.dtype, device, order, task.program.rounded)


def check_state(task: Task) -> None:
    """Raises if the weight's shape has changed since its state was made."""
    parameter = task.parameter
    for entry in task.program.tensors:
        if parameter.clock.step and entry.name in parameter.state:
            found = tuple(parameter.state[entry.name].shape)
            wanted = block_shape(stored_shape(entry, task.layout), task.block)
            if found != wanted:
                raise InvalidValueError(
                    f"Weight {parameter.name!r} has changed shape: its state {entry.name!r} is {found}, and {wanted} "
                    "is needed. If it was bound only after its first update, bind it first; else make a new optimizer."
                )


def place_state(tensors: Tensors, task: Task, placement: Placement, hyperparameters: Mapping[str, float]) -> None:
    """Leaves the parameter with exactly the state that its program declares, stored as `placement` says."""
    parameter, program = task.parameter, task.program
    tensors.refuse_capture(task.info.device)  # Initialising the state would be recorded, and never run.
    # Until an update has been applied, the state has nothing worth keeping, and the weight may have changed.
    started = parameter.clock.step > 0
    if _is_misplaced(tensors, parameter):
        parameter.placement = parameter.placement._replace(device=_UNKNOWN_DEVICE, order=None)
    names = {entry.name for entry in program.tensors}
    if parameter.placement == placement and started and parameter.state.keys() == names:
        state = parameter.state
    else:
        missing = [entry for entry in program.tensors if not (started and entry.name in parameter.state)]
        with tensors.evaluating(task.info.device):
            first = _initial_values(tensors, task, missing, hyperparameters)
            state = {e.name: _store(tensors, task, e, first.get(e.name), placement) for e in program.tensors}
    parameter.state, parameter.placement, parameter.own_shaped = state, placement, program.own_shaped
    init_scalar_state(task, hyperparameters)


def _is_misplaced(tensors: Tensors, parameter: ParameterState) -> bool:
    """Whether the state is not where its placement says.

    That happens if a weight is spread over its devices in a new way, or after unpickling with torch's `map_location`.
    """
    if parameter.placement.device is None:
        return False
    if tensors.sharding.is_spread(parameter.weight):
        return not all(tensors.sharding.lies_like(parameter.weight, entry) for entry in parameter.state.values())
    return parameter.placement.order is not None and any(
        tensors.describe(entry).device != parameter.placement.device for entry in parameter.state.values()
    )


def init_scalar_state(task: Task, hyperparameters: Mapping[str, float]) -> None:
    """Leaves the parameter with exactly the scalar state that its program declares."""
    parameter, program, scalars = task.parameter, task.program, {}
    if program.scalars:
        firsts = host_function(program.initial, tuple(e.first for e in program.scalars))(hyperparameters, 0, 0, {})
        kept = parameter.clock.scalars if parameter.clock.step else {}
        scalars = {e.name: kept.get(e.name, value) for e, value in zip(program.scalars, firsts, strict=True)}
    parameter.clock = Clock(parameter.clock.step, scalars)


def refill(
    tensors: Tensors, parameter: ParameterState, arrays: Mapping[str, Array | LazyArray], layout: Layout
) -> bool:
    """Loads large state into its present tensors on a device, block by block, from arrays in torch's layout.

    Returns False, having done nothing, if that is not possible. Replacing the tensors instead would double the memory
    in use, because a framework's allocator keeps what is freed.
    """
    device, readers = parameter.placement.device, {}
    if device is None or not arrays or arrays.keys() != parameter.state.keys():
        return False
    for name, array in arrays.items():
        fits = (array.shape, array.dtype) == (layout.shape, parameter.dtype_of(name))
        fits = fits and tuple(parameter.state[name].shape) == layout.native
        if not (fits and isinstance(array, LazyArray) and array.blocks and name not in parameter.own_shaped):
            return False
        readers[name] = array.blocks
    if layout.transposed[0] != layout.shape[0]:  # Then a slice of torch's first axis is not a slice of the weight.
        return False
    for name, blocks in readers.items():
        for rows, values in blocks():
            ranges = tuple(rows if axis == layout.axes[0] else slice(0, n) for axis, n in enumerate(layout.native))
            held = bfloat16.converted(values, parameter.dtype_of(name))
            native = held.reshape(-1, *layout.transposed[1:]).transpose(inverse(layout.axes))
            with tensors.evaluating(device):
                tensors.assign_block(parameter.state[name], ranges, tensors.from_numpy(native, device))
    return True


def _initial_values(
    tensors: Tensors, task: Task, entries: Sequence[Entry], hyperparameters: Mapping[str, float]
) -> dict[str, Tensor]:
    """Evaluates the rule's `init` for some entries. bfloat16 ones are returned as bits."""
    if not entries:
        return {}
    program, device, inputs = task.program, task.info.device, host_inputs(task.program.initial)
    numbers = host_function(program.initial, inputs)(hyperparameters, 0, 0, {})
    scalars = {index: tensors.scalar(number, device) for index, number in zip(inputs, numbers, strict=True)}

    def weight(_: object) -> Tensor:
        reals = as_reals(tensors, task.parameter.weight, task.info.dtype, program.dtype)
        return tensors.to_torch_layout(reals, task.layout)

    def run(entries: Sequence[Entry], shape: tuple[int, ...]) -> list[Tensor]:
        outputs = script(program.initial, tuple(entry.first for entry in entries))
        return Interpreter(tensors, device, program.dtype, scalars).run(outputs, weight, shape)

    filled: dict[str, Array] = {}
    if tensors.sharding.is_spread(task.parameter.weight):  # A whole entry may not fit on one device.
        uniform = [entry for entry in entries if _is_uniform(program, entry)]
        for entry, value in zip(uniform, run(uniform, ()), strict=True):
            number = bfloat16.converted(tensors.to_numpy(value), program.type_of(entry.name))
            filled[entry.name] = np.broadcast_to(number, task.state_shape)
        entries = [entry for entry in entries if entry.name not in filled]
    values = run(entries, task.layout.shape)
    wholes = {
        entry.name: tensors.from_torch_layout(value, task.layout) if entry.shape is None else value
        for entry, value in zip(entries, values, strict=True)
    }
    found = {name: tensors.read_block(whole, task.block) for name, whole in wholes.items()} if task.block else wholes
    found |= {name: _as_bfloat16(tensors, found[name], device) for name in program.rounded if name in found}
    return found | filled


def _is_uniform(program: Program, entry: Entry) -> bool:
    """Whether it has the weight's shape, and is filled with a number that can be computed without that shape."""
    nodes = [program.initial[index] for index in ancestors(program.initial, (entry.first,))]
    return entry.shape is None and not any(
        node.operation in _NEED_A_SHAPE or (node.operation == "broadcast" and node.attribute) for node in nodes
    )


def _as_bfloat16(tensors: Tensors, first: Tensor, device: str) -> Tensor:
    """A bfloat16 entry never starts from the weight, so all its elements are equal and one is enough to convert."""
    shape = tuple(first.shape)
    if 0 in shape:
        return tensors.from_numpy(np.zeros(shape, bfloat16.HELD_AS), device)
    number = tensors.to_numpy(tensors.read_block(first, (slice(0, 1),) * len(shape)) if shape else first)
    return tensors.from_numpy(np.full(shape, bfloat16.nearest(number)), device)


def _store(tensors: Tensors, task: Task, entry: Entry, first: Tensor | None, placement: Placement) -> Tensor:
    """Storage with that placement, holding the initial value `first`, or else the entry's present value."""
    parameter, dtype = task.parameter, task.program.type_of(entry.name)
    present = parameter.state.get(entry.name) if parameter.placement == placement else None
    if first is None and present is not None:
        return present
    if placement.device is None:
        values = parameter.held(tensors, entry.name) if first is None else tensors.to_numpy(first)
        return _host_array(bfloat16.converted(values, dtype), placement)
    is_spread = tensors.sharding.is_spread(parameter.weight)
    if first is None and (parameter.dtype_of(entry.name), parameter.placement.device) == (dtype, placement.device):
        first = parameter.state[entry.name]  # Only its engine or its order in memory changes.
    elif first is None:
        values = bfloat16.converted(parameter.held(tensors, entry.name), dtype)
        first = values if is_spread else tensors.from_numpy(values, placement.device)
    if is_spread:
        first = tensors.sharding.spread_like(parameter.weight, first)
    if present is not None and tuple(present.shape) == tuple(first.shape):
        tensors.assign(present, first)  # Keeps compiled updates, which hold the variable, valid.
        return present
    if placement.order is None or placement.order == tuple(sorted(placement.order)):
        return tensors.variable(first, placement.device)
    in_memory_order = tensors.variable(tensors.transpose(first, placement.order), placement.device)
    return tensors.transpose(in_memory_order, inverse(placement.order))


def _host_array(values: Array, placement: Placement) -> Array:
    """A copy of `values` that starts on a cache line, with its axes in memory in `placement.order`."""
    order = placement.order or tuple(range(values.ndim))
    block = np.empty(values.nbytes + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    flat = block[start : start + values.nbytes].view(values.dtype)
    array = flat.reshape([values.shape[axis] for axis in order]).transpose(inverse(order))
    array[...] = values
    return array
