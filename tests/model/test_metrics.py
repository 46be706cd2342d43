"""The built-in metrics against scikit-learn, and every other kind of metric in a `Model`."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from tests.model import models
from unistep import InvalidTypeError, InvalidValueError, Model, UnistepWarning, metrics, to_numpy
from unistep.metrics import F1, Accuracy, MeanAbsoluteError, MeanSquaredError, Precision, Recall
from unistep.optimizers import SGD


@pytest.fixture(scope="module")
def oracle():
    from sklearn import metrics

    return metrics


def in_parts(metric, output, label, parts=3):
    for pair in zip(np.array_split(output, parts), np.array_split(label, parts), strict=True):
        metric.update(*pair)
    return metric.result()


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 30), st.integers(2, 6), st.sampled_from(["index", "column", "one-hot"]))
def test_classification_matches_scikit_learn(oracle, seed, count, classes, form):
    random = np.random.default_rng(seed)
    scores, truth = random.integers(3, size=(count, classes)) / 2, random.integers(classes, size=count)  # Many ties.
    label = {"index": truth, "column": truth[:, None], "one-hot": np.eye(classes)[truth]}[form]
    guess = scores.argmax(axis=1)
    assert in_parts(Accuracy(), scores, label) == pytest.approx(oracle.accuracy_score(truth, guess))
    for average in (None, "macro", "micro", "weighted"):
        theirs = average or ("binary" if classes == 2 else "macro")
        expected = oracle.precision_recall_fscore_support(truth, guess, average=theirs, zero_division=0)[:3]
        assert [in_parts(kind(average), scores, label) for kind in (Precision, Recall, F1)] == pytest.approx(expected)


def test_top_k_padding_and_axis(oracle):
    random = np.random.default_rng(0)
    scores, truth = random.normal(size=(9, 7, 5)), random.integers(5, size=(9, 7))
    truth[:, 4:] = -100
    expected = oracle.top_k_accuracy_score(truth[:, :4].ravel(), scores[:, :4].reshape(-1, 5), k=2)
    assert in_parts(Accuracy(2, ignore_label=-100), scores, truth) == pytest.approx(expected)
    assert in_parts(Accuracy(2, axis=1, ignore_label=-100), scores.swapaxes(1, 2), truth) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(20,), (20, 1)])
def test_one_score_an_item(oracle, shape):
    random = np.random.default_rng(0)
    logits, truth = random.normal(size=shape), random.integers(2, size=20).astype(float)
    expected = oracle.f1_score(truth, logits.ravel() > 0)
    assert in_parts(F1(threshold=0), logits, truth) == pytest.approx(expected)
    assert in_parts(F1(), 1 / (1 + np.exp(-logits)), truth) == pytest.approx(expected)


def test_errors_match_scikit_learn(oracle):
    output, label = np.random.default_rng(0).normal(size=(2, 10))
    found = [
        in_parts(k(), output[:, None], label)
        for k in (MeanAbsoluteError, MeanSquaredError, metrics.RootMeanSquaredError)
    ]
    squared = oracle.mean_squared_error(label, output)
    assert found == pytest.approx([oracle.mean_absolute_error(label, output), squared, math.sqrt(squared)])
    assert in_parts(MeanSquaredError(), np.uint8([0]), np.uint8([255]), 1) == 255**2


def test_no_items_give_nan_and_a_nan_score_is_wrong():
    assert all(math.isnan(kind().result()) for kind in (Accuracy, F1, MeanSquaredError))
    assert in_parts(Accuracy(), np.full((3, 2), np.nan), np.zeros(3, int)) == 0
    assert in_parts(Recall(), np.array([np.nan, np.nan, 0.9, 0.9]), np.ones(4, int)) == 0.5
    assert in_parts(Precision("micro"), np.array([[np.nan, 0], [1, 0], [0, 1]]), np.zeros(3, int)) == 0.5


@pytest.mark.parametrize(
    ("metric", "output", "label", "message"),
    [
        (Accuracy(), [[0, 1]], [2], "not one of the classes 0 to 1"),
        (Accuracy(), [[0, 1]], [-100], "ignore_label"),
        (Accuracy(), [[0, 1]], [0.5], "not one of the classes"),
        (Accuracy(), [[0, 1]], [0, 1], "does not go with"),
        (Accuracy(), [[0, 1]], [[1, 1]], "one-hot"),
        (Accuracy(), [2.5], [1], "threshold=0"),
        (Accuracy(threshold=0), [[0, 1]], [1], "one score an item"),
        (Accuracy(3), [[0, 1]], [1], "2 classes"),
        (Accuracy(), {"logits": [1]}, [1], "one tensor"),
        (Accuracy(), (np.ones(2), np.ones(2)), [1, 0], "one tensor"),
        (F1("binary"), [[0, 1, 2]], [1], "two classes"),
        (MeanSquaredError(), np.ones((3, 2)), np.ones(2), "shape"),
    ],
)
def test_bad_batches(metric, output, label, message):
    with pytest.raises((InvalidValueError, InvalidTypeError), match=message):
        metric.update(output, label)


class Largest:
    def reset(self):
        self.seen = []

    def update(self, output, label):
        self.seen.append(np.abs(to_numpy(output) - to_numpy(label)).max())

    def result(self):
        return max(self.seen)


def bias(y_true, y_pred):
    return to_numpy(y_pred) - to_numpy(y_true)


def native(framework):
    """The framework's own metrics, with what they should give. Each would tell if its arguments were swapped."""
    if framework.name == "tensorflow":
        import keras

        relative = lambda out, label: 100 * np.abs((out - label) / label).mean()  # noqa: E731
        return [(keras.metrics.MeanAbsolutePercentageError(), relative)]
    hits = lambda out, label: (out.argmax(1) == label.argmax(1)).mean()  # noqa: E731
    if framework.name == "paddle":
        import paddle

        return [(paddle.metric.Accuracy(), hits)]
    if framework.name == "mindspore":
        import mindspore

        return [(mindspore.train.MAE(), lambda out, label: np.abs(out - label).sum(axis=1).mean())]
    return []


