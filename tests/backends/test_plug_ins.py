"""What happens when an entry point is not what it should be."""

import textwrap

import pytest

import unistep
from tests import processes
from tests.conformance import toy_package
from unistep.backends import Layout

FAULTY = """
from toy.backend import ToyBackend
from unistep.backends import Backend

class Plain: ...
class Abstract(Backend): ...
class Misnamed(ToyBackend):
    name = "other"
class Tensorless(ToyBackend):
    tensors = None
class Careless(ToyBackend):
    def is_module(self, thing):
        return thing.is_careless
class Rival(ToyBackend): ...
instance = ToyBackend()
"""
# By entry point: its value, and the error when it is selected.
FAULTS = {
    "absent": ("nowhere:Backend", "MissingFrameworkError", "cannot be imported: ModuleNotFoundError: No module named"),
    "crashing": ("crashing:Backend", "MissingFrameworkError", "cannot be imported: OSError: no driver"),
    "typo": ("faulty:Typo", "MissingFrameworkError", "cannot be imported: AttributeError"),
    "plain": (
        "faulty:Plain",
        "InvalidTypeError",
        "must be a subclass of unistep.backends.Backend, not the class Plain",
    ),
    "instance": (
        "faulty:instance",
        "InvalidTypeError",
        "must be a subclass of unistep.backends.Backend, not an object",
    ),
    "abstract": ("faulty:Abstract", "InvalidTypeError", "cannot be made: TypeError: Can't instantiate abstract class"),
    "misnamed": ("faulty:Misnamed", "InvalidValueError", "calls itself 'other'. Set its `name` to 'misnamed'"),
    "tensorless": ("faulty:Tensorless", "InvalidTypeError", "must have an instance of unistep.backends.Tensors"),
}


@pytest.fixture
def site(tmp_path):
    toy_package.declare(toy_package.write(tmp_path), "toy", toy="toy.backend:ToyBackend")
    (tmp_path / "faulty.py").write_text(FAULTY)
    (tmp_path / "crashing.py").write_text("print('importing'); raise OSError('no driver')")
    return tmp_path


@pytest.fixture
def broken_site(site):
    entries = {name: target for name, (target, _, _) in FAULTS.items()}
    toy_package.declare(site, "faulty", **entries, careless="faulty:Careless", tf="faulty:Rival", twin="faulty:Plain")
    toy_package.declare(site, "second", twin="faulty:Rival")
    return site


def run(site, script, **variables):
    return processes.run("-c", textwrap.dedent(script), PYTHONPATH=str(site), **variables)


def test_each_fault_has_its_own_error(broken_site):
    script = f"""
        import unistep
        from unistep.backends._registry import load
        for name in {list(FAULTS)}:
            try:
                load(name)
            except unistep.UnistepError as error:
                print(type(error).__name__, error)
    """
    lines = run(broken_site, script).stdout.replace("importing\n", "").splitlines()
    for line, (name, (target, kind, message)) in zip(lines, FAULTS.items(), strict=True):
        assert line.startswith(f"{kind} The backend {name!r} ({target}, from faulty) {message}")


def test_a_selected_plug_in_that_is_broken_raises_with_its_cause(broken_site):
    script = "import unistep, toy; unistep.WithLoss(toy.Centre(1), print)"
    error = run(broken_site, script, UNISTEP_BACKEND="crashing").stderr
    assert "OSError: no driver\n\nThe above exception was the direct cause" in error
    assert error.splitlines()[-1].startswith("unistep._utils.errors.MissingFrameworkError: The backend 'crashing'")


def test_a_name_that_two_packages_declare_fails_at_import(broken_site):
    error = run(broken_site, "import unistep", UNISTEP_BACKEND="twin").stderr.splitlines()[-1]
    assert "is declared by several packages. Uninstall all but one." in error
    assert "faulty:Plain, from faulty" in error
    assert "faulty:Rival, from second" in error


def test_broken_plug_ins_leave_the_rest_working_and_warn_once(broken_site):
    script = """
        import warnings
        import numpy as np
        import unistep
        from unistep.optimizers import SGD

        class NumpyModel:
            trainable_weights = [np.ones(1)]
            def __call__(self):
                return 1.0, [np.ones(1)]

        class Function:
            __call__ = NumpyModel.__call__

        warnings.simplefilter("error")
        import train
        unistep.TrainOneStep(NumpyModel(), SGD(1))()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                unistep.TrainOneStep(Function(), SGD(1), NumpyModel.trainable_weights)()
        print(NumpyModel.trainable_weights[0], *(each.message for each in caught), sep="\\n")
    """
    result = run(broken_site, script)
    imported, of_toy, of_numpy, *messages = result.stdout.splitlines() or [result.stderr]
    assert (imported, of_toy, of_numpy) == ("importing", "[[2.0], [-3.0]] [1.0]", "[-2.]"), result.stderr
    assert [message.split("'")[1] for message in messages] == sorted([*FAULTS, "careless", "tf", "twin"])
    assert "has the name of a built-in backend" in result.stdout
    assert "when asked whether a __main__.Function is its own" in result.stdout


def test_two_plug_ins_that_claim_one_object_need_the_variable(site):
    toy_package.declare(site, "faulty", rival="faulty:Rival")
    error = run(site, "import train").stderr
    assert "The backends rival and toy each take toy.Dense for their own. Choose one with UNISTEP_BACKEND." in error
    assert run(site, "import train", UNISTEP_BACKEND="toy").stdout == "[[2.0], [-3.0]] [1.0]\n"


def test_a_plug_ins_modules_are_not_taken_for_parts_of_a_backend(site):
    (site / "nested").mkdir()
    (site / "nested/__init__.py").write_text("import toy.backend\nclass Backend(toy.backend.ToyBackend): ...")
    (site / "nested/wrappers.py").write_text("")
    toy_package.declare(site, "nested", nested="nested:Backend")
    assert run(site, "import train", UNISTEP_BACKEND="nested").stdout == "[[2.0], [-3.0]] [1.0]\n"


@pytest.mark.parametrize("arguments", [{"axes": (0, 0)}, {"axes": (0,)}, {"axes": (0, 2)}, {"shape": (5,)}])
def test_a_layout_that_cannot_be_is_refused(arguments):
    with pytest.raises(unistep.InvalidValueError, match=r"Layout: .*\(2, 3\)"):
        Layout.of((2, 3), **arguments)
