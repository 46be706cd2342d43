"""Matches the weights of one log with those of another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from unistep._recording.log import WeightRecord
from unistep._recording.sketch import ZEROS, TensorSummary
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, some


class WeightPair(NamedTuple):
    """The same weight in logs A and B."""

    a: WeightRecord
    b: WeightRecord

    @property
    def name(self) -> str:
        return self.a.name

    @property
    def size(self) -> int:
        return math.prod(self.a.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.a.shape) == len(self.b.shape) == 2

    @property
    def starts(self) -> tuple[TensorSummary, TensorSummary]:
        return self.a.start, self.b.start

    @property
    def gradients(self) -> tuple[TensorSummary, TensorSummary]:
        """MindSpore's and JAX's own autodiff gives zeros where a step gives None."""
        return self.a.gradient or ZEROS, self.b.gradient or ZEROS

    @property
    def updates(self) -> tuple[TensorSummary, TensorSummary]:
        return self.a.update or ZEROS, self.b.update or ZEROS

    def without_column_order(self) -> WeightPair:
        """The pair with each matrix reduced to its row sums, scaled so that no distance is overestimated."""

        def reduced(summary: TensorSummary | None) -> TensorSummary | None:
            return summary and summary._replace(sketch=summary.views["rows"] / math.sqrt(self.a.shape[1]))

        parts = ("start", "gradient", "update")
        return WeightPair(*(w._replace(**{part: reduced(getattr(w, part)) for part in parts}) for w in self))  # type: ignore[arg-type]


class PairedWeights(NamedTuple):
    pairs: list[WeightPair]
    only_a: list[WeightRecord]
    only_b: list[WeightRecord]


class WeightMatcher:
    """Applies the `match`, `mapping` and `ignore` arguments of `compare`."""

    def __init__(self, match: str, mapping: Mapping[str, str], ignore: object) -> None:
        self._match = checks.one_of("match", match, ("name", "order"))
        if not (isinstance(mapping, Mapping) and all(isinstance(name, str) for name in (*mapping, *mapping.values()))):
            raise InvalidTypeError(f"mapping must be a dict from names in A to names in B, not {mapping!r}.")
        globs: list[Any] = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
        if not all(isinstance(glob, str) for glob in globs):
            raise InvalidTypeError(f"ignore must be a glob on weights' names or a list of them, not {ignore!r}.")
        if len(set(mapping.values())) < len(mapping):
            raise InvalidValueError("mapping gives two weights of A the same weight of B.")
        self._mapping, self._ignore, self._unused = mapping, globs, {*mapping, *globs}
        self.ignored: set[str] = set()

    def pair(self, a: Sequence[WeightRecord], b: Sequence[WeightRecord]) -> PairedWeights:
        right = {each.name: each for each in b}
        partners = self._mapped(a, b)
        free_a = [each for each in a if each.name not in partners and not self._ignores(each)]
        mapped = set(partners.values())
        free_b = [each for each in b if each.name not in mapped and not self._ignores(each)]
        partners |= _by_name(free_a, free_b) if self._match == "name" else _by_order(free_a, free_b)
        taken = set(partners.values())
        pairs = [WeightPair(each, right[partners[each.name]]) for each in a if each.name in partners]
        return PairedWeights(
            [pair for pair in pairs if not any([self._ignores(pair.a), self._ignores(pair.b)])],
            [each for each in free_a if each.name not in partners],
            [each for each in free_b if each.name not in taken],
        )

    def check_all_used(self) -> None:
        if unused := [f"{x}={y}" for x, y in self._mapping.items() if x in self._unused]:
            raise InvalidValueError(
                f"The logs have no such pair of weights or layers as {some(unused)}. Name A's, then B's."
            )
        if self._unused:
            globs = some(sorted(self._unused))
            raise InvalidValueError(f"No weight in either log matches {globs}, nor does a setting that differs.")

    def _mapped(self, a: Sequence[WeightRecord], b: Sequence[WeightRecord]) -> dict[str, str]:
        """A name is a weight's or a layer's. The longer of two that apply to a weight wins."""
        names, by_place = {each.name for each in b}, {each.place: each.name for each in b}
        partners: dict[str, str] = {}
        for old, new in sorted(self._mapping.items(), key=lambda item: -len(item[0])):
            for each in a:
                partner = None
                if old in (each.name, each.name.partition(":")[0]):
                    partner = new + each.name.removeprefix(old)
                elif each.place.startswith(f"{old}."):
                    partner = by_place.get(new + each.place.removeprefix(old))
                if partner in names and each.name not in partners and partner not in partners.values():
                    partners[each.name] = partner
                    self._unused.discard(old)
        return partners

    def ignores(self, *names: str) -> bool:
        """Whether a glob matches one of these names of one thing."""
        if globs := {glob for glob in self._ignore if any(fnmatchcase(name, glob) for name in names)}:
            self._unused -= globs
            self.ignored.add(names[0])
        return bool(globs)

    def _ignores(self, weight: WeightRecord) -> bool:
        return self.ignores(weight.name, weight.name.partition(":")[0], weight.place)


def _by_name(a: Sequence[WeightRecord], b: Sequence[WeightRecord]) -> dict[str, str]:
    """Equal names go first, for one layer can have both a "scale" and a "weight"."""
    equal = {each.name for each in a} & {each.name for each in b}
    partners = {name: name for name in equal}
    spelt = {each.place: each.name for each in b if each.name not in equal}
    for each in a:
        if each.name not in equal and each.place in spelt:
            partners[each.name] = spelt.pop(each.place)
    return partners


def _by_order(a: Sequence[WeightRecord], b: Sequence[WeightRecord]) -> dict[str, str]:
    if len(a) != len(b):  # What is a frozen weight in one framework can be a buffer in another.
        a, b = [each for each in a if not each.frozen], [each for each in b if not each.frozen]
    return {x.name: y.name for x, y in zip(a, b, strict=False)}
