"""Each framework's own optimizers, taken over after 10 steps, follow their next 20."""

import numpy as np
import pytest

from tests.porting.takeover import BEFORE, TOLERANCE, Run, make_model, maker
from unistep import UnistepWarning

# Epsilons are large, so that one in the wrong place shows.
ADAM = "lr=0.05, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2"
LIKE_TORCH = [
    "SGD(w, 0.05)",
    "SGD(w, 0.05, momentum=0.8, dampening=0.3, weight_decay=0.2)",
    "SGD(w, 0.05, momentum=0.8, nesterov=True, maximize=True, weight_decay=0.2)",
    "SGD([{'params': w[:2]}, {'params': w[2:], 'momentum': 0.0, 'lr': 0.1}], 0.05, momentum=0.8, dampening=0.3)",
    f"Adam(w, {ADAM})",
    f"AdamW(w, {ADAM}, amsgrad=True)",
    f"AdamW([{{'params': w[::2]}}, {{'params': w[1::2], 'weight_decay': 0.0, 'betas': (0.5, 0.8)}}], {ADAM})",
    f"Adamax(w, {ADAM})",
    f"NAdam(w, {ADAM}, momentum_decay=0.5)",
    f"RAdam(w, {ADAM})",
    "Adagrad(w, 0.1, lr_decay=0.05, weight_decay=0.2, initial_accumulator_value=0.3, eps=0.1)",
    "Adadelta(w, 0.5, rho=0.8, eps=0.01, weight_decay=0.2)",
    "RMSprop(w, 0.02, alpha=0.8, eps=0.1, weight_decay=0.2)",
    "RMSprop(w, 0.02, alpha=0.8, eps=0.1, momentum=0.5, centered=True)",
]
TORCH = [
    *LIKE_TORCH,
    "Adam(w, 0.02)",
    f"Adam(w, {ADAM}, amsgrad=True, fused=True)",
    f"Adam(w, {ADAM}, decoupled_weight_decay=True, foreach=True)",
    f"NAdam(w, {ADAM}, decoupled_weight_decay=True)",
    f"RAdam(w, {ADAM}, decoupled_weight_decay=True)",
    "Adafactor(w, 0.1, beta2_decay=-0.6, eps=(0.01, 0.3), d=1.1, weight_decay=0.2)",
    "SGD(w[1:], 0.05, momentum=0.8)",
]

FALLING = "ExponentialDecay(0.05, 10, 0.5)"
MOMENTS = f"{FALLING}, beta_1=0.8, beta_2=0.9, epsilon=0.1, weight_decay=0.2"
KERAS = [
    "SGD(0.05, nesterov=True, clipvalue=0.5)",
    f"SGD({FALLING}, momentum=0.8, weight_decay=0.2, clipnorm=1.5)",
    f"SGD({FALLING}, momentum=0.8, nesterov=True, global_clipnorm=3.0)",
    "Adam(0.02)",
    f"Adam({MOMENTS}, amsgrad=True)",
    f"(o := AdamW({MOMENTS})).exclude_from_weight_decay(var_list=w[:1], var_names=['bias']) or o",
    f"Adamax({MOMENTS})",
    f"Nadam({MOMENTS})",
    "Adagrad(0.1, initial_accumulator_value=0.3, epsilon=0.1, weight_decay=0.2)",
    "Adadelta(0.5, rho=0.8, epsilon=0.01, weight_decay=0.2)",
    "RMSprop(0.02, rho=0.8, epsilon=0.1, weight_decay=0.2)",
    f"RMSprop({FALLING}, rho=0.8, epsilon=0.1, momentum=0.5, centered=True)",
    f"Lamb({MOMENTS})",
    "Ftrl(0.2, -0.4, 0.3, 0.5, 0.2, 0.1, beta=0.3, weight_decay=0.2)",
    "Lion(0.02, beta_1=0.7, beta_2=0.9, weight_decay=0.2)",
]

