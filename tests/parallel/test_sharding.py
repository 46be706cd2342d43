"""With shard_state=True, each rank keeps a share of the state, and the weights move as they do without."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.parallel import problems
from tests.parallel.jobs import results, scenario
from tests.parallel.problems import agreed, assert_close, batches, by_hand, error_of, on_2_and_3, shard
from tests.steps import small
from unistep import TrainOneStep, maths, optimizers
from unistep._distributed import zero
from unistep.clipping import ClipByGlobalNorm, ClipByNorm
from unistep.optimizers import SGD, AdamW, Group, Lamb, ScheduleFreeAdamW
from unistep.optimizers._base import core_of
from unistep.transforms import GradientNoise, Transform


def state_bytes(optimizer):
    """Of the tensors that this rank really holds."""
    return sum(4 * int(np.prod(entry.shape)) for m in core_of(optimizer).parameters for entry in m.state.values())


@scenario
def sharded_run(comm, framework):
    found = []
    for engine in ("auto", "ops") if framework.fuses else ("auto",):
        optimizer = problems.clipped_adamw(engine=engine)
        step, read = small.mlp(framework, optimizer, comm=comm, shard_state=True, compile=False)
        norms = [(step(*shard(batch, comm)), step.last.grad_norm)[1] for batch in batches(4)]
        found.append((read(), norms))
    return found


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_sharded_ranks_equal_one_process(framework, ranks):
    expected, _, expected_norms = by_hand(batches(4))
    for weights, norms in agreed(results(sharded_run, framework, ranks)):
        assert_close([*weights, *norms], [*expected, *expected_norms])


def given_gradients(framework, optimizer, weights, **options):
    """A step whose arguments are its weights' gradients."""

    def loss(*grads):
        if framework.name == "numpy":
            return np.float32(0), [g.astype(w.dtype) for g, w in zip(grads, weights, strict=True)]
        return sum(framework.sum(g * framework.cast(w, "float32")) for g, w in zip(grads, weights, strict=True))

    return TrainOneStep(loss, optimizer, weights, compile=False, loss_reduction="mean", **options)


def both_ways(comm, framework, make_optimizer, shapes, dtype="float32", updates=3, weight=None):
    """The weights after a sharded run and after a plain one, with the two optimizers."""
    found = []
    for options in ({"comm": comm, "shard_state": True}, {}):
        random = np.random.default_rng(0)
        weights = [(weight or framework.weight)(random.normal(size=shape), dtype) for shape in shapes]
        step = given_gradients(framework, make_optimizer(), weights, loss_scale=1, **options)
        for _ in range(updates):
            step(*(np.array(random.integers(-8, 8, size=shape) / 4, "float32") for shape in shapes))
        found.append(([framework.numpy(each) for each in weights], step.optimizer, weights))
    return found


@scenario
def one_large_weight(comm, framework):
    """Lamb needs each weight's norm, and one weight has nine tenths of the elements."""
    shapes = [(1, 3, 100, 6), (20, 8), (7,), ()]
    (weights, sharded, _), (expected, plain, _) = both_ways(comm, framework, lambda: Lamb(lr=0.1), shapes)
    return weights, expected, sharded.state_dict(), plain.state_dict(), state_bytes(sharded) / state_bytes(plain)


@on_2_and_3
@pytest.mark.long(unless=lambda ranks, **_: ranks == 2)
def test_a_rank_keeps_only_its_share_even_of_one_large_weight(framework, ranks):
    found = results(one_large_weight, framework, ranks)
    weights, expected, state, expected_state = agreed([each[:4] for each in found])
    assert_close(weights, expected, 1e-6)
    for name, saved in expected_state["weights"].items():
        assert state["weights"][name]["step"] == 3
        assert_close([state["weights"][name]["state"][entry] for entry in saved["state"]], saved["state"].values())
    fractions = [each[4] for each in found]
    assert max(fractions) <= 1.1 / ranks
    assert sum(fractions) == pytest.approx(1)


@scenario
def rounded_state(comm, framework):
    """The weight is cut along its third axis, where the elements of a share are not neighbours."""
    found = []
    for engine in ("auto", "ops") if framework.fuses else ("auto",):
        make = partial(AdamW, state_dtype="bfloat16", engine=engine)
        runs = both_ways(comm, framework, make, [(1, 3, 100, 6), (400,)])
        found.append([[saved["state"] for saved in run[1].state_dict()["weights"].values()] for run in runs])
    return found


@pytest.mark.long
def test_sharding_does_not_change_how_state_is_rounded(framework):
    for sharded, plain in agreed(results(rounded_state, framework, 2)):
        np.testing.assert_equal(sharded, plain)
        assert not (sharded[0]["mean"].view(np.uint16)[..., ::2]).any()


class Normalised(Transform):
    """Its reductions over one weight and over all of them depend on each other in turn."""

    def transform(self, weight, grad, state):
        grad = grad / maths.max(abs(grad))
        grad = grad / maths.global_norm(grad)
        return grad - maths.mean(grad) + maths.global_max(grad - maths.min(grad)) * weight / maths.norm(weight)


