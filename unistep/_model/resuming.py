"""Takes up a stopped run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unistep._model import lending
from unistep._model.feed import NO_BATCH, Feed
from unistep._model.generators import Generators
from unistep._model.progress import Saved
from unistep._model.replay import replay
from unistep._model.run import Callback
from unistep._steps.state import StepReport
from unistep._utils.errors import warn
from unistep._utils.signals import DeferSignals

if TYPE_CHECKING:
    from unistep._model.model import Model


def take_up(
    model: Model,
    saved: Saved,
    path: Path | None,
    feed: Feed,
    callbacks: dict[str, Callback],
    generators: Generators,
    say: Callable[[str], None],
) -> Iterator[Any] | None:
    """Load the run from `path`, unless it is the model's own. Gives the remaining batches of an open pass.

    The generators are left as they were. `progress.random` says what the loop must set them to.
    """
    progress, network, is_loaded = saved.progress, model._network, False
    is_built = path is None or all(network.team.gather("a resume", network.is_built()))

    def load(batch: Any = NO_BATCH) -> None:
        nonlocal is_loaded
        if is_loaded:
            return
        if not is_built and (batch := lending.any_batch(network, batch)) is not NO_BATCH:
            lending.build(network, feed.label, batch)
            generators.find()
        with DeferSignals(), generators.set_to({}):
            if path is not None:
                model.step.load(path)
                model.step._last = StepReport(*progress.last) if progress.last else None
                progress.random = generators.read() | (progress.random or {})
            model._progress, model._callbacks, model._generators, is_loaded = progress, callbacks, generators, True
            for key in callbacks.keys() & saved.callbacks.keys():
                callbacks[key].load_state_dict(saved.callbacks[key])
            if saved.tally is None:
                model._tally.reset()
            elif path is not None:
                model._tally.load_state(saved.tally)
            model._not_loaded = None

    if saved.change:
        warn(saved.change)
    if is_built:
        load()
    # Between passes there is nothing to skip, but a new loader may have a generator of its own to catch up.
    is_known = bool(progress.fingerprints) and progress.fingerprints[-1] is not None
    is_new = path is not None and not feed.is_one_shot and is_known
    with generators.set_to({}):
        if progress.pass_is_open or is_new:
            return replay(feed, progress, generators, load, say)
        if not is_loaded:
            load(feed.peek())
    return None
