"""What each launcher tells a process through its environment. Reading it imports no framework."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

from unistep._errors import InvalidValueError, MissingFrameworkError
from unistep.backends import _installed

# By engine, the module that a program has imported if it has started that engine itself.
_PACKAGES = {
    "torch": "torch.distributed",
    "tensorflow": "tensorflow",
    "paddle": "paddle.distributed",
    "mindspore": "mindspore.communication",
}
ENGINES = ("mpi", *_PACKAGES)


class Launch(NamedTuple):
    engine: str
    evidence: str  # As an error message shows it.
    rank: int | None = None  # None if only the engine can tell.
    size: int | None = None
    local_rank: int | None = None
    # Whether a framework's launcher made this very process. It may itself run under srun or in a pod, whose
    # variables it then passes on.
    is_direct: bool = False


class _Variables(NamedTuple):
    engine: str
    rank: str
    size: str
    local_rank: str
    mark: str = ""  # Set by the launcher itself, and not by those who start processes by hand.


# mpiexec inside an allocation starts its helpers with srun, so the first of these that is set counts.
_MPI = (
    _Variables("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Variables("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _Variables("mpi", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, and is one process. Only srun makes a step.
    _Variables("mpi", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_TORCH = _Variables("torch", "RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID")
_PADDLE = _Variables("paddle", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_LOG_DIR")


def launches(variables: Mapping[str, str] = os.environ) -> list[Launch]:
    """All that the environment speaks of, at most one for each engine."""
    variables = {name: value for name, value in variables.items() if value.strip()}
    found = _mpi(variables), _read(_TORCH, variables), _read(_PADDLE, variables), _msrun(variables), _tf(variables)
    return [launch for launch in found if launch is not None]


def started_engines() -> list[str]:
    """The frameworks' engines that the program has already started."""
    return [name for name, package in _PACKAGES.items() if sys.modules.get(package) and part(name).is_started()]


def part(engine: str) -> ModuleType:
    """A framework's engine. Its backend is not loaded, as that runs operations, which must wait for the engine."""
    if not _installed.is_installed(engine):
        raise MissingFrameworkError(
            f"The {engine} engine needs a framework that is not installed. "
            f"Install it with: pip install 'unistep[{engine}]'"
        )
    return importlib.import_module(f"unistep.backends._{engine}.transport")


def require(launch: Launch, *names: str) -> None:
    if missing := [name for name in names if not os.environ.get(name, "").strip()]:
        raise InvalidValueError(
            f"The environment has {launch.evidence}, but the {launch.engine} engine also needs {' and '.join(missing)}."
        )


def _mpi(variables: Mapping[str, str]) -> Launch | None:
    for names in _MPI:
        if names.size in variables:
            return _read(names, variables)
    for name in ("PMIX_RANK", "PMI_RANK", "PMI_ID"):
        if name in variables:
            return Launch("mpi", f"{name}={variables[name]}", _integer(variables, name))
    return None


def _read(names: _Variables, variables: Mapping[str, str]) -> Launch | None:
    if names.rank not in variables and names.size not in variables:
        return None
    for given, other in ((names.rank, names.size), (names.size, names.rank)):
        if other not in variables:
            raise InvalidValueError(f"{given} is set, but {other} is not. Set both or neither.")
    rank, size = _integer(variables, names.rank), _integer(variables, names.size)
    if rank >= size:
        raise InvalidValueError(f"{names.rank} is {rank}, but must be below {names.size}, which is {size}.")
    local_rank = _integer(variables, names.local_rank) if names.local_rank in variables else None
    return Launch(names.engine, f"{names.size}={size}", rank, size, local_rank, names.mark in variables)


def _msrun(variables: Mapping[str, str]) -> Launch | None:
    if "MS_ROLE" not in variables and "MS_WORKER_NUM" not in variables:
        return None
    names = ("MS_ROLE", "MS_WORKER_NUM", "MS_SCHED_HOST", "MS_SCHED_PORT")
    if missing := [name for name in names if name not in variables]:
        raise InvalidValueError(f"MindSpore's variables are set only in part: {', '.join(missing)} must be set too.")
    size = _integer(variables, "MS_WORKER_NUM")
    return Launch("mindspore", f"MS_WORKER_NUM={size}", None, size, is_direct="MS_TOPO_TIMEOUT" in variables)


def _tf(variables: Mapping[str, str]) -> Launch | None:
    if "TF_CONFIG" not in variables:
        return None
    try:
        config = json.loads(variables["TF_CONFIG"])
        if not (cluster := config.get("cluster")):
            return None
        tasks = [(job, index) for job in ("chief", "worker") for index in range(len(cluster.get(job, ())))]
        rank = tasks.index((config["task"]["type"], int(config["task"]["index"])))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidValueError(
            'TF_CONFIG must be JSON with a "cluster", and a "task" that is its chief or one of its workers, '
            f"not {variables['TF_CONFIG']!r}."
        ) from error
    return Launch("tensorflow", f"a TF_CONFIG of {len(tasks)} tasks", rank, len(tasks))


def _integer(variables: Mapping[str, str], name: str) -> int:
    if not variables[name].strip().isdecimal():
        raise InvalidValueError(f"{name} must be a whole number, not {variables[name]!r}.")
    return int(variables[name])
