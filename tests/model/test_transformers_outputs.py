"""Metrics, predictions and losses on the outputs of transformers' models."""

import dataclasses

import numpy as np
import pytest

from unistep import InvalidTypeError, InvalidValueError, Model, TrainOneStep, WithLoss, to_numpy
from unistep.metrics import Accuracy
from unistep.optimizers import SGD

pytestmark = pytest.mark.on("torch")

RANDOM = np.random.default_rng(0)
IDS, TARGETS = RANDOM.integers(3, 11, (8, 7)), RANDOM.integers(3, 11, (8, 5))
REAL = np.arange(7) < np.array([3, 4, 4, 7, 6, 7, 5, 7])[:, None]
PADDED = np.where(REAL, IDS, -100)
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
QUIET_BERT = BERT | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BART = {"d_model": 16, "dropout": 0.0, "max_position_embeddings": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
SETTINGS = {
    "GPT2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "Llama": BERT | {"tie_word_embeddings": True},
    "Mixtral": BERT | {"num_key_value_heads": 2, "num_local_experts": 2, "output_router_logits": True},
    "Bert": QUIET_BERT,
    "Bart": BART,
    "T5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0},
}


@pytest.fixture
def torch(framework):
    return framework.library


@pytest.fixture
def make(torch):
    import transformers

    def made(name, **settings):
        torch.manual_seed(0)
        kind, family = getattr(transformers, name), next(key for key in SETTINGS if name.startswith(key))
        tokens = {"vocab_size": 11, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        tokens |= {"decoder_start_token_id": 0} if family == "T5" else {}
        return kind(kind.config_class(**SETTINGS[family], **tokens, **settings))

    return made


def batches(labels, cuts=(3,), ids=IDS):
    parts = np.split(np.arange(8), cuts)
    return [{"input_ids": ids[rows], "attention_mask": REAL[rows] * 1, "labels": labels[rows]} for rows in parts]


def own_logits(torch, net, batch):
    with torch.no_grad():
        return net(**{name: torch.tensor(array) for name, array in batch.items()}).logits.numpy()


def accuracy(logits, labels, shifted):
    logits, labels = (logits[:, :-1], labels[:, 1:]) if shifted else (logits, labels)
    return (logits.argmax(-1) == labels)[labels != -100].mean()


def logged(net, data, loss_fn=None, metric=None):
    (row,) = Model(net, loss_fn, SGD(0.0), {"m": metric or Accuracy()}).train(1, data, data, verbose=False).rows
    return [row["m"], row["val_m"]]


@pytest.mark.parametrize(
    ("name", "settings", "labels", "shifted"),
    [
        ("GPT2LMHeadModel", {}, PADDED, True),
        ("LlamaForCausalLM", {}, PADDED, True),
        ("MixtralForCausalLM", {"tie_word_embeddings": True}, PADDED, True),  # Its loss has a router's term.
        ("BertLMHeadModel", {"is_decoder": True}, PADDED, True),
        ("BartForCausalLM", {}, PADDED, False),  # It takes labels that are shifted already.
        ("BertForMaskedLM", {}, PADDED, False),
        ("T5ForConditionalGeneration", {}, TARGETS, False),
        ("BartForConditionalGeneration", {}, TARGETS, False),
        ("GPT2ForTokenClassification", {"num_labels": 11, "classifier_dropout": 0.0}, PADDED, False),
        ("LlamaForSequenceClassification", {"num_labels": 3}, IDS[:, 0] % 3, None),
    ],
)
def test_accuracy_scores_what_the_models_loss_does(torch, make, name, settings, labels, shifted):
    net = make(name, **settings)
    logits = own_logits(torch, net, batches(labels, ())[0])
    expected = accuracy(logits, labels, shifted)
    assert shifted is None or expected != accuracy(logits, labels, not shifted)
    assert logged(net, batches(labels, (1, 3))) == pytest.approx([expected] * 2)


@pytest.mark.parametrize(("name", "shifted"), [("GPT2LMHeadModel", True), ("BertForMaskedLM", False)])
def test_a_loss_of_few_digits_leaves_the_choice_to_the_model(torch, make, name, shifted):
    net = make(name).to(torch.bfloat16)
    with torch.no_grad():
        logits = to_numpy(net(torch.tensor(IDS)).logits)
    found = Model(net, metrics=Accuracy()).eval([{"input_ids": IDS, "labels": IDS}])
    assert found["accuracy"] == pytest.approx(accuracy(logits, IDS, shifted))


def wrappers(torch, net):
    class Adapted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base_model = net

        def forward(self, input_ids=None, attention_mask=None, labels=None, **more):
            return self.base_model(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **more)

    return [Adapted(), torch.nn.DataParallel(net), torch.compile(net, backend="eager")]


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "MixtralForCausalLM"])
def test_a_wrapper_does_not_hide_a_causal_model(torch, make, name):
    net = make(name, tie_word_embeddings=True)
    expected = accuracy(own_logits(torch, net, batches(PADDED, ())[0]), PADDED, shifted=True)
    with torch.compiler.set_stance("force_eager"):
        for wrapper in wrappers(torch, net):
            assert logged(wrapper, batches(PADDED)) == pytest.approx([expected] * 2)


