"""A `LayerParallel` on real processes. One job of four ranks splits itself into the smaller counts."""

import contextlib
import functools
import re
import warnings

import numpy as np
import pytest

from tests.parallel.jobs import launch, results, scenario, shared_folder
from tests.parallel.layers import stacks, tanh
from tests.parallel.layers.tanh import error, flat
from tests.parallel.test_tutorial import run_example
from unistep import (
    Model,
    NonFiniteWarning,
    TrainOneStep,
    UnistepError,
    WithGrad,
    WithLoss,
)
from unistep._steps.train_one_step import state_of
from unistep.callbacks import Callback, EarlyStop
from unistep.clipping import ClipByGlobalNorm
from unistep.metrics import MeanAbsoluteError
from unistep.optimizers import SGD, AdamW, Group, Lamb
from unistep.parallel import LayerParallel
from unistep.transforms import GradientNoise

RANKS, WIDTH = 4, 4
QUICK = ("torch", "paddle")  # The others start and step slowly.
BATCHES = [np.random.default_rng(size).normal(size=(2, size, WIDTH)).astype("float32") for size in (16, 16, 7, 16)]


@functools.cache
def groups(comm):
    """Of 4 ranks; of 3 and of 1; and of 2, twice. All ranks are busy with each. A job of two has 2, and 1 twice."""
    if comm.size == 2:
        return [comm, comm.split(comm.rank)]
    return [comm, comm.split(comm.rank < 3), comm.split(comm.rank // 2)]


def outcome(function, framework):
    return results(function, framework, RANKS)


def on_fewer(function, framework):
    """For a scenario that any count can run. The slow frameworks use the job of two that other tests start."""
    return results(function, framework, RANKS if framework.name in QUICK else 2)


def by_count(function, framework, size=RANKS):
    """From a scenario that gives a result for each of `groups`, those of each count's ranks."""
    if size == 2:
        pair, alone = zip(*results(function, framework, 2), strict=True)
        return {1: alone[:1], 2: pair}
    whole, uneven, pairs = zip(*outcome(function, framework), strict=True)
    return {1: uneven[3:], 2: pairs[:2], 3: uneven[:3], 4: whole}


def united(by_rank):
    """The ranks' arrays by name. What several have must be equal to the bit."""
    found = {}
    for arrays in by_rank:
        for name, array in arrays.items():
            assert np.array_equal(found.setdefault(name, array), array), name
    return found


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def raised(function, kind=UnistepError):
    try:
        function()
    except kind as error:
        return type(error).__name__, str(error)
    return "nothing", ""


CASES = [("float64", 1, 1), ("float64", 3, 1), ("float32", 3, 2)]  # With levels and iterations.


@scenario
def both_passes(comm, framework):
    layers, *batch = tanh.draw(7)

    def run(group, dtype, levels, iterations):
        options = {"comm": group, "levels": levels, "coarsening": 2, "iterations": iterations}
        stack = stacks.tanh_stack(framework, layers, 3, dtype, **options)
        found = stacks.passes(framework, stack, *batch, dtype)
        return *found, [solve.residuals for solve in stack.last], (stack.last.critical_path, stack.critical_path())

    return [[run(group, *case) for case in CASES] for group in groups(comm)]


@pytest.mark.parametrize("case", range(len(CASES)), ids=map(str, CASES))
@pytest.mark.long
def test_every_rank_count_gives_the_same_bits(autodiff, case):
    assert_same_bits(by_count(both_passes, autodiff), case)


@pytest.mark.on("tensorflow", "mindspore")
@pytest.mark.parametrize("case", range(len(CASES)), ids=map(str, CASES))
def test_two_ranks_give_the_bits_of_one(autodiff, case):
    assert_same_bits(by_count(both_passes, autodiff, 2), case)


def assert_same_bits(outcomes, case):
    found = {count: [each[case] for each in ranks] for count, ranks in outcomes.items()}
    (alone,) = found[1]
    for ranks in found.values():
        for output, of_input, _, residuals, (path, counted) in ranks:
            assert np.array_equal(output, alone[0])
            assert np.array_equal(of_input, alone[1])
            assert (residuals, path) == (alone[3], counted)
        assert [index for rank in ranks for index in rank[2]] == list(range(7))
        assert np.array_equal(
            flat({index: grads for rank in ranks for index, grads in rank[2].items()}), flat(alone[2])
        )
    distance = error(flat(alone[2]), flat(tanh.exact(*tanh.draw(7), 3)[2]))
    assert distance < 1e-14 if CASES[case][1] == 1 else 1e-5 < distance < 1


def network(framework, comm, *, seed=0, noisy=False, steps=5, serial=False, **options):
    """Opening layers, a stack and a closing layer. With `noisy`, they have dropout and BatchNorm."""
    stacks.seed(framework, seed)
    layers = tanh.draw(steps)[0]

    def make_block(index):
        return (stacks.noisy_block if noisy else stacks.tanh_block)(framework, layers[index])

    stack = LayerParallel(make_block, steps, 1, comm=comm, **options)
    opening, closing = (framework.dense(*layer) for layer in tanh.draw(2, seed=seed + 1)[0])
    before = [framework.batch_norm(WIDTH)] if noisy else []
    if noisy and framework.name != "mindspore":  # Its dropout cannot be seeded or saved outside a stack.
        before.insert(0, framework.dropout(0.25))
    return framework.sequential(*before, opening, stack.to_serial() if serial else stack, closing)


def step_of(framework, net, optimizer=None, **options):
    optimizer = optimizer or AdamW(0.01, eps=1e-3, grad_clip=ClipByGlobalNorm(0.1))
    return TrainOneStep(WithLoss(net, framework.mse), optimizer, **options)


def state(framework, net):
    """With the statistics, which torch keeps apart."""
    buffers = dict(net.named_buffers()) if framework.name == "torch" else {}
    return stacks.arrays(framework, net) | {name: framework.numpy(buffer) for name, buffer in buffers.items()}


def trained(framework, net, step, batches=BATCHES):
    reports = [(step(*batch), step.last.grad_norm or 0) for batch in batches]
    return state(framework, net) | {"reports": np.array(reports)}


@scenario
def training(comm, framework):
    """Each rank but the first of a group has other seeds, and so other opening layers and other masks."""
    found, path, is_quick = [], shared_folder() / "noisy.safetensors", framework.name in QUICK
    for group in groups(comm)[: 2 + is_quick]:
        net = network(framework, group, seed=group.rank, noisy=True, levels=2, coarsening=2, iterations=1)
        step = step_of(framework, net, ema=0.5 if is_quick else None)
        step(*BATCHES[0])
        if group is comm:
            step.save(path)
        fresh = resumed = trained(framework, net, step, BATCHES[2:3])
        if group is not comm:
            step.load(path)
            resumed = trained(framework, net, step, BATCHES[2:3])
        with step.averaged_weights() if is_quick else contextlib.nullcontext():
            found.append((resumed, fresh, stacks.arrays(framework, net)))
    return [*found, found[0]][:3]


@pytest.mark.long
def test_training_and_its_checkpoint_do_not_depend_on_the_rank_count(autodiff):
    found = {count: list(zip(*ranks, strict=True)) for count, ranks in by_count(training, autodiff).items()}
    expected, _, averages = found[4]
    assert (united(expected)["reports"][:, 1] > 0.1).all()  # The clip was at work.
    for resumed, fresh, averaged in (found[count] for count in ((1, 2, 3) if autodiff.name in QUICK else (1, 3))):
        assert_close(united(resumed), united(expected), 1e-6)
        assert_close(united(fresh), united(expected), 1e-6)
        assert_close(united(averaged), united(averages), 1e-6)


@scenario
def against_serial(comm, framework):
    path, found = shared_folder() / "exact.safetensors", {}
    net, serial = network(framework, comm), network(framework, comm, serial=True)
    step, of_serial = step_of(framework, net), step_of(framework, serial, compile=False)
    found["trained"] = trained(framework, net, step, BATCHES[:2]), trained(framework, serial, of_serial, BATCHES[:2])
    step.save(path)
    of_serial(*BATCHES[0])
    of_serial.load(path)
    found["loaded"] = trained(framework, net, step, BATCHES[2:3]), trained(framework, serial, of_serial, BATCHES[2:3])
    if comm.rank == 0:
        of_serial.save(path)
    step(*BATCHES[0])
    step.load(path)
    found["back"] = trained(framework, net, step, BATCHES[3:]), trained(framework, serial, of_serial, BATCHES[3:])
    stack = (net.layers if framework.name == "tensorflow" else net)[1]
    found["gathered"] = stacks.arrays(framework, stack), stacks.arrays(framework, stack.to_serial())
    return found


@pytest.mark.parametrize("stage", ["trained", "loaded", "back", "gathered"])
def test_one_level_trains_as_the_serial_model_and_they_share_checkpoints(autodiff, stage):
    spread, serial = zip(*(each[stage] for each in on_fewer(against_serial, autodiff)), strict=True)
    assert_close(united(spread), united(serial), 0 if stage == "gathered" else 1e-6)


@scenario
def drawn_weights(comm, framework):
    def run(group, seed):
        made = []
        stacks.seed(framework, seed)
        stack = LayerParallel(lambda i: made.append(i) or stacks.drawn_dense(framework, 4), 5, 1, comm=group)
        net = framework.sequential(stacks.drawn_dense(framework, 4), stack, stacks.drawn_dense(framework, 4))
        return made, trained(framework, net, step_of(framework, net), BATCHES[:2])

    return *run(comm, comm.rank), run(None, 0)[1] if comm.rank == 0 else None


@pytest.mark.long
def test_each_rank_makes_its_own_blocks_and_any_count_draws_the_same_weights(autodiff):
    made, spread, alone = zip(*on_fewer(drawn_weights, autodiff), strict=True)
    assert made in (([0], [1], [2], [3, 4]), ([0, 1], [2, 3, 4]))
    assert_close(united(spread), alone[0], 1e-6)


@scenario
def with_data_parallelism(comm, framework):
    found = []
    for given in ("whole", "data") if framework.name in QUICK else ("whole",):
        layers, shard = (
            (comm.split(comm.rank // 2), comm.rank // 2)
            if given == "whole"
            else (comm.split(comm.rank % 2), comm.rank % 2)
        )
        everyone = comm if given == "whole" else comm.split(layers.rank)
        net = network(framework, layers, seed=comm.rank, levels=2, coarsening=2)
        step, path = step_of(framework, net, comm=everyone, accumulate=2), shared_folder() / "grid.safetensors"
        for number, batch in enumerate(BATCHES):
            if number == 1:
                step.save(path)
                step.load(path)
            if number < 3:
                step(*(batch[:, 3:] if shard else batch[:, :3]))
            elif shard:  # The other pipeline has run out.
                step(*batch)
        step.flush()
        found.append(state(framework, net))
    if comm.rank:
        return found, None
    net = network(framework, None, levels=2, coarsening=2)
    trained(framework, net, step_of(framework, net, accumulate=2))
    return found, state(framework, net)


@pytest.mark.long
def test_two_pipelines_equal_one_process(autodiff):
    found, expected = zip(*outcome(with_data_parallelism, autodiff), strict=True)
    for by_rank in zip(*found, strict=True):
        assert_close(united(by_rank), expected[0], 1e-6)


@scenario
def skipping(comm, framework):
    """Only the last rank has the gradient that is not finite."""
    net = network(framework, comm, noisy=True)
    step, before = step_of(framework, net), state(framework, net)
    passes = state_of(step).passes
    run = passes.run

    def spoiled(*arguments):
        found = run(*arguments)
        found.grads[-3] = found.grads[-3] * (np.nan if comm.rank == comm.size - 1 else 1.0)
        return found

    passes.run = spoiled
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NonFiniteWarning)
        step(*BATCHES[0])
    messages = [str(each.message) for each in caught if each.category is NonFiniteWarning]
    return step.last.skipped, messages, before, state(framework, net)


def test_a_gradient_that_is_not_finite_on_one_rank_stops_the_update_on_all(autodiff):
    for place, (skipped, (message,), before, after) in enumerate(reversed(on_fewer(skipping, autodiff))):
        assert skipped
        assert ("blocks.4.dense.bias' holds a NaN" if place == 0 else "on another rank") in message
        assert_close(after, before, 0)


@scenario
def further_arguments(comm, framework):
    def make_block(index):
        return stacks.module(framework, lambda self, u, gate, *, by: u * gate * by)

    stack, gate = LayerParallel(make_block, 4, 4, comm=comm), framework.tensor([comm.rank, 0.5])
    return framework.numpy(stack(framework.tensor([[1.0, 1.0]]), gate, by=2.0 + comm.rank)).tolist()


def test_every_block_gets_the_further_arguments_of_rank_0(autodiff):
    assert all(output == [[1, 16]] for output in on_fewer(further_arguments, autodiff))


@scenario
def a_block_raises(comm, framework):
    failing = []

    def make_block(index):
        def forward(self, u):
            if index == 7 and failing and not failing.pop():
                raise KeyError("seven")
            return -u

        return framework.module(forward)

    stack, data = LayerParallel(make_block, 8, 1, comm=comm, levels=2), framework.tensor(BATCHES[0][0])
    before = framework.numpy(stack(data))
    failing[:] = False, True
    return raised(lambda: stack(data), Exception), np.array_equal(framework.numpy(stack(data)), before)


def test_an_exception_in_a_block_is_raised_on_every_rank_and_they_stay_in_step(autodiff):
    (*others, last), goes_on = zip(*on_fewer(a_block_raises, autodiff), strict=True)
    assert last[0] == "KeyError"
    for kind, message in others:
        assert kind == "OtherRankError"
        assert f"On rank {len(others)}: KeyError" in message
        assert "seven" in message
    assert all(goes_on)


@pytest.mark.on("torch")
def test_an_exception_outside_the_stack_ends_the_job(autodiff, tmp_path):
    code = """if True:
        import torch, unistep
        comm = unistep.parallel.connect()
        stack = unistep.parallel.LayerParallel(lambda index: torch.nn.Linear(2, 2), 4, 1, comm=comm, levels=2)
        loss = lambda output, label: output.sum() * (1 / comm.rank)
        unistep.TrainOneStep(unistep.WithLoss(stack, loss), unistep.optimizers.SGD(0.1))(torch.ones(1, 2), None)
        print("went on")
    """
    job = launch("mpi", 2, "-c", code, folder=tmp_path, timeout=120)
    assert job.returncode != 0
    assert "ZeroDivisionError" in job.stdout
    assert "went on" not in job.stdout


OPTIMIZERS = {
    "noise": lambda: SGD(0.1, transforms=[GradientNoise(0.01)]),
    "norms of its own": lambda: Lamb(0.01, grad_clip=ClipByGlobalNorm(0.1, norm_type=np.inf)),
    "ops": lambda: Lamb(0.01, grad_clip=ClipByGlobalNorm(0.1), engine="ops"),
    "a group on one rank": lambda: SGD(0.1, groups=[Group("1.blocks.4.*", lr_scale=0.1)]),
    "a rank with nothing to do": lambda: SGD(
        0.1, grad_clip=ClipByGlobalNorm(0.1), groups=[Group(["0.*", "1.blocks.[01].*", "2.*"], frozen=True)]
    ),
}


@scenario
def optimizers(comm, framework):
    found = {}
    for name, make in OPTIMIZERS.items():
        nets = network(framework, comm), network(framework, None)
        found[name] = [trained(framework, net, step_of(framework, net, make())) for net in nets]
    nets = network(framework, comm), network(framework, None)
    for net in nets:
        if 0 in net[1].local_layers:
            net[1].blocks["0"].requires_grad_(False)
    noisy = OPTIMIZERS["noise"]
    found["noise, and rank 0 frozen"] = [trained(framework, net, step_of(framework, net, noisy())) for net in nets]
    found["by hand"] = []
    for net in (network(framework, comm), network(framework, None)):
        with_grad, optimizer = WithGrad(net, framework.mse), SGD(1.0, grad_clip=ClipByGlobalNorm(0.1))
        optimizer.apply_gradients(zip(with_grad(*BATCHES[0]), with_grad.train_weights, strict=True))
        found["by hand"].append(state(framework, net))
    return found


@pytest.mark.on("torch")
@pytest.mark.parametrize("name", [*OPTIMIZERS, "noise, and rank 0 frozen", "by hand"])
def test_an_update_is_that_of_one_process(autodiff, name):
    spread, alone = zip(*(each[name] for each in outcome(optimizers, autodiff)), strict=True)
    assert_close(united(spread), alone[0], 1e-6)


class Stop(Callback):
    def on_batch_end(self, run):
        if (run.epoch, run.batch) == (1, 1):
            run.model.save_checkpoint(shared_folder() / "run.safetensors")


@scenario
def with_model(comm, framework):
    """By a rising validation loss the first epoch is the best, so its weights are put back."""
    halves, uneven = comm.split(comm.rank * 2 // comm.size), comm.split(comm.rank < comm.size - 1)
    data = [tuple(batch) for batch in BATCHES[1:3]]
    validation, path = data[:1], shared_folder() / "weights.safetensors"

    def run(group, *callbacks, **options):
        net = network(framework, group, levels=2, iterations=1)
        optimizer = SGD(0.3, grad_clip=ClipByGlobalNorm(0.2))
        model = Model(net, framework.mse, optimizer, metrics=[MeanAbsoluteError()])
        callbacks = [EarlyStop("val_loss", mode="max", restore_best=True), *callbacks]
        rows = model.train(2, data, validation, callbacks=callbacks, verbose=False, **options).rows
        figures = [[value for name, value in row.items() if name != "seconds"] for row in rows]
        return model, state(framework, net) | {"figures": np.array(figures), "outputs": model.predict(data[0][0])}

    model, found = run(comm, Stop())
    model.save_weights(path)
    reader = Model(network(framework, halves, seed=5 + comm.rank, levels=2, iterations=1), framework.mse, comm=comm)
    reader.load_weights(path)
    resumed = run(uneven, resume=shared_folder() / "run.safetensors")[1]
    return found, resumed, comm.rank or run(None)[1], reader.eval(validation)["loss"]


@pytest.mark.long
def test_a_model_trains_saves_and_resumes_on_another_rank_count(autodiff):
    found, resumed, alone, losses = zip(*on_fewer(with_model, autodiff), strict=True)
    for by_rank in (found, resumed[:-1], resumed[-1:]):
        assert_close(united(by_rank), alone[0], 1e-6)
    first, second = alone[0]["figures"][:, 3]
    assert first > second
    assert losses == pytest.approx([first] * len(losses), abs=1e-6)


@scenario
def one_case(comm, framework):
    layers, *batch = tanh.draw(7)
    made = (stacks.tanh_stack(framework, layers, 3, comm=each, levels=3, coarsening=2) for each in (comm, None))
    return [stacks.passes(framework, stack, *batch)[:2] for stack in made]


@pytest.mark.on(*QUICK)
def test_the_frameworks_own_engine_gives_the_same_bits(autodiff):
    for spread, alone in results(one_case, autodiff, 3, engine=autodiff.name):
        assert np.array_equal(spread, alone)


@scenario
def tutorial(comm, framework):
    size = {} if framework.name == "torch" else {"steps": 8, "batches": 1}
    return run_example(framework.name, shared_folder(), comm, 1 if size else 8, "layer_parallel", **size)


@pytest.mark.long
def test_the_tutorial(autodiff):
    printed, silent = results(tutorial, autodiff, 2)
    spread, serial = np.array(re.findall(r"validation loss ([\d.]+), accuracy ([\d.]+)%", printed), float)
    assert not silent
    assert spread[0] == pytest.approx(serial[0], rel=0.01)
    assert autodiff.name != "torch" or spread[1] > 88


@scenario
def extra_states(comm, framework):
    class Block(framework.library.nn.Linear):
        def get_extra_state(self):
            return {"mark": self.mark}

        def set_extra_state(self, state):
            self.mark = state["mark"]

    def make_stack(group, offset):
        stack = LayerParallel(lambda index: Block(WIDTH, WIDTH), 5, 1, comm=group)
        for index, block in stacks.blocks_of(stack).items():
            block.mark = np.full(2, index + offset)
        return stack

    step_of(framework, make_stack(comm, 10)).save(path := shared_folder() / "extra.safetensors")
    step_of(framework, stack := make_stack(groups(comm)[2], 0)).load(path)
    return [block.mark[0] for block in stacks.blocks_of(stack).values()]


@pytest.mark.on("torch")
def test_a_checkpoint_has_every_blocks_extra_state(autodiff):
    assert outcome(extra_states, autodiff)[:2] == [[10, 11], [12, 13, 14]]


@scenario
def regularized(comm, framework):
    import keras

    def run(group):
        stacks.seed(framework, 0)
        stack = LayerParallel(lambda index: keras.layers.Dense(4, kernel_regularizer="l2"), 4, 1, comm=group)
        stack(BATCHES[0][0])
        net = stack.to_serial() if group is None else stack
        return trained(framework, net, step_of(framework, net, SGD(1.0), compile=False), BATCHES[:1])

    return run(comm), comm.rank or run(None)


@pytest.mark.on("tensorflow")
def test_the_loss_has_every_ranks_keras_regularizers(autodiff):
    spread, serial = zip(*on_fewer(regularized, autodiff), strict=True)
    assert_close(united(spread), serial[0], 1e-6)


MISTAKES = {
    "arguments": "levels differs on ranks 0 and 1",
    "too few layers": "4 ranks cannot share 3 layers",
    "make_block": "make_block(3) must give a module",
    "batches": "rank 0 has float32 of shape (1, 4)",
    "further arguments": "and the further arguments mask",
    "tied": "'0.weight' is also a weight of a LayerParallel's block",
    "frozen": "need a gradient on rank 0",
    "opening layers": "'0.weight' is float32 of shape (4, 4) on rank 0",
    "group": "1.blocks.5.* selects no weight on any rank",
    "comm": "comm does not fit",
    "shard_state": "shard_state=True cannot be used",
    "compile": "the model has a LayerParallel",
    "hidden": "that the step cannot see",
    "two comms": "must all be given the same comm",
    "renamed": "must keep their own names",
    "deeper file": "It is for another model",
}


@scenario
def mistakes(comm, framework):
    nn, pair = framework.library.nn, groups(comm)[2]

    def linear(index):
        return nn.Linear(4, 4)

    net, half_frozen = network(framework, comm), LayerParallel(linear, 4, 1, comm=comm).requires_grad_(comm.rank > 0)
    step_of(framework, network(framework, comm, steps=6)).save(path := shared_folder() / "deeper.safetensors")
    opening = linear(0)
    tied = nn.Sequential(opening, LayerParallel(lambda index: linear(0) if index < 3 else opening, 4, 1, comm=comm))
    attempts = {
        "arguments": lambda: LayerParallel(linear, 8, 1, comm=comm, levels=1 + bool(comm.rank)),
        "too few layers": lambda: LayerParallel(linear, 3, 1, comm=comm),
        "make_block": lambda: LayerParallel(lambda index: linear(index) if index < 3 else None, 4, 1, comm=comm),
        "batches": lambda: net(framework.tensor(np.ones((1 + comm.rank, 4)))),
        "further arguments": lambda: net[1](framework.tensor(np.ones((1, 4))), mask=comm.rank or None),
        "tied": lambda: step_of(framework, tied),
        "frozen": lambda: half_frozen(framework.tensor(np.ones((1, 4)))),
        "opening layers": lambda: step_of(framework, nn.Sequential(nn.Linear(4 + comm.rank, 4), net[1])),
        "group": lambda: step_of(framework, net, SGD(0.1, groups=[Group("1.blocks.5.*", frozen=True)])),
        "comm": lambda: step_of(framework, net, comm=pair),
        "shard_state": lambda: step_of(framework, net, comm=comm, shard_state=True),
        "compile": lambda: step_of(framework, net, compile=True),
        "hidden": lambda: TrainOneStep(lambda model, data: model(data).sum(), SGD(0.1), net.parameters()),
        "two comms": lambda: step_of(framework, nn.Sequential(net, network(framework, pair))),
        "renamed": lambda: step_of(framework, net, train_weights={f"w{i}": w for i, w in enumerate(net.parameters())}),
        "deeper file": lambda: step_of(framework, net).load(path),
    }
    return {name: raised(attempt) for name, attempt in attempts.items()}


@pytest.mark.on("torch")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_on_every_rank(autodiff, name):
    found = [each[name] for each in outcome(mistakes, autodiff)]
    assert len({kind for kind, _ in found}) == 1
    assert all(MISTAKES[name] in message for _, message in found), found
