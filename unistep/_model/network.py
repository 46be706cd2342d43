"""A `Model`'s network: how a batch reaches it, and how it runs outside training."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from unistep import _networks
from unistep._batch_weight import BatchWeight, Call
from unistep._batches import as_tensors
from unistep._distributed.communicator import check_communicator
from unistep._distributed.layer_partition import LayerPartition, joined
from unistep._model import with_output
from unistep._model.team import Readers, Team
from unistep._model.with_output import LABEL_KEYS
from unistep._scores import on_host
from unistep._steps.parallel.pipelines import Divided
from unistep._steps.parallel.ranks import Ranks
from unistep._steps.state_lock import StateLock
from unistep._steps.train_one_step import TrainOneStep
from unistep._steps.weighing import Watch, Weigher, analyzer_class
from unistep._steps.with_loss import WithLoss, with_penalties
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep._utils.trees import map_leaves
from unistep.backends import _registry
from unistep.backends._capabilities.loss_ops import Reading
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor

_FORWARD_NAMES = ("construct", "forward", "call")
_FOR_EVALUATION = ("batch_weight", "loss_reduction", "has_aux", "comm")


class Batch(NamedTuple):
    """A batch as the arguments of a step."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def label(self) -> Any:
        if len(self.args) > 1:
            return self.args[1]
        return next((self.kwargs[key] for key in LABEL_KEYS if key in self.kwargs), None)


