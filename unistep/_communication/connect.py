"""Finds the launcher that started this process, and joins its job."""

from __future__ import annotations

import os

from unistep._communication.communicator import Communicator
from unistep._communication.single import Single


def connect() -> Communicator:
    """The communicator of the job that this process belongs to. Without a launcher, that is one process."""
    if "PMI_SIZE" not in os.environ:
        return Communicator(Single())
    from mpi4py import MPI

    from unistep._communication import mpi

    return Communicator(mpi.Mpi(MPI.COMM_WORLD.Dup()))
