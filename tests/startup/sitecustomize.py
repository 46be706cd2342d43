"""Keeps the garbage collector from doubling the time that TensorFlow or torch takes to start and to end.

Python runs this at its start if this folder is on PYTHONPATH, where tox.ini and `tests/processes.py` put it.
"""

import atexit
import gc
import os

# Importing a framework makes up to 400,000 lasting objects, which the default thresholds have walked many times over.
gc.set_threshold(20_000, 10, 10)

# The last collections only take those objects apart. A job's ranks keep them, since how a job ends is under test.
if "UNISTEP_TEST_FOLDER" not in os.environ:
    atexit.register(gc.freeze)
