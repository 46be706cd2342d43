import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from unistep import InvalidValueError, TrainOneStep
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, AdamW, Group, Momentum


def zeros(framework, *names):
    return {name: framework.weight([0]) for name in names}


def update(framework, optimizer, weights, value=1):
    """One update with equal gradients. Gives the weights' first elements."""
    optimizer.apply_gradients([(framework.tensor(np.full(w.shape, value)), w) for w in weights.values()])
    return [framework.numpy(weight).ravel()[0] for weight in weights.values()]


def test_globs_predicates_and_lists_and_their_composition(framework, engine):
    weights = zeros(framework, "head.w", "head.b", "body.b", "body.w", "other")
    groups = [
        Group("head.*", lr=2),
        Group(lambda name, weight: name.endswith(".b"), lr_scale=4),
        Group([weights["body.w"], weights["body.b"]], lr=lambda count: 4 + count, lr_scale=2),
    ]
    optimizer = SGD(lr=1, groups=groups, engine=engine).bind(weights)
    assert update(framework, optimizer, weights) == [-2, -8, -32, -8, -1]
    optimizer.lr = 0.5
    assert update(framework, optimizer, weights) == [-4, -16, -72, -18, -1.5]


def test_a_group_can_change_the_formula_and_its_state(framework, engine):
    weights = zeros(framework, "a", "b")
    optimizer = SGD(lr=1, groups=[Group("b", momentum=0.5, nesterov=True)], engine=engine).bind(weights)
    assert update(framework, optimizer, weights) == [-1, -1.5]
    assert [list(entry["state"]) for entry in optimizer.state_dict()["weights"].values()] == [[], ["velocity"]]


def test_no_decay_on_biases_and_norms_and_a_layer_as_a_group(autodiff):
    layers = [autodiff.dense([[1]], [1]), autodiff.batch_norm(1), autodiff.dense([[1]], [1])]
    model = autodiff.sequential(*layers)
    optimizer = AdamW(lr=1, weight_decay=0.5, groups=[Group.no_decay(), Group(layers[2], lr_scale=0.5)]).bind(model)
    assert update(autodiff, optimizer, unistep.named_weights(model), 0) == [0.5, 1, 1, 0, 0.75, 1]


@pytest.mark.on("torch")
def test_no_decay_knows_a_norm_with_two_axes(framework):
    norm = framework.library.nn.LayerNorm((2, 2))
    optimizer = AdamW(lr=1, groups=[Group.no_decay()]).bind(norm)
    assert update(framework, optimizer, unistep.named_weights(norm), 0) == [1, 0]


def test_freezing_and_thawing_during_a_run(framework, engine):
    weights, group = zeros(framework, "a", "b"), Group("b")
    optimizer = Momentum(lr=1, momentum=0.5, groups=[group], engine=engine).bind(weights)
    assert update(framework, optimizer, weights) == [-1, -1]
    group.frozen = True
    assert update(framework, optimizer, weights) == [-2.5, -1]
    assert list(optimizer.engines()) == ["a"]
    group.frozen, group.momentum = False, 0.25
    assert update(framework, optimizer, weights) == [-4.25, -2.25]


def test_a_frozen_gradient_is_outside_the_norm_and_the_guard(framework, engine):
    a, b = zeros(framework, "a", "b").values()
    optimizer = SGD(lr=1, grad_clip=ClipByGlobalNorm(1), groups=[Group([b], frozen=True)], engine=engine)
    assert optimizer.apply_gradients([(framework.tensor([2]), a), (framework.tensor([np.inf]), b)]).grad_norm == 2
    assert (framework.numpy(a), framework.numpy(b)) == (-1, 0)


def test_a_weight_that_arrives_late(autodiff):
    def forward(self, x):
        return autodiff.sum(self.early * x) + (
            autodiff.sum(self.holder.late * x) if hasattr(self.holder, "late") else 0
        )

    holder = autodiff.module(None)
    model = autodiff.module(forward, early=autodiff.weight([0]), holder=holder)
    with pytest.raises(InvalidValueError, match=r"selects no weight.*early.*optional=True"):
        TrainOneStep(model, SGD(groups=[Group("*.late", lr=10)]))
    step = TrainOneStep(model, unistep.optimizers.Adam(lr=1, groups=[Group("*.late", lr=10, optional=True)]))
    step(np.ones(1))
    if autodiff.name == "tensorflow":
        holder._tracker.unlock()  # Keras does not let a built layer gain a weight.
    holder.late = autodiff.weight([0])
    step(np.ones(1))
    assert_allclose([autodiff.numpy(model.early), autodiff.numpy(holder.late)], [[-2], [-10]], rtol=1e-6)


@pytest.mark.on("torch")
def test_a_replaced_layer_starts_afresh_under_its_name(framework):
    model = framework.sequential(framework.dense([[0]], [0]))
    step = TrainOneStep(unistep.WithLoss(model, lambda output, _: output.sum()), Momentum(lr=1))
    step(np.ones((1, 1)), None)
    model[0] = framework.dense([[0]], [0])
    step(np.ones((1, 1)), None)
    assert list(step.optimizer.state_dict()["weights"]) == ["0.weight", "0.bias"]
    assert_array_equal(framework.dense_arrays(model[0])[1], -1)


