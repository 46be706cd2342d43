"""What is particular to DDP and FSDP2. Four ranks divide none of the weights' rows, and leave some with none."""

import copy
import functools
import gc

import numpy as np
import pytest

from tests import reference
from tests.parallel import problems
from tests.parallel.jobs import results, scenario, shared_folder
from tests.parallel.problems import agreed, assert_close, batches, by_hand, error_of
from tests.parallel.test_wrapped_ranks import ddp, fsdp2, in_torch_layout, mlp, start_torch
from unistep import TrainOneStep, WithGrad, WithLoss, named_weights, to_numpy
from unistep._steps.train_one_step import state_of
from unistep.clipping import ClipByGlobalNorm, ClipByNorm
from unistep.optimizers import SGD, AdamW, Group, Lamb, Muon, ScheduleFreeAdamW
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("torch")
BOUNDS = [0, 1, 6, 8, 12]


def shard(batch, comm):
    return tuple(array[BOUNDS[comm.rank] : BOUNDS[comm.rank + 1]] for array in batch)


def outcome(function, framework):
    return agreed(results(function, framework, 4, engine="torch"))


def bare(build):
    return build()


def by_columns(build):
    """FSDP2 cuts other axes than the first only where the ranks divide them."""
    from torch.distributed.tensor import Shard

    return fsdp2(build, shard_placement_fn=lambda weight: Shard(1) if weight.shape[1:] == (4,) else None)


def hybrid(build):
    """Two copies of two shards. The second copy starts from other values."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    start_torch()
    model = build()
    with torch.no_grad():
        model[0].weight += torch.distributed.get_rank() // 2
    return fsdp2(lambda: model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))


def in_part(build):
    """FSDP2 has the first layer, and the last is whole on every rank."""
    from torch.distributed.fsdp import fully_shard

    start_torch()
    model = build()
    fully_shard(model[0])
    return model


def lamb(engine="auto"):
    return Lamb(0.05, weight_decay=0.1, grad_clip=ClipByGlobalNorm(0.5), engine=engine)


CASES = {
    "lamb": (fsdp2, lamb),
    "lamb on the ops engine": (fsdp2, functools.partial(lamb, "ops")),
    "each tensor clipped": (fsdp2, lambda: SGD(0.1, grad_clip=ClipByNorm(0.2), engine="ops")),
    "by columns": (by_columns, problems.clipped_adamw),
    "hybrid": (hybrid, functools.partial(lamb, "ops")),
    "in part": (in_part, problems.clipped_adamw),
    "static graph": (functools.partial(ddp, static_graph=True), problems.clipped_adamw),
    "bucket views": (
        functools.partial(ddp, gradient_as_bucket_view=True, find_unused_parameters=True),
        problems.clipped_adamw,
    ),
}


def run(framework, wrap, make, part, path):
    """Half of it, and the rest in a new model."""
    reports = []
    for start in (0, 2):
        step, read = mlp(framework, wrap, make(), ema=0.5)
        if start:
            step.load(path)
        for batch in batches(2, start):
            reports.append((step(*part(batch)), step.last.grad_norm))
        step.save(path)
    with step.averaged_weights():
        averages = read()
    return [*read(), *averages, np.array(reports)]


@scenario
def cases(comm, framework):
    part = functools.partial(shard, comm=comm)
    return {name: run(framework, *case, part, shared_folder() / name) for name, case in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_norms_averages_and_checkpoints_are_those_of_one_process(framework, name, tmp_path):
    assert_close(outcome(cases, framework)[name], run(framework, bare, CASES[name][1], tuple, tmp_path / "run"))


def evaluations(framework, wrap, part):
    """Outputs before, inside and after each kind of average."""
    step, _ = mlp(framework, wrap, ScheduleFreeAdamW(0.1), ema=0.5)
    model, data, outputs = step.net_with_loss.backbone_network, framework.tensor(batches(1)[0][0]), []
    for batch in batches(3):
        step(*part(batch))
    for averaged in (step.averaged_weights, step.optimizer.averaged_weights):
        outputs.append(framework.evaluate(model, data))
        with averaged():
            outputs.append(framework.evaluate(model, data))
    return [*outputs, framework.evaluate(model, data)]


@scenario
def evaluated(comm, framework):
    return evaluations(framework, fsdp2, functools.partial(shard, comm=comm))


def test_fsdp2_evaluates_with_the_present_weights(framework):
    assert_close(outcome(evaluated, framework), evaluations(framework, bare, tuple))


@scenario
def rounded_state(comm, framework):
    """The gradients are the weights, so that no sum across ranks changes a bit."""
    found = []
    for wrap, engine in ((bare, "auto"), (fsdp2, "auto"), (by_columns, "auto"), (by_columns, "ops")):
        model = wrap(lambda: framework.mlp(reference.mlp_arrays()))
        optimizer = AdamW(state_dtype="bfloat16", engine=engine).bind(model)
        optimizer.apply_gradients((weight.detach().clone(), weight) for weight in model.parameters())
        found.append([saved["state"] for saved in optimizer.state_dict()["weights"].values()])
    return found


def test_fsdp2_rounds_state_as_one_process_does(framework):
    expected, *others = outcome(rounded_state, framework)
    for found in others:
        np.testing.assert_equal(found, expected)


@scenario
def without_a_step(comm, framework):
    """On equal shards, FSDP2's own average is right."""
    model = fsdp2(lambda: framework.mlp(reference.mlp_arrays()))
    weights, gradients = list(model.parameters()), WithGrad(model, framework.mse)
    optimizer = problems.clipped_adamw(groups=[Group(weights[:1], eps=1e-8)]).bind(model)
    for batch in batches(3):
        grads = gradients(*(array[comm.rank :: 4] for array in batch))
        optimizer.apply_gradients(zip(grads, weights, strict=True))
    kept = sum(entry.size for parameter in core_of(optimizer).parameters for entry in parameter.state.values())
    shapes = [saved["state"]["mean"].shape for saved in optimizer.state_dict()["weights"].values()]
    engines = {choice.engine for choice in optimizer.engines().values()}
    return in_torch_layout(framework, model), comm.gather(kept), shapes, engines


