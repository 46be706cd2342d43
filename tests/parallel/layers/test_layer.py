"""A `LayerParallel` in one process, on each framework."""

import copy
import functools
import gc
import weakref

import numpy as np
import pytest

from tests.parallel.layers import stacks, tanh
from tests.parallel.layers.stacks import passes, tanh_stack
from tests.parallel.layers.tanh import error, flat
from unistep import ConvergenceWarning, TrainOneStep, UnistepError, WithGrad, WithLoss
from unistep.optimizers import SGD
from unistep.parallel import LayerParallel

ROUNDING = {"float32": 2e-6, "float64": 1e-14}


def worst(found, expected):
    return max(error(found[0], expected[0]), error(found[1], expected[1]), error(flat(found[2]), flat(expected[2])))


@pytest.mark.parametrize("dtype", ROUNDING)
def test_one_level_is_the_serial_network(autodiff, dtype):
    layers, *batch = tanh.draw(7)
    stack = tanh_stack(autodiff, layers, 2, dtype)
    assert isinstance(stack, LayerParallel)
    assert stack.last is None
    assert worst(passes(autodiff, stack, *batch, dtype), tanh.exact(layers, *batch, 2)) < ROUNDING[dtype]
    assert stack.last == (((), True, 7), ((), True, 7))
    assert worst(passes(autodiff, stack.to_serial(), *batch, dtype), tanh.exact(layers, *batch, 2)) < ROUNDING[dtype]


def test_two_levels_are_exact_after_as_many_iterations_as_intervals(autodiff):
    layers, *batch = tanh.draw(12)
    stack, exact = tanh_stack(autodiff, layers, 4, "float64", levels=2, iterations=3), tanh.exact(layers, *batch, 4)
    assert worst(passes(autodiff, stack, *batch, "float64"), exact) < 1e-14
    stack.iterations = 1
    assert worst(passes(autodiff, stack, *batch, "float64"), exact) > 1e-3


def halve(state, level):
    return (state[::2] + state[1::2]) / 2


@pytest.mark.parametrize(
    ("options", "as_method"),
    [
        ({}, {}),
        ({"coarse_weights": "first", "relaxation": "F", "full_multigrid": True}, {"relaxations": (0, 0)}),
        ({"relaxation": ["FCF", "F"], "skip_down_cycle": False, "spatial": ...}, {"relaxations": (1, 0)}),
    ],
)
def test_an_unconverged_result_is_that_of_the_solver_on_numpy(autodiff, options, as_method):
    layers, *batch = tanh.draw(11, batch=8)
    as_method = as_method | {name: options[name] for name in ("full_multigrid", "skip_down_cycle") if name in options}
    if "spatial" in options:
        library = autodiff.library
        options = options | {"spatial": (halve, lambda u, level: library.reshape(library.stack([u, u], 1), (-1, 4)))}
        as_method["spatial"] = halve, lambda u, level: np.repeat(u, 2, 0)
    stack = tanh_stack(autodiff, layers, 2, "float64", levels=3, coarsening=2, iterations=2, **options)
    expected = tanh.solved(layers, *batch, 2, 3, tanh.method(3, 2, **as_method), 2, "coarse_weights" not in options)
    assert worst(passes(autodiff, stack, *batch, "float64"), expected) < 1e-13
    assert worst(expected, tanh.exact(layers, *batch, 2)) > 1e-6
    assert stack.last.forward.residuals == pytest.approx(expected[3].residuals, rel=1e-6)
    assert stack.last.backward.residuals == pytest.approx(expected[4].residuals, rel=1e-6)
    assert stack.last.critical_path == stack.critical_path()


@pytest.mark.on("torch", "paddle")  # The others take long, and the test above ties them to the same solver.
def test_the_error_at_256_layers_is_that_of_the_prototype(autodiff):
    layers, *batch = tanh.draw(256, 16)
    found = passes(autodiff, tanh_stack(autodiff, layers, 2, levels=4, iterations=2), *batch)
    assert 3e-3 / 3 < error(flat(found[2]), flat(tanh.exact(layers, *batch, 2)[2])) < 3e-3 * 3


