"""Training with torch on a real GPU. `scripts/gpu` runs it."""

import numpy as np
import pytest

from tests import reference
from tests.optimizers.rules import runs
from tests.optimizers.rules.table import CASES
from tests.steps import small
from tests.steps.small import assert_identical
from unistep import NonFiniteWarning, TrainOneStep, WithLoss
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adam, AdamW

pytestmark = pytest.mark.on("torch")


@pytest.mark.parametrize("dtype", runs.TOLERANCE)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_rule_follows_its_formula(cuda, case, dtype):
    problems = runs.problems(case)
    weights = [cuda.weight(problem.start, dtype) for problem in problems]
    optimizer = runs.make_optimizer(case, weights, "auto")
    found = runs.advance(cuda, optimizer, weights, [problem.grads for problem in problems], dtype)
    assert runs.worst_error(case, found, runs.expected(case, case.formula)) < runs.TOLERANCE[dtype]
    if case.name not in ("Adafactor", "Muon"):
        assert {choice.engine for choice in optimizer.engines().values()} == {"fused"}


def test_accumulated_clipped_steps_follow_the_float64_reference(cuda):
    optimizer = AdamW(lr=0.01, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0))
    step, weights = small.mlp(cuda, optimizer, accumulate=2)
    expected, rule = reference.mlp_arrays(), reference.AdamW(0.01, 0.1)
    for number in range(50):
        data, label = reference.batch(number)
        step(data[:3], label[:3])
        step(data[3:], label[3:])
        grads = reference.mlp_loss_and_grads(expected, data, label)[1]
        expected = rule.step(expected, reference.clip_by_global_norm(grads, 1.0))
    assert reference.relative_error(weights(), expected) < 1e-4


def test_a_bad_batch_changes_nothing(cuda):
    step, state = small.normalised(cuda, Adam())
    before, (data, label) = state(), reference.batch()
    with pytest.warns(NonFiniteWarning):
        step(data * np.nan, label)
    assert_identical(state(), before)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mixed_precision_follows_torchs_own_loop(cuda, precision):
    import torch

    step, weights = small.mlp(cuda, Adam(lr=0.01), precision=precision)
    model = cuda.mlp(reference.mlp_arrays())
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.01), torch.amp.GradScaler(enabled=precision == "float16")
    for number in range(20):
        data, label = map(cuda.tensor, reference.batch(number))
        optimizer.zero_grad()
        with torch.autocast("cuda", getattr(torch, precision)):
            loss = cuda.mse(model(data), label)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        step(data, label)
    assert step.loss_scale == scaler.get_scale()
    assert reference.relative_error(weights(), list(map(cuda.numpy, model.parameters()))) < 1e-5


def test_a_run_with_dropout_resumes_bit_for_bit_in_mid_window(cuda, tmp_path):
    def make(seed):
        return small.normalised(cuda, AdamW(0.01), seed, 0.25, accumulate=3, ema=0.9, precision="float16")

    def finish(step, state):
        losses = [step(*reference.batch(number)) for number in range(17, 30)]
        with step.averaged_weights():
            averaged = state()
        return [losses, *state(), *averaged]

    (step, state), resumed = make(0), make(1)
    for number in range(17):
        step(*reference.batch(number))
    step.save(tmp_path / "run")
    expected = finish(step, state)
    resumed[0].load(tmp_path / "run")
    assert_identical(finish(*resumed), expected)


def test_a_run_follows_its_model_to_the_gpu_and_back_and_through_a_file(framework, cuda, tmp_path):
    def make():
        return small.mlp(framework, Adam(lr=0.01), accumulate=2, ema=0.5)

    (step, found), (still, expected) = make(), make()
    for number, device in enumerate(["cpu", "cuda", "cuda", "cuda", "cuda", "cpu", "cuda"]):
        step.net_with_loss.backbone_network.to(device)
        for each in (step, still):
            each(*reference.batch(number))
    step.save(tmp_path / "run")
    step, found = make()
    step.load(tmp_path / "run")
    for each in (step, still):
        each(*reference.batch(7))
    with step.averaged_weights(), still.averaged_weights():
        assert reference.relative_error(found(), expected()) < 1e-5


def test_sparse_gradients_accumulate(cuda):
    table = cuda.embedding(np.zeros((4, 1)), sparse=True)
    with_loss = WithLoss(table, lambda output, label: output.sum())
    step = TrainOneStep(with_loss, SGD(lr=1.0), accumulate=2, loss_reduction="sum")
    for ids in ([0, 0, 3], [3, 2]):
        step(np.array(ids), None)
    assert cuda.numpy(table.weight).ravel().tolist() == [-2, 0, -1, -2]
