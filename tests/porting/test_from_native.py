"""What is taken over works in a step, in a checkpoint and on other backends. What is not, raises."""

import contextlib
import copy
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import frameworks
from tests.porting.takeover import BEFORE, NAMESPACE, TOLERANCE, Run, flat, make_model, maker, names, native_update
from unistep import (
    InvalidTypeError,
    InvalidValueError,
    TrainOneStep,
    UnistepWarning,
    UnsupportedError,
    WithGrad,
    WithLoss,
)
from unistep.backends._capabilities.native import count_from_powers
from unistep.porting import from_native

# Each leaves the first matrix undecayed.
ADAMW = {
    "torch": "AdamW([dict(params=w[:1], weight_decay=0), dict(params=w[1:])], 0.02, weight_decay=0.3)",
    "tensorflow": "(o := AdamW(0.02, 0.3)).exclude_from_weight_decay(w[:1]) or o",
    "paddle": "AdamW(0.02, parameters=w, weight_decay=0.3, apply_decay_param_fun=lambda name: name != w[0].name)",
    "mindspore": "AdamWeightDecay([dict(params=w[:1], weight_decay=0), dict(params=w[1:])], 0.02, weight_decay=0.3)",
}
BATCH = tuple(np.random.default_rng(2).normal(size=(8, width)).astype("float32") for width in (4, 3))


def adamw(framework, **options):
    return Run(framework, maker(framework, ADAMW[framework.name]), **options)


@pytest.mark.parametrize("named", [True, False])
def test_a_step_carries_on_and_so_does_its_checkpoint(autodiff, named, tmp_path):
    twin, run = adamw(autodiff).advance(BEFORE), adamw(autodiff).advance(BEFORE)
    step = TrainOneStep(WithLoss(run.model, autodiff.mse), run.take_over(named))
    step.save(tmp_path / "run.safetensors")
    fresh = adamw(autodiff).advance(1)
    resumed = TrainOneStep(WithLoss(fresh.model, autodiff.mse), fresh.take_over(named))
    resumed.load(tmp_path / "run.safetensors")
    differentiate = WithGrad(twin.model, autodiff.mse)
    for _ in range(5):
        native_update(autodiff, twin.native, twin.weights, map(autodiff.numpy, differentiate(*BATCH)))
        step(*BATCH)
        resumed(*BATCH)
    assert_allclose(flat(autodiff, run.weights), flat(autodiff, twin.weights), rtol=0, atol=1e-6)
    assert_array_equal(flat(autodiff, fresh.weights), flat(autodiff, run.weights))
    assert step.optimizer.step_count == resumed.optimizer.step_count == BEFORE + 5


def test_state_is_in_torchs_layout_and_the_native_optimizer_is_untouched(autodiff):
    twin, run = adamw(autodiff).advance(BEFORE), adamw(autodiff).advance(BEFORE)
    optimizer = run.take_over()
    mean = sum(0.1 * 0.9 ** (BEFORE - 1 - t) * grads[0] for t, grads in enumerate(run.grads[:BEFORE]))
    saved = next(iter(optimizer.state_dict()["weights"].values()))
    assert saved["step"] == BEFORE
    assert_allclose(saved["state"]["mean"], mean.T if autodiff.name in ("tensorflow", "paddle") else mean, atol=1e-6)
    assert_array_equal(run.advance(2).trajectory, twin.advance(2).trajectory)


def test_an_optimizer_that_has_not_run_yet(autodiff):
    run = adamw(autodiff)
    assert run.parting(run.take_over()) < TOLERANCE


@functools.cache
def decayed(framework, code):
    """Which weights an optimizer moves, when they are ones and their gradients zeros."""
    model = make_model(framework, norm=True)
    weights = unistep.trainable_weights(model)
    for weight in weights:
        framework.overwrite(weight, np.ones(tuple(weight.shape), "float32"))
    optimizer = eval(code, dict(NAMESPACE)).bind(model)
    optimizer.apply_gradients([(framework.tensor(np.zeros(tuple(w.shape))), w) for w in weights])
    return [bool((framework.numpy(weight) < 1).all()) for weight in weights]