def test_an_optimizer_updates_shards_fused_and_keeps_only_their_state(framework):
    weights, kept, shapes, engines = outcome(without_a_step, framework)
    assert_close(weights, by_hand(batches(3))[0])
    assert kept == [2 * (2 * 5 + 7)] * 3 + [0]
    assert (shapes, engines) == ([(6, 4), (6,), (3, 6), (3,)], {"fused"})


@scenario
def narrow(comm, framework):
    """FSDP2's own mixed precision, and a model that is cast after it has been sharded."""
    import torch
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy, found = MixedPrecisionPolicy(torch.bfloat16, torch.float32), []
    for wrap in (functools.partial(fsdp2, mp_policy=policy), lambda build: fsdp2(build).to(torch.bfloat16)):
        step, read = mlp(framework, wrap, SGD(0.1), accumulate=2, ema=0.5)
        for batch in batches(2):
            step(*shard(batch, comm))
        before = read()
        step.save(shared_folder() / "narrow")
        step(*shard(batches(1)[0], comm))
        step.flush()
        step.load(shared_folder() / "narrow")
        found.append((before, read()))
    return found


def test_bfloat16(framework):
    start = reference.mlp_arrays()
    grads = reference.mlp_loss_and_grads(start, *problems.joined(*batches(2)))[1]
    for before, loaded in outcome(narrow, framework):
        assert_close(before, [weight - 0.1 * grad for weight, grad in zip(start, grads, strict=True)], 2**-7)
        assert_close(loaded, before, 0)


@scenario
def own_aux(comm, framework):
    model = fsdp2(lambda: framework.mlp(reference.mlp_arrays()))

    def loss(data, label):
        return framework.mse(model(data), label), data

    step = TrainOneStep(loss, SGD(), named_weights(model), has_aux=True, batch_weight=lambda *_: comm.rank)
    data, label = shard(batches(1)[0], comm)
    return np.allclose(to_numpy(step(data, label)[1]), data)


def test_a_batch_of_no_weight_gets_its_own_aux(framework):
    assert outcome(own_aux, framework)


