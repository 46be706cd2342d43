"""Every method, on three ranks over each framework's own engine, and on two over MPI (NumPy has three)."""

import collections
import copy
import hashlib
import pickle

import numpy as np
import pytest

import unistep
from tests.parallel.jobs import results, scenario
from unistep import CommunicationError, InvalidTypeError, InvalidValueError, UnsupportedError
from unistep.backends import _registry
from unistep.parallel import Communicator, connect

Pair = collections.namedtuple("Pair", "first second")
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
Job = collections.namedtuple("Job", "framework engine size results")


@pytest.fixture(params=["over MPI", "over its own"])
def job(request, framework):
    is_own = request.param == "over its own"
    engine = framework.name if is_own and framework.name != "numpy" else "mpi"
    size = 3 if is_own else 2
    return Job(framework, engine, size, lambda function: results(function, framework, size, engine))


def caught(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error), str(error)
    return None, "nothing was raised"


def shown(framework, tensor):
    """With its type, which a framework may spell "torch.float32" or "<dtype: 'float32'>"."""
    return framework.numpy(tensor).tolist(), str(tensor.dtype)


def tensor_types(framework):
    return [*framework.half_types, "float32", "float64", "complex64", "int32", "int64", "uint8"]


@scenario
def identity(comm, framework):
    same = connect() is comm and connect(comm.engine, timeout=600) is comm and copy.deepcopy([comm])[0] is comm
    return comm.rank, comm.size, comm.local_rank, comm.engine, repr(comm), same, caught(lambda: connect(timeout=5))


def test_each_rank_knows_its_place(job):
    for rank, (*place, text, same, refusal) in enumerate(job.results(identity)):
        assert place == [rank, job.size, rank, job.engine]
        assert text == f"<Communicator: rank {rank} of {job.size}, over {job.engine}>"
        assert same
        assert refusal == (InvalidValueError, "timeout is 5, but the first connect() has set it to 600.")


@scenario
def sums_of_arrays(comm, framework):
    types = (*INTEGERS, "uint64", "float16", "float32", "float64", "complex64", "complex128")
    arrays = {dtype: (np.arange(6).reshape(2, 3).T + comm.rank).astype(dtype) for dtype in types}
    wide = [2**60 + comm.rank, 1 + 2.0**-50, 1j * comm.rank]
    return comm.sum(arrays), comm.sum(wide), comm.sum(np.float32(1)), comm.sum(np.array([np.inf, np.nan], "f"))


def test_sums_keep_their_type_and_all_their_bits(job):
    size, ranks = job.size, sum(range(job.size))
    for arrays, wide, scalar, odd in job.results(sums_of_arrays):
        for dtype, array in arrays.items():
            expected = (size * np.arange(6).reshape(2, 3).T + ranks).astype(dtype)
            np.testing.assert_array_equal(array, expected, strict=True)
        assert wide == [size * 2**60 + ranks, size + size * 2.0**-50, 1j * ranks]
        assert list(map(type, wide)) == [int, float, complex]
        assert (scalar, type(scalar)) == (size, np.float32)
        np.testing.assert_array_equal(odd, [np.inf, np.nan])


def noise(rank, length, dtype):
    random = np.random.default_rng([rank, length])
    return (random.normal(size=length) * 10.0 ** random.integers(-4, 4, length)).astype(dtype)


LENGTHS = [(length, "float32") for length in (1, 2, 7, 1001, 2**21 + 3)] + [(1, "float64"), (30_011, "float64")]


@scenario
def sums_of_noise(comm, framework):
    found = []
    for length, dtype in LENGTHS:
        total = comm.sum(noise(comm.rank, length, dtype))
        parts = np.array([noise(rank, length, dtype) for rank in range(comm.size)], np.longdouble)
        error = np.max(abs(total - parts.sum(0)) / abs(parts).sum(0)) / np.finfo(dtype).eps
        found.append((hashlib.sha256(total).hexdigest(), float(error)))
    return found


def test_sums_have_the_same_bits_on_all_ranks(job):
    first, *others = job.results(sums_of_noise)
    assert all(other == first for other in others)
    assert max(error for _, error in first) <= 1  # Each of two additions is off by at most half a unit.


@scenario
def tensors(comm, framework):
    found = {}
    for dtype in tensor_types(framework):
        own = framework.tensor([[comm.rank, 1], [2, 3]], dtype)
        if comm.rank == 0:
            comm.send(own, 1)
        received = comm.receive(0) if comm.rank == 1 else own
        moved = [comm.sum(own), comm.broadcast(own, 1), *comm.gather(own), received]
        assert all(type(each) is type(own) for each in moved)
        found[str(own.dtype)] = [shown(framework, each) for each in moved]
    return found


