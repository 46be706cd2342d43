"""Runs a framework's own optimizer, takes it over, and measures how far the two then part."""

import numpy as np

import unistep
from unistep import clipping, optimizers, schedules, transforms
from unistep.porting import from_native

NAMESPACE = {name: getattr(m, name) for m in (clipping, optimizers, schedules, transforms) for name in m.__all__}
BEFORE, AFTER = 10, 20
TOLERANCE = 1e-5


def make_model(framework, norm=False):
    """The first matrix is square, so that a missed transposition would not show in a shape."""
    random = np.random.default_rng(0)
    first, bias, second, last = (0.3 * random.normal(size=shape) for shape in ((4, 4), 4, (3, 4), 3))
    if not norm:
        return framework.mlp([first, bias, second, last])
    model = framework.sequential(framework.dense(first, bias), framework.batch_norm(4), framework.dense(second, last))
    if framework.name == "tensorflow":
        model.build((None, 4))
    return model


def gradients(weights, steps=BEFORE + AFTER):
    """A drift makes the weights travel, and an early burst makes a largest variance differ from the last."""
    random = np.random.default_rng(1)
    drifts = [random.choice([-1, 1], size=tuple(weight.shape)) for weight in weights]
    return [
        [
            ((drift + random.normal(size=drift.shape)) * (2 if step in (6, 7) else 0.5)).astype("float32")
            for drift in drifts
        ]
        for step in range(steps)
    ]


def native_update(framework, native, weights, grads):
    grads = [
        None if grad is None else framework.cast(framework.tensor(grad), _dtype(w))
        for grad, w in zip(grads, weights, strict=True)
    ]
    if framework.name == "tensorflow":
        native.apply(grads, weights)
    elif framework.name == "mindspore":
        by_weight = dict(zip(map(id, weights), grads, strict=True))
        native(tuple(by_weight[id(weight)] for weight in native.parameters))
    elif framework.name == "paddle":
        sum((weight * grad).sum() for weight, grad in zip(weights, grads, strict=True) if grad is not None).backward()
        native.step()
        for weight in weights:
            weight.clear_gradient(False)
    else:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        native.step()


def _dtype(weight):
    return str(weight.dtype).lower().rpartition(".")[2]


def flat(framework, weights):
    return np.concatenate([framework.numpy(weight).ravel() for weight in weights]).astype("float64")


def error(found, wanted, start):
    """The largest difference at any step, as a fraction of the distance travelled, or itself if that is more."""
    return np.abs(np.subtract(found, wanted)).max() / min(1, np.abs(np.subtract(wanted, start)).max())


class Run:
    """A native optimizer on a small model. `make(weights)` gives it, alone or with a scheduler to step."""

    native_scale = 1  # The loss scale that the native optimizer expects in its gradients.

    def __init__(self, framework, make, model=None, period=1):
        self.framework, self.model, self.period = framework, model or make_model(framework), period
        self.weights = unistep.trainable_weights(self.model)
        self.first = {name: framework.numpy(w) for name, w in unistep.named_weights(self.model).items()}
        made = make(self.weights)
        self.native, self.scheduler = made if isinstance(made, tuple) else (made, None)
        self.grads, self.trajectory = gradients(self.weights), []

    def advance(self, steps):
        for _ in range(steps):
            grads = [None if grad is None else self.native_scale * grad for grad in self.grads[len(self.trajectory)]]
            native_update(self.framework, self.native, self.weights, grads)
            self.trajectory.append(flat(self.framework, self.weights))
            if self.scheduler is not None and len(self.trajectory) % self.period == 0:
                self.scheduler.step()
        return self

    def take_over(self, named=True, **options):
        if self.scheduler is not None:
            options["cadence"] = "update" if self.period == 1 else "manual"
            if self.framework.name == "torch":
                options["scheduler"] = self.scheduler
        return from_native(self.native, self.model if named else None, **options)

    def parting(self, optimizer):
        """The error of `optimizer` over the native one's next steps. That goes first, so shared state would show."""
        framework, taken = self.framework, len(self.trajectory)
        start, values = flat(framework, self.weights), [framework.numpy(weight) for weight in self.weights]
        self.advance(AFTER)
        for weight, value in zip(self.weights, values, strict=True):
            framework.overwrite(weight, value)
        found = []
        for step, grads in enumerate(self.grads[taken : taken + AFTER], start=taken + 1):
            tensors = [None if grad is None else framework.tensor(grad) for grad in grads]
            optimizer.apply_gradients(zip(tensors, self.weights, strict=True))
            found.append(flat(framework, self.weights))
            if self.period > 1 and step % self.period == 0:
                optimizer.lr.step()
        return error(found, self.trajectory[taken:], start)

    def parting_from_the_start(self, optimizer):
        """The error of the optimizer that the repr builds, on NumPy arrays, over all of the native one's steps."""
        weights = {name: value.copy() for name, value in self.first.items()}
        rebuilt, found = eval(repr(optimizer), dict(NAMESPACE)).bind(weights), []
        for grads in self.grads[: len(self.trajectory)]:
            rebuilt.apply_gradients(zip(grads, weights.values(), strict=True))
            found.append(np.concatenate([weight.ravel() for weight in weights.values()]))
        return error(found, self.trajectory, np.concatenate([value.ravel() for value in self.first.values()]))


def names(framework):
    """What the tables of native code are evaluated in."""
    if framework.name == "torch":
        return vars(framework.library.optim) | vars(framework.library.optim.lr_scheduler)
    if framework.name == "tensorflow":
        import keras

        return vars(keras.optimizers) | vars(keras.optimizers.schedules)
    if framework.name == "paddle":
        paddle = framework.library
        return vars(paddle.nn) | vars(paddle.regularizer) | vars(paddle.optimizer) | vars(paddle.optimizer.lr)
    from mindspore import nn
    from mindspore.experimental import optim

    return vars(nn) | {"experimental": optim}


def maker(framework, code):
    """`code` is the framework's own, with `w` for the weights: matrix, bias, matrix, bias."""
    return lambda weights: eval(code, names(framework) | {"w": weights})
