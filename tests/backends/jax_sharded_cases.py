"""Weights that lie on several devices. `test_jax_sharded.py` runs these in a process that has four."""

import contextlib
import gc
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests import reference
from unistep import TrainOneStep, maths
from unistep.optimizers import Adafactor, AdamW, Optimizer
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("jax")
SHAPE = (24, 28)
VALUES, GRAD = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype("float32")


@pytest.fixture
def on_exit():
    with contextlib.ExitStack() as stack:
        yield stack


def cut(values, *axes, devices=slice(None), kind="Auto"):
    import jax

    mesh = jax.sharding.Mesh(jax.devices()[devices], "x", axis_types=getattr(jax.sharding.AxisType, kind))
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P(*axes)))


def parts():
    """The shapes of the devices' parts, of all the arrays there are that have the weight's size."""
    import jax

    gc.collect()
    arrays = [array for array in jax.live_arrays() if array.size == math.prod(SHAPE)]
    return {array.sharding.shard_shape(array.shape) for array in arrays}


@contextlib.contextmanager
def always_in_parts(monkeypatch, shape):
    """Also looks just as each entry has been stored, when what it was made from is still there."""
    from unistep.backends._jax.tensors import JaxTensors

    found, variable = set(), JaxTensors.variable

    def watched(*arguments):
        stored = variable(*arguments)
        found.update(parts())
        return stored

    with monkeypatch.context() as patch:
        patch.setattr(JaxTensors, "variable", watched)
        yield
    assert found | parts() == {shape}


@pytest.mark.parametrize(
    ("kind", "dtype", "state_dtype", "tolerance"),
    [
        ("Auto", "float32", None, 1e-6),
        pytest.param("Explicit", "float32", None, 1e-6, marks=pytest.mark.long("jax")),
        pytest.param("Auto", "float16", None, 4e-3, marks=pytest.mark.long("jax")),
        pytest.param("Auto", "float32", "bfloat16", 4e-3, marks=pytest.mark.long("jax")),
    ],
)
def test_state_is_cut_as_its_weight_is(framework, monkeypatch, kind, dtype, state_dtype, tolerance):
    weight, grad = framework._weight(cut(VALUES.astype(dtype), "x", kind=kind)), cut(GRAD.astype(dtype), "x", kind=kind)
    rule, expected = reference.AdamW(0.1, 0.1), [VALUES.astype("float64")]
    first, second = (AdamW(0.1, weight_decay=0.1, state_dtype=state_dtype) for _ in range(2))
    with always_in_parts(monkeypatch, (6, 28)):
        first.apply_gradients([(grad, weight)])
        second.load_state_dict(first.state_dict())
        second.apply_gradients([(grad, weight)])
    for _ in range(2):
        expected = rule.step(expected, [GRAD.astype("float64")])
    assert_allclose(framework.numpy(weight), expected[0], atol=tolerance)


@pytest.mark.parametrize("kind", ["Auto", pytest.param("Explicit", marks=pytest.mark.long("jax"))])
@pytest.mark.parametrize("axes", [(), pytest.param((None, "x"), marks=pytest.mark.long("jax"))])
def test_a_gradient_that_is_cut_in_another_way_changes_nothing(framework, kind, axes):
    class Keeps(Optimizer):
        def init(self, weight, state):
            state.last = maths.zeros_like(weight)

        def update(self, weight, grad, state):
            state.last = 2 * grad
            return weight + 1

    weight, optimizer = framework._weight(cut(VALUES, "x", kind=kind)), Keeps(on_nonfinite="ignore")
    optimizer.apply_gradients([(cut(GRAD, *axes, kind=kind), weight)])
    assert parts() == {(6, 28)}
    assert_allclose(optimizer.state_dict()["weights"]["weight_0"]["state"]["last"], 2 * GRAD)


@pytest.mark.long("jax")
@pytest.mark.parametrize("make", [AdamW, Adafactor])
def test_state_follows_a_weight_to_other_devices(framework, make):
    weight, optimizer = framework._weight(cut(VALUES, "x")), make(0.1)
    optimizer.apply_gradients([(cut(GRAD, "x"), weight)])
    weight.set_value(cut(framework.numpy(weight), None, "x", devices=slice(2, 4)))
    optimizer.apply_gradients([(cut(GRAD, None, "x", devices=slice(2, 4)), weight)])
    assert (24, 28) not in parts()
    for entry in core_of(optimizer).parameter(weight).state.values():
        assert entry.sharding.device_set == weight.sharding.device_set
        assert entry.shape != SHAPE or entry.sharding.shard_shape(SHAPE) == (24, 14)

    expected, on_numpy = VALUES.copy(), make(0.1)
    for _ in range(2):
        on_numpy.apply_gradients([(GRAD, expected)])
    assert_allclose(framework.numpy(weight), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["Auto", pytest.param("Explicit", marks=pytest.mark.long("jax"))])
def test_a_step_with_sums_and_averages_and_its_checkpoint(framework, tmp_path, on_exit, kind):
    import jax

    if kind == "Explicit":  # JAX itself differentiates such arrays only under their mesh.
        on_exit.enter_context(jax.set_mesh(cut(VALUES, kind=kind).sharding.mesh))

    def make():
        weight = framework._weight(cut(VALUES, "x", kind=kind))
        net = framework.module(lambda self, x: (self.w[...] ** 2 * x).mean(), w=weight)
        return TrainOneStep(net, AdamW(0.1), accumulate=2, ema=0.5, compile=False)

    def run(step, count):
        return [float(step(np.ones((1, 28), "float32"))) for _ in range(count)]

    step, fresh = make(), make()
    run(step, 3)
    step.save(tmp_path / "step")
    expected = run(step, 2)
    for each in (fresh, step):  # The second has state to overwrite.
        each.load(tmp_path / "step")
        assert parts() == {(6, 28)}
        assert run(each, 2) == expected
        assert parts() == {(6, 28)}
