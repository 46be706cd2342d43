"""`compare` passes a true port and finds planted faults. The reference run has its gradients worked by hand."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unistep
from tests import frameworks
from tests.porting.recorded import arrays, batches, mlp, place, record
from tests.steps import small
from unistep import TrainOneStep, WithLoss, optimizers
from unistep._recording.compare import compare
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adam, AdamW

NUMPY = frameworks.load("numpy")
VERSION_1 = Path(__file__).with_name("log_version_1.jsonl")
RULES = [kind for kind in vars(optimizers).values() if optimizers.Optimizer in getattr(kind, "__mro__", ())[1:]]


@pytest.fixture
def run(tmp_path):
    def recorded(step, data=3):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        return record(path, step, batches(data) if isinstance(data, int) else data)

    return recorded


def hints(result):
    return " ".join(result.difference.hints)


def test_a_true_port_passes(framework, run):
    result = compare(run(mlp(NUMPY), 30), run(mlp(framework), 30))
    assert result, result
    assert (len(result.history), result.backends, result.notes) == (30, ("numpy", framework.name), ())


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_every_rule_passes_against_itself_with_other_rounding(rule, run):
    halves = [(data[part], label[part]) for data, label in batches(20) for part in (slice(3), slice(3, 8))]
    result = compare(run(mlp(NUMPY, rule()), 20), run(mlp(NUMPY, rule(engine="ops"), accumulate=2), halves))
    assert result, result


def test_another_epsilon(framework, run):
    result = compare(run(mlp(NUMPY)), run(mlp(framework, Adam(0.01, eps=1e-5))))
    assert place(result) == (1, "update", "0.weight")
    assert "eps is 1e-08 in A and 1e-05 in B" in hints(result)


def test_keras_default_epsilon_is_found_even_where_its_effect_is_below_the_noise(run):
    def against_keras(factor, **options):
        return compare(*(run(mlp(NUMPY, Adam(0.001, eps=eps), factor=factor)) for eps in (1e-8, 1e-7)), **options)

    assert place(against_keras(0.001, ignore="optimizer.eps")) == (1, "update", "0.weight")
    assert place(hidden := against_keras(1000)) == (1, "update", None)
    assert "eps is 1e-08 in A and 1e-07 in B" in hints(hidden)
    assert against_keras(1000, ignore="optimizer.eps")
    assert compare(run(mlp(NUMPY)), run(mlp(NUMPY, Adam(0.01, beta_1=float(np.float32(0.9))))))


def test_a_transposed_square_weight(framework, run):
    first, *rest = arrays()
    result = compare(run(mlp(NUMPY), 1), run(mlp(framework, start=[first.T, *rest]), 1))
    assert place(result) == (1, "start weights", "0.weight")
    assert result.difference.weights == ("0.weight",)
    assert "transpose" in hints(result)


@pytest.mark.parametrize(("factor", "meaning"), [(8, "8 is the batch size"), (24, "elements in input 2")])
def test_another_loss_reduction(framework, run, factor, meaning):
    a, b = run(mlp(NUMPY), 1), run(mlp(framework, factor=factor), 1)
    assert place(compare(a, b)) == (1, "forward", None)
    assert meaning in hints(compare(a, b))
    assert "B takes a sum where A takes a mean" in hints(compare(a, b))
    assert "A takes a sum where B takes a mean" in hints(compare(b, a))


def test_a_late_schedule(framework, run):
    def decay(start):
        return lambda t: 0.01 * 0.5 ** max(0, t - start)

    a, b = run(mlp(NUMPY, Adam(decay(2))), 6), run(mlp(framework, Adam(decay(3))), 6)
    assert place(compare(a, b)) == (4, "update", None)
    assert hints(compare(a, b)) == "B's schedule is A's, 1 step late."
    assert hints(compare(b, a)) == "B's schedule is A's, 1 step early."


@pytest.mark.parametrize(
    ("optimizer", "step", "hint"),
    [
        (lambda: Adam(0.01, beta_2=0.99), 2, "beta_2 is 0.999 in A and 0.99 in B"),
        (lambda: Adam(0.01, beta_1=0.89), 2, "beta_1"),
        (lambda: Adam(0.01, weight_decay=0.01), 2, "weight_decay"),  # Adam's first step is the sign alone.
        (lambda: AdamW(0.01), 1, "B's is AdamW"),
        (lambda: Adam(0.01, grad_clip=ClipByGlobalNorm(0.1)), 2, "grad_clip is None in A"),
        (lambda: Adam(0.001), 1, "B's rate is always 1/10 of A's"),
        (lambda: Adam(lambda t: 0.01 / (1 + t)), 2, "A's rate never changes"),
    ],
)
def test_other_faults_in_the_update(run, optimizer, step, hint):
    result = compare(run(mlp(NUMPY)), run(mlp(NUMPY, optimizer())))
    assert place(result)[:2] == (step, "update")
    assert hint in hints(result)


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        (lambda x, y: batches(9)[8], "another batch"),
        (lambda x, y: (x[::-1], y[::-1]), "another order"),
        (lambda x, y: (x / 255, y), "1/255 of A's"),
        (lambda x, y: (2 * x - 1, y), "2 times A's, plus -1"),
        (lambda x, y: (x[:7], y[:7]), "shape (8, 6) in A and (7, 6) in B"),
    ],
)
def test_other_data(run, change, hint):
    data = batches(4)
    data[2] = change(*data[2])
    result = compare(run(mlp(NUMPY), 4), run(mlp(NUMPY), data))
    assert place(result) == (3, "data", None)
    assert hint in str(result)


def given_gradients(weights, grads, optimizer=None, loss=1.0):
    named = {name: np.array(value, "float32") for name, value in weights.items()}
    grads = [grad if grad is None else np.array(grad, "float32") for grad in grads]
    return TrainOneStep(lambda *_: (loss, grads), optimizer or SGD(0.1), named)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 3, 3), (2, 3, 7), (2, 1, 4, 4)])
def test_channels_last_is_the_same_data(run, shape):
    def of(images):
        return run(given_gradients({"w": [1]}, [[1]]), [(images,)])

    images = np.random.default_rng(0).normal(size=shape)
    first, last = of(images), np.moveaxis(images, 1, -1)
    assert compare(first, of(last))
    assert compare(of(last), first)
    assert compare(first, of(images.reshape(2, -1)))
    assert "another order" in hints(compare(first, of(last[:, ::-1])))
    assert "255 times" in hints(compare(first, of(255 * last)))
    if len(set(shape[1:])) > 1 and shape[1] > 1:
        assert "must be transposed" in hints(compare(first, of(images.reshape(last.shape))))


def test_labels_in_another_form_are_noted(run):
    a, b = (run(given_gradients({"w": [1]}, [[1]]), [(labels,)]) for labels in (np.arange(3), np.eye(3)))
    result = compare(a, b)
    assert result.same
    assert "A's of shape (3,); B's of shape (3, 3)" in result.notes[0]


def test_a_wrong_backward_pass_is_traced_to_the_last_weight_that_it_reaches(autodiff, run):
    def scaled_backward(factor):
        def forward(self, x):
            hidden = self.second(self.first(x))
            return self.third(factor * hidden + (1 - factor) * autodiff.stop_gradient(hidden))

        square, last = arrays()[:2], arrays()[2:]
        layers = {"first": autodiff.dense(*square), "second": autodiff.dense(*square), "third": autodiff.dense(*last)}
        return run(TrainOneStep(WithLoss(autodiff.module(forward, **layers), autodiff.mse), SGD()), 1)

    result = compare(scaled_backward(1.0), scaled_backward(0.99))
    assert place(result) == (1, "backward", "second.bias")
    assert len(result.difference.weights) == 4
    assert "0.99 times" in hints(result)


def test_a_relu_that_tips_is_noted_and_a_gross_difference_is_not_excused(run):
    def with_error(size, at):
        grad, errors = np.float32(np.random.default_rng(0).normal(size=100)), iter(np.eye(3)[at] * size)
        step = TrainOneStep(lambda *_: (1.0, [grad + np.float32(next(errors)) * grad[::-1]]), SGD(1e-9), [grad.copy()])
        return run(step)

    result = compare(with_error(0, 2), with_error(0.06, 2))
    assert result.same
    assert result.notes[0].startswith("At step 3 the gradients differ by")
    assert place(compare(with_error(0, 0), with_error(0.06, 0))) == (1, "backward", "weight_0")
    assert place(compare(with_error(0, 2), with_error(0.6, 2))) == (3, "backward", "weight_0")


def test_frozen_weights_count(autodiff, run):
    def with_frozen(start, indices):
        model = autodiff.mlp(start)
        weights = unistep.trainable_weights(model)
        for index in indices:
            autodiff.set_trainable(weights[index], False)
        return run(TrainOneStep(WithLoss(model, autodiff.mse), SGD()), 2)

    frozen, (first, *rest) = with_frozen(arrays(), [0]), arrays()
    assert compare(frozen, frozen)
    result = compare(run(mlp(NUMPY, SGD()), 2), frozen)
    assert (place(result), hints(result)) == ((1, "backward", "0.weight"), "It is frozen in B.")
    assert place(compare(frozen, with_frozen([first.T, *rest], [0])))[:2] == (1, "start weights")


def test_none_and_zeros_differ_only_if_the_update_does(run):
    def unused(decay):
        steps = (given_gradients({"a": [1], "b": [2]}, [[1], g], AdamW(weight_decay=decay)) for g in (None, [0]))
        return compare(*map(run, steps))

    assert unused(0.0)
    assert place(unused(0.1)) == (1, "update", "b")
    assert "no gradient in A" in hints(unused(0.1))


def test_a_weight_that_is_written_between_steps(run):
    step = mlp(NUMPY)

    def data():
        for index, batch in enumerate(batches(20)):
            if index == 15:
                step.train_weights[3][0] += 1e-3
            yield batch

    assert place(compare(run(mlp(NUMPY), 20), run(step, data()))) == (16, "start weights", "2.bias")


def test_permuted_columns_pass_only_if_the_loss_agrees(run):
    matrix, order = np.random.default_rng(0).normal(size=(3, 5)), [4, 2, 0, 1, 3]
    a = run(given_gradients({"w": matrix}, [matrix**2]))
    result = compare(a, run(given_gradients({"w": matrix[:, order]}, [matrix[:, order] ** 2])))
    assert result.same
    assert "The inputs of 'w' come in another order" in result.notes[0]
    other_loss = run(given_gradients({"w": matrix[:, order]}, [matrix**2], loss=1.1))
    assert place(compare(a, other_loss)) == (1, "start weights", "w")
    other_gradient = run(given_gradients({"w": matrix[:, order]}, [matrix[::-1] ** 2]))
    assert place(compare(a, other_gradient)) == (1, "backward", "w")


@pytest.mark.filterwarnings("ignore::unistep.NonFiniteWarning")
def test_skips(run):
    def skipping():
        return run(small.linear(NUMPY, SGD())[0], [(small.rows(value),) for value in (1, np.inf, 2)])

    assert compare(skipping(), skipping())
    result = compare(*(run(given_gradients({"w": [1]}, [[grad]])) for grad in (1, np.inf)))
    assert place(result) == (1, "backward", "w")
    assert "0 are not finite in A and 1 in B" in str(result)


@pytest.mark.on("torch")
def test_half_precision_passes_against_single_and_an_overflow_is_explained(framework, run):
    single = run(mlp(framework), 10)
    for options in ({"precision": "bfloat16"}, {"precision": "float16", "loss_scale": 128}):
        assert (result := compare(single, run(mlp(framework, **options), 10))), result
    with pytest.warns(unistep.NonFiniteWarning):
        result = compare(single, run(mlp(framework, precision="float16", loss_scale=2.0**30), 1))
    assert place(result)[:2] == (1, "backward")
    assert "B's loss scale" in hints(result)


def test_pairing(run):
    a = run(given_gradients({"fc.weight": [1, 2], "fc.bias": [3]}, [[1, 1], [2]]))
    assert compare(a, run(given_gradients({"fc.beta": [3], "fc.gamma": [1, 2]}, [[2], [1, 1]])))
    b = run(given_gradients({"head.kernel": [1, 2], "fc.bias": [3]}, [[1, 1], [2]]))
    assert compare(a, b).difference.weights == ("fc.weight", "head.kernel")
    assert "--match order" in hints(compare(a, b))
    assert compare(a, b, match="order")
    assert compare(a, b, mapping={"fc.weight": "head.kernel"})
    assert compare(a, b, mapping={"fc": "head"})
    assert compare(a, b, ignore="*.weight").notes == ("Left out: 'fc.weight', 'head.kernel'.",)
    longer = run(given_gradients({"fc.weight": [1, 2], "fc.bias": [3], "more": [0]}, [[1, 1], [2], [0]]))
    assert place(compare(a, longer, match="order")) == (1, "start weights", "more")
    wider = run(given_gradients({"fc.weight": [1, 2, 0], "fc.bias": [3]}, [[1, 1, 0], [2]]))
    assert "shape (2,) in A" in str(compare(a, wider))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": "shape"}, "match must be one of"),
        ({"mapping": {"0.weight": "nothing"}}, "no such pair"),
        ({"mapping": {"0.bias": "2.bias", "2.bias": "2.bias"}}, "two weights of A"),
        ({"mapping": ["0.bias"]}, "mapping must be a dict"),
        ({"ignore": ["nothing*"]}, "No weight in either log"),
        ({"ignore": 3}, "ignore must be"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"tolerance": 0}, "tolerance must be above 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(unistep.UnistepError, match=message):
        compare(VERSION_1, VERSION_1, **options)


def test_tolerance_scales_the_limits(run):
    a, b = run(mlp(NUMPY)), run(mlp(NUMPY, factor=1.0001))
    assert place(compare(a, b))[1] == "forward"
    assert compare(a, b, tolerance=100)


def test_unequal_lengths(run):
    a, b = run(mlp(NUMPY), 5), run(mlp(NUMPY), 3)
    assert place(compare(a, b)) == place(compare(b, a)) == (4, "length", None)
    assert compare(a, b, steps=3)
    assert place(compare(b, b, steps=4)) == (4, "length", None)


def test_a_version_1_log_still_opens(run, tmp_path):
    """The fixture is two steps of `mlp` on Paddle. Never write it anew."""
    assert compare(VERSION_1, run(mlp(NUMPY), 2)).backends == ("paddle", "numpy")
    assert compare(VERSION_1, run(mlp(NUMPY), 2))
    assert place(compare(VERSION_1, run(mlp(NUMPY, Adam(0.01, beta_1=0.8)), 2)))[:2] == (2, "update")
    (tmp_path / "windows").write_bytes(VERSION_1.read_bytes().replace(b"\n", b"\r\n"))
    assert compare(VERSION_1, tmp_path / "windows")


@settings(max_examples=40)
@given(data=st.data())
def test_a_log_that_is_cut_anywhere_is_read_to_its_last_whole_step(tmp_path, data):
    whole = VERSION_1.read_bytes()
    kept = whole[: data.draw(st.integers(0, len(whole) - 1))]
    (tmp_path / "cut").write_bytes(kept)
    if (steps := kept.count(b"\n") - 1) < 1:
        with pytest.raises(unistep.InvalidValueError, match=r"no step|not a log|empty"):
            compare(VERSION_1, tmp_path / "cut")
    else:
        result = compare(VERSION_1, tmp_path / "cut")
        assert (len(result.history), result.same) == (steps, steps == 2)
        assert "B's log was cut off" in result.notes[-1]


@settings(max_examples=60)
@given(data=st.data())
def test_any_changed_bit_is_refused(tmp_path, data):
    changed = bytearray(VERSION_1.read_bytes())
    changed[data.draw(st.integers(0, len(changed) - 2))] ^= 1 << data.draw(st.integers(0, 7))
    (tmp_path / "changed").write_bytes(changed)
    with pytest.raises(unistep.InvalidValueError, match=r"damaged|not a log|newer"):
        compare(VERSION_1, tmp_path / "changed", steps=1)


def resealed(path, change):
    """The fixture as another program would write it from the manual."""
    checksum, lines = 0, [json.loads(line) for line in VERSION_1.read_text().splitlines()]
    change(lines)
    with open(path, "wb") as file:
        for fields in lines:
            fields.pop("crc", None)
            body = json.dumps(fields, separators=(",", ":")).encode()[:-1]
            checksum = zlib.crc32(body, checksum)
            file.write(b'%b,"crc":"%08x"}\n' % (body, checksum))
    return path


def test_files_that_are_not_logs_of_this_version(tmp_path):
    path = tmp_path / "file"

    def assert_refused(message, kind=unistep.InvalidValueError):
        with pytest.raises(kind, match=message):
            compare(VERSION_1, path)

    assert_refused("Could not read", unistep.MissingFileError)
    resealed(path, lambda lines: lines[0].update(version=2))
    assert_refused("newer format version 2")
    resealed(path, lambda lines: lines[1]["step"].pop("lr"))
    assert_refused("Line 2 is malformed")
    resealed(path, lambda lines: lines[1]["step"]["weights"][0]["start"].pop("rows"))
    assert_refused("Line 2 is malformed")
    header, _, *rest = VERSION_1.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([header, *rest]))
    assert_refused("checksum of line 2")
    mlp(NUMPY).save(path)
    assert_refused("It is a checkpoint")
    shutil.copy(__file__, path)
    assert_refused("not a log")
    assert compare(VERSION_1, resealed(path, lambda lines: lines[1]["step"].update(added_later=1)))
