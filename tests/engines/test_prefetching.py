"""Only some CPUs get a kernel that prefetches, so this runs both kinds on any."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from unistep._engines.kernels import cpu, cpu_codegen
from unistep.optimizers import AdamW
from unistep.optimizers._base import core_of

pytestmark = pytest.mark.on("numpy")


def test_a_prefetch_changes_no_result(monkeypatch):
    def run(prefetches):
        monkeypatch.setattr(cpu_codegen, "_prefetch_pays", lambda: prefetches)
        cpu._kernel.cache_clear()
        weight, optimizer = np.linspace(-1, 1, 1001, dtype="float32"), AdamW(lr=0.1, state_dtype="bfloat16")
        for _ in range(3):
            optimizer.apply_gradients([(np.cos(weight), weight)])
        (task,) = core_of(optimizer).tasks()
        assert ("prefetch" in cpu_codegen.generate(task.program, "float32")) == prefetches
        return weight

    assert_array_equal(run(True), run(False))
