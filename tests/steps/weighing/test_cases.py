"""What a batch counts for, with values from the frameworks' own loops or worked by hand."""

import copy
import dataclasses
import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unistep
from tests.steps import small
from tests.steps.small import rows
from unistep import Model, TrainOneStep, WithLoss
from unistep.optimizers import SGD


def after_torchs_own_step(net, loss):
    import torch

    twin = copy.deepcopy(net)
    optimizer = torch.optim.SGD(twin.parameters(), lr=1.0)
    loss(twin).backward()
    optimizer.step()
    return twin


def assert_same_modules(found, expected):
    for one, other in zip(found.parameters(), expected.parameters(), strict=True):
        assert_allclose(one.detach(), other.detach(), atol=2e-6)


def scalar_step(framework, loss, **options):
    weight = framework.weight([0.0])
    return TrainOneStep(lambda *batch: loss(weight, *batch), SGD(1.0), [weight], accumulate=2, **options), weight


@pytest.mark.on("torch")
@pytest.mark.parametrize("options", [{}, {"weight": [1.0, 2.0, 5.0]}, {"reduction": "sum"}])
def test_a_padded_cross_entropy(framework, options):
    torch = framework.library
    loss_fn = torch.nn.CrossEntropyLoss(**{k: torch.tensor(v) if k == "weight" else v for k, v in options.items()})
    net, data, label = torch.nn.Linear(2, 3), torch.randn(8, 2), torch.tensor([0, -100, -100, -100, 1, 2, 1, 0])
    expected = after_torchs_own_step(net, lambda twin: loss_fn(twin(data), label))
    step = TrainOneStep(WithLoss(net, loss_fn), SGD(1.0), accumulate=3)
    step(data[:4], label[:4])
    step(data[:2], torch.tensor([-100, -100]))
    step(data[4:], label[4:])
    assert_same_modules(net, expected)


def language_model(kind):
    import transformers

    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, **quiet)
        )
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=16, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.on("torch")
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("form", ["keywords", "mapping", "tuple result"])
def test_a_step_takes_a_transformers_model_and_counts_its_tokens(framework, kind, form):
    import transformers

    net, ids = language_model(kind), framework.library.randint(1, 16, (3, 6))
    labels = ids.clone()
    labels[0, 2:] = labels[1, :1] = -100
    outputs = []
    expected = after_torchs_own_step(net, lambda m: outputs.append(m(input_ids=ids, labels=labels)) or outputs[0].loss)
    parts = [{"input_ids": ids[each], "labels": labels[each]} for each in (slice(1), slice(1, 3))]
    assert_allclose(Model(net).eval(parts)["loss"], outputs[0].loss.item(), rtol=1e-6)
    step = TrainOneStep(net, SGD(1.0), accumulate=2, has_aux=True)
    for part in parts:
        more = {"return_dict": False} if form == "tuple result" else {}
        _, logits = step(transformers.BatchEncoding(part)) if form == "mapping" else step(**part, **more)
    assert_allclose(logits, outputs[0].logits[1:].detach(), atol=1e-5)
    assert_same_modules(net, expected)


@pytest.mark.on("torch")
def test_a_transformers_model_without_labels_says_so(framework):
    with pytest.raises(unistep.InvalidTypeError, match="only if the batch has labels"):
        TrainOneStep(language_model("gpt2"), SGD())(input_ids=np.ones((1, 3), int))


def test_batches_of_graphs_count_by_their_graphs(autodiff):
    def forward(self, nodes, labels):
        return autodiff.mean((autodiff.sum(nodes) * self.w - labels) ** 2)

    batches = [{"nodes": np.ones((count, 1)), "labels": np.full(2, error)} for count, error in ((18, 2.0), (2, 0.0))]
    model = Model(autodiff.module(forward, w=autodiff.weight([0.0])), optimizer=SGD(0.0))
    assert model.eval(batches) == {"loss": 2}
    assert model.train(1, batches, verbose=False)["loss"] == [2]


class Mean:
    """A NumPy model, whose operations cannot be watched."""

    def __init__(self):
        self.trainable_weights = [np.zeros(1)]

    def __call__(self, labels, **rest):
        return np.mean(labels), [np.mean(labels, keepdims=True).ravel()]