def test_tensors_come_back_as_the_frameworks_own(job):
    size = job.size
    for rank, found in enumerate(job.results(tensors)):
        corners = [1, *range(size), 0 if rank == 1 else rank]
        values = [[[sum(range(size)), size], [2 * size, 3 * size]], *([[corner, 1], [2, 3]] for corner in corners)]
        assert len(found) == len(tensor_types(job.framework))
        assert found == {dtype: [(value, dtype) for value in values] for dtype in found}


@scenario
def nests(comm, framework):
    entries = [("a", Pair(comm.rank, [np.zeros((0, 3)), ()])), ("b", framework.tensor(2.0))]
    total = comm.sum(dict(entries[:: -1 if comm.rank else 1]))
    return list(total), total["a"].first, total["a"].second[0].shape, float(total["b"]), comm.sum([]), comm.sum({})


def test_nests_are_added_by_key_whatever_their_order(job):
    for rank, found in enumerate(job.results(nests)):
        assert found == (["b", "a"] if rank else ["a", "b"], sum(range(job.size)), (0, 3), 2.0 * job.size, [], {})


@scenario
def unequal_values(comm, framework):
    ragged = comm.gather(framework.tensor(np.ones((comm.rank, 2))))
    things = comm.gather([None, {"text": "é" * 1001}, bytes(range(256)) * 300][comm.rank])
    flags = comm.broadcast(framework.tensor([True, False, True], "bool") if comm.rank == 0 else None)
    roots = [comm.broadcast(bytes([root]) * (root + 1), root) for root in range(comm.size)]
    return [tuple(each.shape) for each in ragged], things, framework.numpy(flags).tolist(), roots


def test_empty_and_unequal_values_are_gathered(job):
    things = [None, {"text": "é" * 1001}, bytes(range(256)) * 300][: job.size]
    roots = [b"\0", b"\1\1", b"\2\2\2"][: job.size]
    expected = [(rank, 2) for rank in range(job.size)], things, [True, False, True], roots
    assert job.results(unequal_values) == [expected] * job.size


@scenario
def arguments_and_results(comm, framework):
    array, weight = np.full(4, comm.rank + 1.0), framework.weight([[comm.rank, 1.0], [2.0, 3.0]])
    array.flags.writeable = False
    value = [array, weight, framework.transpose(weight, (1, 0))]
    given = [comm.sum(value), comm.broadcast(value), comm.gather(value)[comm.rank]]
    unchanged = framework.numpy(weight).tolist()
    framework.overwrite(weight, np.zeros((2, 2)))
    shared = any(np.shares_memory(each[0], array) for each in given)
    return unchanged, shared, [[framework.numpy(tensor).tolist() for tensor in each[1:]] for each in given[1:]]


def test_arguments_are_never_written_to_or_shared(job):
    for rank, (unchanged, shared, given) in enumerate(job.results(arguments_and_results)):
        assert unchanged == [[rank, 1], [2, 3]]
        assert not shared
        assert given == [[[[corner, 1], [2, 3]], [[corner, 2], [1, 3]]] for corner in (0, rank)]


@scenario
def ring(comm, framework):
    following, previous = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    values, received = [None, "", np.arange(100_001) + comm.rank, comm.rank], []
    for is_sending in (comm.rank == 0, comm.rank != 0):
        for value in values:
            comm.send(value, following) if is_sending else received.append(comm.receive(previous))
    return received, comm.sum(1)


def test_messages_keep_their_order(job):
    for rank, ((nothing, text, array, sender), total) in enumerate(job.results(ring)):
        assert (nothing, text, sender, total) == (None, "", (rank - 1) % job.size, job.size)
        np.testing.assert_array_equal(array, np.arange(100_001) + sender)


def use(group, own):
    """Everything that a group can do. `own` is this process's rank in the job."""
    last = group.size - 1
    if last and group.rank == 0:
        group.send(own, last)
    received = group.receive(0) if last and group.rank == last else None
    totals = group.sum([own, np.float32(own), 1 + 2.0**-50])
    return group.rank, group.local_rank, group.gather(own), group.broadcast(own, last), totals, received


def used(members, own):
    totals = [sum(members), sum(members), len(members) * (1 + 2.0**-50)]
    received = members[0] if members[1:] and own == members[-1] else None
    return members.index(own), own, members, members[-1], totals, received


