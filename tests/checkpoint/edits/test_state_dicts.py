"""Whatever the framework's own state dict would restore, a checkpoint does."""

import collections
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unistep
from unistep import CheckpointError, InvalidTypeError, Model, UnistepWarning
from unistep.callbacks import EarlyStop
from unistep.optimizers import SGD, Adam

BATCH = np.array([[1.0], [2.0], [4.0]], "float32"), np.zeros((3, 1), "float32")
WAYS = {
    "run": (lambda model, path: model.step.save(path), lambda model, path: model.step.load(path)),
    "weights": (Model.save_weights, Model.load_weights),
}


@pytest.fixture(params=WAYS)
def carry(request, tmp_path):
    """From one `Model` into another, through a file of either kind."""
    save, load = WAYS[request.param]

    def through_file(source, target):
        save(source, tmp_path / "file")
        assert load(target, tmp_path / "file").not_carried == ()

    return through_file


def model_of(framework, layer, optimizer=Adam):
    return Model(framework.sequential(layer), framework.mse, optimizer(lr=0.1), compile=False)


def dense_with(framework, **methods):
    layer = framework.dense([[1.0]], [0.0])
    layer.__class__ = type("Custom", (type(layer),), methods)
    return layer


def with_buffer(framework, value):
    layer = framework.dense([[1.0]], [0.0])
    set_buffer(framework, layer, value)
    return layer


def set_buffer(framework, layer, value):
    if framework.name == "jax":
        from flax import nnx

        layer.seen = nnx.Variable(value)
    elif framework.name == "tensorflow":
        layer._tracker.unlock()
        layer.seen = framework.library.Variable(value, trainable=False, shape=[None])
    else:
        layer.register_buffer("seen", value)


def buffer_of(framework, layer):
    return layer.seen.get_value() if framework.name == "jax" else layer.seen


@pytest.mark.on("torch", "mindspore")
def test_a_buffer_that_its_layer_resizes_on_loading(framework, carry):
    def load(self, state, prefix, *rest):
        self.register_buffer("seen", framework.tensor(np.zeros(state[f"{prefix}seen"].shape)))
        super(type(self), self)._load_from_state_dict(state, prefix, *rest)

    first, second = (dense_with(framework, _load_from_state_dict=load) for _ in range(2))
    set_buffer(framework, first, framework.tensor([1, 2, 3]))
    set_buffer(framework, second, framework.tensor([0]))
    model, other = model_of(framework, first), model_of(framework, second)
    model.step(*BATCH)
    carry(model, other)
    assert framework.numpy(second.seen).tolist() == [1, 2, 3]
    assert other.step(*BATCH) == model.step(*BATCH)


@pytest.mark.parametrize("placeholder", [None, []])
def test_a_buffer_that_gets_its_shape_in_the_first_pass(autodiff, carry, placeholder):
    def make(values):
        is_unset = values is None and autodiff.name != "tensorflow"
        layer = with_buffer(autodiff, None if is_unset else autodiff.tensor(values or []))
        return model_of(autodiff, layer), layer

    (late, _), (early, _), (target, layer) = make([1, 2]), make(placeholder), make(placeholder)
    carry(late, target)
    assert autodiff.numpy(buffer_of(autodiff, layer)).tolist() == [1, 2]
    carry(early, target)
    assert (found := buffer_of(autodiff, layer)) is None or autodiff.numpy(found).size == 0


@pytest.mark.on("torch", "paddle", "mindspore")
def test_a_buffer_of_another_size_is_still_refused(framework, carry):
    model, other = (model_of(framework, with_buffer(framework, framework.tensor(np.ones(n)))) for n in (2, 3))
    with pytest.raises(CheckpointError, match=r"'0.seen' has shape \(2,\) there and \(3,\) here"):
        carry(model, other)


@pytest.mark.on("torch")
def test_lazy_layers_are_made_by_the_load_or_left_lazy(framework, carry, tmp_path):
    from torch import nn

    def make(optimizer=Adam):
        return model_of(framework, nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.LazyLinear(1)), optimizer)

    model, other = make(), make(SGD)
    model.step(*BATCH)
    model.step.save(tmp_path / "run")
    with pytest.raises(CheckpointError, match="saved by Adam"):
        other.step.load(tmp_path / "run")
    assert all(layer.has_uninitialized_params() for layer in other.network[0])
    assert np.isfinite(other.step(*BATCH))
    carry(model, other := make())
    assert_array_equal(other.predict(BATCH[0]), model.predict(BATCH[0]))
    (other := make()).step.load(tmp_path / "run")
    assert [other.step(*BATCH) for _ in range(3)] == [model.step(*BATCH) for _ in range(3)]


