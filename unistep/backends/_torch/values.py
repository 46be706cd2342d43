"""What a torch state dict can hold besides dense tensors, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from unistep._utils.errors import InvalidTypeError
from unistep.backends._torch import internals

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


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
    block = list(value.values().shape[start : start + 2]) if layout in _BLOCKED else None
    value = value.to_sparse_coo()
    found = {"type": "sparse", "layout": _name(layout), "block": block, "shape": list(value.shape)}
    return found | {
        "indices": internals.parts(value)[0],
        "values": _raw_values(value),
        "merged": value.is_coalesced(),
    }


def from_data(data: Mapping[str, Any]) -> Any:
    kind = data["type"]
    if kind == "dtype":
        return _named(data["name"], torch.dtype)
    if kind == "device":
        return torch.device(data["name"])
    if kind == "Size":
        return torch.Size(data["sizes"])
    if kind == "quantized":
        return _quantized(data["integers"], data["scale"], data["zero"], data["axis"])
    parts, layout = (data["indices"], data["values"], data["shape"]), _named(data["layout"], torch.layout)
    tensor = torch.sparse_coo_tensor(*parts, check_invariants=True, is_coalesced=data["merged"])
    return tensor if layout == torch.sparse_coo else tensor.to_sparse(layout=layout, blocksize=data["block"])


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _named(name: str, kind: type) -> Any:
    if not isinstance(value := vars(torch).get(name), kind):
        raise ValueError(f"torch has no {kind.__name__} {name!r}")
    return value


def _raw_values(sparse: torch.Tensor) -> torch.Tensor:
    """The public method needs repeated indices to be merged first, which would change the rounding of later sums."""
    return sparse._values()


def _quantized(integers: torch.Tensor, scale: Any, zero: Any, axis: int | None) -> torch.Tensor:
    """The public functions start from floats, and would round them again."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero, axis)