@pytest.mark.parametrize(
    "batches",
    [
        [{"nodes": np.ones((18, 1)), "labels": np.ones(2)}, {"nodes": np.ones((2, 1)), "labels": np.ones(2)}],
        [{"labels": np.ones((5, 2))}, {"labels": np.ones((5, 3))}],
        [{"labels": np.array([1, -100])}, {"labels": np.array([1, 1])}],
        [{"labels": np.ones(2), "mask": np.array([1.0, 0.0])}, {"labels": np.ones(2), "mask": np.ones(2)}],
    ],
)
def test_where_nothing_tells_and_the_arrays_disagree_it_raises(batches):
    step = TrainOneStep(Mean(), SGD(), accumulate=2)
    step(**batches[0])
    with pytest.raises(unistep.InvalidValueError, match=r"does not tell.*batch_weight"):
        step(**batches[1])
    with pytest.raises(unistep.InvalidValueError, match="batch_weight"):
        Model(Mean()).eval(batches)
    assert np.isfinite(Model(Mean(), batch_weight=lambda labels, **_: labels.size).eval(batches)["loss"])


def test_a_dataclass_counts_as_a_tuple_does(framework):
    @dataclasses.dataclass
    class Batch:
        name: str
        values: object

    inner, weight = small.linear(framework, SGD())
    step = TrainOneStep(lambda batch: inner.net_with_loss(batch.values), SGD(1.0), [weight], accumulate=2)
    step(Batch("nine", rows(*[0] * 9)))
    step(Batch("one", rows(10)))
    assert_allclose(framework.numpy(weight), -1, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, -10), ({"loss_reduction": "mean"}, -5.5), ({"batch_weight": lambda values: 1}, -5)],
)
def test_an_explicit_argument_wins(autodiff, options, expected):
    step, weight = scalar_step(autodiff, lambda w, values: autodiff.sum(values * w), compile=False, **options)
    step(rows(4))
    step(rows(1, 2, 3))
    assert autodiff.numpy(weight) == expected


def test_a_penalty_on_the_weights_suits_a_mean_and_not_a_sum(autodiff):
    def with_penalty(reduce):
        return scalar_step(autodiff, lambda w, x: reduce(x * w) + autodiff.sum((w - 1) ** 2), compile=False)

    (step, weight), (summed, _) = with_penalty(autodiff.mean), with_penalty(autodiff.sum)
    step(rows(4))
    step(rows(0, 0, 0))
    assert autodiff.numpy(weight) == 1
    summed(rows(4))
    with pytest.raises(unistep.InvalidValueError, match="each batch would count it"):
        summed(rows(4))


def test_a_ratio_of_sums_that_both_depend_on_the_weights_has_a_figure_and_no_update(autodiff):
    def forward(self, values):
        return autodiff.sum(values * values * self.w) / autodiff.sum(values + self.w)

    net, batches = autodiff.module(forward, w=autodiff.weight([1.0])), [rows(1), rows(2, 3)]
    assert_allclose(Model(net).eval(batches)["loss"], 14 / 9, rtol=1e-6)
    with pytest.raises(unistep.InvalidValueError, match="depends on the weights"):
        Model(net, optimizer=SGD(), accumulate=2, compile=False).train(1, batches, verbose=False)


def test_the_training_figure_of_a_root_is_the_mean_of_its_batches(autodiff):
    net = autodiff.module(lambda self, values: autodiff.mean(values * self.w) ** 0.5, w=autodiff.weight([1.0]))
    model, batches = Model(net, optimizer=SGD(0.0), compile=False), [rows(25), rows(1, 1, 1)]
    assert_allclose(model.train(1, batches, verbose=False)["loss"], [2])
    with pytest.raises(unistep.InvalidValueError, match="such as a root"):
        model.train(1, batches * 5, batches, verbose=False)
    assert model.optimizer.step_count == 2 + 2


