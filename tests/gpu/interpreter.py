"""Makes the engines take torch's CPU tensors for those of a GPU, whose kernels run in Triton's interpreter.

TRITON_INTERPRET=1 would do so for the whole process, and only if set before anything imports Triton.
"""

import contextlib
import dataclasses
import functools
import types

import numpy as np
import pytest

from unistep._engines.kernels import gpu as gpu_kernels
from unistep._engines.kernels import gpu_codegen, gpu_self_test
from unistep._engines.kernels.gpu_codegen import Geometry, Tiling
from unistep.backends import _registry
from unistep.backends._interface.tensor_parts import Accelerator

# The interpreter's time goes by the tile, and these let small tensors have several chunks.
SMALL = Geometry(128, Tiling(64, 1), Tiling(64, 1), Tiling(4, 1))
_VERDICTS = {}  # Kept from test to test, and apart from those of real kernels.


class Host(Accelerator):
    """Runs everything at once."""

    capability = 90

    def __init__(self):
        import torch

        self._torch = torch

    def selected(self):
        return contextlib.nullcontext()

    def stream(self):
        return 0

    def buffer(self, size):
        return self._torch.full((size,), 255, dtype=self._torch.uint8)  # NaNs, for whatever is read before it is set.

    def scalar(self):
        return self._torch.tensor(np.nan, dtype=self._torch.float64)

    def send(self, data, buffer):
        buffer.numpy()[:] = np.frombuffer(data, np.uint8)

    def record_stream(self, tensors):
        raise AssertionError("There is one stream.")


@contextlib.contextmanager
def interpreting():
    from triton.runtime.interpreter import interpreter_builder as builder

    host = Host()
    with pytest.MonkeyPatch.context() as patch:
        # Outside Triton's debug mode, it works out whether each sum of integers overflows and then drops the answer.
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        patch.setattr(_registry.load("torch").tensors.kernels, "accelerator", lambda device: host)
        patch.setattr(gpu_kernels, "launcher", _launcher)
        patch.setattr(gpu_codegen, "GEOMETRY", SMALL)
        patch.setattr(gpu_self_test, "_VERDICTS", _VERDICTS)
        forget_kernels()
        try:
            yield
        finally:
            forget_kernels()


def forget_kernels():
    for cached in (gpu_codegen.generate, gpu_codegen.combiner, gpu_self_test.failure):
        cached.cache_clear()


def _launcher(source, host, blocks):
    import triton.language as tl

    def launch(*arguments, stream):
        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            # These two were made for the compiler when Triton was imported.
            patch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
            patch.setattr(tl, "max", lambda x, axis: tl.reduce(x, axis, tl.standard._elementwise_max))
            _interpreted(source)[(blocks,)](*(_tensor(np.array([each], np.int64), tl.int64) for each in arguments))

    return launch


def _tensor(array, kind):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(array, kind.scalar), kind)


@functools.cache
def _interpreted(source):
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    def on_tensors(function):
        return lambda *operands: _tensor(function(*(each.handle.data for each in operands)), operands[0].type)

    # The interpreter has none of NVIDIA's library.
    functions = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "pow": np.power}
    libdevice = types.SimpleNamespace(**{name: on_tensors(function) for name, function in functions.items()})
    return InterpretedFunction(gpu_kernels.function(source, tl=tl, libdevice=libdevice))
