"""Makes a weight's state, and moves it to where its engine needs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from unistep._engines import bfloat16
from unistep._engines.interpreter import Interpreter, script
from unistep._engines.slots import Clock, Home, Slot, Task
from unistep._tracing.graph import REDUCTIONS, ancestors, host_function, host_inputs
from unistep._tracing.program import Entry, Program
from unistep._utils.errors import InvalidValueError
from unistep._utils.lazy_array import LazyArray
from unistep.backends._interface.layout import Layout, inverse
from unistep.backends._interface.tensors import PART_TYPE, Array, Tensor, Tensors, block_shape

_CACHE_LINE = 64
_ASTRAY = "?"  # The device of state that is not where its home said.
_NEED_A_SHAPE = frozenset({"weight", "reshape", "transpose", "matmul", *REDUCTIONS})


def stored_shape(entry: Entry, layout: Layout) -> tuple[int, ...]:
    return layout.native if entry.shape is None else entry.shape


def as_reals(tensors: Tensors, tensor: Tensor, storage: str, dtype: str) -> Tensor:
    """A weight or gradient stored as `storage`, as real numbers of the arithmetic type `dtype`."""
    tensor = tensors.detach(tensor)
    if storage in PART_TYPE:
        return tensors.as_pairs(tensor)
    return tensor if storage == dtype else tensors.cast(tensor, dtype)


def check_state(task: Task) -> None:
    slot = task.slot
    for entry in task.program.tensors:
        if slot.clock.step and entry.name in slot.state:
            found, wanted = (
                tuple(slot.state[entry.name].shape),
                block_shape(stored_shape(entry, task.layout), task.block),
            )
            if found != wanted:
                raise InvalidValueError(
                    f"Weight {slot.name!r} has changed shape: its state {entry.name!r} is {found}, and {wanted} "
                    "is needed. If it was bound only after its first update, bind it first; else make a new optimizer."
                )


def settle_state(tensors: Tensors, task: Task, home: Home, hyperparameters: Mapping[str, float]) -> None:
    """Leave the slot with exactly the state that its program declares, at `home`."""
    slot, program = task.slot, task.program
    tensors.refuse_capture(task.info.device)  # The state would count as filled, and never be.
    # Until an update has been applied, the state has nothing worth keeping, and the weight may have changed.
    started = slot.clock.step > 0
    if _has_strayed(tensors, slot):
        slot.home = slot.home._replace(device=_ASTRAY, order=None)
    if slot.home == home and started and slot.state.keys() == {entry.name for entry in program.tensors}:
        state = slot.state
    else:
        missing = [entry for entry in program.tensors if not (started and entry.name in slot.state)]
        with tensors.evaluating(task.info.device):
            first = _first_values(tensors, task, missing, hyperparameters)
            state = {entry.name: _store(tensors, task, entry, first.get(entry.name), home) for entry in program.tensors}
    slot.state, slot.home, slot.own_shaped = state, home, program.own_shaped
    settle_clock(task, hyperparameters)


def _has_strayed(tensors: Tensors, slot: Slot) -> bool:
    """Whether a weight has been spread over devices in another way than its state. Or whether a GPU kernel's state is
    not at its home, as after unpickling with torch's `map_location`."""
    if slot.home.device is None:
        return False
    if tensors.sharding.is_spread(slot.weight):
        return not all(tensors.sharding.lies_like(slot.weight, entry) for entry in slot.state.values())
    return slot.home.order is not None and any(
        tensors.describe(entry).device != slot.home.device for entry in slot.state.values()
    )


def settle_clock(task: Task, hyperparameters: Mapping[str, float]) -> None:
    """Leave the slot with exactly the scalar state that its program declares."""
    slot, program, scalars = task.slot, task.program, {}
    if program.scalars:
        firsts = host_function(program.initial, tuple(e.first for e in program.scalars))(hyperparameters, 0, 0, {})
        kept = slot.clock.scalars if slot.clock.step else {}
        scalars = {e.name: kept.get(e.name, value) for e, value in zip(program.scalars, firsts, strict=True)}
    slot.clock = Clock(slot.clock.step, scalars)