@pytest.mark.across
@pytest.mark.on(*ADAMW)
@pytest.mark.parametrize("spared", [(0,), (2, 5), (3, 4), (1, 2, 3, 5)], ids=str)
def test_the_repr_selects_the_same_weights_on_every_backend(autodiff, spared):
    listed = f"[w[i] for i in {spared}]"
    code = (
        ADAMW[autodiff.name]
        .replace("w[:1]", listed)
        .replace("w[1:]", f"[p for i, p in enumerate(w) if i not in {spared}]")
    )
    code = code.replace("name != w[0].name", f"name not in [p.name for p in {listed}]")
    model = make_model(autodiff, norm=True)
    text = repr(Run(autodiff, maker(autodiff, code), model).take_over())
    assert ("Group.no_decay()" in text) == (len(spared) == 4)
    for other in map(frameworks.load, ADAMW):
        assert decayed(other, text) == [index not in spared for index in range(6)]


@pytest.mark.on("torch")
@settings(max_examples=50)
@given(
    st.dictionaries(st.text("ab.*[{,}]", min_size=1, max_size=5), st.sampled_from([None, 0.25, 0.5, 1.0]), min_size=1)
)
def test_globs_select_exactly_their_weights_whatever_the_names(framework, rates):
    rates = {"always": 1.0} | rates
    weights = {name: framework.weight([0.0]) for name in rates}
    native = names(framework)["SGD"]([{"params": weights[name], "lr": lr} for name, lr in rates.items() if lr])
    arrays = {name: np.zeros(1) for name in rates}
    rebuilt = eval(repr(from_native(native, weights)), dict(NAMESPACE)).bind(arrays)
    rebuilt.apply_gradients([(-np.ones(1), array) for array in arrays.values()])
    assert {name: array.item() or None for name, array in arrays.items()} == rates


@pytest.mark.on("torch", "paddle")
def test_each_weight_keeps_its_own_count(framework):
    run = adamw(framework)
    for grads in run.grads[:6]:
        grads[0] = None
    for grads in run.grads[:13]:
        grads[3] = None
    optimizer = run.advance(BEFORE).take_over()
    assert [entry["step"] for entry in optimizer.state_dict()["weights"].values()] == [4, 10, 10, 0]
    assert run.parting(optimizer) < TOLERANCE


@pytest.mark.on("torch", "paddle", "tensorflow")
def test_a_weight_that_was_frozen_since_keeps_its_state(framework):
    run = adamw(framework).advance(BEFORE)
    framework.set_trainable(run.weights[0], False)
    optimizer = run.take_over()
    optimizer.load_state_dict(optimizer.state_dict())
    framework.set_trainable(run.weights[0], True)
    assert run.parting(optimizer) < TOLERANCE


SUBCLASSES = {
    "torch": ("step", "lambda self: SGD.step(self)", "w"),
    "tensorflow": ("update_step", "lambda self, *args: None", ""),
    "paddle": ("_append_optimize_op", "lambda self, *args: None", "parameters=w"),
    "mindspore": ("construct", "lambda self, gradients: None", "w"),
}


def test_a_subclass_is_taken_unless_it_replaces_a_method(autodiff):
    method, body, arguments = SUBCLASSES[autodiff.name]
    weights = [autodiff.weight([1.0])]
    for name in ("describe", method):
        native = maker(autodiff, f"type('Mine', (SGD,), {{{name!r}: {body}}})({arguments})")(weights)
        if name == method:
            with pytest.raises(UnsupportedError, match=f"Mine, which replaces '{method}' of SGD"):
                from_native(native)
        else:
            assert type(from_native(native)).__name__ == "SGD"
    patched = maker(autodiff, f"SGD({arguments})")(weights)
    setattr(patched, method, lambda *args: None)
    with pytest.raises(UnsupportedError, match=f"replaces '{method}'"):
        from_native(patched)


REFUSED = {
    "torch": {
        "LBFGS(w)": "LBFGS. Of torch.optim it knows SGD",
        "Adam(w, eps=0)": "eps must be above 0",
        "SGD([dict(params=w[:1], maximize=True), dict(params=w[1:])])": r"different .* \(Maximize\(\) and none\)",
        "Adam([dict(params=w[:1], decoupled_weight_decay=True), dict(params=w[1:])])": "different rules",
    },
    "tensorflow": {"Adafactor()": "Adafactor. Of keras.optimizers it knows", "Muon()": "Muon. Of"},
    "paddle": {
        "Rprop(parameters=w)": "Rprop. Of paddle.optimizer it knows",
        "Momentum(parameters=w, rescale_grad=0.5)": "rescale_grad=0.5",
        "AdamW(parameters=w, lazy_mode=True)": "lazy_mode",
        "Adam(parameters=w, beta1=w[1][0])": "a tensor as beta1",
        "SGD(0.1, [dict(params=w[:1]), dict(params=w[1:])], grad_clip=ClipGradByGlobalNorm(1))": "each group's norm",
        "SGD(0.1, [dict(params=w[:1], grad_clip=ClipGradByNorm(1)), dict(params=w[1:])])": "different clips",
    },
    "mindspore": {
        "Lamb(w, 0.1)": "Lamb. Of mindspore.nn it knows",
        "FTRL(w, l1=0.1)": "wrong sign",
        "Adam(w, use_nesterov=True)": "use_nesterov",
        "Adagrad(w, update_slots=False)": "update_slots",
        "SGD([dict(params=w, grad_centralization=True)])": "grad_centralization",
        "Adam(w, weight_decay=WarmUpLR(0.1, 5))": "weight_decay that is a Cell",
        "__import__('mindspore').mint.optim.AdamW(w)": "AdamW. Of",
        "experimental.lr_scheduler.StepLR(o := experimental.SGD(w, 0.1), 3) and o": "scheduler",
    },
}


