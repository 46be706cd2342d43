"""Runs one test body on every backend.

A test that takes the fixture `framework` runs on each backend named by `--backends`, and one that takes
`autodiff` on those of them that can differentiate. `@pytest.mark.on(...)` narrows that. A test that takes
neither runs with the NumPy backend, and one marked `across` runs when all backends are named. A framework that
is named and not installed is an error, never a skip.

TensorFlow and MindSpore take seconds to start or to compile, which would put CI past its time. So on those two, a test
marked `long` needs `--long`. `long("tensorflow")` names the backends, and `long(unless=test)` keeps the cases for which
`test(**parameters)` is true. On JAX most shared bodies need `--long`, and a few cannot apply: see
`frameworks/jax_tiers.py`.
"""

import importlib
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests import frameworks
from tests.frameworks import jax_tiers

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backends", default=",".join(frameworks.ALL), help="comma-separated; all by default")
    parser.addoption("--no-queue", action="store_true", help="run MindSpore's operations at once, on one thread")
    parser.addoption("--long", action="store_true", help="also run the long tests on TensorFlow, MindSpore and JAX")


def chosen(config):
    return config.getoption("--backends").split(",")


def pytest_configure(config):
    # A run in the background starts with Ctrl-C ignored, and would hand that on to its processes.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if unknown := set(chosen(config)) - set(frameworks.ALL):
        raise pytest.UsageError(f"--backends: unknown {sorted(unknown)}; choose from {frameworks.ALL}")
    if {"paddle", "mindspore"} <= set(chosen(config)):
        importlib.import_module("mindspore")  # It cannot be imported after Paddle.
    if config.getoption("--no-queue"):
        # On few cores each wait for its queue takes milliseconds. The queue has hazards, so most tests keep it.
        mindspore = importlib.import_module("mindspore")
        mindspore.runtime.launch_blocking()
        mindspore.device_context.cpu.op_tuning.threads_num(1)


def pytest_ignore_collect(collection_path):
    """The search for doctests would import the helpers and scripts here, some of which need one framework."""
    return (collection_path.suffix == ".py" and not collection_path.name.startswith("test_")) or None


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("on")
    names = marker.args if marker else frameworks.ALL
    if "framework" in metafunc.fixturenames:
        metafunc.parametrize("framework", names, indirect=True)
    if "autodiff" in metafunc.fixturenames:
        metafunc.parametrize("autodiff", [name for name in names if name != "numpy"], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def needs(item):
        if item.get_closest_marker("across"):
            return set(frameworks.ALL)
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        return {parameters.get("framework") or parameters.get("autodiff") or "numpy"}

    def is_wanted(item):
        # TensorFlow has only the ops engine, so "auto" has covered it.
        repeats = needs(item) == {"tensorflow"} and item.callspec.params.get("engine") == "ops"
        if needs(item) == {"jax"} and not jax_tiers.applies(item):
            return False
        return needs(item) <= selected and not repeats and (config.getoption("--long") or not is_long(item))

    def is_long(item):
        if needs(item) == {"jax"} and not jax_tiers.is_quick(item):
            return True
        marker = item.get_closest_marker("long")
        if marker is None or needs(item).isdisjoint(marker.args or ("tensorflow", "mindspore")):
            return False
        return not ("unless" in marker.kwargs and marker.kwargs["unless"](**item.callspec.params))

    selected = set(chosen(config))
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # The jobs of several ranks hold their memory until the end, so the tests that use them come last.
    items[:] = sorted(
        filter(is_wanted, items), key=lambda item: "parallel" in item.path.relative_to(config.rootpath).parts
    )


@pytest.fixture(autouse=True)
def _float64_on_jax(request):
    """Only for the shared bodies. JAX's own tests check what happens without it."""
    item = request.node
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    is_shared = not item.get_closest_marker("on") and "conformance" not in item.nodeid
    if is_shared and "jax" in map(parameters.get, ("framework", "autodiff")) and jax_tiers.needs_float64(item):
        with importlib.import_module("jax").enable_x64(True):
            yield
    else:
        yield


@pytest.fixture(scope="session")
def framework(request):
    return frameworks.load(request.param)


@pytest.fixture(scope="session")
def autodiff(request):
    return frameworks.load(request.param)


@pytest.fixture(scope="session", params=["auto", "ops"])
def engine(request):
    """Both engines: "auto" is the fused one wherever that exists."""
    return request.param
