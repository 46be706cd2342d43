"""torch's private API. What only brings speed returns None, or falls back, if a release removes it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unistep import _llvm
from unistep._llvm.thread_pool import is_forked
from unistep.backends._interface.tensors import Tensor

_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)
_has_torch_function = torch.overrides.has_torch_function


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A C++ test that other tensors have the class, kind, type, device, shape and strides of these.

    It is the guard that torch.compile uses, and is ten times as fast as asking each tensor from Python. It does not
    see a storage shrink. A nested tensor must never reach it: the C++ exception would end the process.
    """
    try:
        check: Callable[..., bool] = torch._C._dynamo.guards.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
            dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
        ).check
    except (AttributeError, TypeError):
        return None
    return check if check(*tensors) else None


def c_interface(tensor: Tensor) -> tuple[int, list[Any]] | None:
    """The offset of the C++ handle in a tensor's object, and the C getters of its address, storage size and offset.

    The getters are from torch's stable ABI. The handle is the object's first or second field, depending on the release,
    and is recognised by what it points to.
    """
    try:
        library = _library()
        getters = [
            getattr(library, f"aoti_torch_get_{name}") for name in ("data_ptr", "storage_size", "storage_offset")
        ]
        implementation = tensor._cdata
    except (AttributeError, OSError):
        return None
    for offset in (object.__basicsize__, object.__basicsize__ + 8):
        if ctypes.c_void_p.from_address(id(tensor) + offset).value == implementation:
            return offset, getters
    return None


def has_memory(tensor: Tensor) -> bool:
    """False for symbolic zeros, and for wrappers: those of torch.func, and subclasses that hold other tensors.

    A storage that has been freed still counts.
    """
    try:
        storage = tensor.untyped_storage()
        return bool(storage.data_ptr() or not storage.nbytes()) and not tensor._is_zerotensor()
    except RuntimeError:
        return False


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_functional(tensor: Tensor) -> bool:
    """Such a tensor looks plain. Its address is null, and `numpy` gives it uninitialised memory."""
    return bool(torch._is_functional_tensor(tensor))


def parts(tensor: Tensor) -> list[Tensor]:
    """The indices and values of a sparse tensor, or the tensors that a subclass says it wraps.

    A COO tensor's public `indices` and `values` need it to be coalesced, which changes the rounding of later sums.
    """
    if hasattr(tensor, "__tensor_flatten__"):
        held = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [each for each in held if isinstance(each, torch.Tensor)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def copy_each(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """`copy_` for each pair, in one call."""
    if targets:
        torch._foreach_copy_(targets, values)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` of each one's `reshape(-1)`, in one call."""
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """Consecutive views of `flat` with the shapes of some tensors, in one call."""
    views: Sequence[Tensor] = torch._utils._unflatten_dense_tensors(flat, like)
    return views


def gradients(loss: Tensor, targets: Sequence[Tensor]) -> list[Tensor | None]:
    """`autograd.grad` with `allow_unused`, without its Python code that checks the arguments tensor by tensor."""
    inputs = tuple(targets)
    is_usual = loss.is_floating_point() and loss.numel() == 1 and not _has_torch_function((loss, *inputs))
    if _run_backward is None or not is_usual:
        return list(torch.autograd.grad(loss, inputs, allow_unused=True))
    return list(_run_backward((loss,), (torch.ones_like(loss),), False, False, inputs, True, accumulate_grad=False))


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """Those from `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """Those from `register_post_accumulate_grad_hook`."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def backward_pass_number() -> int:
    """The unique number of the innermost backward pass that is running."""
    return int(torch._C._current_graph_task_id())


def is_dtensor(thing: object) -> bool:
    """Without importing the class, which is slow."""
    return type(thing).__name__ == "DTensor" and type(thing).__module__.startswith("torch.")


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. `to_local` goes through autograd, and may give another view each time."""
    return tensor._local_tensor


@functools.cache
def _library() -> Any:
    """torch's extension module. A look-up in it finds only its own symbols and those of its dependencies."""
    return ctypes.CDLL(torch._C.__file__)


def openmp_launcher() -> int:
    """The address of `GOMP_parallel` in torch's OpenMP runtime, or 0.

    Kernels should run on torch's threads, which still spin after the backward pass and would compete with others.
    """
    try:
        # OpenMP's threads do not survive a fork, and waiting for them hangs.
        return 0 if is_forked() else _llvm.address_of(_library().GOMP_parallel)
    except (AttributeError, OSError):
        return 0


def group_store(group: Any) -> Any:
    """The key-value store through which a process group's ranks found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def quantized_from_integers(integers: Tensor, scale: Any, zero_point: Any, axis: int | None) -> Tensor:
    """The public functions start from floats, and would round them again."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


def plug_in_device_type() -> str:
    """The name that a device plug-in such as torch_npu has registered."""
    return str(torch._C._get_privateuse1_backend_name())


def dynamo() -> Any:
    """The package behind torch.compile. The first call imports it, which is slow."""
    return torch._dynamo


def forward_pre_hooks(module: Any) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def ddp_features(wrapper: Any, *, thoroughly: bool) -> tuple[bool, bool, bool]:
    """Whether it has a communication hook, the Python reducer and `join()`. Only its slow log shows a built-in hook."""
    hook = wrapper._get_ddp_logging_data().get("comm_hook") if thoroughly else wrapper._comm_hooks
    return bool(hook), wrapper._use_python_reducer, wrapper._join_config.enable


def ddp_awaits_static_graph(wrapper: Any) -> bool:
    """Whether it has `static_graph` and has yet to learn that graph from a first pass."""
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


def reset_ddp_reducer(wrapper: Any) -> None:
    wrapper.reducer._reset_state()


def fsdp_param_groups(module: Any) -> list[Any]:
    """FSDP2's records of a module's parameters. Older releases have at most one group."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]
