"""MindSpore's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import mindspore
import numpy as np
from mindspore import ops

from unistep.backends._bitwise import Bitwise
from unistep.backends._memory import watch_storage, why_read_only, within_storage
from unistep.backends._tensors import Array, Axes, Block, Tensor, TensorInfo, Tensors

_THREADS = getattr(getattr(mindspore._c_expression, "ms_ctx_param", None), "runtime_num_threads", None)
# The private C++ class behind a tensor. The public methods only wrap its own in Python, which triples their cost.
_Core = mindspore._c_expression.TensorPy
_storage, _Storage = _Core.untyped_storage, mindspore.common.storage.UntypedStorage


class MindSporeTensors(Tensors):
    library = ops
    # Moving the weight to a buffer of its own is no cure: compiled graphs would go on reading the old one.
    overlap_advice = "b.set_data(a) makes b use a's buffer. Copy the values with b.copy_(a) instead."
    loses_nan = frozenset({"maximum", "minimum", "max", "divide"})
    traits = (attrgetter("_shape", "_dtype"), _Core.stride)

    def owns(self, thing: object) -> bool:
        return isinstance(thing, mindspore.Tensor)

    def describe(self, tensor: Tensor) -> TensorInfo:
        if tensor.has_init:
            tensor.init_data()
        # MindSpore moves a tensor to the process's one device when an operation needs it there.
        on_cpu = mindspore.get_context("device_target") == "CPU"
        info = TensorInfo(tuple(tensor.shape), str(tensor.dtype).lower(), "cpu" if on_cpu else "accelerator")
        if tensor.device == "meta":
            return info._replace(defect="is on the meta device, so it has no values")
        if not on_cpu:
            return info
        info, size = info._replace(strides=tuple(tensor.stride())), tensor.itemsize
        return within_storage(info, size, tensor.storage_offset() * size, _storage(tensor).nbytes())

    def watch_storage(
        self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]
    ) -> Callable[[Sequence[Tensor]], bool] | None:
        if any(info.strides is None for info in infos):
            return None
        ends, sizes = [info.extent[1] for info in infos], [tensor.itemsize for tensor in tensors]
        return watch_storage(tensors, ends, sizes, _offsets, _storage_sizes)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(_Core._data_ptr, tensors))

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        has_bytes = info.strides is not None and not info.defect
        return why_read_only(weight, info, weight.itemsize) if has_bytes else ""

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        if not isinstance(weight, mindspore.Parameter):
            return "is a plain Tensor; wrap it in a Parameter"
        return self.why_not_writable(weight, info)

    def thread_count(self) -> int:
        # A limit given to threads_num() cannot be read back, and one thread is within any limit.
        return 1 if _has_thread_limit() else min(_runtime_threads() or 1, super().thread_count())

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array((tensor.astype(mindspore.float32) if tensor.dtype == mindspore.bfloat16 else tensor).asnumpy())

    def read_on_host(self, tensor: Tensor) -> Array:
        return self.to_numpy(tensor) if tensor.dtype == mindspore.bfloat16 else np.asarray(tensor.asnumpy())

    def from_numpy(self, array: Array, device: str) -> Tensor:
        return mindspore.Tensor(np.array(array, order="C"))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return ops.cast(tensor, getattr(mindspore, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        # clone() has no CPU kernel, and a Parameter's copy() is another Parameter.
        result = ops.zeros(tensor.shape, tensor.dtype)
        return result.copy_(tensor.contiguous())

    def snapshot(self, tensor: Tensor) -> Tensor:
        # On the CPU, MindSpore 2.10 leaks 1 KB for each copy that its own operations make.
        if self.describe(tensor).device == "cpu" and tensor.dtype != mindspore.bfloat16:
            return self.from_numpy(tensor.asnumpy(), "cpu")
        return super().snapshot(tensor)

    def assign(self, target: Tensor, value: Tensor) -> None:
        target.copy_(value.contiguous())

    def put_array(self, target: Tensor, block: Block, array: Array, device: str, dtype: str) -> None:
        # On the CPU `asnumpy` lends a contiguous tensor's memory, and writing there avoids the leak of a copy.
        view = self.read_on_host(target) if device == "cpu" else None
        if view is not None and view.flags.writeable and view.ctypes.data == target.data_ptr():
            view[block] = array
        else:
            super().put_array(target, block, array, device, dtype)

    def new_weight(self, tensor: Tensor, device: str) -> Tensor:
        return mindspore.Parameter(self.copy(tensor), requires_grad=False)

    def as_pairs(self, tensor: Tensor) -> Tensor:
        return ops.stack([ops.real(tensor), ops.imag(tensor)], axis=-1)

    def from_pairs(self, tensor: Tensor) -> Tensor:
        return ops.Complex()(tensor[..., 0], tensor[..., 1])

    def sum(self, tensor: Tensor, axes: Axes) -> Tensor:
        return ops.sum(tensor, axes, keepdim=True)

    def bitwise(self, device: str) -> Bitwise:
        return Bitwise(
            lambda tensor, dtype: tensor.view(getattr(mindspore, dtype)),
            lambda size: ops.arange(size, dtype=mindspore.int32),
            lambda number: mindspore.Tensor(number, mindspore.int32),
            ops.bitwise_right_shift,
        )

    def detach(self, tensor: Tensor) -> Tensor:
        # Nothing is recorded outside value_and_grad, and stop_gradient would wait for all queued work.
        return tensor


def _offsets(tensors: Sequence[Tensor]) -> Iterator[int]:
    return map(_Core.storage_offset, tensors)


def _storage_sizes(tensors: Sequence[Tensor]) -> Iterator[int]:
    """On the meta device a storage claims a size, and has no address. The device itself is slow to read."""
    storages = list(map(_storage, tensors))
    if all(map(_Storage.data_ptr, storages)):
        return map(_Storage.nbytes, storages)
    return (0 if tensor.device == "meta" else each.nbytes() for tensor, each in zip(tensors, storages, strict=True))


def _runtime_threads() -> int:
    """`get_context` takes longer than a small update does, so this asks what lies behind it."""
    if _THREADS is None:
        return int(mindspore.get_context("runtime_num_threads"))
    return int(mindspore._c_expression.MSContext.get_instance().get_param(_THREADS))


def _has_thread_limit() -> bool:
    return bool(mindspore._c_expression.RuntimeConf.get_instance().is_op_threads_num_configured())
