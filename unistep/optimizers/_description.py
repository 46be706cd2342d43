"""Each weight's resolved settings, as a table."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unistep._configurable import as_code
from unistep._utils.errors import InvalidValueError, printable
from unistep.optimizers._parameters import RegisteredParameter
from unistep.optimizers._programs import ProgramCache
from unistep.optimizers._rule import overridable, rate_at

_ALWAYS_SHOWN = ("shape", "groups", "lr", "weight_decay")
_USUAL = {"aliases": (), "frozen": False, "lr_scale": 1.0, "l1_decay": None, "l2_decay": None, "need_clip": True}


class Description(Mapping[str, Mapping[str, Any]]):
    """What `optimizer.describe()` gives. It prints as a table, and maps each weight's name to a dict of its settings.

    Besides the rule's hyperparameters, a dict has the weight's `aliases` and `shape`, the indices of its `groups`,
    whether it is `frozen`, and its `lr_scale`. `lr` is the next update's rate, with that factor. `l1_decay`,
    `l2_decay` and `need_clip` are a Paddle weight's own attributes.
    """

    def __init__(self, rule: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
        self._rule, self._rows = rule, rows

    def __getitem__(self, name: str) -> Mapping[str, Any]:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        from rich.cells import cell_len

        caption, table = self._cells()
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in table
        )
        return "\n".join([caption, *lines])

    def _repr_html_(self) -> str:
        caption, (head, *body) = self._cells()

        def row(tag: str, cells: Sequence[str]) -> str:
            return "".join(
                ["<tr>", *(f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells), "</tr>"]
            )

        # The classes keep a notebook from reading dollar signs as formulas.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>'
            f"<thead>{row('th', head)}</thead><tbody>{''.join(row('td', cells) for cells in body)}</tbody></table>"
        )

    def _cells(self) -> tuple[str, list[list[str]]]:
        """A caption with what all weights share, and a table of the rest."""
        shown = {name: {key: _shown(key, value) for key, value in row.items()} for name, row in self._rows.items()}
        columns, shared = [], []
        for key, first in next(iter(shown.values())).items():
            usual = _shown(key, _USUAL[key]) if key in _USUAL else first
            if key in _ALWAYS_SHOWN or any(row[key] != usual for row in shown.values()):
                columns.append(key)
            elif key not in _USUAL:
                shared.append(f"{key}={first}")
        table = [["weight", *columns], *([name, *(row[key] for key in columns)] for name, row in shown.items())]
        return printable(f"{self._rule}({', '.join(shared)})"), [list(map(printable, row)) for row in table]


def describe(programs: ProgramCache, groups: Mapping[RegisteredParameter, int], step_count: int) -> Description:
    """`groups` has each parameter's param group in `programs`."""
    if not groups:
        raise InvalidValueError(
            "This optimizer knows no weights yet. Call optimizer.bind(net), or make its step first."
        )
    rule = programs.rule
    settings = programs.settings(rate_at(rule.lr, step_count), step_count)
    names = [name for name in overridable(rule) if name != "lr"]
    rows = {}
    for parameter, group in groups.items():
        resolved, variant = programs.param_groups[group], programs.variant(group)
        _, regularizer, need_clip = resolved.key.attributes
        rows[parameter.name] = {
            "aliases": parameter.aliases,
            "shape": tuple(map(int, parameter.weight.shape)),
            "groups": resolved.key.groups,
            "frozen": resolved.frozen or not parameter.trainable,
            "lr": settings[group][1],
            "lr_scale": resolved.lr_scale,
            **{name: getattr(variant, name) for name in names},
            "need_clip": need_clip,
        }
        for order in (1, 2):
            rate = regularizer.rate if regularizer and regularizer.order == order else None
            rows[parameter.name].setdefault(f"l{order}_decay", rate)
    return Description(type(rule).__name__, rows)


def _shown(key: str, value: Any) -> str:
    if key in ("aliases", "groups"):
        return ", ".join(map(str, value[:4])) + (f" and {len(value) - 4} more" if value[4:] else "") or "-"
    return f"{value:.6g}" if isinstance(value, float) else as_code(value)
