"""What is JAX's own: arrays that cannot change, float32 by default, and state that lives in variables."""

import copy
import dataclasses
import gc
import pickle
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import processes, reference
from tests.steps import small
from unistep import Model, NonFiniteWarning, TrainOneStep, UnsupportedError, WithGrad, WithLoss, to_numpy
from unistep._steps.train_one_step import state_of
from unistep.clipping import ClipByGlobalNorm
from unistep.inverse import minimize
from unistep.optimizers import SGD, Adam, AdamW, Group
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("jax")
BATCH = reference.batch()


@pytest.fixture
def jx(framework):
    import jax
    from flax import nnx

    return types.SimpleNamespace(jax=jax, jnp=jax.numpy, nnx=nnx)


def descend(framework, optimizer, *weights):
    optimizer.apply_gradients([(framework.tensor(np.ones(weight.shape)), weight) for weight in weights])


# Memory


@pytest.mark.parametrize("holder", ["array", "view", "dlpack", "state", "twin", "queued"])
def test_an_update_changes_nothing_that_the_user_holds(framework, jx, engine, holder):
    weight, optimizer = framework.weight(np.zeros(64)), SGD(lr=1.0, engine=engine)
    descend(framework, optimizer, weight)
    descend(framework, optimizer, weight)
    kept = {
        "array": lambda: weight[...],
        "view": lambda: np.asarray(weight[...]),
        "dlpack": lambda: (np if framework.fuses else jx.jnp).from_dlpack(weight[...]),
        "state": lambda: jx.nnx.state({"w": weight})["w"].copy(),
        "twin": lambda: jx.nnx.Param(weight[...]),
        "queued": lambda: slow_identity(jx)(weight[...]),
    }[holder]()
    descend(framework, optimizer, weight)
    descend(framework, optimizer, weight)
    assert_array_equal(framework.numpy(kept), -2)
    assert_array_equal(framework.numpy(weight), -4)


def slow_identity(jx):
    """It reads its argument only after much other work, which is still running when the call returns."""

    def identity(x):
        busy = jx.jax.lax.fori_loop(0, 40, lambda _, m: jx.jnp.tanh(m @ m), jx.jnp.full((200, 200), x[0]))
        return jx.jnp.where(busy[0, 0] < 2, x, 0)

    return jx.jax.jit(identity)


def test_weights_that_start_from_one_buffer_move_apart(framework, jx, engine):
    host = np.zeros(1024, "float32")
    start = jx.jax.device_put(host)
    weights = [jx.nnx.Param(each) for each in (start, start, jx.jax.device_put(start), host)]
    optimizer = SGD(lr=1.0, engine=engine, groups=[Group([weights[0]], lr_scale=2)])
    for _ in range(2):
        descend(framework, optimizer, *weights)
    assert [set(framework.numpy(each)) for each in (*weights, start, host)] == [{-4}, {-2}, {-2}, {-2}, {0}, {0}]


def test_a_weight_can_be_its_own_gradient_or_anothers(framework, engine):
    a, b, optimizer = framework.weight([1.0]), framework.weight([4.0]), SGD(lr=0.5, engine=engine)
    optimizer.apply_gradients([(b, a), (a, b)])
    optimizer.apply_gradients([(a[...], a), (a[...], b)])
    assert [framework.numpy(a), framework.numpy(b)] == [-0.5, 4.0]


@pytest.mark.long("jax", unless=lambda compile, **_: compile)
@pytest.mark.parametrize("compile", [True, False])
def test_steps_reuse_the_memory_and_the_plan(framework, engine, compile):
    step, _ = small.normalised(framework, AdamW(engine=engine), dropout=0.5, ema=0.9, compile=compile)

    def after_a_step():
        step(*BATCH)
        return core_of(step.optimizer).plan, [w[...].unsafe_buffer_pointer() for w in step.train_weights]

    after_a_step()
    assert after_a_step() == after_a_step() == after_a_step()


