"""Every group that selects a weight applies to it, under any of the weight's names."""

import fnmatch
import html.parser
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import unistep
from unistep import InvalidValueError, TrainOneStep, WithLoss
from unistep.optimizers import SGD, AdamW, Group


def update(framework, optimizer, weights, value=1):
    optimizer.apply_gradients([(framework.tensor(np.full(w.shape, value)), w) for w in weights.values()])
    return [framework.numpy(weight).ravel()[0] for weight in weights.values()]


def ones(framework):
    return framework.dense([[1]], [1])


@pytest.mark.on("torch", "tensorflow", "paddle", "mindspore", "jax")
def test_a_slower_layers_bias_does_not_decay(autodiff, engine):
    model = autodiff.sequential(ones(autodiff), ones(autodiff))
    groups = [Group("0.*", lr_scale=0.1), Group.no_decay()]
    optimizer = AdamW(lr=1, weight_decay=0.5, groups=groups, engine=engine).bind(model)
    assert_allclose(update(autodiff, optimizer, unistep.named_weights(model), 0), [0.95, 1, 0.5, 1])


NAMES = ("a.w", "a.b", "ab.w", "b.w", "b.b")
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.sampled_from([0.25, 0.5]),
        "lr_scale": st.sampled_from([0.0, 0.5, 3.0]),
        "weight_decay": st.sampled_from([0.0, 0.125]),
        "momentum": st.sampled_from([0.0, 0.5]),
        "frozen": st.booleans(),
    },
)


@given(st.lists(st.tuples(st.sampled_from(["*", "a*", "a.*", "*.b", "b.w", "?.w", "[b]*"]), SETTINGS), max_size=5))
def test_the_first_to_set_a_setting_wins_and_scales_multiply(chosen):
    weights = {name: np.ones(1) for name in NAMES}
    optimizer = SGD(lr=1, weight_decay=0.25, groups=[Group(glob, optional=True, **own) for glob, own in chosen])
    optimizer.bind(weights)
    for _ in range(2):
        optimizer.apply_gradients([(np.ones(1), weight) for weight in weights.values()])
    for name, weight in weights.items():
        matching = [own for glob, own in chosen if fnmatch.fnmatch(name, glob)]
        wanted = {"lr": 1, "weight_decay": 0.25, "momentum": 0, "frozen": False}
        for own in reversed(matching):
            wanted |= own
        wanted["lr_scale"] = math.prod(own.get("lr_scale", 1) for own in matching)
        wanted["lr"] *= wanted["lr_scale"]
        expected, velocity = 1.0, 0.0
        for _ in range(0 if wanted["frozen"] else 2):
            velocity = wanted["momentum"] * velocity + 1 + wanted["weight_decay"] * expected
            expected -= wanted["lr"] * velocity
        assert_allclose(weight, expected)
        assert {key: optimizer.describe()[name][key] for key in wanted} == wanted


def test_a_group_may_need_another_to_be_valid():
    weights, groups = {"a": np.zeros(1), "b": np.zeros(1)}, [Group("a", momentum=0.5), Group("*", nesterov=True)]
    with pytest.raises(InvalidValueError, match=r"Group\('\*', nesterov=True\).*need a momentum"):
        SGD(groups=groups).bind(weights)
    optimizer = SGD(lr=1, groups=groups).bind({"a": weights["a"]})
    optimizer.apply_gradients([(np.ones(1), weights["a"])])
    assert weights["a"] == -1.5


def test_a_change_reaches_every_combination_and_may_overrule_a_group():
    weights, first = {"a": np.zeros(1), "b": np.zeros(1)}, Group("*")
    optimizer = SGD(lr=1, groups=[first, Group("a", lr=2)]).bind(weights)
    pairs = [(np.ones(1), weight) for weight in weights.values()]
    for name, value, expected in (("lr_scale", 2, [-4, -2]), ("lr", 0.5, [-5, -3]), ("frozen", True, [-5, -3])):
        setattr(first, name, value)
        optimizer.apply_gradients(pairs)
        assert [weight[0] for weight in weights.values()] == expected


def test_state_that_was_saved_for_the_first_group_alone_still_loads():
    def saved(position, state):
        return {"position": position, "step": 1, "state": state, "backend": "numpy", "axes": [0]}

    state = {"version": 1, "optimizer": "SGD", "step_count": 1, "skip_count": 0, "schedules": {}}
    state["changed"] = {"groups.0": {"frozen": False}}
    state["weights"] = {"a": saved(0, {}), "b": saved(1, {"velocity": np.full(1, 4.0)})}
    weights = {"a": np.zeros(1), "b": np.zeros(1)}
    optimizer = SGD(lr=1, groups=[Group("a", lr_scale=2, frozen=True), Group("*", momentum=0.5)]).bind(weights)
    optimizer.load_state_dict(state)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.apply_gradients([(np.ones(1), weight) for weight in weights.values()])
    assert weights == {"a": -2, "b": -3}
    with pytest.raises(InvalidValueError, match="this optimizer keeps"):
        SGD(groups=[Group("*", momentum=0.5, frozen=True)]).bind(weights).load_state_dict(state)