@pytest.mark.on("torch")
def test_quantization_aware_training_beside_a_quantized_layer(framework, carry):
    """The observers' buffers get their shapes in the first pass, and the quantized layer has no tensors at all."""
    import torch
    from torch.ao import quantization

    def make(seed):
        torch.manual_seed(seed)
        fixed = torch.ao.nn.quantized.dynamic.Linear(1, 4)
        fixed.set_weight_bias(torch.quantize_per_tensor(torch.randn(4, 1), 0.05, 0, torch.qint8), torch.randn(4))
        trained = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))
        trained.qconfig = quantization.get_default_qat_qconfig("x86")
        return model_of(framework, torch.nn.Sequential(fixed, quantization.prepare_qat(trained)))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch|tests")  # torch means to move all of this elsewhere.
        model, other = make(0), make(1)
        model.step(*BATCH)
        carry(model, other)
        assert other.step(*BATCH) == model.step(*BATCH)


@pytest.mark.on("torch", "mindspore")
def test_a_load_hook_sees_the_loaded_weights(framework, carry):
    first, second, seen = framework.dense([[3.0]], [0.0]), framework.dense([[1.0]], [0.0]), []
    second.register_load_state_dict_post_hook(lambda layer, _: seen.append(framework.numpy(layer.weight).item()))
    carry(model_of(framework, first), model_of(framework, second))
    assert seen == [3]


@pytest.mark.on("torch")
def test_load_code_that_rounds_and_replaces_weights_costs_the_run_nothing(framework, tmp_path):
    def load(self, state, prefix, *_):
        self.weight = framework.weight(state[f"{prefix}weight"].round().numpy())

    model, other = (model_of(framework, dense_with(framework, _load_from_state_dict=load)) for _ in range(2))
    model.step(*BATCH)
    model.step.save(tmp_path / "run")
    other.step.load(tmp_path / "run")
    assert [other.step(*BATCH) for _ in range(3)] == [model.step(*BATCH) for _ in range(3)]


@pytest.mark.on("torch", "paddle", "mindspore")
def test_entries_that_a_model_adds_to_its_state_dict(framework, carry):
    loading = "set_state_dict" if framework.name == "paddle" else "load_state_dict"

    def state_dict(self):
        return collections.OrderedDict(super(type(self), self).state_dict(), calls=self.calls)

    def load(self, state):
        self.calls = state.pop("calls")
        return getattr(super(type(self), self), loading)(state)

    first, second = (dense_with(framework, state_dict=state_dict, calls=0, **{loading: load}) for _ in range(2))
    first.calls = 7
    carry(*(Model(layer, framework.mse, SGD(), compile=False) for layer in (first, second)))
    assert second.calls == 7


ODD_TYPES = {
    "torch": ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "bits8"],
    "jax": ["float8_e4m3fn", "float8_e5m2", "float8_e3m4", "int4", "float4_e2m1fn"],
    "tensorflow": ["float8_e4m3fn", "float8_e5m2"],
    "paddle": ["float8_e4m3fn", "float8_e5m2"],
}


@pytest.mark.on(*ODD_TYPES)
def test_buffers_of_types_that_numpy_lacks(framework, carry):
    def make(dtype, bits):
        bits = np.array(bits, np.uint8)
        if framework.name in ("torch", "paddle"):
            value = framework.tensor(bits, "uint8").view(getattr(framework.library, dtype))
        else:
            value = framework._tensor(bits.view(dtype))
        return model_of(framework, layer := with_buffer(framework, value)), layer

    for dtype in ODD_TYPES[framework.name]:
        (model, _), (other, layer) = make(dtype, [1, 7, 12]), make(dtype, [0, 0, 0])
        carry(model, other)
        found = buffer_of(framework, layer)
        assert dtype in str(found.dtype)
        found = found.view(framework.library.uint8) if framework.name in ("torch", "paddle") else found
        assert np.asarray(framework._numpy(found)).view(np.uint8).tolist() == [1, 7, 12]


@pytest.mark.on("torch")
def test_a_float8_buffer_trains_resumes_in_mid_window_and_comes_back_with_the_best_weights(framework, tmp_path):
    def make(value):
        layer = with_buffer(framework, framework.tensor([value]).to(framework.library.float8_e4m3fn))
        return Model(layer, framework.mse, SGD(0.01), accumulate=2, ema=0.5)

    model, other = make(1.5), make(0)
    model.step(*BATCH)
    model.step.save(tmp_path / "run")
    other.step.load(tmp_path / "run")
    other.train(2, [BATCH], callbacks=EarlyStop("loss", mode="max", restore_best=True), verbose=False)
    assert other.network.seen.item() == 1.5


