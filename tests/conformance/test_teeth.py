"""The suite catches faults that are planted in the backend of docs/writing-a-backend.md."""

import contextlib
import importlib
import sys
import types

import numpy as np
import pytest

import unistep
from tests.conformance import toy_package
from tests.optimizers.bfloat16 import definition
from unistep.backends import Layout, _registry
from unistep.testing import CHECKS

BY_NAME = {check.__name__: check for check in CHECKS}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = toy_package.write(tmp_path_factory.mktemp("toy"))
    toy_package.declare(folder, "toy", toy="toy.backend:ToyBackend")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        _registry.plug_ins.cache_clear()
        backend = importlib.import_module("toy.backend")
        yield types.SimpleNamespace(
            adapter=importlib.import_module("test_conformance").ToyAdapter,
            backend=backend.ToyBackend,
            tensors=backend.ToyTensors,
            library=backend.ToyTensors.library,
            toy=backend.toy,
        )
    _registry.plug_ins.cache_clear()
    del sys.modules["test_conformance"]


def tensor(values):
    return sys.modules["toy"].Tensor(values)


def each_weight(change):
    return lambda real: lambda self, module: [change(info) for info in real(self, module)]


def each_gradient(change):
    def planted(real):
        def differentiate(self, problem):
            loss, aux, grads = real(self, problem)
            return loss, aux, change(grads, problem)

        return differentiate

    return planted


def by(replacement):
    return lambda real: replacement


def stays_in_training(real):
    def training(self, module):
        for layer in (module, *(member for _, _, member in module.walk() if hasattr(member, "training"))):
            layer.training = True
        return contextlib.nullcontext(module)

    return training


def twice(real):
    return lambda self, problem: [real(self, problem) for _ in range(2)][1]


def swallowing(real):
    def differentiate(self, problem):
        with contextlib.suppress(ZeroDivisionError):
            return real(self, problem)
        return real(self, problem)

    return differentiate


