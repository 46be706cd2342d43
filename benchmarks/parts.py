"""Where the time goes in the cases that are nearest to their targets, by a timer around each part. It has no target."""

import collections
import contextlib
import gc
import importlib
import time
from unittest import mock

import numpy as np

from benchmarks import timing, update, with_optax
from benchmarks.suites import clipped_adamw
from benchmarks.whole import suite as whole
from unistep import WithLoss
from unistep._engines.plan import LocalPlan

# MindSpore takes over a second to make 1,000 new gradients.
SIZES = {"torch": ("small", "many"), "paddle": ("small", "many", "large"), "mindspore": ("small",), "jax": ()}
COLUMNS = ("Passes", "Kernel", "Checks", "Versions")


def _row(title, side, rounds, passes=(), checks_overlap=False):
    """`passes` has (object, name of a function) pairs. With `checks_overlap` they end during the checks."""
    timing.run(side, 3)
    (plan,) = (thing for thing in gc.get_objects() if type(thing) is LocalPlan)
    parts = {
        "Kernel": [(plan, "_update_in_one_call")],
        "Checks": [(plan, "fits")],
        "Versions": [(plan.tensors, "after_update")],
    }
    if passes:
        parts["Passes"] = [*passes, *(parts.pop("Checks") if checks_overlap else ())]
    seconds = collections.defaultdict(list)

    def timed(function, times):
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            times.append(time.perf_counter() - start)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in (place for places in parts.values() for place in places):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), seconds[name])))
        total = np.median(timing.in_turns([side], rounds)[side.name])
    found = {column: sum(np.median(seconds[name]) for _, name in places) for column, places in parts.items()}
    cells = [total, *map(found.get, COLUMNS), total - sum(found.values())]
    return f"| {title} | {' | '.join('' if cell is None else f'{cell * 1e6:,.0f}' for cell in cells)} |", True


def _torch_step(rounds):
    from benchmarks.whole import with_torch
    from unistep.backends._torch import internals

    side = whole.side(with_torch, "MLP", whole.loops(with_torch)[0])
    return _row("torch, MLP step", side, rounds, [(WithLoss, "forward"), (internals, "gradients")])


def _jax_step(rounds):
    from benchmarks.native.with_jax import MODELS
    from unistep.backends._jax.compiling import JittedPasses

    make, make_batch = MODELS["MLP"]
    side = with_optax.sides_for(make, make_batch(np.random.default_rng(0)))[0]
    return _row("jax, MLP step", side, rounds, [(JittedPasses, "__call__")], checks_overlap=True)


def parts(framework, options):
    yield f"| Case | All, µs | {' | '.join(COLUMNS)} | Other Python |\n|---|{'--:|' * 6}", True
    native = importlib.import_module(f"benchmarks.native.with_{framework}")
    for size in filter(options.sizes.__contains__, SIZES[framework]):
        gc.collect()
        arrays = update.data(size)
        yield _row(f"{framework}, {size}", update.unistep_side(native, clipped_adamw(), *arrays), options.rounds)
    if step := {"torch": _torch_step, "jax": _jax_step}.get(framework):
        gc.collect()
        yield step(options.rounds)
