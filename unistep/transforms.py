"""Changes to gradients between the clip and the rule. Pass them as an optimizer's `transforms`."""

from __future__ import annotations

from unistep import maths
from unistep._configurable import count as _count
from unistep._configurable import hyperparameter
from unistep._transform import Transform
from unistep.maths import State, Value

__all__ = ["Centralize", "GradientLARS", "GradientNoise", "Lasso", "Maximize", "Transform", "WeightDecay"]


class WeightDecay(Transform):
    """g + rate·w: the gradient of an L2 penalty, for any rule.

    >>> import numpy as np
    >>> WeightDecay(0.1)(np.ones(2), weights=np.array([2.0, -2.0]))
    array([1.2, 0.8])
    """

    rate: float = hyperparameter(at_least=0)

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return grad + self.rate * weight


class Lasso(Transform):
    """g + rate·sign(w): the gradient of an L1 penalty.

    >>> import numpy as np
    >>> Lasso(0.1)(np.ones(3), weights=np.array([2.0, 0.0, -2.0]))
    array([1.1, 1. , 0.9])
    """

    rate: float = hyperparameter(at_least=0)

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return grad + self.rate * maths.sign(weight)


class Maximize(Transform):
    """−g, so that the optimizer climbs. A weight decay still shrinks the weights, as with torch's `maximize=True`.

    >>> import numpy as np
    >>> Maximize()(np.array([1.0, -2.0]))
    array([-1.,  2.])
    """

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return -grad


class GradientNoise(Transform):
    """Add normal noise of variance eta / (1 + t)^gamma, where t counts the weight's earlier updates.

    Neelakantan et al. (2015), "Adding gradient noise improves learning for very deep networks". The noise follows
    from the seed, t and the weight's position in the model, so it is the same on every backend and after a resume.

    >>> import numpy as np
    >>> float(GradientNoise(eta=4.0)(np.zeros(100_000)).std().round(1))
    2.0
    """

    eta: float = hyperparameter(at_least=0)
    gamma: float = hyperparameter(0.55, at_least=0)
    seed: int = _count(0)

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return grad + maths.sqrt(self.eta / state.step**self.gamma) * maths.normal_like(grad, self.seed)


class GradientLARS(Transform):
    """(g + weight_decay·w)·‖w‖ / (eps + ‖g‖ + weight_decay·‖w‖); the ratio is 1 while ‖w‖ ≤ threshold.

    You et al. (2017), "Large batch training of convolutional networks", in the form of Chainer's hook.

    >>> import numpy as np
    >>> GradientLARS()(np.array([3.0, 4.0]), weights=np.array([10.0, 0.0])).round(6)
    array([6., 8.])
    """

    threshold: float = hyperparameter(1e-2, at_least=0)
    weight_decay: float = hyperparameter(0.0, at_least=0)
    eps: float = hyperparameter(1e-9, above=0)

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        size = maths.norm(weight)
        ratio = maths.where(size > self.threshold, size / (self.eps + maths.norm(grad) + self.weight_decay * size), 1)
        return ratio * (grad + self.weight_decay * weight if self.weight_decay else grad)


class Centralize(Transform):
    """Subtract from each unit's gradient its mean. Vectors and scalars are left alone.

    Yong et al. (2020), "Gradient centralization". A unit is a slice along the first axis of torch's layout.

    >>> import numpy as np
    >>> Centralize()(np.array([[1.0, 3.0], [5.0, 5.0]]))
    array([[-1.,  1.],
           [ 0.,  0.]])
    """

    def transform(self, weight: Value, grad: Value, state: State) -> Value:
        return grad - maths.mean(grad, tuple(range(1, grad.ndim))) if grad.ndim > 1 else grad