class Network:
    def __init__(self, network: Any, loss_fn: Any, optimizer: Any, has_metrics: bool, options: dict[str, Any]) -> None:
        if optimizer is None and (unused := [name for name in options if name not in _FOR_EVALUATION]):
            raise InvalidTypeError(f"Model got {unused[0]}=, but with no optimizer it has no step to pass that to.")
        if isinstance(network, WithLoss) and loss_fn is not None:
            raise InvalidValueError("The network is a WithLoss, which has its loss already. Leave loss_fn out.")
        if type(network) is WithLoss:
            network, loss_fn = network.backbone_network, network._given_loss
        if unknown := [name for name in options if name not in inspect.signature(TrainOneStep).parameters]:
            known = ", ".join(list(inspect.signature(TrainOneStep).parameters)[2:])
            raise InvalidTypeError(f"Model has no option {unknown[0]!r}. Those of its step are: {known}.")
        if options.get("sync") is False:
            raise InvalidValueError(
                "sync=False cannot take effect in a Model, whose history and callbacks read every batch's loss. "
                "Leave it out, or call a TrainOneStep in a loop of your own."
            )
        is_custom = isinstance(network, WithLoss)
        if "has_aux" in options and not (is_custom and (options["has_aux"] or not has_metrics)):
            raise InvalidValueError("Model sets has_aux itself: with metrics, the network's output is the aux.")
        self._has_aux: bool = options.pop("has_aux", has_metrics)
        self._needs_label = loss_fn is not None
        self.backend = _backend_of(network, loss_fn, options)
        self.function: WithLoss = network if is_custom else _with_loss(self.backend, network, loss_fn, has_metrics)
        self.step: TrainOneStep | None = None
        if optimizer is None:
            told = options.get("loss_reduction", "auto"), options.get("batch_weight")
            self.weigher = Weigher(self.backend.tensors, self.function, *told)
            self.team = Team(self._ranks_without_step(options.get("comm")))
        else:
            self.step = TrainOneStep(self.function, optimizer, has_aux=self._has_aux, **options)
            self.weigher, self.team = self.step._weigher, Team(self.step._ranks)
        self.lock = StateLock() if self.step is None else self.step._lock
        self.weigher.is_needed = True
        # Evaluation mode can give another loss, so what is remembered of compiled code is kept apart.
        self._evaluation_weigher = copy.copy(self.weigher)
        self._evaluation_weigher.forget()

    def _ranks_without_step(self, given: object) -> Ranks:
        comm = None if given is None else check_communicator("comm", given)
        modules = _networks.modules_of(self.backend, self.function)
        if division := LayerPartition.of(self.backend, modules):
            return Divided().divide(division, *joined(division.comm, comm))
        if comm is None or comm.size == 1:
            return Ranks(comm)
        readers = Readers(comm)
        readers.prepare(self.backend, list(modules.values()), self.weights())
        return readers

    def is_built(self) -> bool:
        if self.step is not None:
            return self.step._objective.is_built()
        return all(map(self.backend.is_built, _networks.modules_of(self.backend, self.function).values()))

    def weights(self) -> list[Tensor]:
        if self.step is not None:
            return self.step.train_weights
        return [info.weight for info in _networks.all_weights(self.backend, self.function)]

    def reader(self, label: str, *, labelled: bool = True) -> Callable[[Any], Batch]:
        """A function that checks a batch, and brings tensors of other frameworks or devices within reach."""
        tensors = self.backend.tensors
        home = next((tensors.describe(weight).device for weight in self.weights()), "")

        def reachable(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return leaf
            if not tensors.owns(leaf):
                return on_host(leaf)
            if home in ("", "cpu") or (info := tensors.describe(leaf)).device != "cpu" or info.sparse:
                return leaf
            return tensors.through_host(leaf, home, info.dtype)

        checked: list[bool] = []

        def read(batch: Any) -> Batch:
            if isinstance(batch, Mapping):
                result = Batch((), map_leaves(reachable, dict(batch)))
            else:
                result = Batch(map_leaves(reachable, tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {})
            if labelled and self._needs_label:
                _require_label(label, batch, result)
            elif labelled and self.is_its_own_loss and not checked:
                _require_fit(label, self.function.backbone_network, result)
                checked.append(True)
            return result

        return read

    @property
    def is_its_own_loss(self) -> bool:
        return isinstance(self.function, with_output.OwnLoss)

    def as_tensors(self, nest: Any) -> Any:
        return as_tensors(self.backend.tensors, nest, self.weights)

    def evaluated(self, batch: Batch) -> tuple[float, Any, BatchWeight]:
        """A batch's loss, its output for the metrics, and its weight. It is called inside `evaluating`."""
        weigher, call = self._evaluation_weigher, Call(*batch)
        told = None if weigher.reads else weigher.told(call)
        loss, output, reading = self._forward(batch)
        # On several ranks a forward pass may need them all.
        again = functools.partial(self._read_eagerly, batch) if not self._passes_communicate else None
        return float(np.asarray(on_host(loss)).item()), output, told or weigher.weigh(call, reading, again)

    @functools.cached_property
    def _passes_communicate(self) -> bool:
        return isinstance(self.team.ranks, Divided) or any(map(self.backend.tensors.sharding.shard, self.weights()))

    def _read_eagerly(self, batch: Batch) -> Reading | None:
        if (reader := analyzer_class(self.backend)) is None:
            return None
        with reader.uncompiled():
            return self._forward(batch)[2]

    def _forward(self, batch: Batch) -> tuple[Any, Any, Reading | None]:
        args, kwargs = self.as_tensors(tuple(batch))
        forward, watch = functools.partial(self.function, *args, **kwargs), Watch(self.backend)
        if self.step is not None and self.backend.has_penalties and (reached := self.step._objective.used.trained):
            forward = functools.partial(with_penalties, self.backend, reached, forward)  # As in training.
        result = (watch.around(forward, (args, kwargs), self.weights) if self.weigher.reads else forward)()
        if not self.backend.has_autodiff and isinstance(result, tuple):
            result = result[0]
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidTypeError(f"For the metrics, the result must be (loss, output), not {type_name(result)}.")
        loss, output = result if self._has_aux else (result, None)
        if isinstance(loss, float):
            return loss, output, None
        _networks.check_loss(self.backend, loss)
        return loss, output, watch.reading(loss)

    def averaged(self, wanted: bool = True) -> contextlib.AbstractContextManager[None]:
        """A context in which the weights hold the step's average, or else the optimizer's, if there is one."""
        step = self.step
        if step is not None and not wanted:
            step._refuse_while_averaged("averaged=False cannot take effect")
        if step is None or not wanted or not step.optimizer.step_count:
            return contextlib.nullcontext()
        if step._averaged or getattr(step.optimizer, "_averaged", False):
            return contextlib.nullcontext()
        if step._ema is not None:
            return step.averaged_weights()
        context: contextlib.AbstractContextManager[None]
        context = getattr(step.optimizer, "averaged_weights", contextlib.nullcontext)()
        return context

    @contextlib.contextmanager
    def evaluating(self, averaged: bool) -> Iterator[Callable[..., Any]]:
        """Yields what to call in the backbone's place."""
        function, backend = self.function, self.backend
        with self.averaged(averaged), contextlib.ExitStack() as stack:
            root = called = _networks.root(function)
            for module in _networks.modules_of(backend, function).values():
                stand_in = stack.enter_context(backend.predicting(module))
                called = stand_in if module is root else called
            stack.callback(setattr, function, "_stand_in", function._stand_in)
            function._stand_in = None if called is root else called
            yield called if function.backbone_network is root else function.backbone_network  # type: ignore[misc]


def host_copy(nest: Any) -> Any:
    """With NumPy arrays for its tensors, which nothing else can write to."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else on_host(leaf), nest)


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


def _with_loss(backend: Backend, network: Any, loss_fn: Any, gives_output: bool) -> WithLoss:
    if loss_fn is None:
        own = with_output.OwnLoss if backend.has_autodiff else with_output.OwnLossAndGradients
        return own(network, gives_output)
    kind = with_output.WithOutput if backend.has_autodiff else with_output.WithOutputAndGradients
    return kind(network, loss_fn, gives_output)


def forward_of(network: Any) -> Any:
    return next((found for name in _FORWARD_NAMES if callable(found := getattr(network, name, None))), network)


def _require_fit(label: str, network: Any, batch: Batch) -> None:
    """A forgotten loss_fn would otherwise show as the framework's complaint about a spare argument."""
    try:
        inspect.signature(forward_of(network)).bind_partial(*batch.args, **batch.kwargs)
    except ValueError:
        return  # It has no signature.
    except TypeError as error:
        raise InvalidTypeError(
            f"This Model has no loss_fn, so its network must take a whole batch of {label} and return the loss. "
            f"It cannot take this one ({error}). Pass loss_fn."
        ) from None


def _require_label(label: str, given: Any, batch: Batch) -> None:
    if isinstance(given, Mapping):
        if sum(key in given for key in LABEL_KEYS) != 1 or len(given) < 2:
            raise InvalidValueError(
                f"A batch of {label} has the keys {list(given)}. For loss_fn it needs either 'label' or 'labels', "
                "beside the network's inputs. Rename that entry, or give batches of (data, label)."
            )
    elif len(batch.args) < 2:
        length = f" of length {len(given)}" if isinstance(given, tuple | list) else ""
        raise InvalidTypeError(
            f"A batch of {label} must be (data, label) or a dict, not a {type_name(given)}{length}. "
            "To use all of the data as one batch, pass [(data, label)]."
        )
