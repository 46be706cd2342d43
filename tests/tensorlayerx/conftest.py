import pytest

from tests.tensorlayerx import library


@pytest.fixture
def tlx(framework):
    found = library.load(framework.name)
    if framework.name != found.BACKEND:
        pytest.skip(f"This process has TensorLayerX on {found.BACKEND}. Pass --backends {framework.name}.")
    found.set_seed(0)
    return found
