"""Every optimizer, on every backend and both engines, against sources outside unistep."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import frameworks
from tests.optimizers.rules import libraries, runs
from tests.optimizers.rules.runs import HALFWAY, TOLERANCE
from tests.optimizers.rules.table import CASES, MUON, OPTIMIZERS, defaults
from unistep import optimizers
from unistep.optimizers import Adafactor

every_case = pytest.mark.parametrize("case", CASES, ids=str)
both_types = pytest.mark.parametrize("dtype", TOLERANCE)
CHAINER = json.loads(Path(__file__).with_name("chainer.json").read_text())
FORMULAS = {case.name: case.formula for case in CASES}


def test_the_table_has_every_optimizer():
    assert FORMULAS.keys() == OPTIMIZERS.keys()
    assert OPTIMIZERS.keys() <= set(optimizers.__all__)


@every_case
@both_types
def test_formula(framework, engine, case, dtype):
    found = runs.run(framework, engine, case, dtype).trajectories
    assert runs.worst_error(case, found, runs.expected(case, case.formula)) < TOLERANCE[dtype]


@pytest.mark.across
@pytest.mark.on("numpy")
@pytest.mark.parametrize("case", [case for case in CASES if case.library], ids=str)
@both_types
def test_library(framework, engine, case, dtype):
    """It ties the formulas to other libraries. `test_formula` holds every backend to those formulas."""
    found = runs.run(framework, engine, case, dtype).trajectories
    assert runs.worst_error(case, found, runs.expected(case, case.library)) < TOLERANCE[dtype]


@pytest.mark.across
def test_muon_is_within_the_rounding_of_torchs_bfloat16(framework, engine):
    found = runs.run(framework, engine, MUON, "float32").trajectories
    assert runs.worst_error(MUON, found, runs.expected(MUON, libraries.in_torch)) < 3e-2


@pytest.mark.on("torch")
@both_types
def test_adafactors_eps_follows_the_type(framework, engine, dtype):
    # Gradients this small are below float32's epsilon, and above float64's.
    random = np.random.default_rng(0)
    start, grads = random.normal(size=(3, 4)).astype(dtype), 1e-8 * random.normal(size=(30, 3, 4)).astype(dtype)
    arguments = defaults(FORMULAS["Adafactor"])
    wanted = libraries.in_torch("Adafactor", start, [(None, grad, 0.1) for grad in grads], **arguments)
    (found,) = runs.advance(framework, Adafactor(0.1, engine=engine), [framework.weight(start, dtype)], [grads], dtype)
    assert runs.error(found, wanted, start) < TOLERANCE[dtype]


def chainer_error(framework, optimizer, name):
    weight = framework.weight(CHAINER["start"], "float64")
    (found,) = runs.advance(framework, optimizer, [weight], [CHAINER["grads"]], "float64")
    return runs.error(found, CHAINER[name], CHAINER["start"])


@pytest.mark.parametrize("name", ["NesterovAG", "RMSpropGraves", "SMORMS3", "MSVAG", "AdaBound", "AMSBound"])
def test_chainer_at_its_defaults(framework, engine, name):
    optimizer = optimizers.AdaBound(amsgrad=True) if name == "AMSBound" else OPTIMIZERS[name]()
    optimizer.engine = engine
    assert chainer_error(framework, optimizer, name) < TOLERANCE["float64"]


@pytest.mark.parametrize(
    ("theirs", "ours", "arguments", "tolerance"),
    [
        ("SGD", "SGD", {"lr": 0.01}, 1e-10),
        ("MomentumSGD", "Momentum", {"lr": 0.01}, 1e-10),
        ("CorrectedMomentumSGD", "Momentum", {"lr": 0.01}, 1e-10),
        ("AdaGrad", "Adagrad", {"lr": 1e-3, "eps": 1e-8}, 1e-10),
        ("AdaDelta", "Adadelta", {"rho": 0.95}, 1e-10),
        ("RMSprop", "RMSprop", {}, 1e-10),
        # Chainer adds eps before it corrects the variance.
        ("Adam", "Adam", {}, 1e-5),
        ("AMSGrad", "Adam", {"amsgrad": True}, 1e-5),
        ("AdamW(weight_decay_rate=0.01)", "AdamW", {"weight_decay": 0.01 / 1e-3}, 1e-5),
    ],
)
def test_chainers_names_map_as_the_migration_page_says(theirs, ours, arguments, tolerance):
    assert chainer_error(frameworks.load("numpy"), OPTIMIZERS[ours](**arguments), theirs) < tolerance


@every_case
@both_types
def test_elementwise_rules_are_fused(framework, engine, case, dtype):
    def is_elementwise(shape):
        if case.name == "Muon":
            return len(shape) != 2 or case.arguments.get("adamw")
        return case.name != "Adafactor" or len(shape) < 2

    fuses = framework.fuses and engine == "auto"
    wanted = ["fused" if fuses and is_elementwise(shape) else "ops" for shape in case.shapes] * 2
    assert runs.run(framework, engine, case, dtype).engines == wanted


@every_case
def test_resumes_bit_for_bit(framework, engine, case):
    whole = runs.run(framework, engine, case, "float32")
    weights = [framework.weight(trajectory[HALFWAY - 1]) for trajectory in whole.trajectories]
    optimizer = runs.make_optimizer(case, weights, engine)
    optimizer.load_state_dict(whole.state_halfway)
    grads = [problem.grads[HALFWAY:] for problem in runs.problems(case)]
    resumed = runs.advance(framework, optimizer, weights, grads, "float32")
    for found, wanted in zip(resumed, whole.trajectories, strict=True):
        assert_array_equal(found, wanted[HALFWAY:])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_defaults_and_their_order_are_the_formulas(name):
    ours = [(key, value) for key, value in defaults(OPTIMIZERS[name]).items() if key not in ("lr", "lazy")]
    assert ours == list(defaults(FORMULAS[name]).items())


def assert_torchs_defaults(name):
    parameters = inspect.signature(libraries.torch_class(name)).parameters
    about_running = {"params", "foreach", "fused", "capturable", "differentiable", "maximize"}
    theirs = {key: parameter.default for key, parameter in parameters.items() if key not in about_running}
    if name == "Adam":
        del theirs["decoupled_weight_decay"]  # That is AdamW.
    if name == "Muon":
        theirs["adjust_lr_fn"] = theirs["adjust_lr_fn"] or "original"
    assert libraries.torch_keywords(name, defaults(OPTIMIZERS[name])) == theirs


@pytest.mark.on("torch")
def test_defaults_are_torchs(framework):
    shared = [name for name in OPTIMIZERS if name == "Nadam" or hasattr(framework.library.optim, name)]
    assert len(shared) >= 11
    for name in shared:
        assert_torchs_defaults(name)


@pytest.mark.across
def test_defaults_are_schedulefrees():
    assert_torchs_defaults("ScheduleFreeAdamW")


@pytest.mark.on("tensorflow")
@pytest.mark.parametrize("name", ["Ftrl", "Lion"])
def test_defaults_are_kerass(framework, name):
    ours, theirs = libraries.keras_keywords(defaults(OPTIMIZERS[name])), defaults(libraries.keras_class(name))
    assert ours == {key: theirs[key] or 0 for key in ours}
