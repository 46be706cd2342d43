"""Runs one test body on every backend.

A test that takes the fixture `framework` runs on each backend named by `--backends`, and one that takes
`autodiff` on those of them that can differentiate. `@pytest.mark.on(...)` narrows that. A test that takes
neither runs with the NumPy backend, and one marked `across` runs when all backends are named. A framework that
is named and not installed is an error, never a skip.

TensorFlow and MindSpore take seconds to start or to compile, which would put CI past its time. So on those two, a test
marked `long` needs `--long`. `long("jax")` names the backends, and `long(unless=test)` keeps the cases for which
`test(**parameters)` is true. `selection.py` lists the core contract, which always runs, and each run prints what it
left out.
"""

import collections
import importlib
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests import frameworks, selection

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LEFT_OUT = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--backends", default=",".join(frameworks.ALL), help="comma-separated; all by default")
    parser.addoption("--no-queue", action="store_true", help="run MindSpore's operations at once, on one thread")
    parser.addoption("--long", action="store_true", help="also run the tests that are marked long")
    parser.addoption("--quick", action="store_true", help="run only the few tests that selection.py lists")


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
    selected, left_out = [], collections.defaultdict(collections.Counter)
    for item in (item for item in items if selection.backends_of(item) <= set(chosen(config))):
        if reason := selection.why_left_out(item, config.option):
            left_out[reason][item.nodeid.removeprefix("tests/").partition("::")[0]] += 1
        else:
            selected.append(item)
    config.stash[LEFT_OUT], kept = left_out, set(selected)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    # The jobs of several ranks hold their memory until the end, so the tests that use them come last.
    items[:] = sorted(selected, key=lambda item: "parallel" in item.path.relative_to(config.rootpath).parts)


def pytest_terminal_summary(terminalreporter, config):
    """The other deselected tests are those of other backends."""
    for reason, files in config.stash.get(LEFT_OUT, {}).items():
        terminalreporter.line(f"Left out on {config.option.backends}: {files.total()} ({reason})")
        if reason != selection.NOT_QUICK:
            terminalreporter.line("    " + ", ".join(f"{name} {count}" for name, count in files.items()))


@pytest.fixture(autouse=True)
def _float64_on_jax(request):
    if selection.needs_float64(request.node):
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
