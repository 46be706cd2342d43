"""Joins a job: the one that a launcher has started, or a process group that a framework has made."""

from __future__ import annotations

import faulthandler
import importlib.util
import socket
from collections.abc import Hashable, Sequence

from unistep._distributed.communicator import Communicator, group_of, single_process
from unistep._distributed.process_group import ProcessGroup
from unistep._distributed.watchdog import WATCHDOG
from unistep._utils import checks
from unistep._utils.errors import CommunicationError, InvalidValueError, MissingFrameworkError, UnistepError
from unistep.backends import _launchers
from unistep.backends._capabilities.transport import DEFAULT_TIMEOUT, NO_TIMEOUT, Launch, Processes, Transport

_STARTUP_SECONDS = 120.0  # Processes can be this far apart when they have imported their frameworks from a busy disk.
_connected: dict[str, Communicator] = {}  # By engine.
# One for each of the frameworks' groups, so that a rank in one step's flush() can join the group's other steps.
_adopted: dict[Hashable, Communicator] = {}


def connect(engine: str | None = None, *, timeout: float | None = None) -> Communicator:
    """The communicator of the job that this process belongs to. Without a launcher, that is one process.

    A second call returns the same communicator.

    Args:
        engine: The communication library: "mpi", "torch", "tensorflow", "paddle" or "mindspore". By default it is the
            one that the program has started itself, or else the launcher's.
        timeout: The seconds that a call waits for other ranks before it ends the job, 1800 by default. It must cover
            the longest time that one rank works alone. `connect()` itself waits for at least 120 seconds.
    """
    checks.one_of("engine", engine, (None, *_launchers.ENGINES))
    if timeout is not None:
        timeout = checks.number("timeout", timeout, above=0, at_most=NO_TIMEOUT // 2)
    if known := _connected.get(engine or next(iter(_connected), "")):
        if timeout not in (None, earlier := group_of(known).transport.timeout):
            raise InvalidValueError(f"timeout is {timeout:g}, but the first connect() has set it to {earlier:g}.")
        return known
    launches, started = _launchers.launches(), _launchers.started_engines()
    launch = choose(engine, launches, started)
    if launch is None:
        return single_process()
    _connected[launch.engine] = Communicator(_join(launch, timeout or DEFAULT_TIMEOUT))
    return _connected[launch.engine]


def communicator_of(processes: Processes) -> Communicator:
    """A communicator over a group that a framework has made. All of its processes must make the first call."""
    # A timeout that the program has given to connect() applies here too.
    timeout = max((group_of(each).transport.timeout for each in _connected.values()), default=DEFAULT_TIMEOUT)
    if processes.key not in _adopted:
        transport = None
        if processes.size > 1:
            with WATCHDOG.connecting(max(timeout, _STARTUP_SECONDS), "joining the group of a wrapped model"):
                transport = processes.connect()
        _adopted[processes.key] = Communicator(ProcessGroup(transport))
    group_of(_adopted[processes.key]).transport.timeout = timeout
    return _adopted[processes.key]


def choose(engine: str | None, launches: Sequence[Launch], started: Sequence[str]) -> Launch | None:
    """Which launch to join, given the engine asked for and those already started. None for one process."""
    if engine is None and len(started) == 1:
        engine = started[0]
    faults = [launch.fault for launch in launches if launch.fault]
    launches = [launch for launch in launches if not launch.fault]
    own = next((launch for launch in launches if launch.engine == engine), None)
    direct = [launch for launch in launches if launch.is_direct]
    if faults and not (engine in started or own or (direct and engine is None)):
        raise InvalidValueError(faults[0])
    candidates = direct or [launch for launch in launches if launch.size != 1]
    if engine is None:
        # A script that copies mpiexec's or srun's numbers into a framework's variables means that framework.
        if len(candidates) == 2 and candidates[1].is_copy_of(candidates[0]):
            candidates = candidates[1:]
        if candidates[1:] or started:
            found = [f"{launch.evidence} (for {launch.engine})" for launch in candidates]
            found += [f"{name}'s engine running" for name in started]
            raise InvalidValueError(
                f"connect() cannot tell which job to join: it finds {' and '.join(found)}. Name the engine, as in "
                "connect('mpi'), or unset the variables that are not meant for this process."
            )
        return candidates[0] if candidates else None
    if own is not None and (own in candidates or own.size != 1):
        return own
    if candidates:
        # The engine may find its peers by other means. If it does not, `_join` sees a world size of 1.
        return candidates[0]._replace(engine=engine)
    # MPI has more launchers than are known here.
    return Launch(engine, "no launcher") if engine in ("mpi", *started) else None


def _join(launch: Launch, timeout: float) -> ProcessGroup:
    start = _start_mpi if launch.engine == "mpi" else _launchers.load(launch.engine).connect
    limit = max(timeout, _STARTUP_SECONDS)
    # Some libraries hold the GIL while they start, which blocks the watchdog but not faulthandler.
    faulthandler.dump_traceback_later(limit + 5, exit=True, file=2)
    try:
        with WATCHDOG.connecting(limit):
            transport = start(launch, timeout)
    except UnistepError:
        raise
    except Exception as error:
        raise CommunicationError(
            f"The {launch.engine} engine failed in connect(), with {launch.evidence}: {error}"
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    if transport is None and ((launch.size or 1) > 1 or launch.rank):
        advice = (
            "mpi4py uses another MPI than the launcher's: start the job with the mpiexec of mpi4py's MPI, or give "
            "srun the --mpi that it needs"
            if launch.engine == "mpi"
            else f"Start the job with {launch.engine}'s launcher, or name another engine"
        )
        raise CommunicationError(
            f"The environment has {launch.evidence}, but the {launch.engine} engine sees only this process, so each "
            f"would train alone. {advice}."
        )
    startup = ProcessGroup(transport)  # Not the one returned, so that the communicator's traffic starts at zero.
    transport = startup.transport
    transport.timeout = limit
    hosts = startup.all_gather_object("connect()", socket.gethostname())
    on_this_host = hosts[: transport.rank].count(hosts[transport.rank])
    # A program that starts workers of its own passes its variables on to all of them.
    is_ours = launch.size in (None, transport.size)
    transport.local_rank = launch.local_rank if is_ours and launch.local_rank is not None else on_this_host
    transport.timeout = timeout
    return ProcessGroup(transport)


def _start_mpi(launch: Launch, timeout: float) -> Transport | None:
    if importlib.util.find_spec("mpi4py") is None:
        raise MissingFrameworkError(
            "The MPI engine needs mpi4py, which is not installed. Install it with: pip install 'unistep[mpi]'"
        )
    from unistep._distributed import mpi

    return mpi.connect()
