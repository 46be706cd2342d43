import numpy as np

from tests.parallel.jobs import results, scenario


@scenario
def exchanges(comm, framework):
    tensor = framework.tensor([comm.rank, 1.0])
    if comm.rank == 0:
        comm.send({"t": tensor}, 1)
    got = framework.numpy(comm.receive(0)["t"]).tolist() if comm.rank == 1 else None
    total = comm.sum({"n": comm.rank, "t": tensor, "a": np.ones(2)})
    rest = comm.gather(comm.rank), comm.broadcast(comm.rank, 1), comm.split(comm.rank % 2).size
    return got, total["n"], framework.numpy(total["t"]).tolist(), rest


def test_exchanges(framework):
    assert results(exchanges, framework, 3)[1] == ([0, 1], 3, [3, 3], ([0, 1, 2], 1, 1))
