"""`Objective`, a loss to differentiate with its models and weights; and `WithGrad`, which is its public face."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import is_
from typing import Any, NamedTuple, TypeAlias

from unistep import _networks
from unistep._batches import as_tensors, may_hold_arrays, pack_masks, unpack_masks
from unistep._checkpoint.model import ModelTensors
from unistep._networks import adapters_unmerged
from unistep._steps import pretrained, with_loss
from unistep._steps.used_models import UsedModels
from unistep._steps.weighing import LossProbe, analyzer_class
from unistep._steps.with_loss import WEIGHT_PENALTIES, WithLoss, with_penalties
from unistep._tracing.program import HALF_TYPES
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep._utils.random_state import RandomGenerators
from unistep._utils.trees import map_leaves
from unistep.backends import _registry
from unistep.backends._capabilities.loss_ops import LossStructure
from unistep.backends._interface.backend import (
    EMPTY_SNAPSHOT,
    Backend,
    BufferSnapshot,
    Caster,
    Gradients,
    Module,
    Problem,
    WeightInfo,
)
from unistep.backends._interface.tensor_info import ITEM_SIZE, Tensor
from unistep.backends._libraries import joined_snapshots

# A loss scale, or a function that is asked for one between the passes. In a graph, a tensor stands for the number.
ScaleOrCallback: TypeAlias = float | Callable[[LossStructure | None], float]
# The loss, the aux, the gradients, their weights, and how the loss reduces its batch if that was asked for.
Differentiated: TypeAlias = tuple[Tensor, Any, Gradients, list[Tensor], LossStructure | None]
_NO_CHANGE: AbstractContextManager[None] = contextlib.nullcontext()


class WithGrad:
    """Computes the gradients of a loss, in the order of `train_weights`, and changes no weight.

    The gradient of an unused or frozen weight is None.

    Args:
        network: With `loss_fn`, the backbone of a `WithLoss`. Without, anything that returns a scalar loss.
        loss_fn: A function of `(output, label)`, or a Keras loss.
        optimizer: Unused. TensorLayerX's signature has it.
        train_weights: A list, a generator or a dict by name. By default, the network's trainable weights.
        wrt: Positions of the call's arguments to differentiate by, instead of the weights.
        has_aux: Whether the loss function returns `(loss, aux)`.
        training: Run the network in training mode. False leaves its mode alone.
    """

    def __init__(
        self,
        network: Any,
        loss_fn: Callable[..., Any] | None = None,
        optimizer: object = None,
        *,
        train_weights: Any = None,
        wrt: int | Iterable[int] | None = None,
        has_aux: bool = False,
        training: bool = True,
    ) -> None:
        given = [] if wrt is None else list(wrt) if isinstance(wrt, Iterable) else [wrt]
        positions = [checks.integer("wrt", index, at_least=-sys.maxsize) for index in given]
        if wrt is not None and not positions:
            raise InvalidValueError("wrt is empty. Give the positions of the inputs, such as (0,), or None.")
        if positions and train_weights is not None:
            raise InvalidValueError(
                "wrt differentiates inputs instead of weights. Pass wrt or train_weights, not both."
            )
        function = network if loss_fn is None else WithLoss(network, loss_fn)
        self._objective = Objective("network", function, train_weights, has_aux, training, positions)

    @property
    def train_weights(self) -> list[Tensor]:
        """The weights that the gradients belong to."""
        return self._objective.weights()

    def __call__(self, *args: Any, **kwargs: Any) -> Gradients:
        return self.value_and_grad(*args, **kwargs)[1]

    def value_and_grad(self, *args: Any, **kwargs: Any) -> tuple[Any, Gradients]:
        """Return `(loss, grads)`, or `((loss, aux), grads)`. The loss is the framework's scalar, detached."""
        objective = self._objective
        objective.refresh((*args, *kwargs.values()))
        loss, aux, grads, _, _ = objective.differentiate(args, kwargs)
        return ((loss, aux) if objective.has_aux else loss), grads


