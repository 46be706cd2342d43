"""Where progress and plots are shown. Neither library is imported until it is needed."""

from __future__ import annotations

import sys
from typing import Any

from unistep._errors import MissingFrameworkError


def watched_console() -> Any:
    # rich would take FORCE_COLOR for a terminal, and CI services set that for their logs.
    is_terminal = bool(sys.stdout and sys.stdout.isatty())
    if not (is_terminal or "ipykernel" in sys.modules):
        return None
    from rich.console import Console

    console = Console()
    return console if console.is_jupyter or (is_terminal and console.is_interactive) else None


def new_figure(user: str, for_screen: bool, **options: Any) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise MissingFrameworkError(f"{user} needs matplotlib: pip install 'unistep[plot]'") from error
    if not for_screen:
        return Figure(**options)
    from matplotlib import pyplot

    return pyplot.figure(**options)