@pytest.mark.parametrize("is_placed", [False, True])
def test_what_unistep_copies_from_a_trained_weight_outlives_its_updates(framework, jx, is_placed):
    weight = framework.weight([0.0])
    if is_placed:
        weight.set_value(jx.jax.device_put(weight[...], jx.jax.devices()[0]))
    descend(framework, SGD(lr=1.0), weight)
    step = TrainOneStep(lambda: weight.sum(), SGD(lr=1.0), [weight], ema=0.5)
    step()
    with step.averaged_weights():
        assert to_numpy(weight) == -1.5
    step()
    assert to_numpy(weight) == -3


def test_a_deleted_weight_is_named_and_nothing_moves(framework, engine):
    weights = {"kept": framework.weight([1.0]), "gone": framework.weight([1.0])}
    optimizer = SGD(lr=1.0, engine=engine).bind(weights)
    descend(framework, optimizer, *weights.values())
    weights["gone"][...].delete()
    with pytest.raises(unistep.InvalidValueError, match="'gone' has been deleted"):
        descend(framework, optimizer, *weights.values())
    assert framework.numpy(weights["kept"]) == 0


def test_dropping_a_compiled_step_frees_the_model(framework):
    step = small.normalised(framework, AdamW(engine="ops"))[0]
    step(*BATCH)
    assert step.compilation.compiled
    references = [weakref.ref(each) for each in (step.net_with_loss.backbone_network, step.train_weights[0][...])]
    del step
    gc.collect()  # Tracing leaves cycles inside JAX. What is checked is that no cache keeps these.
    assert [each() for each in references] == [None, None]


def test_a_pickled_step_goes_on_alike_and_deepcopy_is_refused(framework, jx):
    layer = framework.dense(*reference.mlp_arrays(sizes=(4, 3, 3))[:2])
    optimizer = Adam(lr=0.1).bind(layer)
    descend(framework, optimizer, layer.kernel)
    with pytest.raises(UnsupportedError, match="Use pickle"):
        copy.deepcopy(optimizer)
    kernel, twin = pickle.loads(pickle.dumps((layer.kernel, optimizer)))
    for each, weight in ((optimizer, layer.kernel), (twin, kernel)):
        each.apply_gradients([(framework.tensor(np.full((4, 3), -3)), weight)])
    assert_array_equal(framework.numpy(kernel), framework.numpy(layer.kernel))


# Types


def test_float64_is_refused_until_it_is_turned_on(framework, jx):
    step, weight = small.linear(framework, SGD(lr=1.0), 1.0, "float64")
    with pytest.raises(UnsupportedError, match="jax_enable_x64"):
        step(small.rows(2.0**-40))
    assert not jx.jax.config.jax_enable_x64
    with jx.jax.enable_x64(True):
        step(small.rows(2.0**-40))
    assert to_numpy(weight) == 1 - 2.0**-40


def test_the_maximum_of_a_large_array_keeps_a_nan(framework):
    """XLA's own drops it once the array is large enough to be vectorised."""
    grad = np.ones(5000)
    grad[1] = np.nan
    assert np.isnan(to_numpy(ClipByGlobalNorm(1.0, norm_type=np.inf)(framework.tensor(grad)))).all()


def test_integers_become_int32_only_if_they_fit(framework):
    weight, seen = framework.weight([1.0]), []
    with_grad = WithGrad(lambda labels: seen.append(labels) or weight[0], train_weights=[weight])
    with_grad(np.array([-(2**31), 7]))
    assert (seen[0].dtype, seen[0].tolist()) == ("int32", [-(2**31), 7])
    with pytest.raises(unistep.InvalidValueError, match="2147483648, which does not fit"):
        with_grad(np.array([7, 2**31]))


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_precision_narrows_the_products_and_nothing_else(framework, precision):
    fine = 1 + 2.0**-12
    layer = framework.dense([[fine]], [2.0**-20])
    step = TrainOneStep(WithLoss(layer, lambda y, _: y.sum()), SGD(lr=2.0**-20), precision=precision, loss_scale=1)
    assert step(small.rows(1), None) == 1 + 2.0**-20
    assert framework.evaluate(layer, framework.tensor([[1.0]])) == fine - 2.0**-20
    with pytest.raises(UnsupportedError, match="sees none"):
        small.linear(framework, SGD(), precision=precision)


# State in variables


