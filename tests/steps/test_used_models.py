"""A step knows the models that its loss uses, however the function reaches them."""

import argparse
import collections
import dataclasses
import functools
import gc
import sys
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests import frameworks, reference
from tests.steps.small import assert_identical
from unistep import Model, NonFiniteWarning, TrainOneStep, WithGrad, WithLoss, named_weights
from unistep._steps.used_models import UsedModels
from unistep.optimizers import SGD, Adam, AdamW, Group, Muon

DATA, LABEL = reference.batch()
GLOBAL = None
MANY = dict.fromkeys([*"abcdefghijklmnopqrst", "one", *"uvwxyz"])


class Net:
    """Dense, BatchNorm and dense, in training mode."""

    def __init__(self, framework, seed=0):
        arrays, self.framework = reference.mlp_arrays(seed), framework
        layers = framework.dense(*arrays[:2]), framework.batch_norm(6), framework.dense(*arrays[2:])
        self.first, self.norm, self.last = layers
        self.model, self.mode = framework.sequential(*layers), {}
        if framework.name == "tensorflow":
            self.model.build(DATA.shape)
            self.mode = {"training": True}
        else:
            framework.set_training(self.model, True)
        self.weights = list(named_weights(self.model).values())

    def statistics(self):
        return self.framework.statistics(self.norm)

    def state(self):
        return [*self.framework.dense_arrays(self.first), *self.framework.dense_arrays(self.last), *self.statistics()]


def closure(model, loss):
    return lambda x, y: loss(model, x, y)


def global_variable(model, loss):
    """With globals of its own, so that two such functions can exist at once."""
    function = lambda x, y: loss(GLOBAL, x, y)  # noqa: E731
    return types.FunctionType(function.__code__, {"__name__": __name__, "GLOBAL": model}, closure=function.__closure__)


def helper(model, loss):
    inner = functools.lru_cache(lambda: model)
    return lambda x, y: loss(inner(), x, y)


class Trainer:
    def __init__(self, model, loss):
        self._model, self._loss = model, loss

    @property
    def model(self):
        return self._model

    def loss(self, x, y):
        return self._loss(self.model, x, y)

    def __call__(self, x, y):
        return self.loss(x, y)


@dataclasses.dataclass(slots=True)
class Slotted:
    model: object


def through(holder, get):
    def route(model, loss):
        held = holder(model)
        return lambda x, y: loss(get(held), x, y)

    return route


def python_module(model):
    module = types.ModuleType("models")
    module.net = model
    return module


class Subclass(WithLoss):
    def forward(self, x, y):
        return self.loss_fn(self.backbone_network(x), y)


def imported(model, loss):
    """Under a name of its own, which the function's code then imports."""
    name, scope = f"models_{id(model)}", {"__name__": __name__, "loss": loss}
    sys.modules[name] = python_module(model)
    exec(f"def function(x, y):\n    from {name} import net\n    return loss(net, x, y)", scope)
    return scope["function"]


def hidden_in_a_layer(model, loss):
    return frameworks.load("torch").module(lambda self, x, y: loss(self.hidden[0], x, y), hidden=[model])


def in_a_layers_code(model, loss):
    return frameworks.load("torch").module(lambda self, x, y: loss(model, x, y))


def under_a_decorator(model, loss):
    return frameworks.load("torch").library.enable_grad()(closure(model, loss))


ROUTES = {
    "closure": closure,
    "global": global_variable,
    "default": lambda model, loss: lambda x, y, model=model: loss(model, x, y),
    "keyword default": lambda model, loss: lambda x, y, *, model=model: loss(model, x, y),
    "partial": lambda model, loss: functools.partial(loss, model),
    "method": lambda model, loss: Trainer(model, loss).loss,
    "callable": Trainer,
    "helper": helper,
    "nest": through(lambda model: {"lr": 1, "nets": [None, (model,)]}, lambda held: held["nets"][1][0]),
    "long list": through(lambda model: [0] * 500 + [model] + [0] * 500, lambda held: held[500]),
    "set": through(lambda model: {model}, lambda held: next(iter(held))),
    "user dict": through(lambda model: collections.UserDict(net=model), lambda held: held["net"]),
    "namespace": through(lambda model: argparse.Namespace(net=model), lambda held: held.net),
    "computed name": through(lambda model: types.SimpleNamespace(net_0=model), lambda held: getattr(held, f"net_{0}")),
    "slots": through(Slotted, lambda held: held.model),
    "class": through(lambda model: type("Zoo", (), {"net": model}), lambda held: held.net),
    "python module": through(python_module, lambda held: held.net),
    "weak reference": through(weakref.ref, lambda held: held()),
    "import": imported,
    "a WithLoss that it calls": lambda model, loss: functools.partial(Subclass(model, frameworks.load("torch").mse)),
    "backbone": lambda model, loss: WithLoss(lambda x: (model, x), lambda pair, y: loss(*pair, y)),
    "loss_fn": lambda model, loss: WithLoss(lambda x: x, closure(model, loss)),
    "hidden in a layer": hidden_in_a_layer,
    "in a layer's code": in_a_layers_code,
    "decorator": under_a_decorator,
}


