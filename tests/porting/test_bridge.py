"""Bridges that need one framework: NumPy inside each, and each one's own side."""

import dataclasses
import functools
import gc
import weakref
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.porting.bridging import address, gradients, laid_out, random, tracked
from unistep import TrainOneStep, UnistepError, UnistepWarning, WithGrad, WithLoss
from unistep.optimizers import SGD
from unistep.porting import bridge

X, W, C = random(3, 4), random(4, 5, seed=1), random(3, 5, seed=2)
close = functools.partial(assert_allclose, rtol=0, atol=1e-6)
square = bridge(np.square, "numpy", backward=lambda grad, output, x: 2 * x * grad)


@pytest.mark.parametrize("layout", ["aligned", "transposed", "gaps", "off by 4", "off by 16"])
def test_a_backward_written_by_hand(autodiff, layout):
    def backward(grad, output, x, w, *, scale):
        inner = grad * (1 - output**2) * scale
        return inner @ w.T, x.T @ inner

    bridged = bridge(lambda x, w, *, scale: np.tanh(x @ w * scale), "numpy", backward=backward)
    x, w = laid_out(autodiff, X, layout), laid_out(autodiff, W, layout)
    found = gradients(autodiff, lambda x, w: autodiff.sum(bridged(x, w, scale=0.5) * autodiff.tensor(C)), x, w)
    inner = C * 0.5 / np.cosh(X.astype(float) @ W * 0.5) ** 2
    close(found[0], inner @ W.T)
    close(found[1], X.T @ inner)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(["float32", "float64"]), st.data())
def test_any_shape_and_order_of_axes(autodiff, shape, dtype, data):
    values, axes = random(*shape, dtype=dtype), data.draw(st.permutations(range(len(shape))))
    # What comes back has negative strides.
    flip = bridge(np.flip, "numpy", backward=lambda grad, output, x: np.flip(grad))
    x = autodiff.tensor(values, dtype)
    x, values = (autodiff.transpose(x, list(axes)) if len(shape) > 1 else x), values.transpose(axes)
    (found,) = gradients(autodiff, lambda x: autodiff.sum(flip(x) * autodiff.tensor(values, dtype)), x)
    assert_array_equal(found, np.flip(values), strict=True)


def test_one_backward_call_for_all_outputs(autodiff):
    Pair = namedtuple("Pair", "left right")
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Result:
        product: object
        unused: object
        order: object
        total: object

    def forward(pair, index, nothing):
        return Result(pair.left * pair.right, pair.left[index], np.argsort(index), float(pair.left.sum()))

    def backward(grad, output, pair, index, nothing):
        seen.append(grad)
        return (grad.product * pair.right + grad.total, grad.product * pair.left), None, None

    def loss(x):
        result = bridge(forward, "numpy", backward=backward)(Pair(x, x), autodiff.tensor([2, 0], "int32"), None)
        assert_array_equal(autodiff.numpy(result.order), [1, 0])
        return autodiff.sum(result.product) + 3 * autodiff.cast(result.total, "float32")

    close(gradients(autodiff, loss, autodiff.tensor(X))[0], 2 * X + 3)
    (grad,) = seen
    assert grad.order is None
    assert_array_equal(grad.unused, np.zeros((2, 4), "float32"), strict=True)


def test_a_backward_reaches_into_a_namespace(autodiff):
    bridged = bridge(lambda box: box.x**2, "numpy", backward=lambda grad, _, box: SimpleNamespace(x=2 * box.x * grad))
    (found,) = gradients(autodiff, lambda x: autodiff.sum(bridged(SimpleNamespace(x=x)) + x), autodiff.tensor(X))
    close(found, 2 * X + 1)


