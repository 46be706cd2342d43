"""torch's default random generators."""

from __future__ import annotations

from functools import partial

import torch

from unistep.backends._backend import RandomSource
from unistep.backends._tensors import Array


def sources() -> dict[str, RandomSource]:
    found = {"torch.cpu": RandomSource(lambda: torch.get_rng_state().numpy(), _write_cpu)}
    for index in range(torch.cuda.device_count()):
        found[f"torch.cuda.{index}"] = RandomSource(partial(_read_cuda, index), partial(_write_cuda, index))
    if torch.backends.mps.is_available():
        found["torch.mps"] = RandomSource(lambda: torch.mps.get_rng_state().numpy(), _write_mps)
    return found


def _write_cpu(state: Array) -> None:
    torch.set_rng_state(torch.from_numpy(state))


def _read_cuda(index: int) -> Array | None:
    # Asking would start CUDA in a run that has not used it.
    return torch.cuda.get_rng_state(index).numpy() if torch.cuda.is_initialized() else None


def _write_cuda(index: int, state: Array) -> None:
    torch.cuda.set_rng_state(torch.from_numpy(state), index)


def _write_mps(state: Array) -> None:
    torch.mps.set_rng_state(torch.from_numpy(state))
