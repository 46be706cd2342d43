"""Finds the launcher that started this process, and joins its job."""

from __future__ import annotations

import faulthandler
import importlib.util
import socket
from collections.abc import Sequence

from unistep._communication.communicator import Communicator
from unistep._communication.job import JOB
from unistep._communication.single import Single
from unistep._communication.wire import Wire
from unistep._utils import checks
from unistep._utils.errors import CommunicationError, InvalidValueError, MissingFrameworkError, UnistepError
from unistep.backends import _launchers
from unistep.backends._launchers import Launch
from unistep.backends._transport import DEFAULT_TIMEOUT, NEVER, Transport

_START_UP = 120.0  # Processes can be this far apart when they have imported their frameworks from a busy disk.
_connected: dict[str, Communicator] = {}


def connect(engine: str | None = None, *, timeout: float | None = None) -> Communicator:
    """The communicator of the job that this process belongs to. Without a launcher, that is one process.

    `engine` is "mpi", "torch", "tensorflow", "paddle" or "mindspore". By default it is the one that the program
    has started itself, or else the launcher's. A rank that waits `timeout` seconds for the others, 1800 by default,
    ends the job. A second call gives the same communicator.
    """
    checks.one_of("engine", engine, (None, *_launchers.ENGINES))
    if timeout is not None:
        timeout = checks.number("timeout", timeout, above=0, at_most=NEVER // 2)
    if known := _connected.get(engine or next(iter(_connected), "")):
        if timeout not in (None, earlier := known._wire.transport.timeout):
            raise InvalidValueError(f"timeout is {timeout:g}, but the first connect() has set it to {earlier:g}.")
        return known
    launches, started = _launchers.launches(), _launchers.started_engines()
    launch = choose(engine, launches, started)
    if launch is None:
        return Communicator(Single())
    _connected[launch.engine] = Communicator(_join(launch, timeout or DEFAULT_TIMEOUT))
    return _connected[launch.engine]


def choose(engine: str | None, launches: Sequence[Launch], started: Sequence[str]) -> Launch | None:
    """What to join, with what the launcher says of it. None for one process."""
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
        # Those who copy mpiexec's or srun's numbers into a framework's variables mean that framework.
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
        # The engine may find its peers by other means. If it does not, their number gives it away.
        return candidates[0]._replace(engine=engine)
    # MPI has more launchers than are known here.
    return Launch(engine, "no launcher") if engine in ("mpi", *started) else None


def _join(launch: Launch, timeout: float) -> Transport:
    start = _start_mpi if launch.engine == "mpi" else _launchers.part(launch.engine).connect
    limit = max(timeout, _START_UP)
    # Some engines hold the interpreter's lock while they start, which stops the watchdog but not this.
    faulthandler.dump_traceback_later(limit + 5, exit=True, file=2)
    try:
        with JOB.connecting(limit):
            transport: Transport = start(launch, timeout) or Single()
    except UnistepError:
        raise
    except Exception as error:
        raise CommunicationError(
            f"The {launch.engine} engine failed in connect(), with {launch.evidence}: {error}"
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    if transport.size == 1 and ((launch.size or 1) > 1 or launch.rank):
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
    transport.timeout = limit
    hosts = Wire(transport).gather("connect()", socket.gethostname())
    on_this_host = hosts[: transport.rank].count(hosts[transport.rank])
    # A program that starts workers of its own passes its variables on to all of them.
    is_ours = launch.size in (None, transport.size)
    transport.local_rank = launch.local_rank if is_ours and launch.local_rank is not None else on_this_host
    transport.timeout = timeout
    return transport


def _start_mpi(launch: Launch, timeout: float) -> Transport | None:
    if importlib.util.find_spec("mpi4py") is None:
        raise MissingFrameworkError(
            "The MPI engine needs mpi4py, which is not installed. Install it with: pip install 'unistep[mpi]'"
        )
    from unistep._communication import mpi  # Importing it starts MPI.

    return mpi.connect()
