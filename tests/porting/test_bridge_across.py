"""Bridges between each ordered pair of frameworks. Expected gradients are formulas in float64."""

import gc
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import frameworks, processes
from tests.porting.bridging import PAIRS, address, gradients, laid_out, placed, random, tracked
from unistep import TrainOneStep, UnistepError, UnistepWarning, WithGrad, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD
from unistep.porting import bridge

pytestmark = pytest.mark.across
X, W, C = random(3, 4), random(4, 5, seed=1), random(3, 5, seed=2)
MLP = [random(4, 4, seed=3), random(4, seed=4), random(5, 4, seed=5), random(5, seed=6)]


@pytest.fixture(params=PAIRS, ids=lambda pair: f"{pair[1]} in {pair[0]}")
def pair(request):
    return tuple(map(frameworks.load, request.param))


def close(found, expected, tolerance=1e-6):
    assert np.shape(found) == np.shape(expected)
    assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("layout", ["aligned", "transposed", "gaps", "off by 4", "off by 16"])
def test_gradients_match(pair, layout):
    caller, callee = pair
    bridged = bridge(lambda x, w: callee.library.tanh(callee.library.matmul(x * x, w)), callee.name)
    x, w = laid_out(caller, X, layout), laid_out(caller, W, layout)
    # The transpose makes the gradient that reaches the bridge a strided one too.
    found = gradients(
        caller, lambda x, w: caller.sum(caller.transpose(bridged(x, w), (1, 0)) * caller.tensor(C.T.copy())), x, w
    )
    exact = X.astype(float)
    output = np.tanh(exact**2 @ W)
    inner = C * (1 - output**2)
    close(caller.numpy(bridged(x, w)), output)
    close(found[0], 2 * exact * (inner @ W.T))
    close(found[1], (exact**2).T @ inner)


def test_nests_and_one_joint_pass(pair):
    caller, callee = pair
    calls = []

    def function(inputs, nothing, unused, *, count, mask, label):
        calls.append((nothing, label, inputs["a"] is inputs["b"][0]))
        x = inputs["a"]
        square = x * inputs["b"][0]
        # The gradient of the root is infinite, so zeros in place of None would give NaN.
        extra = {"root": callee.library.sqrt(x * 0), "count": count + 1, "big": x > 0, "none": None, "number": 7}
        return square, [square * mask, square, x], extra

    def loss(x, unused):
        count = caller.tensor([1, 2], "int64")
        square, (masked, again, same), extra = bridged(
            {"a": x, "b": [x]}, None, unused * 2, count=count, mask=np.float32(X > 0), label="text"
        )
        assert_array_equal(caller.numpy(extra["count"]), np.array([2, 3]), strict=True)
        assert_array_equal(caller.numpy(extra["big"]), X > 0, strict=True)
        assert (extra["none"], extra["number"]) == (None, 7)
        return caller.sum(square * 0.5 + masked * 0.25 + again * 0.125 + same)

    bridged = bridge(function, callee.name)
    found, unused = gradients(caller, loss, caller.tensor(X), caller.tensor(W))
    close(found, 2 * X * (0.625 + 0.25 * (X > 0)) + 1)
    assert unused is None or not unused.any()
    assert calls == [(None, "text", True)]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float64", (3,)), ("float16", (3,)), ("bfloat16", (3,)), ("float32", ()), ("float32", (0, 3))],
)
def test_types_and_shapes(pair, dtype, shape):
    caller, callee = pair
    values = np.full(shape, 1 + 2.0**-40 if dtype == "float64" else 1.5)
    wide, seen = "float64" if dtype == "float64" else "float32", []

    def square(x):
        seen.append(str(x.dtype).lower())
        x = callee.cast(x, wide)  # Not every framework has half kernels on the CPU.
        return callee.cast(x * x, dtype)

    def loss(x):
        y = bridge(square, callee.name)(caller.cast(x, dtype))
        seen.append(str(y.dtype).lower())
        return caller.sum(caller.cast(y, wide))

    (found,) = gradients(caller, loss, caller.tensor(values, wide))
    assert_array_equal(found, (2 * values).astype(wide), strict=True)
    assert [re.search(r"b?float\d+", name)[0] for name in seen] == [dtype, dtype]