@pytest.mark.on("torch")
def test_penalties_that_compare_the_weights_with_fixed_tensors(framework):
    torch = framework.library
    net, data, start = torch.nn.Linear(2, 3), torch.randn(5, 2), torch.randn(3, 2)

    def loss(net, data):
        apart = (net.weight @ net.weight.T - torch.eye(3)).pow(2).sum()
        return net(data).mean() + apart + torch.nn.functional.mse_loss(net.weight, start, reduction="sum")

    expected = after_torchs_own_step(net, lambda twin: loss(twin, data) / 8)
    step = TrainOneStep(lambda data: loss(net, data) / 8, SGD(1.0), net.parameters(), accumulate=2)
    step(data[:1])
    step(data[1:])
    assert_same_modules(net, expected)


def test_a_batch_that_meets_no_other_may_have_any_loss(autodiff):
    step, weight = scalar_step(autodiff, lambda w, values: autodiff.mean((values + w) ** 2) ** 0.5, compile=False)
    step(rows(3))
    step.flush()
    assert_allclose(autodiff.numpy(weight), -1, rtol=1e-6)


@pytest.mark.on("torch", "paddle", "mindspore")
def test_a_functions_metric_counts_items_and_not_class_weights(framework):
    nn, weight = importlib.import_module(f"{framework.name}.nn"), framework.tensor([1, 9])
    net = framework.dense(np.eye(2), np.zeros(2))
    kind = "int32" if framework.name == "mindspore" else "int64"
    batches = [(np.float32([[1, 0], [1, 0]]), np.array(label, kind)) for label in ([0, 0], [1, -100])]

    def right(output, label):
        output, label = unistep.to_numpy(output), unistep.to_numpy(label)
        return (output.argmax(1) == label)[label != -100].mean()

    assert_allclose(Model(net, nn.CrossEntropyLoss(weight), metrics=right).eval(batches)["right"], 2 / 3)


@pytest.mark.on("tensorflow")
def test_a_keras_mask_and_a_regularizer(framework):
    import keras

    def make(reduction):
        keras.utils.set_random_seed(0)
        table = keras.layers.Embedding(5, 2, mask_zero=True, embeddings_regularizer="l2")
        net = keras.Sequential([keras.Input((3,), dtype="int32"), table, keras.layers.Dense(1)])
        return net, keras.losses.MeanSquaredError(reduction=reduction)

    ids, label = np.int32([[1, 0, 0], [2, 3, 0], [4, 1, 2]]), np.ones((3, 3, 1), "float32")
    for reduction in ("sum_over_batch_size", "sum"):
        (net, loss), (twin, _) = make(reduction), make(reduction)
        twin.compile(keras.optimizers.SGD(1.0), loss, run_eagerly=True)
        value = twin.train_on_batch(ids, label)
        model, parts = Model(net, loss, SGD(1.0), accumulate=2), [(ids[:1], label[:1]), (ids[1:], label[1:])]
        assert_allclose(model.eval(parts)["loss"], value, rtol=1e-6)
        model.train(1, parts, verbose=False)
        assert model.step.compilation.compiled
        for found, expected in zip(net.get_weights(), twin.get_weights(), strict=True):
            assert_allclose(found, expected, atol=1e-5)


def test_an_open_window_keeps_its_counts_through_a_checkpoint(autodiff, tmp_path):
    def make():
        return scalar_step(autodiff, lambda w, x, mask: autodiff.sum(x * mask * w) / autodiff.sum(mask), compile=False)

    (step, _), (resumed, weight) = make(), make()
    step(rows(8, 99), rows(1, 0))
    step.save(tmp_path / "run")
    resumed.load(tmp_path / "run")
    resumed(rows(0, 0, 0), rows(1, 1, 1))
    assert autodiff.numpy(weight) == -2


@pytest.mark.on("torch")
def test_a_run_from_a_file_that_counted_rows_finishes_its_window_and_its_epoch_by_rows(framework, request):
    net = framework.dense(np.ones((2, 1)), np.zeros(2))
    batches = [(rows(*values), np.zeros((len(values), 2))) for values in ([4], [0, 0, 0])]
    model = Model(net, framework.library.nn.MSELoss(), SGD(0.25), accumulate=2)
    history = model.train(1, batches, resume=request.path.with_name("mid_window_version_1.safetensors"), verbose=False)
    assert history["loss"] == [4]
    assert framework.dense_arrays(net)[0].tolist() == [[0], [0]]
