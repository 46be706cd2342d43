"""Keeps an optimizer's names and state in step with models that are edited during a run."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from unistep import _networks
from unistep._engines import bfloat16
from unistep._engines.slots import NOWHERE, Clock, Home, Slot, Task
from unistep._engines.state import settle_state
from unistep._utils.lazy_array import fetched
from unistep.backends._interface.backend import Backend, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, Array, Tensor, Tensors
from unistep.optimizers._heirs import overlaid
from unistep.optimizers._roster import Member
from unistep.optimizers._scattering import Scattering

if TYPE_CHECKING:
    from unistep.optimizers._base import Optimizer

# Takes what was bound, and gives its backend, its weights as they are now, and its main network.
Describer: TypeAlias = Callable[[Any], tuple[Backend, Sequence[WeightInfo], object]]


class Bound(NamedTuple):
    """Something that has named an optimizer's weights, as it was then."""

    source: weakref.ref[Any]
    describe: Describer
    outline: dict[int, tuple[tuple[str, ...], tuple[int, ...]]]  # By identity, each weight's names and shape.


def of_network(net: object) -> tuple[Backend, Sequence[WeightInfo], object]:
    return *_networks.weights_of(net), _networks.root(net)


def bind(optimizer: Optimizer, source: object, describe: Describer, *, always: bool = True) -> Sequence[WeightInfo]:
    """Take the names of `source`, and let go of the weights that have left it. It is not kept alive."""
    planner, (backend, infos, model) = optimizer._planner, describe(source)
    tensors = backend.tensors
    outline = {tensors.identity(i.weight): ((i.name, *i.aliases), tensors.describe(i.weight).shape) for i in infos}
    with planner.lock:
        optimizer._settle()
        others = [each for each in planner.bound if each.source() is not None and each.source() is not source]
        before = next((each.outline for each in planner.bound if each.source() is source), None)
        if always or outline != before:
            shared = {key for each in others for key in each.outline}
            former = {key: names for key, (names, _) in (before or {}).items() if key not in shared}
            planner.adopt(optimizer, planner.roster.binding(backend, infos, model, former))
            with contextlib.suppress(TypeError):  # An object with __slots__ has no weak references.
                planner.bound = [*others, Bound(weakref.ref(source), describe, outline)]
    return infos


def is_fully_sharded(optimizer: Optimizer) -> bool:
    """FSDP2 allows no edits, and after a forward pass its model seems to have other weights."""
    return isinstance(optimizer._planner.sharding, Scattering)


def rename(optimizer: Optimizer) -> None:
    """Bind again the models that have changed."""
    if not is_fully_sharded(optimizer):
        for each in optimizer._planner.bound:
            if (source := each.source()) is not None:
                bind(optimizer, source, each.describe, always=False)


def before_plan(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    """As `follow`, if a weight is new or has another size."""
    roster = optimizer._planner.roster
    if roster.members and (not roster.has_all(weights) or _outdated(optimizer)):
        follow(optimizer)


def follow(optimizer: Optimizer) -> None:
    """Give the state the present names and shapes. With sharded state, all ranks must call it."""
    rename(optimizer)
    planner, members = optimizer._planner, _outdated(optimizer)
    if not members or planner.roster.backend is None:
        return
    planner.forget()
    tensors, sharding = planner.roster.backend.tensors, planner.sharding
    wholes = sharding.whole_states(tensors, members) if sharding else [None] * len(members)
    groups, recipes = planner.groups(optimizer, planner.roster), planner.last_recipes(optimizer)
    settings = recipes.settings(0.0, optimizer.step_count)
    for member, whole in zip(members, wholes, strict=True):
        info = tensors.describe(member.weight)
        if member.clock.step and info.dtype in ITEM_SIZE and len(info.shape) == len(member.shape):
            task = planner.task(optimizer, recipes, planner.roster, member, groups[member])
            old = {
                name: fetched(whole[name]) if whole else member.array(tensors, name) for name in whole or member.state
            }
            member.state = _resized(tensors, task, old, settings[task.group][0])
        else:
            member.state, member.clock = {}, Clock()
        member.home, member.shares, member.shape = NOWHERE, None, info.shape


def remembered(optimizer: Optimizer) -> Callable[[], None]:
    """A function that takes back any binding from now on."""
    planner = optimizer._planner
    before = planner.roster, planner.waiting, planner.bound

    def undo() -> None:
        if planner.roster is not before[0]:
            planner.forget()
        planner.roster, planner.waiting, planner.bound = before

    return undo


def _outdated(optimizer: Optimizer) -> list[Member]:
    """Those that have another shape, or a type that cannot train any more."""
    roster = optimizer._planner.roster
    if roster.backend is None or is_fully_sharded(optimizer):
        return []
    described = ((member, roster.backend.tensors.describe(member.weight)) for member in roster.members)
    return [
        member
        for member, info in described
        if not info.defect and (info.shape != member.shape or (member.clock.step and info.dtype not in ITEM_SIZE))
    ]


def _resized(tensors: Tensors, task: Task, old: dict[str, Array], hyperparameters: Any) -> dict[str, Array]:
    """The elements that are new start as in a first update, and the others keep their state."""
    slot, program = task.slot, task.program
    fresh = Slot(slot.weight, slot.name, slot.position, slot.layout)
    settle_state(tensors, task._replace(slot=fresh), Home(program.dtype, None, None, program.rounded), hyperparameters)
    arrays = {name: overlaid(fresh.array(tensors, name), old[name]) for name in fresh.state if name in old}
    return {name: bfloat16.converted(array, program.type_of(name)) for name, array in arrays.items()}
