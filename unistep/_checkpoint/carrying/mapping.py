"""The user's `mapping=`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Literal

from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name


@dataclasses.dataclass(frozen=True)
class FeatureMap:
    """In a `mapping`, says that a layer's features are a flattened map whose channels must change place.

    Args:
        channels: The map's. With 1, the features keep their order.
        to: Where this model has the channels: "first" or "last". The saved one has them at the other end.
        side: Whether they are the layer's "input" or its "output", which is reshaped into a map.
        span: Where the map starts and stops among the features, if it is joined to others.
    """

    channels: int
    to: Literal["first", "last"] | None = None
    side: Literal["input", "output"] = "input"
    span: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        is_plain = checks.integer("FeatureMap: channels", self.channels, at_least=1) == 1
        checks.one_of("FeatureMap: to", self.to, ("first", "last", *[None] * is_plain))
        checks.one_of("FeatureMap: side", self.side, ("input", "output"))
        if self.span is not None:
            if not (isinstance(self.span, tuple) and len(self.span) == 2):
                raise InvalidTypeError(f"FeatureMap: span must be a tuple (start, stop), not {self.span!r}.")
            start, stop = (checks.integer("FeatureMap: span", end, at_least=0) for end in self.span)
            if stop <= start or (stop - start) % self.channels:
                raise InvalidValueError(f"FeatureMap: span={self.span} holds no map of {self.channels} channels.")

    def __repr__(self) -> str:
        given = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"FeatureMap({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


@dataclasses.dataclass
class Instructions:
    """How to pair the layers. The dicts go by the file's names."""

    by_order: bool = False
    skip: bool = False
    renames: dict[str, str | None] = dataclasses.field(default_factory=dict)
    feature_maps: dict[tuple[str, str], FeatureMap] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, mapping: object) -> Instructions:
        if not isinstance(mapping, Mapping | None):
            raise InvalidTypeError(
                f"mapping must be a dict from the file's names to this model's, not {type_name(mapping)}."
            )
        found = cls()
        for name, value in (mapping or {}).items():
            for item in value if isinstance(value, list | tuple) and value else [value]:
                if not (isinstance(name, str) and isinstance(item, str | FeatureMap | None)):
                    raise InvalidTypeError(
                        f"mapping has {name!r}: {value!r}. It takes a name in the file to a name here, to None, to a "
                        "FeatureMap or to a list of those."
                    )
                if (name, item.side) in found.feature_maps if isinstance(item, FeatureMap) else name in found.renames:
                    raise InvalidValueError(f"mapping says two things of {name!r}: {value!r}.")
                if isinstance(item, FeatureMap):
                    found.feature_maps[name, item.side] = item
                else:
                    found.renames[name] = item
        return found

    def covering(self, path: str, exact: Collection[str] = ()) -> str | None:
        """The longest key that is `path` or a layer above it, leaving out the `exact` ones."""
        keys = [key for key in self.renames if key not in exact and is_under(path, key)]
        return max(keys, key=len, default=None)


def is_under(path: str, above: str) -> bool:
    return not above or path == above or path.startswith(above + ".")
