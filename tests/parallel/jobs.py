"""Runs a module's scenarios on real processes, which stay on loopback.

Starting a framework takes seconds, so one job runs many scenarios, and each test looks at what one of them gave:

    @scenario
    def adds(comm, framework):
        return comm.sum(1)

    def test_adds(framework):
        assert results(adds, framework, ranks=2) == [2, 2]
"""

import functools
import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from tests.parallel import supervisor
from tests.processes import ROOT

SCENARIOS = {}
BIN = Path(sys.executable).parent
_RANK = """import os
for stream in (1, 2):
    os.dup2(os.open({log!r}, os.O_WRONLY | os.O_APPEND), stream)
os.execv({python!r}[0], {python!r})
"""


def scenario(function=None, *, on=None, ranks=None, engines=None):
    """Marks `function(comm, framework)`. The options narrow the jobs that run it.

    `shared_folder()` is the same on all of a job's ranks. A scenario that raises on only some ranks ends the job.
    """
    if function is None:
        return functools.partial(scenario, on=on, ranks=ranks, engines=engines)
    SCENARIOS.setdefault(function.__module__, {})[function.__name__] = function, (on, ranks, engines)
    return function


def shared_folder():
    return Path(os.environ["UNISTEP_TEST_FOLDER"])


def results(function, framework, ranks, engine="mpi"):
    """What a scenario returned on each rank. All the scenarios of its module run in one job, once."""
    outcomes, log = _job(function.__module__, framework.name, ranks, engine)
    found = [each.get(function.__name__, ("lost", log)) for each in outcomes]
    assert all(status == "returned" for status, _ in found), "\n".join(v for s, v in found if s != "returned")
    return [value for _, value in found]


def launch(engine, ranks, *arguments, folder, timeout=600, by_hand=False, **variables):
    """Runs `python *arguments` on each rank. Gives the finished process, with all output in `stdout`.

    It uses the engine's own launcher. `by_hand` sets the variables itself, so that nothing ends the other ranks when
    one fails. TensorFlow has no other way. A job that outlasts `timeout` is killed, and raises.
    """
    environment = {key: value for key, value in os.environ.items() if key not in ("UNISTEP_BACKEND", "TL_BACKEND")}
    environment |= {"UCX_TLS": "self,sm", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment |= {"UNISTEP_TEST_FOLDER": str(folder)} | variables
    with tempfile.TemporaryDirectory() as scratch:
        log, python = Path(scratch, "log"), [sys.executable, *map(str, arguments)]
        if engine == "mpi":
            commands = [([str(BIN / "mpiexec.gforker"), "-n", str(ranks), *python], {})]
        elif by_hand or engine == "tensorflow":
            commands = [(python, each) for each in _variables(engine, ranks)]
        else:
            # These launchers want a script, and some keep the ranks' output in files.
            script = Path(scratch, "rank.py")
            script.write_text(_RANK.format(log=str(log), python=python))
            commands = [([*_launcher(engine, str(ranks), scratch), str(script)], {})]
        # gforker opens no port. The others listen on every interface, so they get a network with only loopback.
        plan = {"commands": commands, "timeout": timeout, "isolated": engine != "mpi"}
        command = [*["unshare", "-rnu"] * plan["isolated"], sys.executable, "-I", supervisor.__file__, json.dumps(plan)]
        with log.open("a") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            status = subprocess.run(command, cwd=ROOT, env=environment, **streams).returncode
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
def _job(module, backend, ranks, engine):
    with tempfile.TemporaryDirectory() as folder:
        code = f"from tests.parallel import jobs; jobs.work({module!r}, {backend!r}, {engine!r})"
        # A launcher would cost one more import of the framework. test_launchers.py runs the real ones.
        log = launch(engine, ranks, "-c", code, folder=folder, by_hand=True).stdout
        paths = [Path(folder, f"outcomes-{rank}") for rank in range(ranks)]
        return [pickle.loads(path.read_bytes()) if path.exists() else {} for path in paths], log


def work(module, backend, engine):
    """One rank's part. UNISTEP_TEST_SCENARIOS, a comma-separated list, narrows it while you work on a few."""
    import unistep
    from tests import frameworks

    comm, outcomes = unistep.parallel.connect(), {}
    framework = frameworks.load(backend)
    importlib.import_module(module)
    warnings.simplefilter("error", unistep.UnistepWarning)
    only = os.environ.get("UNISTEP_TEST_SCENARIOS")
    for name, (function, limits) in SCENARIOS[module].items():
        fits = all(
            limit is None or own in limit for limit, own in zip(limits, (backend, comm.size, engine), strict=True)
        )
        if fits and (not only or name in only.split(",")):
            try:
                outcomes[name] = "returned", function(comm, framework)
            except BaseException:
                outcomes[name] = "raised", f"On rank {comm.rank}:\n{traceback.format_exc()}"
            (shared_folder() / f"outcomes-{comm.rank}").write_bytes(pickle.dumps(outcomes))
            comm._wire.meet(f"the end of {name}")
