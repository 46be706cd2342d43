"""Times several sides in turns, so that a busy moment of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple


class Side(NamedTuple):
    """`prepare(n)` sets up update number n and is not timed. `update()` runs it and waits for it."""

    name: str
    prepare: Callable
    update: Callable
    weights: Callable  # Gives NumPy arrays.
    same_maths: bool = True


class Spread(NamedTuple):
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values):
        """The quartiles."""
        return cls(*statistics.quantiles(values, n=4))

    def as_speed_up(self):
        return f"{self.median:.2f}× ({self.low:.2f}–{self.high:.2f})"


def run(side, count):
    """The median time of `count` updates."""
    times = []
    for number in range(count):
        side.prepare(number)
        start = time.perf_counter()
        side.update()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(sides, rounds, seconds_a_turn=0.1, agree=list):
    """Each side's time in each round. Several processes must `agree` on how many updates make a turn."""
    counts = agree([max(3, round(seconds_a_turn / run(side, 3))) for side in sides])
    times = {side.name: [] for side in sides}
    for _ in range(rounds):
        for side, count in zip(sides, counts, strict=True):
            times[side.name].append(run(side, count))
    return times
