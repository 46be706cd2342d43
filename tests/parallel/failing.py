"""A job whose last rank goes wrong: `python -m tests.parallel.failing HOW WHERE`, where the others wait."""

import os
import signal
import sys
import time

import unistep
from tests.processes import without_keras_extras


def go_wrong(how):
    print(f"going wrong at {time.time()}", flush=True)
    if how == "raises":
        raise KeyError("the rank's own error")
    if how == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "is stuck":
        # Only a launcher can end this process, and TensorFlow has none.
        time.sleep(12 if "TF_CONFIG" in os.environ else 3600)
    sys.exit({"exits": 1, "ends": 0, "is stuck": 0}[how])


def main(how, where):
    with without_keras_extras():
        comm = unistep.parallel.connect(timeout=4 if how == "is stuck" else None)
    last = comm.size - 1
    group = comm.split(0) if where == "group" else comm
    comm.barrier()
    if comm.rank == last:
        go_wrong(how)
    if where == "receive":
        comm.receive(last)
    elif where == "send":
        comm.send(bytes(2**22), last)
    else:
        group.sum(1.0)
    print("went on regardless", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
