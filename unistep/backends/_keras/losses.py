"""Calls Keras's losses as `fit` does: the label first, with sample weights and masks, and one for each output."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import keras
from keras.src.losses import loss as loss_module
from keras.src.losses.loss import squeeze_or_expand_to_same_rank

from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._capabilities.loss_ops import MEAN, SUM, LossAnalyzer
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor
from unistep.backends._keras.models import DependenceProbe, keras_backend
from unistep.backends._shared.patching import CallInterceptor

_NESTS = (Mapping, list, tuple)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_BATCH: ContextVar[Any] = ContextVar("batch", default=())  # The arguments of the `WithLoss` that is running.
_REDUCTION = CallInterceptor([(loss_module, "reduce_weighted_values")])  # A private function that every loss ends in.
_REDUCTION_PARAMETERS = ("values", "sample_weight", "mask", "reduction")


def adapter(backend: Backend, network: Any, loss_fn: Any) -> KerasAdapter | None:
    is_layer = isinstance(network, keras.Layer)
    # With a plain torch or Flax model, a loss takes (output, label), whatever its arguments are called.
    follows_keras = backend.name == "tensorflow" or (
        backend.name == keras.backend.backend() and (is_layer or not backend.is_module(network))
    )
    if _is_built_in(loss_fn) or isinstance(loss_fn, keras.Loss) or (follows_keras and _takes_label_first(loss_fn)):
        names, serving = getattr(network, "output_names", None) if is_layer else None, keras_backend(backend)
        return KerasAdapter(KerasLoss(loss_fn, names, serving.dependence_probe if serving else None), True)
    return KerasAdapter(None, loss_fn is None or "sample_weight" in parameter_names(loss_fn)) if is_layer else None


class KerasAdapter:
    """Splits a batch into the network's inputs and the sample weights. `loss` is None if the loss is not Keras's."""

    def __init__(self, loss: KerasLoss | None, takes_weights: bool) -> None:
        self.loss, self._takes_weights = loss, takes_weights

    def inputs(self, network: Any, args: Sequence[Any], kwargs: Mapping[str, Any], label: Any) -> Any:
        return _without_sample_weight(network, args, kwargs, self._takes_weights)[:2]

    def __call__(
        self, network: Any, loss_fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], label: Any
    ) -> tuple[Any, Any]:
        args, kwargs, weights = _without_sample_weight(network, args, kwargs, self._takes_weights)
        if weights is not None and not self._takes_weights:
            raise InvalidTypeError(
                "The batch has sample weights, or an item that the model does not take, and loss_fn cannot use "
                "them. Pass a Keras loss, or give loss_fn an argument named sample_weight."
            )
        output = network(*args, **kwargs)
        if isinstance(loss_fn, KerasLoss):
            return loss_fn.compute(output, label, weights, args[0] if args else kwargs), output
        return loss_fn(output, label) if weights is None else loss_fn(output, label, sample_weight=weights), output


@contextlib.contextmanager
def batch_in_scope(batch: Any) -> Iterator[None]:
    """A context in which a `KerasLoss` can recognise a label, because it is one of the tensors of `batch`."""
    token = _BATCH.set(batch)
    try:
        yield
    finally:
        _BATCH.reset(token)


class KerasLoss:
    """A Keras loss, a dict or a list of them, or a model's `compute_loss`, as a function of `(output, label)`."""

    def __init__(self, given: Any, output_names: Sequence[str] | None, probe: type[DependenceProbe] | None) -> None:
        self._probe = probe
        self._losses, self._names = _resolved(given) if isinstance(given, _NESTS) else given, list(output_names or ())
        if all(loss is None for loss in keras.tree.flatten(self._losses)):
            raise InvalidValueError("loss_fn has no loss for any output. Give at least one.")

    @property
    def ignore_index(self) -> int | None:
        """The label that the loss leaves out, under the name that the other frameworks give it."""
        loss = self._losses
        settings = loss.get_config() if isinstance(loss, keras.losses.SparseCategoricalCrossentropy) else {}
        ignored: int | None = getattr(loss, "keywords", settings).get("ignore_class")
        return ignored

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        named = {{"y_pred": "output", "y_true": "label"}.get(name, name): value for name, value in kwargs.items()}
        given = dict(zip(("output", "label", "sample_weight"), args, strict=False)) | named
        if len(given) != len(args) + len(kwargs) or given.keys() - {"sample_weight"} != {"output", "label"}:
            raise InvalidTypeError(
                "A WithLoss's loss_fn takes (output, label, sample_weight=None), even if it was given as a Keras "
                "loss. Pass them in that order, or name both: loss_fn(y_true=..., y_pred=...)."
            )
        if args and self._probe and _are_swapped(given["output"], given["label"], self._probe.is_differentiated):
            raise InvalidValueError(
                "A WithLoss's loss_fn takes (output, label), even if it was given as a Keras loss, and this call has "
                "the label first. Swap the two, or name them: loss_fn(y_true=..., y_pred=...)."
            )
        return self.compute(**given)

    def compute(self, output: Any, label: Any, sample_weight: Any = None, data: Any = None) -> Tensor:
        losses = self._losses
        if _is_compute_loss(losses):
            return losses(data, label, output, sample_weight)
        if not (isinstance(losses, _NESTS) or _is_built_in(losses)):  # A custom loss may take several outputs at once.
            return _reduced(losses, output, label, sample_weight)
        first, *rest = _output_losses(losses, output, label, sample_weight, self._names)
        return sum((keras.ops.cast(term, first.dtype) for term in rest), first)


