"""The ops engine on torch's lazy device. `tests/gpu/test_ops.py` runs the same tests on CUDA."""

import numpy as np
import pytest

from tests import devices, reference
from tests.optimizers.rules import runs
from tests.optimizers.rules.table import CASES
from tests.steps import small
from unistep import NonFiniteWarning, TrainOneStep, UnistepWarning, WithLoss
from unistep.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByNorm
from unistep.optimizers import SGD, Adafactor, AdamW, Group, Lamb, Momentum, Muon
from unistep.transforms import Centralize, GradientNoise

pytestmark = pytest.mark.on("torch")


@pytest.fixture
def device(framework):
    return devices.lazy()


@pytest.fixture
def there(framework, device):
    return devices.torch_on(device)


def centred(there, optimizer, **options):
    """A step on a layer that keeps running statistics, as BatchNorm cannot on the lazy device; and its tensors."""

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1)
        self.square.copy_(0.9 * self.square + 0.1 * (x * x).mean(0))
        self.count.add_(1)
        return self.net(x - x.mean(0))

    model = there.module(forward, net=there.mlp(reference.mlp_arrays()))
    for name in ("mean", "square"):
        model.register_buffer(name, there.tensor(np.zeros(reference.batch(0)[0].shape[1])))
    model.register_buffer("count", there.tensor(0, "int64"))
    step = TrainOneStep(WithLoss(model, there.mse), optimizer, **options)
    return step, lambda: list(map(there.numpy, model.state_dict().values()))


def test_every_rule_follows_its_formula(there):
    errors, steps = {}, 2
    for case in CASES:
        # Twice each, so that there are weights to flatten together.
        problems = [problem for problem in runs.problems(case) for _ in range(2)]
        weights = [there.weight(problem.start) for problem in problems]
        optimizer = runs.make_optimizer(case, weights, "ops")
        found = runs.advance(there, optimizer, weights, [problem.grads[:steps] for problem in problems], "float32")
        for index, (trajectory, problem) in enumerate(zip(found, problems, strict=True)):
            wanted = runs.expected(case, case.formula)[index // 2]
            travel = np.abs(wanted - problem.start).max()
            errors[case, index] = np.abs(trajectory - wanted[:steps]).max() / travel
    assert {key: error for key, error in errors.items() if not error < runs.TOLERANCE["float32"]} == {}


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: AdamW(grad_clip=ClipByGlobalNorm(1.0), groups=[Group("weight_0", lr=0.5)], engine="ops"),
        lambda: Lamb(grad_clip=ClipByNorm(1.0), engine="ops"),
        lambda: Muon(grad_clip=AdaptiveClip(0.1), engine="ops"),
        lambda: Adafactor(transforms=[Centralize(), GradientNoise(0.1)], engine="ops"),
    ],
    ids=["AdamW", "Lamb", "Muon", "Adafactor"],
)
def test_only_the_norm_comes_to_the_host(there, optimizer):
    weights = {f"weight_{index}": there.weight(np.ones((3, 4))) for index in range(3)}
    optimizer, grads = optimizer().bind(weights), [there.tensor(np.full((3, 4), 0.5))] * 3
    with devices.watch() as watch:
        reports = [optimizer.apply_gradients(zip(grads, weights.values(), strict=True)) for _ in range(2)]
    assert [size for size, _ in watch.reads] == [1, 1]
    assert [report.grad_norm for report in reports] == pytest.approx([3, 3])


