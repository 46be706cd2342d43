"""Devices for torch besides the CPU, and a watch on all that crosses from them to the host."""

import functools

from tests import frameworks

_READERS = {"item", "tolist", "numpy", "equal", "__array__", "__bool__", "__float__", "__int__", "__index__"}


@functools.cache
def lazy():
    """A device that computes real values, and refuses NumPy and tensors from other devices."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"


def torch_on(device):
    """The torch adapter, with all that it makes on a device."""
    import torch

    class OnDevice(type(frameworks.load("torch"))):
        def _tensor(self, array):
            return torch.from_numpy(array).to(device)

        def _numpy(self, tensor):
            return tensor.numpy(force=True)

        def batch_norm(self, size):
            return super().batch_norm(size).to(device)

    return OnDevice()


def watch():
    """A context that lists, as (size, number), the tensors that Python takes from a device to the host.

    A tensor given to `stamp` has that number, and a result has the highest number among all that went into it.
    """
    import torch
    from torch.utils._pytree import tree_leaves
    from torch.utils.weak import WeakIdKeyDictionary

    class Watch(torch.overrides.TorchFunctionMode):
        def __init__(self):
            super().__init__()
            self.reads, self._stamps = [], WeakIdKeyDictionary()

        def stamp(self, tensor, number):
            self._stamps[tensor] = number
            return tensor

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            number = max((self._stamps.get(tensor, -1) for tensor in given), default=-1)
            self._stamps.update((tensor, number) for tensor in made)
            if function.__name__ in _READERS or any(tensor.is_cpu for tensor in made):
                self.reads += [(tensor.numel(), number) for tensor in given if not tensor.is_cpu]
            return result

    return Watch()
