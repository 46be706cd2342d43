"""Whether a set of weights with gradients has lasted long enough to be worth a compilation of its own.

It is told from the weights' counts alone. Those are saved, so a resumed run takes the path that the first would have.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

# A compilation for a whole set takes about as long as it saves in this many updates.
LEAD = 100


def updates_until_steady(inside: Collection[int], outside: Iterable[int]) -> int:
    """How many more updates a set needs, given the counts of the weights in it and of all others.

    It needs none if it is the only set so far, or if each of its weights is `LEAD` updates ahead of each other weight.
    Sets with such a lead lie one within another, so a set that keeps changing meets few of them.
    """
    least, others = min(inside, default=0), max(outside, default=0)
    is_the_only = not others and least == max(inside, default=0)
    return 0 if is_the_only else max(others + LEAD - least, 0)
