"""A test that takes `cuda` needs a GPU. One that takes `gpu` runs on it, and in Triton's interpreter too."""

import pytest

from tests.gpu.interpreter import interpreting


@pytest.fixture
def cuda(framework):
    """The torch adapter, with all that it makes on the GPU."""
    import torch

    if not torch.cuda.is_available():
        pytest.skip("There is no CUDA device.")

    class OnDevice(type(framework)):
        def _tensor(self, array):
            return torch.from_numpy(array).cuda()

        def _numpy(self, tensor):
            return tensor.numpy(force=True)

        def batch_norm(self, size):
            return super().batch_norm(size).cuda()

    return OnDevice()


@pytest.fixture(params=["interpreted", "cuda"])
def gpu(request, framework):
    """A torch adapter whose weights get the GPU's kernels."""
    if request.param == "cuda":
        yield request.getfixturevalue("cuda")
    else:
        with interpreting():
            yield framework
