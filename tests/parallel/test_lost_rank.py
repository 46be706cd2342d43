"""A job that loses a rank in mid-training ends, and its last checkpoint loads."""

import pytest

from tests.parallel import jobs, problems
from tests.parallel.problems import assert_close, batches, by_hand
from tests.steps import small

PROGRAM = """if True:
    import os, signal, sys, unistep
    from tests import frameworks
    from tests.parallel import jobs, problems
    from tests.steps import small
    from unistep._engines.tasks import ParameterState

    comm, fault = unistep.parallel.connect(), sys.argv[2]
    step, _ = small.mlp(frameworks.load(sys.argv[1]), problems.clipped_adamw(), comm=comm, shard_state=True)
    for count, batch in enumerate(problems.batches(6)):
        if count == 3 and comm.rank == 1:
            if fault == "raises":
                batch = batch[0][:, :1], batch[1]
            else:  # Rank 0 is then halfway through the file, and waiting for this rank's share of the state.
                ParameterState.array = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        step(*problems.shard(batch, comm))
        step.save(jobs.shared_folder() / "run")
        print("saved", count, flush=True)
"""


@pytest.mark.on("numpy", "torch")
@pytest.mark.parametrize("fault", ["raises", "is killed during a save"])
def test_the_job_ends_and_the_last_checkpoint_loads(framework, fault, tmp_path):
    engine = "mpi" if framework.name == "numpy" else framework.name
    job = jobs.launch(engine, 2, "-c", PROGRAM, framework.name, fault, folder=tmp_path, timeout=200, by_hand=True)
    assert ("saved 2" in job.stdout, "saved 3" in job.stdout) == (True, False), job.stdout
    step, read = small.mlp(framework, problems.clipped_adamw())
    step.load(tmp_path / "run")
    assert step.optimizer.step_count == 3
    step(*batches(1, 3)[0])
    assert_close(read(), by_hand(batches(4))[0])