def parameter_names(function: Any) -> list[str]:
    return list(_parameters(function))


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _is_built_in(loss: Any) -> bool:
    loss = loss.func if isinstance(loss, functools.partial) else loss
    is_loss = isinstance(loss, keras.Loss) or inspect.isfunction(loss)
    return is_loss and str(loss.__module__).startswith(("keras.src.losses.", "keras.src.metrics."))


def _is_compute_loss(loss: Any) -> bool:
    return isinstance(owner := getattr(loss, "__self__", None), keras.Model) and loss == owner.compute_loss


def _takes_label_first(loss: Any) -> bool:
    return isinstance(loss, _NESTS) or _is_compute_loss(loss) or parameter_names(loss)[:2] == ["y_true", "y_pred"]


def _resolved(loss: Any) -> Any:
    """`loss` with each name, such as "mse", replaced by its function."""
    if isinstance(loss, Mapping):
        return {key: _resolved(each) for key, each in loss.items()}
    if isinstance(loss, list | tuple):
        return list(map(_resolved, loss))
    if isinstance(loss, str):
        try:
            return keras.losses.get(loss)
        except ValueError:
            raise InvalidValueError(f"loss_fn has {loss!r}, which is not the name of a Keras loss.") from None
    if isinstance(loss, type):
        raise InvalidTypeError(f"loss_fn has the class {loss.__name__}. Call it to make an instance.")
    if not (loss is None or isinstance(loss, keras.Loss) or parameter_names(loss)[:2] == ["y_true", "y_pred"]):
        raise InvalidTypeError(
            "Each item of loss_fn must be a Keras loss, its name, None, or a function whose arguments are named "
            f"(y_true, y_pred), which tells their order; not this {type_name(loss)}."
        )
    return loss


def _output_losses(losses: Any, output: Any, label: Any, weights: Any, names: Sequence[str]) -> Iterator[Tensor]:
    """Each output's loss. `names` are those of the outputs, if these are not a dict."""
    if not any(isinstance(each, _NESTS) for each in (losses, output)) and not isinstance(label, Mapping):
        yield _reduced(losses, output, label, _per_output("sample weights", weights, list(names) or [0])[0])
        return
    if isinstance(output, Mapping):
        keys = sorted(output)  # As Keras pairs a dict with a list.
        outputs = [output[key] for key in keys]
    else:
        outputs = list(output) if isinstance(output, _NESTS) else [output]
        keys = list(names if len(names) == len(outputs) else range(len(outputs)))
    if isinstance(losses, Mapping) and not losses.keys() <= set(keys):
        raise InvalidValueError(f"loss_fn has the keys {list(losses)}, and the model's outputs are {keys}.")
    each_loss = _per_output("losses", losses, keys)
    scored = [index for index, loss in enumerate(each_loss) if loss is not None]
    if not isinstance(label, _NESTS) and len(scored) > 1:
        raise InvalidValueError(f"The model's outputs are {keys}, and there is one label. Give a list or a dict.")
    labels = _per_output("labels", label, keys, scored)
    each_weight = _per_output("sample weights", weights, keys, scored)
    for index in scored:
        if labels[index] is None:
            raise InvalidValueError(f"The output {keys[index]!r} has a loss and no label. Give both, or neither.")
        if isinstance(each_loss[index], _NESTS) or _is_built_in(each_loss[index]):
            yield from _output_losses(each_loss[index], outputs[index], labels[index], each_weight[index], ())
        else:
            yield _reduced(each_loss[index], outputs[index], labels[index], each_weight[index])


def _per_output(what: str, given: Any, keys: Sequence[Any], scored: Sequence[int] | None = None) -> list[Any]:
    """An item of `given` for each output. Anything but a dict or a list applies to all. `scored` have a loss."""
    if isinstance(given, Mapping):
        if what != "labels" and not given.keys() <= set(keys):
            raise InvalidValueError(f"The {what} have the keys {list(given)}, and the model's outputs are {keys}.")
        return [given.get(key) for key in keys]
    if not isinstance(given, _NESTS) or any(isinstance(item, int | float) for item in given):
        return [given] * len(keys)
    if len(given) == len(keys):
        return list(given)
    if scored is None or len(given) != len(scored):
        raise InvalidValueError(f"There are {len(given)} {what}, and the model's outputs are {keys}.")
    return list(map(dict(zip(scored, given, strict=True)).get, range(len(keys))))