# By fault: the member that it replaces, a function from the real one to the faulty one, and the checks that must fail.
FAULTS = {
    "owns takes lists": (
        "tensors.owns",
        lambda real: lambda self, thing: real(self, thing) or isinstance(thing, list),
        "tensors_are_recognised",
    ),
    "every type is float32": (
        "tensors.describe",
        lambda real: lambda self, t: real(self, t)._replace(dtype="float32"),
        "tensors_are_described a_gradient_that_does_not_fit_is_refused numpy_arguments_become_tensors",
    ),
    "strides count bytes": (
        "tensors.describe",
        lambda real: lambda self, t: real(self, t)._replace(strides=t.data.strides),
        "memory_is_where_it_is_described",
    ),
    "a transpose is described as row-major": (
        "tensors.describe",
        lambda real: lambda self, t: real(self, tensor(t.data.copy() if t.data.flags.f_contiguous else t.data)),
        "gradients_may_lie_anywhere",
    ),
    "to_numpy is a view": ("tensors.to_numpy", by(lambda self, t: t.data), "to_numpy_copies"),
    "from_numpy is a view": ("tensors.from_numpy", by(lambda self, array, device: tensor(array)), "from_numpy_copies"),
    "from_numpy narrows float64": (
        "tensors.from_numpy",
        by(lambda self, array, device: tensor(array.astype("float32" if array.dtype == float else array.dtype))),
        "from_numpy_copies float64_weights_keep_their_precision",
    ),
    "assign does nothing": (
        "tensors.assign",
        by(lambda self, target, value: None),
        "assign_overwrites momentum_follows_its_formula adamw_follows_its_formula a_run_resumes_exactly "
        "the_average_is_swapped_in_and_out float16_weights_have_a_master",
    ),
    "assign shares the source's memory": (
        "tensors.assign",
        by(lambda self, target, value: setattr(target, "data", value.data)),
        "assign_overwrites",
    ),
    "a write to a block is lost": (
        "toy.Tensor.__setitem__",
        by(lambda self, index, value: None),
        "blocks_are_read_and_written",
    ),
    "copy is a view": (
        "tensors.copy",
        by(lambda self, t: tensor(t.data)),
        "copies_are_not_views a_weight_in_aux_is_a_copy micro_batches_equal_one_batch",
    ),
    "cast does nothing": ("tensors.cast", by(lambda self, t, dtype: t), "casts_round_to_nearest"),
    "reshape is column-major": (
        "library.reshape",
        by(lambda t, shape: tensor(t.data.reshape(shape, order="F"))),
        "layouts_are_applied operations_on_axes_match_numpy",
    ),
    "a function is missing": ("library.tanh", by(None), "the_library_is_complete"),
    "floor truncates": ("library.floor", by(lambda t: tensor(np.trunc(t.data))), "elementwise_operations_match_numpy"),
    "maximum loses a NaN": (
        "library.maximum",
        by(lambda a, b: tensor(np.fmax(a.data, b.data))),
        "nans_and_infinities_survive",
    ),
    "where lets the other side's NaN through": (
        "library.where",
        by(lambda c, a, b: tensor(c.data * a.data + ~c.data * b.data)),
        "nans_and_infinities_survive",
    ),
    "max loses a NaN": (
        "tensors.max",
        by(lambda self, t, axes: tensor(np.fmax.reduce(t.data, axes, keepdims=True))),
        "reductions_match_numpy",
    ),
    "sum loses a NaN": (
        "tensors.sum",
        by(lambda self, t, axes: tensor(np.nansum(t.data, axes, keepdims=True))),
        "reductions_match_numpy the_guard_changes_nothing",
    ),
    "sum is a mean": (
        "tensors.sum",
        by(lambda self, t, axes: tensor(t.data.mean(axes, keepdims=True))),
        "clips_give_new_tensors adafactor_follows_its_formula muon_follows_its_formula",
    ),
    "a complex number's parts are swapped": (
        "tensors.from_pairs",
        by(lambda self, t: tensor(t.data[..., 1] + 1j * t.data[..., 0])),
        "complex_weights_are_pairs_of_reals",
    ),
    "anything callable is a model": (
        "backend.is_module",
        by(lambda self, thing: callable(thing)),
        "models_are_recognised",
    ),
    "a tied weight comes twice": (
        "backend.weights",
        by(lambda self, m: [unistep.backends.WeightInfo(name, weight) for name, _, weight in m.walk()]),
        "weights_are_listed_once a_tied_weight_has_one_gradient",
    ),
    "names differ between instances": (
        "backend.weights",
        each_weight(lambda info: info._replace(name=f"{info.name}_{np.random.default_rng().integers(2**62)}")),
        "names_follow_from_the_structure",
    ),
    "the layout is missing": (
        "backend.weights",
        each_weight(lambda info: info._replace(layout=None)),
        "a_dense_layer_has_torchs_layout rules_see_torchs_layout a_checkpoint_is_in_torchs_layout",
    ),
    "the layout reshapes where it should transpose": (
        "backend.weights",
        each_weight(lambda info: info._replace(layout=Layout.of(info.weight.shape, shape=info.weight.shape[::-1]))),
        "a_dense_layer_has_torchs_layout rules_see_torchs_layout a_checkpoint_is_in_torchs_layout",
    ),
    "the layout is not said to come from a layer": (
        "backend.weights",
        each_weight(lambda info: info._replace(from_layer=False)),
        "a_dense_layer_has_torchs_layout",
    ),
    "a frozen weight is listed as trainable": (
        "backend.weights",
        each_weight(lambda info: info._replace(trainable=True)),
        "a_frozen_weight_has_no_gradient",
    ),
    "gradients come in reverse": (
        "backend.differentiate",
        each_gradient(lambda grads, problem: grads[::-1]),
        "gradients_are_right gradients_come_in_the_order_asked_for inputs_can_be_differentiated aux_passes_through "
        "a_step_follows_the_formulas",
    ),
    "an unused weight gets zeros": (
        "backend.differentiate",
        each_gradient(lambda grads, problem: [tensor(np.zeros(3, "float32")) if g is None else g for g in grads]),
        "an_unused_weight_has_no_gradient a_frozen_weight_has_no_gradient",
    ),
    "the forward pass runs twice": (
        "backend.differentiate",
        twice,
        "gradients_are_right a_step_trains_and_restores_the_mode",
    ),
    "the model's error is swallowed": ("backend.differentiate", swallowing, "an_error_in_the_model_comes_through"),
    "training mode is not entered": (
        "backend.training",
        by(lambda self, module: contextlib.nullcontext(module)),
        "a_step_trains_and_restores_the_mode dropout_acts_in_training_only",
    ),
    "training mode is not left": ("backend.training", stays_in_training, "a_step_trains_and_restores_the_mode"),
    "prediction trains": (
        "backend.predicting",
        by(lambda self, module: self.training(module)),
        "prediction_moves_no_statistics dropout_acts_in_training_only",
    ),
    "statistics are not put back": (
        "backend.buffers",
        by(lambda self, module: {}),
        "a_skipped_step_puts_the_statistics_back a_checkpoint_holds_the_statistics",
    ),
    "the generator is not saved": (
        "backend.random_sources",
        by(lambda self, modules: {}),
        "a_checkpoint_holds_the_generators",
    ),
    "precision is accepted and ignored": (
        "backend.mixed_precision",
        by(lambda self, *arguments: contextlib.nullcontext(lambda forward: forward)),
        "a_step_autocasts_to_float16 a_step_autocasts_to_bfloat16",
    ),
}