def loss_of(net):
    mse, mode = net.framework.mse, net.mode
    return lambda model, x, y: mse(model(x, **mode), y)


def step_of(net, optimizer=None, route=closure, **options):
    return TrainOneStep(route(net.model, loss_of(net)), optimizer or Adam(lr=0.1), net.weights, **options)


def skips_and_resumes(framework, route, path):
    net, other = Net(framework), Net(framework, 1)
    step, resumed = (step_of(each, route=route) for each in (net, other))
    step(DATA, LABEL)
    before = net.statistics()
    assert before[0].all()
    with pytest.warns(NonFiniteWarning):
        step(DATA * np.nan, LABEL)
    assert_identical(net.statistics(), before)
    step.save(path)
    assert resumed.load(path).not_carried == ()
    assert step(*reference.batch(1)) == resumed(*reference.batch(1))
    assert_identical(other.state(), net.state())


def test_statistics_are_put_back_after_a_skip_and_saved(autodiff, tmp_path):
    skips_and_resumes(autodiff, closure, tmp_path / "run")


@pytest.mark.on("torch")
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_a_model(framework, route, tmp_path):
    skips_and_resumes(framework, ROUTES[route], tmp_path / "run")


@pytest.mark.on("torch")
@pytest.mark.parametrize("route", [name for name in ROUTES if name != "hidden in a layer"])
def test_every_route_to_a_model_that_is_not_trained(framework, route):
    net, teacher = Net(framework), Net(framework, 1)
    of_teacher, model, mse = ROUTES[route](teacher.model, loss_of(teacher)), net.model, framework.mse
    step = TrainOneStep(lambda x, y: mse(model(x), y) + of_teacher(x, y), SGD(), net.weights)
    before = teacher.state()
    with pytest.warns(NonFiniteWarning):
        step(DATA * np.nan, LABEL)
    assert_identical(teacher.state(), before)


@pytest.mark.on("torch", "paddle", "jax")
def test_a_model_that_is_an_argument(autodiff, tmp_path):
    net, other = Net(autodiff), Net(autodiff, 1)
    step, resumed = (TrainOneStep(loss_of(each), Adam(lr=0.1), each.weights) for each in (net, other))
    with pytest.warns(NonFiniteWarning):
        step(net.model, DATA * np.nan, LABEL)
    assert not net.statistics()[0].any()
    step(net.model, DATA, LABEL)
    step.save(tmp_path / "run")
    assert resumed.load(tmp_path / "run").not_carried == ()
    assert_identical(other.state(), net.state())
    assert step(net.model, DATA, LABEL) == resumed(other.model, DATA, LABEL)
    assert_identical(other.state(), net.state())


def test_weights_get_their_layouts_and_layers(autodiff):
    results = []
    for is_hidden in (True, False):
        net = Net(autodiff)
        optimizer = Muon(lr=0.1, weight_decay=0.5)
        function = closure(net.model, loss_of(net)) if is_hidden else WithLoss(net.model, autodiff.mse)
        TrainOneStep(function, optimizer, net.weights, compile=False)(DATA, LABEL)
        results.append(net.state())
    assert_identical(*results)


@pytest.mark.on("torch")
def test_no_decay_knows_a_normalisation_of_two_axes(framework):
    norm = framework.library.nn.LayerNorm((2, 2))
    optimizer = AdamW(lr=0.1, weight_decay=1.0, groups=[Group.no_decay()])
    TrainOneStep(lambda x: 0 * norm(x).sum(), optimizer, norm.parameters())(np.ones((1, 2, 2)))
    assert (framework.numpy(norm.weight) == 1).all()


