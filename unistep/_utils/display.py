"""Where progress and plots are shown. Neither library is imported until it is needed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from unistep._utils.errors import MissingFrameworkError, printable


def watched_console() -> Any:
    # rich would take FORCE_COLOR for a terminal, and CI services set that for their logs.
    is_terminal = bool(sys.stdout and sys.stdout.isatty())
    if not (is_terminal or "ipykernel" in sys.modules):
        return None
    from rich.console import Console

    console = Console()
    return console if console.is_jupyter or (is_terminal and console.is_interactive) else None


def for_stdout(text: str, but: str = "") -> str:
    """With escapes for control characters, and for what the output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return printable(text, but).encode(encoding, "backslashreplace").decode(encoding)


def new_figure(user: str, for_screen: bool, **options: Any) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise MissingFrameworkError(f"{user} needs matplotlib: pip install 'unistep[plot]'") from error
    if not for_screen:
        return Figure(**options)
    from matplotlib import pyplot

    return pyplot.figure(**options)


def write_on(label: Any, text: str, but: str = "") -> None:
    """Give one of matplotlib's labels a text that is no formula, whatever signs it has."""
    label.set(text=printable(text, but), parse_math=False, usetex=False)


def add_legend(panel: Any, lines: Sequence[Any], names: Iterable[str], **options: Any) -> None:
    """The names go in afterwards, since matplotlib leaves out those that start with an underscore."""
    for label, name in zip(panel.legend(lines, ["-"] * len(lines), **options).get_texts(), names, strict=True):
        write_on(label, name)
