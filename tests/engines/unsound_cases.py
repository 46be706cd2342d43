"""Tensors whose memory is not what their shape says. `test_unsound_tensors.py` runs these in a process of their own."""

import contextlib
import mmap
import pickle
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests import processes
from unistep import InvalidTypeError, InvalidValueError, Model, TrainOneStep, UnistepError, _llvm
from unistep._steps.accumulation import GradientSums
from unistep.backends import _registry
from unistep.callbacks import Callback, EarlyStop
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import SGD, Adam, Momentum
from unistep.optimizers._base import core_of
from unistep.parallel import connect

SHAPE = (4, 64)
VALUES = np.arange(256, dtype="float32").reshape(SHAPE)
BEYOND = "reaches beyond its storage"
WITH_MEMORY = ("numpy", "torch", "paddle", "mindspore", "jax")


def spoil(framework, tensor, kept=64):
    """Take away all but `kept` bytes of a tensor's memory, in place, and give the error that says so."""
    if framework.name == "jax":
        (tensor.get_raw_value() if hasattr(tensor, "get_raw_value") else tensor).delete()
        return "has been deleted"
    if framework.name == "numpy":
        tensor.base.resize(kept // tensor.itemsize, refcheck=False)
    elif framework.name == "paddle":
        framework.library.zeros([max(kept // tensor.element_size(), 1)], tensor.dtype)._share_buffer_to(tensor)
    else:
        tensor.untyped_storage().resize_(kept)
    return BEYOND


def own(framework, values, dtype="float32", *, as_weight=False):
    """A tensor whose memory `spoil` can take."""
    if framework.name == "numpy":
        return np.array(values, dtype).view()
    tensor = framework.tensor(values, dtype)
    tensor = tensor.clone() if framework.name == "torch" else tensor
    return framework._weight(tensor) if as_weight else tensor


class Update:
    """Three weights, of which the tests replace or spoil the middle one, or its gradient."""

    def __init__(self, framework, optimizer, warm, dtype="float32"):
        self.framework, self.optimizer = framework, optimizer
        self.weights = [own(framework, np.zeros(SHAPE), dtype, as_weight=True) for _ in range(3)]
        self.grads = [own(framework, np.zeros(SHAPE), dtype) for _ in range(3)]
        for _ in range(warm):
            self()
        self.grads = [own(framework, VALUES, dtype) for _ in range(3)]

    def __call__(self):
        self.optimizer.apply_gradients(zip(self.grads, self.weights, strict=True))

    def is_refused(self, message, error=InvalidValueError):
        count = self.optimizer.step_count
        with pytest.raises(error, match=message):
            self()
        assert self.optimizer.step_count == count
        assert not any(self.framework.numpy(weight).any() for weight in self.weights[::2])


@pytest.mark.on(*WITH_MEMORY)
@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize("victim", ["weights", "grads"])
@pytest.mark.parametrize("kept", [0, 64, VALUES.nbytes - 4])
def test_memory_that_has_shrunk(framework, engine, warm, victim, kept):
    update = Update(framework, Momentum(1.0, grad_clip=ClipByGlobalNorm(1.0), engine=engine), warm)
    update.is_refused("'weight_1' " + spoil(framework, getattr(update, victim)[1], kept))


@pytest.mark.on(*WITH_MEMORY)
@pytest.mark.parametrize("victim", ["weights", "grads"])
@pytest.mark.parametrize(("dtype", "state_dtype"), [("float16", None), ("float32", "bfloat16")])
def test_with_a_master_copy_or_rounded_state(framework, victim, dtype, state_dtype):
    update = Update(framework, Momentum(1.0, state_dtype=state_dtype), 1, dtype)
    update.is_refused(spoil(framework, getattr(update, victim)[1]))


@pytest.mark.on("torch", "paddle")
@pytest.mark.parametrize("victim", ["weights", "grads"])
def test_without_the_native_loop(framework, monkeypatch, victim):
    monkeypatch.setattr(_llvm, "obstacle", lambda: "it is turned off")
    update = Update(framework, SGD(1.0, engine="ops"), 2)
    if framework.name == "torch":
        good, update.grads[1] = update.grads[1], nested(framework.library)
        update.is_refused("is a nested tensor")
        update.grads[1] = good
        update = Update(framework, SGD(1.0, engine="ops"), 2)
    update.is_refused(spoil(framework, getattr(update, victim)[1]))


@pytest.mark.on("numpy", "torch", "paddle", "mindspore")
@settings(max_examples=25)
@given(start=st.integers(0, 40), size=st.integers(1, 40), room=st.integers(1, 90), as_weight=st.booleans())
def test_a_view_is_taken_exactly_if_it_lies_within_its_storage(framework, start, size, room, as_weight):
    """After an update with a view of the same shape at another offset."""

    def view(whole, start):
        if framework.name == "numpy":
            return np.lib.stride_tricks.as_strided(whole[start : start + 1] if start < room else whole[-1:], [size])
        if framework.name == "paddle":
            return framework.library.as_strided(whole, [size], [1], 4 * start)
        return whole[start : start + size]

    shrinks = framework.name in ("torch", "mindspore")
    whole = own(framework, np.arange(max(room, start + size) if shrinks else room))
    start = min(start, room - 1) if framework.name == "numpy" else start
    doubtful, sound = view(whole, start), own(framework, np.ones(size), as_weight=True)
    as_weight &= framework.name != "mindspore"  # A Parameter would be a copy of the view.
    optimizer = SGD(1.0, engine="fused")
    if not as_weight:
        optimizer.apply_gradients([(own(framework, np.zeros(size)), sound)])
    if shrinks:
        spoil(framework, whole, 4 * room)
    pairs = [(sound, doubtful) if as_weight else (doubtful, sound)]
    if start + size > room:
        with pytest.raises(InvalidValueError, match=BEYOND):
            optimizer.apply_gradients(pairs)
    else:
        before = framework.numpy(pairs[0][1]) - framework.numpy(pairs[0][0])
        optimizer.apply_gradients(pairs)
        assert_array_equal(framework.numpy(pairs[0][1]), before)


@pytest.mark.on("torch", "paddle", "mindspore")
def test_a_gradient_cut_from_tensors_of_changing_size_needs_no_new_plan(framework):
    weight, optimizer, plans = framework.weight(np.zeros(4)), SGD(1.0), []
    for size in (8, 9, 12):
        optimizer.apply_gradients([(framework.tensor(np.arange(size))[-4:], weight)])
        plans.append(core_of(optimizer).plan)
    assert plans[0] is plans[1] is plans[2]
    assert_array_equal(framework.numpy(weight), [-17, -20, -23, -26])


def lent(framework, array):
    """A weight in an array's own memory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if framework.name == "torch":
            return framework._weight(framework.library.from_numpy(array))
        if framework.name == "paddle":
            return framework.library.Tensor(value=array, place=framework.library.CPUPlace(), zero_copy=True)
        if framework.name == "mindspore":
            return framework._weight(framework._tensor.from_numpy(array))
        return array


@pytest.mark.on("numpy", "torch", "paddle", "mindspore")
@pytest.mark.parametrize("warm", [0, 2])
def test_a_file_that_is_mapped_for_reading(framework, engine, warm, tmp_path):
    np.save(tmp_path / "weight.npy", VALUES)
    update = Update(framework, SGD(1.0, engine=engine), warm)
    borrowed = lent(framework, np.asarray(np.load(tmp_path / "weight.npy", mmap_mode="r")))
    good, update.weights[1] = update.weights[1], borrowed
    update.is_refused("read-only")
    update.weights[1], update.grads[1] = good, borrowed
    update()
    assert_array_equal(framework.numpy(good), -VALUES)


@pytest.mark.on("numpy")
@pytest.mark.parametrize("victim", ["weights", "grads"])
def test_shared_memory_that_has_been_closed(engine, victim, framework):
    update, memory = Update(framework, SGD(0.0, engine=engine), 0), mmap.mmap(-1, VALUES.nbytes)
    getattr(update, victim)[1] = np.ndarray(SHAPE, "float32", memory)
    update()
    memory.close()
    update.is_refused(BEYOND)


@pytest.mark.on("numpy")
def test_state_that_was_unpickled_from_read_only_buffers(framework):
    """As from Ray's store, or joblib's `mmap_mode`. Only the weight is given memory that can be written."""
    weight, optimizer, buffers = np.zeros(SHAPE, "float32"), Momentum(1.0, momentum=0.5), []
    optimizer.apply_gradients([(VALUES, weight)])
    data = pickle.dumps((weight, optimizer), 5, buffer_callback=buffers.append)
    buffers = [bytearray(buffers[0].raw()), *(bytes(each.raw()) for each in buffers[1:])]
    weight, optimizer = pickle.loads(data, buffers=buffers)
    optimizer.apply_gradients([(VALUES, weight)])
    assert_array_equal(weight, -2.5 * VALUES)
    assert buffers[1] == VALUES.tobytes()


def step_with_idle_weight(framework, **options):
    """Its loss reads `idle` only when asked, so that the framework's own passes do not come upon it first."""

    def forward(self, x, uses_both=False):
        return framework.sum(self.used * x) + (framework.sum(self.idle * x) if uses_both else 0)

    used, idle = (own(framework, VALUES, as_weight=True) for _ in range(2))
    net = framework.module(forward, used=used, idle=idle)
    return TrainOneStep(net, Adam(), compile=False, **options), idle, framework.tensor(VALUES)


@pytest.mark.on("torch", "paddle", "mindspore", "jax")
@pytest.mark.long("jax")
def test_the_average_of_a_weight_that_has_shrunk(framework):
    step, idle, batch = step_with_idle_weight(framework, ema=0.5)
    step(batch, uses_both=True)
    step(batch)
    message = spoil(framework, idle)
    if framework.name != "jax":  # Its passes take every weight, and JAX refuses this one.
        with pytest.raises(InvalidValueError, match=message):
            step(batch)
    with pytest.raises(InvalidValueError, match=message), step.averaged_weights():
        pass
    assert step.optimizer.step_count == 2


@pytest.mark.on("torch", "paddle", "mindspore", "jax")
def test_saving_and_loading_a_weight_that_has_shrunk(framework, tmp_path):
    step_with_idle_weight(framework)[0].save(tmp_path / "good")
    step, idle, _ = step_with_idle_weight(framework)
    message = spoil(framework, idle)
    for action in (step.save, step.load):
        with pytest.raises(UnistepError, match=message):
            action(tmp_path / "good")


@pytest.mark.on(*WITH_MEMORY)
@pytest.mark.parametrize(
    ("victim", "warm"), [("weight", 0), ("weight", 2), ("gradient", 0), ("gradient", 2), ("sum", 2)]
)
def test_the_sums_of_a_window(framework, victim, warm):
    sums, weight = GradientSums(_registry.load(framework.name)), own(framework, VALUES, as_weight=True)
    grad = own(framework, VALUES)
    for _ in range(warm):
        sums.add([grad], [weight], 1.0)
    (total,) = sums.totals([weight])
    if (victim, framework.name) == ("sum", "numpy"):
        total.flags.writeable, message = False, "read-only"
    else:
        message = spoil(framework, weight if victim == "weight" else grad if victim == "gradient" else total)
    with pytest.raises(InvalidValueError, match=message):
        sums.add([grad], [weight], 1.0)


@pytest.mark.on(*WITH_MEMORY)
def test_a_clip_alone_and_a_sum_over_ranks(framework):
    grad = own(framework, VALUES)
    message = spoil(framework, grad)
    # A communicator leaves NumPy's arrays to NumPy.
    for action in (ClipByGlobalNorm(1.0), connect().sum)[: 1 if framework.name == "numpy" else 2]:
        with pytest.raises(InvalidValueError, match=message):
            action([grad])


@pytest.mark.on("paddle", "mindspore")  # torch cannot resize a storage that has been copied to NumPy.
@pytest.mark.parametrize("spoils_first", [False, True])
def test_copying_and_restoring_the_best_weights(framework, spoils_first):
    used, idle = (own(framework, VALUES, as_weight=True) for _ in range(2))

    class Spoil(Callback):
        def on_epoch_end(self, run, figures):
            spoil(framework, idle)

    net = framework.module(lambda self, x: self.used * x, used=used, idle=idle)
    callbacks = [EarlyStop("loss", restore_best=True), Spoil()][:: -1 if spoils_first else 1]
    with pytest.raises(InvalidValueError, match=BEYOND):
        Model(net, framework.mse, SGD(0.0), compile=False).train(1, [(VALUES, VALUES)], callbacks=callbacks)


# Each framework's own kinds of tensor


def nested(torch, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor(list(torch.tensor(VALUES)), **options)


def fake(torch):
    with torch._subclasses.FakeTensorMode():
        return torch.ones(SHAPE)


def shrunk(tensor, part=lambda tensor: tensor):
    part(tensor).untyped_storage().resize_(0)
    return tensor


def subclass(torch):
    return torch.tensor(VALUES).as_subclass(type("Subclass", (torch.Tensor,), {}))


def wrapper(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(torch.tensor(VALUES), torch.tensor(VALUES))


def compressed(torch, starts, columns):
    return torch.sparse_csr_tensor(starts, columns, [1.0] * len(columns), SHAPE, check_invariants=False)


# A way to make it from torch and the values, and the errors as a gradient and as a weight. None if it works.
TORCH_KINDS = {
    "nested": (lambda torch, _: nested(torch), "is a nested tensor", "is a nested tensor"),
    "jagged": (lambda torch, _: nested(torch, layout=torch.jagged), "is a nested tensor", "is a nested tensor"),
    "meta": (lambda _, values: values.to("meta"), "meta device", "meta device"),
    "fake": (lambda torch, _: fake(torch), "is a fake tensor", "is a fake tensor"),
    "mkldnn": (lambda _, values: values.to_mkldnn(), None, "opaque layout"),
    "quantized": (lambda torch, values: torch.quantize_per_tensor(values, 1, 0, torch.qint8), "qint8", "qint8"),
    "coo": (lambda _, values: values.to_sparse(), None, "is sparse"),
    "csr": (lambda _, values: values.to_sparse_csr(), None, "is sparse"),
    "bsc": (lambda _, values: values.to_sparse_bsc((2, 4)), None, "is sparse"),
    "coo, freed": (lambda _, values: shrunk(values.to_sparse(), lambda each: each._values()), BEYOND, BEYOND),
    "csr, far column": (lambda torch, _: compressed(torch, [0, 1, 1, 1, 1], [64]), "outside its shape", "is sparse"),
    "csr, far row": (lambda torch, _: compressed(torch, [0, 10**9, 1, 1, 1], [0]), "outside its shape", "is sparse"),
    "functional": (lambda torch, values: torch._to_functional_tensor(values), "functionalize", "functionalize"),
    "negative": (lambda torch, values: torch._neg_view(-values), None, None),
    "copy on write": (lambda _, values: values._lazy_clone(), None, None),
    "subclass": (lambda torch, _: subclass(torch), None, None),
    "subclass, freed": (lambda torch, _: shrunk(subclass(torch)), BEYOND, BEYOND),
    "wrapper": (lambda torch, _: wrapper(torch), "cannot be copied into plain memory", None),
    "wrapper, freed": (lambda torch, _: shrunk(wrapper(torch), lambda each: each.b), BEYOND, BEYOND),
    "escaped from vmap": (
        lambda torch, values: torch._C._functorch._add_batch_dim(values[None], 0, 1),
        "cannot be copied into plain memory",
        "no memory of its own",
    ),
}


@pytest.mark.on("torch")
@pytest.mark.filterwarnings("ignore::UserWarning:tests", "ignore::DeprecationWarning")
@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize("victim", ["weights", "grads"])
@pytest.mark.parametrize("kind", TORCH_KINDS)
@pytest.mark.long("torch", unless=lambda kind, **_: kind not in ("jagged", "fake"))  # They import torch's compiler.
def test_torchs_kinds(framework, capfd, kind, victim, warm):
    torch, (make, of_gradient, of_weight) = framework.library, TORCH_KINDS[kind]
    update, tensor = Update(framework, SGD(1.0), warm), make(torch, torch.tensor(VALUES))
    if victim == "grads":
        update.grads[1] = tensor
    else:
        torch.utils.swap_tensors(update.weights[1], tensor)  # The plan's own object becomes it.
    if message := of_gradient if victim == "grads" else of_weight:
        update.is_refused(message, (InvalidValueError, InvalidTypeError))
    else:
        update()
        found = getattr(update.weights[1], "a", update.weights[1])
        assert_array_equal(found.numpy(force=True), -VALUES if victim == "grads" else 0)
    assert not capfd.readouterr().err


@pytest.mark.on("torch")
@pytest.mark.parametrize("warm", [0, 2])
def test_symbolic_zeros_and_conjugates(framework, warm):
    torch, update = framework.library, Update(framework, SGD(1.0), warm)
    torch.utils.swap_tensors(update.weights[1], torch._efficientzerotensor(SHAPE))
    update.is_refused("no memory of its own")

    update = Update(framework, SGD(1.0), warm, "complex64")
    update.grads[:2] = torch._efficientzerotensor(SHAPE, dtype=torch.complex64), torch.tensor(1j * VALUES).conj()
    update()
    assert_array_equal([framework.numpy(weight) for weight in update.weights], [0 * VALUES, 1j * VALUES, -VALUES])


@pytest.mark.on("torch")
@pytest.mark.long("torch")
@pytest.mark.parametrize("fault", ["freed", "too small"])
def test_a_distributed_gradient_whose_part_is_not_what_it_claims(framework, tmp_path, monkeypatch, fault):
    from torch import distributed
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    with contextlib.ExitStack() as on_exit:
        on_exit.callback(distributed.destroy_process_group)
        mesh = init_device_mesh("cpu", (1,))

        def spread(rows):
            part = own(framework, VALUES[:rows])
            return DTensor.from_local(part, mesh, [Shard(0)], shape=framework.library.Size(SHAPE), stride=(64, 1))

        weight, optimizer = framework._weight(spread(4)), SGD(1.0)
        optimizer.apply_gradients([(spread(4), weight)])
        grad = spread(1) if fault == "too small" else shrunk(spread(4), lambda each: each._local_tensor)
        with pytest.raises(UnistepError, match=BEYOND if fault == "freed" else r"part of shape \(1, 64\)"):
            optimizer.apply_gradients([(grad, weight)])
        assert not weight.to_local().any()


@pytest.mark.on("paddle")
@pytest.mark.parametrize("victim", ["weights", "grads"])
def test_paddles_freed_and_stretched_tensors(framework, victim):
    for way in ("_clear_data", "_clear_to_zero_allocation"):
        update = Update(framework, SGD(1.0), 2)
        getattr(getattr(update, victim)[1], way)()
        update.is_refused("has no memory")

    update = Update(framework, SGD(1.0), 2)
    tensor = getattr(update, victim)[1]
    tensor.stop_gradient = True
    tensor.set_(framework.tensor([1, 2]), list(SHAPE), [64, 1])
    update.is_refused(BEYOND)


@pytest.mark.on("paddle")
def test_paddle_borrows_memory_that_is_walked_backwards(framework):
    update = Update(framework, SGD(1.0), 0)
    update.grads[1] = framework.library.from_dlpack(VALUES.copy()[::-1])
    for _ in range(2):
        update()
    assert_array_equal(framework.numpy(update.weights[1]), -2 * VALUES[::-1])


@pytest.mark.on("mindspore")
@pytest.mark.parametrize("warm", [0, 2])
def test_mindspores_meta_device(framework, warm):
    from mindspore import mint

    update = Update(framework, SGD(1.0), warm)
    update.grads[1] = mint.empty(SHAPE, device="meta")
    update.is_refused("meta device")


@pytest.mark.on("mindspore")
def test_a_gradient_that_is_still_being_computed_is_sound(framework):
    matrix, weight, optimizer = framework.tensor(np.ones((512, 512))), framework.weight(np.zeros((512, 512))), SGD(1.0)
    for _ in range(3):
        optimizer.apply_gradients([(matrix @ matrix @ matrix, weight)])
    assert_array_equal(framework.numpy(weight), -3 * 512**2)


@pytest.mark.on("jax")
@pytest.mark.parametrize("warm", [0, 2])
@pytest.mark.parametrize("victim", ["weights", "grads"])
def test_an_array_that_is_not_row_major(framework, victim, warm):
    update, array = Update(framework, SGD(1.0), warm), framework.library.from_dlpack(np.asfortranarray(VALUES))
    if victim == "grads":
        update.grads[1] = array
    else:
        update.weights[1].set_raw_value(array)
    update()
    assert_array_equal(framework.numpy(update.weights[1]), -VALUES if victim == "grads" else 0)
    assert_array_equal(array, VALUES)


@pytest.mark.on("jax")
def test_an_array_that_was_donated(framework):
    import jax

    update = Update(framework, SGD(1.0), 2)
    taken = jax.jit(lambda array: array + 1, donate_argnums=0)(update.weights[1].get_value())
    update.is_refused("donated")
    assert_array_equal(taken, 1)


@pytest.mark.on("torch", "jax")
@pytest.mark.long("torch", "jax")
def test_a_keras_variable(framework, monkeypatch):
    """It comes last, for importing Keras changes the backend."""
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with processes.without_keras_extras():
        import keras

    for victim in ("weight", "gradient"):
        variable, grad, optimizer = keras.Variable(VALUES), own(framework, VALUES), SGD(1.0)
        if framework.name == "torch":
            variable.value.data = variable.value.data.clone()
        optimizer.apply_gradients([(grad, variable)])
        with pytest.raises(InvalidValueError, match=spoil(framework, variable.value if victim == "weight" else grad)):
            optimizer.apply_gradients([(grad, variable)])
