"""Who gets the GPU's kernels, and what happens when they cannot be trusted."""

import random
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.gpu import interpreter
from tests.steps import small
from unistep import UnistepWarning, UnsupportedError
from unistep._engines.kernels import gpu as gpu_kernels
from unistep._engines.kernels import gpu_codegen, gpu_self_test
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adafactor, Adam

pytestmark = pytest.mark.on("torch")
_REAL_LAUNCHER = gpu_kernels.launcher


@pytest.fixture
def afresh(gpu, monkeypatch):
    """`monkeypatch`, with no kernel checked before the test and none remembered after it."""
    with monkeypatch.context() as patch:
        patch.setattr(gpu_self_test, "_VERDICTS", {})
        interpreter.forget_kernels()
        yield patch
    interpreter.forget_kernels()


def miscompile(patch, right, wrong):
    text = gpu_codegen.TritonWriter.__str__
    patch.setattr(gpu_codegen.TritonWriter, "__str__", lambda writer: text(writer).replace(right, wrong))


def remove_triton(patch):
    patch.setattr(gpu_kernels, "launcher", _REAL_LAUNCHER)
    patch.setattr(gpu_kernels, "_for_device", gpu_kernels._for_device.__wrapped__)
    patch.setitem(sys.modules, "triton", None)


FAULTS = {
    "arithmetic": (lambda patch: miscompile(patch, "tl.sqrt_rn(", "1.001 * tl.sqrt_rn("), "values for the weight"),
    "reduction": (lambda patch: miscompile(patch, "tl.sum(", "tl.max("), "values for a global reduction"),
    "found_inf": (lambda patch: miscompile(patch, ", length, 0)", ", length, length)"), "values for the weight"),
    "compiler": (lambda patch: miscompile(patch, "tl.div_rn(", "tl.missing("), "could not build its kernel.*missing"),
    "no triton": (remove_triton, "Triton is not installed"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_never_touches_a_weight(gpu, afresh, fault):
    spoil, message = FAULTS[fault]
    spoil(afresh)
    weight, grad = gpu.weight([0, 0]), gpu.tensor([3, -4])
    with pytest.raises(UnsupportedError, match=f"engine='fused' cannot update 'w'.*{message}"):
        Adam(engine="fused").bind({"w": weight}).apply_gradients([(grad, weight)])
    assert_array_equal(gpu.numpy(weight), 0)

    optimizer = Adam(lr=1, eps=1).bind({"w": weight})
    with pytest.warns(UnistepWarning, match=f"ops engine will update 'w', because .*{message}"):
        optimizer.apply_gradients([(grad, weight)])
    optimizer.apply_gradients([(grad, weight)])  # A second warning would raise.
    assert_allclose(gpu.numpy(weight), [-2 * 3 / 4, 2 * 4 / 5], rtol=1e-6)
    assert optimizer.engines()["w"].engine == "ops"
    assert "Triton" in optimizer.engines()["w"].reason or "trial" in optimizer.engines()["w"].reason


def test_sums_and_averages_need_no_triton_under_the_ops_engine(gpu, afresh):
    remove_triton(afresh)
    step, weight = small.linear(gpu, SGD(1.0, engine="ops"), accumulate=2, ema=0.5)
    for value in (2, 6):
        step(small.rows(value))  # A warning of a fallback would raise.
    with step.averaged_weights():
        assert_array_equal(gpu.numpy(weight), [-2])


def test_the_check_draws_none_of_the_users_random_numbers(gpu, afresh):
    def generators():
        torch = gpu.library
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
        return random.getstate(), np.random.get_state(), [x.tolist() for x in (torch.get_rng_state(), *on_gpus)]

    before = generators()
    SGD(engine="fused").apply_gradients([(gpu.tensor([1]), gpu.weight([0]))])
    assert len(gpu_self_test._VERDICTS) == 1
    np.testing.assert_equal(generators(), before)


def test_new_numbers_and_new_weights_need_no_new_kernel(gpu, afresh):
    sources, launcher = set(), gpu_kernels.launcher
    afresh.setattr(gpu_kernels, "launcher", lambda source, *rest: sources.add(source) or launcher(source, *rest))
    for size in (1, gpu_codegen.GEOMETRY.chunk + 1):
        weight, optimizer = gpu.weight(np.zeros(size)), SGD(grad_clip=ClipByGlobalNorm(size**0.5))
        for optimizer.lr in (1.0, 0.25):
            optimizer.apply_gradients([(gpu.tensor(np.full(size, 2)), weight)])
        assert_allclose(gpu.numpy(weight), -1.25, rtol=1e-6)
    assert sorted(source.name for source in sources) == ["unistep_combine_norm", "unistep_reduce", "unistep_write"]
    assert len(gpu_self_test._VERDICTS) == 1


def test_engines_says_why(gpu):
    weights = {"whole": gpu.weight(np.zeros((2, 2))), "every other": gpu.tensor(np.zeros(4))[::2]}
    engines = Adam().bind(weights).engines()
    assert engines["whole"] == ("fused", "it is one block of GPU memory, and its update is elementwise")
    assert engines["every other"] == ("ops", "it is not one block of memory (shape (2,), strides (2,))")
    assert Adafactor().bind(weights).engines()["whole"] == ("ops", "its update reduces along an axis")


def test_a_gpu_that_triton_does_not_support_gets_the_ops_engine_quietly(framework, monkeypatch):
    monkeypatch.setattr(interpreter.Host, "capability", 75)
    with interpreter.interpreting():
        optimizer = SGD()
        optimizer.apply_gradients([(framework.tensor([1]), framework.weight([0]))])
        assert optimizer.engines()["weight_0"] == ("ops", "it is on cpu, whose compute capability is below 8.0")
