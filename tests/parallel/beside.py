"""A program that starts an engine itself, and uses it between unistep's calls: `python -m ... ENGINE`."""

import sys
import time

import numpy as np

import unistep
from unistep._distributed.process_group import ProcessGroup
from unistep.parallel import Communicator

# Each starts its engine, and gives the program's own way to add a number across the ranks.


def mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    anything = world.irecv()  # It would take a message of unistep's, if that went through this group.

    def add(number):
        assert not anything.Test()
        return world.allreduce(number)

    return add


def torch():
    import torch
    from torch import distributed

    from unistep.backends._torch import transport

    distributed.init_process_group("gloo")
    comm = Communicator(ProcessGroup(transport.from_group(distributed.new_group([0, 1]))))

    def add(number):
        tensor = torch.tensor([number])
        pending = distributed.all_reduce(tensor, async_op=True)
        ours = comm.sum(torch.tensor([number], dtype=torch.float32))
        pending.wait()
        assert ours == tensor
        return tensor.item()

    return add


def tensorflow():
    import tensorflow as tf

    from unistep.backends._tensorflow import transport

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    comm = Communicator(ProcessGroup(transport.from_cluster()))

    def add(number):
        total = float(strategy.reduce("SUM", strategy.run(lambda: tf.constant(number)), axis=None))
        with strategy.scope():
            assert comm.sum(number) == total
        return total

    return add


def paddle():
    import paddle

    paddle.distributed.init_parallel_env()

    def add(number):
        tensor = paddle.to_tensor([number])
        paddle.distributed.all_reduce(tensor)
        return tensor.item()

    return add


def mindspore():
    import mindspore

    mindspore.communication.init()
    return lambda number: mindspore.ops.AllReduce()(mindspore.Tensor(np.full(2, number, "f"))).asnumpy()[0].item()


def main(engine):
    add = globals()[engine]()
    comm = unistep.parallel.connect()
    found = [comm.engine, add(comm.rank + 1.0), comm.sum(comm.rank + 10)]
    comm.send("message", 1) if comm.rank == 0 else comm.receive(0)
    found.append(add(comm.rank + 2.0))
    # Rank 0 holds the engine's store, which must outlast a rank that has more to do.
    time.sleep(2 * comm.rank)
    sys.stdout.write(f"rank {comm.rank} of {comm.size}, local {comm.local_rank}: {found}\n")


if __name__ == "__main__":
    main(sys.argv[1])
