"""bfloat16 state on a GPU."""

import numpy as np
import pytest

from tests.optimizers.bfloat16.definition import assert_same, awkward, draw, expected, held_bytes, keep, states
from unistep._engines.kernels import gpu_codegen, gpu_self_test
from unistep.optimizers import AdamW

pytestmark = pytest.mark.on("torch")


def assert_rounds_as_defined(gpu, engine):
    import torch

    chunk = gpu_codegen.GEOMETRY.chunk
    grads = [awkward(2 * chunk + 7), draw((2, 3, 5, chunk // 8 + 1)), draw((2, chunk + 3)), draw(()), draw(0), draw(9)]
    weights = [gpu.weight(np.zeros(grad.shape)) for grad in grads]
    weights[1].data = weights[1].data.to(memory_format=torch.channels_last)
    weights[2].data = weights[2].data.t().contiguous().t()
    optimizer = keep(engine=engine, rounding_seed=5)
    for count in (1, 2):
        optimizer.apply_gradients(zip(map(gpu.tensor, grads), weights, strict=True))
        for position, (found, grad) in enumerate(zip(states(optimizer), grads, strict=True)):
            assert_same(found, expected(grad, count, position, 5))
    assert held_bytes(optimizer) == 3 * 2 * sum(grad.size for grad in grads)
    return optimizer


def test_the_kernel_rounds_as_defined(gpu):
    assert "GPU" in assert_rounds_as_defined(gpu, "fused").engines()["weight_0"].reason


def test_the_ops_engine_rounds_as_defined(cuda):
    assert_rounds_as_defined(cuda, "ops")


def test_adamw_gives_the_bits_of_the_cpu(gpu):
    size = gpu_codegen.GEOMETRY.chunk + 9
    on_host, weight = draw(size), gpu.weight(draw(size))
    theirs, ours = (AdamW(state_dtype="bfloat16", engine="fused", on_nonfinite="ignore") for _ in range(2))
    for seed in range(1, 4):
        theirs.apply_gradients([(draw(size, seed), on_host)])
        ours.apply_gradients([(gpu.tensor(draw(size, seed)), weight)])
    assert_same(states(ours)[0], states(theirs)[0])
    np.testing.assert_array_equal(gpu.numpy(weight), on_host)


def test_the_self_test_notices_other_noise(gpu, monkeypatch):
    monkeypatch.setitem(gpu_codegen._INTEGER_OPERATORS, "xor", "|")
    monkeypatch.setattr(gpu_self_test, "_VERDICTS", {})
    optimizer = keep(rounding_seed=77).bind({"w": gpu.weight([0])})
    assert "different values for the state 'first'" in optimizer.engines()["w"].reason
