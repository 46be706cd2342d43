"""Which job an environment speaks of. The variables are those that the launchers set; test_engines.py runs them."""

import json

import pytest

from tests import processes
from tests.parallel import jobs
from unistep import InvalidTypeError, InvalidValueError
from unistep._distributed.connect import choose
from unistep.backends._launchers import launches
from unistep.parallel import connect


def tf_config(kind="worker", index=0, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}
SRUN = SBATCH | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
ONE_TASK = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}
SLURM_PMIX = {"PMIX_NAMESPACE": "slurm.pmix.7.0"}
MASTER = {"MASTER_ADDR": "127.0.0.1"}
BY_HAND = {"RANK": "3", "WORLD_SIZE": "4"}
TORCHRUN = BY_HAND | {"LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "none"}
PADDLE = {"PADDLE_TRAINER_ID": "3", "PADDLE_TRAINERS_NUM": "4", "PADDLE_LOCAL_RANK": "1", "PADDLE_LOG_DIR": "log"}
MSRUN = {"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "4", "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": "8118"}
MSRUN |= {"MS_TOPO_TIMEOUT": "600", "RANK_ID": "3", "RANK_SIZE": "4"}


def chosen(variables, engine=None, started=()):
    launch = choose(engine, launches(variables), started)
    return launch and (launch.engine, launch.rank, launch.size, launch.local_rank)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"RANK": "", "WORLD_SIZE": " ", "TF_CONFIG": "{}"}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        (SBATCH, None),
        (MPICH, ("mpi", 3, 4, 1)),
        (OPEN_MPI | {"PMIX_RANK": "3"}, ("mpi", 3, 4, 1)),
        ({"PMIX_RANK": "2"}, ("mpi", 2, None, None)),
        (SRUN, ("mpi", 1, 2, 0)),
        (SRUN | MPICH, ("mpi", 3, 4, 1)),
        (MPICH | {"RANK": "0", "WORLD_SIZE": "1"}, ("mpi", 3, 4, 1)),
        (ONE_TASK, None),
        (ONE_TASK | SLURM_PMIX | {"PMIX_RANK": "0"}, None),
        (ONE_TASK | {"PMI_RANK": "0", "PMI_SIZE": "1"}, None),
        (SRUN | SLURM_PMIX | {"PMIX_RANK": "1"}, ("mpi", 1, 2, 0)),
        (SRUN | {"PMI_RANK": "0", "PMI_SIZE": "1"}, None),
        (ONE_TASK | {"PMI_RANK": "0"}, ("mpi", 0, None, None)),
        (ONE_TASK | {"PMI_RANK": "0", "PMI_SIZE": "1", "PMI_ID": "1"}, ("mpi", 1, None, None)),
        (ONE_TASK | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "prterun-host-1@1"}, ("mpi", 0, None, None)),
        ({"WORLD_SIZE": "1"}, None),
        (SRUN | MASTER | {"WORLD_SIZE": "2"}, ("torch", 1, 2, None)),
        (SRUN | MASTER | {"RANK": "1"}, ("torch", 1, 2, None)),
        (SRUN | {"WORLD_SIZE": "2"}, ("mpi", 1, 2, 0)),
        (MASTER | {"WORLD_SIZE": "4", "SLURM_PROCID": "3"}, ("torch", 3, 4, None)),
        (MASTER | {"WORLD_SIZE": "4", "PMI_ID": "3"}, ("torch", 3, 4, None)),
        (PADDLE | {"WORLD_SIZE": "8"}, ("paddle", 3, 4, 1)),
        (TORCHRUN | {"MS_ROLE": "MS_WORKER", "TF_CONFIG": "{worker"}, ("torch", 3, 4, 1)),
        (BY_HAND, ("torch", 3, 4, None)),
        (BY_HAND | MPICH, ("torch", 3, 4, None)),
        (TORCHRUN | SRUN, ("torch", 3, 4, 1)),
        (TORCHRUN | SRUN | {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}, ("torch", 0, 1, 0)),
        (PADDLE | {"RANK": "1", "WORLD_SIZE": "2"}, ("paddle", 3, 4, 1)),
        (MSRUN | OPEN_MPI, ("mindspore", None, 4, None)),
        (tf_config(index=1, chief=["a:1"], worker=["b:1", "c:1"]), ("tensorflow", 2, 3, None)),
    ],
)
def test_the_launcher_is_found(variables, expected):
    assert chosen(variables) == expected


