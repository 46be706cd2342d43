"""Every kind of bucket, on every backend. On the CPU, a job never uses the kind that stays on a device."""

import numpy as np
import pytest

from unistep._distributed import buckets
from unistep._distributed.communicator import group_of
from unistep.backends import _registry
from unistep.backends._capabilities.buckets import DeviceBucket, HostBucket
from unistep.parallel import connect

SHAPES = [(2, 3), (), (4,), (0, 2)]
VALUES = [np.arange(6.0).reshape(2, 3), np.array(7.0), np.array([300.0, 1, 2, 3]), np.zeros((0, 2))]


@pytest.fixture(params=["on the host", "on the device", "the backend's own"])
def make(request, framework):
    tensors = _registry.load(framework.name).tensors
    device = tensors.describe(framework.weight(0.0)).device
    if request.param == "the backend's own":
        return lambda shapes: buckets.make_bucket(
            tensors, framework.weight(0.0), shapes, "float32", device, direct=False
        )
    kind = HostBucket if request.param == "on the host" else DeviceBucket
    return lambda shapes: kind(tensors, shapes, "float32", device)


def test_it_scales_after_widening_and_leaves_its_inputs_alone(framework, make):
    given = [framework.transpose(framework.tensor(VALUES[0].T), (1, 0)), None, framework.tensor(VALUES[2], "float16")]
    bucket = make(SHAPES)
    bucket.fill([framework.tensor(value) for value in VALUES])
    found = bucket.read(bucket.fill([*given, None], 1000.0))
    for tensor, expected in zip(found, [1000 * VALUES[0], np.zeros(()), 1000 * VALUES[2], VALUES[3]], strict=True):
        np.testing.assert_array_equal(framework.numpy(tensor), expected.astype("float32"), strict=True)
    np.testing.assert_array_equal(framework.numpy(given[0]), VALUES[0])


def test_it_writes_blocks_of_weights(framework, make):
    weights, bucket = [framework.weight(np.zeros((2, 5))), framework.weight(0.0, "float16")], make(SHAPES[:2])
    buffer = bucket.fill([framework.tensor(value) for value in VALUES[:2]])
    bucket.write(buffer, weights, [(slice(0, 2), slice(1, 4)), ()], ["float32", "float16"])
    assert [framework.numpy(weight).tolist() for weight in weights] == [[[0, 0, 1, 2, 0], [0, 3, 4, 5, 0]], 7]


def test_a_bucket_ends_at_its_limit_and_holds_one_type(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)
    tensors, comm = _registry.load("numpy").tensors, connect()
    sizes = [(10, "float32"), (10, "float64"), (15, "float16"), (1, "float32"), (40, "float32"), (2, "complex64")]
    values = [np.full(size, index, dtype) for index, (size, dtype) in enumerate(sizes)]
    totals = buckets.AllReduce(group_of(comm), tensors, values, list(map(tensors.describe, values)))(values, 2.0)
    assert [total.tolist() for total in totals] == [(2 * value).tolist() for value in values]
    assert comm.traffic == (5, 4 * 66 + 8 * 10 + 8 * 2)