@pytest.mark.on("torch", "paddle", "mindspore")
def test_modes_stay_the_users(autodiff):
    net = Net(autodiff)
    autodiff.set_training(net.model, False)
    step_of(net, compile=False)(DATA, LABEL)
    assert not net.statistics()[0].any()
    assert not autodiff.is_training(net.model)


@pytest.mark.on("torch")
def test_a_teacher_is_saved_but_not_trained_and_is_no_part_of_the_weights_file(framework, tmp_path):
    def build(seed):
        net, teacher = Net(framework, seed), Net(framework, seed + 1)
        other, mse = teacher.model, framework.mse
        return Model(net.model, lambda output, x: mse(output, other(x)), Adam(lr=0.1)), net, teacher

    (model, net, teacher), (resumed, _, new_teacher) = build(0), build(2)
    before = teacher.state()
    model.step(DATA, DATA)
    assert_identical(teacher.state()[:4], before[:4])
    model.step.save(tmp_path / "run")
    model.save_weights(tmp_path / "weights")
    resumed.step.load(tmp_path / "run")
    assert_identical(new_teacher.state(), teacher.state())
    assert b"other#" not in (tmp_path / "weights").read_bytes()
    for name in ("weights", "run"):
        alone = Net(framework, 5)
        assert Model(alone.model).load_weights(tmp_path / name).not_carried == ()
        assert_identical(alone.state(), net.state())


@pytest.mark.on("torch")
def test_a_teacher_that_only_one_side_has_or_that_differs_is_reported(framework, tmp_path):
    def build(teacher):
        model = Net(framework).model
        return TrainOneStep(WithLoss(model, lambda output, y: framework.mse(output, teacher(y))), Adam())

    nn, path = framework.library.nn, tmp_path / "run"
    for saved, loaded in ((nn.Linear(3, 3), abs), (abs, nn.Linear(3, 3)), (nn.Linear(3, 3), nn.Linear(3, 1))):
        build(saved).save(path)
        with pytest.warns(UserWarning, match="Not carried over"):
            assert build(loaded).load(path).not_carried == ("other#1.weight", "other#1.bias")


@pytest.mark.on("torch")
def test_names_follow_the_weights_and_the_code_but_not_the_variables(framework, tmp_path):
    a, b, c, d, z, y, x, w = (Net(framework, seed).model for seed in range(8))
    saved = TrainOneStep(lambda v: (a(v) * b(v) * c(v) * d(v)).mean(), Adam(), [*c.parameters(), *a.parameters()])
    loaded = TrainOneStep(lambda v: (z(v) * y(v) * x(v) * w(v)).mean(), Adam(), [*x.parameters(), *z.parameters()])
    saved(DATA)
    saved.save(tmp_path / "run")
    loaded.load(tmp_path / "run")
    for first, second in ((a, z), (b, y), (c, x), (d, w)):
        assert_identical(first.state_dict().values(), second.state_dict().values())
    tensors = pytest.importorskip("safetensors.numpy").load_file(tmp_path / "run")
    for prefix, model in {"": c, "model#2.": a, "other#1.": b, "other#2.": d}.items():
        assert_identical([tensors[f"buffers/{prefix}1.running_mean"]], [model[1].running_mean])


@pytest.mark.on("torch")
def test_a_model_that_the_code_never_names_is_left_out(framework, tmp_path):
    net = Net(framework)
    trainer = Trainer(net.model, loss_of(net))
    trainer.best_so_far = Net(framework, 1).model
    TrainOneStep(trainer.loss, SGD(), net.weights).save(tmp_path / "run")
    assert b"other#" not in (tmp_path / "run").read_bytes()


@pytest.mark.on("torch")
@pytest.mark.parametrize("place", ["cell", "attribute", "new attribute", "item", "nested item", "appended"])
def test_a_rebound_variable_is_noticed(framework, place):
    net, teacher, settings, table, extras = Net(framework), None, argparse.Namespace(**MANY), {"in": {"a": 0}}, []

    def loss(x, y):
        others = [teacher, settings.one, "two" in settings and settings.two, table.get("a"), table["in"]["a"], *extras]
        return sum(framework.mse(each(x), y) for each in [net.model, *others] if each)

    step = TrainOneStep(loss, SGD(), net.weights)
    for seed in (1, 2):
        step(DATA, LABEL)
        new = Net(framework, seed)
        teacher = new.model if place == "cell" else None
        {
            "cell": id,
            "attribute": functools.partial(setattr, settings, "one"),
            "new attribute": functools.partial(setattr, settings, "two"),
            "item": functools.partial(table.__setitem__, "a"),
            "nested item": functools.partial(table["in"].__setitem__, "a"),
            "appended": extras.append,
        }[place](new.model)
        with pytest.warns(NonFiniteWarning) if seed == 1 else np.errstate():
            step(DATA * np.nan, LABEL)
        assert not new.statistics()[0].any()