def test_two_calls_with_one_work_buffer(autodiff):
    work = np.empty_like(X)
    exp = bridge(lambda x: np.exp(x, out=work), "numpy", backward=lambda grad, output, x: grad * output)
    (found,) = gradients(autodiff, lambda x: autodiff.sum(exp(x) + exp(x * 0.5)), autodiff.tensor(X))
    close(found, np.exp(X) + 0.5 * np.exp(X * 0.5))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (None, "Give its gradient"),
        (lambda grad, *_: grad, "for each entry of args"),
        (lambda grad, *_: (grad, grad, grad), "for each entry of args"),
        (lambda grad, *_: (grad, grad.sum(0)), r"shape \(4,\) for args\[1\]"),
        (lambda grad, *_: (grad.tolist(), None), r"list for args\[0\]"),
        (lambda grad, *_: (grad * 1j, None), "complex gradient"),
    ],
)
def test_a_wrong_backward_is_named(autodiff, backward, message):
    gradient = WithGrad(lambda x, y: autodiff.sum(bridge(np.add, "numpy", backward=backward)(x, y)), wrt=(0, 1))
    # Paddle turns whatever is raised in a backward pass into an OSError.
    with pytest.raises(OSError if autodiff.name == "paddle" else UnistepError, match=message):
        gradient(autodiff.tensor(X), autodiff.tensor(X))
    close(gradients(autodiff, lambda x: autodiff.sum(square(x)), autodiff.tensor(X))[0], 2 * X)


def test_a_keyword_cannot_lose_its_gradient(autodiff):
    bridged = bridge(lambda x, by: x * by, "numpy", backward=lambda grad, output, x, by: grad * by)
    x = autodiff.tensor(X)
    close(autodiff.numpy(WithGrad(lambda x, y: autodiff.sum(bridged(x, by=y)), wrt=0)(x, x * 2)[0]), X * 2)
    with pytest.raises(ValueError, match="keyword argument 'by'"):
        WithGrad(lambda x: autodiff.sum(bridged(x, by=x)), wrt=0)(x)


def test_numpy_reads_the_callers_memory_and_cannot_write_to_it(autodiff):
    def double(x):
        seen.append(address(x))
        x *= 2
        return x

    x, seen = autodiff.tensor(X), []
    with pytest.raises(ValueError, match="copy=True"):
        bridge(double, "numpy")(x)
    assert_array_equal(autodiff.numpy(bridge(double, "numpy", copy=True)(x)), X * 2)
    assert_array_equal(autodiff.numpy(x), X)
    assert [found == address(x) for found in seen] == [True, False]


@pytest.mark.parametrize("copy", [False, True])
def test_an_update_before_the_backward_pass_is_harmless_or_raises(autodiff, copy):
    weight = autodiff.weight(X)
    bridged = bridge(np.square, "numpy", backward=lambda grad, output, x: 2 * x * grad, copy=copy)

    def loss():
        result = autodiff.sum(bridged(weight))
        SGD(1.0).apply_gradients([(autodiff.tensor(X), weight)])
        return result

    gradient = WithGrad(loss, train_weights=[weight])
    if autodiff.name in ("torch", "paddle") and not copy:
        with pytest.raises((UnistepError, OSError), match="changed in place"):
            gradient()
    else:
        close(autodiff.numpy(gradient()[0]), 2 * X)
    assert not autodiff.numpy(weight).any()


@pytest.mark.on("torch", "paddle")
def test_results_and_gradients_may_be_written_to(autodiff):
    add = bridge(np.add, "numpy", backward=lambda grad, output, x, y: (grad, grad))
    x, y = (tracked(autodiff, autodiff.tensor(X)) for _ in range(2))
    add(x, y).add_(autodiff.tensor(X)).sum().backward()
    x.sum().backward()
    assert_array_equal(autodiff.numpy(x.grad), np.full_like(X, 2))
    assert_array_equal(autodiff.numpy(y.grad), np.ones_like(X))