def test_complex_gradients_follow_one_convention(pair):
    caller, callee = pair
    values = np.array([1 + 2j, -0.5 + 0.25j])

    def parts(framework, z):
        library = framework.library.math if framework.name == "tensorflow" else framework.library
        return library.real(z), library.imag(z)

    def square(z):
        if callee.name != "mindspore":
            return z * z
        a, b = parts(callee, z)  # It cannot differentiate a complex product.
        return callee.library.Complex()(a * a - b * b, 2 * a * b)

    def loss(z):
        real, imaginary = parts(caller, bridge(square, callee.name)(z))
        return caller.sum(real + imaginary * 3)

    (found,) = gradients(caller, loss, caller.tensor(values, "complex64"))
    a, b = values.real, values.imag  # The loss is a² − b² + 6ab.
    close(found, (2 * a + 6 * b) + 1j * (6 * a - 2 * b))


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("layout", ["aligned", "transposed", "off by 16"])
def test_memory_is_shared_where_the_manual_says(pair, layout, recording):
    caller, callee = pair
    x, seen = laid_out(caller, X, layout), []

    def look(x):
        seen.append(address(x))
        return x * 2

    for copy in (False, True):
        bridged = bridge(look, callee.name, copy=copy)
        gradients(caller, lambda x, f=bridged: caller.sum(f(x)), x) if recording else bridged(x)
    lends = caller.name in ("torch", "paddle") or (
        caller.name == "mindspore" and not recording and layout != "transposed"
    )
    borrows = callee.name in ("torch", "paddle") or (callee.name == "tensorflow" and layout == "aligned")
    assert [found == address(x) for found in seen] == [lends and borrows, False]


def test_results_are_the_callers_own(pair):
    caller, callee = pair
    kept, x = callee.weight(W), laid_out(caller, X, "aligned")
    callee.set_trainable(kept, False)
    same, weight = bridge(lambda x: (x, kept), callee.name)(x)
    assert address(same) != address(x)
    callee.overwrite(kept, W * 0)
    assert_array_equal(caller.numpy(weight), W)


def test_a_write_to_an_argument(pair):
    caller, callee = pair

    def clear_first_row(x):
        if callee.name == "tensorflow":
            return x * x * np.float32([[0], [1], [1]])
        x[0] = 0.0
        return x * x

    x, expected = caller.tensor(X), 2 * X * [[0], [1], [1]]
    close(gradients(caller, lambda x: caller.sum(bridge(clear_first_row, callee.name, copy=True)(x)), x)[0], expected)
    assert_array_equal(caller.numpy(x), X)
    if callee.name != "tensorflow":
        with pytest.raises(UnistepError, match="copy=True"):
            bridge(clear_first_row, callee.name)(x)
        with pytest.raises(UnistepError, match="copy=True"):
            WithGrad(lambda x: caller.sum(bridge(clear_first_row, callee.name)(x)), wrt=0)(caller.tensor(X))
    if caller.name == "tensorflow":
        assert_array_equal(caller.numpy(x), X)


@pytest.mark.parametrize("name", ["tensorflow", "paddle", "mindspore"])
def test_two_backward_passes_use_one_dropout_mask(name):
    caller, callee = frameworks.load("torch"), frameworks.load(name)
    layer = bridge(callee.dropout(0.5)).as_layer(caller.name)
    x = tracked(caller, caller.tensor(np.ones(200)))
    y = layer(x)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert set(caller.numpy(y)) == {0, 2}
    assert_array_equal(caller.numpy(x.grad), 2 * caller.numpy(y))


def test_an_error_in_the_function_leaves_both_usable(pair):
    caller, callee = pair

    def function(x, fail):
        y = x[0] * x[0]
        if fail:
            raise KeyError("mine")
        return y

    gradient = WithGrad(lambda x, fail: caller.sum(bridge(function, callee.name)(x, fail)), wrt=0)
    with pytest.raises(KeyError, match="mine"):
        gradient(caller.tensor(X), True)
    close(caller.numpy(gradient(caller.tensor(X), False)[0]), 2 * X * [[1], [0], [0]])