def test_what_cannot_be_reproduced_raises(autodiff):
    for code, message in REFUSED[autodiff.name].items():
        with pytest.raises(UnsupportedError, match=f"from_native cannot reproduce .*{message}"):
            Run(autodiff, maker(autodiff, code)).take_over()


LEFT_OUT = {
    "torch": [
        ("(o := SGD(w, 0.5)).register_step_post_hook(lambda *_: None) and o", "hooks"),
        ("SGD(w, 0.5, differentiable=True)", "differentiable"),
    ],
    "tensorflow": [
        ("SGD(0.5, loss_scale_factor=8.0)", "loss_scale"),
        ("LossScaleOptimizer(SGD(0.5))", "loss_scale"),
        ("SGD(0.5, use_ema=True)", "ema"),
        ("SGD(0.5, gradient_accumulation_steps=2)", "accumulate"),
    ],
    "mindspore": [
        ("SGD(w, 0.5, loss_scale=8.0)", "loss_scale"),
        ("(o := SGD(w, 0.5)).register_forward_pre_hook(lambda cell, inputs: None) and o", "hooks"),
    ],
}


@pytest.mark.on(*LEFT_OUT)
def test_what_is_not_an_optimizers_job_here_must_be_left_out_by_name(framework):
    for code, feature in LEFT_OUT[framework.name]:
        run = Run(framework, maker(framework, code))
        with pytest.raises(UnsupportedError, match=rf"without=\['{feature}'\]"):
            run.take_over()
        assert run.take_over(without=[feature]).lr == 0.5


@pytest.mark.on("tensorflow", "mindspore")
def test_without_its_loss_scale_it_takes_unscaled_gradients(framework):
    code = {"tensorflow": "LossScaleOptimizer(Adam(0.05, epsilon=0.1), 8.0)"}
    run = Run(
        framework,
        maker(framework, code.get(framework.name, "Adam(w, 0.05, eps=0.1, weight_decay=0.2, loss_scale=8.0)")),
    )
    run.native_scale = 8
    assert run.parting(run.advance(BEFORE).take_over(without=["loss_scale"])) < TOLERANCE


@pytest.mark.on("tensorflow")
def test_keras_accumulation_counts_updates_and_loses_no_gradient(framework):
    run = Run(framework, maker(framework, "Adam(gradient_accumulation_steps=2)")).advance(5)
    with pytest.raises(UnsupportedError, match="1 of its 2 gradients"):
        run.take_over(without=["accumulate"])
    assert run.advance(1).take_over(without=["accumulate"]).step_count == 3


@pytest.mark.on("tensorflow")
def test_an_optimizer_that_keras_has_fitted_with(framework):
    run = adamw(framework)
    run.model.compile(run.native, "mse")
    run.model.fit(*BATCH, batch_size=2, epochs=2, verbose=0)
    optimizer = from_native(run.model.optimizer, run.model)
    assert optimizer.step_count == 8
    assert run.parting(optimizer) < TOLERANCE


@pytest.mark.on("tensorflow")
def test_an_unbuilt_keras_optimizer_needs_the_model_for_its_exclusions(framework):
    with pytest.raises(InvalidValueError, match="Pass the built model"):
        adamw(framework).take_over(named=False)