BETAS = "0.05, beta1=0.8, beta2=0.9, epsilon=0.1"
TWO = "[dict(params=w[:2], learning_rate=0.5, weight_decay=0.1, {}=0.5), dict(params=w[2:])]"
PADDLE = [
    "SGD(0.05, w, weight_decay=L1Decay(0.2), grad_clip=ClipGradByValue(0.5, -0.3))",
    "SGD(0.05, w, weight_decay=L2Decay(0.2), grad_clip=ClipGradByValue(float('inf'), -0.3))",
    "Momentum(s := StepDecay(0.05, 4, 0.7), 0.8, w, weight_decay=0.2, grad_clip=ClipGradByNorm(1.5)), s",
    "Momentum(0.05, 0.8, w, use_nesterov=True, weight_decay=L1Decay(0.2), grad_clip=ClipGradByGlobalNorm(3.0))",
    "Momentum(0.05, 0.8, w, weight_decay=0.2, use_multi_tensor=True)",
    f"Momentum(0.05, 0.8, {TWO.format('momentum')}, weight_decay=0.2)",
    "Adam(0.02, parameters=w, name='named')",
    f"Adam({BETAS}, parameters=w, weight_decay=0.2, amsgrad=True)",
    f"Adam({BETAS}, parameters=w, weight_decay=0.2, use_multi_tensor=True)",
    f"Adam({BETAS}, parameters={TWO.format('beta1')}, weight_decay=0.2, grad_clip=ClipGradByNorm(1.5))",
    f"AdamW({BETAS}, parameters=w, weight_decay=0.2, apply_decay_param_fun=lambda name: name != w[0].name)",
    f"AdamW({BETAS}, parameters={TWO.format('epsilon')}, weight_decay=0.2, amsgrad=True)",
    f"Adamax({BETAS}, parameters=w, weight_decay=0.2)",
    f"NAdam({BETAS}, momentum_decay=0.5, parameters=w, weight_decay=0.2)",
    f"RAdam({BETAS}, parameters=w, weight_decay=0.2)",
    "Adagrad(0.1, 0.1, w, weight_decay=0.2, initial_accumulator_value=0.3)",
    "Adadelta(0.5, 0.01, 0.8, w, weight_decay=0.2)",
    "RMSProp(0.02, 0.8, 0.1, parameters=w, weight_decay=0.2)",
    "RMSProp(s := StepDecay(0.05, 4, 0.7), 0.8, 0.1, momentum=0.5, centered=True, parameters=w), s",
    f"Lamb({BETAS}, lamb_weight_decay=0.2, parameters=w, exclude_from_weight_decay_fn=lambda p: p.ndim == 1)",
    f"Lamb({BETAS}, lamb_weight_decay=0.0, parameters=w, always_adapt=True)",
]

LISTED = "[0.05 * 0.9 ** (t // 3) for t in range(30)]"
SCALARS = "0.05, beta1=0.8, beta2=0.9, eps=0.1, weight_decay=0.2"
MINDSPORE = [
    "SGD(w, 0.05, dampening=0.3)",
    "SGD(w, 0.05, momentum=0.8, dampening=0.3, weight_decay=0.2)",
    "SGD(w, 0.05, momentum=0.8, nesterov=True)",
    f"Momentum(w, {LISTED}, 0.8, weight_decay=0.2)",
    f"Momentum([{{'params': w[:1], 'lr': 0.1}}, {{'params': w[1:], 'weight_decay': 0.2}}], {LISTED}, 0.8)",
    "Adam(w, 0.02)",
    f"Adam(w, {SCALARS}, use_amsgrad=True)",
    f"Adam([dict(params=w[1::2], lr=0.1), dict(params=w[::2]), dict(order_params=w)], {SCALARS})",
    f"AdamWeightDecay(w, {SCALARS})",
    f"AdaMax(w, {SCALARS})",
    "Adagrad(w, 0.3, 0.1, weight_decay=0.2)",
    "Adadelta(w, 0.5, 0.8, 0.01, weight_decay=0.2)",
    f"RMSProp(w, {LISTED}, 0.8, 0.5, 0.1, centered=True, weight_decay=0.2)",
    "FTRL(w, 0.3, 0.2, -0.4, l2=0.2, weight_decay=0.2)",
    *(f"experimental.{code}" for code in LIKE_TORCH),
]


