"""Adapts every kind of metric to one interface: unistep's, the frameworks' own, and plain functions."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unistep._checkpoint import codec
from unistep._steps import pretrained
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnistepError, type_name
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Array, Tensors
from unistep.backends._keras import mask_of, with_mask
from unistep.metrics import MaskedOutput, Metric, as_array, takes_masked_output, unmasked

_RESERVED = ("epoch", "loss", "lr", "nonfinite", "seconds")
# The names of the methods that update, read and reset a metric:
# ours and TensorLayerX's, Keras's, Paddle's, MindSpore's, torchmetrics'.
_PROTOCOLS = (
    ("update", "result", "reset"),
    ("update_state", "result", "reset_state"),
    ("update", "accumulate", "reset"),
    ("update", "eval", "clear"),
    ("update", "compute", "reset"),
)
_FRAMEWORKS = ("keras", "paddle", "mindspore")
_IS_DISTRIBUTED = "distributed_available_fn"


class MetricInput(NamedTuple):
    """One batch, as the metrics get it."""

    output: Any
    label: Any
    weight: float  # The batch's weight in a mean over batches.
    is_weight_given: bool = False  # Whether that comes from the user's `batch_weight`.
    padding_mask: Array | None = None  # Keras's, which a copy of the output would lose.
    target: Any = None  # The label that the loss has used, if that is not `label`.
    is_shifted: bool = False  # Whether the output at a position is for the label at the next.
    mask: Array | None = None  # True at the items of `aligned()` that count.

    def aligned(self) -> tuple[Any, Any]:
        """The scores, and the label of each."""
        scores, label = pretrained.logits_of(self.output), self.label if self.target is None else self.target
        return (scores[:, :-1], label[:, 1:]) if self.is_shifted else (scores, label)


def make_meters(metrics: Any) -> list[Meter]:
    if isinstance(metrics, Mapping):
        named = list(metrics.items())
    else:
        listed = [] if metrics is None else metrics if isinstance(metrics, list | tuple | set) else [metrics]
        named = [(_name_of(metric), metric) for metric in listed]
        if isinstance(metrics, set):
            named.sort(key=lambda pair: pair[0])
    meters = [Meter(name, metric) for name, metric in named]
    for index, (name, metric) in enumerate(named):
        is_usable = isinstance(name, str) and name not in ("", "<lambda>", *_RESERVED) and not name.startswith("val_")
        if not is_usable or name in [other for other, _ in named[:index]]:
            raise InvalidValueError(
                f"A metric cannot be named {name!r}: it needs a name of its own, other than {', '.join(_RESERVED)} "
                "and val_*. Name the metrics in a dict, such as metrics={'error': ...}."
            )
        if _protocol(metric) and any(metric is other for _, other in named[:index]):
            raise InvalidValueError(f"The metric {name!r} is listed twice, and would count each batch twice.")
    return meters


class Meter:
    """One interface to any metric, with its name in the history."""

    def __init__(self, name: str, metric: Any) -> None:
        if isinstance(metric, type):
            raise InvalidTypeError(f"A metric is the class {metric.__name__}. Call it to make an instance.")
        self.name, self.higher_is_better = name, getattr(metric, "higher_is_better", None)
        if (protocol := _protocol(metric)) is None:
            if not callable(metric):
                raise InvalidTypeError(
                    "A metric must be one from unistep.metrics, a function of (output, label), or an object with "
                    f"update, result and reset; not {type_name(metric)} ({metric!r})."
                )
            metric, protocol = _FunctionMean(name, metric), _PROTOCOLS[0]
        self._metric, self._protocol = metric, protocol
        self._initial_state: dict[str, Any] = {}
        self._is_checked = False
        self.has_data = False  # Whether it has seen a batch since the last reset.
        self.is_distributed = False  # Whether it runs on several ranks.

    def update(self, given: MetricInput, as_tensors: Callable[[Any], Any]) -> None:
        """A library's metric gets what the loss has scored. The user's own code gets the whole output and label."""
        metric = self._metric
        if takes_masked_output(metric):
            output, label = given.aligned()
            metric.update(MaskedOutput(output, given.mask), label)
        elif isinstance(metric, _FunctionMean):
            metric.update(*_arguments_for(metric.function, given, as_tensors), given)
        else:
            output, label = _arguments_for(type(metric), given, as_tensors)
            # Keras's wrapper holds a function of the user's, which may need whole sequences.
            if _package(type(metric)) in _FRAMEWORKS and type(metric).__name__ != "MeanMetricWrapper":
                output, label = self._masked(output, label, given.mask, as_tensors)
            self._call(output, label)
        self.has_data = True
        if not self._is_checked:  # A result that is not one number must fail at once, rather than after an epoch.
            try:
                self.result()
            except Exception as error:  # Some have no value yet, such as an AUC that has seen one class.
                if isinstance(error, UnistepError):
                    raise
            self._is_checked = True

    def _masked(self, output: Any, label: Any, mask: Any, as_tensors: Callable[[Any], Any]) -> Any:
        """Drop the masked items. Few of Keras's metrics use a mask, and those weigh a token by its batch's width."""
        if mask is None or (mask_of(output) is None and mask.all()):
            return output, label
        who = f"The metric {self.name!r}"
        return as_tensors(unmasked(who, mask, as_array(f"{who}: the output", output), as_array(who, label)))

    def _call(self, output: Any, label: Any) -> None:
        metric = self._metric
        if self._protocol[0] == "update_state":
            metric.update_state(label, output)
        elif self._protocol[1] == "accumulate" and hasattr(metric, "compute"):
            computed = metric.compute(output, label)
            metric.update(*(computed if isinstance(computed, tuple | list) else [computed]))
        else:
            metric.update(output, label)

    def result(self) -> float:
        with _unsynced(self._metric) if self.is_distributed else contextlib.nullcontext():
            return self._number(getattr(self._metric, self._protocol[1])())

    def can_merge(self, backend: Backend) -> bool:
        """Whether the result for all ranks follows from each one's `partial_state`."""
        metric = self._metric
        return isinstance(metric, _FunctionMean) or _has_merge(metric) or backend.metric_adds_up(metric)

    def partial_state(self, tensors: Tensors) -> dict[str, Any]:
        if _has_merge(self._metric):  # A function among its attributes is a setting, and may not be picklable.
            return {name: value for name, value in vars(self._metric).items() if not inspect.isroutine(value)}
        return self.state_dict(tensors)

    def merged_result(self, parts: Sequence[dict[str, Any]], tensors: Tensors) -> float:
        """The result for the ranks' partial states, which it may modify. The metric keeps its own state."""
        if _has_merge(self._metric):
            copies = [copy.copy(self._metric) for _ in parts]
            for each, part in zip(copies, parts, strict=True):
                vars(each).update(part)
            for each in copies[1:]:
                copies[0].merge(each)
            return self._number(copies[0].result())
        own, paths = self.state_dict(tensors), {path for part in parts for path in part}
        sums = {path: _sum([codec.decode(part[path]) for part in parts if path in part]) for path in paths}
        try:
            self.load_state_dict({path: codec.encode(total, path) for path, total in sums.items()}, tensors)
            return self.result()
        finally:
            self.reset(tensors)
            self.load_state_dict(own, tensors)

    def _number(self, result: Any) -> float:
        value = as_array(f"The result of the metric {self.name!r}", result)
        if value.size != 1:
            raise InvalidValueError(
                f"The metric {self.name!r} gives {value.size} numbers, and a history takes one. Use a metric for each."
            )
        return float(value.item())

    def reset(self, tensors: Tensors) -> None:
        # On TensorFlow, TensorLayerX's metrics hold a Keras one, and reset it by a method that Keras 3 lacks.
        home = getattr(getattr(self._metric, "reset", None), "__module__", None)
        inner = _metrics_in(self._metric)[1:] if home == "tensorlayerx.metrics.tensorflow_metric" else []
        for metric in inner or [self._metric]:
            getattr(metric, (_protocol(metric) or self._protocol)[2])()
        self._initial_state, self.has_data = _read_state(self._metric, tensors), False

    def state_dict(self, tensors: Tensors) -> dict[str, Any]:
        """The attributes that have changed since the reset, which leaves out the metric's settings."""
        now, initial = _read_state(self._metric, tensors), self._initial_state
        return {path: value for path, value in now.items() if path not in initial or value != initial[path]}

    def load_state_dict(self, state: Mapping[str, Any], tensors: Tensors) -> None:
        self.has_data = True
        for path, value in state.items():
            *owners, name = path.split("/")
            holder = self._metric
            for owner in owners:
                holder = getattr(holder, owner)
            if name == "state_dict()":
                holder.load_state_dict(codec.decode(value, tensors))
            elif name == "variables()":
                # Some make their variables at their first batch. The caller notices that the result differs.
                if len(arrays := codec.decode(value)) != len(holder.variables):
                    self.has_data = False
                    continue
                for variable, array in zip(holder.variables, arrays, strict=True):
                    variable.assign(array)
            else:
                setattr(holder, name, codec.decode(value, tensors))