@pytest.mark.on("torch", "paddle", "tensorflow")
def test_a_second_backward_pass(autodiff):
    if autodiff.name == "tensorflow":
        x = autodiff.library.Variable(X)
        with autodiff.library.GradientTape(persistent=True) as tape:
            y = square(x)
        close([tape.gradient(y, x), tape.gradient(y, x)], [2 * X, 2 * X])
        close(tape.jacobian(y, x, experimental_use_pfor=False), np.diag(2 * X.ravel()).reshape(3, 4, 3, 4))
        return
    x = tracked(autodiff, autodiff.tensor(X))
    loss = square(x).sum()
    loss.backward(retain_graph=True)
    if autodiff.name == "paddle":
        with pytest.raises(OSError, match="twice"):
            loss.backward()
        return
    loss.backward()
    close(x.grad, 4 * X)
    y = square(x)
    y.backward(x.detach())
    with pytest.raises(UnistepError, match="retain_graph"):
        y.backward(x.detach())


def test_a_second_derivative_raises(autodiff):
    """The other term keeps the first derivative differentiable, so that a missing part would go unnoticed."""

    def loss(x):
        return autodiff.sum(square(x) + x * x * x)

    def first(x):
        if autodiff.name == "tensorflow":
            with autodiff.library.GradientTape() as tape:
                tape.watch(x)
                y = loss(x)
            grad = tape.gradient(y, x)
        elif autodiff.name == "mindspore":
            import mindspore

            grad = mindspore.grad(loss)(x)
        else:
            (grad,) = autodiff.library.autograd.grad([loss(x)], [x], create_graph=True)
        close(autodiff.numpy(grad), 2 * X + 3 * X**2)
        return autodiff.sum(grad)

    with pytest.raises((UnistepError, OSError), match="first derivatives only"):
        gradients(autodiff, first, autodiff.tensor(X))


def test_memory_is_freed_without_the_collector(autodiff):
    kept = []

    def forward(x):
        kept.append(weakref.ref(x))
        return x * x

    bridged = bridge(forward, "numpy", backward=lambda grad, output, x: 2 * x * grad)
    gc.disable()
    try:
        gradients(autodiff, lambda x: autodiff.sum(bridged(x * 1)), autodiff.tensor(X))
        assert [reference() for reference in kept] == [None]
    finally:
        gc.enable()


def test_in_a_step(autodiff):
    arrays, losses = (W.T.copy(), C[0]), []
    for function in (square, lambda x: x * x):
        net = autodiff.module(lambda self, x, f=function: f(self.dense(x)), dense=autodiff.dense(*arrays))
        step = TrainOneStep(WithLoss(net, autodiff.mse), SGD(0.05))
        losses.append([step(X, C) for _ in range(3)])
    close(*losses)
    assert losses[0][2] < losses[0][0]


def test_a_layer_trains_the_module_that_it_stands_for(autodiff):
    module = autodiff.dense(W.T.copy(), C[0])
    layer = bridge(module).as_layer(autodiff.name)
    TrainOneStep(WithLoss(layer, autodiff.mse), SGD(0.5))(X, C)
    layer.write_back()
    error = (X @ W + C[0] - C) * 2 / C.size
    weight, bias = autodiff.dense_arrays(module)
    close(weight, W.T - 0.5 * error.T @ X)
    close(bias, C[0] - 0.5 * error.sum(0))


def test_a_call_from_the_same_framework_is_direct(autodiff):
    x = autodiff.tensor(X)
    assert bridge(lambda x: x, autodiff.name)(x) is x


def test_a_backward_function_hides_no_weights(autodiff):
    weight = autodiff.weight(X)
    with pytest.warns(UnistepWarning, match="'weight'"):
        bridge(lambda x: x * weight, autodiff.name, backward=lambda grad, *_: grad)(autodiff.tensor(X))


def test_a_result_that_could_hide_a_tensor_is_refused(autodiff):
    with pytest.raises(TypeError, match="returned object"):
        bridge(lambda x: (x, object()), "numpy")(autodiff.tensor(X))


