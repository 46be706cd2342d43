"""Errors and warnings. Each also derives from the built-in that fits it."""

import inspect
import os
import warnings
from collections.abc import Sequence
from types import FrameType


class UnistepError(Exception):
    """The base of every error that unistep raises."""

    def __str__(self) -> str:
        return printable(super().__str__(), but="\n\t")


class InvalidValueError(UnistepError, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidTypeError(UnistepError, TypeError):
    """An argument has the wrong type, or comes from another framework."""


class InvalidAttributeError(UnistepError, AttributeError):
    """An attribute does not exist or cannot be set."""


class MissingFrameworkError(UnistepError, ImportError):
    """The framework that a backend needs is not installed."""


class UnsupportedError(UnistepError, NotImplementedError):
    """This backend or engine cannot do what was asked."""


class NonFiniteError(UnistepError, FloatingPointError):
    """A gradient holds an infinity or a NaN."""


class TracingError(UnistepError, TypeError):
    """A rule, clip or transform does something that cannot be traced."""


class CheckpointError(UnistepError, ValueError):
    """A checkpoint is damaged, or is not one for this step or model."""


class FileError(UnistepError, OSError):
    """The system could not read or write a file. `errno` says why."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


class CommunicationError(UnistepError, RuntimeError):
    """Another rank has failed, has gone or is making a different call."""


class OtherRankError(CommunicationError):
    """Another rank has raised an error, and has told this one. The ranks are still in step."""


class UnistepWarning(UserWarning):
    """The base of every warning that unistep gives."""


class NonFiniteWarning(UnistepWarning, RuntimeWarning):
    """An update was skipped because a gradient holds an infinity or a NaN."""


class ConvergenceWarning(UnistepWarning, RuntimeWarning):
    """An iteration is diverging, or has missed its tolerance."""


def warn(message: str, category: type[UnistepWarning] = UnistepWarning) -> None:
    """Warn at the first line outside this package, however deep the call is."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message, but="\n\t"), category, stacklevel=level)


def printable(text: str, but: str = "") -> str:
    """With escapes in place of what a terminal would act on. Names come from models and files that others made."""
    return "".join(letter if letter.isprintable() or letter in but else ascii(letter)[1:-1] for letter in text)


def type_name(value: object) -> str:
    """The type of `value` as an error message shows it."""
    kind = type(value)
    public_module = kind.__module__.partition("._")[0]
    return kind.__name__ if public_module == "builtins" else f"{public_module}.{kind.__name__}"


def some(names: Sequence[str]) -> str:
    """The first few names, as an error message shows them."""
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
