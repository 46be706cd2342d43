"""Jobs as clusters start them: restarted, inside a step of Slurm's, with a job script's variables, with late ranks.

Slurm itself is not needed. The variables are those that srun 22.05 sets.
"""

import contextlib
import datetime
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import unistep
from tests.parallel import jobs
from tests.parallel.jobs import results, scenario
from unistep._distributed import connect
from unistep._distributed.process_group import ProcessGroup
from unistep.backends import _registry
from unistep.parallel import Communicator

ONE_TASK = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}
REPORT = """import os, unistep
comm = unistep.parallel.connect()
os.write(1, f"{comm.engine} {comm.rank} {comm.local_rank} {comm.sum(1)}\\n".encode())
"""


def lines(done):
    assert done.returncode == 0, done.stdout
    return set(done.stdout.splitlines())


@pytest.mark.parametrize("options", [[], ["-pmi-port"]])
def test_mpiexec_inside_a_step_of_one_task_is_one_job(options, tmp_path):
    mpiexec = [jobs.BIN / "mpiexec", "-launcher", "fork", *options, "-n", 2]
    done = jobs.launch("mpi", 2, "-c", REPORT, folder=tmp_path, through=[mpiexec], **ONE_TASK)
    assert lines(done) == {"mpi 0 0 2", "mpi 1 1 2"}


@pytest.mark.on("torch")
def test_world_size_takes_the_rank_from_srun(framework, tmp_path):
    script = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "20000"}
    tasks = [["env", f"SLURM_PROCID={rank}", f"SLURM_LOCALID={rank}"] for rank in range(2)]
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
    done = jobs.launch("torch", 2, "-c", REPORT, folder=tmp_path, through=tasks, **script | step)
    assert lines(done) >= {"torch 0 0 2", "torch 1 1 2"}


@pytest.mark.parametrize("other", ["comm.barrier()", "time.sleep(60)", "pass"])
def test_gforker_fails_when_a_rank_is_killed(other, tmp_path):
    code = f"""import os, time, unistep
comm = unistep.parallel.connect()
if comm.rank:
    time.sleep(0.5)
    os.kill(os.getpid(), 9)
{other}"""
    done = jobs.launch("mpi", 2, "-c", code, folder=tmp_path, by_hand=True)
    assert done.returncode == 1


@pytest.mark.parametrize("end", ["", "from mpi4py import MPI; MPI.Finalize()"])
def test_gforker_succeeds_when_ranks_end_far_apart(end, tmp_path):
    code = f"import time, unistep\nrank = unistep.parallel.connect().rank\n{end}\ntime.sleep(rank)"
    assert lines(jobs.launch("mpi", 2, "-c", code, folder=tmp_path, by_hand=True)) == set()


@pytest.mark.on("torch")
def test_two_nodes_meet_again_after_a_restart_that_only_one_counts(framework, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--max-restarts", 1, "--no-python"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:20000", "--local-addr", "127.0.0.1"]
    done = jobs.launch("torch", 2, "-m", "tests.parallel.restarted", folder=tmp_path, through=[torchrun] * 2)
    assert lines(done) >= {"count 0: 2, -1.5", "count 1: 2, -1.5"}


class Mortal:
    """A worker's way to a store. The worker dies at one of its calls."""

    def __init__(self, store, calls):
        self._store, self._calls = store, calls

    def __getattr__(self, name):
        self._calls -= 1
        if self._calls < 0:
            raise RuntimeError("Killed.")
        return getattr(self._store, name)


@pytest.mark.on("torch")
def test_ranks_agree_on_a_unique_prefix_whatever_earlier_attempts_have_left(framework):
    from torch import distributed

    from unistep.backends._torch.transport import unique_prefix

    store, draw, names = distributed.HashStore(), random.Random(0), []

    def rank(way, number, size, delay, limit):
        time.sleep(delay)
        with contextlib.suppress(RuntimeError):
            return unique_prefix(way, number, size, datetime.timedelta(seconds=limit))

    def attempt(ways, limit):
        with ThreadPoolExecutor(len(ways)) as pool:
            ranks = [pool.submit(rank, way, r, len(ways), draw.random() / 50, limit) for r, way in enumerate(ways)]
        return {each.result() for each in ranks}

    for _ in range(12):
        names += attempt([Mortal(store, draw.randrange(24)) for _ in range(draw.randint(2, 4))], limit=0.03)
        (name,) = attempt([store] * draw.randint(2, 4), limit=60)
        assert name is not None
        assert name not in names
        names.append(name)


@pytest.mark.on("torch")
@pytest.mark.parametrize("replaced", [0, 1])
def test_a_rank_can_be_replaced_while_the_others_wait_for_the_last(framework, replaced):
    """With a static rendezvous, an agent restarts its workers and the other nodes' go on."""
    from torch import distributed

    from unistep.backends._torch.transport import unique_prefix

    store, limit = distributed.HashStore(), datetime.timedelta(seconds=60)
    with ThreadPoolExecutor(3) as pool:
        ranks = [pool.submit(unique_prefix, store, 1 - replaced, 3, limit)]
        with pytest.raises(RuntimeError):
            unique_prefix(Mortal(store, 20), replaced, 3, datetime.timedelta(seconds=0.2))
        ranks.append(pool.submit(unique_prefix, store, 2, 3, limit))
        time.sleep(0.2)
        ranks.append(pool.submit(unique_prefix, store, replaced, 3, limit))
    assert len({each.result() for each in ranks}) == 1


