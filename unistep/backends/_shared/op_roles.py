"""Classifies an operation for the loss analysis, by its name in any of the frameworks."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

MEAN, SUM = "mean", "sum"
CONTRACT = "contract"  # A sum of products. It reduces the batch only if it gives a scalar.
IRREGULAR = "irregular"  # A reduction that is neither a mean nor a sum.
ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE = "add", "subtract", "multiply", "divide", "negate"
BINARY = (ADD, SUBTRACT, MULTIPLY, DIVIDE)
STACK = "stack"
SAME = "same"  # The first operand, in another type, shape or place.
BOUND = "bound"  # Such as the clamp that keeps a count from being zero.
CHOOSE = "choose"  # Its operands are the two that it chooses between.
INDEX = "index"
SELECT = "select"  # Its result's shape depends on values.
CONSTANT = "constant"  # It reads no tensor's values.
OTHER = "other"

_NAMES = {
    MEAN: "mean meanall",
    SUM: "sum nansum countnonzero l2loss trace",
    CONTRACT: "dot vdot inner matmul einsum tensordot dotgeneral",
    IRREGULAR: "max min amax amin std var median prod logsumexp norm pnorm lpnorm frobeniusnorm linalgnorm "
    "linalgvectornorm euclideannorm dist",
    ADD: "add addv2 addn addany addscalar",
    SUBTRACT: "sub subtract subscalar",
    MULTIPLY: "mul muls multiply mulnonan scale",
    DIVIDE: "div divs divide truediv truedivide realdiv divnonan xdivy",
    NEGATE: "neg negative",
    STACK: "stack pack cat concat concatv2 concatenate",
    SAME: "cast astype to type typeas float double half bfloat16 long int cpu cuda convertelementtype reshape view "
    "viewas flatten squeeze unsqueeze expanddims broadcastindim contiguous clone copy identity detach stopgradient "
    "nantonum checknumerics ensureshape t transpose permute pos",
    BOUND: "clamp clampmin clampscalar clip clipbyvalue maximum",
    CHOOSE: "where select selectv2 selectn",
    INDEX: "getitem stridedslice slice dynamicslice",
    SELECT: "maskedselect nonzero argwhere unique",
    CONSTANT: "shape size rank const zeros ones empty full eye iota newzeros newones newempty newfull",
    # Listed so that Paddle and MindSpore intercept them. They occur in weight penalties, or make a mean nonlinear.
    OTHER: "abs square pow sqrt exp log log1p sigmoid tanh relu softmax softplus",
}
ELEMENTWISE = {"max": "maximum", "min": "minimum"}  # What these names mean when there are two operands.
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}


@functools.cache
def _find(name: str) -> tuple[str | None, bool]:
    plain = name.lower().replace("_", "").removeprefix("reduce").removeprefix("inplace").removesuffix("ext")
    if plain not in _ROLES and (name.startswith("__") or name == "rsub") and plain.startswith(("r", "i")):
        return _ROLES.get(plain[1:]), plain[0] == "r"
    return _ROLES.get(plain), False


def of(name: str) -> tuple[str, bool]:
    """An operation's role, and whether it takes its operands the other way round, as `__rsub__` does."""
    role, is_reflected = _find(name)
    return role or OTHER, is_reflected


def is_listed(name: str) -> bool:
    """Whether the analysis needs to see this operation, on a backend that must patch each one."""
    return _find(name)[0] is not None


def axes_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int] | None:
    """The axes that a call of a mean or a sum reduces, or None for all."""
    given = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
    axes = list(given) if isinstance(given, list | tuple) else [given]
    return [int(axis) for axis in axes] if axes and all(isinstance(axis, numbers.Integral) for axis in axes) else None
