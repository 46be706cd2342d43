"""Small training problems, to be run on one process or on several."""

import numpy as np
import pytest

from tests import reference
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW

# The rows that each rank takes of a batch of 12.
SHARDS = {1: [12], 2: [9, 3], 3: [2, 7, 3]}

on_2_and_3 = pytest.mark.parametrize("ranks", [2, 3])


def batches(count, start=0):
    """For the reference network."""
    return [reference.batch(seed, size=12) for seed in range(start, start + count)]


def shard(batch, comm):
    bounds = np.cumsum([0, *SHARDS[comm.size]])
    return tuple(array[bounds[comm.rank] : bounds[comm.rank + 1]] for array in batch)


def joined(*parts):
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def clipped_adamw(**options):
    return AdamW(lr=0.05, weight_decay=0.1, grad_clip=ClipByGlobalNorm(0.5), **options)


def by_hand(whole_batches):
    """What `clipped_adamw` does to the reference network in one process: its weights, losses and norms."""
    weights, rule, losses, norms = reference.mlp_arrays(), reference.AdamW(0.05, 0.1), [], []
    for batch in whole_batches:
        loss, grads = reference.mlp_loss_and_grads(weights, *batch)
        losses.append(loss)
        norms.append(reference.global_norm(grads))
        weights = rule.step(weights, reference.clip_by_global_norm(grads, 0.5))
    return weights, losses, norms


def agreed(by_rank):
    """What all ranks gave, with the same bits."""
    for other in by_rank[1:]:
        np.testing.assert_equal(other, by_rank[0])
    return by_rank[0]


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def error_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
