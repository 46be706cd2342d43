import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistep._engines.inputs import AliasCheck
from unistep.backends._interface.tensor_info import ByteRange

WEIGHTS = st.lists(st.tuples(st.integers(10, 200), st.integers(0, 12)), max_size=12)
GRADIENTS = st.lists(st.tuples(st.integers(10, 200), st.integers(-4, 0), st.integers(1, 6)), min_size=1, max_size=3)


@pytest.mark.parametrize("repeats", [1, 20])
@given(weights=WEIGHTS, gradients=GRADIENTS)
def test_it_finds_the_gradients_that_share_a_byte_with_a_weight(repeats, weights, gradients):
    """A few gradients are searched for in Python, and many in NumPy."""
    gradients *= repeats
    taken = {byte for start, size in weights for byte in range(start, start + size)}
    expected = [i for i, (at, low, high) in enumerate(gradients) if taken & set(range(at + low, at + high))]
    ranges = [ByteRange(start, start + size) for start, size in weights]
    check = AliasCheck(ranges, [ByteRange(low, high) for _, low, high in gradients])
    assert check.find(np.array([at for at, _, _ in gradients], np.int64)) == expected
