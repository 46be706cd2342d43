"""The summary of a tensor."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unistep._recording.sketch import Sketcher, distance, summarise


def sign(label, row, entry):
    index = 32 * row + entry
    return -1 if hashlib.shake_128(label.encode()).digest(1024)[index // 8] >> (7 - index % 8) & 1 else 1


def test_the_sketch_is_the_documented_one():
    values = {0: 1.0, 300: -2.0, 70_000: 0.5}
    array = np.zeros(70_001, "float32")
    array[list(values)] = list(values.values())
    expected = [
        sum(
            value * sign(f"unistep rows {i // 65536}", i % 65536 // 256, k) * sign("unistep columns", i % 256, k)
            for i, value in values.items()
        )
        for k in range(32)
    ]
    assert summarise(array).sketch.tolist() == expected


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 255, 256, 257, 5000, 65_535, 65_536, 70_000]), min_size=1, max_size=4))
def test_parts_give_the_summary_of_the_whole(sizes):
    parts, sketcher = [np.random.default_rng(size).normal(size=size) for size in sizes], Sketcher()
    for part in parts:
        sketcher.add(part)
    whole = np.concatenate(parts)
    np.testing.assert_allclose(sketcher.summary().sketch, summarise(whole).sketch, atol=1e-9)
    assert sketcher.summary()[:2] == pytest.approx((np.linalg.norm(whole), whole.sum()), abs=1e-9)


@settings(max_examples=60)
@given(st.integers(0, 1000), st.sampled_from([(1, 1), (7, 3), (256, 256), (300, 512)]), st.integers(0, 4))
def test_a_distance_is_estimated_within_a_factor_of_two(seed, shape, kind):
    random = np.random.default_rng(seed)
    a, change = random.normal(size=shape), np.zeros(shape)
    row, column = random.integers(shape)
    where = [np.s_[:], np.s_[row], np.s_[:, column], np.s_[row, column], np.s_[:]][kind]
    change[where] = 1e-4 if kind == 4 else 1e-4 * random.normal(size=change[where].shape)
    assert 0.5 < distance(summarise(a), summarise(a + change)) / np.linalg.norm(change) < 2


def test_values_that_are_not_finite_are_counted_and_left_out():
    found = summarise(np.array([3, np.nan, -np.inf, 4, 1e300]))
    assert (found.norm, found.total, found.nonfinite) == (5, 7, 3)
    assert np.isfinite(found.sketch).all()
