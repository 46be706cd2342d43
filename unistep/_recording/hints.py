"""Likely causes of a difference between two runs, as sentences for the report."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from unistep._recording import tolerances
from unistep._recording.log import StepRecord
from unistep._recording.pairing import WeightPair
from unistep._recording.sketch import BLOCK, Sketcher, TensorSummary, estimated_norm, ratio
from unistep.backends._interface.tensors import Array


def moments(summary: TensorSummary, size: int) -> tuple[float, float]:
    mean = summary.total / (size or 1)
    return mean, math.sqrt(max(0, summary.norm**2 / (size or 1) - mean**2))


@functools.lru_cache(maxsize=8)
def _sketch_of_ones(size: int) -> Array:
    sketcher = Sketcher()
    for start in range(0, size, BLOCK):
        sketcher.add(np.ones(min(BLOCK, size - start)))
    return sketcher.summary().sketch


def values(a: TensorSummary, b: TensorSummary, size: int) -> str | None:
    """How one tensor was made from the other, if in a simple way."""
    if size < 3 or a.nonfinite or b.nonfinite:
        return None
    if (factor := ratio(a, b)) is not None:
        return f"B's values are {_times(factor)} A's."
    limit = 1e-6 * tolerances.larger_norm((a, b))
    if abs(a.norm - b.norm) <= limit and abs(a.total - b.total) <= limit * math.sqrt(size):
        return "It seems to hold the same values in another order."
    (mean_a, deviation_a), (mean_b, deviation_b) = moments(a, size), moments(b, size)
    if deviation_a and size <= 100_000_000:
        factor = deviation_b / deviation_a
        offset = mean_b - factor * mean_a
        left = estimated_norm(b.sketch - factor * a.sketch - offset * _sketch_of_ones(size))
        if left < 1e-3 * estimated_norm(b.sketch - a.sketch):
            return f"B's values are {factor:.4g} times A's, plus {offset:.4g}."
    return None


def _times(factor: float) -> str:
    return f"1/{1 / factor:.4g} of" if 0 < factor < 0.51 else f"{factor:.4g} times"


def _same_view(pair: WeightPair, of_a: str, of_b: str) -> bool:
    a, b = pair.starts
    if of_a not in a.views or of_b not in b.views:
        return False
    share = tolerances.rounding(pair.a.dtype, pair.b.dtype)
    limit = share * max(a.norm, estimated_norm(a.views[of_a]))
    return abs(a.norm - b.norm) <= share * a.norm and estimated_norm(a.views[of_a] - b.views[of_b]) <= limit


def is_transposed(pair: WeightPair) -> bool:
    return _same_view(pair, "rows", "columns") and _same_view(pair, "columns", "rows")


def has_permuted_columns(pair: WeightPair) -> bool:
    return pair.a.shape == pair.b.shape and _same_view(pair, "rows", "rows") and not is_transposed(pair)


def start(pair: WeightPair) -> str:
    if is_transposed(pair):
        return "B's matrix is the transpose of A's. Keras and Paddle store a dense layer's as (inputs, outputs)."
    if has_permuted_columns(pair):
        return "Each row seems to hold the same values, with the inputs in another order."
    return values(*pair.starts, pair.size) or "Start both runs from one checkpoint."


def common_factor(pairs: Sequence[WeightPair]) -> float | None:
    """The number by which all of B's gradients are A's."""

    def whole(parts: Sequence[TensorSummary]) -> TensorSummary:
        return TensorSummary(math.hypot(*(p.norm for p in parts)), 0, 0, np.concatenate([p.sketch for p in parts]), {})

    return ratio(*(whole([pair.gradients[side] for pair in pairs]) for side in (0, 1))) if pairs else None


def loss(a: StepRecord, b: StepRecord, pairs: Sequence[WeightPair]) -> str:
    assert a.loss is not None
    assert b.loss is not None
    if not (math.isfinite(a.loss) and math.isfinite(b.loss)):
        return "Look for a logarithm, a root or a division that only one side guards."
    factor = common_factor(pairs)
    if factor is not None and math.isclose(b.loss, factor * a.loss, rel_tol=1e-3):
        return f"B's loss and gradients are {_times(factor)} A's.{_reduction(a, factor)}"
    if tolerances.relative_distance(pair.gradients for pair in pairs) < 1e-5:
        return f"The gradients agree, so the losses differ by a term that has none: {b.loss - a.loss:.4g}."
    return "Check the layers' defaults (a norm's epsilon, padding, an activation's form), dropout and regularizers."


def _reduction(step: StepRecord, factor: float) -> str:
    meanings: dict[int, str] = {}
    for number, each in enumerate(step.inputs, start=1):
        meanings.setdefault(each.shape[0], "the batch size")
        meanings.setdefault(each.size, f"the number of elements in input {number}")
        meanings.setdefault(each.size // (each.shape[0] or 1), f"the size of an example in input {number}")
    for count, meaning in meanings.items():
        for side, other, found in (("B", "A", factor), ("A", "B", 1 / factor)):
            if count > 1 and math.isclose(found, count, rel_tol=1e-3):
                return f" {count} is {meaning}: {side} takes a sum where {other} takes a mean."
    return " Check the loss's reduction and its constant factors."


def gradient(pair: WeightPair, a: StepRecord, b: StepRecord) -> str:
    for side, weight, step, other in (("A", pair.a, a, pair.b), ("B", pair.b, b, pair.a)):
        if weight.gradient and weight.gradient.nonfinite and step.loss_scale != 1:
            return f"{side}'s loss scale of {step.loss_scale:g} may have overflowed. Give both runs one that does not."
        if weight.frozen:
            return f"It is frozen in {side}."
        if not (weight.gradient and weight.gradient.norm) and other.gradient and other.gradient.norm:
            return f"{side} gives it no gradient. Look for a detach or a stop_gradient."
    if pair.size > 2 and (factor := ratio(*pair.gradients)) is not None:
        return f"B's gradient is {_times(factor)} A's."
    return "A difference spreads towards the inputs, so look at this weight's layer and at the one after it."


def settings(a: StepRecord, b: StepRecord) -> str | None:
    if (rule_a := a.optimizer.get("rule")) != (rule_b := b.optimizer.get("rule")):
        return f"A's optimizer is {rule_a}, and B's is {rule_b}."
    found = [
        f"{name} is {value} in A and {b.optimizer[name]} in B"
        for name, value in a.optimizer.items()
        if b.optimizer.get(name, value) != value
    ]
    return f"The optimizers' settings differ: {'; '.join(found)}." if found else None


def counts(a: StepRecord, b: StepRecord) -> str | None:
    return None if a.count == b.count else f"A's optimizer had made {a.count:,} updates, and B's {b.count:,}."


def update(pair: WeightPair, a: StepRecord, b: StepRecord) -> list[str]:
    found = [settings(a, b)]
    if (pair.a.gradient is None) != (pair.b.gradient is None):
        absent, present = "AB" if pair.a.gradient is None else "BA"
        found.append(
            f"It has no gradient in {absent}, which leaves it alone, and zeros in {present}, where decay and momentum "
            "still move it. Some frameworks' own loops give an unused weight zeros: freeze it."
        )
    elif pair.size > 2 and (factor := ratio(*pair.updates)) is not None:
        found.append(f"B's update is {_times(factor)} A's.")
    return list(filter(None, [*found, counts(a, b)])) or [
        "The gradients and the settings agree. Check the optimizer's state, and a weight's own rate or constraint."
    ]


def rates(both: Sequence[tuple[float, float]]) -> str | None:
    """How B's learning rates relate to A's, from the pair at each step."""
    a, b = np.array(both).T
    for shift in range(1, min(len(a) // 2, 100) + 1):
        for words, early, late in (("late", a, b), ("early", b, a)):
            shared = early[:-shift]
            if np.ptp(shared) > 0 and np.allclose(shared, late[shift:], rtol=1e-6, atol=0):
                return f"B's schedule is A's, {steps_text(shift)} {words}."
    if a.any() and b.any() and np.allclose(a * (factor := b.sum() / a.sum()), b, rtol=1e-6, atol=0):
        return f"B's rate is always {_times(factor)} A's."
    for side, flat, other in (("A", a, b), ("B", b, a)):
        if not np.ptp(flat) and np.ptp(other):
            return f"{side}'s rate never changes. A Manual schedule moves only when its step() is called."
    return None


def steps_text(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"
