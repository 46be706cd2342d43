"""The generators of accelerators, without one: CPU generators stand behind the frameworks' functions for a GPU."""

import importlib
import types

import pytest

import unistep
from tests.steps import small
from unistep.optimizers import SGD
from unistep.parallel import LayerParallel


class Accelerator:
    """Devices that start late, as torch's do: calls are queued until then, and a seed is applied last."""

    def __init__(self, patch, kind, count, current=0):
        import torch

        self.generators, self._current = [torch.Generator() for _ in range(count)], current
        self.is_started, self._queued, self._seeds = False, [], []
        own = {"_lazy_init": self.start, "_lazy_call": self._call, "is_initialized": lambda: self.is_started}
        own |= {"device_count": lambda: count, "current_device": lambda: current, "default_generators": self.generators}
        # torch_npu's functions are CUDA's under another name.
        module = getattr(torch, "xpu" if kind == "npu" else kind)
        functions = importlib.import_module(f"{module.__name__}.random")
        for name, value in own.items():
            patch.setattr(module, name, value)
            patch.setattr(functions, name, value, raising=False)
        if kind == "npu":
            patch.setattr(torch, "npu", types.SimpleNamespace(**vars(module)), raising=False)
            patch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
            patch.setattr(module, "device_count", lambda: 0)
            patch.setattr(module, "is_initialized", lambda: False)

    def start(self):
        if not self.is_started:
            self.is_started = True
            for call in self._queued + self._seeds[-1:]:
                call()

    def draw(self, device=None):
        import torch

        self.start()
        return torch.rand(3, generator=self.generators[self._current if device is None else device]).tolist()

    def _call(self, call, **is_seed):
        call() if self.is_started else (self._seeds if is_seed else self._queued).append(call)


def new_step(framework):
    return small.mlp(framework, SGD(lr=0.1))[0]


@pytest.mark.on("torch")
@pytest.mark.parametrize("kind", ["cuda", "xpu", "npu"])
def test_torchs_generators_resume_though_the_new_run_was_seeded_and_has_not_used_them(
    framework, kind, tmp_path, monkeypatch
):
    import torch

    saved = Accelerator(monkeypatch, kind, 2)
    torch.manual_seed(1)
    saved.draw(1)
    new_step(framework).save(tmp_path / "run")
    expected = saved.draw(0), saved.draw(1)
    resumed = Accelerator(monkeypatch, kind, 2)
    torch.manual_seed(2)
    assert new_step(framework).load(tmp_path / "run").not_carried == ()
    assert (resumed.draw(0), resumed.draw(1)) == expected


@pytest.mark.on("torch")
def test_a_save_starts_no_accelerator(framework, tmp_path, monkeypatch):
    unused = Accelerator(monkeypatch, "cuda", 1)
    new_step(framework).save(tmp_path / "run")
    new_step(framework).load(tmp_path / "run")
    assert not unused.is_started


@pytest.mark.on("torch")
def test_torchs_current_device_keeps_its_stream_under_another_number(framework, tmp_path, monkeypatch):
    saved = Accelerator(monkeypatch, "cuda", 2, current=1)
    saved.draw()
    new_step(framework).save(tmp_path / "run")
    expected, resumed = saved.draw(), Accelerator(monkeypatch, "cuda", 1)
    with pytest.warns(unistep.UnistepWarning, match=r"torch\.cuda\.1"):
        new_step(framework).load(tmp_path / "run")
    assert resumed.draw() == expected


@pytest.mark.on("torch")
@pytest.mark.parametrize("kind", ["cuda", "xpu", "npu"])
def test_blocks_are_seeded_though_they_are_the_first_to_use_an_accelerator(framework, kind, monkeypatch):
    import torch

    def made(is_started):
        device, drawn = Accelerator(monkeypatch, kind, 1), []
        torch.manual_seed(5)
        if is_started:
            device.start()
        LayerParallel(lambda _: drawn.append(device.draw()) or torch.nn.Linear(2, 2), 4, 1.0)
        return drawn, device.draw()

    (blocks, afterwards), first_of_the_seed = made(False), torch.rand(3, generator=torch.Generator().manual_seed(5))
    assert blocks == made(True)[0]
    assert len(set(map(tuple, blocks))) == 4
    assert afterwards == first_of_the_seed.tolist()


def paddle_gpus(patch, count, current):
    """The generators, each with its number for a seed. Only Paddle's module of random functions sees the GPUs."""
    import paddle

    generators, core = [paddle.base.core.Generator() for _ in range(count)], paddle.base.core
    for number, generator in enumerate(generators):
        generator.manual_seed(number)
    gpu, convert = type("CUDAPlace", (), {}), paddle.device._convert_to_place
    functions = importlib.import_module("paddle.framework.random")
    places = types.SimpleNamespace(_convert_to_place=lambda name: gpu() if name.startswith("gpu") else convert(name))
    patch.setattr(functions, "paddle", types.SimpleNamespace(**vars(paddle) | {"CUDAPlace": gpu, "device": places}))
    patch.setattr(core, "get_cuda_device_count", lambda: count, raising=False)
    patch.setattr(core, "default_cuda_generator", generators.__getitem__)
    module = importlib.import_module("unistep.backends._paddle.models")
    patch.setattr(module, "paddle", types.SimpleNamespace(**vars(paddle) | {"get_device": lambda: f"gpu:{current}"}))
    return generators


@pytest.mark.on("paddle")
@pytest.mark.parametrize(
    ("saved", "resumed", "seeds"),
    [((2, 1), (2, 1), [10, 11]), ((4, 2), (1, 0), [12]), ((1, 0), (3, 2), [10, 1, 10]), ((3, 0), (2, 0), [10, 11])],
)
def test_paddle_resumes_with_any_number_of_gpus(framework, saved, resumed, seeds, tmp_path):
    steps = new_step(framework), new_step(framework)
    with pytest.MonkeyPatch.context() as patch:
        before = paddle_gpus(patch, *saved)
        for number, generator in enumerate(before):
            generator.manual_seed(10 + number).random()
        steps[0].save(tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        after = paddle_gpus(patch, *resumed)
        assert steps[1].load(tmp_path / "run").not_carried == ()
    assert [generator.initial_seed() for generator in after] == seeds
    assert after[resumed[1]].random() == before[saved[1]].random()
