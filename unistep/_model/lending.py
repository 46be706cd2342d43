"""A rank without data borrows a batch where it must call the network, such as to make its weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unistep._model.feed import NO_BATCH
from unistep._model.network import Network, host_copy


def any_batch(network: Network, own: Any) -> Any:
    """This rank's batch, or else that of the first rank with one, if there is any. All ranks call it."""
    team, label = network.team, "the loan of a first batch"
    have = team.gather(label, own is not NO_BATCH)
    if all(have) or not any(have):
        return own
    lender, lent = have.index(True), None
    if team.comm.rank == lender:
        lent = host_copy(dict(own) if isinstance(own, Mapping) else own)
    lent = team.comm._wire.broadcast(label, lent, lender)
    return lent if own is NO_BATCH else own


def build(network: Network, label: str, batch: Any) -> None:
    """A training pass makes every weight, even of layers that an evaluation goes round."""
    assert network.step is not None
    objective = network.step._objective
    statistics = objective.snapshot_buffers()
    try:
        objective.differentiate(*network.reader(label)(batch))
    finally:
        statistics.undo()