def test_a_function_reaches_its_model_through_a_closure(framework, jx):
    norm, dropout, data = framework.batch_norm(4), framework.dropout(0.5), BATCH[0]
    for calls, compile in enumerate([True, False], start=1):
        weights = unistep.named_weights(norm)
        step = TrainOneStep(lambda x: (dropout(norm(x)) ** 2).mean(), SGD(lr=0.0), weights, compile=compile)
        assert step(data) != step(data)
        assert dropout.rngs.count[...] == 2 * calls
        assert_allclose(framework.statistics(norm)[0], (1 - 0.81**calls) * data.mean(0), rtol=1e-5)


@pytest.mark.parametrize("compile", [True, False])
def test_an_error_or_a_skip_leaves_every_variable_as_it_was(framework, jx, compile):
    def forward(self, data):
        self.calls[...] += 1
        return (self.norm(data) @ self.weight).sum()

    members = {"norm": framework.batch_norm(4), "calls": jx.nnx.Variable(framework.tensor(0, "int32"))}
    model = framework.module(forward, weight=framework.weight([1, 2, 3, 4]), **members)
    step = TrainOneStep(model, SGD(), compile=compile)
    step(BATCH[0])
    before = jx.jax.tree.map(np.array, jx.nnx.state(model))
    with pytest.raises(TypeError, match="dot_general"):
        TrainOneStep(lambda x: model(x) + (x @ x).sum(), SGD(), step.train_weights, compile=False)(BATCH[0])
    with pytest.warns(NonFiniteWarning):
        step(BATCH[0] * np.nan)
    jx.jax.tree.map(assert_array_equal, jx.nnx.state(model), before)
    step(BATCH[0])
    assert model.calls[...] == 2


def test_what_a_pass_keeps_on_its_module_has_a_value(framework, jx):
    def forward(self, data):
        self.seen = jx.nnx.Intermediate(self.weight * data)
        self.last = jx.nnx.data(self.weight + data)
        return (self.weight * data).sum()

    model = framework.module(forward, weight=framework.weight([2.0]))
    step = TrainOneStep(model, SGD(lr=1.0))
    step(np.array([3.0]))
    step(np.array([5.0]))
    assert not step.compilation.compiled
    assert (np.ravel(model.seen.get_value()).tolist(), model.last.tolist()) == ([-5], [4])
    with pytest.raises(UnsupportedError, match="keeps an array in Custom"):
        TrainOneStep(model, SGD(), compile=True)(np.array([1.0]))


def test_a_weight_made_by_the_forward_pass_is_refused(framework, jx):
    def forward(self, data):
        self.late = jx.nnx.Param(data)
        return (self.weight * self.late).sum()

    with pytest.raises(UnsupportedError, match="make all weights beforehand"):
        WithGrad(framework.module(forward, weight=framework.weight([1.0])))(np.ones(1))


def test_aux_can_be_any_pytree(framework, jx):
    @dataclasses.dataclass
    class Box:
        content: object

    weight = framework.weight([2.0])

    def loss(x):
        return (weight * x).sum(), {"z": Box(weight * x), "name": "text", "a": weight}

    with pytest.raises(UnsupportedError, match="Box, which JAX cannot look into"):
        TrainOneStep(loss, SGD(), [weight], has_aux=True)(np.ones(1))
    jx.jax.tree_util.register_dataclass(Box)
    _, aux = TrainOneStep(loss, SGD(lr=1.0), [weight], has_aux=True, compile=True)(np.full(1, 3.0))
    assert (list(aux), aux["z"].content, aux["name"], aux["a"]) == (["z", "name", "a"], 6, "text", 2)


def test_scanned_and_rematerialised_layers(framework, jx):
    nnx, matrices = jx.nnx, np.random.default_rng(0).normal(size=(3, 4, 4)).astype("float32")
    stack = framework.dense(matrices[0], np.zeros(4))
    stack.kernel, stack.bias = framework.weight(matrices), framework.weight(np.zeros((3, 4)))

    def forward(self, x):
        block = nnx.remat(lambda x, layer: jx.jnp.tanh(layer(x)))
        return nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack).sum()

    def unrolled(matrices):
        return jx.jnp.tanh(jx.jnp.tanh(jx.jnp.tanh(BATCH[0] @ matrices[0]) @ matrices[1]) @ matrices[2]).sum()

    step = TrainOneStep(framework.module(forward, stack=stack), SGD(lr=1.0))
    step(BATCH[0])
    assert step.compilation.compiled, step.compilation
    assert_allclose(to_numpy(stack.kernel), matrices - jx.jax.jit(jx.jax.grad(unrolled))(matrices), atol=1e-5)
    step(BATCH[0])
    plan = core_of(step.optimizer).plan
    step(BATCH[0])
    assert core_of(step.optimizer).plan is plan