@pytest.mark.on("tensorflow")
def test_in_tensorflows_other_modes(autodiff):
    tf, x = autodiff.library, autodiff.tensor(X)
    with pytest.raises(Exception, match="runs eagerly"):  # AutoGraph changes the type.
        tf.function(lambda x: square(x))(x)
    with pytest.raises(NotImplementedError, match="first derivatives only"), tf.autodiff.ForwardAccumulator(x, x):
        square(x)
    with pytest.raises(NotImplementedError, match="sparse"):
        square(tf.sparse.from_dense(x))
    with pytest.raises(NotImplementedError, match="type string"):
        square(tf.constant("text"))
    (found,) = gradients(autodiff, lambda x: tf.reduce_sum(tf.gather(square(x), [0, 0])), x)
    close(found, X * [[4], [0], [0]])


@pytest.mark.on("tensorflow")
def test_a_layer_in_a_keras_sequential(autodiff):
    net = autodiff.sequential(bridge(autodiff.dense(W.T.copy(), C[0])).as_layer("tf"), autodiff.tanh_layer())
    close(net(X), np.tanh(X @ W + C[0]))


@pytest.mark.on("tensorflow")
def test_what_a_layer_cannot_carry(autodiff):
    import keras

    with pytest.raises(ValueError, match="Build the module"):
        bridge(keras.layers.Dense(2)).as_layer("tf")(X)
    module = keras.layers.Dense(2, kernel_regularizer="l2")
    module(X)
    with pytest.raises(NotImplementedError, match="regularizers"):
        bridge(module).as_layer("tf")(X, training=True)
    module = keras.layers.Dense(2, kernel_constraint="non_neg")
    module(X)
    with pytest.raises(NotImplementedError, match="has a constraint"):
        bridge(module).as_layer("tf")
    for frozen in (module, keras.layers.Dense(2, kernel_regularizer="l2")):
        frozen(X)
        frozen.trainable = False
        close(bridge(frozen).as_layer("tf")(X, training=True), frozen(X))


@pytest.mark.on("paddle")
def test_a_layer_cannot_carry_a_weights_attributes(autodiff):
    module = autodiff.library.nn.Linear(2, 2, weight_attr=autodiff.library.ParamAttr(learning_rate=0.1))
    with pytest.raises(NotImplementedError, match="'weight' has a learning_rate"):
        bridge(module).as_layer("paddle")


@pytest.mark.on("torch")
def test_in_torchs_other_modes(autodiff):
    torch, x = autodiff.library, autodiff.tensor(X)
    with torch.inference_mode():
        close(square(x * 1), X * X)
    with torch.no_grad():
        assert not square(tracked(autodiff, x)).requires_grad
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: square(x).sum())(x)
    with pytest.raises(NotImplementedError, match="first derivatives"), torch.autograd.forward_ad.dual_level():
        square(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="constant"):
        torch.jit.trace(lambda x: square(x), x)
    close(gradients(autodiff, torch.compile(lambda x: square(x * 2).sum(), backend="eager"), x)[0], 8 * X)


@pytest.mark.on("mindspore")
def test_mindspores_graphs_are_refused(autodiff, tmp_path, monkeypatch):
    import mindspore

    monkeypatch.chdir(tmp_path)  # A failed compilation leaves a file.

    @mindspore.jit
    def function(x):
        return square(x)

    with pytest.raises(Exception, match="runs eagerly"):
        function(autodiff.tensor(X))
    layer = bridge(autodiff.dense(W.T.copy(), C[0])).as_layer("ms")

    @mindspore.jit
    def model(x):
        return layer(x)

    with pytest.raises(Exception, match="runs eagerly"):
        model(autodiff.tensor(X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bridge(3, "numpy"), "fn must be a function"),
        (lambda: bridge(dict, "numpy"), "the class dict"),
        (lambda: bridge(np.tanh), "Say which framework"),
        (lambda: bridge(np.tanh, "theano"), "Choose from: torch"),
        (lambda: bridge(np.tanh, np), "framework's name"),
        (lambda: bridge(np.tanh, "numpy", backward=3), "backward must be"),
        (lambda: bridge(np.tanh, "numpy", copy="yes"), "copy must be"),
        (lambda: square.as_layer("numpy"), "cannot hold"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(UnistepError, match=message):
        make()