def test_state_follows_a_model_there_and_back(framework, device):
    model = framework.library.nn.Linear(1, 1)
    for weight in model.parameters():
        framework.library.nn.init.zeros_(weight)
    step = TrainOneStep(WithLoss(model, lambda output, _: output.sum()), Momentum(lr=1, momentum=0.5), ema=0.5)
    for place in ("cpu", device, "cpu"):
        model.to(place)
        step(np.ones((1, 1)), None)
    assert model.weight.item() == model.bias.item() == -(1 + 1.5 + 1.75)
    with step.averaged_weights():
        assert model.weight.item() == -(1 / 8 + 2.5 / 4 + 4.25 / 2)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_sync_false_reads_nothing_of_the_call_just_queued(there, sync, accumulate):
    optimizer = AdamW(lambda count: 0.1 / (1 + count), grad_clip=ClipByGlobalNorm(1.0), engine="ops")
    step, _ = centred(there, optimizer, ema=0.9, accumulate=accumulate, sync=sync)
    reads = []
    with devices.watch() as watch:
        for number in range(4):
            step(*(watch.stamp(there.tensor(array), number) for array in reference.batch(number)))
            reads.append(set(watch.reads))
            watch.reads.clear()
    if sync:  # Which shows that the watch can tell.
        assert reads == [{(1, number)} for number in range(4)]
    elif there.tensor(0.0).is_cuda:  # The loss and the norm set off at once. `test_sync.py` shows that nothing waits.
        assert {size for each in reads for size, _ in each} == {1}
    else:
        assert reads == [set(), {(1, 0)}, {(1, 1)}, {(1, 2)}]


def test_the_device_skips_by_itself(there):
    step, read = centred(there, Momentum(0.1, engine="ops"), ema=0.5, sync=False)
    data, label = reference.batch(0)
    step(data, label)
    before, state = read(), step.optimizer.state_dict()["weights"]
    step(data * np.nan, label)
    small.assert_identical(read(), before)
    with pytest.warns(NonFiniteWarning):
        np.testing.assert_equal(step.optimizer.state_dict()["weights"], state)


def test_a_window_follows_a_model_to_the_device(framework, device):
    model = framework.dense([[0.0]], [0.0])
    step = TrainOneStep(WithLoss(model, lambda output, _: output.mean()), SGD(1.0), accumulate=2)
    step(np.full((1, 1), 2.0), None)
    model.to(device)
    step(np.full((1, 1), 4.0), None)
    assert model.weight.item() == -3


def test_the_norm_spans_the_cpu_and_the_device_and_sync_false_says_that_it_waits(framework, there):
    near, far = framework.weight([0.0]), there.weight([0.0])
    optimizer = SGD(1.0, grad_clip=ClipByGlobalNorm(1.0))
    step = TrainOneStep(lambda: 3 * near.sum() + (4 * far.sum()).cpu(), optimizer, [near, far], sync=False)
    step()
    with pytest.warns(UnistepWarning, match="In spite of sync=False.*others on the CPU"):
        step()
    assert (step.last.grad_norm, near.item(), far.item()) == pytest.approx((5, -1.2, -1.6))


def test_a_buffer_that_grows_is_put_back_by_the_host_with_a_warning(there):
    def forward(self, x):
        self.seen = there.library.cat([self.seen, x])
        return (self.weight * x).sum()

    model = there.module(forward, weight=there.weight([0.0]))
    model.register_buffer("seen", there.tensor([0.0]))
    step = TrainOneStep(model, SGD(), sync=False)
    with pytest.warns(NonFiniteWarning):
        step(np.array([np.nan]))
    with pytest.warns(UnistepWarning, match="In spite of sync=False.*buffers"):
        step(np.array([5.0]))
    assert model.seen.tolist() == [0, 5]


def test_a_buffer_on_the_cpu_or_a_batch_weight_on_the_device_says_that_it_waits(framework, there):
    def make(**options):
        model = there.module(lambda self, x: (self.weight * x).sum(), weight=there.weight([0.0]))
        return model, TrainOneStep(model, SGD(), sync=False, **options)

    (model, buffered), (_, weighed) = make(), make(batch_weight=lambda x: x.sum())
    model.register_buffer("calls", framework.tensor(0))
    for step, cause in ((buffered, "buffers"), (weighed, "batch_weight")):
        step(there.tensor([1.0]))
        with pytest.warns(UnistepWarning, match=f"In spite of sync=False.*{cause}"):
            step(there.tensor([1.0]))


def test_a_reversed_batch_of_one_reaches_the_device(there):
    weight = there.weight([0.0, 0.0])
    TrainOneStep(lambda x: (weight * x).sum(), SGD(1.0), [weight])(np.array([[1, 2]], "float32")[::-1])
    assert weight.tolist() == [-1, -2]
