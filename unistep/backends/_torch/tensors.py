"""torch's tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from unistep.backends._memory import is_read_only
from unistep.backends._tensors import Array, Axes, Tensor, TensorInfo, Tensors
from unistep.backends._torch import internals

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class TorchTensors(Tensors):
    library = torch
    has_sparse_gradients = True

    def owns(self, thing: object) -> bool:
        return isinstance(thing, torch.Tensor)

    def describe(self, tensor: Tensor) -> TensorInfo:
        dtype, device = (
            str(tensor.dtype).removeprefix("torch."),
            "cpu" if tensor.is_cpu else str(tensor.device),
        )
        if torch.nn.parameter.is_lazy(tensor):
            return TensorInfo((), dtype, device, defect="has no shape yet; run the model once")
        info = TensorInfo(tuple(tensor.shape), dtype, device)
        if tensor.is_meta:
            return info._replace(defect="is on the meta device, so it has no values")
        if tensor.layout != torch.strided:
            return info._replace(sparse=True, obstacle="it is sparse")
        if type(tensor) not in _PLAIN:
            return info._replace(obstacle=f"it is a {type(tensor).__name__}, which may redefine its operations")
        if not (tensor.is_cpu or tensor.is_cuda) or not internals.has_memory(tensor):
            return info._replace(obstacle="it has no memory of its own")
        info = info._replace(strides=tensor.stride())
        if info.size and (tensor.storage_offset() + info.extent[1]) * tensor.itemsize > _capacity(tensor):
            return info._replace(defect="is larger than its storage, which has been freed or shrunk")
        if tensor.is_neg() or tensor.is_conj():
            return info._replace(obstacle="it is a negated or conjugated view")
        return info

    def watch(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
        have_memory = all(self.describe(tensor).strides is not None for tensor in tensors)
        guard = internals.tensor_guard(tensors) if have_memory else None
        if guard is None:
            return super().watch(tensors)
        room = _room(tensors)
        return lambda others: len(others) == len(room) and guard(*others) and _room(others) == room

    def why_not_writable(self, weight: Tensor) -> str:
        # torch does not record that memory borrowed from NumPy or from a file is read-only.
        has_bytes = weight.is_cpu and self.describe(weight).strides is not None and weight.numel()
        if has_bytes and not weight.untyped_storage().resizable() and is_read_only(weight.data_ptr()):
            return "is in read-only memory; train a clone of it"
        return ""

    def mark_written(self, weights: Sequence[Tensor]) -> None:
        # A graph recorded before the write must refuse to run, and autocast must cast the weights again.
        torch.autograd.graph.increment_version(weights)
        torch.clear_autocast_cache()

    def thread_count(self) -> int:
        return int(torch.get_num_threads())

    def run_on_threads(self, function: int, argument: int, threads: int) -> bool:
        return internals.run_on_openmp(function, argument, threads)

    def to_numpy(self, tensor: Tensor) -> Array:
        tensor = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
        return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())

    def from_numpy(self, array: Array, device: str) -> Tensor:
        return torch.from_numpy(np.array(array)).to(device or torch.get_default_device())

    def scalar(self, value: float, device: str) -> Tensor:
        return torch.full((), value, dtype=getattr(torch, self.widest_type(device)), device=device)

    def widest_type(self, device: str) -> str:
        return "float32" if device.startswith("mps") else "float64"

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def assign(self, target: Tensor, value: Tensor) -> None:
        (target.data if target.is_inference() else target).copy_(value)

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

    def dense(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_dense()

    def rows(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        tensor = tensor.detach()
        if tensor.layout != torch.sparse_coo or tensor.sparse_dim() != 1:
            rows = tensor.to_sparse_coo().coalesce().indices()[0].unique()
            return rows, tensor.to_dense()[rows]
        tensor = tensor.coalesce()
        return tensor.indices()[0], tensor.values()


def _capacity(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().nbytes())


def _room(tensors: Sequence[Tensor]) -> list[int]:
    """The bytes from each tensor's start to its storage's end. A storage can shrink under its tensor."""
    return [t.untyped_storage().nbytes() - t.storage_offset() * t.itemsize for t in tensors]
