"""One comparison: unistep's update against a framework's own, on the same weights and gradients."""

import numpy as np

from benchmarks import timing
from benchmarks.sizes import SIZES


def data(size, sizes=SIZES):
    """Start weights, and two sets of gradients to take in turns."""
    random = np.random.default_rng(0)
    weights, *gradient_sets = ([random.standard_normal(shape, "float32") for shape in sizes[size]] for _ in range(3))
    return weights, gradient_sets


def unistep_side(native, optimizer, arrays, gradient_sets):
    weights = [native.weight(array) for array in arrays]
    sets = [[native.tensor(array) for array in each] for each in gradient_sets]
    grads = []

    def prepare(number):
        # New tensors every time, as a backward pass gives, so that nothing about them can be cached.
        grads[:] = [grad * 1 for grad in sets[number % len(sets)]]
        native.wait(grads)

    def update():
        optimizer.apply_gradients(zip(grads, weights, strict=True))

    return timing.Side("unistep", prepare, update, lambda: [native.numpy(weight) for weight in weights])


def compare(ours, others, rounds, tolerance=1e-5, reference=None):
    """Check the weights after three updates, then time. Gives the fastest other side's name and the spreads.

    A `reference` is not timed, and stands in for the other sides in the check.
    """
    for side in (ours, *others, *filter(None, [reference])):
        timing.run(side, 3)
    for side in [reference] if reference else others:
        if side.same_maths:
            for found, expected in zip(ours.weights(), side.weights(), strict=True):
                np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=side.name)
    times = timing.in_turns([ours, *others], rounds)
    fastest = min(others, key=lambda side: np.median(times[side.name])).name
    ratios = [theirs / mine for theirs, mine in zip(times[fastest], times[ours.name], strict=True)]
    return fastest, *map(timing.Spread.of, (times[fastest], times[ours.name], ratios))


def row(label, result, target):
    """A line of a Markdown table, and whether the target was reached."""
    name, theirs, ours, ratio = result
    reached = target is None or ratio.median >= target
    verdict = "" if target is None else f"{target:g}×" + ("" if reached else " MISSED")
    speed_up = ratio.as_speed_up()
    return (
        f"| {label} | {name} | {theirs.median * 1e3:.3f} | {ours.median * 1e3:.3f} | {speed_up} | {verdict} |",
        reached,
    )


HEADER = "| Case | Against | Theirs, ms | unistep, ms | Speed-up (quartiles) | Target |\n|---|---|--:|--:|--:|--:|"