# Compiling


def test_it_keeps_a_trace_for_each_shape_and_never_gives_up(framework, jx):
    traced, weight = [], framework.weight([0.0])

    def loss(rows):
        traced.append(len(rows))
        return (rows * weight).sum()

    step = TrainOneStep(loss, SGD(lr=1.0), [weight], compile=True)
    for size in [*range(1, 11)] * 2:
        step(np.ones(size))
    # The first two have a graph each, before the one that takes any size.
    assert (traced, to_numpy(weight), step.compilation.compiled) == ([*range(1, 11), 1, 2], -110, True)


def test_the_graph_follows_the_model_and_outlasts_flaxs_transforms(framework, jx):
    model = framework.sequential(dense := framework.dense([[1.0]], [0.0]), dropout := framework.dropout(0.0))
    step, ones = TrainOneStep(WithLoss(model, lambda y, _: y.sum()), SGD(lr=0.0)), np.ones((1, 1))
    predict, names = jx.nnx.jit(lambda model: model(ones)), list(unistep.named_weights(model))
    for _ in range(3):
        assert step(ones, None) == predict(model) == 1
    assert (len(state_of(step).passes._graphs._traces), list(unistep.named_weights(model))) == (1, names)
    dense.kernel[...] = framework.tensor([[2.0]])
    assert step(ones, None) == 2
    dense.bias = framework.weight([3.0])
    assert step(ones, None) == 5
    model.layers.append(jx.jnp.negative)
    assert step(ones, None) == -5
    step.optimizer.lr = 1.0
    dense.kernel.set_metadata(trainable=False)
    step(ones, None)
    assert framework.dense_arrays(dense) == [2, 4]
    dropout.rate = 0.5
    assert step(ones, None) in (0, -12)
    assert step.compilation.compiled


def test_flaxs_layers_and_optaxs_losses_count_as_pure(framework, jx):
    from benchmarks.native.with_jax import MODELS
    from unistep._steps.compile.purity import PurityAnalysis
    from unistep.backends._jax import JaxBackend

    import optax  # isort: skip

    nnx, backend = jx.nnx, JaxBackend()

    def others():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.RNN(nnx.GRUCell(2, 2, rngs=rngs)), nnx.RMSNorm(2, rngs=rngs), nnx.PReLU())

    for make in (*(make for make, _ in MODELS.values()), others):
        roots = {"model": nnx.eval_shape(make), "loss": optax.softmax_cross_entropy_with_integer_labels}
        assert PurityAnalysis(backend.compiler(), backend.tensors.owns, roots).impurities == []


def test_python_may_branch_on_a_value_without_jit(framework):
    weight = framework.weight([1.0])
    step = TrainOneStep(lambda x: (weight * x).sum() if x[0] > 0 else -weight.sum(), SGD(lr=1.0), [weight])
    assert [step(np.array([2.0])), step(np.array([-2.0])), to_numpy(weight)] == [2, 1, 0]
    assert "TracerBoolConversionError" in step.compilation.reason


def test_it_refuses_to_run_inside_jit(framework, jx):
    step, weight = small.linear(framework, SGD(lr=1.0))
    for inside in (step, lambda x: step.optimizer.apply_gradients([(x[0], weight)])):
        with pytest.raises(UnsupportedError, match="as_optax"):
            jx.jax.jit(inside)(np.ones((1, 1)))
    assert to_numpy(weight) == 0


def test_plain_arrays_are_no_weights_and_no_gradient_is_sparse(framework):
    array = framework.tensor([1.0])
    with pytest.raises(unistep.InvalidValueError, match=r"make it an nnx\.Param"):
        SGD().apply_gradients([(array, array)])
    with pytest.raises(UnsupportedError, match=r"Make it an nnx\.Param"):
        WithGrad(array.sum, train_weights=[array])()
    with pytest.raises(UnsupportedError, match="needs sparse gradients"):
        descend(framework, Adam(lazy=True), framework.weight([1.0]))