class _Held(NamedTuple):
    """The networks that a function holds."""

    root: Any  # The main one, whose mode a step sets.
    modules: dict[str, Module]  # By the prefix of their weights' names.
    # The function's attributes, if these modules are all that it trains for as long as those stay the same objects.
    attributes: tuple[Any, ...] | None


class _Analyzed(Exception):  # noqa: N818
    """Ends a forward pass that was run only to learn its loss's structure."""


class Objective:
    """`function` gives the loss. It is differentiated by its weights, or by its arguments at the positions `wrt`."""

    def __init__(
        self,
        label: str,
        function: Any,
        train_weights: Any,
        has_aux: bool,
        training: bool,
        wrt: Sequence[int] = (),
        precision: str | None = None,
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise InvalidTypeError(f"{label} must be a WithLoss, a model or a function, not {type_name(function)}.")
        self.function, self._wrt = function, wrt
        self.has_aux, self._training = checks.flag("has_aux", has_aux), checks.flag("training", training)
        self.precision = checks.one_of("precision", precision, (None, "bfloat16", "float16"))
        self.bucket_views: Mapping[int, Tensor] | None = None  # See `Strategy`.
        self.has_fixed_weights = train_weights is not None
        self._is_pretrained = not wrt and pretrained.model_in(function) is not None
        self._is_with_loss = type(function).__call__ is WithLoss.__call__
        self._held = _Held(_networks.root(function), {}, None)  # As of the last `_look_up`.
        self._given: dict[int, WeightInfo] = {}
        hints = _networks.backend_hints(label, function)
        if train_weights is None:
            backend = _registry.resolve(hints)
        else:
            infos = _networks.listed_infos("train_weights", train_weights)
            backend = _networks.backend_of_weights([info.weight for info in infos], hints)
            for info in infos:
                self._given.setdefault(backend.tensors.identity(info.weight), info)
        self._has_backend = False  # A plain function with `wrt` has none until its first call.
        if backend is not None:
            self._use(backend)
        if wrt:
            return
        if backend is None or not (self._given or self.modules() or self.weights()):
            raise InvalidValueError(
                f"{label} holds no model that unistep can see, so there are no trainable weights. Pass train_weights."
            )
        if self.is_built() and not self.weights():
            raise InvalidValueError(_networks.NO_WEIGHTS)
        with self._mixed_precision():
            pass  # An unavailable precision raises now, rather than at the first batch.

    # Models and weights.

    def is_built(self) -> bool:
        """Whether the first forward pass will add no weights."""
        return self.has_fixed_weights or all(map(self.backend.is_built, self.modules().values()))

    def weights(self) -> list[Tensor]:
        """The weights to train. By default, a weight counts from when it is made or unfrozen until it is frozen."""
        if self.has_fixed_weights:
            return [info.weight for info in self._given.values()]
        if not self._has_backend:
            return []
        if (held := self._look_up()).attributes is None:
            return _networks.trainable(self.backend, self.function)
        lists = [*filter(None, map(self.backend.trainable, held.modules.values()))]
        identity = self.backend.tensors.identity
        return lists[0] if len(lists) == 1 else list({identity(w): w for each in lists for w in each}.values())

    def describe_weights(self) -> list[WeightInfo]:
        """Those of `train_weights`, or else all of the model's, frozen or not."""
        infos = _networks.all_weights(self.backend, self.function)
        if not self.has_fixed_weights:
            return infos
        known = {self.backend.tensors.identity(info.weight): info for info in infos}
        return self.used.with_layers(
            known[key]._replace(name=given.name or known[key].name, weight=given.weight) if key in known else given
            for key, given in self._given.items()
        )

    def modules(self) -> dict[str, Module]:
        """The networks that the function holds, and those that it only uses but whose weights train."""
        return self._look_up().modules | self.used.trained

    def used_modules(self) -> dict[str, Module]:
        """`modules`, and the models that the function only runs, such as a teacher."""
        return self.modules() | self.used.others

    def model_tensors(self) -> ModelTensors:
        return self.used.model_tensors()

    @property
    def models_digest(self) -> float:
        return self.used.digest

    def running_statistics(self) -> list[Tensor]:
        """The buffers that a forward pass moves, such as BatchNorm's averages, each once."""
        backend = self.backend
        found = (tensor for module in self.used_modules().values() for tensor in backend.running_statistics(module))
        return list({backend.tensors.identity(tensor): tensor for tensor in found}.values())

    def uses_float16(self) -> bool:
        backend = self.backend
        return (
            self.precision == "float16"
            or any(map(backend.computes_in_float16, self.modules().values()))
            or any(backend.tensors.describe(weight).dtype == "float16" for weight in self.weights())
        )

    def refresh(self, arguments: Sequence[Any]) -> None:
        """Before `differentiate`, for a caller that updates nothing."""
        if self._has_backend:
            self._look_up()
        if self.has_fixed_weights:
            self.used.refresh(arguments)

    def prepared(self, arguments: Sequence[Any] | None = None) -> AbstractContextManager[None]:
        """Look for the models that a step uses with these arguments. Returns a context for its passes and its update.

        In that, a model that folds adapters into its weights in evaluation mode has them unfolded.
        """
        root = self._look_up().root
        if arguments is not None:
            self.used.refresh(arguments)
        return (
            adapters_unmerged(self.backend, [root])
            if self._training and not self.backend.is_training(root)
            else _NO_CHANGE
        )

    def snapshot_buffers(self) -> BufferSnapshot:
        """A snapshot of the buffers of the models, as they were last looked up, to undo what a forward pass does."""
        parts = {}
        for prefix, module in (self._held.modules | self.used.trained | self.used.others).items():
            if (part := self.backend.snapshot_buffers(module)) is not EMPTY_SNAPSHOT:
                parts[prefix] = part
        if parts.keys() <= {""}:
            return parts.get("", EMPTY_SNAPSHOT)
        return joined_snapshots(
            list(parts.values()),
            lambda: {prefix + name: value for prefix, part in parts.items() for name, value in part.values.items()},
        )

    # The passes.

    def differentiate(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_scale: ScaleOrCallback = 1.0,
        weight_penalties: bool = True,
        compiled: Callable[..., Any] | None = None,
        analyzes: bool = False,
    ) -> Differentiated:
        """One forward pass and one backward pass. The gradients carry `loss_scale`, and the loss does not.

        `compiled` is called in place of `bare_function`. With `analyzes`, the result has the loss's structure.
        """
        if self._wrt and any(not -len(args) <= index < len(args) for index in self._wrt):
            raise InvalidValueError(f"wrt={tuple(self._wrt)}, but the call has {len(args)} positional arguments.")
        if not self._has_backend:
            self._use(_registry.backend_of(f"Argument {self._wrt[0]}", args[self._wrt[0]]))
        self.backend.tensors.require_eager()
        if self._is_pretrained and len(args) == 1 and isinstance(args[0], Mapping):
            kwargs, args = {**args[0], **kwargs}, []
        if may_hold_arrays(args, kwargs):
            args, kwargs = as_tensors(self.backend.tensors, (args, kwargs), self.weights)
        return self.finished(self.run(args, kwargs, loss_scale, weight_penalties, compiled, analyzes))

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_scale: Any,
        weight_penalties: bool,
        compiled: Callable[..., Any] | None = None,
        analyzes: bool = False,
    ) -> Differentiated:
        """The part of `differentiate` that a graph can hold. `finished` must follow it."""
        backend, inputs = self.backend, self._inputs(args) if self._wrt else []
        probe = LossProbe(backend) if analyzes and compiled is None else None
        weights: list[Tensor] = []

        def split(output: Any) -> tuple[Tensor, Any]:
            is_bare = not self.has_aux and backend.tensors.is_plain_scalar(output)
            loss, aux = (output, None) if is_bare else self._split(output)
            structure = probe.structure(loss) if probe else None
            scale = loss_scale(structure) if callable(loss_scale) else loss_scale
            is_unscaled = isinstance(scale, int | float) and scale == 1
            return loss if is_unscaled else self._scaled(loss, scale), (loss, aux, structure)

        def current_weights() -> list[Tensor]:
            weights[:] = self.weights()
            return weights

        token = WEIGHT_PENALTIES.set(weight_penalties)
        try:
            is_in_mode = not self._training or backend.is_training(self._held.root)
            if is_in_mode and not (self.precision or backend.has_penalties or inputs or probe):  # Nothing to set up.
                function = compiled or (self.function.forward if self._is_with_loss else self.function)
                forward: Callable[..., Any] = functools.partial(function, *args, **kwargs)
                found = backend.differentiate(Problem(forward, split, (), current_weights, self.bucket_views))
            else:
                with self._training_mode() as function, self._mixed_precision() as cast:
                    forward = functools.partial(self._forward, compiled or function, args, kwargs)
                    forward = cast(probe.wrap(forward, (args, kwargs), self.weights) if probe else forward)
                    problem = Problem(forward, split, inputs, current_weights, self.bucket_views)
                    found = backend.differentiate(problem)
        finally:
            WEIGHT_PENALTIES.reset(token)
        _, (loss, aux, structure), grads = found
        if not grads:
            raise InvalidValueError(_networks.NO_WEIGHTS)
        if grads[0] is None:
            _networks.check_dependence(grads, "input" if inputs else "weight")
        return loss, aux, grads, weights, structure

    def finished(self, result: Differentiated) -> Differentiated:
        """With the loss as a detached scalar, and the aux detached."""
        loss, aux, grads, weights, structure = result
        tensors = self.backend.tensors
        loss = tensors.snapshot(loss) if self.backend.is_trainable(loss) else tensors.detach(loss)
        loss = tensors.library.reshape(loss, ()) if len(loss.shape) else loss
        aux = None if aux is None else unpack_masks(map_leaves(self._detached, aux))
        return loss, aux, grads, weights, structure

    def build(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Make the model's weights by a training pass, which also reaches the layers that an evaluation skips."""
        self._look_up()
        buffers = self.snapshot_buffers()
        try:
            self.differentiate(args, kwargs)
        finally:
            buffers.undo()

    def analyze_eagerly(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weight_penalties: bool, undo: contextlib.ExitStack
    ) -> LossStructure | None:
        """The loss's structure, from an uncompiled forward pass. That has left no trace once `undo` has closed."""
        if (analyzer := analyzer_class(self.backend)) is None:
            return None

        def stop(structure: LossStructure | None) -> float:
            raise _Analyzed(structure)

        undo.callback(self.snapshot_buffers().undo)
        try:
            with RandomGenerators(self.backend.random_sources(self.modules())).fork(), analyzer.uncompiled():
                return self.differentiate(args, kwargs, stop, weight_penalties, analyzes=True)[-1]
        except _Analyzed as analyzed:
            structure: LossStructure | None = analyzed.args[0]
            return structure

    @property
    def bare_function(self) -> Any:
        """The user's code alone, for a compiler that would stumble over what `WithLoss` does around it."""
        return self.function.forward if self._is_with_loss else self.function

    @contextlib.contextmanager
    def bare_forward(self) -> Iterator[tuple[Callable[..., Any], Caster]]:
        """`bare_function` in its mode, and the wrapper that makes it run in its precision."""
        with self._training_mode(), self._mixed_precision() as cast:
            yield self.bare_function, cast

    def _use(self, backend: Backend) -> None:
        self.backend, self._has_backend = backend, True
        if isinstance(self.function, WithLoss):
            with_loss.adopt_backend(self.function, backend)
        self.used = UsedModels(backend, self.function, self._given.values())
        self._look_up()

    def _look_up(self) -> _Held:
        """Bring `_held` up to date. Most functions hold a fixed set of networks, and then this only compares."""
        function, seen = self.function, self._held.attributes
        attributes = tuple(vars(function).values()) if isinstance(function, WithLoss) else ()
        if seen is None or len(seen) != len(attributes) or not all(map(is_, seen, attributes)):
            is_fixed = with_loss.has_fixed_networks(self.backend, function)
            modules = _networks.modules_of(self.backend, function)
            self._held = _Held(_networks.root(function), modules, attributes if is_fixed else None)
        return self._held

    def _mixed_precision(self) -> AbstractContextManager[Caster]:
        if self.precision is None:
            return contextlib.nullcontext(lambda forward: forward)
        first = next(map(self.backend.tensors.describe, self.weights()), None)
        if first is not None and first.dtype in ("float64", "complex128"):
            raise InvalidValueError(f"No autocast narrows {first.dtype} weights, so precision cannot take effect.")
        networks = [module for prefix, module in self.modules().items() if prefix != "loss_fn."]
        return self.backend.mixed_precision(self.precision, networks, first.device if first else "")

    @contextlib.contextmanager
    def _training_mode(self) -> Iterator[Callable[..., Any]]:
        """Yields what to call. It must last through the backward pass, in which checkpointed layers run again."""
        function, backend, root = self.function, self.backend, self._held.root
        if not self._training or backend.is_training(root) or not backend.is_module(root):
            yield function
            return
        with backend.training(root) as called:
            if isinstance(function, WithLoss):
                with with_loss.calling_instead(function, called):
                    yield function
            else:
                yield called if function is root else function

    def _forward(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *stand_ins: Tensor) -> Any:
        """Call `function` with stand-ins for the arguments at `wrt`, and add the penalties that it does not add."""
        given = list(args)
        for index, stand_in in zip(self._wrt, stand_ins, strict=True):
            given[index] = stand_in
        adds_its_own = isinstance(function, WithLoss)
        if not self.backend.has_penalties or (adds_its_own and not self.used.trained):
            return function(*given, **kwargs)
        modules = self.used.trained if adds_its_own else self.modules()
        return with_penalties(self.backend, modules, lambda: function(*given, **kwargs))

    def _inputs(self, args: Sequence[Any]) -> list[Tensor]:
        """The arguments that `wrt` names."""
        for index in self._wrt:
            label = f"Argument {index}, which wrt names,"
            _registry.require_tensor(self.backend, label, args[index])
            if (dtype := self.backend.tensors.describe(args[index]).dtype) not in ITEM_SIZE:
                raise InvalidTypeError(f"{label} has type {dtype}. Only floating-point inputs have gradients.")
        if len({index % len(args) for index in self._wrt}) != len(self._wrt):
            raise InvalidValueError(f"wrt={tuple(self._wrt)} names an argument twice.")
        return [args[index] for index in self._wrt]

    def _split(self, output: Any) -> tuple[Tensor, Any]:
        """The function's output as a loss that has been checked, and its aux."""
        if self._is_pretrained or isinstance(output, Mapping):
            output = pretrained.loss_of(output, self.has_aux)
        if self.has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            length = f" of length {len(output)}" if isinstance(output, tuple | list) else ""
            raise InvalidTypeError(
                f"With has_aux=True the result must be (loss, aux), not a {type_name(output)}{length}."
            )
        loss, aux = output if self.has_aux else (output, None)
        _networks.check_loss(self.backend, loss)
        return loss, None if aux is None else pack_masks(aux)

    def _scaled(self, loss: Tensor, scale: Any) -> Tensor:
        """In float32 at least, since a float16 loss times its scale could overflow."""
        tensors = self.backend.tensors
        if (dtype := tensors.describe(loss).dtype) in HALF_TYPES:
            loss, dtype = tensors.cast(loss, "float32"), "float32"
        return loss * (scale if isinstance(scale, int | float) else tensors.cast(scale, dtype))

    def _detached(self, leaf: Any) -> Any:
        tensors = self.backend.tensors
        if not tensors.owns(leaf):
            return leaf
        # A weight would go on changing after it has been returned.
        return tensors.snapshot(leaf) if self.backend.is_trainable(leaf) else tensors.detach(leaf)
