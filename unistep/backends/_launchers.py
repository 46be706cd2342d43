"""Detects the launcher of this process from its environment variables, without importing any framework."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from unistep._utils.errors import InvalidValueError, MissingFrameworkError
from unistep.backends import _registry
from unistep.backends._capabilities.transport import Connector, Launch

# By engine, the module that a program has imported if it has started that engine itself.
_PACKAGES = {
    "torch": "torch.distributed",
    "tensorflow": "tensorflow",
    "paddle": "paddle.distributed",
    "mindspore": "mindspore.communication",
}
ENGINES = ("mpi", *_PACKAGES)


class _Variables(NamedTuple):
    """The names of one launcher's environment variables."""

    engine: str
    rank: str
    size: str
    local_rank: str
    mark: str = ""  # Set by the launcher itself, and not when processes are started by hand.


_MPI = (
    _Variables("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Variables("mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _Variables("mpi", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
)
_MPI_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID")  # Some launchers give no size, such as `mpiexec -pmi-port`.
# A batch script has SLURM_PROCID and SLURM_NTASKS too, and is one process. Only srun makes a step.
_SRUN = _Variables("mpi", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_TORCH = _Variables("torch", "RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID")
_PADDLE = _Variables("paddle", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_LOG_DIR")


def launches(variables: Mapping[str, str] = os.environ) -> list[Launch]:
    """Every launch that the environment describes, at most one for each engine."""
    variables = {name: value for name, value in variables.items() if value.strip()}
    readers = {"mpi": _mpi, "torch": _torch, "paddle": _paddle, "mindspore": _msrun, "tensorflow": _tf}
    found = []
    for engine, read in readers.items():
        try:
            found.append(read(variables))
        except InvalidValueError as error:
            found.append(Launch(engine, f"variables for {engine}", fault=str(error)))
    return [launch for launch in found if launch is not None]


def started_engines() -> list[str]:
    """The frameworks whose distributed runtime the program has already initialized."""
    return [name for name, package in _PACKAGES.items() if sys.modules.get(package) and load(name).is_started()]


def load(engine: str) -> Connector:
    """A framework's `transport` module. Its backend is not loaded: that runs operations, which must come later."""
    if not _registry.is_installed(engine):
        raise MissingFrameworkError(
            f"The {engine} engine needs a framework that is not installed. "
            f"Install it with: pip install 'unistep[{engine}]'"
        )
    return importlib.import_module(f"unistep.backends._{engine}.transport")


def _mpi(variables: Mapping[str, str]) -> Launch | None:
    """mpiexec comes before srun: it can run in a step of srun's, and it starts its own helpers with srun."""
    inner = {name: variables[name] for name in variables.keys() - _set_by_srun(variables)}
    for names in _MPI:
        if names.size in inner:
            return _read(names, inner)
    for name in _MPI_RANKS:
        if name in inner:
            return Launch("mpi", f"{name}={inner[name]}", _integer(inner, name))
    return _read(_SRUN, variables) if _SRUN.size in variables else None


def _set_by_srun(variables: Mapping[str, str]) -> set[str]:
    """The variables of MPI's that srun's own `--mpi` has set."""
    found: set[str] = set()
    if _SRUN.size in variables:
        if variables.get("PMIX_NAMESPACE", "").startswith("slurm.pmix."):
            found |= {"PMIX_RANK"}
        if (variables.get("PMI_RANK"), variables.get("PMI_SIZE")) == (variables.get(_SRUN.rank), variables[_SRUN.size]):
            found |= {"PMI_RANK", "PMI_SIZE"}
    return found


def _torch(variables: Mapping[str, str]) -> Launch | None:
    """Job scripts often set only one of RANK and WORLD_SIZE, and leave the other to srun or mpiexec."""
    if (_TORCH.rank in variables) == (_TORCH.size in variables):
        return _read(_TORCH, variables)
    if variables.get(_TORCH.size, "").strip() == "1":
        return None
    outer = _mpi(variables)
    if outer is None and _SRUN.rank in variables and "SLURM_JOB_ID" not in variables:
        # A container may be given no other variable of Slurm's. A job's own script has them all, and is no rank.
        return _read(_TORCH, {_TORCH.rank: variables[_SRUN.rank], **variables})
    if outer is not None:
        known = {_TORCH.rank: outer.rank, _TORCH.size: outer.size}
        whole = {name: str(number) for name, number in known.items() if number is not None} | dict(variables)
        if (launch := _read(_TORCH, whole)) and launch.is_copy_of(outer):
            return launch if "MASTER_ADDR" in variables else None
    return _read(_TORCH, variables)  # Raises, naming the missing variable.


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


def _paddle(variables: Mapping[str, str]) -> Launch | None:
    return _read(_PADDLE, variables)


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
