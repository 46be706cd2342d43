"""The network and loss of a `Model`, with its step if it has one.

`Network` gives the other parts one interface whether or not there is an optimizer: the lock, the process groups, the
weights, and a forward pass outside training.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from unistep import _networks
from unistep._batch_weight import BatchWeight, Call
from unistep._batches import as_tensors
from unistep._distributed.process_group import ProcessGroup
from unistep._distributed.strategies.select import evaluation_strategy
from unistep._model.batches import (
    Batch,
    ReturnsOwnLoss,
    as_batch,
    check_label,
    check_signature,
    host_copy,
    wrap_with_loss,
)
from unistep._model.data import NO_BATCH, RawBatch
from unistep._model.signals import RankSignals
from unistep._steps.state import StepState
from unistep._steps.state_lock import StateLock, at_rest
from unistep._steps.train_one_step import TrainOneStep, state_of
from unistep._steps.weighing import LossProbe, Weigher, analyzer_class
from unistep._steps.with_loss import WithLoss, given_loss, with_penalties
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep._utils.random_state import RandomGenerators, RandomSource
from unistep.backends import _registry
from unistep.backends._capabilities.loss_ops import LossStructure
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor
from unistep.backends._registry import to_host

_OPTIONS_WITHOUT_STEP = ("batch_weight", "loss_reduction", "has_aux", "comm")
_DUMMY = "the exchange of a dummy batch"


class Network:
    def __init__(self, network: Any, loss_fn: Any, optimizer: Any, has_metrics: bool, options: dict[str, Any]) -> None:
        if isinstance(network, WithLoss) and loss_fn is not None:
            raise InvalidValueError("The network is a WithLoss, which has its loss already. Leave loss_fn out.")
        if type(network) is WithLoss:
            network, loss_fn = network.backbone_network, given_loss(network)
        is_custom = isinstance(network, WithLoss)
        _check_options(options, optimizer is not None, is_custom, has_metrics)
        self._has_aux: bool = options.pop("has_aux", has_metrics)
        self._needs_label = loss_fn is not None
        self.backend = backend = _backend_of(network, loss_fn, options)
        self.with_loss: WithLoss = network if is_custom else wrap_with_loss(backend, network, loss_fn, has_metrics)
        self.step: TrainOneStep | None = None
        if optimizer is None:
            reduction, batch_weight = options.get("loss_reduction", "auto"), options.get("batch_weight")
            self.lock, self.weigher = StateLock(), Weigher(backend.tensors, self.with_loss, reduction, batch_weight)
            modules = _networks.modules_of(backend, self.with_loss)
            self.strategy = evaluation_strategy(backend, modules, self.weights(), options.get("comm"))
        else:
            self.step = TrainOneStep(self.with_loss, optimizer, has_aux=self._has_aux, **options)
            state = self.step_state
            self.lock, self.weigher, self.strategy = state.lock, state.weigher, state.strategy
        self.signals = RankSignals(self.group)
        self.weigher.is_needed = True  # An epoch's loss combines batches, even where the step does not.
        self._eval_weigher = self.weigher.copy()  # Evaluation mode can give another loss, so it has its own cache.

    @property
    def group(self) -> ProcessGroup:
        """All the ranks that run this model."""
        return self.strategy.group

    @property
    def data_group(self) -> ProcessGroup:
        """One rank for each shard of the data. It is smaller than `group` if ranks split the layers."""
        return self.strategy.data_group

    @property
    def step_state(self) -> StepState:
        return state_of(self.require_step())

    def require_step(self) -> TrainOneStep:
        if self.step is None:
            raise UnsupportedError("This Model has no optimizer, so it cannot train. Pass one, such as AdamW().")
        return self.step

    @property
    def returns_own_loss(self) -> bool:
        return isinstance(self.with_loss, ReturnsOwnLoss)

    def is_built(self) -> bool:
        if self.step is not None:
            return self.step_state.objective.is_built()
        return all(map(self.backend.is_built, _networks.modules_of(self.backend, self.with_loss).values()))

    def weights(self) -> list[Tensor]:
        if self.step is not None:
            return self.step.train_weights
        return [info.weight for info in _networks.all_weights(self.backend, self.with_loss)]

    def random_generators(self, others: Mapping[str, RandomSource]) -> RandomGenerators:
        """Every generator that training can draw from, given the `others` outside the model."""
        return RandomGenerators({**others, **self.backend.random_sources(self.step_state.objective.used_modules())})

    def between_calls(self, what: str) -> contextlib.AbstractContextManager[None]:
        """The context for a save or a load, which waits until no call is under way."""
        return at_rest(what, self.lock) if self.step is None else self.step_state.between_calls(what)

    # Batches

    def next_batch(self, batches: Iterator[RawBatch]) -> RawBatch:
        with self.signals.around_loader():
            return next(batches, NO_BATCH)

    def converter(self, name: str, *, labelled: bool = True) -> Callable[[RawBatch], Batch]:
        """A function that converts and checks the batches of the dataset called `name`."""
        tensors, is_first = self.backend.tensors, True
        device = next((tensors.describe(weight).device for weight in self.weights()), "")

        def convert(raw: RawBatch) -> Batch:
            nonlocal is_first
            batch = as_batch(raw, tensors, device)
            if labelled and self._needs_label:
                check_label(name, raw, batch)
            elif labelled and is_first and self.returns_own_loss:
                check_signature(name, self.with_loss.backbone_network, batch)
            is_first = False
            return batch

        return convert

    def as_tensors(self, tree: Any) -> Any:
        return as_tensors(self.backend.tensors, tree, self.weights)

    def own_or_dummy(self, own: RawBatch) -> RawBatch:
        """This rank's batch or, if it has none, a copy of the lowest rank's that has one. All ranks call it."""
        has_batch = self.group.all_gather_object(_DUMMY, own is not NO_BATCH)
        if all(has_batch) or not any(has_batch):
            return own
        root = has_batch.index(True)
        sent = host_copy(dict(own) if isinstance(own, Mapping) else own) if self.group.rank == root else None
        dummy = self.group.broadcast_object(_DUMMY, sent, root)
        return dummy if own is NO_BATCH else own

    def build(self, name: str, batch: RawBatch) -> None:
        """Make a lazy network's weights. It takes a training pass, since an evaluation can skip layers."""
        self.step_state.objective.build(*self.converter(name)(batch))

    # Evaluation

    def averaged(self, wanted: bool) -> contextlib.AbstractContextManager[None]:
        """A context in which the weights hold the step's EMA, or else the optimizer's average, if there is one."""
        return contextlib.nullcontext() if self.step is None else self.step_state.evaluation_weights(wanted)

    def eval_batch(self, batch: Batch) -> tuple[float, Any, BatchWeight]:
        """In evaluation mode: a batch's loss, its output for the metrics, and its weight in the mean."""
        weigher, call = self._eval_weigher, Call(*batch)
        weight = None if weigher.needs_structure else weigher.from_arguments(call)
        loss, output, structure = self._forward(batch)
        # One rank cannot repeat a forward pass that needs them all.
        retry = None if self._forward_communicates else functools.partial(self._analyze_eagerly, batch)
        return float(np.asarray(to_host(loss)).item()), output, weight or weigher.weigh(call, structure, retry)

    @functools.cached_property
    def _forward_communicates(self) -> bool:
        return self.strategy.splits_layers or any(map(self.backend.tensors.sharding.shard, self.weights()))

    def _analyze_eagerly(self, batch: Batch) -> LossStructure | None:
        if (analyzer := analyzer_class(self.backend)) is None:
            return None
        with analyzer.uncompiled():
            return self._forward(batch)[2]

    def _forward(self, batch: Batch) -> tuple[Any, Any, LossStructure | None]:
        backend, (args, kwargs) = self.backend, self.as_tensors(tuple(batch))
        forward, probe = functools.partial(self.with_loss, *args, **kwargs), LossProbe(backend)
        if self.step is not None and backend.has_penalties and (modules := self.step_state.objective.used.trained):
            forward = functools.partial(with_penalties, backend, modules, forward)  # As in training.
        result = (probe.wrap(forward, (args, kwargs), self.weights) if self.weigher.needs_structure else forward)()
        if not backend.has_autodiff and isinstance(result, tuple):
            result = result[0]
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidTypeError(f"For the metrics, the result must be (loss, output), not {type_name(result)}.")
        loss, output = result if self._has_aux else (result, None)
        if isinstance(loss, float):
            return loss, output, None
        _networks.check_loss(backend, loss)
        return loss, output, probe.structure(loss)


