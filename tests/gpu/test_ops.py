"""The ops engine on CUDA: the tests that run on the lazy device, and a count of its launches."""

import numpy as np
import pytest

from tests.engines.test_on_device import *  # noqa: F403
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW, Lamb


@pytest.fixture
def device(cuda):
    return "cuda"


@pytest.mark.parametrize("rule", [AdamW, Lamb])
def test_500_weights_take_hardly_more_launches_than_5(cuda, rule):
    torch, launches = cuda.library, []
    for count in (5, 500):
        weights = [cuda.weight(np.ones(size + 1)) for size in range(count)]
        pairs = [(torch.ones_like(weight), weight) for weight in weights]
        optimizer = rule(grad_clip=ClipByGlobalNorm(1.0), engine="ops")
        optimizer.apply_gradients(pairs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.apply_gradients(pairs)
            torch.cuda.synchronize()
        launches.append(sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()))
    print("launches", launches)
    # torch's multi-tensor kernels take 64 to 128 tensors a launch, and an update copies at most 9 lists.
    assert 0 < launches[0] <= launches[1] <= launches[0] + 9 * 500 // 64