RULES = [name for name in optimizers.__all__ if getattr(getattr(optimizers, name), "__abstractmethods__", 1) == set()]
CHAINS = {
    "clip by norm": lambda **options: AdamW(0.1, grad_clip=ClipByNorm(0.5), **options),
    "nested": lambda **options: SGD(0.1, transforms=[Normalised()], grad_clip=ClipByGlobalNorm(1, 3), **options),
    "noise": lambda **options: AdamW(0.1, transforms=[GradientNoise(0.1)], **options),
    "frozen": lambda **options: AdamW(0.1, groups=[Group(lambda _, w: w.ndim == 1, frozen=True)], **options),
}


@scenario
def every_rule(comm, framework):
    makers = {name: getattr(optimizers, name) for name in RULES} | CHAINS
    return {
        (name, engine): [
            run[0] for run in both_ways(comm, framework, partial(make, engine=engine), [(70, 5), (3, 4), (5,)])
        ]
        for name, make in makers.items()
        for engine in ("auto", "ops")
    }


@pytest.mark.on("numpy")
@on_2_and_3
def test_every_rule_and_chain_of_reductions(framework, ranks):
    found = agreed(results(every_rule, framework, ranks))
    assert len(found) > 40
    assert [
        key for key, (weights, expected) in found.items() if reference.relative_error(weights, expected) > 1e-6
    ] == []


@scenario
def kinds_of_weights(comm, framework):
    runs = [both_ways(comm, framework, lambda: AdamW(0.01), [(64, 3)], dtype) for dtype in framework.half_types[-1:]]
    if framework.name == "numpy":
        for engine in ("fused", "ops"):
            make = partial(AdamW, 0.1, engine=engine)
            runs.append(both_ways(comm, framework, make, [(64, 3)], "complex64"))
            runs.append(
                both_ways(comm, framework, make, [(50, 64)], weight=lambda a, dtype: np.asfortranarray(a, dtype))
            )
            runs.append(both_ways(comm, framework, make, [(1,), (0, 3)]))  # Some ranks get nothing.
    if framework.name == "tensorflow":
        import keras

        def constrained(values, dtype):
            weight = framework.weight(values, dtype)
            weight.constraint = keras.constraints.UnitNorm()
            return weight

        runs.append(both_ways(comm, framework, lambda: SGD(0.1), [(64, 3)], weight=constrained))
    return [(sharded[0], plain[0]) for sharded, plain in runs]


def test_half_complex_transposed_and_constrained_weights(framework):
    for weights, expected in agreed(results(kinds_of_weights, framework, 2)):
        assert_close(weights, expected, 1e-6)


@scenario
def averaged(comm, framework):
    found = []
    for _, optimizer, weights in both_ways(comm, framework, lambda: ScheduleFreeAdamW(0.1), [(64, 3), (2,)]):
        with optimizer.averaged_weights():
            found.append([framework.numpy(weight) for weight in weights])
    return found


@pytest.mark.on("numpy", "torch")
def test_an_optimizers_average_is_whole(framework):
    assert_close(*agreed(results(averaged, framework, 3)), 1e-6)


@scenario
def changes(comm, framework):
    """State from before the sharding, a skip, a weight that thaws, and a rule that stops being elementwise."""
    found, errors = [], []
    for options in ({"comm": comm, "shard_state": True}, {}):
        weights = [np.ones((64, 2), "float32"), np.ones(90, "float32")]
        optimizer, grads = AdamW(0.1), (np.arange(128.0).reshape(64, 2), np.arange(90.0))
        given_gradients(framework, optimizer, weights)(*grads)
        step = given_gradients(framework, optimizer, weights, **options)
        optimizer.groups = [late := Group(weights[1:], frozen=True)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            step(grads[0] * np.where(np.arange(64) == 63, np.nan, 1)[:, None], grads[1])
        step(*grads)
        late.frozen = False
        step(*(-grad for grad in grads))
        optimizer.transforms = [GradientNoise(0.1)]
        if options:
            errors += [error_of(step, *grads), error_of(copy.deepcopy, optimizer)]
            errors += [error_of(given_gradients, framework, optimizer, weights, comm=comm)]
            optimizer.load_state_dict(optimizer.state_dict())
        step(*grads)
        found.append([*weights, optimizer.skip_count])
    return found, errors


@pytest.mark.on("numpy")
@on_2_and_3
def test_a_run_can_change_on_its_way(framework, ranks):
    (weights, expected), errors = agreed(results(changes, framework, ranks))
    assert_close(weights, expected, 1e-6)
    assert weights[-1] == 1
    for error, words in zip(errors, ("partition the state again", "cannot be copied", "the same comm"), strict=True):
        assert words in error


@given(st.lists(st.lists(st.integers(1, 400), max_size=2), min_size=1, max_size=12), st.integers(2, 9))
def test_every_element_has_one_rank_and_the_ranks_are_even(shapes, ranks):
    weights = [np.zeros(shape, "float32") for shape in [(1000, 3), *shapes]]
    optimizer = AdamW().bind({f"w{index}": weight for index, weight in enumerate(weights)})
    tasks, held = core_of(optimizer).tasks(), np.zeros(ranks)
    zero.balance(tasks, [0.0] * ranks)
    for task in tasks:
        for rank, block in task.parameter.partition.blocks.items():
            task.parameter.weight[(*block, ...)] += 1
            held[rank] += task.parameter.weight[block].size
    assert all((weight == 1).all() for weight in weights)
    assert held.max() <= 1.1 * held.mean()
