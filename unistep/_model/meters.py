"""One face for every kind of metric: ours, the frameworks' own, and plain functions."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unistep._checkpoint import codec
from unistep._model.scoring import Scored
from unistep._scores import as_array, unmasked
from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensors
from unistep.backends._keras import mask_of, with_mask
from unistep.metrics import Metric, _BuiltIn

RESERVED = ("epoch", "loss", "lr", "nonfinite", "seconds")
# The methods that update, read and reset: ours and TensorLayerX's, Keras's, Paddle's, MindSpore's, torchmetrics'.
_PROTOCOLS = (
    ("update", "result", "reset"),
    ("update_state", "result", "reset_state"),
    ("update", "accumulate", "reset"),
    ("update", "eval", "clear"),
    ("update", "compute", "reset"),
)
_FRAMEWORKS = ("keras", "paddle", "mindspore")
_IN_A_JOB = "distributed_available_fn"


class Meter:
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
            metric, protocol = _Mean(name, metric), _PROTOCOLS[0]
        self._metric, self._protocol = metric, protocol
        self._fresh: dict[str, Any] = {}
        self.has_measured = self.is_across_ranks = False

    def update(self, scored: Scored, as_tensors: Callable[[Any], Any]) -> None:
        """A stock metric gets what the loss has scored. The user's own code gets the output and the label whole."""
        metric = self._metric
        if isinstance(metric, _BuiltIn) and type(metric).update is _BuiltIn.update:
            metric._update(*scored.aligned(), scored.mask)
        elif isinstance(metric, _Mean):
            metric.update(*_given_to(metric.function, scored, as_tensors), scored)
        else:
            output, label = _given_to(type(metric), scored, as_tensors)
            if _package(type(metric)) in _FRAMEWORKS and not _wraps_users_code(metric):
                output, label = self._items_that_count(output, label, scored.mask, as_tensors)
            self._call(output, label)
        self.has_measured = True

    def _items_that_count(self, output: Any, label: Any, mask: Any, as_tensors: Callable[[Any], Any]) -> Any:
        """Only some of Keras's metrics look at a mask, and those weigh a token by the width of its batch."""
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
        with _unsynced(self._metric) if self.is_across_ranks else contextlib.nullcontext():
            return self._number(getattr(self._metric, self._protocol[1])())

    def can_combine(self, backend: Backend) -> bool:
        """Whether the figure for all ranks follows from each one's `part`."""
        metric = self._metric
        return isinstance(metric, _Mean) or _merges(metric) or backend.metric_adds_up(metric)

    def part(self, tensors: Tensors) -> dict[str, Any]:
        if _merges(self._metric):  # A function among the attributes is a setting, and may have no pickle.
            return {name: value for name, value in vars(self._metric).items() if not inspect.isroutine(value)}
        return self.state(tensors)

    def combined(self, parts: Sequence[dict[str, Any]], tensors: Tensors) -> float:
        """The metric itself keeps this rank's counts. The parts may be written to."""
        if _merges(self._metric):
            twins = [copy.copy(self._metric) for _ in parts]
            for twin, part in zip(twins, parts, strict=True):
                vars(twin).update(part)
            for twin in twins[1:]:
                twins[0].merge(twin)
            return self._number(twins[0].result())
        own, paths = self.state(tensors), {path for part in parts for path in part}
        sums = {path: _sum([codec.decode(part[path]) for part in parts if path in part]) for path in paths}
        try:
            self.load_state({path: codec.encode(total, path) for path, total in sums.items()}, tensors)
            return self.result()
        finally:
            self.reset(tensors)
            self.load_state(own, tensors)

    def _number(self, result: Any) -> float:
        value = as_array(f"The result of the metric {self.name!r}", result)
        if value.size != 1:
            raise InvalidValueError(
                f"The metric {self.name!r} gives {value.size} numbers, and a history takes one. Use a metric for each."
            )
        return float(value.item())

    def reset(self, tensors: Tensors) -> None:
        for metric in _to_reset(self._metric):
            getattr(metric, (_protocol(metric) or self._protocol)[2])()
        self._fresh, self.has_measured = _state(self._metric, tensors), False

    def state(self, tensors: Tensors) -> dict[str, Any]:
        """What has changed since the reset, which leaves the metric's settings out."""
        now = _state(self._metric, tensors)
        return {path: value for path, value in now.items() if path not in self._fresh or value != self._fresh[path]}

    def load_state(self, state: Mapping[str, Any], tensors: Tensors) -> None:
        self.has_measured = True
        for path, value in state.items():
            *owners, name = path.split("/")
            holder = self._metric
            for owner in owners:
                holder = getattr(holder, owner)
            if name == "state_dict()":
                holder.load_state_dict(codec.decode(value, tensors))
            elif name == "variables()":
                # Some make their variables at their first batch. The caller finds that the result is not back.
                if len(arrays := codec.decode(value)) != len(holder.variables):
                    self.has_measured = False
                    continue
                for variable, array in zip(holder.variables, arrays, strict=True):
                    variable.assign(array)
            else:
                setattr(holder, name, codec.decode(value, tensors))