@pytest.mark.on("torch")
def test_weights_of_two_float8_types_are_told_apart(framework, carry):
    def make(dtype):
        layer = framework.dense([[1.0]], [0.0])
        layer.table = framework.library.nn.Parameter(framework.tensor([1]).to(dtype), requires_grad=False)
        return model_of(framework, layer)

    with pytest.raises(CheckpointError, match="is float8_e5m2 there and float8_e4m3fn here"):
        carry(make(framework.library.float8_e5m2), make(framework.library.float8_e4m3fn))


@pytest.mark.on("torch")
@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated|experimental|invariant)")
def test_sparse_quantized_and_half_complex_buffers(framework, carry):
    import torch

    scales, zeros = torch.tensor([0.5, 0.25]), torch.tensor([0, 1])
    for convert in [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda dense: dense.to_sparse_bsr((1, 2)),
        lambda dense: torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8),
        lambda dense: torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
        lambda dense: dense.to(torch.complex32),
    ]:
        first, second = (with_buffer(framework, convert(each)) for each in (torch.eye(2) * 3, torch.ones(2, 2)))
        carry(model_of(framework, first), model_of(framework, second))
        found = second.seen
        assert (found.layout, found.dtype) == (first.seen.layout, first.seen.dtype)
        assert (found.dequantize() if found.is_quantized else found.to_dense()).tolist() == [[3, 0], [0, 3]]


def keeping(framework, state):
    methods = {
        "get_extra_state": lambda self: self.kept[0],
        "set_extra_state": lambda self, new: self.kept.insert(0, new),
    }
    layer = dense_with(framework, **methods)
    vars(layer)["kept"] = [state]
    return layer


@pytest.mark.on("torch")
def test_what_extra_state_can_hold(framework, carry):
    torch = framework.library
    state = collections.OrderedDict(a=b"\0\xff", b={1, 2}, c=torch.float16, d=torch.Size([2]), e={"$kind": "set"})
    first, second = keeping(framework, [state, torch.ones(1).to(torch.float8_e5m2)]), keeping(framework, None)
    carry(model_of(framework, first), model_of(framework, second))
    assert repr(second.kept[0]) == repr(first.kept[0])


@pytest.mark.on("torch", "mindspore")
def test_extra_state_with_another_object_is_refused_unless_it_is_skipped(framework, carry, tmp_path):
    first, second = keeping(framework, {"clock": object()}), keeping(framework, "own")
    model, other = model_of(framework, first), model_of(framework, second)
    with pytest.raises(InvalidTypeError, match=r"state of '0'\['clock'\] is a object.*Custom to unistep.skip_extra"):
        carry(model, other)
    assert not list(tmp_path.iterdir())
    unistep.skip_extra_state(first)
    model.step.save(tmp_path / "run")
    with pytest.warns(UnistepWarning, match="Not carried over"):
        assert other.step.load(tmp_path / "run").not_carried == ("extra state of 0",)
    unistep.skip_extra_state(second)
    carry(model, other)
    assert second.kept == ["own"]
    with pytest.raises(InvalidTypeError, match="takes a layer or a model"):
        unistep.skip_extra_state("0")


@pytest.mark.on("jax")
def test_bare_arrays_and_plain_values_in_variables(framework, carry):
    from flax import nnx

    def make(value):
        layer = framework.dense([[1.0]], [0.0])
        layer.scale, layer.stage = framework.tensor([value]), nnx.Variable(value)
        layer.tables = nnx.List([framework.tensor([value, value])])
        return model_of(framework, layer), layer

    (model, _), (other, layer) = make(3), make(0)
    carry(model, other)
    assert (layer.scale.tolist(), layer.stage.get_value(), layer.tables[0].tolist()) == ([3], 3, [3, 3])


@pytest.mark.on("tensorflow")
def test_string_variables_and_mutable_tables(framework, carry):
    tf = framework.library

    def make(word):
        net = type("Net", (tf.Module,), {"__call__": lambda self, x: self.weight * x})()
        net.weight, net.words = tf.Variable(1.0), tf.Variable([[word, b""]], trainable=False)
        net.plain = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        net.dense = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "empty", "deleted", 8)
        for table in (net.plain, net.dense):
            table.insert([word], tf.constant([len(word)], tf.int64))
        return Model(net, framework.mse, SGD())

    carry(make(b"\xffa\0"), other := make(b"b"))
    assert other.network.words.numpy().tolist() == [[b"\xffa\0", b""]]
    for table in (other.network.plain, other.network.dense):
        assert table.lookup(tf.constant([b"\xffa\0", b"b"])).numpy().tolist() == [3, -1]