@contextlib.contextmanager
def own_group(comm, backend):
    from torch import distributed

    with pytest.MonkeyPatch.context() as patch:
        store = distributed.FileStore(str(jobs.shared_folder() / backend), comm.size)
        if backend == "mpi":
            # torch's wheels lack MPI. Its own code makes the group and the placeholder store, round a gloo carrier.
            carrier = distributed.ProcessGroupGloo(store, comm.rank, comm.size)
            patch.setattr(distributed.distributed_c10d, "_MPI_AVAILABLE", True)
            stand_in = type("ProcessGroupMPI", (), {"create": lambda _: carrier})
            patch.setattr(distributed.distributed_c10d, "ProcessGroupMPI", stand_in, raising=False)
            distributed.init_process_group("mpi")
        else:
            distributed.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.size)
        try:
            yield patch
        finally:
            distributed.destroy_process_group()


@scenario
def beside_a_running_group(comm, framework):
    """As in a worker that a task of srun's has spawned."""
    with own_group(comm, "gloo") as patch:
        patch.setattr(connect, "_connected", {})
        for name in ("RANK", "PMI_RANK", "PMI_SIZE"):
            patch.delenv(name, raising=False)
        for name, value in (ONE_TASK | {"SLURM_STEP_NUM_TASKS": "4", "WORLD_SIZE": "3"}).items():
            patch.setenv(name, value)
        second = unistep.parallel.connect()
        return second.engine, second.rank, second.local_rank, second.sum(1)


@pytest.mark.on("torch")
def test_a_running_group_needs_no_rank_in_the_environment(framework):
    assert results(beside_a_running_group, framework, 3, "torch") == [("torch", rank, rank, 3) for rank in range(3)]


@scenario
def on_a_group_of_mpi(comm, framework):
    from torch import distributed

    from unistep.backends._torch import transport

    with own_group(comm, "mpi"):
        second = Communicator(ProcessGroup(transport.from_group(distributed.group.WORLD)))
        return second.gather(second.rank), second.split(0, key=-second.rank).gather(second.rank)


@pytest.mark.on("torch")
def test_a_group_of_mpi_needs_no_store(framework):
    assert results(on_a_group_of_mpi, framework, 3, "torch") == [([0, 1, 2], [2, 1, 0])] * 3


@scenario
def takes_cuda(comm, framework):
    import torch
    from torch import distributed

    from unistep.backends._torch import transport

    found, tensor = [], torch.ones(2)
    info = _registry.load("torch").tensors.describe(tensor)
    with own_group(comm, "cpu:gloo") as patch:
        patch.setattr(distributed, "is_nccl_available", lambda: True)
        for config in ("gloo", "nccl", "cpu:gloo,cuda:nccl"):
            text = str(distributed.BackendConfig(config))
            patch.setattr(distributed, "get_backend_config", lambda _, text=text: text)
            second = Communicator(ProcessGroup(transport.from_group(distributed.group.WORLD)))
            groups = [each._group.transport for each in (second, second.split(0))]
            with pytest.MonkeyPatch.context() as on_a_gpu:
                on_a_gpu.setattr(torch.Tensor, "is_cpu", False)
                on_a_gpu.setattr(torch.Tensor, "is_cuda", True)
                found.append([group.accepts(tensor, info) for group in groups])
    return found


@pytest.mark.on("torch")
def test_cuda_tensors_go_by_nccl_only_if_the_programs_do(framework):
    assert results(takes_cuda, framework, 3, "torch") == [[[False, False], [True, True], [True, True]]] * 3


class LikeNccl:
    """In its first call, rank 0 puts an id in the store that the group was made on, and the others wait there."""

    def __init__(self, store, rank, *_):
        self._store, self._rank = store, rank

    def all_reduce(self, tensor, *_):
        if self._rank == 0:
            self._store.set("the id", "42")
        tensor[0] = int(self._store.get("the id"))
        return types.SimpleNamespace(wait=lambda: None)


@scenario
def first_collective_with_rank_0_late(comm, framework):
    import paddle

    group = comm.split(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paddle.base.core, "ProcessGroupNCCL", types.SimpleNamespace(create=LikeNccl), raising=False)
        time.sleep(3 * (comm.rank == 0))
        return group._group.all_reduce_buffer(paddle.zeros([1])).item(), group.sum(1)


@pytest.mark.on("paddle")
def test_the_watchdog_leaves_alone_the_store_that_a_collective_waits_on(framework):
    assert results(first_collective_with_rank_0_late, framework, 3, "paddle") == [(42, 3)] * 3
