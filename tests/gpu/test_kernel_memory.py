"""The kinds of tensors that the GPU's kernels take, and the life of their state."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference
from tests.gpu.rules import states
from tests.steps import small
from unistep._distributed.communicator import group_of
from unistep._distributed.sharding import ReductionsAcrossRanks
from unistep._engines.kernels import gpu_codegen
from unistep._engines.ops.runner import CompileCache
from unistep._engines.plan import LocalPlan, PlanSpec
from unistep._tracing.program import with_global_reductions
from unistep.clipping import ClipByGlobalNorm, ClipByNorm
from unistep.optimizers import SGD, AdamW
from unistep.optimizers._base import core_of
from unistep.optimizers._programs import ProgramCache
from unistep.parallel import connect

pytestmark = pytest.mark.on("torch")


class Run:
    """AdamW with a clip, beside the same in float64."""

    def __init__(self, gpu, shapes, engine="fused"):
        self.gpu, self._shapes, self._random = gpu, shapes, np.random.default_rng(0)
        self.optimizer = AdamW(0.1, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0), engine=engine)
        self.expected, self._rule = self._draw(), reference.AdamW(0.1, 0.1)

    def _draw(self):
        # Exact in every type.
        return [self._random.integers(-64, 64, shape) / 32 for shape in self._shapes]

    def next_grads(self):
        grads = self._draw()
        self.expected = self._rule.step(self.expected, reference.clip_by_global_norm(grads, 1.0))
        return grads

    def update(self, weights, make=None):
        self.optimizer.apply_gradients(zip(map(make or self.gpu.tensor, self.next_grads()), weights, strict=True))

    def error(self, weights):
        return reference.relative_error(list(map(self.gpu.numpy, weights)), self.expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_views_of_one_buffer_leave_the_gaps_between_them_alone(gpu, offset):
    sizes = [1, 0, gpu_codegen.GEOMETRY.chunk + 1, gpu_codegen.GEOMETRY.writing.tile]
    run, buffer = Run(gpu, sizes), gpu.tensor(np.full(sum(sizes) + 15, 7.0))
    starts = offset + np.cumsum([0, *(size + 3 for size in sizes[:-1])])
    weights = [buffer[at : at + len(x)].copy_(gpu.tensor(x)) for at, x in zip(starts, run.expected, strict=True)]
    for _ in range(2):
        run.update(weights)
    assert run.error(weights) < 1e-6
    assert (gpu.numpy(buffer) == 7).sum() == 15


def test_a_weight_keeps_its_state_when_it_changes_its_order_in_memory_or_its_engine(gpu):
    torch, run = gpu.library, Run(gpu, [(2, 3, 4, 5), ()])
    weights = list(map(gpu.weight, run.expected))
    formats = [torch.channels_last, torch.contiguous_format, torch.channels_last, torch.channels_last]
    for form, engine in zip(formats, ["fused", "fused", "ops", "fused"], strict=True):
        weights[0].data, run.optimizer.engine = weights[0].data.contiguous(memory_format=form), engine
        run.update(weights)
        run.update(weights, lambda x: gpu.tensor(x.T).permute(tuple(reversed(range(x.ndim)))))
    assert run.error(weights) < 1e-6
    assert {x.stride() for x in core_of(run.optimizer).parameters[0].state.values()} == {weights[0].stride()}


def test_sparse_and_negated_gradients_are_made_plain(gpu):
    run = Run(gpu, [(4, 3)])
    weights = list(map(gpu.weight, run.expected))
    run.update(weights, lambda x: gpu.tensor(x).to_sparse())
    run.update(weights, lambda x: gpu.tensor(-1j * x, "complex64").conj().imag)
    assert run.error(weights) < 1e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex64", 1e-6), ("complex128", 1e-13)])
def test_a_complex_weight_is_a_pair_of_reals(gpu, dtype, tolerance):
    run = Run(gpu, [(3, gpu_codegen.GEOMETRY.chunk // 4, 2)])
    weight = gpu.tensor((run.expected[0] @ [1, 1j]).T.copy(), dtype).T
    for _ in range(2):
        run.update([weight], lambda x: gpu.tensor(x @ [1, 1j], dtype))
    assert run.error([gpu.library.view_as_real(weight)]) < tolerance


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_weight_is_the_rounding_of_its_master(gpu, dtype):
    run = Run(gpu, [gpu_codegen.GEOMETRY.chunk + 3])
    weight = gpu.weight(run.expected[0], dtype)
    for grad_type in (dtype, "float32", dtype):
        run.update([weight], lambda x, grad_type=grad_type: gpu.tensor(x, grad_type))
    master = states(run.optimizer)[0]["master.weight"]
    assert reference.relative_error([master], run.expected) < 1e-6
    assert_array_equal(gpu.numpy(weight), gpu.numpy(gpu.tensor(master, dtype)))


def test_a_master_gives_way_where_the_user_overwrites_the_weight(gpu):
    weight, optimizer = gpu.weight([1, 1], "bfloat16"), SGD(lr=2**-14, engine="fused")
    for values in ([1, 1], [1, 4]):
        gpu.overwrite(weight, values)
        optimizer.apply_gradients([(gpu.tensor([1, 1], "bfloat16"), weight)])
    assert_array_equal(states(optimizer)[0]["master.weight"], [1 - 2**-13, 4 - 2**-14])


def test_the_float32_average_of_a_half_weight_reads_it_as_a_gradient(gpu):
    step, weight = small.linear(gpu, SGD(1.0, on_nonfinite="ignore"), dtype="bfloat16", ema=0.5)
    for _ in range(2):
        step(small.rows(1))
    with step.averaged_weights():
        assert_array_equal(gpu.numpy(weight), [-1.25])


@pytest.mark.parametrize("count", [2, 50])
def test_a_gradient_that_is_another_weight_is_read_before_the_write(gpu, count):
    weights = [gpu.weight([index, 1]) for index in range(count)]
    grads = [weight.detach() for weight in (weights[-1], *weights[:-1])]
    SGD(lr=1.0, on_nonfinite="ignore", engine="fused").apply_gradients(zip(grads, weights, strict=True))
    assert [gpu.numpy(weight).tolist() for weight in weights] == [[1 - count, 0]] + [[1, 0]] * (count - 1)


def run_as_a_rank_would(optimizer, grads, weights, change):
    """One update, of tasks that `change` has altered."""
    core = core_of(optimizer.bind({str(index): weight for index, weight in enumerate(weights)}))
    tensors, tasks = core.backend.tensors, list(map(change, core.tasks()))
    programs = ProgramCache(optimizer)
    programs.refresh()
    settings = programs.settings(optimizer.lr, 0)
    reductions = ReductionsAcrossRanks((task.program for task in tasks), group_of(connect()))
    plan = LocalPlan(
        PlanSpec(tensors, tasks, grads, list(map(tensors.describe, grads)), settings, "fused", CompileCache()),
        reductions,
    )
    return plan.run(grads, settings, True)


def test_a_block_of_a_weight_has_state_of_its_own_size(gpu):
    shape, rows = (7, gpu_codegen.GEOMETRY.chunk // 2 + 1), slice(3, 6)
    run = Run(gpu, [(3, shape[1])])
    start, grad = np.ones(shape), np.full(shape, np.nan)
    start[rows], grad[rows] = run.expected[0], run.next_grads()[0]
    weight = gpu.weight(start)
    run_as_a_rank_would(run.optimizer, [gpu.tensor(grad)], [weight], lambda task: task._replace(block=(rows,)))
    assert run.error([weight[rows]]) < 1e-6
    assert_array_equal(np.delete(gpu.numpy(weight), rows, 0), 1)
    assert {x.shape for x in core_of(run.optimizer).parameters[0].state.values()} == {(3, shape[1])}


def test_scattered_weights_take_their_own_norms_from_the_totals(gpu):
    def scatter(task):
        if task.parameter.position == 2:  # One that is whole on every rank, and counted by another.
            return task._replace(is_counted=False)
        return task._replace(program=with_global_reductions(task.program, task.parameter.position))

    weights, grads = [gpu.weight([0, 0]) for _ in range(3)], list(map(gpu.tensor, [[3, 4], [0, 12], [8, 6]]))
    assert run_as_a_rank_would(SGD(1.0, grad_clip=ClipByNorm(1.0)), grads, weights, scatter) == (True, 13)
    assert_allclose(list(map(gpu.numpy, weights)), [[-0.6, -0.8], [0, -1], [-0.8, -0.6]], rtol=1e-6)


def test_weights_of_both_engines_share_the_norm(gpu):
    run = Run(gpu, [5, 5], engine="auto")
    weights = [gpu.weight(run.expected[0]), gpu.tensor(run.expected[1].repeat(2))[::2]]
    for _ in range(2):
        run.update(weights)
    assert [choice.engine for choice in run.optimizer.engines().values()] == ["fused", "ops"]
    assert run.error(weights) < 1e-6


def test_a_copy_and_a_loaded_state_go_on_by_themselves(gpu):
    run = Run(gpu, [(2, 3, 2, 2)])
    weight = gpu.tensor(run.expected[0]).contiguous(memory_format=gpu.library.channels_last)
    run.update([weight])
    loaded = Run(gpu, []).optimizer
    loaded.load_state_dict(run.optimizer.state_dict())
    pairs = [(run.optimizer, weight), copy.deepcopy((run.optimizer, weight)), (loaded, weight.clone())]
    for _ in range(2):
        grad = gpu.tensor(run.next_grads()[0])
        for optimizer, each in pairs:
            optimizer.apply_gradients([(grad, each)])
    assert max(run.error([each]) for _, each in pairs) < 1e-6


def test_a_step_resumes_from_its_checkpoint_bit_for_bit(gpu, tmp_path):
    def make():
        return small.mlp(gpu, AdamW(0.01, grad_clip=ClipByGlobalNorm(0.1), engine="fused"), ema=0.5)

    (step, expected), (resumed, found) = make(), make()
    step(*reference.batch(0))
    step.save(tmp_path / "run")
    resumed(*reference.batch(5))
    resumed.load(tmp_path / "run")
    for each in (step, resumed):
        each(*reference.batch(1))
    with step.averaged_weights(), resumed.averaged_weights():
        small.assert_identical(found(), expected())


def test_dropping_the_optimizer_frees_its_state_at_once(gpu):
    run = Run(gpu, [3])
    run.update(list(map(gpu.weight, run.expected)))
    held = [weakref.ref(entry) for entry in core_of(run.optimizer).parameters[0].state.values()]
    gc.disable()
    try:
        del run.optimizer
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


def test_state_follows_each_weight_between_the_cpu_and_the_gpu(cuda):
    run = Run(cuda, [(2, 3, 4, 5), 7])
    weights = list(map(cuda.weight, run.expected))
    weights[0].data = weights[0].data.contiguous(memory_format=cuda.library.channels_last)
    for devices in (["cuda", "cuda"], ["cpu", "cuda"], ["cuda", "cpu"], ["cpu", "cpu"], ["cuda", "cuda"]):
        for weight, device in zip(weights, devices, strict=True):
            weight.data = weight.data.to(device)
        grads = [cuda.tensor(grad).to(device) for grad, device in zip(run.next_grads(), devices, strict=True)]
        run.optimizer.apply_gradients(zip(grads, weights, strict=True))
    assert run.error(weights) < 1e-6


def test_state_that_torch_load_has_moved_is_brought_back(cuda):
    run, file = Run(cuda, [5]), io.BytesIO()
    weights = list(map(cuda.weight, run.expected))
    run.update(weights)
    cuda.library.save((run.optimizer, weights), file)
    file.seek(0)
    run.optimizer, weights = cuda.library.load(file, map_location="cpu", weights_only=False)
    weights[0].data = weights[0].data.cuda()
    run.update(weights)
    assert run.error(weights) < 1e-6


def test_a_tensor_of_more_than_2_to_the_31_elements(cuda):
    torch, size = cuda.library, 2**31 + 12345
    if torch.cuda.mem_get_info()[0] < 14 * size:
        pytest.skip("It needs 30 GB of free GPU memory.")
    weight, grad = torch.zeros(size, device="cuda"), torch.ones(size, device="cuda")
    grad[-1] = 1000
    report = SGD(1.0, engine="fused").apply_gradients([(grad, weight)])
    assert_allclose(report.grad_norm**2, size - 1 + 1000**2, rtol=1e-13)
    assert [weight[:-1].min().item(), weight[:-1].max().item(), weight[-1].item()] == [-1, -1, -1000]
    del weight, grad
    torch.cuda.empty_cache()