class _FunctionMean:
    """A function as a metric. The mean is over the unmasked items if it returns a value for each, else over batches."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self.function, self._label_first = name, function, False
        with contextlib.suppress(TypeError, ValueError):
            self._label_first = list(inspect.signature(function).parameters)[:2] == ["y_true", "y_pred"]
        self.reset()

    def update(self, output: Any, label: Any, given: MetricInput) -> None:
        result = self.function(label, output) if self._label_first else self.function(output, label)
        values, mask, weight = as_array(f"The result of the metric {self._name!r}", result), given.mask, given.weight
        is_per_item = values.ndim > 0 and values.shape[:1] == tuple(getattr(label, "shape", ())[:1])
        if mask is not None and values.shape[: mask.ndim] == mask.shape:
            values = values[mask]
        if is_per_item and not given.is_weight_given:
            weight = values.size
        if values.size:
            self._total += weight * float(values.mean(dtype=float))
            self._weight += weight

    def result(self) -> float:
        return self._total / self._weight if self._weight else math.nan

    def reset(self) -> None:
        self._total = self._weight = 0.0


def _arguments_for(code: Any, given: MetricInput, as_tensors: Callable[[Any], Any]) -> tuple[Any, Any]:
    is_from_library = _package(code) in (*_FRAMEWORKS, "torch", "torchmetrics")
    output, label = given.aligned() if is_from_library else (given.output, given.label)
    if given.padding_mask is not None and hasattr(output, "shape") and mask_of(output) is None:
        with_mask(output, as_tensors(np.array(given.padding_mask)))
    return output, as_tensors(label)


def _package(code: Any) -> str:
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0]


def _has_merge(metric: object) -> bool:
    """Whether it defines `merge` itself. An inherited one would miss whatever a subclass adds to the state."""
    if not isinstance(metric, Metric) or getattr(metric, "__slots__", None):
        return False
    owner = next(kind for kind in type(metric).__mro__ if vars(kind).keys() & {"merge", "update", "reset"})
    return "merge" in vars(owner)


def _sum(values: Sequence[Any]) -> Any:
    return list(map(_sum, zip(*values, strict=True))) if isinstance(values[0], list) else sum(values)


@contextlib.contextmanager
def _unsynced(metric: Any) -> Iterator[None]:
    """Turn off torchmetrics' own all-reduce, which would wait for the other ranks and count each batch again."""
    with contextlib.ExitStack() as stack:
        for part in _metrics_in(metric):
            if hasattr(part, _IS_DISTRIBUTED):
                stack.callback(setattr, part, _IS_DISTRIBUTED, getattr(part, _IS_DISTRIBUTED))
                setattr(part, _IS_DISTRIBUTED, bool)
        yield


