"""Where an array lies: NumPy's on "cpu", and CuPy's on "cuda:0" and so on.

CuPy is never imported here. A program that has one of its arrays has imported it already.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unistep._utils.errors import InvalidValueError
from unistep.backends._interface.tensors import Array, Tensor

HOST = ("", "cpu")


def is_cupy(thing: object) -> bool:
    # While CuPy is still being imported, it has no `ndarray`.
    return isinstance(thing, getattr(sys.modules.get("cupy"), "ndarray", ()))


def name_of(array: Tensor) -> str:
    return f"cuda:{array.device.id}" if is_cupy(array) else "cpu"


def named(device: object) -> str:
    """A user's device, which may be a `cupy.cuda.Device`, as `name_of` spells it."""
    cupy, name = sys.modules.get("cupy"), str(device).lower()
    if name == "cpu":
        return name
    if cupy is None:
        raise InvalidValueError("The only device of the numpy backend is 'cpu', until the program imports CuPy.")
    if name == "cuda":
        device = cupy.cuda.Device()
    if isinstance(device, cupy.cuda.Device):
        name = f"cuda:{device.id}"
    count = cupy.cuda.runtime.getDeviceCount()
    if not (match := re.fullmatch(r"cuda:(\d+)", name)) or int(match[1]) >= count:
        choices = ", ".join(["'cpu'", *(f"'cuda:{number}'" for number in range(count))])
        raise InvalidValueError(f"The devices of the numpy backend are {choices}.")
    return f"cuda:{int(match[1])}"


@contextlib.contextmanager
def current(device: str) -> Iterator[Any]:
    """Makes a GPU the current one, on which CuPy allocates and launches whatever its operands' device. Yields CuPy."""
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(int(device.removeprefix("cuda:"))):
        yield cupy


def uploaded(array: Array, device: str) -> Tensor:
    # CuPy would go on reading a pinned array after this returns. A plain copy it stages at once, and does not wait.
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    with current(device) as cupy:
        return cupy.asarray(array)


def download_later(array: Tensor) -> Callable[[], Array]:
    """A function that gives an array's present values. It waits for them, and not for what is queued after them."""
    device = name_of(array)
    with current(device) as cupy:
        held = array.copy()
        ready = cupy.cuda.get_current_stream().record()

    def download() -> Array:
        ready.synchronize()
        with current(device):
            values: Array = held.get(stream=_side_stream(device))
        return values

    return download


@functools.cache
def _side_stream(device: str) -> Any:
    """One that the default stream does not hold up."""
    with current(device) as cupy:
        return cupy.cuda.Stream(non_blocking=True)
