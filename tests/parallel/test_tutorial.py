"""examples/data_parallel.py does what docs/guide/distributed.md says."""

import contextlib
import importlib
import io
import os
import re
import sys

import numpy as np
import pytest

import unistep
from tests.parallel.jobs import results, scenario, shared_folder
from tests.processes import ROOT


def run_example(backend, folder, comm, epochs, name="data_parallel", **options):
    """What it prints. Importing it here saves starting the framework again."""
    before = unistep.BACKEND, os.getcwd(), list(sys.path)
    folder.mkdir(exist_ok=True)
    try:
        unistep.BACKEND, sys.path[:0] = backend, [str(ROOT / "examples")]
        os.chdir(folder)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            importlib.import_module(name).main(comm, epochs, **options)
    finally:
        unistep.BACKEND, sys.path[:] = before[::2]
        os.chdir(before[1])
    return printed.getvalue()


@scenario
def tutorial(comm, framework):
    """Two ranks and then three, while the odd one out does it all alone."""
    group, folder = comm.split(comm.rank == 2), shared_folder() / "tutorial"
    first = run_example(
        framework.name, *((folder.with_name("solo"), group, 2) if comm.rank == 2 else (folder, group, 1))
    )
    return first + run_example(framework.name, folder, comm, 2)


@pytest.mark.long
def test_the_number_of_ranks_does_not_change_the_losses(autodiff):
    together, silent, alone = results(tutorial, autodiff, 3)
    found, expected = (np.array(re.findall(r"(\d) ranks: loss ([\d.]+)", text), float) for text in (together, alone))
    assert (found[:, 0].tolist(), silent) == ([2, 3], "")
    np.testing.assert_allclose(found[:, 1], expected[:, 1], atol=1e-4)
    assert found[-1, 1] < 0.7
