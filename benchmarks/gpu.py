"""The update on a GPU. Every side starts on an idle device, and is timed until the device is idle again."""

import importlib.util
import types

from benchmarks import timing, update
from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.sizes import GPU_SIZES
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW

TARGETS = {"small": None, "many": 3, "large": 1.3}
# The norm reads the gradient. The update reads it again, and reads and writes the weight and both moments.
BYTES_A_WEIGHT = 4 * 8


def gpu(options):
    """AdamW with a global-norm clip and the guard on, against torch's fastest setting and against a plain copy."""
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        yield "The GPU benchmark was not run: it needs torch and a CUDA device.", True
        return
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else "missing"
    yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton}\n\n{update.HEADER}", True
    for size in options.sizes:
        data = update.data(size, GPU_SIZES)
        for label, engine, other, target in (
            (size, "auto", _torch_side, TARGETS[size]),
            (size, "auto", _copy_side, None),
            (f'{size}, engine="ops"', "ops", _torch_side, None),
        ):
            optimizer = AdamW(LR, weight_decay=WEIGHT_DECAY, grad_clip=ClipByGlobalNorm(CLIP_NORM), engine=engine)
            ours, theirs = update.unistep_side(_adapter(torch), optimizer, *data), other(torch, *data)
            result = update.compare(_waited_for(torch, ours), [_waited_for(torch, theirs)], options.rounds)
            yield update.row(label, result, target)


def _adapter(torch):
    return types.SimpleNamespace(
        tensor=lambda array: torch.tensor(array, device="cuda"),
        weight=lambda array: torch.nn.Parameter(torch.tensor(array, device="cuda")),
        numpy=lambda tensor: tensor.numpy(force=True),
        wait=lambda tensors: torch.cuda.synchronize(),
    )


def _waited_for(torch, side):
    def run():
        side.update()
        torch.cuda.synchronize()

    return side._replace(update=run)


def _torch_side(torch, arrays, gradient_sets):
    native = _adapter(torch)
    weights, sets = list(map(native.weight, arrays)), [list(map(native.tensor, each)) for each in gradient_sets]
    optimizer = torch.optim.AdamW(weights, LR, weight_decay=WEIGHT_DECAY, fused=True)

    def prepare(number):
        for weight, grad in zip(weights, sets[number % len(sets)], strict=True):
            weight.grad = grad * 1
        native.wait(weights)

    def run():
        torch.nn.utils.clip_grad_norm_(weights, CLIP_NORM, foreach=True)
        optimizer.step()

    return timing.Side("AdamW(fused=True)", prepare, run, lambda: list(map(native.numpy, weights)))


def _copy_side(torch, arrays, gradient_sets):
    """One copy that moves as many bytes as the update must: half of them in, and half out."""
    source, target = torch.randn(2, sum(array.size for array in arrays) * BYTES_A_WEIGHT // 2 // 4, device="cuda")
    return timing.Side("a copy of as many bytes", lambda number: None, lambda: target.copy_(source), list, False)
