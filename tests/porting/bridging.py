"""Each framework's own autodiff and addresses, for the tests of bridges. Nothing here uses unistep."""

import numpy as np

from tests import frameworks

AUTODIFF = [name for name in frameworks.NAMES if name != "numpy"]
PAIRS = [(caller, callee) for caller in AUTODIFF for callee in AUTODIFF if caller != callee]


def random(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(dtype)


def gradients(framework, function, *tensors):
    """The gradients of a scalar function, as arrays. An unused tensor's is None, or zeros on MindSpore."""
    if framework.name == "tensorflow":
        with framework.library.GradientTape() as tape:
            tape.watch(tensors)
            loss = function(*tensors)
        grads = tape.gradient(loss, tensors)
    elif framework.name == "mindspore":
        import mindspore

        grads = mindspore.grad(function, tuple(range(len(tensors))))(*tensors)
        grads = grads if isinstance(grads, tuple) else (grads,)
    else:
        leaves = [tracked(framework, tensor) for tensor in tensors]
        function(*leaves).backward()
        grads = [leaf.grad for leaf in leaves]
    return [None if grad is None else framework.numpy(grad) for grad in grads]


def tracked(framework, tensor):
    """A torch or Paddle leaf in the same memory."""
    leaf = tensor.detach()
    if framework.name == "torch":
        return leaf.requires_grad_()
    leaf.stop_gradient = False
    return leaf


def address(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.ctypes.data
    return tensor.data_ptr() if hasattr(tensor, "data_ptr") else np.asarray(memoryview(tensor)).ctypes.data


def placed(values, offset):
    """The values in an array that starts `offset` bytes after a multiple of 64."""
    raw = np.zeros(values.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    array = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def laid_out(framework, values, layout):
    """A matrix of these values in awkward memory. TensorFlow has only slices that it has copied or aligned."""
    if layout == "transposed":
        return framework.transpose(framework.tensor(np.ascontiguousarray(values.T), values.dtype), (1, 0))
    if layout == "gaps":
        return framework.tensor(np.repeat(values, 2, axis=1), values.dtype)[:, ::2]
    offset = {"aligned": 0, "off by 4": 4, "off by 16": 16}[layout]
    if framework.name == "tensorflow":
        padded = np.concatenate([np.zeros(offset // 4, values.dtype), values.ravel()])
        return framework.library.reshape(framework.tensor(padded, values.dtype)[offset // 4 :], values.shape)
    array = placed(values, offset)
    if framework.name == "mindspore":
        import mindspore

        tensor = mindspore.Tensor.from_numpy(array)
    else:
        tensor = framework.library.from_dlpack(array)
    assert address(tensor) % 64 == offset
    return tensor
