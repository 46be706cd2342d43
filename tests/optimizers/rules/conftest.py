"""Keeps this folder, which holds most of the tests, quick."""

import sys
from pathlib import Path

import pytest

ONE_ENGINE = {"tensorflow"}  # A backend that fuses nothing has one engine, so the tests here run on it once.


def is_here(item):
    return item.path.parent == Path(__file__).parent


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def repeats(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        backend = parameters.get("framework") or parameters.get("autodiff")
        return is_here(item) and backend in ONE_ENGINE and parameters.get("engine") == "ops"

    items[:] = sorted((item for item in items if not repeats(item)), key=is_here)


@pytest.fixture(autouse=True)
def _without_mindspores_queue():
    """On few cores, each wait for MindSpore's queue of operations takes milliseconds, and the ops engine has many.

    The queue cannot be turned on again, so these tests run last. All the others keep it, and its hazards.
    """
    if "mindspore" in sys.modules:
        sys.modules["mindspore"].runtime.launch_blocking()