@dataclasses.dataclass
class Sample:
    tokens: list
    transform: object = None


def python_calls(action):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.on("torch")
@pytest.mark.parametrize("item", [lambda: {"tokens": [1] * 9}, lambda: Sample([1]), lambda: Sample([1], lambda: 0)])
def test_data_in_a_closure_costs_nothing_for_its_size(framework, item):
    net, backend = Net(framework), unistep.backends._registry.load("torch")

    def search(size):
        data, model = [item() for _ in range(size)], net.model
        return functools.partial(UsedModels, backend, lambda i: model(data[i].transform(data[i].tokens)), ())

    search(200)()
    small, large = search(200), search(20_000)
    assert python_calls(large) < 2 * python_calls(small)
    assert python_calls(large().refresh) < 2 * python_calls(small().refresh)


@pytest.mark.on("torch")
def test_data_that_changes_in_every_call_starts_no_search_and_is_not_kept(framework, monkeypatch):
    net, history, batch, count = Net(framework), [], None, 0
    model, searches, find = net.model, [], UsedModels._find

    def loss(sample):
        nonlocal count
        count += 1
        history.append({"count": count})
        return framework.mse(model(batch["x"]), batch["y"]) * len(sample.tokens)

    step = TrainOneStep(loss, SGD(), net.weights)
    monkeypatch.setattr(UsedModels, "_find", lambda *args: searches.append(count) or find(*args))
    for _ in range(200):
        batch = {"x": framework.tensor(DATA), "y": framework.tensor(LABEL)}
        step(Sample([1], lambda: 0))
    assert searches == [0]  # For the class of the argument.
    held, batch = weakref.ref(batch["x"]), None
    assert held() is None


@pytest.mark.on("torch")
def test_dropping_the_step_frees_the_model_at_once(framework):
    net = Net(framework)
    step, held = step_of(net, ema=0.5), weakref.ref(net.model)
    step(DATA, LABEL)
    gc.disable()
    try:
        del step, net
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.on("tensorflow")
@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize("form", ["function", "adds them itself", "backbone"])
def test_keras_regularizers_count_once_and_a_teachers_not_at_all(framework, form, compile):
    import keras

    net, teacher = (
        keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5))
        for _ in range(2)
    )
    net.build((1, 1))
    teacher.build((1, 1))
    total = framework.sum
    function = {
        "function": lambda x, y: total(net(x) * teacher(y)),
        "adds them itself": lambda x, y: total(net(x) * teacher(y)) + net.losses[0],
        "backbone": WithLoss(lambda x: net(x), lambda output, y: total(output * teacher(y))),
    }[form]
    x, y = np.full((1, 1), 2.0), np.ones((1, 1))
    assert_allclose(WithGrad(function, train_weights=net.trainable_weights)(x, y)[0], 3)
    assert_allclose(TrainOneStep(function, SGD(lr=0.1), net.trainable_weights, compile=compile)(x, y), 2.5)
    assert_allclose(framework.numpy(net.kernel), 0.7, rtol=1e-6)
    if form == "backbone":
        model = Model(function, optimizer=SGD(), train_weights=net.trainable_weights)
        assert_allclose(model.eval([(x, y)])["loss"], 2 * 0.7 + 0.5 * 0.7**2, rtol=1e-6)


@pytest.mark.across
@pytest.mark.filterwarnings("ignore:The run will not go on exactly")
def test_a_functions_model_is_carried_to_another_framework(tmp_path):
    net, other = Net(frameworks.load("torch")), Net(frameworks.load("paddle"), 1)
    step, resumed = step_of(net, ema=0.5), step_of(other, ema=0.5)
    for number in range(2):
        step(*reference.batch(number))
    step.save(tmp_path / "run")
    resumed.load(tmp_path / "run")
    assert_identical(other.state(), net.state())
    with step.averaged_weights(), resumed.averaged_weights():
        assert_identical(other.state(), net.state())