def refill(tensors: Tensors, slot: Slot, arrays: Mapping[str, Array | LazyArray], layout: Layout) -> bool:
    """Overwrite large state on a device from blocks in torch's layout. False, with nothing done, if that cannot be.

    Replacing it instead would take the memory twice, for a framework's allocator keeps what it is given back.
    """
    device, readers = slot.home.device, {}
    if device is None or not arrays or arrays.keys() != slot.state.keys():
        return False
    for name, array in arrays.items():
        fits = (array.shape, array.dtype, tuple(slot.state[name].shape)) == (
            layout.shape,
            slot.dtype_of(name),
            layout.native,
        )
        if not (fits and isinstance(array, LazyArray) and array.blocks and name not in slot.own_shaped):
            return False
        readers[name] = array.blocks
    if layout.transposed[0] != layout.shape[0]:  # Then a range of torch's first axis is none of the weight's.
        return False
    for name, blocks in readers.items():
        for rows, values in blocks():
            ranges = tuple(rows if axis == layout.axes[0] else slice(0, n) for axis, n in enumerate(layout.native))
            held = bfloat16.converted(values, slot.dtype_of(name))
            native = held.reshape(-1, *layout.transposed[1:]).transpose(inverse(layout.axes))
            with tensors.evaluating(device):
                tensors.assign_block(slot.state[name], ranges, tensors.from_numpy(native, device))
    return True


def _first_values(
    tensors: Tensors, task: Task, entries: Sequence[Entry], hyperparameters: Mapping[str, float]
) -> dict[str, Tensor]:
    """As they are held."""
    if not entries:
        return {}
    program, device, inputs = task.program, task.info.device, host_inputs(task.program.initial)
    numbers = host_function(program.initial, inputs)(hyperparameters, 0, 0, {})
    scalars = {index: tensors.scalar(number, device) for index, number in zip(inputs, numbers, strict=True)}

    def weight(_: object) -> Tensor:
        reals = as_reals(tensors, task.slot.weight, task.info.dtype, program.dtype)
        return tensors.to_torch_layout(reals, task.layout)

    def run(entries: Sequence[Entry], shape: tuple[int, ...]) -> list[Tensor]:
        outputs = script(program.initial, tuple(entry.first for entry in entries))
        return Interpreter(tensors, device, program.dtype, scalars).run(outputs, weight, shape)

    filled: dict[str, Array] = {}
    if tensors.sharding.is_spread(task.slot.weight):  # No one device need have room for all of an entry.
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
    found |= {name: _nearest(tensors, found[name], device) for name in program.rounded if name in found}
    return found | filled


def _is_uniform(program: Program, entry: Entry) -> bool:
    """Whether it is shaped like the weight, and starts as one number that can be worked out without that shape."""
    nodes = [program.initial[index] for index in ancestors(program.initial, (entry.first,))]
    return entry.shape is None and not any(
        node.operation in _NEED_A_SHAPE or (node.operation == "broadcast" and node.attribute) for node in nodes
    )


def _nearest(tensors: Tensors, first: Tensor, device: str) -> Tensor:
    """A rounded entry does not start from the weight, so it starts as one number throughout."""
    shape = tuple(first.shape)
    if 0 in shape:
        return tensors.from_numpy(np.zeros(shape, bfloat16.HELD_AS), device)
    number = tensors.to_numpy(tensors.read_block(first, (slice(0, 1),) * len(shape)) if shape else first)
    return tensors.from_numpy(np.full(shape, bfloat16.nearest(number)), device)


def _store(tensors: Tensors, task: Task, entry: Entry, first: Tensor | None, home: Home) -> Tensor:
    """Storage at `home` that holds `first`, or else the entry's present value."""
    slot, dtype = task.slot, task.program.type_of(entry.name)
    present = slot.state.get(entry.name) if slot.home == home else None
    if first is None and present is not None:
        return present
    if home.device is None:
        values = slot.held(tensors, entry.name) if first is None else tensors.to_numpy(first)
        return _host_array(bfloat16.converted(values, dtype), home)
    is_spread = tensors.sharding.is_spread(slot.weight)
    if first is None and (slot.dtype_of(entry.name), slot.home.device) == (dtype, home.device):
        first = slot.state[entry.name]  # It only changes engines, or its order in memory.
    elif first is None:
        values = bfloat16.converted(slot.held(tensors, entry.name), dtype)
        first = values if is_spread else tensors.from_numpy(values, home.device)
    if is_spread:
        first = tensors.sharding.spread_like(slot.weight, first)
    if present is not None and tuple(present.shape) == tuple(first.shape):
        tensors.assign(present, first)  # Keeps compiled updates, which hold the variable, valid.
        return present
    if home.order is None or home.order == tuple(sorted(home.order)):
        return tensors.variable(first, home.device)
    return tensors.transpose(tensors.variable(tensors.transpose(first, home.order), home.device), inverse(home.order))


def _host_array(values: Array, home: Home) -> Array:
    """A copy of `values` that starts on a cache line, with its axes in memory in `home.order`."""
    order = home.order or tuple(range(values.ndim))
    size = values.nbytes
    block = np.empty(size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    flat = block[start : start + size].view(values.dtype)
    array = flat.reshape([values.shape[axis] for axis in order]).transpose(inverse(order))
    array[...] = values
    return array
