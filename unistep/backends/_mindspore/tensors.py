"""MindSpore's tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import attrgetter

import mindspore
import numpy as np
from mindspore import ops

from unistep.backends._interface.tensor_parts import Bitwise, KernelSupport, Validator, Validators
from unistep.backends._interface.tensors import Array, Block, Tensor, TensorInfo, Tensors
from unistep.backends._shared.storage import storage_validator, why_read_only, within_storage

_internals = mindspore._c_expression  # noqa: SLF001
# The private C++ class behind a tensor. The public methods only wrap its own in Python, which triples their cost.
_Core = _internals.TensorPy
_address = _Core._data_ptr  # noqa: SLF001
_storage, _Storage = _Core.untyped_storage, mindspore.common.storage.UntypedStorage


class _MindSporeValidators(Validators):
    traits = (attrgetter("_shape", "_dtype"), _Core.stride)

    def for_storage(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator | None:
        if any(info.strides is None for info in infos):
            return None
        ends, sizes = [info.extent[1] for info in infos], [tensor.itemsize for tensor in tensors]
        return storage_validator(tensors, ends, sizes, _Core.storage_offset, _storage_sizes)


class _MindSporeKernels(KernelSupport):
    def thread_count(self) -> int:
        if _internals.RuntimeConf.get_instance().is_op_threads_num_configured():
            return 1  # A limit given to threads_num() cannot be read back, and one thread is within any limit.
        return min(_runtime_threads() or 1, super().thread_count())


class MindSporeTensors(Tensors):
    library = ops
    validators_class = _MindSporeValidators
    kernels = _MindSporeKernels()
    # Moving the weight to a buffer of its own would not help: compiled graphs would go on reading the old one.
    overlap_advice = "b.set_data(a) makes b use a's buffer. Copy the values with b.copy_(a) instead."
    loses_nan = frozenset({"maximum", "minimum", "max", "divide"})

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

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(_address, tensors))

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        has_bytes = info.strides is not None and not info.defect
        return why_read_only(weight, info, weight.itemsize) if has_bytes else ""

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        if not isinstance(weight, mindspore.Parameter):
            return "is a plain Tensor; wrap it in a Parameter"
        return self.why_not_writable(weight, info)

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
        # On the CPU `asnumpy` shares a contiguous tensor's memory, and writing there avoids the leak of a copy.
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


def _storage_sizes(tensors: Sequence[Tensor]) -> Iterator[int]:
    """On the meta device a storage claims a size, and has no address. The device itself is slow to read."""
    storages = list(map(_storage, tensors))
    if all(map(_Storage.data_ptr, storages)):
        return map(_Storage.nbytes, storages)
    return (0 if tensor.device == "meta" else each.nbytes() for tensor, each in zip(tensors, storages, strict=True))


def _runtime_threads() -> int:
    """`get_context` takes longer than a small update does, so this reads the setting behind it."""
    return int(_internals.MSContext.get_instance().get_param(_internals.ms_ctx_param.runtime_num_threads))
