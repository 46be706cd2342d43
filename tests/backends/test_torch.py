"""The hazards that are torch's own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import devices
from unistep import InvalidValueError, TrainOneStep, WithGrad, WithLoss
from unistep.optimizers import SGD, Adam, Momentum
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("torch")


@pytest.fixture
def torch(framework):
    return framework.library


def test_a_graph_recorded_before_an_update_refuses_to_run(torch, engine):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    SGD(engine=engine).apply_gradients([(torch.ones(2), weight)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_sees_an_update_made_inside_it(torch, engine):
    weight = torch.ones(1, 1, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        before = torch.mm(torch.ones(1, 1), weight)
        SGD(lr=0.5, engine=engine).apply_gradients([(torch.ones(1, 1), weight)])
        assert (before.item(), torch.mm(torch.ones(1, 1), weight).item()) == (1, 0.5)


def test_state_follows_a_weight_through_channels_last_and_a_cast(torch):
    torch.manual_seed(0)
    ours, theirs = torch.nn.Conv2d(3, 4, 2), torch.nn.Conv2d(3, 4, 2)
    theirs.load_state_dict(ours.state_dict())
    step, native = TrainOneStep(WithLoss(ours, torch.dist), Adam(0.1)), torch.optim.Adam(theirs.parameters(), 0.1)
    for change in ({}, {"memory_format": torch.channels_last}, {"dtype": torch.float64}, {"dtype": torch.float32}):
        ours.to(**change)
        data, label = torch.randn(2, 3, 4, 4), torch.randn(2, 4, 3, 3)
        step(data.double().numpy(), label.double().numpy())
        native.zero_grad()
        torch.dist(theirs(data), label).backward()
        native.step()
        assert step.optimizer.engines()["weight"].engine == "fused"
    assert_allclose(ours.weight.detach(), theirs.weight.detach(), atol=1e-5)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("warm", [False, True])
def test_a_storage_that_was_freed_or_shrunk_is_refused(torch, engine, victim, size, warm):
    pair, optimizer = (torch.ones(1000), torch.ones(1000)), SGD(engine=engine)
    if warm:
        optimizer.apply_gradients([pair])
    pair[victim].untyped_storage().resize_(size)
    with pytest.raises(InvalidValueError, match="freed or shrunk"):
        optimizer.apply_gradients([pair])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_weight_in_a_read_only_file_is_refused(torch, engine, tmp_path):
    np.save(tmp_path / "weight.npy", np.ones(4, "float32"))
    weight = torch.from_numpy(np.load(tmp_path / "weight.npy", mmap_mode="r"))
    with pytest.raises(InvalidValueError, match="read-only memory"):
        SGD(engine=engine).apply_gradients([(torch.ones(4), weight)])
    borrowed = np.ones(4, "float32")
    SGD(lr=1, engine=engine).apply_gradients([(weight, torch.from_numpy(borrowed))])
    assert_array_equal(borrowed, 0)


@pytest.fixture(params=["guard", "public"])
def either_watch(request, torch, monkeypatch):
    """With torch's private guard, and as if a release had removed it."""
    from unistep.backends._torch import internals

    assert internals.tensor_guard([torch.ones(1)]) is not None
    if request.param == "public":
        monkeypatch.setattr(internals, "tensor_guard", lambda tensors: None)


def test_gradients_whose_memory_is_not_their_values(torch, engine, either_watch):
    class Tagged(torch.Tensor):
        pass

    weight, optimizer = torch.zeros(1), SGD(lr=1, engine=engine)
    negated, symbolic_zero = torch._neg_view(torch.ones(1)), torch._efficientzerotensor(1)
    for grad, expected in ((negated, 1), (symbolic_zero, 0), (torch.ones(1).as_subclass(Tagged), -1)):
        optimizer.apply_gradients([(torch.zeros(1), weight)])
        optimizer.apply_gradients([(grad, weight.zero_())])
        assert weight.item() == expected
    weight = torch.zeros(1, dtype=torch.complex64)
    for grad in (torch.tensor([1j]), torch.tensor([3j]).conj()):
        optimizer.apply_gradients([(grad, weight)])
    assert weight.item() == 2j


def test_a_subclass_goes_to_the_ops_engine(torch):
    class Tagged(torch.Tensor):
        pass

    weight, optimizer = torch.zeros(2).as_subclass(Tagged), Momentum(lr=1)
    optimizer.apply_gradients([(torch.ones(2), weight)])
    assert "Tagged" in optimizer.engines()["weight_0"].reason
    assert weight.tolist() == [-1, -1]


@pytest.fixture(scope="session")
def lazy(framework):
    return devices.lazy()