def test_two_models_under_one_optimizer_keep_their_own_state(autodiff):
    optimizer = Momentum(lr=1, momentum=1)
    models = [autodiff.module(lambda self, x: autodiff.sum(self.w * x), w=autodiff.weight([0])) for _ in range(2)]
    steps = [TrainOneStep(model, optimizer) for model in models]
    for _ in range(2):
        steps[0](np.ones(1))
        steps[1](np.full(1, 10.0))
    assert [autodiff.numpy(model.w) for model in models] == [-3, -30]
    assert list(optimizer.engines()) == ["w", "w#2"]


WEIGHTS = {"a": np.zeros(1), "b": np.zeros(1)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(groups=[Group("c")]).bind(WEIGHTS), "selects no weight. The weights are: a, b"),
        (lambda: SGD(groups=[Group("*", lr=1), Group("a", lr=2)]).bind(WEIGHTS), "no effect.*sets lr too.*move this"),
        (lambda: SGD(groups=[Group("*")]).apply_gradients([(np.ones(1), WEIGHTS["a"])]), "optimizer.bind"),
        (lambda: SGD(groups=[Group([np.ones(1)])]).apply_gradients([(np.ones(1), WEIGHTS["a"])]), "selects no"),
        (lambda: SGD(groups=[Group("a", momentun=1)]), "Did you mean momentum?"),
        (lambda: SGD(groups=[Group("a", engine="ops")]), "cannot override 'engine'"),
        (lambda: SGD(groups=[Group("a", momentum=-1)]), r"Group\('a', momentum=-1\).*at least 0"),
        (lambda: SGD(groups=[Group("a", nesterov=True)]), "need a momentum"),
        (lambda: SGD(groups=[Group([1.0])]).bind(WEIGHTS), "must be a numpy tensor"),
        (lambda: SGD(groups=[Group(["a", "bb"])]).bind(WEIGHTS), "'bb' selects no weight"),
        (lambda: SGD(transforms=[unistep.transforms.WeightDecay(1)], groups=[Group.no_decay()]), "would still decay"),
        (lambda: Group(iter([])), "used up"),
        (lambda: Group(3), "a glob, a predicate"),
        (lambda: Group("a", lr_scale=-1), "at least 0"),
        (lambda: Group("a", frozen=1), "True or False"),
        (lambda: setattr(Group("a"), "select", "b"), "selection is fixed"),
    ],
)
def test_bad_groups(make, message):
    with pytest.raises(unistep.UnistepError, match=message):
        make()
    assert WEIGHTS == {"a": 0, "b": 0}


def test_a_bad_change_to_a_group_stops_every_update_until_it_is_mended():
    weight, group = np.zeros(1), Group(lambda name, weight: True, weight_decay=0.0)
    optimizer = SGD(lr=1, groups=[group])
    optimizer.apply_gradients([(np.ones(1), weight)])
    group.weight_decay = -1.0
    for _ in range(2):
        with pytest.raises(InvalidValueError, match="weight_decay must be at least 0"):
            optimizer.apply_gradients([(np.ones(1), weight)])
    group.weight_decay = 0.0
    optimizer.apply_gradients([(np.ones(1), weight)])
    assert weight == -2


def two_weights(framework):
    parts = {name: framework.module(None, w=framework.weight([0])) for name in ("body", "head")}
    return framework.module(lambda self, x: framework.sum((self.body.w + self.head.w) * x), **parts)


def test_globs_reach_the_second_model_under_an_optimizer(autodiff):
    optimizer = SGD(lr=1, groups=[Group("body.w", frozen=True)])
    for model in [two_weights(autodiff), two_weights(autodiff)]:
        TrainOneStep(model, optimizer)(np.ones(1))
        assert (autodiff.numpy(model.body.w), autodiff.numpy(model.head.w)) == (0, -1)


@pytest.mark.parametrize("by_layer", [False, True])
def test_a_groups_layer_can_be_frozen_in_the_framework_across_a_resume(autodiff, by_layer):
    def make():
        return TrainOneStep(model, SGD(lr=1, groups=[Group(model.body if by_layer else "body.*", momentum=0.5)]))

    model = two_weights(autodiff)
    first = make()
    first(np.ones(1))
    autodiff.set_trainable(model.body.w, False)
    first(np.ones(1))
    second = make()
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second(np.ones(1))
    assert list(second.optimizer.engines()) == ["head.w"]
    autodiff.set_trainable(model.body.w, True)
    second(np.ones(1))
    assert (autodiff.numpy(model.body.w), autodiff.numpy(model.head.w)) == (-2.5, -4)


@pytest.mark.on("torch")
def test_names_follow_a_model_that_grows_or_is_wrapped(framework):
    model, optimizer = framework.sequential(framework.dense([[0]], [0])), Momentum()
    TrainOneStep(unistep.WithLoss(model, framework.mse), optimizer)(np.ones((1, 1)), np.ones((1, 1)))
    model.insert(0, framework.dense([[0]], [0]))
    for net, prefix in ((model, ""), (framework.module(None, body=model), "body.")):
        steps = {name: saved["step"] for name, saved in optimizer.bind(net).state_dict()["weights"].items()}
        assert steps == {f"{prefix}{layer}.{name}": layer for layer in (0, 1) for name in ("weight", "bias")}