@pytest.mark.on("torch")
def test_the_critical_path_on_64_ranks_is_16_times_shorter_than_serial(autodiff):
    stack = LayerParallel(lambda index: autodiff.tanh_layer(), 1024, 1, levels=5, iterations=(2, 1))
    # The prototype's 118, and one step forward for each of a rank's 4 + 1 + 1 + 1 coarse steps.
    assert stack.critical_path(ranks=64) == 118 + 7 <= 2048 / 16
    assert stack.critical_path(ranks=2) > 2048


@pytest.mark.on("torch")
def test_the_critical_path_counts_every_call_of_a_block(autodiff):
    layers, *batch = tanh.draw(21)
    stack, counted = tanh_stack(autodiff, layers, 1, levels=3), []
    passes(autodiff, stack, *batch)

    def count(block, inputs, output):
        counted.append("forward")
        if output.requires_grad:
            output.register_hook(lambda grad: counted.append("backward"))

    for block in stacks.blocks_of(stack).values():
        block.register_forward_hook(count)
    passes(autodiff, stack, *batch)
    assert len(counted) == stack.last.critical_path


def test_a_warm_start_goes_on_from_the_last_call(autodiff):
    layers, data, target = tanh.draw(8)
    stack = tanh_stack(autodiff, layers, 2, "float64", levels=2, coarsening=2, iterations=1, warm_start=True)
    exact = tanh.exact(layers, data, target, 2)
    errors = [worst(passes(autodiff, stack, data, target, "float64"), exact) for _ in range(6)]
    assert errors[0] > 0.1
    assert errors[-1] < 1e-14
    cold = tanh.solved(layers, data[:2], target[:2], 2, 2, tanh.method(2, 1), 2)
    assert worst(passes(autodiff, stack, data[:2], target[:2], "float64"), cold) < 1e-13
    passes(autodiff, stack, data[:2] * np.nan, target[:2], "float64")
    assert not stack.last.forward.converged
    assert worst(passes(autodiff, stack, data[:2], target[:2], "float64"), cold) < 1e-13


@pytest.mark.on("torch")
def test_a_warm_start_does_not_carry_a_spike_into_the_next_call(autodiff):
    layers, data, target = tanh.draw(16)
    stack = tanh_stack(autodiff, layers, 1, levels=2, warm_start=True)
    passes(autodiff, stack, data, target * 1e4)
    assert worst(passes(autodiff, stack, data, target), tanh.exact(layers, data, target, 1)) < 0.1


@pytest.mark.on("torch")
def test_a_missed_tolerance_and_divergence_warn(autodiff):
    layers, data, target = tanh.draw(32)
    stack = tanh_stack(autodiff, layers, 2, levels=2, iterations=(8, 1), tolerance=1e-5)
    with pytest.warns(ConvergenceWarning, match="backward solve .* missed its tolerance") as caught:
        reports = [passes(autodiff, stack, data, target) and stack.last for _ in range(10)]
    assert ["10th time" in str(each.message) for each in caught] == [False, True]
    forward, backward = reports[0]
    assert (forward.converged, backward.converged) == (True, False)
    assert forward.residuals[-1] <= 1e-5 < forward.residuals[-2]
    # Steps of u - 0.9 u are stable, and four times that is not.
    stiff = LayerParallel(lambda index: autodiff.dense(-np.eye(4), np.zeros(4)), 32, 32 * 0.9, levels=2)
    with pytest.warns(ConvergenceWarning, match="forward solve .* is diverging"):
        autodiff.evaluate(stiff, autodiff.tensor(data))


def test_statistics_move_once_and_as_in_the_serial_network(autodiff):
    layers, *batch = tanh.draw(6, batch=16)
    stack = LayerParallel(lambda i: stacks.noisy_block(autodiff, layers[i], 0.0), 6, 1, levels=2, iterations=2)
    serial = stack.to_serial()
    assert worst(passes(autodiff, stack, *batch), passes(autodiff, serial, *batch)) < 1e-5
    for block, twin in zip(stacks.blocks_of(stack).values(), serial.blocks, strict=True):
        np.testing.assert_allclose(autodiff.statistics(block.norm), autodiff.statistics(twin.norm), atol=1e-6)
        assert np.abs(autodiff.statistics(block.norm)[0]).max() > 1e-3
    data = autodiff.tensor(batch[0])
    np.testing.assert_allclose(autodiff.evaluate(stack, data), autodiff.evaluate(serial, data), atol=1e-5)
    np.testing.assert_allclose(autodiff.evaluate(stack, data), autodiff.evaluate(stack.to_serial(), data), atol=1e-5)


