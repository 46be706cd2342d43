"""Whole jobs under each engine's real launcher: how they end, and how they live beside the program's own calls.

NumPy stands for MPI. The limits on time are only there to turn a hang into a failure.
"""

import functools
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.parallel import jobs

# These run the same code on every engine, and MPI starts the quickest.
ON_MPI = [("exits", "sum"), ("ends", "receive"), ("ends", "send"), ("ends", "group")]
SUDDEN = [("raises", "sum"), ("is killed", "sum")]


def engine_of(framework):
    return "mpi" if framework.name == "numpy" else framework.name


def finished(engine, module, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        # msrun waits for its scheduler to miss a worker, by default for 30 s.
        return jobs.launch(engine, 2, "-m", f"tests.parallel.{module}", *arguments, folder=folder, MS_NODE_TIMEOUT="15")


@functools.cache
def failures(engine, cases):
    """The jobs run side by side, since much of their time is a wait for the launcher or the engine to give up."""
    with ThreadPoolExecutor(len(cases)) as pool:
        return {case: pool.submit(finished, engine, "failing", *case) for case in cases}


def failed(engine, how, where="sum"):
    cases = next((group for group in (ON_MPI, SUDDEN) if (how, where) in group), [(how, where)])
    done = failures(engine, tuple(cases))[how, where].result()
    assert "going wrong" in done.stdout, done.stdout
    assert done.returncode, done.stdout
    assert "went on regardless" not in done.stdout
    return done.stdout


def python(code, folder, ranks=2):
    code = f"import os, sys, time, unistep\ncomm = unistep.parallel.connect()\n{code}"
    return jobs.launch("mpi", ranks, "-c", code, folder=folder)


def test_a_rank_that_raises_ends_the_job_and_shows_its_error(framework):
    assert """KeyError: "the rank's own error\"""" in failed(engine_of(framework), "raises")


def test_a_rank_that_is_killed_ends_the_job(framework):
    failed(engine_of(framework), "is killed")


@pytest.mark.long
def test_a_rank_that_ends_early_is_not_waited_for(framework):
    words = {
        "torch": "The torch engine failed in comm.sum() on rank 0",
        "mindspore": "Rank 1 has ended while rank 0 is in comm.sum()",
    }.get(framework.name, "Rank 0 waits in comm.sum() for rank 1, which has ended")
    assert f"CommunicationError: {words}" in failed(engine_of(framework), "ends")


@pytest.mark.long
def test_a_rank_that_is_stuck_ends_the_job_at_the_timeout(framework):
    output = failed(engine_of(framework), "is stuck")
    assert "CommunicationError: Rank 0 has waited 4 s for the other ranks in comm.sum()" in output
    assert "group.sum(1.0)" in output


@pytest.mark.parametrize(("how", "where"), ON_MPI)
def test_a_rank_that_has_gone_is_noticed_in_any_call(how, where):
    call = "sum" if where == "group" else where
    assert f"Rank 0 waits in comm.{call}() for rank 1, which has ended" in failed("mpi", how, where)


@pytest.mark.long
def test_an_engine_that_the_program_started_is_shared(framework):
    engine = engine_of(framework)
    done = finished(engine, "beside", engine)
    assert done.returncode == 0, done.stdout
    for rank in range(2):
        assert f"rank {rank} of 2, local {rank}: {[engine, 3.0, 21, 5.0]}" in done.stdout


def test_an_error_on_all_ranks_is_shown_by_each(tmp_path):
    done = python("comm.broadcast(0, root=comm.rank)", tmp_path, ranks=3)
    assert done.returncode
    assert done.stdout.count("different roots for a broadcast: [0, 1, 2]") == 3


def test_a_clean_job_is_silent_though_ranks_end_far_apart(tmp_path):
    code = """
pair = comm.split(comm.rank > 0)
if comm.rank == 0:
    comm.send("parting words", 1)
    sys.exit()
if comm.rank == 2:
    time.sleep(2)
assert pair.sum(1) == 2
assert comm.rank == 2 or comm.receive(0) == "parting words"
"""
    done = python(code, tmp_path, ranks=3)
    assert (done.returncode, done.stdout) == (0, "")


def test_a_forked_process_cannot_communicate_and_does_no_harm(tmp_path):
    code = """
if not os.fork():
    try:
        comm.barrier()
    except unistep.CommunicationError as error:
        os._exit(7 if "is a fork" in str(error) else 0)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
assert comm.sum(1) == 2
"""
    done = python(code, tmp_path)
    assert done.returncode == 0, done.stdout


def test_an_engines_error_is_ours_and_is_final(tmp_path):
    code = """
from mpi4py import MPI
MPI.Finalize()
for attempt in range(2):
    try:
        comm.barrier()
    except unistep.CommunicationError as error:
        print(error)
"""
    output = python(code, tmp_path).stdout
    assert "The mpi engine failed in comm.barrier() on rank 1" in output
    assert "comm.barrier() cannot run. An earlier call failed" in output


def test_a_job_that_runs_out_of_time_leaves_no_process(tmp_path):
    code = f"""import os, time
if not os.fork():
    os.setsid()
    open(os.path.join({str(tmp_path)!r}, str(os.getpid())), "w").close()
time.sleep(600)"""
    with pytest.raises(subprocess.TimeoutExpired):
        jobs.launch("mpi", 2, "-S", "-c", code, folder=tmp_path, timeout=4)
    assert [os.path.exists(f"/proc/{path.name}") for path in tmp_path.iterdir()] == [False, False]
