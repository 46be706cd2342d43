"""Runs scenarios on real processes, which stay on loopback.

Starting a framework takes seconds, so one job runs many scenarios, and each test looks at what one of them gave:

    @scenario
    def adds(comm, framework):
        return comm.sum(1)

    def test_adds(framework):
        assert results(adds, framework, ranks=2) == [2, 2]
"""

import atexit
import contextlib
import fcntl
import functools
import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path

from tests import processes
from tests.parallel import supervisor

_JOBS = {}
BIN = Path(sys.executable).parent
_RANK = """import os
for stream in (1, 2):
    os.dup2(os.open({log!r}, os.O_WRONLY | os.O_APPEND), stream)
os.execv({python!r}[0], {python!r})
"""


def scenario(function):
    """Marks `function(comm, framework)` as one that runs on the ranks. They find it by its name in its module.

    `shared_folder()` is the same on all of them. A scenario that raises on only some ranks ends the job.
    """
    return function


def shared_folder():
    return Path(os.environ["UNISTEP_TEST_FOLDER"])


def results(function, framework, ranks, engine="mpi"):
    """What a scenario returned on each rank. It runs once, in a job that later scenarios use too."""
    found = _outcomes(function, framework.name, ranks, engine)
    assert all(status == "returned" for status, _ in found), "\n".join(v for s, v in found if s != "returned")
    return [value for _, value in found]


def launch(engine, ranks, *arguments, folder, timeout=600, by_hand=False, started=None, through=(), **variables):
    """Runs `python *arguments` on each rank. Gives the finished process, with all output in `stdout`.

    It uses the engine's own launcher. `by_hand` sets the variables itself, so that nothing ends the other ranks when
    one fails. TensorFlow has no other way, and MPI then gets its simplest launcher.
    `through` names the launchers instead: for each, a command that takes the ranks' command as its last arguments.
    A job that outlasts `timeout` is killed, and raises. `started` is given the process whose end ends the job.
    """
    usual = {"UCX_TLS": "self,sm", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment = processes.environment(**usual | {"UNISTEP_TEST_FOLDER": str(folder)} | variables)
    with tempfile.TemporaryDirectory() as scratch:
        log, python = Path(scratch, "log"), [sys.executable, *map(str, arguments)]
        if through:
            commands = [([*map(str, command), *python], {}) for command in through]
        elif engine == "mpi":
            commands = [([str(BIN / ("mpiexec.gforker" if by_hand else "mpiexec")), "-n", str(ranks), *python], {})]
        elif by_hand or engine == "tensorflow":
            commands = [(python, each) for each in _variables(engine, ranks)]
        else:
            # These launchers want a script, and some keep the ranks' output in files.
            script = Path(scratch, "rank.py")
            script.write_text(_RANK.format(log=str(log), python=python))
            commands = [([*_launcher(engine, str(ranks), scratch), str(script)], {})]
        # Most engines listen on every interface, so a job gets a network with only loopback.
        plan = json.dumps({"commands": commands, "timeout": timeout})
        command = ["unshare", "-rnum", sys.executable, "-I", supervisor.__file__, plan]
        with log.open("a") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            with subprocess.Popen(command, cwd=processes.ROOT, env=environment, **streams) as process:
                try:
                    if started:
                        started(process)
                    status = process.wait()
                finally:
                    process.terminate()
        output = log.read_text(errors="replace")
    if status == supervisor.TIMED_OUT:
        print(output)
        raise subprocess.TimeoutExpired(python, timeout, output)
    return subprocess.CompletedProcess(python, status, output)


def _launcher(engine, ranks, logs):
    if engine == "torch":
        return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    if engine == "paddle":
        return [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", ranks, "--log_dir", logs]
    return [str(BIN / "msrun"), "--worker_num", ranks, "--local_worker_num", ranks, "--join", "True", "--log_dir", logs]


def _variables(engine, ranks):
    """For each process."""
    addresses, size = [f"127.0.0.1:{20000 + rank}" for rank in range(ranks)], str(ranks)
    if engine == "torch":
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "20000"}
        return [shared | {"RANK": str(rank)} for rank in range(ranks)]
    if engine == "paddle":
        shared = {"PADDLE_TRAINERS_NUM": size, "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses)}
        return [shared | {"PADDLE_TRAINER_ID": str(r), "PADDLE_CURRENT_ENDPOINT": a} for r, a in enumerate(addresses)]
    if engine == "mindspore":
        shared = {"MS_WORKER_NUM": size, "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": "20000"}
        workers = [shared | {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)} for rank in range(ranks)]
        return [*workers, shared | {"MS_ROLE": "MS_SCHED"}]
    tasks = [{"type": "worker", "index": rank} for rank in range(ranks)]
    return [{"TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": task})} for task in tasks]


