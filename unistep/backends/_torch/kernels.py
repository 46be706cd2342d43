"""torch's memory and streams, for generated GPU kernels."""

from __future__ import annotations

from unistep.backends._kernels import Accelerator


def accelerator(device: str) -> Accelerator | None:
    return None
