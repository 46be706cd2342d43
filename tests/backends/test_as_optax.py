"""Optimizers as optax transformations, against optax's own and against the engines on NumPy."""

import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import reference
from tests.optimizers.bfloat16 import definition
from tests.optimizers.rules.table import OPTIMIZERS
from unistep import TrainOneStep, UnsupportedError, WithLoss
from unistep.clipping import AdaptiveClip, ClipByGlobalNorm
from unistep.optimizers import SGD, Adafactor, Adam, AdamW, Group, Nadam, RAdam, ScheduleFreeAdamW
from unistep.schedules import Manual, WarmupCosine
from unistep.transforms import Centralize, GradientNoise

pytestmark = pytest.mark.on("jax")
RANDOM = np.random.default_rng(0)
START = {"bias": RANDOM.normal(size=4).astype("float32"), "matrix": RANDOM.normal(size=(3, 4)).astype("float32")}
GRADS = {name: RANDOM.normal(size=(8, *start.shape)).astype("float32") for name, start in START.items()}


@pytest.fixture
def jx(framework):
    import jax
    import optax
    from flax import nnx

    from unistep.backends.jax import as_optax

    def scanned(transformation, params, grads):
        def step(carried, grad):
            updates, state = transformation.update(grad, carried[1], carried[0])
            return (optax.apply_updates(carried[0], updates), state), None

        return jax.lax.scan(step, (params, transformation.init(params)), grads)[0]

    def run(transformation, params=START, grads=GRADS):
        return jax.jit(lambda *given: scanned(transformation, *given))(params, grads)

    return types.SimpleNamespace(jax=jax, optax=optax, nnx=nnx, as_optax=as_optax, scanned=scanned, run=run)


def on_numpy(optimizer, start=START, grads=GRADS):
    weights = {name: array.copy() for name, array in start.items()}
    optimizer.bind(weights)
    for index in range(8):
        optimizer.apply_gradients([(grads[name][index], weight) for name, weight in weights.items()])
    return weights


def assert_close(found, expected, tolerance=2e-6):
    assert found.keys() == expected.keys()
    arrays = ([np.asarray(each[name]) for name in found] for each in (found, expected))
    assert reference.relative_error(*arrays) < tolerance


def test_it_equals_optaxs_own_adamw(jx):
    optax, schedule = jx.optax, jx.optax.cosine_decay_schedule(0.1, 10)
    ours = jx.as_optax(AdamW(schedule, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0)))
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))
    params, state = jx.run(ours)
    assert_close(params, jx.run(theirs)[0], 1e-5)  # optax corrects the bias in float32.
    assert state.grad_norm == pytest.approx(reference.global_norm([grads[-1] for grads in GRADS.values()]))
    assert "callback" not in jx.jax.jit(ours.update).lower(params, state, params).as_text()
    assert not jx.jax.config.jax_enable_x64


@pytest.mark.long("jax", unless=lambda name, **_: name in ("Nadam", "RAdam", "Muon", "Lamb"))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_equals_the_engines(jx, name):
    assert_close(jx.run(jx.as_optax(OPTIMIZERS[name](lr=0.05)))[0], on_numpy(OPTIMIZERS[name](lr=0.05)))


def test_clips_transforms_groups_and_schedules(jx):
    def make():
        groups = [Group("body.b*", lr=lambda t: 0.1 if t < 3 else 0.01, lr_scale=2), Group("fixed", frozen=True)]
        options = {"grad_clip": AdaptiveClip(0.5), "transforms": [Centralize(), GradientNoise(0.1)], "groups": groups}
        return Adam(WarmupCosine(0.1, warmup_steps=2, total_steps=9), **options)

    def nested(flat):
        return {"body": {"bias": flat["bias"], "layers": [flat["matrix"]]}, "fixed": flat["bias"]}

    def by_name(tree):
        return {"body.bias": tree["body"]["bias"], "body.layers.0": tree["body"]["layers"][0], "fixed": tree["fixed"]}

    params, state = jx.run(jx.as_optax(make()), nested(START), nested(GRADS))
    assert_close(by_name(params), on_numpy(make(), by_name(nested(START)), by_name(nested(GRADS))))
    assert_array_equal(params["fixed"], START["bias"])
    assert list(state.weights) == ["body.bias", "body.layers.0"]


