"""Gradient clips. Pass one as an optimizer's `grad_clip`, or call it on a tensor or a list of tensors."""

from __future__ import annotations

from functools import partial as _partial

from unistep import maths
from unistep._configurable import REQUIRED as _REQUIRED
from unistep._configurable import checked as _checked
from unistep._configurable import hyperparameter
from unistep._transform import Clip
from unistep._utils import checks
from unistep._utils.errors import InvalidValueError
from unistep.maths import Operand, State, Value

__all__ = ["AdaptiveClip", "Clip", "ClipByGlobalNorm", "ClipByNorm", "ClipByValue", "ClipGradByNorm", "ClipGradByValue"]

_BOUND = _partial(checks.number, infinite=True)
_ORDER = _partial(checks.number, above=0, infinite=True)


def _limited(grad: Value, norm: Value, limit: Operand) -> Value:
    """`grad` times limit / max(norm, limit)."""
    factor = limit / maths.maximum(norm, limit)
    # Huge gradients need a factor below float32's range, so a tiny one is applied in two halves.
    half = maths.where(factor < 1e-30, maths.sqrt(factor), 1)
    return grad * half * maths.where(factor < 1e-30, half, factor)


class ClipByValue(Clip):
    """Bound every element to [clip_min, clip_max]. Either end may be infinite.

    >>> import numpy as np
    >>> ClipByValue(-0.1, 0.5)(np.array([-1.0, 0.2, 1.0]))
    array([-0.1,  0.2,  0.5])
    """

    clip_min: float = _checked(_REQUIRED, _BOUND)
    clip_max: float = _checked(_REQUIRED, _BOUND)

    def validate(self) -> None:
        if not self.clip_min < self.clip_max:
            raise InvalidValueError(
                f"{type(self).__name__}: clip_min ({self.clip_min}) must be below clip_max ({self.clip_max})."
            )

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return maths.clamp(grad, self.clip_min, self.clip_max)


class ClipByNorm(Clip):
    """Scale each gradient, by itself, by clip_norm / max(its norm, clip_norm).

    >>> import numpy as np
    >>> ClipByNorm(1.0)([np.array([3.0, 4.0]), np.array([0.5])])
    [array([0.6, 0.8]), array([0.5])]
    """

    clip_norm: float = hyperparameter(above=0)
    norm_type: float = _checked(2.0, _ORDER)

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return _limited(grad, maths.norm(grad, order=self.norm_type), self.clip_norm)


class ClipByGlobalNorm(Clip):
    """Scale all gradients by clip_norm / max(norm, clip_norm), where norm takes them all as one vector.

    Pascanu et al. (2013), "On the difficulty of training recurrent neural networks". torch's
    `clip_grad_norm_` adds 1e-6 to the norm; this does not.

    >>> import numpy as np
    >>> ClipByGlobalNorm(1.0)([np.array([3.0]), np.array([4.0])])
    [array([0.6]), array([0.8])]
    """

    clip_norm: float = hyperparameter(above=0)
    norm_type: float = _checked(2.0, _ORDER)

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return _limited(grad, maths.global_norm(grad, order=self.norm_type), self.clip_norm)


class AdaptiveClip(Clip):
    """Bound each unit's gradient norm by ratio·max(its weights' norm, eps).

    Brock et al. (2021), "High-performance large-scale image recognition without normalization". A unit is a
    slice along the first axis of torch's layout: one output of a dense or convolution layer, or one row of an
    embedding. A vector or a scalar is one unit.

    >>> import numpy as np
    >>> AdaptiveClip(0.1)(np.array([[3.0, 4.0], [0.0, 0.5]]), weights=np.array([[0.0, 10.0], [0.0, 10.0]]))
    array([[0.6, 0.8],
           [0. , 0.5]])
    """

    ratio: float = hyperparameter(above=0)
    eps: float = hyperparameter(1e-3, above=0)

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        unit = tuple(range(1, weight.ndim)) or None
        limit = self.ratio * maths.maximum(maths.norm(weight, unit), self.eps)
        return _limited(grad, maths.norm(grad, unit), limit)


class ClipGradByValue(ClipByValue):
    """`ClipByValue` under TensorLayerX's name, with its defaults."""

    clip_min: float = -1.0
    clip_max: float = 1.0


class ClipGradByNorm(ClipByNorm):
    """`ClipByNorm` under TensorLayerX's name, with its default."""

    clip_norm: float = 0.1
