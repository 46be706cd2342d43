"""Backends from other packages: the capabilities that they provide, and entry points that are faulty."""

import textwrap

import numpy as np
import pytest

import unistep
from tests import processes
from tests.conformance import toy_package
from unistep.backends import LAYERS, Capability, Layout
from unistep.backends._numpy import NumpyBackend
from unistep.optimizers import SGD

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


DESCRIBED = """
from toy.backend import ToyBackend
from unistep.backends import LAYERS

class Backend(ToyBackend):
    @LAYERS.provider
    def _load_layers(self):
        from toy_layers import ToyLayers
        return ToyLayers()
"""
TOY_LAYERS = """
import toy
from unistep.backends import LayerInspector, TensorRole

class ToyLayers(LayerInspector):
    def named_layers(self, module):
        return {"": module} | {name: each for name, _, each in module.walk() if isinstance(each, toy.Module)}

    def tensor_role(self, layer, name):
        return TensorRole("dense", (name,)) if isinstance(layer, toy.Dense) else None
"""


@pytest.mark.on("torch")
def test_a_plug_in_that_describes_its_layers_needs_no_mapping(framework, site):
    import torch

    (site / "described.py").write_text(DESCRIBED)
    (site / "toy_layers.py").write_text(TOY_LAYERS)
    toy_package.declare(site, "described", described="described:Backend")
    script = f"""
        import sys, numpy as np, described, toy, unistep
        assert "toy_layers" not in sys.modules
        net = type("Net", (toy.Module,), dict(__call__=print))()
        net.first = toy.Dense(np.arange(4).reshape(2, 2), [4, 5])
        unistep.TrainOneStep(unistep.WithLoss(net, print), unistep.optimizers.SGD()).save(
            {str(site)!r} + f"/{{unistep.BACKEND}}.safetensors"
        )
    """
    for name in ("toy", "described"):
        result = run(site, script, UNISTEP_BACKEND=name)
        assert result.returncode == 0, result.stderr
    model = torch.nn.Sequential()
    model.add_module("first", torch.nn.Linear(2, 2))
    step = unistep.TrainOneStep(unistep.WithLoss(model, torch.dist), SGD())
    with pytest.raises(unistep.UnistepError, match="mapping"):
        step.load(site / "toy.safetensors", random_state=False)
    step.load(site / "described.safetensors", random_state=False)
    assert model(torch.tensor([1.0, 10.0])).tolist() == (np.array([1, 10]) @ [[0, 1], [2, 3]] + [4, 5]).tolist()


def test_a_capability_is_loaded_once_on_first_use_and_can_be_overridden():
    greeting, calls = Capability("greet"), []

    class Parent(NumpyBackend):
        @greeting.provider
        def _load_greeting(self):
            calls.append(self)
            return "parent"

    class Heir(Parent): ...

    class Child(Parent):
        @greeting.provider
        def _under_another_name(self):
            return "child"

    heir = Heir()
    assert not calls
    assert (heir.get(greeting), heir.require(greeting), Child().require(greeting)) == ("parent", "parent", "child")
    assert calls == [heir]


def test_a_missing_capability_is_none_or_a_clear_error():
    assert NumpyBackend().get(LAYERS) is None
    with pytest.raises(unistep.UnsupportedError, match="The numpy backend cannot describe its layers"):
        NumpyBackend().require(LAYERS)


@pytest.mark.parametrize("arguments", [{"axes": (0, 0)}, {"axes": (0,)}, {"axes": (0, 2)}, {"shape": (5,)}])
def test_a_layout_that_cannot_be_is_refused(arguments):
    with pytest.raises(unistep.InvalidValueError, match=r"Layout: .*\(2, 3\)"):
        Layout.of((2, 3), **arguments)
