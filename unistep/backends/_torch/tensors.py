"""torch's tensors, and the parts of `Tensors` that it supports."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from unistep._llvm import validator
from unistep._utils.errors import InvalidValueError
from unistep.backends._interface.tensor_parts import (
    Accelerator,
    Bitwise,
    KernelSupport,
    MultiTensorOps,
    Segments,
    Shard,
    SparseGradients,
    TensorSharding,
    Validator,
    Validators,
)
from unistep.backends._interface.tensors import Array, Axes, Block, Tensor, TensorInfo, Tensors
from unistep.backends._shared.storage import NOT_A_LEAF, storage_validator, why_read_only, within_storage
from unistep.backends._torch import cuda, internals
from unistep.backends._torch.internals import is_dtensor

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SCALARS = {torch.float32: np.float32, torch.float64: np.float64}
_storage, _offset, _nbytes = torch.Tensor.untyped_storage, torch.Tensor.storage_offset, torch.UntypedStorage.nbytes
_address, _is_nested = torch.Tensor.data_ptr, attrgetter("is_nested")
_NO_MEMORY = "it has no memory of its own"


class _TorchValidators(Validators):
    def for_gradients(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Validator:
        if native := self.native(tensors, infos):
            return native
        guard = _guard(tensors, infos)
        if guard is None:
            return super().for_gradients(tensors, infos)
        kinds, sizes = list(map(type, tensors)), [tensor.itemsize for tensor in tensors]
        within = storage_validator(tensors, [info.extent[1] for info in infos], sizes, _offset, _storage_sizes)
        return lambda others: (
            list(map(type, others)) == kinds and not any(map(_is_nested, others)) and guard(*others) and within(others)
        )

    def native(self, tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> validator.NativeValidator | None:
        guard = _guard(tensors, infos)
        interface = internals.c_interface(tensors[0]) if guard and tensors else None
        if guard is None or interface is None:
            return None
        needs = [(info.extent[1], t.itemsize if info.size else 0) for t, info in zip(tensors, infos, strict=True)]
        return validator.by_getters(tensors, list(map(_address, tensors)), needs, _PLAIN, guard, *interface)


class _TorchSparse(SparseGradients):
    is_supported = True

    def is_sparse(self, thing: object) -> bool:
        return isinstance(thing, torch.Tensor) and thing.layout != torch.strided

    def to_dense(self, tensor: Tensor) -> Tensor:
        return _checked_sparse(tensor).to_dense()

    def rows(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        tensor = _checked_sparse(tensor)
        if tensor.layout != torch.sparse_coo or tensor.sparse_dim() != 1:
            rows = tensor.to_sparse_coo().coalesce().indices()[0].unique()
            return rows, tensor.to_dense()[rows]
        tensor = tensor.coalesce()
        return tensor.indices()[0], tensor.values()

    def from_rows(self, parts: Sequence[tuple[Tensor, Tensor]], shape: tuple[int, ...]) -> Tensor:
        rows, values = map(torch.cat, zip(*parts, strict=True))
        return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


class _TorchSharding(TensorSharding):
    def shard(self, tensor: Tensor) -> Shard | None:
        if not is_dtensor(tensor):
            return None
        from unistep.backends._torch import shards  # It imports torch.distributed.tensor, which is slow.

        return shards.shard_of(tensor)

    def local(self, tensor: Tensor) -> Tensor:
        return internals.local_tensor(tensor) if is_dtensor(tensor) else tensor


class _TorchKernels(KernelSupport):
    thread_count = staticmethod(torch.get_num_threads)
    thread_launcher = staticmethod(internals.openmp_launcher)

    def accelerator(self, device: str) -> Accelerator | None:
        return cuda.accelerator(device)


class _TorchMultiTensor(MultiTensorOps):
    flatten = staticmethod(internals.flatten)

    def __init__(self, device: str, upload: Callable[[Array, str], Tensor]) -> None:
        self._device, self._upload = device, upload
        # On the CPU the temporaries should stay in the cache. On a GPU a bucket should take longer than its launches.
        self.bucket_size = 1 << 17 if device == "cpu" else 1 << 23
        self.has_segments = device.partition(":")[0] in ("cpu", "cuda", "lazy")

    def accepts(self, tensor: Tensor) -> bool:
        return type(tensor) in _PLAIN and not (tensor.is_inference() or tensor.is_neg() or tensor.is_conj())

    def unflatten_into(self, flat: Tensor, targets: Sequence[Tensor]) -> None:
        internals.copy_each(targets, internals.unflatten(flat, targets))

    def segments(self, sizes: Sequence[int]) -> Segments:
        lengths, total = self._upload(np.array(sizes, np.int64), self._device), sum(sizes)
        # Without `unsafe` and `output_size`, torch would read the lengths on the host, and so synchronize.
        return Segments(
            lambda operation, flat: torch.segment_reduce(flat, operation, lengths=lengths, unsafe=True),
            lambda vector: torch.repeat_interleave(vector, lengths, output_size=total),
        )


class TorchTensors(Tensors):
    library = torch
    sparse, sharding, kernels = _TorchSparse(), _TorchSharding(), _TorchKernels()
    validators_class = _TorchValidators
    reads_out_of_order = True
    hypot = staticmethod(torch.hypot)

    def owns(self, thing: object) -> bool:
        return isinstance(thing, torch.Tensor)

    def describe(self, tensor: Tensor) -> TensorInfo:
        dtype, device = str(tensor.dtype).removeprefix("torch."), "cpu" if tensor.is_cpu else str(tensor.device)
        if torch.nn.parameter.is_lazy(tensor):
            return TensorInfo((), dtype, device, defect="has no shape yet; run the model once")
        if tensor.is_nested:
            return TensorInfo((tensor.size(0),), dtype, device, sparse=True, defect="is a nested tensor; pad it")
        info = TensorInfo(tuple(tensor.shape), dtype, device)
        if tensor.is_meta:
            return info._replace(defect="is on the meta device, so it has no values")
        if tensor.layout != torch.strided:
            return info._replace(sparse=True, obstacle="it is sparse", defect=self._defect_of_parts(tensor))
        if type(tensor) not in _PLAIN:
            if internals.is_fake(tensor):
                return info._replace(defect="is a fake tensor, so it has no values")
            obstacle = f"it is a {type(tensor).__name__}, which may redefine its operations"
            info = info._replace(obstacle=obstacle, defect=self._defect_of_parts(tensor))
        if not internals.has_memory(tensor):
            if (tensor.is_cpu or tensor.is_cuda) and internals.is_functional(tensor):
                return info._replace(defect="is a wrapper from torch.func.functionalize; update outside it")
            return info if info.obstacle else info._replace(obstacle=_NO_MEMORY)
        size, strided = tensor.itemsize, info._replace(strides=tensor.stride())
        strided = within_storage(strided, size, tensor.storage_offset() * size, _nbytes(tensor.untyped_storage()))
        if info.obstacle or not (tensor.is_cpu or tensor.is_cuda):
            return strided._replace(strides=None, obstacle=info.obstacle or _NO_MEMORY)
        if tensor.is_neg() or tensor.is_conj():
            return strided._replace(obstacle="it is a negated or conjugated view")
        return strided

    def _defect_of_parts(self, tensor: Tensor) -> str:
        return next(filter(None, (self.describe(part).defect for part in internals.parts(tensor))), "")

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(_address, tensors))

    def why_not_writable(self, weight: Tensor, info: TensorInfo) -> str:
        if info.device != "cpu" and not info.device.startswith("cuda"):
            return ""
        if info.obstacle == _NO_MEMORY:
            return "has no memory of its own, like a symbolic zero or a wrapper of torch.func; train a clone of it"
        # Only memory that is borrowed, as from NumPy or a file, cannot be resized.
        if info.device != "cpu" or info.sparse or not internals.has_memory(weight) or _storage(weight).resizable():
            return ""
        # torch cannot swap a tensor that has a weak reference.
        return why_read_only(weight, info._replace(strides=weight.stride()), weight.itemsize, _storage(weight))

    def why_not_trainable(self, weight: Tensor, info: TensorInfo) -> str:
        if weight.is_mkldnn:
            return "is in MKL-DNN's opaque layout; train its to_dense()"
        return self.why_not_writable(weight, info) if weight.is_leaf else NOT_A_LEAF

    def after_write(self, weights: Sequence[Tensor]) -> None:
        # A graph recorded before the write must refuse to run, and autocast must cast the weights again.
        torch.autograd.graph.increment_version(weights)
        torch.clear_autocast_cache()

    after_update = after_write  # torch's own weights have no constraints.
    refuse_capture = staticmethod(cuda.refuse_capture)

    def to_numpy(self, tensor: Tensor) -> Array:
        tensor = tensor.detach().full_tensor().clone() if is_dtensor(tensor) else tensor.detach().to_dense()
        if not internals.has_memory(tensor):
            tensor = tensor.clone()  # torch 2.6 converts symbolic zeros to uninitialised memory.
        return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True))

    def to_bits(self, tensor: Tensor) -> Array:
        return self.to_numpy(tensor.detach().view(getattr(torch, f"uint{8 * tensor.itemsize}")))

    def from_bits(self, bits: Array, device: str, dtype: str) -> Tensor:
        return self.from_numpy(bits, device).view(getattr(torch, dtype))

    def is_plain_scalar(self, thing: Any) -> bool:
        return type(thing) is torch.Tensor and thing.dtype in _SCALARS and not thing.dim()

    def item(self, scalar: Tensor) -> Any:
        as_numpy = _SCALARS.get(scalar.dtype) if type(scalar) is torch.Tensor and not scalar.dim() else None
        return as_numpy(scalar.item()) if as_numpy else super().item(scalar)

    def read_on_host(self, tensor: Tensor) -> Array:
        is_plain = type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype != torch.bfloat16
        if is_plain and tensor.layout == torch.strided and internals.has_memory(tensor):
            return np.asarray(tensor.numpy(force=True))
        return self.to_numpy(tensor)

    def from_numpy(self, array: Array, device: str) -> Tensor:
        return torch.from_numpy(np.array(array)).to(device or torch.get_default_device())

    def upload(self, array: Array, device: str) -> Tensor:
        if not device.startswith("cuda"):
            return self.from_numpy(array, device)
        self.refuse_capture(device)
        # A copy from ordinary memory waits for the stream. torch keeps pinned memory until its copy is done.
        source = torch.from_numpy(array if _can_share(array) else np.array(array, order="C"))
        return torch.empty_like(source, pin_memory=True).copy_(source).to(device, non_blocking=True)

    def read_later(self, scalar: Tensor) -> Callable[[], np.floating[Any]]:
        if not scalar.is_cuda:
            return super().read_later(scalar)
        on_host = (scalar.float() if scalar.dtype == torch.bfloat16 else scalar).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(scalar.device).record_event()

        def read() -> Any:
            copied.synchronize()
            return on_host.numpy()[()]

        return read

    def moved(self, scalar: Tensor, device: str) -> Tensor:
        return scalar.to(device)

    def multi_tensor(self, device: str) -> MultiTensorOps:
        return _TorchMultiTensor(device, self.upload)

    def bitwise(self, device: str) -> Bitwise | None:
        if device.partition(":")[0] not in ("cpu", "cuda", "mps", "xpu"):
            return None  # A device that traces a graph, such as lazy, cannot view a tensor as another type.
        return Bitwise(
            lambda tensor, dtype: tensor.view(getattr(torch, dtype)),
            lambda size: torch.arange(size, dtype=torch.int32, device=device),
        )

    def scalar(self, value: float, device: str) -> Tensor:
        return torch.full((), value, dtype=getattr(torch, self.widest_type(device)), device=device)

    def widest_type(self, device: str) -> str:
        return "float64" if _has_float64(device) else "float32"

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def assign(self, target: Tensor, value: Tensor) -> None:
        if is_dtensor(target) and not is_dtensor(value) and (shard := self.sharding.shard(target)):
            target, value = shard.local, value[shard.block]
        (target.data if target.is_inference() else target).copy_(value)

    def assign_block(self, target: Tensor, block: Block, value: Tensor) -> None:
        target.data[block].copy_(value)

    def as_pairs(self, tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj())

    def from_pairs(self, tensor: Tensor) -> Tensor:
        return torch.complex(tensor[..., 0], tensor[..., 1])

    def transpose(self, tensor: Tensor, axes: Axes) -> Tensor:
        return tensor.permute(axes)

    @contextlib.contextmanager
    def evaluating(self, device: str) -> Iterator[None]:
        kind = device.partition(":")[0]
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        # State made in inference mode could never be written outside it.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(kind, enabled=False) if casting else contextlib.nullcontext(),
        ):
            yield


@functools.cache
def _has_float64(device: str) -> bool:
    kind = device.partition(":")[0]
    if kind == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    if kind in ("", "cpu", "cuda", "lazy", "meta", "mps"):
        return kind != "mps"
    # An out-of-tree device does not say. It may raise, cast to float32 as torch_npu does, or only compute in float32.
    step = 2.0**-40
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            one = torch.ones((), dtype=torch.float32, device=device).to(torch.float64)
            return bool(one.dtype == torch.float64 and ((one + step) - one).item() == step)
    except (RuntimeError, TypeError):
        return False


def _can_share(array: Array) -> bool:
    """torch refuses a negative stride, which NumPy allows a contiguous array on an axis of length one."""
    return array.flags.c_contiguous and array.flags.writeable and min(array.strides, default=0) >= 0


def _guard(tensors: Sequence[Tensor], infos: Sequence[TensorInfo]) -> Callable[..., bool] | None:
    are_plain = all(info.strides is not None and not info.defect for info in infos)
    return internals.tensor_guard(tensors) if are_plain else None


def _checked_sparse(tensor: Tensor) -> Tensor:
    """torch does not check a sparse tensor's indices when it is made, and would write wherever they point."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        indices, _ = internals.parts(tensor)
        limits = indices.new_tensor(tensor.shape[: tensor.sparse_dim()])[:, None]
        is_valid = not ((indices < 0) | (indices >= limits)).any()
    else:
        is_valid = tensor.is_mkldnn or _is_valid_compressed(tensor)
    if not is_valid:
        raise InvalidValueError(f"A sparse gradient has an index outside its shape, {tuple(tensor.shape)}.")
    return tensor


def _is_valid_compressed(tensor: Tensor) -> bool:
    """torch's own check also requires sorted indices, which an update does not need."""
    starts, indices, values = internals.parts(tensor)
    first = starts.dim() - 1  # The axes before it are those of a batch.
    block = values.shape[first + 1 : first + 3] if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc) else (1, 1)
    counts = [size // each for size, each in zip(tensor.shape[first : first + 2], block, strict=True)]
    lines, length = counts if tensor.layout in (torch.sparse_csr, torch.sparse_bsr) else counts[::-1]
    return bool(
        starts.shape[-1] == lines + 1
        and ((starts[..., 0] == 0) & (starts[..., -1] == indices.shape[-1])).all()
        and (starts.diff() >= 0).all()
        and ((indices >= 0) & (indices < length)).all()
    )


def _storage_sizes(tensors: Sequence[Tensor]) -> Iterator[int]:
    return map(_nbytes, map(_storage, tensors))