# Names, modes and the rest of the library


def test_names_and_their_order_survive_a_clone(framework, jx):
    tied, first = framework.weight([1.0]), framework.mlp(reference.mlp_arrays())
    model = framework.module(None, z=first, a={"b": [tied]}, again=tied, norm=framework.batch_norm(2))
    names = ["z.0.kernel", "z.0.bias", "z.2.kernel", "z.2.bias", "a.b.0", "norm.scale", "norm.bias"]
    assert list(unistep.named_weights(model)) == list(unistep.named_weights(jx.nnx.clone(model))) == names


def test_a_model_predicts_without_dropout_and_keeps_its_modes(framework):
    net = framework.sequential(norm := framework.batch_norm(4), dropout := framework.dropout(0.5))
    norm.eval()
    model = Model(net, framework.mse, SGD(lr=0.0))
    model.train(1, [(BATCH[0], BATCH[0])])
    assert_allclose(model.predict(BATCH[0]), BATCH[0] / np.sqrt(1 + 1e-5), rtol=1e-6)
    assert (norm.use_running_average, dropout.deterministic, dropout.rngs.count[...]) == (True, False, 1)


def test_minimize_differentiates_a_gather(framework):
    rows, targets = framework.tensor([2, 0, 2], "int32"), framework.tensor([1, 2, 5])
    result = minimize(lambda x: ((x[rows] - targets) ** 2).sum(), framework.tensor([9, 9, 9]), gtol=1e-6)
    assert_allclose(framework.numpy(result.x), [2, 9, 3], atol=1e-6)


DEVICES = """
import jax, numpy as np, sys
from flax import nnx
from unistep import TrainOneStep
from unistep.optimizers import Momentum

jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ["x"])
for place in jax.devices("cpu")[1], jax.NamedSharding(mesh, jax.P("x")):
    weight = nnx.Param(jax.device_put(np.zeros(4, "float32"), place))
    before = weight.sharding
    step = TrainOneStep(lambda x: (weight * x).sum(), Momentum(lr=1.0, momentum=0.5), {"w": weight})
    step(np.arange(4.0))
    step.save(sys.argv[1])
    step(np.ones(4))
    step.load(sys.argv[1])
    step(np.arange(4.0))
    assert weight.tolist() == [0, -2.5, -5, -7.5] and weight.sharding.is_equivalent_to(before, 1), weight
print("stayed")
"""


@pytest.mark.long("jax")
def test_a_weight_stays_on_its_devices(framework, tmp_path):
    assert processes.output("-c", DEVICES, tmp_path / "run") == "stayed"


WITHOUT_FLAX = """
import sys
import jax, unistep
from unistep.backends import _registry

assert [each.name for each in _registry.imported()] == ["numpy"] and "flax" not in sys.modules
sys.modules["flax"] = None
print(unistep.to_numpy(jax.device_put(1.0)))
"""


def test_jax_alone_does_not_bring_in_flax(framework):
    assert processes.output("-c", WITHOUT_FLAX) == "1.0"
    assert processes.output("-c", "import unistep; print(unistep.BACKEND)", UNISTEP_BACKEND=" JAX ") == "jax"


def test_passes_that_fail_after_they_were_queued_change_no_weight(framework, engine):
    import jax

    def checked(rows):
        if rows.max() > 9:
            raise ValueError("Too large.")
        return rows

    weight = framework.weight(np.zeros(300))

    def loss(rows):
        rows = jax.pure_callback(checked, jax.ShapeDtypeStruct(rows.shape, rows.dtype), rows @ rows)
        return (weight * rows[0]).sum()

    step = TrainOneStep(loss, SGD(1.0, engine=engine), [weight], compile=True)
    step(np.eye(300))
    with pytest.raises(Exception, match="Too large"):
        step(4 * np.eye(300))
    step(np.eye(300))
    assert (framework.numpy(weight)[0], step.optimizer.step_count) == (-2, 2)
