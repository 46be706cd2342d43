"""Stands for `flax.nnx` where Flax is not installed, as for Keras on JAX. No object is then one of its modules."""

from __future__ import annotations

from typing import Any


class Pytree:
    pass


class Module(Pytree):
    pass


class Variable:
    """All that an optimizer's state needs of one."""

    __slots__ = ("_raw_value", "_var_metadata")

    def __init__(self, value: Any, **metadata: Any) -> None:
        self._raw_value, self._var_metadata = value, metadata


class Param(Variable):
    __slots__ = ()
