"""What a command gives back."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from unistep._utils.errors import printable


class CommandResult(NamedTuple):
    text: str
    data: dict[str, Any]  # For --json.
    ok: bool = True


def table(rows: Iterable[Sequence[str]]) -> str:
    """Plain text in columns. No line is cut or wrapped, so that each can be searched for."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid, out = Table.grid(padding=(0, 2)), io.StringIO()
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=out, width=100_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