def test_a_gradient_on_another_device_is_refused(torch, lazy, either_watch):
    weight, optimizer = torch.zeros(2), SGD()
    optimizer.apply_gradients([(torch.zeros(2), weight)])
    with pytest.raises(InvalidValueError, match="is on lazy:0, but the weight is on cpu"):
        optimizer.apply_gradients([(torch.ones(2, device=lazy), weight)])
    with pytest.raises(InvalidValueError, match="meta device"):
        optimizer.apply_gradients([(torch.ones(2, device="meta"), weight)])


def test_state_follows_a_model_to_another_device_and_back(torch, lazy):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    step = TrainOneStep(WithLoss(model, lambda output, _: output.sum()), Momentum(lr=1, momentum=0.5))
    engines = []
    for device in ("cpu", lazy, "cpu"):
        model.to(device)
        step(np.ones((1, 1)), None)
        engines.append(step.optimizer.engines()["weight"].engine)
    assert engines == ["fused", "ops", "fused"]
    assert model.weight.item() == -(1 + 1.5 + 1.75)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(framework, torch, reentrant):
    from torch.utils.checkpoint import checkpoint

    def forward(self, x):
        return checkpoint(lambda hidden: hidden * self.inside, x * self.before, use_reentrant=reentrant).sum()

    model = framework.module(forward, before=framework.weight([2]), inside=framework.weight([3]))
    model.inside.grad = kept = torch.full((1,), 7.0)
    assert [grad.item() for grad in WithGrad(model)(np.ones(1))] == [3, 2]
    assert WithGrad(model, train_weights=[model.inside])(np.ones(1))[0].item() == 2
    assert (model.before.grad, model.inside.grad.item(), model.inside.grad is kept) == (None, 7, True)


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_modules_train_from_the_first_step_and_survive_a_bad_one(torch):
    model = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.LazyBatchNorm1d())
    step = TrainOneStep(WithLoss(model, torch.dist), SGD(lr=0.1))
    with pytest.warns(unistep.NonFiniteWarning):
        step(np.full((2, 3), np.nan), np.ones((2, 2)))
    assert (model[1].running_mean.tolist(), model[1].num_batches_tracked.item()) == ([0, 0], 0)
    step(np.eye(2, 3), np.ones((2, 2)))
    assert list(step.optimizer.engines()) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert model[1].bias.abs().sum() > 0


def test_a_skip_puts_back_a_buffer_that_the_forward_pass_replaced(framework, torch):
    def forward(self, x):
        self.average = 0.5 * self.average + x
        return (self.w * x).sum()

    model = framework.module(forward, w=framework.weight([1]))
    model.register_buffer("average", torch.ones(1))
    with pytest.warns(unistep.NonFiniteWarning):
        TrainOneStep(model, SGD())(np.array([np.inf]))
    assert model.average.item() == 1


def test_compiling_a_model_does_not_rename_its_weights(torch):
    model = torch.nn.Sequential(torch.compile(torch.nn.Linear(1, 1), backend="eager"))
    assert list(unistep.named_weights(torch.compile(model, backend="eager"))) == ["0.weight", "0.bias"]


def test_a_step_works_under_no_grad_and_an_update_under_inference_mode(framework, torch, engine):
    weight, optimizer = framework.weight([0]), Momentum(lr=1, momentum=1, engine=engine)
    with torch.inference_mode():
        optimizer.apply_gradients([(torch.ones(1), weight)])
    with torch.no_grad():
        TrainOneStep(lambda: weight.sum(), optimizer, [weight])()
    assert weight.item() == -3


def test_the_kernel_runs_on_torchs_threads_and_leaves_their_count(torch):
    from unistep.backends._torch import internals

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        weight, optimizer = torch.zeros(100_000), SGD(lr=1)
        optimizer.apply_gradients([(torch.ones(100_000), weight)])
        assert core_of(optimizer).plan._runners[0]._threads[0] == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert internals.openmp_launcher()
    assert_array_equal(weight, -1)


def test_a_step_under_inference_mode_names_the_cause(framework, torch):
    weight = framework.weight([0])
    with torch.inference_mode(), pytest.raises(unistep.UnsupportedError, match="inference_mode"):
        TrainOneStep(lambda: weight.sum(), SGD(), [weight])()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_quick_search_for_weights_agrees_with_torch(torch):
    nn, shared = torch.nn, torch.nn.Linear(2, 2)
    scripted = torch.jit.script(nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)))
    net = nn.Sequential(nn.Sequential(nn.Linear(2, 2), shared), scripted, shared, nn.Linear(2, 2))
    net[0][0].register_module("absent", None)
    net[0][0].bias.requires_grad_(False)
    net[3].weight = shared.weight
    step = TrainOneStep(WithLoss(net, torch.dist), SGD())
    assert list(map(id, step.train_weights)) == [id(each) for each in net.parameters() if each.requires_grad]
    with pytest.warns(unistep.UnistepWarning):
        step(torch.full((3, 2), torch.nan), torch.ones(3, 2))
    assert [each.tolist() for each in scripted.buffers()] == [[0, 0], [1, 1], 0]
