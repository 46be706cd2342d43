import textwrap

import pytest

from tests import processes

BACKEND = "import unistep; print(unistep.BACKEND)"
SPELLINGS = {"torch": " PyTorch ", "tensorflow": "TF", "paddle": "paddlepaddle", "mindspore": "ms", "numpy": "NumPy"}


def test_names_and_aliases(framework):
    for spelling in (framework.name, SPELLINGS[framework.name]):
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
        import unistep
        assert snapshot() == before
        print(sorted({"torch", "tensorflow", "keras", "paddle", "mindspore", "llvmlite"} & set(sys.modules)))
    """
    variables = {"HOME": str(tmp_path), "PYTHONPATH": str(processes.ROOT), "UNISTEP_BACKEND": framework.name}
    assert processes.output("-c", textwrap.dedent(script), cwd=tmp_path, **variables) == "[]"
    assert not list(tmp_path.iterdir())


def test_the_variable_is_read_once_and_refuses_another_frameworks_model(autodiff):
    script = f"""
        import os, unistep
        from tests import frameworks, reference
        os.environ["UNISTEP_BACKEND"] = "{autodiff.name}"
        model = frameworks.load("{autodiff.name}").mlp(reference.mlp_arrays())
        optimizer = unistep.optimizers.SGD()
        for make in unistep.WithLoss, unistep.WithGrad, lambda net, _: unistep.TrainOneStep(net, optimizer):
            try:
                make(model, print)
            except unistep.InvalidTypeError as error:
                print(error)
    """
    lines = processes.output("-c", textwrap.dedent(script), UNISTEP_BACKEND="numpy").splitlines()
    assert len(lines) == 3
    assert all(f"is a {autodiff.name} object" in line and "UNISTEP_BACKEND selects numpy" in line for line in lines)


@pytest.mark.parametrize("variables", [{"UNISTEP_BACKEND": "Boxed"}, {}])
def test_another_package_adds_a_backend_through_an_entry_point(tmp_path, variables):
    (tmp_path / "boxed-1.dist-info").mkdir()
    (tmp_path / "boxed-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: boxed\nVersion: 1\n")
    (tmp_path / "boxed-1.dist-info/entry_points.txt").write_text("[unistep.backends]\nboxed = boxed:Backend\n")
    plug_in = """
        import numpy as np
        from unistep.backends._numpy import NumpyBackend

        class Model:
            trainable_weights = [np.ones(1)]
            def __call__(self):
                return 1.0, [np.ones(1)]

        class Backend(NumpyBackend):
            name = "boxed"
            def is_module(self, thing):
                return isinstance(thing, Model)
            def differentiate(self, problem):
                print("boxed")
                return super().differentiate(problem)
    """
    (tmp_path / "boxed.py").write_text(textwrap.dedent(plug_in))
    script = "import boxed, unistep; m = boxed.Model(); unistep.TrainOneStep(m, unistep.optimizers.SGD(1))(); "
    found = processes.output("-c", script + "print(m.trainable_weights[0])", PYTHONPATH=str(tmp_path), **variables)
    assert found.split() == ["boxed", "[0.]"]