@scenario
def splits(comm, framework):
    turned = comm.split("all", key=(comm.rank + 1) % comm.size)
    # Only some ranks split again, and so the ranks have made different numbers of groups.
    halves = turned.split(("half", turned.rank // 2), key=-turned.rank)
    again = halves.split(None)
    groups = [turned, halves, again, comm.split(comm.rank % 2), comm]
    return [use(group, comm.rank) for group in groups]


def test_groups_work_in_the_order_of_their_keys(job):
    turned, halves, parities = {2: ([1, 0], [[0, 1]], [[0], [1]]), 3: ([2, 0, 1], [[0, 2], [1]], [[0, 2], [1]])}[
        job.size
    ]
    for rank, found in enumerate(job.results(splits)):
        half, parity = (next(group for group in groups if rank in group) for groups in (halves, parities))
        assert found == [used(members, rank) for members in (turned, half, half, parity, list(range(job.size)))]


@scenario
def disagreements(comm, framework):
    odd = comm.rank == 1
    calls = [
        lambda: comm.barrier() if odd else comm.sum(1),
        lambda: comm.sum({"w": np.zeros(2 + odd), "b": 1}),
        lambda: comm.sum(1.0 if odd else 1),
        lambda: comm.broadcast(0, root=int(odd)),
        lambda: comm.sum("text" if odd else 1),
        lambda: comm.gather((lambda: 0) if odd else 1),
        lambda: comm.broadcast((lambda: 0) if odd else None, 1),
        lambda: comm.sum(np.int8(100)),
        lambda: comm.sum({"a": 1, "b": 2**62}),
    ]
    return [caught(call) for call in calls], comm.sum(1)


def test_ranks_that_disagree_all_get_an_error_and_can_go_on(job):
    expected = [
        (CommunicationError, f"{'ranks 0, 2' if job.size == 3 else 'rank 0'} in comm.sum(); rank 1 in comm.barrier()"),
        (CommunicationError, "rank 0 has float64 of shape (2,) at ['w'] and rank 1 has float64 of shape (3,) at ['w']"),
        (CommunicationError, "rank 0 has int64 of shape () and rank 1 has float64"),
        (CommunicationError, "different roots for a broadcast: [0, 1]"),
        (InvalidTypeError, "not str"),
        (InvalidTypeError, "what can be pickled"),
        (InvalidTypeError, "what can be pickled"),
        (InvalidValueError, "does not fit in int8"),
        (InvalidValueError, "does not fit in int64"),
    ]
    for errors, total in job.results(disagreements):
        assert total == job.size
        for (kind, message), (expected_kind, words) in zip(errors, expected, strict=True):
            assert kind is expected_kind
            assert words in message


@scenario
def failures_together(comm, framework):
    def block(error):
        with comm._group.together("a test"):
            if error and comm.rank == 1:
                raise error

    errors = None, unistep.CheckpointError("Bad."), OSError("Full."), CommunicationError("Odd.")
    return [caught(block, error) for error in errors]


def test_an_error_in_a_shared_block_is_raised_on_all_ranks(job):
    for rank, (fine, ours, foreign, passed_on) in enumerate(job.results(failures_together)):
        assert fine[0] is None
        assert ours == (unistep.CheckpointError, "Bad." if rank == 1 else "On rank 1: Bad.")
        assert foreign == ((OSError, "Full.") if rank == 1 else (unistep.OtherRankError, "On rank 1: OSError: Full."))
        assert passed_on[0] is (CommunicationError if rank == 1 else unistep.OtherRankError)


@scenario
def divergence_in_a_block(comm, framework):
    def block():
        with comm._group.together("a test"):
            comm.gather(0)

    return caught(block if comm.rank == 1 else comm.barrier), comm.sum(1)


def test_a_shared_block_does_not_report_what_the_other_ranks_have_raised_too(job):
    for (kind, message), total in job.results(divergence_in_a_block):
        assert (kind, total) == (CommunicationError, job.size)
        assert "rank 1 in comm.gather()" in message


@scenario
def marked_failure(comm, framework):
    try:
        with comm._group.sharing_errors("a test"):
            if comm.rank == 1:
                error = unistep.CheckpointError("Bad.")
                error.path = "run.ckpt"
                raise error
        comm._group.all_gather_numbers("a test", comm.rank)
    except unistep.CheckpointError as error:
        return error.path, comm.sum(1)


def test_an_error_answers_the_next_collective_with_its_attributes(job):
    assert job.results(marked_failure) == [("run.ckpt", job.size)] * job.size


@scenario
def mismatches(comm, framework):
    cases = {"a": 1}, {"a": 1, "b": min(comm.rank, 1)}, {"a": 1} | ({"c": 2} if comm.rank == 1 else {})
    return [comm._group.find_mismatch("a test", values) for values in cases]


def test_every_rank_finds_the_same_mismatch(job):
    expected = [None, ("b", list(range(1, job.size)), 0, 1), ("c", [1], "missing", 2)]
    assert job.results(mismatches) == [expected] * job.size


@scenario
def buffers(comm, framework):
    group, before = comm._group, comm.traffic
    total = group.all_reduce_buffer(np.full(5, comm.rank, np.float32))
    shared = group.broadcast_buffer(np.full(3, comm.rank, np.int16), 1)
    group.all_reduce_buffer(np.zeros(0))
    return total.tolist(), shared.tolist(), comm.traffic.calls - before.calls, comm.traffic.bytes - before.bytes


def test_buffers_are_counted(job):
    assert job.results(buffers) == [([sum(range(job.size))] * 5, [1] * 3, 2, 26)] * job.size


@scenario
def torch_buffers(comm, framework):
    own = framework.tensor([comm.rank, 1.0])
    total = comm._group.all_reduce_buffer(own)

    def takes(tensor):
        info = _registry.load("torch").tensors.describe(tensor if isinstance(tensor, type(own)) else own)
        return comm._group.transport.accepts(tensor, info)

    odd = [own.to_sparse(), own.to("meta"), np.ones(2)]
    return takes(own), total.data_ptr() == own.data_ptr(), own.tolist(), list(map(takes, odd))


@pytest.mark.on("torch")
def test_torch_adds_its_tensors_where_they_are(framework):
    assert results(torch_buffers, framework, 3, "torch") == [(True, True, [3, 3], [False] * 3)] * 3


@scenario
def in_pieces(comm, framework):
    from unistep._distributed import mpi

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mpi, "PIECE_BYTES", 40)
        return use(comm, comm.rank), comm.sum(np.arange(23.0)).tolist()


@pytest.mark.on("numpy")
def test_mpi_moves_large_buffers_in_pieces(framework):
    assert results(in_pieces, framework, 3) == [(used([0, 1, 2], rank), list(range(0, 69, 3))) for rank in range(3)]


@scenario
def dropped_group(comm, framework):
    group = comm.split(0)
    handle = group._group.transport._group
    before = bool(handle)
    del group
    return before, bool(handle)


@pytest.mark.on("numpy")
def test_mpi_gets_back_the_groups_that_are_dropped(framework):
    assert results(dropped_group, framework, 2) == [(True, False)] * 2


def test_one_process_does_everything_alone():
    comm = connect()
    assert (comm.size, comm.engine) == (1, "single")
    assert use(comm, 0) == use(comm.split("any"), 0) == used([0], 0)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda comm: comm.broadcast(1, root=1), InvalidValueError, "root is 1, but the ranks are 0 to 0"),
        (lambda comm: comm.broadcast(1, root=-1), InvalidValueError, "root must be at least 0"),
        (lambda comm: comm.send(1, 0), InvalidValueError, "to is 0, this rank itself"),
        (lambda comm: comm.receive("0"), InvalidTypeError, "source must be an integer"),
        (lambda comm: comm.split([0]), InvalidTypeError, "group must be a number"),
        (lambda comm: comm.split((object(),)), InvalidTypeError, "group must be a number"),
        (lambda comm: comm.split(0, key=0.5), InvalidTypeError, "key must be an integer"),
        (lambda comm: comm.sum([True]), InvalidTypeError, "not bool"),
        (lambda comm: comm.sum({"a": None}), InvalidTypeError, "not NoneType"),
        (lambda comm: comm.sum(2**70), InvalidTypeError, "not object"),
        (pickle.dumps, UnsupportedError, "cannot be pickled"),
        (Communicator, InvalidTypeError, "from unistep.parallel.connect"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call(connect())


class Unreadable:
    """It can be unpickled on rank 0 alone."""

    def __reduce__(self):
        return _only_on_rank_0, ()


def _only_on_rank_0():
    return 1 / (not connect().rank)


@scenario
def awkward_values(comm, framework):
    tensor = framework.tensor([comm.rank])
    error = caught(comm.gather, [Unreadable(), tensor])[0]
    first, again = comm.broadcast([tensor, tensor], 1)
    return error, first is again, framework.numpy(first).tolist(), comm.sum([2**61, np.uint64(2**62)])


@pytest.mark.on("torch")
def test_ties_and_large_integers_survive_and_a_failure_to_unpickle_is_one_ranks_own(framework):
    rest = True, [1], [3 * 2**61, 3 * 2**62]
    assert results(awkward_values, framework, 3, "torch") == [(None, *rest), *[(ZeroDivisionError, *rest)] * 2]