def test_a_layer_keeps_one_mask_of_its_own_through_a_step(autodiff):
    seen = {index: [] for index in range(8)}

    def make_block(index):
        def forward(self, u):
            mask = self.drop(u * 0 + 1)
            seen[index].append(autodiff.numpy(mask).tobytes())
            return mask * self.dense(u)

        dense = autodiff.dense(np.eye(8), np.zeros(8))
        return stacks.module(autodiff, forward, drop=autodiff.dropout(0.5), dense=dense)

    stack, data, masks = LayerParallel(make_block, 8, 1, levels=2, iterations=2), np.ones((16, 8)), []
    passes(autodiff, stack, data, data)
    for _ in range(2):
        for each in seen.values():
            each.clear()
        output, of_input, _ = passes(autodiff, stack, data, data * 0)
        assert all(len(each) > 1 and len(set(each)) == 1 for each in seen.values())
        masks += [each[0] for each in seen.values()]
        values = np.array([np.frombuffer(mask, "float32").reshape(data.shape) for mask in masks[-8:]])
        assert set(values.ravel()) == {0, 2}
        assert 0.9 < values.mean() < 1.1
        np.testing.assert_allclose(output, np.prod(1 + values / 8, 0), rtol=1e-5)
        np.testing.assert_allclose(of_input, np.prod(1 + values / 8, 0) ** 2, rtol=1e-5)
    assert len(set(masks)) == 16


@pytest.mark.on("mindspore")
def test_mindspores_channel_dropouts_drop_whole_channels(autodiff):
    from mindspore import nn

    for kind, shape in ((nn.Dropout1d, (8, 8, 3)), (nn.Dropout2d, (8, 8, 3, 3)), (nn.Dropout3d, (8, 8, 2, 2, 2))):
        stack = LayerParallel(lambda index, kind=kind: kind(p=0.25), 1, 1)
        channels = stacks.trains(autodiff, stack, np.ones(shape)).reshape(64, -1)
        assert (channels == channels[:, :1]).all()
        np.testing.assert_allclose(np.unique(channels), [1, 1 + 1 / 0.75])
        assert 0.6 < (channels > 1).mean() < 0.9


def test_blocks_follow_the_frameworks_seed_and_differ(autodiff):
    def weights(number):
        stacks.seed(autodiff, number)
        stack = LayerParallel(lambda index: stacks.drawn_dense(autodiff, 4), 3, 1)
        autodiff.evaluate(stack, autodiff.tensor(np.ones((2, 4))))
        return [array.tobytes() for array in stacks.arrays(autodiff, stack).values() if array.ndim == 2]

    assert weights(1) == weights(1)
    assert len(set(weights(1) + weights(2))) == 6


def test_unlike_blocks_take_the_first_weights(autodiff):
    layers, *batch = tanh.draw(8)

    def make_block(index):
        members = {"dense": autodiff.dense(*layers[index])} | ({"spare": autodiff.tanh_layer()} if index == 5 else {})
        return stacks.module(autodiff, lambda self, u: autodiff.library.tanh(self.dense(u)), **members)

    expected = tanh.solved(layers, *batch, 2, 2, tanh.method(2, 1), mean=False)
    assert worst(passes(autodiff, LayerParallel(make_block, 8, 2, levels=2, iterations=1), *batch), expected) < 1e-5
    with pytest.raises(ValueError, match="blocks 0 and 5 differ"):
        passes(autodiff, LayerParallel(make_block, 8, 2, levels=2, coarse_weights="mean"), *batch)