def test_each_kind_of_metric_on_a_causal_model(torch, make):
    from torchmetrics.text import Perplexity

    def shifting(logits, label):
        return logits[:, :-1].argmax(-1) == label[:, 1:]

    net, data = make("GPT2LMHeadModel"), batches(PADDED)
    whole = batches(PADDED, ())[0]
    logits = own_logits(torch, net, whole)
    with torch.no_grad():
        loss = net(**{name: torch.tensor(array) for name, array in whole.items()}).loss.item()
    assert logged(net, data, metric=Perplexity(ignore_index=-100)) == pytest.approx([np.exp(loss)] * 2, rel=1e-5)
    assert logged(net, data, metric=shifting) == pytest.approx([accuracy(logits, PADDED, True)] * 2)
    among_three = (np.argsort(-logits[:, :-1])[..., :3] == PADDED[:, 1:, None]).any(-1)[REAL[:, 1:]].mean()
    assert logged(net, data, metric=Accuracy(3)) == pytest.approx([among_three] * 2)
    given = [whole | {"shift_labels": np.roll(PADDED, 2, 1)}]
    assert logged(net, given) == pytest.approx([accuracy(logits, np.roll(PADDED, 2, 1), False)] * 2)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("shifts", [True, False])
def test_a_loss_fn_can_shift_the_labels_or_get_them_shifted(torch, make, shifts, smoothing):
    def loss_fn(output, label):
        logits, label = (output.logits[:, :-1], label[:, 1:]) if shifts else (output.logits, label)
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), label, label_smoothing=smoothing)

    net = make("GPT2LMHeadModel")
    labels = PADDED if shifts else np.pad(PADDED[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    expected = accuracy(own_logits(torch, net, batches(PADDED, ())[0]), PADDED, shifted=True)
    assert logged(net, batches(labels), loss_fn) == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("name", "settings", "labels"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}, IDS[:, 0] % 3),
        ("BertForTokenClassification", {"num_labels": 7}, np.where(REAL, IDS % 7, -100)),  # As many classes as tokens.
        ("T5ForConditionalGeneration", {}, TARGETS),
        ("BartForConditionalGeneration", {}, IDS[:, ::-1].copy()),
    ],
)
def test_a_loss_fn_gets_the_logits(torch, make, name, settings, labels):
    def own(output, label):
        return torch.nn.functional.cross_entropy(output.logits.flatten(0, -2), label.flatten())

    (batch,), theirs = batches(labels, ()), make(name, **settings)
    result = theirs(**{name: torch.tensor(array) for name, array in batch.items()})
    result.loss.backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    inputs = {name: array for name, array in batch.items() if name != "labels"}
    for loss_fn in (own, torch.nn.CrossEntropyLoss(), torch.nn.functional.cross_entropy):
        net, expected = make(name, **settings), pytest.approx(result.loss.item(), rel=1e-5)
        model = Model(net, loss_fn, metrics=Accuracy())
        assert model.eval([batch]) == {"loss": expected, "accuracy": accuracy(to_numpy(result.logits), labels, False)}
        np.testing.assert_allclose(model.predict([(inputs, labels)])["logits"], to_numpy(result.logits), atol=1e-5)
        assert TrainOneStep(WithLoss(net, loss_fn), SGD(0.1))(inputs, labels) == expected
        torch.testing.assert_close(net.state_dict(), theirs.state_dict())


