"""What `ParamAttr` leaves on a weight: `learning_rate`, `regularizer` and `need_clip`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter

import paddle

from unistep._utils import checks
from unistep._utils.errors import UnsupportedError, type_name
from unistep.backends._capabilities.attributes import Attributes, Regularizer
from unistep.backends._interface.tensors import Tensor

_ORDERS = {paddle.regularizer.L1Decay: 1, paddle.regularizer.L2Decay: 2}
_NAMES = ("optimize_attr", "regularizer", "need_clip")
_all_three = attrgetter(*_NAMES)


def read(name: str, weight: Tensor) -> Attributes:
    rate = (getattr(weight, "optimize_attr", None) or {}).get("learning_rate", 1.0)
    return Attributes(
        checks.number(f"The learning_rate of weight {name!r}", rate, at_least=0),
        _regularizer(name, getattr(weight, "regularizer", None)),
        bool(getattr(weight, "need_clip", True)),
    )


def watch(weights: Sequence[Tensor]) -> Callable[[], bool]:
    parameters = [weight for weight in weights if all(hasattr(weight, name) for name in _NAMES)]
    seen = [(copy.copy(options), *others) for options, *others in map(_all_three, parameters)]
    return lambda: list(map(_all_three, parameters)) == seen


def coefficient(regularizer: object) -> float:
    """Paddle has no public way to read it."""
    return float(vars(regularizer)["_coeff"])


def _regularizer(name: str, native: object) -> Regularizer | None:
    if native is None:
        return None
    if type(native) not in _ORDERS:
        raise UnsupportedError(
            f"The regularizer of weight {name!r} is a {type_name(native)}, and unistep applies only L1Decay and "
            "L2Decay. Remove it and add its penalty to the loss."
        )
    label = f"The regularizer's coeff of weight {name!r}"
    return Regularizer(_ORDERS[type(native)], checks.number(label, coefficient(native), at_least=0))