def _metrics_in(metric: Any) -> list[Any]:
    """The metric, the metrics among its attributes, and the submodules of those that are torch modules."""
    found = [metric, *filter(_protocol, getattr(metric, "__dict__", {}).values())]
    return [part for each in found for part in (each.modules() if hasattr(each, "named_modules") else [each])]


def _protocol(metric: object) -> tuple[str, str, str] | None:
    return next((names for names in _PROTOCOLS if all(callable(getattr(metric, n, None)) for n in names)), None)


def _name_of(metric: Any) -> str:
    metric = getattr(metric, "func", metric)  # Of a functools.partial.
    name = getattr(metric, "name", None) or getattr(metric, "__name__", None)
    return name if isinstance(name, str) else re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()


def _read_state(metric: Any, tensors: Tensors, depth: int = 0) -> dict[str, Any]:
    """A metric's state by path. Only Keras has a public one: the others keep their counts in plain attributes."""
    if hasattr(metric, "update_state") and hasattr(metric, "variables"):
        return {"variables()": codec.encode([variable.numpy() for variable in metric.variables], "A variable")}
    if hasattr(metric, "state_dict") and hasattr(metric, "load_state_dict") and (own := metric.state_dict()):
        return {"state_dict()": codec.encode(dict(own), f"{type(metric).__name__}.state_dict()", tensors)}
    found: dict[str, Any] = {}
    for name, value in getattr(metric, "__dict__", {}).items():
        if depth < 2 and _protocol(value):
            found |= {f"{name}/{path}": part for path, part in _read_state(value, tensors, depth + 1).items()}
        else:
            with contextlib.suppress(InvalidTypeError):  # A load checks that the result comes back the same.
                found[name] = codec.encode(value, name, tensors)
    return found
