"""A backend that fuses nothing has one engine, so the tests in this folder run on it once."""

from pathlib import Path

ONE_ENGINE = {"tensorflow"}


def pytest_collection_modifyitems(items):
    def repeats(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        backend = parameters.get("framework") or parameters.get("autodiff")
        return item.path.parent == Path(__file__).parent and backend in ONE_ENGINE and parameters.get("engine") == "ops"

    items[:] = [item for item in items if not repeats(item)]
