"""torch's default random generators: the CPU's, and those of each accelerator's devices."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import torch

from unistep.backends._interface.backend import RandomSource
from unistep.backends._interface.tensors import Array


def sources() -> dict[str, RandomSource]:
    found = {"torch.cpu": RandomSource(lambda: torch.get_rng_state().numpy(), _write_cpu)}
    for kind, module in _accelerators().items():
        # The current device comes again, and last, so that its state follows a run that gets other device numbers.
        for index in (*range(module.device_count()), None):
            name = f"torch.{kind}.{'current' if index is None else index}"
            found[name] = RandomSource(partial(_read, module, index), partial(_write, module, index))
    if torch.backends.mps.is_available():
        found["torch.mps"] = RandomSource(lambda: torch.mps.get_rng_state().numpy(), _write_mps)
    return found


def seed(number: int) -> None:
    """torch.manual_seed would format a traceback and queue a call for each accelerator that has not started."""
    torch.default_generator.manual_seed(number)
    for module in _modules().values():
        if _is_started(module):
            module.manual_seed_all(number)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(number)


def start() -> None:
    """Make the accelerators' generators, which otherwise come with the first tensor. That takes no device memory."""
    for module in _accelerators().values():
        with contextlib.suppress(RuntimeError):  # As in a forked process, which then cannot draw from them either.
            _start(module)


def _modules() -> dict[str, Any]:
    """By kind of device, torch's modules for those with generators. A plug-in such as torch_npu registers its own."""
    kinds = "cuda", "xpu", torch._C._get_privateuse1_backend_name()
    return {kind: module for kind in kinds if hasattr(module := vars(torch).get(kind), "get_rng_state")}


def _accelerators() -> dict[str, Any]:
    return {kind: module for kind, module in _modules().items() if module.device_count()}


def _is_started(module: Any) -> bool:
    return not hasattr(module, "is_initialized") or bool(module.is_initialized())


def _start(module: Any) -> None:
    if not _is_started(module):
        module.get_rng_state(0)  # A plug-in need not have `init`.


def _read(module: Any, index: int | None) -> Array | None:
    if not _is_started(module):  # Asking would start it in a run that has not used it.
        return None
    state: Array = module.get_rng_state(module.current_device() if index is None else index).numpy()
    return state


def _write(module: Any, index: int | None, state: Array) -> None:
    _start(module)  # Otherwise the write is queued, and at the start an earlier manual_seed is applied after it.
    module.set_rng_state(torch.from_numpy(state), module.current_device() if index is None else index)


def _write_cpu(state: Array) -> None:
    torch.set_rng_state(torch.from_numpy(state))


def _write_mps(state: Array) -> None:
    torch.mps.set_rng_state(torch.from_numpy(state))