def test_further_arguments_reach_every_block(autodiff):
    def make_block(index):
        return stacks.module(autodiff, lambda self, u, gate, *, by: u * gate * by)

    stack, ones = LayerParallel(make_block, 4, 4, levels=2), autodiff.tensor([[1.0, 1.0]])
    assert autodiff.numpy(stack(ones, autodiff.tensor([0.0, 0.5]), by=2.0)).tolist() == [[1, 16]]
    with pytest.raises(NotImplementedError, match="no gradient to the further arguments"):
        WithGrad(lambda gate: autodiff.sum(stack(ones, gate, by=2.0)), wrt=0)(ones)


def test_frozen_weights_and_gradients_of_the_input(autodiff):
    layers, data, target = tanh.draw(6)
    stack, exact = tanh_stack(autodiff, layers, 1, levels=2, iterations=2), tanh.exact(layers, data, target, 1)
    autodiff.set_trainable(stack.blocks["2"].dense.bias, False)
    with_loss = WithLoss(stack, lambda output, label: autodiff.sum((output - label) ** 2) / 2)
    assert error(autodiff.numpy(WithGrad(with_loss, wrt=0)(data, target)[0]), exact[1]) < 1e-5
    biases = [autodiff.numpy(grad) for grad in WithGrad(with_loss)(data, target) if len(grad.shape) == 1]
    assert error(np.array(biases), np.array([exact[2][index][1] for index in (0, 1, 3, 4, 5)])) < 1e-5
    assert len(WithGrad(stack.to_serial(), autodiff.mse).train_weights) == 11


@pytest.mark.on("torch", "paddle", "mindspore")
def test_a_hook_on_a_weight_sees_its_gradient_once(autodiff):
    layers, *batch = tanh.draw(6)
    stack, seen = tanh_stack(autodiff, layers, 1, levels=2, iterations=2, coarse_weights="first"), []
    stack.blocks["0"].dense.bias.register_hook(lambda grad: seen.append(1) or grad * 2)
    assert error(passes(autodiff, stack, *batch)[2][0][1], 2 * tanh.exact(layers, *batch, 1)[2][0][1]) < 1e-5
    assert seen == [1]


@pytest.mark.on("torch")
def test_a_block_that_runs_forward_again_in_its_backward_pass(autodiff):
    from torch.utils.checkpoint import checkpoint

    layers, *batch = tanh.draw(8, batch=16)

    def run(wrap):
        def make_block(index):
            block = stacks.noisy_block(autodiff, layers[index])
            block.function = functools.partial(wrap, block.function)
            return block

        stacks.seed(autodiff, 0)
        stack = LayerParallel(make_block, 8, 2, levels=2, iterations=1)
        return passes(autodiff, stack, *batch), int(stack.blocks["0"].norm.num_batches_tracked)

    plain, again = (
        run(lambda function, *arguments: function(*arguments)),
        run(functools.partial(checkpoint, use_reentrant=False)),
    )
    assert worst(again[0], plain[0]) == 0
    assert again[1] == plain[1] == 1


def test_a_step_runs_it_eagerly_and_its_serial_form_as_any_model(autodiff):
    layers, *batch = tanh.draw(4)
    stack = tanh_stack(autodiff, layers, 1, levels=2)
    nets = stack, stack.to_serial()
    steps = [TrainOneStep(WithLoss(net, autodiff.mse), SGD(0.1)) for net in nets]
    np.testing.assert_allclose(*([step(*batch) for _ in range(3)] for step in steps), rtol=1e-5)
    assert not steps[0].compilation.compiled
    assert list(stacks.arrays(autodiff, nets[0])) == list(stacks.arrays(autodiff, nets[1]))


@pytest.mark.on("torch", "tensorflow")
def test_mixed_precision(autodiff):
    layers, *batch = tanh.draw(8)
    moved = []
    for precision in (None, "bfloat16"):
        net = autodiff.sequential(autodiff.dense(np.eye(4), np.zeros(4)), tanh_stack(autodiff, layers, 1, levels=2))
        before = stacks.arrays(autodiff, net)
        TrainOneStep(WithLoss(net, autodiff.mse), SGD(1.0), precision=precision)(*batch)
        moved.append(np.concatenate([a - before[name] for name, a in stacks.arrays(autodiff, net).items()], None))
    assert 1e-4 < error(*moved) < 3e-2


