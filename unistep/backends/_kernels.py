"""What a generated GPU kernel needs of a framework."""

from __future__ import annotations


class Accelerator:
    """One device's memory and queue of work."""

    def __init__(self, device: str) -> None:
        self.device = device