class _Mean:
    """The mean of a function's values: over the items that count if it gives one an item, and else over the batches."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self.function, self._label_first = name, function, False
        with contextlib.suppress(TypeError, ValueError):
            self._label_first = list(inspect.signature(function).parameters)[:2] == ["y_true", "y_pred"]
        self.reset()

    def update(self, output: Any, label: Any, scored: Scored) -> None:
        result = self.function(label, output) if self._label_first else self.function(output, label)
        values, mask, weight = as_array(f"The result of the metric {self._name!r}", result), scored.mask, scored.weight
        is_per_item = values.ndim > 0 and values.shape[:1] == tuple(getattr(label, "shape", ())[:1])
        if mask is not None and values.shape[: mask.ndim] == mask.shape:
            values = values[mask]
        if is_per_item and not scored.is_weight_given:
            weight = values.size
        if values.size:
            self._total += weight * float(values.mean(dtype=float))
            self._weight += weight

    def result(self) -> float:
        return self._total / self._weight if self._weight else math.nan

    def reset(self) -> None:
        self._total = self._weight = 0.0


def _given_to(code: Any, scored: Scored, as_tensors: Callable[[Any], Any]) -> tuple[Any, Any]:
    if _package(code) in (*_FRAMEWORKS, "torch", "torchmetrics"):
        output, label = scored.aligned()
    else:
        output, label = scored.output, scored.label
    if scored.padding_mask is not None and hasattr(output, "shape") and mask_of(output) is None:
        with_mask(output, as_tensors(np.array(scored.padding_mask)))
    return output, as_tensors(label)


def _package(code: Any) -> str:
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0]


def _wraps_users_code(metric: Any) -> bool:
    """Keras's wrapper of a function, which may need whole sequences."""
    return type(metric).__name__ == "MeanMetricWrapper"


def meters_of(metrics: Any) -> list[Meter]:
    if isinstance(metrics, Mapping):
        named = list(metrics.items())
    else:
        listed = [] if metrics is None else metrics if isinstance(metrics, list | tuple | set) else [metrics]
        named = [(_name_of(metric), metric) for metric in listed]
        if isinstance(metrics, set):
            named.sort(key=lambda pair: pair[0])
    meters = [Meter(name, metric) for name, metric in named]
    for index, (name, metric) in enumerate(named):
        is_usable = isinstance(name, str) and name not in ("", "<lambda>", *RESERVED) and not name.startswith("val_")
        if not is_usable or name in [other for other, _ in named[:index]]:
            raise InvalidValueError(
                f"A metric cannot be named {name!r}: it needs a name of its own, other than {', '.join(RESERVED)} "
                "and val_*. Name the metrics in a dict, such as metrics={'error': ...}."
            )
        if _protocol(metric) and any(metric is other for _, other in named[:index]):
            raise InvalidValueError(f"The metric {name!r} is listed twice, and would count each batch twice.")
    return meters


def _to_reset(metric: Any) -> list[Any]:
    """On TensorFlow, TensorLayerX's metrics hold a Keras one, and reset it by a method that Keras 3 lacks."""
    home = getattr(getattr(metric, "reset", None), "__module__", None)
    return (home == "tensorlayerx.metrics.tensorflow_metric" and _metrics_in(metric)[1:]) or [metric]


def _merges(metric: object) -> bool:
    """An inherited `merge` would leave out whatever a subclass counts for itself."""
    if not isinstance(metric, Metric) or getattr(metric, "__slots__", None):
        return False
    owner = next(kind for kind in type(metric).__mro__ if vars(kind).keys() & {"merge", "update", "reset"})
    return "merge" in vars(owner)


def _sum(values: Sequence[Any]) -> Any:
    return list(map(_sum, zip(*values, strict=True))) if isinstance(values[0], list) else sum(values)


@contextlib.contextmanager
def _unsynced(metric: Any) -> Iterator[None]:
    """In a torch.distributed job, torchmetrics would wait for all ranks and add what they have all seen."""
    with contextlib.ExitStack() as stack:
        for part in _metrics_in(metric):
            if hasattr(part, _IN_A_JOB):
                stack.callback(setattr, part, _IN_A_JOB, getattr(part, _IN_A_JOB))
                setattr(part, _IN_A_JOB, bool)
        yield


def _metrics_in(metric: Any) -> list[Any]:
    """Itself, its attributes, and the submodules of those that are torch modules."""
    found = [metric, *filter(_protocol, getattr(metric, "__dict__", {}).values())]
    return [part for each in found for part in (each.modules() if hasattr(each, "named_modules") else [each])]


def _protocol(metric: object) -> tuple[str, str, str] | None:
    return next((names for names in _PROTOCOLS if all(callable(getattr(metric, n, None)) for n in names)), None)


def _name_of(metric: Any) -> str:
    metric = getattr(metric, "func", metric)  # Of a functools.partial.
    name = getattr(metric, "name", None) or getattr(metric, "__name__", None)
    if isinstance(name, str):
        return name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()


def _state(metric: Any, tensors: Tensors, depth: int = 0) -> dict[str, Any]:
    """Only Keras gives its metrics a public state. The others keep their counts in plain attributes."""
    if hasattr(metric, "update_state") and hasattr(metric, "variables"):
        return {"variables()": codec.encode([variable.numpy() for variable in metric.variables], "A variable")}
    if hasattr(metric, "state_dict") and hasattr(metric, "load_state_dict") and (own := metric.state_dict()):
        return {"state_dict()": codec.encode(dict(own), f"{type(metric).__name__}.state_dict()", tensors)}
    found: dict[str, Any] = {}
    for name, value in getattr(metric, "__dict__", {}).items():
        if depth < 2 and _protocol(value):
            found |= {f"{name}/{path}": part for path, part in _state(value, tensors, depth + 1).items()}
        else:
            with contextlib.suppress(InvalidTypeError):  # A load checks that nothing that counts was left out.
                found[name] = codec.encode(value, name, tensors)
    return found
