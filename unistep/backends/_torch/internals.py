"""torch's private interfaces. Those that only bring speed are done without if they are missing."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unistep import _llvm
from unistep._llvm import thread_pool
from unistep.backends._interface.tensors import Tensor

_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)
_FUNCTION_COUNTER = getattr(torch.autograd.function, "AUTOGRAD_FUNCTION_COUNTER", None)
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
    """Where a tensor's object holds its handle, and the C functions for its address, storage size and offset.

    The functions are those of torch's stable ABI. The handle is the object's first field, or in older releases follows
    a flag, and is known by what it points to.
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

    The public way to a COO tensor's first needs them to be valid.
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
    """`autograd.grad` with `allow_unused`, past the Python in which that sorts out its arguments, tensor by tensor."""
    inputs = tuple(targets)
    is_usual = loss.is_floating_point() and loss.numel() == 1 and not _has_torch_function((loss, *inputs))
    if _run_backward is None or not is_usual:
        return list(torch.autograd.grad(loss, inputs, allow_unused=True))
    return list(_run_backward((loss,), (torch.ones_like(loss),), False, False, inputs, True, accumulate_grad=False))


def may_have_nodes(name: str) -> bool:
    """False if no graph anywhere has a node of an `autograd.Function`'s backward class with this name.

    Each node refers to its class. A reference from anywhere else only makes the answer True.
    """
    unused = _references_of_unused_class()
    return unused is None or any(count != unused for count in _references(name))


def _references(name: str) -> list[int]:
    return list(map(sys.getrefcount, _backward_classes(name, repr(_FUNCTION_COUNTER))))


@functools.lru_cache(maxsize=1)
def _backward_classes(name: str, defined_so_far: str) -> list[type]:
    return [kind for kind in torch.autograd.function.BackwardCFunction.__subclasses__() if kind.__name__ == name]


@functools.cache
def _references_of_unused_class() -> int | None:
    """None unless a trial shows that `_references` notices both a new class and a new node."""
    if sys.gettrace() or sys.getprofile():
        return None  # A debugger can keep a frame that refers to the class, and nodes would hide in that count.
    name = "UnistepProbeBackward"
    before = _references(name)
    probe: Any = type("UnistepProbe", (torch.autograd.Function,), {})
    try:
        unused, _node, used = _references(name), probe._backward_cls(), _references(name)
    except (AttributeError, TypeError):
        return None
    return unused[0] if not before and unused and used == [unused[0] + 1] else None


def backward_pass_number() -> int:
    """That of the innermost backward pass that is running. Each has its own."""
    return int(torch._C._current_graph_task_id())


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. `to_local` goes through autograd, and may give another view each time."""
    return tensor._local_tensor


@functools.cache
def _library() -> Any:
    """Looking through torch's own library finds the symbols of those that it is linked to, and of no others."""
    return ctypes.CDLL(torch._C.__file__)


def openmp_launcher() -> int:
    """torch's threads are still spinning after the backward pass, and would fight any others."""
    try:
        # OpenMP's threads do not survive a fork, and waiting for them hangs.
        return 0 if thread_pool.is_forked() else _llvm.address_of(_library().GOMP_parallel)
    except (AttributeError, OSError):
        return 0


def group_store(group: Any) -> Any:
    """The key-value store through which a process group's ranks found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)