def test_under_vmap_each_run_skips_by_itself(jx):
    def make():
        return Nadam(WarmupCosine(0.1, warmup_steps=2, total_steps=9))

    spoilt = {name: grads.copy() for name, grads in GRADS.items()}
    spoilt["bias"][[0, 6, 7], 1] = np.nan, np.inf, np.nan
    both = {name: np.stack([GRADS[name], spoilt[name]]) for name in GRADS}
    params, state = jx.jax.vmap(lambda grads: jx.run(jx.as_optax(make()), START, grads))(both)
    assert_close({name: each[0] for name, each in params.items()}, on_numpy(make()))
    with pytest.warns(unistep.NonFiniteWarning):
        assert_close({name: each[1] for name, each in params.items()}, on_numpy(make(), START, spoilt))
    assert np.array([state.step_count, state.skip_count, state.skips_in_a_row]).tolist() == [[8, 5], [0, 3], [0, 2]]


def test_it_takes_part_in_a_chain_and_its_state_can_be_donated(jx):
    optax = jx.optax
    chain = optax.chain(optax.scale(3.0), jx.as_optax(SGD(lr=0.5, momentum=0.5)), optax.scale(2.0))
    params = {"w": jx.jax.device_put(np.ones(2, "float32"))}
    update = jx.jax.jit(lambda state, params: chain.update(params, state, params), donate_argnums=(0, 1))
    assert update(chain.init(params), params)[0]["w"].tolist() == [-3, -3]
    state = jx.as_optax(ScheduleFreeAdamW()).init(params := {"w": jx.jax.device_put(np.ones(2, "float32"))})
    arrays = jx.jax.tree.leaves((state, params))
    assert len({array.unsafe_buffer_pointer() for array in arrays}) == len(arrays)


def test_a_model_gives_names_and_layouts_to_nnx_optimizer(framework, jx):
    nnx, batch = jx.nnx, [array.astype("float32") for array in reference.batch()]
    stepped, model = (framework.mlp(reference.mlp_arrays()) for _ in range(2))

    def make(model):
        return Adafactor(
            lr=0.1, transforms=[Centralize()], groups=[Group("0.bias", frozen=True), Group(model.layers[2], lr=0.3)]
        )

    step = TrainOneStep(WithLoss(stepped, framework.mse), make(stepped))
    optimizer = nnx.Optimizer(model, jx.as_optax(make(model), model), wrt=nnx.Param)

    @nnx.jit
    def by_hand(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: framework.mse(model(batch[0]), batch[1]))(model))

    for _ in range(3):
        step(*batch)
        by_hand(model, optimizer)
    assert_close(*({n: w[...] for n, w in unistep.named_weights(each).items()} for each in (model, stepped)), 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_have_a_master(framework, jx, dtype):
    weight, grads = framework.tensor([1.0], dtype), framework.tensor(np.ones((1024, 1)), dtype)
    weight, _ = jx.run(jx.as_optax(SGD(lr=2.0**-13)), weight, grads)
    assert (weight.dtype, weight.tolist()) == (dtype, [0.875])


def test_float64_keeps_its_digits_or_is_refused(jx):
    start, grads = ({name: array.astype("float64") for name, array in each.items()} for each in (START, GRADS))
    with pytest.raises(UnsupportedError, match="jax_enable_x64"):
        jx.as_optax(RAdam()).init(start)
    with jx.jax.enable_x64(True):
        assert_close(jx.run(jx.as_optax(RAdam(0.1)), start, grads)[0], on_numpy(RAdam(0.1), start, grads), 1e-13)


def test_the_average_of_a_schedule_free_run(jx):
    transformation, optimizer = jx.as_optax(ScheduleFreeAdamW(lr=0.1)), ScheduleFreeAdamW(lr=0.1)
    (params, state), weights = jx.run(transformation), on_numpy(optimizer)
    with optimizer.averaged_weights():
        assert_close(jx.jax.jit(transformation.averaged)(state, params), weights)
    assert not np.allclose(weights["bias"], jx.jax.jit(transformation.averaged)(state, params)["bias"])
    with pytest.raises(UnsupportedError, match="keeps no average"):
        jx.as_optax(SGD()).averaged(state, params)


def used():
    on_numpy(optimizer := SGD())
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(on_nonfinite="raise"), "on_nonfinite='raise' cannot take effect"),
        (lambda: SGD(max_skips=3), "max_skips cannot"),
        (lambda: SGD(engine="fused"), "engine='fused' cannot"),
        (lambda: Adam(groups=[Group("bias", lazy=True)]), "lazy=True cannot"),
        (lambda: SGD(lr=Manual(WarmupCosine(0.1, warmup_steps=1, total_steps=2))), "schedule with state"),
        (used, "starts afresh"),
        (lambda: SGD, "must be one from unistep.optimizers"),
        (lambda: SGD(groups=[Group("kernel", lr=1.0)]), "selects no weight"),
    ],
)
def test_what_cannot_take_effect_raises(jx, make, message):
    with pytest.raises(unistep.UnistepError, match=message):
        jx.as_optax(make()).init(START)


