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
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from tests.processes import ROOT

SCENARIOS = {}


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


def launch(engine, ranks, *arguments, folder, timeout=600, **variables):
    """Runs `python *arguments` on each rank. Gives the finished process, with all output in `stdout`."""
    assert engine == "mpi"
    environment = {key: value for key, value in os.environ.items() if key not in ("UNISTEP_BACKEND", "TL_BACKEND")}
    environment |= {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1", "UNISTEP_TEST_FOLDER": str(folder)} | variables
    command = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", ranks, sys.executable, *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, timeout=timeout, **output)


@functools.cache
def _job(module, backend, ranks, engine):
    with tempfile.TemporaryDirectory() as folder:
        code = f"from tests.parallel import jobs; jobs.work({module!r}, {backend!r}, {engine!r})"
        log = launch(engine, ranks, "-c", code, folder=folder).stdout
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