def failure(name, adapter):
    with pytest.raises(AssertionError, match=f"The toy backend fails {name}.\n  Required: ") as caught:
        BY_NAME[name](adapter)
    return str(caught.value)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(package, monkeypatch, fault):
    path, plant, names = FAULTS[fault]
    for name in names.split():
        BY_NAME[name](package.adapter())
    *owners, member = path.split(".")
    owner = package
    for each in owners:
        owner = getattr(owner, each)
    monkeypatch.setattr(owner, member, plant(getattr(owner, member)))
    for name in names.split():
        failure(name, package.adapter())


# The checks that fail if toy's adapter says the opposite of a capability.
CLAIMS = {
    "autodiff": "gradients_are_right",
    "unused_weights": "an_unused_weight_has_no_gradient",
    "recorded_graph": "a_computed_loss_has_gradients",
    "dropout": "a_checkpoint_holds_the_generators",
    "random_state": "a_checkpoint_holds_the_generators",
    "sparse_gradients": "sparse_gradients_add_their_repeats",
    "float64": "float64_weights_keep_their_precision",
    "float16": "float16_weights_have_a_master",
    "bfloat16": "bfloat16_weights_have_a_master",
    "complex64": "complex_weights_are_pairs_of_reals",
    "float16_autocast": "a_step_autocasts_to_float16",
    "bfloat16_autocast": "a_step_autocasts_to_bfloat16",
    "fused_engine": "memory_is_where_it_is_described",
    "compiler": "a_step_says_whether_it_compiles",
}


@pytest.mark.parametrize("capability", CLAIMS)
def test_a_false_declaration_is_caught(package, capability):
    adapter = package.adapter()
    adapter.lacks = set(adapter.lacks) ^ {capability}
    failure(CLAIMS[capability], adapter)


def test_every_check_is_seen_to_fail():
    assert len(BY_NAME) == len(CHECKS)
    assert {name for _, _, names in FAULTS.values() for name in names.split()} | {*CLAIMS.values()} == set(BY_NAME)


def test_the_page_shows_a_real_failure(package, monkeypatch):
    monkeypatch.setattr(package.tensors, "copy", lambda self, t: tensor(t.data))
    assert f"AssertionError: {failure('copies_are_not_views', package.adapter())}\n```" in toy_package.PAGE


def test_a_method_that_the_adapter_lacks_is_named(package):
    adapter = package.adapter()
    adapter.lacks = ()
    advice = "ToyAdapter must define embedding(), or have 'sparse_gradients' in `lacks`"
    assert advice in failure("sparse_gradients_add_their_repeats", adapter)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"lacks": {"autodif"}}, "ToyAdapter.lacks is {'autodif'}. It must be a set of: autodiff, "),
        ({"lacks": "autodiff"}, "ToyAdapter.lacks is 'autodiff'"),
        ({"backend": "tory"}, "ToyAdapter.backend is 'tory', and the backends are: .*toy. Install"),
    ],
)
def test_a_bad_adapter_is_refused(package, attributes, message):
    vars(adapter := package.adapter()).update(attributes)
    with pytest.raises(unistep.InvalidValueError, match=message):
        CHECKS[0](adapter)
    with pytest.raises(unistep.InvalidTypeError, match="not the class ToyAdapter"):
        CHECKS[0](package.adapter)


def test_a_buffer_that_cannot_be_put_back_raises(package):
    def forward(model, x):
        model.seen = tensor(np.zeros(2))
        return (x * model.scale).sum()

    adapter = package.adapter()
    model = adapter.model(forward, scale=adapter.weight([1.0], "float32"), seen=tensor(np.zeros(1)))
    step = unistep.TrainOneStep(model, unistep.optimizers.SGD(on_nonfinite="raise"))
    with pytest.raises(unistep.UnsupportedError, match="the buffer 'seen' or changed its shape"):
        step(np.array([np.nan]))


def test_a_backend_can_leave_out_complex_types(package, monkeypatch):
    monkeypatch.delattr(package.tensors, "as_pairs")
    monkeypatch.delattr(package.tensors, "from_pairs")
    adapter = package.adapter()
    failure("complex_weights_are_pairs_of_reals", adapter)
    adapter.lacks = {*adapter.lacks, "complex64"}
    BY_NAME["complex_weights_are_pairs_of_reals"](adapter)


def test_a_backend_without_bfloat16_or_operations_on_bits_keeps_bfloat16_state(package, engine):
    grad, optimizer = definition.awkward(60).reshape(3, 20), definition.keep(engine=engine)
    weight = package.toy.Weight(np.zeros_like(grad))
    for count in (1, 2):
        optimizer.apply_gradients([(tensor(grad), weight)])
        definition.assert_same(definition.states(optimizer)[0], definition.expected(grad, count))
    assert definition.held_bytes(optimizer) == 3 * 2 * grad.size