def test_bad_calls(framework, jx):
    init, update = jx.as_optax(optimizer := SGD(momentum=0.5))
    state = init(START)
    calls = {
        "Pass them": lambda: update(START, state),
        "Only one of params and the gradients has 'matrix'": lambda: update(START | {"matrix": None}, state, START),
        r"'bias' has shape \(8, 4\)": lambda: update(GRADS, state, START),
        "'bias' has type float16": lambda: update(START | {"bias": np.ones(4, "float16")}, state, START),
        "for another optimizer": lambda: update(START, jx.as_optax(SGD()).init(START), START),
        "state must come from": lambda: update(START, (), START),
        "'count' in params is int32": lambda: init({"count": np.int32([1])}),
        "no array in params": lambda: init({}),
        "must be an nnx.Module": lambda: jx.as_optax(SGD(), START),
        "model has no weight": lambda: jx.as_optax(SGD(), framework.dense([[1.0]], [0.0])).init(START),
    }
    for message, call in calls.items():
        with pytest.raises(unistep.UnistepError, match=message):
            call()
    assert_allclose(update(START, state, START)[0]["bias"], -optimizer.lr * START["bias"], atol=1e-7)
    optimizer.lr = 0.5
    with pytest.raises(UnsupportedError, match="has been changed"):
        update(START, state, START)


def test_bfloat16_state_is_rounded_as_the_engines_round_it(jx):
    _, state = jx.run(jx.as_optax(definition.keep(rounding_seed=3)))
    for position, name in enumerate(START):
        assert {str(entry.dtype) for entry in state.weights[name].values()} == {"bfloat16"}
        found = {key: np.asarray(entry, "float32") for key, entry in state.weights[name].items()}
        definition.assert_same(found, definition.expected(GRADS[name][-1], 8, position, 3))


def test_state_carries_over_a_change_of_its_type(jx):
    transformations = [jx.as_optax(Adam(beta_1=0.5, state_dtype=each)) for each in (None, "bfloat16", None)]
    params = {"w": np.zeros(2, "float32")}
    state = transformations[0].init(params)
    for each, dtype, mean in zip(transformations, ("float32", "bfloat16", "float32"), (0.5, 0.75, 0.875), strict=True):
        _, state = jx.jax.jit(each.update)({"w": np.ones(2, "float32")}, state, params)
        assert (str(state.weights["w"]["mean"].dtype), float(state.weights["w"]["mean"][0])) == (dtype, mean)