def test_a_named_or_running_engine_comes_first():
    assert chosen(SRUN | BY_HAND, "mpi") == ("mpi", 1, 2, 0)
    assert chosen(SRUN | BY_HAND, "torch") == ("torch", 3, 4, None)
    assert chosen(MPICH, "torch") == chosen(MPICH, started=["torch"]) == ("torch", 3, 4, 1)
    assert chosen(MPICH, "mpi", started=["torch"]) == ("mpi", 3, 4, 1)
    assert chosen({}, started=["paddle"]) == ("paddle", None, None, None)
    assert chosen({}, "paddle") is None


def test_variables_that_are_set_in_part_matter_only_if_they_decide():
    assert chosen({"WORLD_SIZE": "8"}, started=["torch"]) == ("torch", None, None, None)
    assert chosen(MPICH | {"WORLD_SIZE": "8"}, "mpi") == ("mpi", 3, 4, 1)
    for engine in ("mpi", "torch", "paddle"):
        with pytest.raises(InvalidValueError, match="WORLD_SIZE is set, but RANK is not"):
            chosen({"WORLD_SIZE": "8"}, engine)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "0"}, "RANK is set, but WORLD_SIZE is not"),
        (SBATCH | MASTER | {"SLURM_JOB_ID": "7", "WORLD_SIZE": "4"}, "WORLD_SIZE is set, but RANK is not"),
        (SRUN | MASTER | {"WORLD_SIZE": "8"}, "WORLD_SIZE is set, but RANK is not"),
        (SRUN | MASTER | {"RANK": "0"}, "RANK is set, but WORLD_SIZE is not"),
        ({"PADDLE_TRAINERS_NUM": "2"}, "PADDLE_TRAINERS_NUM is set, but PADDLE_TRAINER_ID is not"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, but must be below WORLD_SIZE"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "RANK must be a whole number, not '-1'"),
        ({"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "2"}, "MS_SCHED_HOST, MS_SCHED_PORT must be set"),
        ({"TF_CONFIG": "{worker"}, "TF_CONFIG must be JSON"),
        (tf_config(index=2, worker=["a:1", "b:1"]), "one of its workers"),
        (tf_config("ps", ps=["a:1"], worker=["b:1"]), "one of its workers"),
        (SRUN | BY_HAND, r"SLURM_STEP_NUM_TASKS=2 \(for mpi\) and WORLD_SIZE=4 \(for torch\). Name the engine"),
        (BY_HAND | tf_config(worker=["a:1", "b:1"]), "cannot tell which job"),
        (TORCHRUN | PADDLE, "cannot tell which job"),
    ],
)
def test_an_unclear_environment_is_refused(variables, words):
    with pytest.raises(InvalidValueError, match=words):
        chosen(variables)


def test_two_running_engines_are_unclear():
    with pytest.raises(InvalidValueError, match="torch's engine running and paddle's engine running"):
        chosen({}, started=["torch", "paddle"])


def test_bad_arguments():
    with pytest.raises(InvalidValueError, match="engine must be one of None, 'mpi', 'torch'"):
        connect("gloo")
    with pytest.raises(InvalidValueError, match="timeout must be above 0"):
        connect(timeout=0)
    with pytest.raises(InvalidTypeError, match="timeout must be a number"):
        connect(timeout="1h")


def test_one_process_loads_no_engine_and_starts_no_thread():
    code = """import sys, threading, unistep
unistep.parallel.connect().barrier()
print({"mpi4py", "torch", "tensorflow", "paddle", "mindspore"} & set(sys.modules), threading.active_count())"""
    assert processes.output("-c", code) == "set() 1"


def test_a_missing_mpi4py_names_the_extra():
    code = "import sys, unistep; sys.modules['mpi4py'] = None; unistep.parallel.connect()"
    assert "pip install 'unistep[mpi]'" in processes.run("-c", code, **MPICH).stderr


def test_a_launcher_of_another_mpi_is_refused(tmp_path):
    done = jobs.launch("mpi", 1, "-c", "import unistep; unistep.parallel.connect()", folder=tmp_path, **OPEN_MPI)
    assert done.returncode
    assert "has OMPI_COMM_WORLD_SIZE=4, but the mpi engine sees only this process" in done.stdout


@pytest.mark.on("torch")
def test_torch_needs_to_know_where_to_meet(framework, monkeypatch):
    for name, value in (BY_HAND | {"MASTER_ADDR": "", "MASTER_PORT": ""}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidValueError, match="also needs MASTER_ADDR and MASTER_PORT"):
        connect()
