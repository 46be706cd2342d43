"""How the kernels are queued on a real GPU."""

import contextlib

import numpy as np
import pytest

from tests import reference
from unistep import UnsupportedError
from unistep.backends import _registry
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, AdamW, Lamb

pytestmark = pytest.mark.on("torch")


def device_work(torch, action):
    """The names of the kernels and copies that an action runs on the GPU, in order."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        action()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name for event in sorted(events, key=lambda event: event.time_range.start)]


@contextlib.contextmanager
def held_up(torch):
    """Keeps the current stream busy for seconds, and fails if the host has waited for it by the end of the block."""
    torch.cuda._sleep(4 * 10**9)
    awake = torch.cuda.Event()
    awake.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()


NORM = ["unistep_reduce", "unistep_combine_norm"]


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize(("kind", "kernels"), [(AdamW, NORM), (Lamb, [*NORM, "unistep_combine_norm", *NORM])])
def test_launches_do_not_grow_with_the_number_of_weights(cuda, kind, kernels, count):
    pairs = [(cuda.tensor(np.ones(63)), cuda.weight(np.ones(63))) for _ in range(count)]
    optimizer = kind(grad_clip=ClipByGlobalNorm(1.0))
    optimizer.apply_gradients(pairs)
    work = device_work(cuda.library, lambda: optimizer.apply_gradients(pairs))
    assert [name for name in work if not name.startswith("Memcpy")] == [*kernels, "unistep_write"]
    assert [name for name in work if "HtoD" in name] == ["Memcpy HtoD (Pinned -> Device)"]
    assert sum("DtoH" in name for name in work) == 1


@pytest.mark.parametrize("own_stream", [False, True])
def test_the_host_runs_many_updates_ahead_without_waiting(cuda, own_stream):
    """Each has its own rate and addresses, which must reach its own kernels. Without the guard, nothing is read."""
    torch, random, sizes = cuda.library, np.random.default_rng(0), [5, 20_000]
    expected, *all_grads = ([random.normal(size=size).astype("f4").astype("f8") for size in sizes] for _ in range(41))
    weights, on_device = list(map(cuda.weight, expected)), [list(map(cuda.tensor, grads)) for grads in all_grads]
    optimizer = AdamW(lambda t: 0.1 / (1 + t), weight_decay=0.1, grad_clip=ClipByGlobalNorm(1), on_nonfinite="ignore")
    optimizer.apply_gradients(zip([grad * 1 for grad in on_device[0]], weights, strict=True))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None), held_up(torch):
        for grads in on_device[1:]:
            # These copies are made only after the delay, so a kernel on another stream would read them too early.
            optimizer.apply_gradients(zip([grad * 1 for grad in grads], weights, strict=True))
    torch.cuda.synchronize()
    rule = reference.AdamW(0.1, 0.1)
    for count, grads in enumerate(all_grads):
        rule.lr = 0.1 / (1 + count)
        expected = rule.step(expected, reference.clip_by_global_norm(grads, 1))
    assert reference.relative_error(list(map(cuda.numpy, weights)), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_update_refuses_to_be_captured_in_a_graph(cuda, engine):
    torch, pairs = cuda.library, [(cuda.tensor([1]), cuda.weight([0]))]
    optimizer = SGD(1.0, on_nonfinite="ignore", engine=engine)
    optimizer.apply_gradients(pairs)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UnsupportedError, match="CUDA graph"):
        optimizer.apply_gradients(pairs)
    optimizer.apply_gradients(pairs)
    assert (optimizer.step_count, cuda.numpy(pairs[0][1]).tolist()) == (2, [-2])


def test_torchs_modes_do_not_reach_the_tables(cuda):
    torch, pairs, optimizer = cuda.library, [(cuda.tensor([1]), cuda.weight([0]))], AdamW(1.0, weight_decay=0.0, eps=1)
    for mode in (torch.inference_mode(), torch.device("cuda"), torch.autocast("cuda"), contextlib.nullcontext()):
        with mode:
            optimizer.apply_gradients(pairs)
    np.testing.assert_allclose(cuda.numpy(pairs[0][1]), -2, rtol=1e-6)


def test_torch_offers_a_cuda_device_to_the_kernels(framework, monkeypatch):
    """The interpreter's tests bring a device of their own, and would not notice if torch's were never asked for."""
    from unistep.backends._torch import cuda

    torch, tensors = framework.library, _registry.load("torch").tensors
    monkeypatch.setattr(cuda, "accelerator", cuda.accelerator.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    assert tensors.kernels.accelerator("cuda:0").capability == 90
    assert tensors.kernels.accelerator("cpu") is None