@pytest.mark.on("torch")
@pytest.mark.parametrize("form", ["one level", "two levels", "serial"])
def test_steps_too_small_for_a_half_type_still_add_up(autodiff, form):
    torch = autodiff.library
    stack = LayerParallel(lambda index: torch.nn.Linear(1, 1, bias=False), 64, 1 / 8, levels=1 + (form == "two levels"))
    net = (stack.to_serial() if form == "serial" else stack).bfloat16()
    for weight in net.parameters():
        torch.nn.init.ones_(weight)
    data = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    (output := net(data)).backward()
    assert output.dtype == torch.bfloat16
    assert [output.item(), data.grad.item()] == pytest.approx([(1 + 1 / 512) ** 64] * 2, abs=2**-8)


@pytest.mark.on("torch", "paddle")
def test_a_plain_backward_pass_and_a_copy(autodiff):
    layers, data, target = tanh.draw(6)
    stack = copy.deepcopy(tanh_stack(autodiff, layers, 1, levels=2, iterations=2))
    (((stack(autodiff.tensor(data)) - autodiff.tensor(target)) ** 2).sum() / 2).backward()
    biases = [autodiff.numpy(block.dense.bias.grad) for block in stacks.blocks_of(stack).values()]
    expected = tanh.exact(layers, data, target, 1)[2]
    assert error(np.array(biases), np.array([expected[index][1] for index in range(6)])) < 1e-5


@pytest.mark.on("torch", "paddle")
def test_a_cast_model_gives_a_serial_one_of_its_type(autodiff):
    layers, data, _ = tanh.draw(3)
    stack = tanh_stack(autodiff, layers, 1)
    stack.double() if autodiff.name == "torch" else stack.to(dtype="float64")
    data = autodiff.tensor(data, "float64")
    assert np.array_equal(autodiff.evaluate(stack.to_serial(), data), autodiff.evaluate(stack, data))


@pytest.mark.on("torch")
def test_dropping_it_frees_its_weights_at_once(autodiff):
    layers, *batch = tanh.draw(6)
    stack = tanh_stack(autodiff, layers, 1, levels=2, warm_start=True)
    gc.disable()
    try:
        passes(autodiff, stack, *batch)
        weight = weakref.ref(stack.blocks["3"].dense.weight)
        del stack
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.on("tensorflow")
def test_keras_models_of_each_kind(autodiff):
    import keras
    import tensorflow as tf

    def make_stack():
        stacks.seed(autodiff, 0)
        return LayerParallel(lambda index: keras.layers.Dense(4, "tanh"), 4, 1, levels=2)

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = make_stack()

        def call(self, data):
            return self.stack(data)

    inputs, (_, *batch) = keras.Input((4,)), tanh.draw(1)
    makers = (
        lambda: keras.Model(inputs, make_stack()(inputs)),
        lambda: keras.Sequential([keras.Input((4,)), make_stack()]),
        lambda: keras.Sequential([make_stack()]),
        Subclassed,
    )
    losses = []
    for make in makers:
        step = TrainOneStep(WithLoss(make(), autodiff.mse), SGD(0.1))
        losses.append([step(*batch), step(*batch)])
    assert losses == [losses[0]] * 4
    assert losses[0][1] < losses[0][0]
    with pytest.raises(NotImplementedError, match=r"cannot run inside tf\.function"):
        tf.function(make_stack(), autograph=False)(autodiff.tensor(batch[0]))