def test_a_regressions_logits_do_not_broadcast(torch, make):
    net, label = make("BertForSequenceClassification", num_labels=1, initializer_range=1.0), np.arange(8, dtype="f")
    expected = net(torch.tensor(IDS), labels=torch.tensor(label)).loss.item()
    assert WithLoss(net, torch.nn.MSELoss())(IDS, label).item() == pytest.approx(expected)


def test_predict_leaves_out_a_loss_whose_labels_have_other_names(make):
    batch = {"input_ids": IDS, "start_positions": IDS[:, 0] % 7, "end_positions": IDS[:, 1] % 7}
    assert list(Model(make("BertForQuestionAnswering")).predict([batch])) == ["start_logits", "end_logits"]


def test_a_stock_loss_cannot_shift_a_causal_models_labels(torch, make):
    with pytest.raises(InvalidValueError, match="Leave loss_fn out"):
        WithLoss(make("GPT2LMHeadModel"), torch.nn.CrossEntropyLoss())(IDS, IDS)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "BartForConditionalGeneration", "GPT2LMHeadModel"])
def test_predict_takes_the_batches_that_train_took(torch, make, name):
    from transformers import BatchEncoding

    net = make(name)
    short, long = batches(PADDED)
    short = {key: array[:, :4].copy() for key, array in short.items()}
    for network in (net, *wrappers(torch, net)[:2]):
        model = Model(network, optimizer=SGD(0.1))
        model.train(1, [short, BatchEncoding(long)], verbose=False)
        found = model.predict([short, BatchEncoding(long)])
        assert "loss" not in found
        np.testing.assert_allclose(found["logits"][:3, :4], own_logits(torch, net, short), atol=1e-5)
        np.testing.assert_allclose(found["logits"][3:], own_logits(torch, net, long), atol=1e-5)
        assert (found["logits"][:3, 4:] == -100).all()
        np.testing.assert_allclose(model.predict(long, batch_size=2)["logits"], found["logits"][3:], atol=1e-5)


def test_predict_gives_the_label_only_to_a_network_that_needs_it(torch):
    @dataclasses.dataclass
    class Result:
        doubled: object

    def net(forward):
        made = type("Net", (torch.nn.Linear,), {"forward": forward})(1, 1)
        return Model(made, optimizer=SGD(0.1))

    data, label, more = np.float32([[1], [2]]), np.float32([[5], [7]]), np.float32([[10], [20]])
    paired = net(lambda self, x, label: (label.sum(), x * 2))
    assert paired.predict([(data, label), {"x": data, "label": label}]).tolist() == [[2], [4]] * 2
    optional = net(lambda self, x, y=None, shift=0: x + shift if y is None else y.sum())
    assert optional.predict([(data, label, more)]).tolist() == [[11], [22]]
    assert net(lambda self, x: Result(x * 2)).predict(data)["doubled"].tolist() == [[2], [4]]
    of_records = net(lambda self, batch: batch.doubled + 1)
    for found in (of_records.predict(Result(data), batch_size=1), of_records.predict([Result(data)])):
        assert found.tolist() == [[2], [3]]
    with pytest.raises(InvalidTypeError, match="gives only its loss"):
        net(lambda self, x, y: y.sum()).predict([(data, label)])