@pytest.mark.on("torch", "tensorflow", "paddle", "mindspore", "jax")
@pytest.mark.parametrize(
    "select", ["head.w", "again.inner.*", lambda name, _: name.startswith("head")], ids=["tied", "shared", "predicate"]
)
def test_a_weight_answers_to_all_of_its_names(autodiff, select):
    tied, other = autodiff.weight([0]), autodiff.weight([0])
    body = autodiff.module(None, inner=autodiff.module(None, w=tied))
    model = autodiff.module(None, body=body, again=body, head=autodiff.module(None, w=tied, b=other))
    optimizer = SGD(lr=1, groups=[Group("head.b", frozen=False), Group(select, frozen=True)]).bind(model)
    assert update(autodiff, optimizer, {"tied": tied, "other": other}) == [0, -1]
    ((name, row),) = ((name, row) for name, row in optimizer.describe().items() if row["frozen"])
    assert {name, *row["aliases"]} == {"body.inner.w", "again.inner.w", "head.w"}


def test_a_dict_can_give_a_weight_two_names():
    weight = np.zeros(1)
    SGD(lr=1, groups=[Group("b", lr_scale=2)]).bind({"a": weight, "b": weight}).apply_gradients([(np.ones(1), weight)])
    assert weight == -2


@pytest.mark.on("torch")
def test_a_language_models_tied_head_can_be_frozen(framework):
    import transformers

    config = transformers.GPT2Config(vocab_size=16, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model, tokens = transformers.GPT2LMHeadModel(config), np.arange(4)[None]
    before = [framework.numpy(each.weight) for each in (model.lm_head, model.transformer.wpe)]
    loss = WithLoss(model, lambda output, _: output.logits.square().mean())
    TrainOneStep(loss, AdamW(groups=[Group("lm_head.*", frozen=True)]))(tokens, None)
    assert (framework.numpy(model.lm_head.weight) == before[0]).all()
    assert (framework.numpy(model.transformer.wpe.weight) != before[1]).all()


@pytest.mark.on("torch")
def test_layers_that_hold_one_another_are_named_in_bounded_time(framework):
    layers = [framework.module(None, w=framework.weight([0])) for _ in range(12)]
    for layer in layers:
        for index, other in enumerate(layers):
            layer.add_module(f"to{index}", other)
    described = SGD(groups=[Group("to11.w", lr=1)]).bind(layers[0]).describe()
    assert sum(row["lr"] == 1 for row in described.values()) == 1


@pytest.mark.on("torch")
def test_from_native_keeps_a_tied_weight_out_of_its_other_layers_group(framework):
    from unistep.porting import from_native

    first, second = ones(framework), ones(framework)
    second.weight = first.weight
    model = framework.sequential(first, second)
    groups = [{"params": first.parameters()}, {"params": [second.bias], "lr": 0.5}]
    optimizer = from_native(framework.library.optim.SGD(groups, lr=1), model)
    assert update(framework, optimizer, unistep.named_weights(model)) == [0, 0, 0.5]


@pytest.mark.on("jax")
def test_groups_compose_under_as_optax(framework):
    from flax import nnx

    from unistep.backends.jax import as_optax

    shared = ones(framework)
    model = framework.module(None, a=shared, b=shared, c=ones(framework))
    groups = [Group("b.*", lr_scale=0.1), Group.no_decay(), Group("*", lr=lambda count: 0.5 + count, lr_scale=2)]
    transformation, params = as_optax(AdamW(weight_decay=0.5, groups=groups), model), nnx.state(model)
    zeros = nnx.map_state(lambda _, leaf: leaf.replace(leaf[...] * 0), params)
    changes, _ = transformation.update(zeros, transformation.init(params), params)
    found = [changes[layer][name][...].item() for layer in "ac" for name in ("kernel", "bias")]
    assert_allclose(found, [-0.05, 0, -0.5, 0], rtol=1e-6)


def test_the_description_is_a_table():
    weights = {"body.w": np.zeros((2, 3)), "body.b": np.zeros(2), "head": np.zeros((1, 2))}
    groups = [Group("body.*", lr_scale=0.1), Group.no_decay(), Group("head", momentum=0.5, frozen=True)]
    optimizer = SGD(lr=lambda count: 0.5, weight_decay=0.25, groups=groups)
    with pytest.raises(InvalidValueError, match="bind"):
        optimizer.describe()
    caption, *table = str(optimizer.bind(weights).describe()).splitlines()
    assert caption.startswith("SGD(")
    assert "nesterov=False" in caption
    assert table == [
        "weight  shape   groups  frozen  lr    lr_scale  momentum  weight_decay",
        "body.w  (2, 3)  0       False   0.05  0.1       0         0.25",
        "body.b  (2,)    0, 1    False   0.05  0.1       0         0",
        "head    (1, 2)  2       True    0.5   1         0.5       0.25",
    ]


def test_names_stay_text_in_a_description():
    names = ["[red]a[/red]", "<script>b</script>", "c\x1b[2J\nd"]
    description = SGD().bind({name: np.zeros(1) for name in names}).describe()
    assert list(description) == names
    shown = [*names[:2], r"c\x1b[2J\nd"]
    assert [line.split()[0] for line in repr(description).splitlines()[2:]] == shown
    texts, parser = [], html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.feed(description._repr_html_())
    assert set(shown) <= set(texts)