@functools.cache
def _own_core():
    """On two cores, one that no other test run has claimed. The claim lasts as long as this process."""
    cores = sorted(os.sched_getaffinity(0))
    for core in cores if len(cores) == 2 else ():
        with contextlib.suppress(OSError):
            claim = os.open(Path(tempfile.gettempdir(), f"unistep-test-core-{core}"), os.O_CREAT | os.O_NOFOLLOW, 0o644)
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return core
    return None


class _Job:
    """Ranks that stay up, each waiting on a pipe for the name of the next scenario."""

    def __init__(self, backend, ranks, engine):
        self._held = tempfile.TemporaryDirectory()
        self._folder, self._pipes, self._supervisors, self.log = Path(self._held.name), [], [], ""
        for rank in range(ranks):
            os.mkfifo(self._folder / f"requests-{rank}")
            self._pipes.append(os.open(self._folder / f"requests-{rank}", os.O_RDWR))
        # A waiting MPI rank yields its core. Beside another test run, it loses a whole time slice for each message,
        # but on one core the ranks yield to each other. These backends compute on the thread that calls them.
        core = _own_core() if engine == "mpi" and backend in ("numpy", "torch", "paddle") else None
        code = f"from tests.parallel import jobs; jobs.work({backend!r}, {core})"

        # A launcher would cost one more import of the framework. test_engines.py runs the real ones.
        options = {"by_hand": True, "started": self._supervisors.append, "TMPDIR": self._held.name}

        def run():
            self.log = launch(engine, ranks, "-c", code, folder=self._folder, timeout=7200, **options).stdout

        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()
        atexit.register(self.close)

    def outcomes(self, function):
        name = f"{function.__module__}:{function.__name__}"
        paths = [self._folder / f"{name}-{rank}" for rank in range(len(self._pipes))]
        self._ask(name)
        while self.thread.is_alive() and not all(path.exists() for path in paths):
            self.thread.join(0.01)
        return [pickle.loads(path.read_bytes()) if path.exists() else ("lost", self.log) for path in paths]

    def close(self):
        """Kills the ranks. An orderly end takes seconds, and it is test_engines.py that looks at one."""
        for process in self._supervisors:
            process.terminate()
        self.thread.join(30)

    def _ask(self, line):
        for pipe in self._pipes:
            os.write(pipe, f"{line}\n".encode())


@functools.cache
def _outcomes(function, *kind):
    if kind not in _JOBS or not _JOBS[kind].thread.is_alive():
        _JOBS[kind] = _Job(*kind)
    outcomes = _JOBS[kind].outcomes(function)
    if any(status != "returned" for status, _ in outcomes):
        _JOBS.pop(kind).close()  # Its ranks may be out of step.
    return outcomes


def work(backend, core):
    """One rank's part."""
    import unistep
    from tests import frameworks

    with processes.without_keras_extras():
        framework = frameworks.load(backend)  # First, for TensorFlow's devices are fixed once it has connected.
    if "TF_CONFIG" in os.environ:  # A strategy must be made before connect().
        importlib.import_module("tests.parallel.test_wrapped_ranks").strategy()
    comm, folder = unistep.parallel.connect(timeout=600), shared_folder()
    if core is not None:
        os.sched_setaffinity(0, {core})
    warnings.simplefilter("error", unistep.UnistepWarning)
    with open(folder / f"requests-{comm.rank}") as requests:
        while request := requests.readline().strip():
            module, name = request.split(":")
            (folder / module).mkdir(exist_ok=True)
            os.environ["UNISTEP_TEST_FOLDER"] = str(folder / module)
            try:
                outcome = "returned", getattr(importlib.import_module(module), name)(comm, framework)
            except BaseException:
                outcome = "raised", f"On rank {comm.rank}:\n{traceback.format_exc()}"
            (written := folder / f"outcome-{comm.rank}").write_bytes(pickle.dumps(outcome))
            written.rename(folder / f"{request}-{comm.rank}")
            comm._group.barrier(f"the end of {name}")
