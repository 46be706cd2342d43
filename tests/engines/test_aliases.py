import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistep._engines.aliases import AliasCheck
from unistep._engines.memory import Span

WEIGHTS = st.lists(st.tuples(st.integers(10, 200), st.integers(0, 12)), max_size=12)
GRADIENTS = st.lists(st.tuples(st.integers(10, 200), st.integers(-4, 0), st.integers(1, 6)), min_size=1, max_size=3)


@pytest.mark.parametrize("may_compile", [True, False])
@given(weights=WEIGHTS, gradients=GRADIENTS)
def test_it_finds_the_gradients_that_share_a_byte_with_a_weight(may_compile, weights, gradients):
    taken = {byte for start, size in weights for byte in range(start, start + size)}
    expected = [i for i, (at, low, high) in enumerate(gradients) if taken & set(range(at + low, at + high))]
    spans = [Span(start, start + size) for start, size in weights]
    check = AliasCheck(spans, [Span(low, high) for _, low, high in gradients], may_compile)
    assert check(np.array([at for at, _, _ in gradients], np.int64)) == expected