def test_every_kind_covers_the_whole_epoch_even_across_a_resume(framework, tmp_path):
    def make():
        own = {f"native{index}": metric for index, (metric, _) in enumerate(native(framework))}
        mine = {"mae": MeanAbsoluteError(), "top": Largest(), "bias": bias, "again": framework.mse}
        return models.mlp(framework, metrics=mine | own)

    data, label = models.data()
    output = models.forward(reference.mlp_arrays(), data)
    error = output - label
    expected = {"loss": (error**2).mean(), "mae": abs(error).mean(), "top": abs(error).max(), "bias": error.mean()}
    expected |= {"again": expected["loss"]}
    expected |= {f"native{index}": formula(output, label) for index, (_, formula) in enumerate(native(framework))}

    first, second = make(), make()
    first.train(1, models.batches(), callbacks=models.stop_after(2))
    assert first.eval(models.batches((1, 10))) == pytest.approx(expected, rel=1e-4)
    first.save_checkpoint(tmp_path / "run")
    (row,) = second.train(1, models.batches(), models.batches((9, 2)), resume=tmp_path / "run").rows
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert {name: row[f"val_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_counts_that_cannot_be_saved_are_reported(tmp_path):
    class Hidden(Largest):
        def reset(self):
            self.seen = {0.0}

        def update(self, output, label):
            self.seen.add(float(output.max()))

    model = models.mlp(metrics=Hidden())
    model.train(1, models.batches(), callbacks=models.stop_after(2))
    model.save_checkpoint(tmp_path / "run")
    with pytest.warns(UnistepWarning, match="'hidden' will lack its earlier batches"):
        models.mlp(metrics=Hidden()).train(1, models.batches(), resume=tmp_path / "run")


@pytest.mark.on("tensorflow")
def test_counts_whose_variables_are_not_made_yet_are_reported(framework, tmp_path):
    import keras

    first, second = (models.mlp(framework, metrics={"r2": keras.metrics.R2Score()}) for _ in range(2))
    first.train(1, models.batches(), callbacks=models.stop_after(2))
    first.save_checkpoint(tmp_path / "run")
    with pytest.warns(UnistepWarning, match="'r2' will lack its earlier batches"):
        assert np.isfinite(second.train(1, models.batches(), resume=tmp_path / "run")["r2"]).all()


def test_names():
    model = models.mlp(metrics=[MeanAbsoluteError(), Largest(), functools.partial(bias)])
    assert list(model.eval(models.batches())) == ["loss", "mae", "largest", "bias"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Accuracy, "is the class Accuracy"),
        ("accuracy", "one from unistep.metrics"),
        (lambda output, label: 0, "Name the metrics in a dict"),
        ([F1("macro"), F1("micro")], "cannot be named 'f1'"),
        ({"loss": bias}, "cannot be named 'loss'"),
        (dict.fromkeys("ab", F1()), "listed twice"),
    ],
)
def test_bad_metrics(given, message):
    with pytest.raises((InvalidValueError, InvalidTypeError), match=message):
        models.mlp(metrics=given)


def test_a_metric_of_several_numbers_fails_on_the_first_batch():
    class Several(Largest):
        def result(self):
            return [1, 2]

    net = models.mlp().network
    model = Model(net, net.loss, SGD(), Several())
    with pytest.raises(InvalidValueError, match="gives 2 numbers"):
        model.train(1, models.batches())
    assert model.optimizer.step_count == 1
