"""torch's models outside of a training step: their copies, random state and state dicts."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from unistep._utils.errors import InvalidTypeError
from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.copies import Copier
from unistep.backends._interface.backend import Module
from unistep.backends._interface.tensors import Array, Tensor
from unistep.backends._torch import internals


class TorchCopier(Copier):
    def parse_device(self, device: object) -> str:
        return self.device_of(torch.empty(0, device=device))

    def copy_modules(self, modules: Sequence[Module], device: str = "") -> list[Module]:
        memo: dict[int, Tensor] = {}
        for layer in (layer for module in modules for layer in module.modules()):
            # deepcopy refuses a tensor that is not a leaf, such as the weight that spectral_norm computes.
            for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
                if isinstance(value, torch.Tensor) and not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
            # Module.to() would untie shared weights on the way to some devices.
            for weight in layer.parameters(recurse=False) if device else ():
                memo[id(weight)] = self.like(weight, weight.detach().to(device, copy=True))
        copied = copy.deepcopy(list(modules), memo)
        for layer in (layer for module in copied for layer in module.modules()) if device else ():
            for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(layer, name, buffer.to(device))
        return copied

    def share_hooks(self, original: Tensor, weight: Tensor) -> None:
        for hook in internals.gradient_hooks(original):
            weight.register_hook(hook)
        for hook in internals.post_accumulate_hooks(original):
            weight.register_post_accumulate_grad_hook(hook)

    def from_host(self, array: Array, dtype: str, device: str) -> Tensor:
        return torch.from_numpy(array.astype(dtype)).to(device)

    def trainable(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.requires_grad_()

    def like(self, original: Tensor, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(original, torch.nn.Parameter)
        return torch.nn.Parameter(tensor, original.requires_grad) if is_parameter else tensor


# Random state: the default generators of the CPU and of each accelerator


def random_sources() -> dict[str, RandomSource]:
    found = {"torch.cpu": _single_source(torch)}
    for kind, module in _accelerators().items():
        # The current device is listed again, last, so that a run resumed on another device number gets its state.
        for index in (*range(module.device_count()), None):
            name = f"torch.{kind}.{'current' if index is None else index}"
            found[name] = RandomSource(partial(_read, module, index), partial(_write, module, index))
    if torch.backends.mps.is_available():
        found["torch.mps"] = _single_source(torch.mps)
    return found


def seed_generators(number: int) -> None:
    """As torch.manual_seed, which is slow: it formats a traceback for each accelerator that has not started."""
    torch.default_generator.manual_seed(number)
    for module in _device_modules().values():
        if _is_started(module):
            module.manual_seed_all(number)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(number)


def start_generators() -> None:
    """Create the accelerators' generators, without waiting for a first tensor. That takes no device memory."""
    for module in _accelerators().values():
        with contextlib.suppress(RuntimeError):  # As in a forked process, which then cannot draw from them either.
            _start(module)


def _device_modules() -> dict[str, Any]:
    """By kind of device, torch's modules for those with generators. A plug-in such as torch_npu registers its own."""
    kinds = "cuda", "xpu", internals.plug_in_device_type()
    return {kind: module for kind in kinds if hasattr(module := vars(torch).get(kind), "get_rng_state")}


def _accelerators() -> dict[str, Any]:
    return {kind: module for kind, module in _device_modules().items() if module.device_count()}


def _is_started(module: Any) -> bool:
    return not hasattr(module, "is_initialized") or bool(module.is_initialized())


def _start(module: Any) -> None:
    if not _is_started(module):
        module.get_rng_state(0)  # A plug-in need not have `init`.


def _read(module: Any, index: int | None) -> Array | None:
    if not _is_started(module):  # Asking would start it in a run that has not used it.
        return None
    state: Array = module.get_rng_state(module.current_device() if index is None else index).numpy()
    return state


def _write(module: Any, index: int | None, state: Array) -> None:
    _start(module)  # Otherwise torch queues the write, and a queued manual_seed overwrites it at start-up.
    module.set_rng_state(torch.from_numpy(state), module.current_device() if index is None else index)


def _single_source(module: Any) -> RandomSource:
    return RandomSource(lambda: module.get_rng_state().numpy(), lambda s: module.set_rng_state(torch.from_numpy(s)))


# What a state dict can hold besides dense tensors, as plain data


def as_data(value: Any) -> dict[str, Any] | None:
    if isinstance(value, torch.dtype | torch.device):
        return {"type": type(value).__name__, "name": _name(value)}
    if isinstance(value, torch.Size):
        return {"type": "Size", "sizes": list(value)}
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_quantized:
        if value.dtype not in (torch.qint8, torch.quint8, torch.qint32):
            raise InvalidTypeError(f"torch cannot make a tensor of {value.dtype} from its integers.")
        found = {"type": "quantized", "integers": value.int_repr()}
        if value.qscheme() == torch.per_tensor_affine:
            return found | {"scale": value.q_scale(), "zero": value.q_zero_point(), "axis": None}
        scale, zero = value.q_per_channel_scales(), value.q_per_channel_zero_points()
        return found | {"scale": scale, "zero": zero, "axis": value.q_per_channel_axis()}
    if value.layout == torch.strided:
        return None
    value, layout = value.detach(), value.layout
    start = value.dim() - value.dense_dim() - 1
    block = list(value.values().shape[start : start + 2]) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    value = value.to_sparse_coo()
    found = {"type": "sparse", "layout": _name(layout), "block": block, "shape": list(value.shape)}
    indices, values = internals.parts(value)
    return found | {"indices": indices, "values": values, "merged": value.is_coalesced()}


def from_data(data: Mapping[str, Any]) -> Any:
    kind = data["type"]
    if kind == "dtype":
        return _named(data["name"], torch.dtype)
    if kind == "device":
        return torch.device(data["name"])
    if kind == "Size":
        return torch.Size(data["sizes"])
    if kind == "quantized":
        return internals.quantized_from_integers(data["integers"], data["scale"], data["zero"], data["axis"])
    parts, layout = (data["indices"], data["values"], data["shape"]), _named(data["layout"], torch.layout)
    tensor = torch.sparse_coo_tensor(*parts, check_invariants=True, is_coalesced=data["merged"])
    return tensor if layout == torch.sparse_coo else tensor.to_sparse(layout=layout, blocksize=data["block"])


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _named(name: str, kind: type) -> Any:
    if not isinstance(value := vars(torch).get(name), kind):
        raise ValueError(f"torch has no {kind.__name__} {name!r}")
    return value