def test_a_call_holds_no_memory_afterwards(pair):
    caller, callee = pair
    bridged = bridge(lambda x, mask: x * x * mask, callee.name)

    def loss(x):
        y = bridged(x, placed(X, 0))
        return caller.sum(y * y)

    gradients(caller, loss, caller.tensor(X))
    gc.disable()
    try:
        for _ in range(2):
            gradients(caller, loss, caller.tensor(X))
        young = [type(thing).__name__ for thing in gc.get_objects(0)]
    finally:
        gc.enable()
    assert not {"_Call", "_Backward", "_Argument"} & set(young)


def test_trainable_weights_are_not_left_out_silently(pair):
    caller, callee = pair
    module = callee.mlp(MLP)
    for bridged in (bridge(module), bridge(lambda x: module(x), callee.name)):
        with pytest.warns(UnistepWarning, match=f"as_layer\\('{caller.name}'\\)"):
            bridged(caller.tensor(X))


def test_a_layer_trains_as_its_port_does(pair):
    """The bridged part comes first, where no argument needs a gradient, and is used twice."""
    caller, callee = pair
    module, ported = callee.dense(*MLP[:2]), caller.dense(*MLP[:2])
    layer, losses = bridge(module).as_layer(caller.name), []
    for first in (layer, ported):
        net = caller.module(lambda s, x: s.last(s.first(s.first(x))), first=first, last=caller.dense(*MLP[2:]))
        step = TrainOneStep(WithLoss(net, caller.mse), SGD(0.1, grad_clip=ClipByGlobalNorm(1.0)))
        losses.append([step(X, C) for _ in range(3)])
    close(*losses, 1e-5)
    layer.write_back()
    for found, expected, start in zip(callee.dense_arrays(module), caller.dense_arrays(ported), MLP, strict=False):
        close(found, expected)
        assert abs(found - start).max() > 1e-3


def test_a_layer_carries_mode_and_statistics(pair, tmp_path):
    caller, callee = pair

    def build():
        module = callee.batch_norm(4)
        layer = bridge(module).as_layer(caller.name)
        return module, layer, TrainOneStep(WithLoss(layer, caller.mse), SGD(0.1))

    module, layer, step = build()
    step(X, X)
    close(callee.statistics(module)[0], 0.1 * X.mean(0))  # Moved once.
    step.save(tmp_path / "run.safetensors")
    fresh, fresh_layer, resumed = build()
    resumed.load(tmp_path / "run.safetensors")
    close(caller.evaluate(fresh_layer, caller.tensor(X)), caller.evaluate(layer, caller.tensor(X)))
    close(callee.statistics(fresh)[0], 0.1 * X.mean(0))


def test_mindspores_graph_mode_is_refused():
    """A cell would run there without recording anything."""
    import mindspore

    torch, layer = frameworks.load("torch"), bridge(frameworks.load("mindspore").mlp(MLP)).as_layer("torch")
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    try:
        with pytest.raises(NotImplementedError, match="PYNATIVE_MODE"):
            layer(torch.tensor(X))
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)


def test_three_frameworks_in_one_call_are_refused():
    torch, paddle = frameworks.load("torch"), frameworks.load("paddle")
    with pytest.raises(TypeError, match="paddle and torch"):
        bridge(np.add, "numpy")(torch.tensor(X), paddle.tensor(X))
    with pytest.raises(ValueError, match="is a torch module"):
        bridge(torch.mlp(MLP), "paddle")
    with pytest.raises(TypeError, match="made for paddle"):
        bridge(torch.mlp(MLP)).as_layer("paddle")(frameworks.load("tensorflow").tensor(X))


def test_the_manuals_samples_run_with_the_caller_selected():
    page = (processes.ROOT / "docs/reference/bridge.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    code += "\nprint(step.optimizer.step_count, torch.equal(head.weight, start))"
    code = code.replace("\nnet = ", "\nstart = head.weight.detach().clone()\nnet = ")
    assert processes.output("-c", code, UNISTEP_BACKEND="paddle").endswith("10 False")