def _reduced(loss: Any, output: Any, label: Any, weights: Any) -> Tensor:
    if not isinstance(loss, keras.Loss):
        is_double = hasattr(output, "dtype") and keras.backend.standardize_dtype(output.dtype) == "float64"
        loss = _FunctionLoss(loss, "float64" if is_double else "float32")
    return loss(label, output) if weights is None else loss(label, output, sample_weight=weights)


class _FunctionLoss(keras.Loss):  # type: ignore[misc]
    """A loss function gives one value a sample. Like `fit`, this averages those that no mask hides."""

    def __init__(self, function: Callable[..., Any], dtype: str) -> None:
        super().__init__(name="loss", dtype=dtype)
        self._function = function

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        if not (isinstance(y_true, _NESTS) or isinstance(y_pred, _NESTS)):
            y_true, y_pred = squeeze_or_expand_to_same_rank(y_true, y_pred)  # Or (n,) and (n, 1) would broadcast.
        return self._function(y_true, y_pred)


def _without_sample_weight(
    network: Any, args: Sequence[Any], kwargs: Mapping[str, Any], takes_weights: bool
) -> tuple[Sequence[Any], Mapping[str, Any], Any]:
    """The network's arguments, and the sample weights: a last argument for which the network has no parameter."""
    if len(args) < 2 and "sample_weight" not in kwargs:
        return args, kwargs, None
    is_layer = isinstance(network, keras.Layer)
    parameters = _parameters(network.call if is_layer else getattr(network, "_module", network))
    kinds = {each.kind for each in parameters.values()}
    if "sample_weight" in kwargs:
        if "sample_weight" in parameters or (not takes_weights and inspect.Parameter.VAR_KEYWORD in kinds):
            return args, kwargs, None
        rest = {name: value for name, value in kwargs.items() if name != "sample_weight"}
        if not args and len(rest) == 1:  # The one input of a dict batch goes by position.
            args, rest = tuple(rest.values()), {}
        return args, rest, kwargs["sample_weight"]
    if not parameters or inspect.Parameter.VAR_POSITIONAL in kinds:
        return args, kwargs, None
    places, last = [each for each in parameters.values() if each.kind in _POSITIONAL], args[-1]
    place = places[len(args) - 1] if len(args) <= len(places) else None
    if place is None or place.name in kwargs:
        is_weights = len(args) <= len(places) + 1
    elif place.default is place.empty:
        is_weights = False
    elif place.name == "training":
        is_weights = is_layer or len(getattr(last, "shape", ())) > 0
    else:
        is_weights = place.name == "mask" and is_layer and takes_weights and not _is_boolean(last)
    return (args[:-1], kwargs, last) if is_weights else (args, kwargs, None)


def _is_boolean(nest: Any) -> bool:
    arrays = [leaf for leaf in keras.tree.flatten(nest) if hasattr(leaf, "dtype")]
    return {keras.backend.standardize_dtype(array.dtype) for array in arrays} == {"bool"}


def _are_swapped(output: Any, label: Any, is_differentiated: Callable[[Tensor], bool]) -> bool:
    """Whether `label` looks more like a model's output: floats that are not from the batch, and have a gradient."""
    batch = set(map(id, keras.tree.flatten(_BATCH.get())))

    def signs(nest: Any) -> tuple[bool, bool]:
        leaves = [leaf for leaf in keras.tree.flatten(nest) if keras.ops.is_tensor(leaf) and id(leaf) not in batch]
        floats = [leaf for leaf in leaves if "float" in keras.backend.standardize_dtype(leaf.dtype)]
        return any(map(is_differentiated, floats)), bool(floats)

    return signs(label) > signs(output)


def reporting_to(analyzer: LossAnalyzer) -> AbstractContextManager[None]:
    """Under a mask, a Keras loss rescales each item before its mean, so its operations would show the wrong count."""
    return _REDUCTION.reporting_to(functools.partial(_report_reduction, analyzer))


def _report_reduction(
    analyzer: LossAnalyzer, _: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> None:
    given = dict(zip(_REDUCTION_PARAMETERS, args, strict=False)) | dict(kwargs)
    values, weights, mask, reduction = given["values"], *map(given.get, _REDUCTION_PARAMETERS[1:])
    # A loss whose `call` has reduced its values already is known by its operations.
    if not (analyzer.is_tensor(result) and analyzer.is_tensor(values)) or len(result.shape) or not len(values.shape):
        return
    items = None if mask is None else keras.ops.sum(mask := keras.ops.cast(mask, "float32"))
    count = items
    if reduction == "mean_with_sample_weight" and weights is not None:
        weights = keras.ops.stop_gradient(keras.ops.cast(keras.ops.convert_to_tensor(weights), "float32"))
        unmasked = weights if mask is None else keras.ops.multiply(*squeeze_or_expand_to_same_rank(mask, weights))
        count = keras.ops.sum(unmasked)
        items = keras.ops.size(values) if items is None else items
    is_sum = reduction == "sum"
    analyzer.record_loss(result, SUM if is_sum else MEAN, analyzer.shape_of(values), None if is_sum else count, items)