@scenario
def buffers(comm, framework):
    """DDP keeps any buffer equal to one rank's, and names have no level for it wherever it is."""
    import torch

    def forward(self, data):
        self.seen += len(data)
        return self.body(data)

    inner = framework.module(forward, body=framework.mlp(reference.mlp_arrays()))
    inner.register_buffer("seen", torch.zeros(()))
    model = framework.module(lambda self, data: self.module(data), module=ddp(lambda: inner))
    step = TrainOneStep(WithLoss(model, framework.mse), SGD())
    for batch in batches(2):
        step(*shard(batch, comm))
    return float(inner.seen), next(iter(named_weights(model)))


def test_ddp_buffers_and_names(framework):
    assert outcome(buffers, framework) == (2, "module.body.0.weight")


def reference_network(framework):
    return framework.mlp(reference.mlp_arrays())


def descended(*whole_batches):
    """The reference network after SGD(0.1) on each."""
    weights = reference.mlp_arrays()
    for batch in whole_batches:
        weights = [w - 0.1 * g for w, g in zip(weights, reference.mlp_loss_and_grads(weights, *batch)[1], strict=True)]
    return weights


@scenario
def own_passes(comm, framework):
    """Steps take turns with DDP's own passes, whose gradients are used late. Rank 0 has no batch for a step."""
    found = []
    for options in ({}, {"static_graph": True}, {"gradient_as_bucket_view": True}):
        model = ddp(lambda: reference_network(framework), **options)
        step, gradients = TrainOneStep(WithLoss(model, framework.mse), SGD(0.1)), WithGrad(model, framework.mse)
        for batch in batches(3):
            if comm.rank:
                step(*(array[comm.rank - 1 :: 3] for array in batch))
            step.flush()
            grads = gradients(*(array[comm.rank :: 4] for array in batch))
            if "gradient_as_bucket_view" in options:
                gradients(*batches(1, 7)[0])
            step.optimizer.apply_gradients(zip(grads, model.parameters(), strict=True))
        found.append(in_torch_layout(framework, model))
    return found


def test_ddps_own_passes_stay_right_between_steps(framework):
    for weights in outcome(own_passes, framework):
        assert_close(weights, descended(*(batch for batch in batches(3) for _ in range(2))))


@scenario
def reentrant(comm, framework):
    from torch.utils.checkpoint import checkpoint

    def forward(self, data):
        return checkpoint(self.body[1:], self.body[0](data), use_reentrant=True)

    model = ddp(lambda: framework.module(forward, body=reference_network(framework)), static_graph=True)
    step = TrainOneStep(WithLoss(model, framework.mse), SGD(0.1))
    for batch in batches(2):
        step(*shard(batch, comm))
    return in_torch_layout(framework, model), error_of(WithGrad(model, framework.mse), *batches(1)[0])


def test_a_static_graph_trains_through_a_reentrant_checkpoint_and_then_refuses_its_own_pass(framework):
    weights, error = outcome(reentrant, framework)
    assert_close(weights, descended(*batches(2)))
    assert "use_reentrant=False" in error


@scenario
def groups_of_one(comm, framework):
    """The model has a layer that it does not use."""
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    start_torch()
    group, found = torch.distributed.new_subgroups(1)[0], []
    for wrap in (
        lambda model: ddp(lambda: model, process_group=group),
        functools.partial(fully_shard, mesh=DeviceMesh.from_group(group, "cpu")),
    ):
        parts = {"body": reference_network(framework), "spare": torch.nn.Linear(1, 1)}
        model = wrap(framework.module(lambda self, data: self.body(data), **parts))
        step = TrainOneStep(WithLoss(model, framework.mse), SGD(0.1))
        for batch in batches(2):
            step(*batch)
        found.append(in_torch_layout(framework, parts["body"]))
    return found


def test_a_group_of_one_process(framework):
    for weights in outcome(groups_of_one, framework):
        assert_close(weights, descended(*batches(2)))


@scenario
def after_freezing(comm, framework):
    model = ddp(lambda: reference_network(framework))
    gc.freeze()
    try:
        step = TrainOneStep(lambda data, label: framework.mse(model(data), label), SGD(0.1), named_weights(model))
    finally:
        gc.unfreeze()
    step(*shard(batches(1)[0], comm))
    return in_torch_layout(framework, model)


