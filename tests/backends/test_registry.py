import copy
import pickle
import textwrap

import pytest

import unistep
from tests import processes, reference
from unistep.backends import _registry
from unistep.optimizers import SGD

BACKEND = "import unistep; print(unistep.BACKEND)"
SPELLINGS = {"torch": " PyTorch ", "tensorflow": "TF", "paddle": "paddlepaddle", "mindspore": "ms", "numpy": "NumPy"}


def test_names_and_aliases(framework):
    spelling = SPELLINGS.get(framework.name, framework.name.upper())
    assert processes.output("-c", BACKEND, UNISTEP_BACKEND=spelling) == framework.name


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "None"),
        ({"UNISTEP_BACKEND": " "}, "None"),
        ({"TL_BACKEND": "numpy"}, "numpy"),
        ({"UNISTEP_BACKEND": "", "TL_BACKEND": "numpy"}, "numpy"),
        ({"UNISTEP_BACKEND": "numpy", "TL_BACKEND": "nonsense"}, "numpy"),
    ],
)
def test_which_variable_counts(variables, expected):
    assert processes.output("-c", BACKEND, **variables) == expected


def test_an_unknown_name_fails_at_import_and_lists_the_choices():
    error = processes.run("-c", BACKEND, UNISTEP_BACKEND="trch").stderr
    assert "UNISTEP_BACKEND='trch' is not a backend. Choose from: torch, tensorflow, paddle, mindspore, numpy" in error


def test_a_missing_framework_fails_at_import_with_the_install_command():
    hide = "import sys; sys.modules['paddle'] = None; "
    error = processes.run("-c", hide + BACKEND, UNISTEP_BACKEND="paddle").stderr
    assert "MissingFrameworkError" in error
    assert "pip install 'unistep[paddle]'" in error


def test_importing_loads_no_framework_and_changes_nothing(framework, tmp_path):
    script = """
        import os, random, sys
        import numpy as np
        def snapshot():
            return dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(), np.geterr()
        before = snapshot()
        from unistep import *
        assert snapshot() == before and BACKEND == os.environ["UNISTEP_BACKEND"]
        print(sorted({"torch", "tensorflow", "keras", "paddle", "mindspore", "jax", "llvmlite"} & set(sys.modules)))
    """
    variables = {"HOME": str(tmp_path), "PYTHONPATH": str(processes.ROOT), "UNISTEP_BACKEND": framework.name}
    assert processes.output("-c", textwrap.dedent(script), cwd=tmp_path, **variables) == "[]"
    assert not list(tmp_path.iterdir())


def test_a_selected_backend_refuses_another_frameworks_model(autodiff, monkeypatch):
    # In this process, since a new one would import the framework again.
    monkeypatch.setattr(_registry, "SELECTED", "numpy")
    monkeypatch.setattr(_registry, "_VARIABLE", "UNISTEP_BACKEND")
    model = autodiff.mlp(reference.mlp_arrays())
    for make in unistep.WithLoss, unistep.WithGrad, lambda net, _: unistep.TrainOneStep(net, SGD()):
        with pytest.raises(
            unistep.InvalidTypeError, match=f"is a {autodiff.name} object.*UNISTEP_BACKEND selects numpy"
        ):
            make(model, print)


@pytest.mark.on("torch")
def test_the_variable_is_read_once(framework):
    script = """
        import os, numpy, unistep
        os.environ["UNISTEP_BACKEND"] = "numpy"
        unistep.TrainOneStep(print, unistep.optimizers.SGD(), [numpy.ones(1)])
    """
    error = processes.run("-c", textwrap.dedent(script), UNISTEP_BACKEND="torch").stderr
    assert "is a numpy object (numpy.ndarray), but UNISTEP_BACKEND selects torch" in error


def test_training_imports_neither_cupy_nor_the_conformance_suite(tmp_path):
    (tmp_path / "cupy.py").write_text("")
    script = """
        import sys, numpy as np, unistep
        weight = np.ones(1)
        step = unistep.TrainOneStep(lambda x: (1.0, [x]), unistep.optimizers.SGD(1, engine="ops"), [weight], ema=0.5)
        step(np.ones(1))
        print(weight, sorted({"cupy", "pytest", "unistep.testing"} & set(sys.modules)))
    """
    assert processes.output("-c", textwrap.dedent(script), PYTHONPATH=str(tmp_path)) == "[0.] []"


def test_a_backend_is_pickled_and_copied_as_the_one_instance(framework):
    backend = _registry.load(framework.name)
    assert pickle.loads(pickle.dumps(backend)) is backend is copy.copy(backend)


def test_every_capability_loads_and_none_is_imported_before_it_is_asked_for(framework):
    script = f"""
        import sys
        from unistep.backends import _registry

        backend = _registry.load({framework.name!r})
        early = {{"bridge", "native", "stack"}} & vars(sys.modules[type(backend).__module__]).keys()
        keys = [each.provides for each in vars(type(backend)).values() if hasattr(each, "provides")]
        print(early, len(keys) > 1, all(backend.get(key) is not None for key in keys))
    """
    assert processes.output("-c", textwrap.dedent(script)) == "set() True True"