def _check_options(options: Mapping[str, Any], has_optimizer: bool, is_custom: bool, has_metrics: bool) -> None:
    if not has_optimizer and (unused := [name for name in options if name not in _OPTIONS_WITHOUT_STEP]):
        raise InvalidTypeError(f"Model got {unused[0]}=, but with no optimizer it has no step to pass that to.")
    known = list(inspect.signature(TrainOneStep).parameters)
    if unknown := [name for name in options if name not in known]:
        raise InvalidTypeError(f"Model has no option {unknown[0]!r}. Those of its step are: {', '.join(known[2:])}.")
    if options.get("sync") is False:
        raise InvalidValueError(
            "sync=False cannot take effect in a Model, whose history and callbacks read every batch's loss. "
            "Leave it out, or call a TrainOneStep in a loop of your own."
        )
    if "has_aux" in options and not (is_custom and (options["has_aux"] or not has_metrics)):
        raise InvalidValueError("Model sets has_aux itself: with metrics, the network's output is the aux.")


def _backend_of(network: Any, loss_fn: Any, options: dict[str, Any]) -> Backend:
    hints = [*_networks.backend_hints("The network", network), ("loss_fn", loss_fn)]
    if (backend := _registry.resolve(hints)) is not None:
        return backend
    if options.get("train_weights") is None:
        raise InvalidTypeError(
            f"The network must be a model of one of the backends, not {type_name(network)}. "
            "A plain function needs train_weights."
        )
    if isinstance(options["train_weights"], Iterator):
        options["train_weights"] = list(options["train_weights"])
    return _networks.backend_of_weights(_networks.listed_weights("train_weights", options["train_weights"])[1])
