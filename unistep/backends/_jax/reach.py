"""Finds the variables and the modules that a function can get at.

A JAX transformation sees only what it is passed, and a loss function reaches its model through attributes, closures
and globals.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from unistep.backends._jax.internals import is_variable, nnx
from unistep.backends._shared.reach import ReferenceSearch


class Reach(NamedTuple):
    variables: list[Any]
    modules: list[Any]  # Random streams too.


def reach_of(*roots: object) -> Reach:
    search = ReferenceSearch(
        _has_state, lambda thing: is_variable(thing) or isinstance(thing, jax.Array), thorough=True
    )
    search.follow(*roots)
    return Reach(list(filter(is_variable, search.found)), [each for each in search.found if not is_variable(each)])


def _has_state(thing: object) -> bool:
    return is_variable(thing) or isinstance(thing, nnx.Pytree)