def test_bad_arguments(autodiff):
    run = adamw(autodiff).advance(1)
    for error, message, call in [
        (InvalidTypeError, "not the class", lambda: from_native(type(run.native))),
        (InvalidTypeError, "optimizer of torch", lambda: from_native(unistep.optimizers.SGD())),
        (UnsupportedError, "it knows SGD", lambda: from_native(run.model)),
        (InvalidTypeError, "numpy object", lambda: from_native(run.native, {"a": np.ones(1)})),
        (InvalidValueError, "lacks 4 of", lambda: from_native(run.native, make_model(autodiff))),
        (InvalidValueError, "cadence must be", lambda: run.take_over(cadence="epoch")),
        (InvalidValueError, "cadence is for", lambda: run.take_over(cadence="manual")),
        (InvalidTypeError, "list of names", lambda: run.take_over(without="ema")),
        (InvalidValueError, "must be one of", lambda: run.take_over(without=["clip"])),
        (InvalidValueError, "none here to leave out", lambda: run.take_over(without=["ema"])),
        (unistep.UnistepError, "scheduler", lambda: run.take_over(scheduler=object())),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.on("paddle")
@pytest.mark.parametrize(
    "rule", ["Momentum(0.05, 0.8, w, weight_decay=0.1)", "Adam(0.05, parameters=w, weight_decay=0.1)"]
)
def test_what_a_paddle_weight_says_applies_once_everywhere(framework, rule):
    model = make_model(framework)
    model[0].weight.optimize_attr["learning_rate"] = 0.25
    model[2].weight.regularizer = framework.library.regularizer.L2Decay(0.5)
    run = Run(framework, maker(framework, rule), model).advance(BEFORE)
    taken = run.take_over()
    rebuilt = eval(repr(taken), dict(NAMESPACE)).bind(model)
    rebuilt.load_state_dict(taken.state_dict())
    assert run.parting(rebuilt) < TOLERANCE
    assert run.parting_from_the_start(taken) < TOLERANCE


@pytest.mark.on("paddle")
def test_a_regularizer_adds_to_adamws_own_decay(framework):
    run = adamw(framework)
    for weight in run.weights:
        weight.regularizer = framework.library.regularizer.L2Decay(0.5)
    assert run.parting(run.advance(BEFORE).take_over()) < TOLERANCE


@pytest.mark.on("paddle")
def test_paddles_lr_ratio_is_a_factor_on_the_rate(framework, monkeypatch):
    monkeypatch.setattr(framework.library.base.core, "is_compiled_with_cuda", lambda: True)  # It has no CPU kernel.
    run = Run(framework, maker(framework, "AdamW(parameters=w, lr_ratio=lambda p: 0.5 if p.shape[-1] == 3 else 1)"))
    monkeypatch.undo()
    assert repr(run.take_over().groups) == "(Group('2.*', lr_scale=0.5),)"


@pytest.mark.on("paddle")
def test_paddles_statistics_are_no_part_of_any_group(framework):
    model = make_model(framework, norm=True)
    code = "AdamW(0.05, parameters=w, apply_decay_param_fun=lambda name: name in [w[0].name, w[-2].name])"
    run = Run(framework, lambda _: maker(framework, code)(model.parameters()), model).advance(BEFORE)
    assert repr(run.take_over().groups) == "(Group.no_decay(),)"
    assert run.parting(run.take_over()) < TOLERANCE


@pytest.mark.on("paddle")
def test_state_that_paddle_has_loaded_and_not_yet_used(framework):
    run = adamw(framework).advance(BEFORE)
    loaded = maker(framework, ADAMW["paddle"])(run.weights)
    loaded.set_state_dict(copy.deepcopy(run.native.state_dict()))
    assert run.parting(from_native(loaded, run.model)) < TOLERANCE
    other = adamw(framework)
    other.native.set_state_dict(run.native.state_dict())
    with pytest.raises(InvalidValueError, match="for other parameters"):
        other.take_over()


@pytest.mark.on("paddle")
def test_paddles_master_weights_are_carried(framework):
    weight = framework.weight([1.0], "bfloat16")
    native = names(framework)["SGD"](1e-3, [weight], multi_precision=True)
    native._create_master_weight(weight).set_value(framework.tensor([0.999]))  # As after one update, on a GPU.
    optimizer = from_native(native)
    for _ in range(99):
        optimizer.apply_gradients([(framework.tensor([1.0], "bfloat16"), weight)])
    assert_allclose(optimizer.state_dict()["weights"]["weight_0"]["state"]["master.weight"], 0.9, atol=1e-5)


@pytest.mark.on("mindspore")
def test_a_global_step_set_by_hand_moves_the_schedule_alone(framework):
    run = Run(framework, maker(framework, "Adam(w, ExponentialDecayLR(0.05, 0.5, 100))")).advance(3)
    framework.library.assign(run.native.global_step, framework.tensor([50], "int32"))
    assert run.parting(run.take_over()) < TOLERANCE


@pytest.mark.on("torch", "paddle")
def test_lazy_adam_moves_only_the_rows_that_it_sees(framework):
    code = {"torch": "SparseAdam(w, 0.1, eps=0.1)", "paddle": "Adam(0.1, parameters=w, lazy_mode=True)"}[framework.name]
    tables = [framework.embedding(np.ones((6, 2)), sparse=True) for _ in range(2)]
    natives = [maker(framework, code)([table.weight]) for table in tables]
    batches = [framework.tensor(rows, "int64") for rows in np.random.default_rng(0).integers(6, size=(30, 3))]
    for table, native, count in zip(tables, natives, (30, BEFORE), strict=True):
        for rows in batches[:count]:
            (table(rows) ** 2).sum().backward()
            native.step()
            native.zero_grad()
    with pytest.warns(UnistepWarning, match="one ahead") if framework.name == "paddle" else contextlib.nullcontext():
        optimizer = from_native(natives[1], tables[1])
    step = TrainOneStep(WithLoss(tables[1], lambda output, _: (output**2).sum()), optimizer)
    for rows in batches[BEFORE:]:
        step(rows, None)
    assert_allclose(*(framework.numpy(table.weight) for table in tables), rtol=0, atol=TOLERANCE)


@pytest.mark.on("paddle")
def test_paddles_lazy_mode_needs_the_model(framework):
    with pytest.raises(InvalidValueError, match="pass the model"):
        Run(framework, maker(framework, "Adam(parameters=w, lazy_mode=True)")).take_over(named=False)


@pytest.mark.on("tensorflow")
def test_keras_embeddings_warn_where_repeated_rows_would_differ(framework):
    table = framework.embedding(np.ones((3, 2)))
    assert from_native(names(framework)["SGD"](momentum=0.5), table).momentum == 0.5
    for code in ("Adam()", "SGD(clipnorm=1.0)"):
        with pytest.warns(UnistepWarning, match="a row of an embedding twice"):
            from_native(eval(code, names(framework)), table)


@pytest.mark.on("paddle")
@pytest.mark.parametrize("rule", ["Adam", "Adamax", "RAdam", "NAdam"])
def test_a_long_run_whose_powers_have_underflowed(framework, rule):
    run = Run(framework, maker(framework, f"{rule}(0.02, 0.5, 0.9, parameters=w)"), framework.dense([[1.0]], [1.0]))
    random = np.random.default_rng(0)
    run.grads = [[random.normal(size=(1, 1)), random.normal(size=1)] for _ in range(1720)]
    run.advance(1700 if rule == "NAdam" else 900)
    if rule == "NAdam":
        with pytest.raises(UnsupportedError, match="underflows"):
            run.take_over()
    else:
        assert run.parting(run.take_over()) < TOLERANCE


@pytest.mark.on("torch")
@pytest.mark.parametrize(("dtype", "shape"), [("complex64", (2, 3)), ("float64", ()), ("float32", (0, 2))])
def test_other_kinds_of_weight(framework, dtype, shape):
    grads = np.random.default_rng(0).normal(size=(30, *shape)) * (1 + 2j if dtype == "complex64" else 1)
    weights = [framework.weight(np.ones(shape), dtype) for _ in range(2)]
    natives = [names(framework)["RMSprop"]([weight], centered=True, momentum=0.5) for weight in weights]
    for weight, native, count in zip(weights, natives, (30, BEFORE), strict=True):
        for grad in grads[:count]:
            weight.grad = framework.tensor(grad, dtype)
            native.step()
    optimizer = from_native(natives[1])
    for grad in grads[BEFORE:]:
        optimizer.apply_gradients([(framework.tensor(grad, dtype), weights[1])])
    assert_allclose(*map(framework.numpy, weights), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("count", [0, 1, 10, 999, 50_000, 200_000])
def test_a_count_is_recovered_from_float32_powers(count):
    powers = [(beta, float(np.multiply.reduce(np.full(count, beta, "float32")))) for beta in (0.9, 0.999)]
    found, exact = count_from_powers(powers)
    assert (found, exact) == (count, True) if count < 60_000 else (0.999**found < 1e-20 and not exact)


def test_powers_of_changed_betas_raise():
    with pytest.raises(UnsupportedError, match="betas were changed"):
        count_from_powers([(0.9, 0.8**10), (0.999, 0.999**10)])
