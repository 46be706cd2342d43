"""Lets an update reuse a variable's memory, although JAX's arrays are values that anyone may hold.

An array is donated only if an update made it and nothing but its variable refers to it. Any other is left alone, and
the variable gets a copy. So a snapshot, a clone of the model and a second variable with the same array stay valid.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from unistep._utils.signals import DeferSignals
from unistep.backends._interface.tensors import Tensor
from unistep.backends._jax.internals import is_row_major, nnx, raw_value, set_raw_value

# An attribute of the arrays that updates make. Another array may be a second handle on memory, as after `device_put`.
_OURS = "_unistep_made"


def _references(variables: Iterable[Any]) -> list[int]:
    return list(map(sys.getrefcount, map(raw_value, variables)))


_UNSHARED = _references([nnx.Variable(np.zeros(1))])[0]


def copied(array: Tensor) -> Tensor:
    """The same values in row-major memory of their own. Unlike `jnp.copy`, this seldom compiles anything."""
    with jax.enable_x64(True):
        if not isinstance(array, np.ndarray) and not is_row_major(array):
            return jax.numpy.copy(array)  # `device_put` would keep the layout, and `jit` can misread its copy.
        return jax.device_put(array.copy() if isinstance(array, np.ndarray) else array, may_alias=False)


def is_ours(array: object) -> bool:
    return hasattr(array, _OURS)


def give(variable: Any, array: Tensor) -> None:
    """Put an array whose memory no other array uses into a variable."""
    setattr(array, _OURS, True)
    set_raw_value(variable, array)


def replace(variables: Sequence[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(arrays, *arguments)`, which consumes the arrays and gives `(new arrays, result)`."""
    for variable, count in zip(variables, _references(variables), strict=True):
        if count != _UNSHARED or not is_ours(raw_value(variable)):
            set_raw_value(variable, copied(raw_value(variable)))
    with DeferSignals():  # In between, the variables have no values.
        arrays, result = function(list(map(raw_value, variables)), *arguments)
        for variable, array in zip(variables, arrays, strict=True):
            give(variable, array)
    return result


class VariableBatch:
    """While it lives, `make_exclusive` takes these variables in one call.

    That is compiled for each list of shapes, and JAX never frees the code. So other lists go variable by variable.
    """

    def __init__(self, variables: Sequence[Any]) -> None:
        key = tuple(dict.fromkeys(map(id, variables)))
        self._registered = _batches.get(key)  # Keeps an equal batch's entry alive too.
        _batches.setdefault(key, self)


_batches: weakref.WeakValueDictionary[tuple[int, ...], VariableBatch] = weakref.WeakValueDictionary()


def make_exclusive(variables: Sequence[Any]) -> None:
    """Once their new arrays are ready, nothing else can see these variables' memory, and a kernel may write to it.

    XLA reuses donated memory only once all queued readers are done. It copies if NumPy or DLPack has a view of it.
    """
    with jax.enable_x64(True):
        for together in [variables] if tuple(map(id, variables)) in _batches else zip(variables):
            replace(together, _donated)


def overwrite(variables: Sequence[Any], values: Sequence[Tensor], *, at_once: bool = False) -> None:
    """Give the variables these values in place, so that a plan which has their addresses stays valid.

    `at_once` is quicker, and compiles for each list of shapes.
    """
    with jax.enable_x64(True):
        if at_once:
            replace(variables, _overwritten, list(values))
        else:
            for variable, value in zip(variables, values, strict=True):
                replace([variable], _overwritten, [value])


_overwritten = jax.jit(lambda _, values: (values, None), donate_argnums=0, keep_unused=True)
_donated = jax.jit(lambda arrays: (arrays, None), donate_argnums=0)
