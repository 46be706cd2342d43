"""What stochastic rounding needs of a framework, beyond `+ * & ^ <` and `where` on int32 tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from unistep.backends._tensors import Tensor


class Bitwise(NamedTuple):
    """For one device. None of them waits for it."""

    view: Callable[[Tensor, str], Tensor]  # The same bits as "int32" or as "float32".
    arange: Callable[[int], Tensor]  # In int32.
    constant: Callable[[int], Tensor] = int  # An operand that leaves an int32 tensor's type as it is.
    shift: Callable[[Tensor, Tensor], Tensor] = operator.rshift  # To the right, by a constant, keeping the sign.
