"""A loss to differentiate: the part that `WithGrad` and `TrainOneStep` share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from unistep import _networks
from unistep._steps import masks, pretrained, weighing
from unistep._steps.inputs import as_tensors, may_hold_arrays
from unistep._steps.used_models import UsedModels
from unistep._steps.with_loss import WEIGHT_PENALTIES, WithLoss, with_penalties
from unistep._tracing.program import HALF_TYPES
from unistep._utils import checks
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep._utils.trees import map_leaves
from unistep.backends import _registry
from unistep.backends._capabilities.loss_ops import Reading
from unistep.backends._folding import unfolded
from unistep.backends._interface.backend import (
    EMPTY_SNAPSHOT,
    Backend,
    BufferSnapshot,
    Caster,
    Gradients,
    LazyMapping,
    Module,
    Problem,
    WeightInfo,
)
from unistep.backends._interface.tensors import ITEM_SIZE, Tensor

_NO_CAST: AbstractContextManager[Caster] = contextlib.nullcontext(lambda forward: forward)


class Differentiated(NamedTuple):
    loss: Tensor
    aux: Any
    grads: Gradients
    weights: list[Tensor]
    reading: Reading | None = None


class _Read(Exception):  # noqa: N818
    """Ends a pass that was made only for its reading."""


class Objective:
    """A function that gives a loss, with the weights or the positional inputs `wrt` to differentiate it by."""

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
        self._is_pretrained = not wrt and pretrained.model_in(function) is not None
        self.places: Mapping[int, Tensor] | None = None  # As in `Problem`.
        self.has_aux, self._training = checks.flag("has_aux", has_aux), checks.flag("training", training)
        self._precision = checks.one_of("precision", precision, (None, "bfloat16", "float16"))
        hints = _networks.backend_hints(label, function)
        self._given: dict[int, WeightInfo] | None = None
        if train_weights is None:
            self._use(_registry.resolve(hints))
        else:
            infos = _networks.listed_infos("train_weights", train_weights)
            backend = _networks.backend_of_weights([info.weight for info in infos], hints)
            self._given = {}
            for info in infos:
                self._given.setdefault(backend.tensors.identity(info.weight), info)
            self._use(backend)
        if wrt:
            return
        if self._given is None and not (self.modules() or self.weights()):
            raise InvalidValueError(
                f"{label} holds no model that unistep can see, so there are no trainable weights. Pass train_weights."
            )
        if self.is_built() and not self.weights():
            raise InvalidValueError(_networks.NO_WEIGHTS)
        with self._mixed_precision():
            pass  # A precision that cannot be had raises now, rather than at the first batch.

    def is_built(self) -> bool:
        """Whether the first forward pass will add no weights."""
        return self._given is not None or all(map(self.backend.is_built, self.modules().values()))

    def weights(self) -> list[Tensor]:
        """As they are now: by default a weight counts from when it is made or thawed until it is frozen."""
        if self._given is not None:
            return [info.weight for info in self._given.values()]
        return _networks.trainable(self.backend, self.function) if self._backend else []

    def describe_weights(self) -> list[WeightInfo]:
        infos = _networks.all_weights(self.backend, self.function)
        if self._given is None:
            return infos
        known = {self.backend.tensors.identity(info.weight): info for info in infos}
        return self.used.with_layers(
            known[key]._replace(name=given.name or known[key].name, weight=given.weight) if key in known else given
            for key, given in self._given.items()
        )

    def modules(self) -> dict[str, Module]:
        """The networks that the function holds, and those that it only reaches but whose weights train."""
        return _networks.modules_of(self._backend, self.function) | self.used.trained if self._backend else {}

    def used_modules(self) -> dict[str, Module]:
        """`modules`, and the models that the function only runs, such as a teacher."""
        return self.modules() | self.used.others

    def unfolded(self) -> AbstractContextManager[None]:
        """A context for the passes and their update, for a model that rewrites its weights when its mode changes."""
        return unfolded(self.backend, [_networks.root(self.function)] if self._training else ())

    def uses_float16(self) -> bool:
        backend = self.backend
        return (
            self._precision == "float16"
            or any(map(backend.computes_in_float16, self.modules().values()))
            or any(backend.tensors.describe(weight).dtype == "float16" for weight in self.weights())
        )

    def snapshot_buffers(self) -> BufferSnapshot:
        parts = {prefix: self.backend.snapshot_buffers(module) for prefix, module in self.used_modules().items()}
        parts = {prefix: part for prefix, part in parts.items() if part is not EMPTY_SNAPSHOT}
        if parts.keys() <= {""}:
            return parts.get("", EMPTY_SNAPSHOT)

        def undo() -> None:
            for part in parts.values():
                part.undo()

        def pairs() -> list[tuple[Tensor, Tensor]] | None:
            found = [part.pairs() if part.pairs else None if part.values else [] for part in parts.values()]
            return None if any(each is None for each in found) else [pair for each in found for pair in each or ()]

        def values() -> dict[str, Tensor]:
            return {prefix + name: value for prefix, part in parts.items() for name, value in part.values.items()}

        return BufferSnapshot(LazyMapping(values), undo, pairs)

    def differentiate(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_scale: float | Callable[[Reading | None], float] = 1.0,
        weight_penalties: bool = True,
        compiled: Callable[..., Any] | None = None,
        reads: bool = False,
    ) -> Differentiated:
        """One forward pass and one backward pass. The gradients carry `loss_scale`, and the loss does not.

        `compiled` is called in place of `bare_function`. With `reads`, the result says how the loss reduces the batch.
        A function for `loss_scale` is given that, between the passes.
        """
        if self._wrt and any(not -len(args) <= index < len(args) for index in self._wrt):
            raise InvalidValueError(f"wrt={tuple(self._wrt)}, but the call has {len(args)} positional arguments.")
        if self._backend is None:
            self._use(_registry.backend_of(f"Argument {self._wrt[0]}", args[self._wrt[0]]))
        self.backend.tensors.require_eager()
        if self._is_pretrained and len(args) == 1 and isinstance(args[0], Mapping):
            kwargs, args = {**args[0], **kwargs}, []
        if may_hold_arrays(args, kwargs):
            args, kwargs = as_tensors(self.backend.tensors, (args, kwargs), self.weights)
        return self.finished(self.run(args, kwargs, loss_scale, weight_penalties, compiled, reads))

    def read_eagerly(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weight_penalties: bool, after: contextlib.ExitStack
    ) -> Reading | None:
        """The reading of a forward pass in which nothing is compiled. Once `after` has closed, it has left no trace."""
        if (reader := weighing.analyzer_class(self.backend)) is None:
            return None

        def stop(reading: Reading | None) -> float:
            raise _Read(reading)

        after.callback(self.snapshot_buffers().undo)
        random = [(source, source.read()) for source in self.backend.random_sources(self.modules()).values()]
        try:
            with reader.uncompiled():
                return self.differentiate(args, kwargs, stop, weight_penalties, reads=True).reading
        except _Read as read:
            found: Reading = read.args[0]
            return found
        finally:
            for source, state in random:
                if state is not None:
                    source.write(state)

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        loss_scale: Any,
        weight_penalties: bool,
        compiled: Callable[..., Any] | None = None,
        reads: bool = False,
    ) -> Differentiated:
        """The part of `differentiate` that a graph can hold. There `loss_scale` is a tensor."""
        backend, tensors = self.backend, self.backend.tensors
        inputs = [self._input(index, args[index]) for index in self._wrt] if self._wrt else []
        if inputs and len({index % len(args) for index in self._wrt}) != len(inputs):
            raise InvalidValueError(f"wrt={tuple(self._wrt)} names an argument twice.")
        weights: list[Tensor] = []
        watch = weighing.Watch(backend) if reads and compiled is None else None

        def current_weights() -> list[Tensor]:
            weights[:] = self.weights()
            return weights

        def split(output: Any) -> tuple[Tensor, Any]:
            loss, aux = self._split(output)
            aux = None if aux is None else masks.packed(aux)
            reading = watch.reading(loss) if watch else None
            scale = loss_scale(reading) if callable(loss_scale) else loss_scale
            is_number = isinstance(scale, int | float)
            if is_number and scale == 1:
                return loss, (loss, aux, reading)
            dtype = tensors.describe(loss).dtype
            wide, dtype = (tensors.cast(loss, "float32"), "float32") if dtype in HALF_TYPES else (loss, dtype)
            return wide * (scale if is_number else tensors.cast(scale, dtype)), (loss, aux, reading)

        with self._mode() as function, self._mixed_precision() as cast:

            def forward(*stand_ins: Tensor) -> Any:
                given = list(args)
                for index, stand_in in zip(self._wrt, stand_ins, strict=True):
                    given[index] = stand_in
                adds_its_own = isinstance(function, WithLoss) and compiled is None
                if not backend.has_penalties or (adds_its_own and not self.used.trained):
                    return (compiled or function)(*given, **kwargs)
                modules = self.used.trained if adds_its_own else self.modules()
                return with_penalties(backend, modules, lambda: (compiled or function)(*given, **kwargs))

            watched = watch.around(forward, (args, kwargs), self.weights) if watch else forward
            problem = Problem(cast(watched), split, inputs, current_weights, self.places)
            token = WEIGHT_PENALTIES.set(weight_penalties)
            try:
                _, (loss, aux, reading), grads = backend.differentiate(problem)
            finally:
                WEIGHT_PENALTIES.reset(token)
        if not grads:
            raise InvalidValueError(_networks.NO_WEIGHTS)
        _networks.check_dependence(grads, "input" if inputs else "weight")
        return Differentiated(loss, aux, grads, weights, reading)

    def finished(self, result: Differentiated) -> Differentiated:
        loss, aux, grads, weights, reading = result
        loss, aux = self._detached(loss), None if aux is None else masks.unpacked(map_leaves(self._detached, aux))
        loss = self.backend.tensors.library.reshape(loss, ()) if len(loss.shape) else loss
        return Differentiated(loss, aux, grads, weights, reading)

    @property
    def bare_function(self) -> Any:
        """The user's code alone, for a compiler that would stumble over what `WithLoss` does around it."""
        function = self.function
        return function.forward if type(function).__call__ is WithLoss.__call__ else function

    @contextlib.contextmanager
    def bare_forward(self) -> Iterator[tuple[Callable[..., Any], Caster]]:
        """`bare_function` in its mode, with what makes it run in its precision."""
        with self._mode(), self._mixed_precision() as cast:
            yield self.bare_function, cast

    def _use(self, backend: Backend | None) -> None:
        self._backend = backend
        if backend is not None:  # Only a function that is differentiated by its inputs waits for a call to find one.
            self.backend: Backend = backend
        if isinstance(self.function, WithLoss) and self.function._backend is None:
            self.function._use(backend)
        if backend is not None:
            self.used = UsedModels(backend, self.function, (self._given or {}).values())

    def _mixed_precision(self) -> AbstractContextManager[Caster]:
        if self._precision is None:
            return _NO_CAST
        first = next(map(self.backend.tensors.describe, self.weights()), None)
        if first is not None and first.dtype in ("float64", "complex128"):
            raise InvalidValueError(f"No autocast narrows {first.dtype} weights, so precision cannot take effect.")
        networks = [module for prefix, module in self.modules().items() if prefix != "loss_fn."]
        return self.backend.mixed_precision(self._precision, networks, first.device if first else "")

    def _mode(self) -> AbstractContextManager[Callable[..., Any]]:
        """Yields what to call. It lasts through the backward pass, in which checkpointed layers run again."""
        model = _networks.root(self.function)
        if not self._training or self.backend.is_training(model):
            return contextlib.nullcontext(self.function)
        return self._set_to_train(model)

    @contextlib.contextmanager
    def _set_to_train(self, model: Any) -> Iterator[Callable[..., Any]]:
        function = self.function
        if isinstance(function, WithLoss):
            with function._training(self.backend):
                yield function
        elif self.backend.is_module(model):
            with self.backend.training(model) as stand_in:
                yield stand_in if function is model else function
        else:
            yield function

    def _detached(self, leaf: Any) -> Any:
        tensors = self.backend.tensors
        if not tensors.owns(leaf):
            return leaf
        # A weight would go on changing after it has been returned.
        return tensors.snapshot(leaf) if self.backend.is_trainable(leaf) else tensors.detach(leaf)

    def _input(self, index: int, value: object) -> Tensor:
        label = f"Argument {index}, which wrt names,"
        _registry.require_tensor(self.backend, label, value)
        if (dtype := self.backend.tensors.describe(value).dtype) not in ITEM_SIZE:
            raise InvalidTypeError(f"{label} has type {dtype}. Only floating-point inputs have gradients.")
        return value

    def _split(self, output: Any) -> tuple[Tensor, Any]:
        if self._is_pretrained or isinstance(output, Mapping):
            output = _loss_of(output, self.has_aux)
        if self.has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            length = f" of length {len(output)}" if isinstance(output, tuple | list) else ""
            raise InvalidTypeError(
                f"With has_aux=True the result must be (loss, aux), not a {type_name(output)}{length}."
            )
        loss, aux = output if self.has_aux else (output, None)
        _networks.check_loss(self.backend, loss)
        return loss, aux


def _loss_of(output: Any, with_aux: bool) -> Any:
    """From what a transformers model returns: a mapping with "loss", or a tuple that starts with it."""
    if not isinstance(output, Mapping):
        return (output[:2] if with_aux else output[0]) if isinstance(output, tuple) else output
    if "loss" not in output:
        raise InvalidTypeError(
            f"The result has the keys {list(output)}, and no 'loss'. A transformers model gives one only if the "
            "batch has labels."
        )
    return (output["loss"], pretrained.logits_of(output)) if with_aux else output["loss"]
