"""sync=False on CUDA, with either engine."""

import numpy as np
import pytest

from tests import reference
from tests.steps import small
from unistep import TrainOneStep
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW, Lamb

pytestmark = pytest.mark.on("torch")
_CYCLES = 2_000_000_000  # About a second, in which the host could make the call a hundred times.


@pytest.mark.parametrize("rule", [AdamW, Lamb])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.9}, {"precision": "float16"}], ids=str)
def test_a_call_returns_while_its_forward_pass_is_still_running(cuda, engine, rule, options):
    torch, ended = cuda.library, []
    nn = torch.nn

    def forward(self, x, cycles):
        torch.cuda._sleep(cycles)
        ended.append(torch.cuda.current_stream().record_event())
        return self.net(x).float().square().mean()

    model = cuda.module(forward, net=nn.Sequential(nn.Linear(300, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))).cuda()
    step = TrainOneStep(model, rule(grad_clip=ClipByGlobalNorm(1.0), engine=engine), sync=False, **options)
    batch = np.random.default_rng(0).normal(size=(256, 300))
    for _ in range(11):  # Kernels compile, and the allocators fill.
        step(batch, 1)
    loss = step(batch, _CYCLES)
    assert not ended[-1].query()
    assert loss.is_cuda
    assert step.last.loss == loss.item()


@pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "float16"}], ids=str)
def test_a_run_with_bad_batches_is_that_of_sync_true(cuda, engine, options):
    ends = []
    for sync in (True, False):
        optimizer = AdamW(lambda count: 0.05 / (1 + count), grad_clip=ClipByGlobalNorm(1.0), engine=engine)
        step, read = small.normalised(cuda, optimizer, ema=0.5, sync=sync, **options)
        for number in range(40):
            data, label = reference.batch(number)
            step(data * np.nan if number in (0, 7, 8, 39) else data, label)
        seen = read()
        with step.averaged_weights():
            ends.append([*seen, *read(), optimizer.step_count, optimizer.skip_count, step.loss_scale])
    assert all(np.isfinite(each).all() for each in ends[1])
    small.assert_identical(*ends)