@pytest.mark.on("tensorflow")
def test_tf_modules_as_blocks(autodiff):
    import tensorflow as tf

    class Block(tf.Module):
        def __init__(self, index):
            self.kernel = tf.Variable(tf.random.normal((4, 4)) / 2)

        def __call__(self, u):
            return tf.tanh(u @ self.kernel)

    stack, (_, *batch) = LayerParallel(Block, 6, 1, levels=2, iterations=2), tanh.draw(1)
    found, expected = (WithGrad(net, autodiff.mse)(*batch) for net in (stack, stack.to_serial()))
    assert len(found) == 6
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.on("torch")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"final_time": 0}, "final_time must be above 0"),
        ({"levels": 4}, "Use levels=3 or fewer"),
        ({"coarsening": 1}, "coarsening must be at least 2"),
        ({"iterations": (1, 2, 3)}, "a pair"),
        ({"iterations": (1, 0)}, "iterations must be at least 1"),
        ({"relaxation": "C"}, "relaxation must be one of"),
        ({"relaxation": ["F", "F"]}, "levels=2 needs 1"),
        ({"tolerance": -1}, "tolerance must be above 0"),
        ({"warm_start": 1}, "warm_start must be True or False"),
        ({"spatial": halve}, "spatial must be a pair"),
        ({"coarse_weights": "last"}, "coarse_weights must be one of"),
        ({"comm": "mpi"}, "comm must come from"),
        ({"make_block": 3}, "make_block must be a function"),
        ({"make_block": lambda index: abs}, r"make_block\(0\) must give a module"),
    ],
)
def test_bad_arguments(autodiff, arguments, message):
    given = {"make_block": lambda index: autodiff.tanh_layer(), "steps": 16, "final_time": 1, "levels": 2} | arguments
    with pytest.raises(UnistepError, match=message):
        LayerParallel(**given)


def test_bad_blocks_and_inputs(autodiff):
    data, shared = np.ones((3, 4)), autodiff.dense(np.eye(4), np.zeros(4))
    with pytest.raises(TypeError, match="make_block must be a function"):
        LayerParallel(shared, 2, 1)
    with pytest.raises(ValueError, match="Blocks 0 and 1 share the weight"):
        LayerParallel(lambda index: shared, 2, 1)
    with pytest.raises(TypeError, match="must be real floating-point, not int32"):
        LayerParallel(lambda index: shared, 1, 1)(autodiff.tensor(data, "int32"))
    with pytest.raises(ValueError, match=r"Block 0 turns the shape \(3, 4\) into \(3, 1\)"):
        stacks.trains(autodiff, LayerParallel(lambda index: autodiff.dense(np.ones((1, 4)), [0]), 2, 1), data)
    with pytest.raises(TypeError, match="Block 0 must return one tensor"):
        stacks.trains(autodiff, LayerParallel(lambda index: autodiff.module(lambda self, u: (u, u)), 2, 1), data)
    random = np.random.default_rng(0)
    stack = LayerParallel(lambda index: autodiff.module(lambda self, u: u * random.normal()), 8, 1, levels=2)
    with pytest.raises(NotImplementedError, match="Block 0 gives two results"):
        stacks.trains(autodiff, stack, data)


@pytest.mark.on("torch")
def test_a_block_that_writes_to_its_input(autodiff):
    with pytest.raises(ValueError, match="Block 0 writes to its input"):
        stacks.trains(autodiff, LayerParallel(lambda index: autodiff.library.nn.ReLU(inplace=True), 2, 1), [-1.0])


@pytest.mark.on("torch")
def test_a_block_that_uses_a_weight_from_outside(autodiff):
    torch, data = autodiff.library, autodiff.tensor([1.0]).requires_grad_()
    gate = torch.ones(1, requires_grad=True)
    stack = LayerParallel(lambda index: autodiff.module(lambda self, u: u * gate.exp()), 2, 1)
    with torch.no_grad():
        stack(data)
    with pytest.raises(NotImplementedError, match="Block 0 uses a tensor that needs a gradient"):
        stack(data)
    inner = LayerParallel(lambda index: autodiff.module(lambda self, u: u * torch.ones(1, requires_grad=True)), 2, 1)
    assert inner(data).item() == 1.5**2


@pytest.mark.on("tensorflow")
def test_a_block_that_adds_to_the_loss(autodiff):
    import keras

    stack = LayerParallel(lambda index: keras.layers.ActivityRegularization(l2=1.0), 2, 1)
    with pytest.raises(NotImplementedError, match="Block 0 adds to the loss"):
        stacks.trains(autodiff, stack, [[1.0]])
