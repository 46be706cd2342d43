"""Counts the Python calls that one plain torch step makes in unistep. They are most of a small step's overhead."""

import os
import sys

import unistep
from benchmarks.suites import clipped_adamw

TARGET = 100


def calls(options):
    from benchmarks.whole import shapes, with_torch

    step = unistep.TrainOneStep(unistep.WithLoss(with_torch.MODELS["MLP"](), with_torch.loss_fn), clipped_adamw())
    batch = [with_torch.tensor(array) for array in shapes.batch("MLP")]
    for _ in range(5):
        step(*batch)
    package, files = os.path.dirname(unistep.__file__), []

    def count(frame, event, _):
        # Generated code, such as a dataclass's `__init__`, has no file. It counts if unistep has called it.
        name = frame.f_code.co_filename
        if event == "call" and (frame.f_back.f_code.co_filename if name[0] == "<" else name).startswith(package):
            files.append(name)

    sys.setprofile(count)
    try:
        step(*batch)
    finally:
        sys.setprofile(None)
    yield f"A torch step makes {len(files)} Python calls in unistep. The target is {TARGET}.", len(files) <= TARGET
