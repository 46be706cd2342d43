"""What differs from device to device, and from Triton to Triton. Each is acted out on the CPU."""

import contextlib
import re
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference
from tests.gpu import interpreter
from tests.gpu.rules import states
from tests.gpu.test_kernel_code import ptx, sources
from unistep import UnsupportedError, maths
from unistep._engines.kernels import gpu as gpu_kernels
from unistep._engines.kernels import gpu_codegen
from unistep.backends import _registry
from unistep.optimizers import AdamW, Optimizer

pytestmark = pytest.mark.on("torch")


class ByLibrary(Optimizer):
    """All the operations that Triton leaves to NVIDIA's library."""

    def init(self, weight, state):
        state.quotient = state.root = state.others = maths.zeros_like(weight)

    def update(self, weight, grad, state):
        state.quotient, state.root = weight / grad, maths.sqrt(weight)
        state.others = maths.exp(weight) + maths.log(grad) + maths.tanh(weight) + maths.floor(grad) + grad**weight
        return weight


@pytest.fixture
def old_triton(monkeypatch):
    """One that ignores the option, as those before 3.6 do."""
    monkeypatch.setattr(gpu_codegen, "flushes_subnormals", lambda: True)
    monkeypatch.delitem(gpu_kernels._OPTIONS, "enable_reflect_ftz")
    interpreter.forget_kernels()
    yield
    interpreter.forget_kernels()


def test_the_installed_triton_is_judged_by_its_version(framework):
    import triton

    assert gpu_codegen.flushes_subnormals() == (tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6))


def test_an_old_triton_flushes_no_float32(framework, old_triton):
    code = ptx(sources(framework, ByLibrary(on_nonfinite="ignore"), "float32")[-1], 80)
    # The library's float64 functions use these on an exponent or a first guess, whatever the option says.
    assert set(re.findall(r"\S*\.ftz\S*", code)) <= {"abs.ftz.f32", "ex2.approx.ftz.f32", "rcp.approx.ftz.f64"}
    assert not re.search(r"\b(div|sqrt)\.(approx|full)", code)


def test_an_old_tritons_quotients_and_roots_have_the_same_bits(framework, old_triton):
    random = np.random.default_rng(0)
    weight = (random.random(200) * 10.0 ** random.integers(-45, 1, 200)).astype("float32")
    grad, optimizer = random.uniform(0.5, 9, 200).astype("float32"), ByLibrary(on_nonfinite="ignore", engine="fused")
    with interpreter.interpreting():
        optimizer.apply_gradients([(framework.tensor(grad), framework.weight(weight))])
    (state,) = states(optimizer)
    assert_array_equal([state["quotient"], state["root"]], [weight / grad, np.sqrt(weight)])
    others = np.exp(weight) + np.log(grad) + np.tanh(weight) + np.floor(grad) + grad**weight
    assert_allclose(state["others"], others, rtol=1e-6)


@contextlib.contextmanager
def capturing(torch):
    """As in a CUDA graph's capture, nothing is done: results are left unset, and nothing is written in place."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from unistep.backends._torch import cuda

    class Capture(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            return False  # Or the first operation imports torch's compiler.

        def __torch_dispatch__(self, function, kinds, arguments=(), options=None):
            if function._schema.is_mutable:
                return arguments[0] if function._schema.returns else None
            result = function(*arguments, **options or {})
            is_new = isinstance(result, torch.Tensor) and result.is_floating_point() and not function.is_view
            return torch.full_like(result, np.nan) if is_new else result

    tensors = _registry.load("torch").tensors
    with pytest.MonkeyPatch.context() as patch, Capture():
        patch.setattr(cuda, "is_capturing", lambda device: True)
        patch.setattr(tensors, "upload", lambda *_: cuda.refuse_capture("cuda"))  # As it does on a GPU.
        yield


@pytest.mark.parametrize("updates_before", [0, 1])
@pytest.mark.parametrize("engine", ["ops", "fused"])
def test_an_update_that_is_refused_in_a_capture_leaves_no_unfilled_state(framework, engine, updates_before):
    weight, grad, expected = framework.weight([1, 2]), framework.tensor([1, -1]), [np.array([1.0, 2.0])]
    optimizer, rule = AdamW(0.1, weight_decay=0.1, engine=engine), reference.AdamW(0.1, 0.1)
    with interpreter.interpreting():
        for number in range(updates_before + 1):
            if number == updates_before:
                optimizer.amsgrad = True  # It needs further state, and changes nothing for a constant gradient.
                with pytest.raises(UnsupportedError, match="CUDA graph"), capturing(framework.library):
                    optimizer.apply_gradients([(grad, weight)])
            optimizer.apply_gradients([(grad, weight)])
            expected = rule.step(expected, [np.array([1.0, -1.0])])
    assert_allclose(framework.numpy(weight), expected[0], rtol=1e-6)


def test_a_first_update_in_a_real_capture(cuda, engine):
    torch, weight, grad, optimizer = cuda.library, cuda.weight([1, 2]), cuda.tensor([1, -1]), AdamW(0.1, engine=engine)
    with pytest.raises(UnsupportedError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.apply_gradients([(grad, weight)])
    optimizer.apply_gradients([(grad, weight)])
    (expected,) = reference.AdamW(0.1, optimizer.weight_decay).step([np.array([1.0, 2.0])], [np.array([1.0, -1.0])])
    assert_allclose(cuda.numpy(weight), expected, rtol=1e-6)


@pytest.fixture
def widest_type(framework):
    from unistep.backends._torch import tensors

    yield tensors.TorchTensors().widest_type
    tensors._has_float64.cache_clear()


def test_each_intel_gpu_says_whether_it_has_float64(framework, widest_type, monkeypatch):
    def properties(device):
        return types.SimpleNamespace(has_fp64=device == "xpu:1")

    monkeypatch.setattr(framework.library.xpu, "get_device_properties", properties)
    devices = ("xpu:0", "xpu:1", "mps:0", "cuda:0", "cpu")
    assert list(map(widest_type, devices)) == ["float32", "float64", "float32", "float64", "float64"]


@pytest.mark.parametrize("way", ["has it", "casts to float32", "computes in float32", "raises"])
def test_a_plug_ins_device_is_tried(framework, widest_type, way):
    torch = framework.library

    class Device(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, arguments=(), options=None):
            result = function(*arguments, **{key: value for key, value in (options or {}).items() if key != "device"})
            if way == "has it" or getattr(result, "dtype", None) != torch.float64:
                return result
            if way == "raises":
                raise RuntimeError("Required aspect fp64 is not supported on the device")
            return result.float() if way == "casts to float32" else result.float().double()

    with Device():
        assert widest_type("privateuseone:0") == ("float64" if way == "has it" else "float32")