def assert_follows(run, optimizer):
    assert run.parting(optimizer) < TOLERANCE
    assert run.parting_from_the_start(optimizer) < TOLERANCE


def check(framework, code):
    run = Run(framework, maker(framework, code)).advance(BEFORE)
    assert_follows(run, run.take_over())


@pytest.mark.on("torch")
@pytest.mark.parametrize("code", TORCH)
def test_torch(framework, code):
    check(framework, code)


@pytest.mark.on("tensorflow")
@pytest.mark.parametrize("code", KERAS)
def test_keras(framework, code):
    check(framework, code)


@pytest.mark.on("paddle")
@pytest.mark.parametrize("code", PADDLE)
def test_paddle(framework, code):
    check(framework, code)


@pytest.mark.on("mindspore")
@pytest.mark.parametrize("code", MINDSPORE)
def test_mindspore(framework, code):
    check(framework, code)


@pytest.mark.on("mindspore")
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Momentum(w, 0.05, 0.8, use_nesterov=True)", "ignores use_nesterov"),
        (f"experimental.Adam(w, {ADAM}, amsgrad=True)", "ignores amsgrad"),
        (f"RMSProp(w, {LISTED}, 0.8, 0.5, weight_decay=0.2)", "last few elements"),
    ],
)
def test_a_fault_of_mindspore_is_followed_with_a_warning(framework, code, message):
    run = Run(framework, maker(framework, code)).advance(BEFORE)
    with pytest.warns(UnistepWarning, match=message):
        optimizer = run.take_over()
    assert_follows(run, optimizer)


@pytest.mark.on("mindspore")
def test_mindspores_rmsprop_adds_a_large_epsilon_after_the_root_in_whole_vectors(framework):
    model = framework.dense(np.zeros((16, 2)), np.zeros(16))
    run = Run(framework, maker(framework, "RMSProp(w, 0.05, 0.8, epsilon=0.1)"), model).advance(BEFORE)
    with pytest.warns(UnistepWarning):
        optimizer = run.take_over()
    assert_follows(run, optimizer)


@pytest.mark.on("mindspore")
def test_mindspores_adagrad_has_a_fixed_epsilon_in_the_root(framework):
    run = Run(framework, maker(framework, "Adagrad(w, 0.0, 0.2)"))
    run.grads = [[3e-5 * grad for grad in grads] for grads in run.grads]
    assert_follows(run.advance(BEFORE), run.take_over())


@pytest.mark.on("mindspore")
def test_mindspore_spares_gamma_and_beta_from_the_decay(framework):
    run = Run(framework, maker(framework, f"AdamWeightDecay(w, {SCALARS})"), make_model(framework, norm=True))
    optimizer = run.advance(BEFORE).take_over()
    assert repr(optimizer.groups) == "(Group('1.*', weight_decay=0.0),)"
    assert run.parting(optimizer) < TOLERANCE


@pytest.mark.on("torch")
def test_muon_warns_of_bfloat16_and_is_exact_without_it(framework, monkeypatch):
    monkeypatch.setattr(framework.library.Tensor, "bfloat16", framework.library.Tensor.clone)
    code = "Muon(w[::2], 0.1, momentum=0.8, ns_steps=3, adjust_lr_fn='match_rms_adamw')"
    run = Run(framework, maker(framework, code)).advance(BEFORE)
    with pytest.warns(UnistepWarning, match="bfloat16"):
        optimizer = run.take_over()
    assert_follows(run, optimizer)