def test_a_functions_wrapper_is_found_after_gc_freeze(framework):
    assert_close(outcome(after_freezing, framework), descended(*batches(1)))


@scenario
def some_weights(comm, framework):
    model = fsdp2(lambda: reference_network(framework))
    TrainOneStep(WithLoss(model, framework.mse), SGD(0.1), model[0].parameters())(*shard(batches(1)[0], comm))
    return in_torch_layout(framework, model), [weight.grad is None for weight in model.parameters()]


def test_fsdp2_leaves_no_gradient_on_weights_that_the_step_does_not_train(framework):
    weights, are_clear = outcome(some_weights, framework)
    assert_close(weights, [*descended(*batches(1))[:2], *reference.mlp_arrays()[2:]])
    assert all(are_clear)


@scenario
def patience(comm, framework):
    return state_of(mlp(framework, ddp)[0]).strategy.group.transport.timeout


def test_the_wrappers_ranks_wait_as_long_as_connect_was_told(framework):
    assert outcome(patience, framework) == 600


@scenario
def refusals(comm, framework):
    import torch
    from torch import distributed
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import parallel

    def build():
        return framework.mlp(reference.mlp_arrays())

    def train(model, optimizer=None, then=lambda: None, **options):
        step = TrainOneStep(WithLoss(model, framework.mse), optimizer or AdamW(), **options)
        then()
        step(*shard(batches(1)[0], comm))

    hooked, built_in, divided, evaluated = ddp(build), ddp(build), fsdp2(build), fsdp2(build)
    built_in._register_builtin_comm_hook(distributed.BuiltinCommHookType.FP16_COMPRESS)
    divided.set_requires_gradient_sync(False)
    framework.evaluate(evaluated, torch.zeros(1, 4))
    ignoring, gathered = build(), fsdp2(build)
    framework.evaluate(gathered, torch.zeros(1, 4))
    type(hooked)._set_params_and_buffers_to_ignore_for_model(ignoring, ["0.bias"])
    columns = parallel.parallelize_module(build(), init_device_mesh("cpu", (4,)), {"0": parallel.ColwiseParallel()})
    synchronized = framework.module(lambda self, data: self.body(data), body=build(), norm=torch.nn.SyncBatchNorm(3))
    head = torch.nn.Linear(4, 3)
    heads = framework.module(lambda self, x: (self.a if comm.rank else self.b)(x), a=head, b=copy.deepcopy(head))
    hook = functools.partial(hooked.register_comm_hook, None, default_hooks.fp16_compress_hook)
    pair = ddp(build, process_group=distributed.new_subgroups(2)[0])
    return {
        "in the same order": [
            error_of(train, pair, comm=comm.split(comm.rank % 2)),
            error_of(train, fsdp2(build), comm=comm.split(0, key=-comm.rank)),
        ],
        "communication hook": [error_of(train, hooked, then=hook), error_of(train, built_in)],
        "parameters that it ignores": [error_of(train, ddp(lambda: ignoring))],
        "FSDP1": [error_of(train, FullyShardedDataParallel(build(), device_id=torch.device("cpu")))],
        "Leave out shard_state": [error_of(train, fsdp2(build), shard_state=True)],
        "multiplies matrices": [error_of(mlp, framework, fsdp2, Muon())],
        "told not to reduce": [error_of(train, divided)],
        "whole copies": [error_of(train, evaluated, train_weights=list(evaluated.parameters()))],
        "model.reshard() first": [error_of(WithGrad(gathered, framework.mse), *batches(1)[0])],
        "Record the bare model": [error_of(mlp(framework, fsdp2)[0].record(shared_folder() / "log").__enter__)],
        "tensor parallelism": [error_of(train, columns)],
        "SyncBatchNorm needs": [
            error_of(train, copy.deepcopy(synchronized), comm=comm, batch_weight=lambda *_: comm.rank),
            error_of(train, fully_shard(synchronized), batch_weight=lambda *_: comm.rank),
        ],
        "used different weights": [error_of(train, fully_shard(heads))],
    }


def test_what_cannot_work_raises_on_every_rank(framework):
    for words, errors in outcome(refusals, framework).items():
        assert all(words in error for error in errors), errors
