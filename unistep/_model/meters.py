"""One face for every kind of metric: ours, the frameworks' own, and plain functions."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from unistep._checkpoint import codec
from unistep._errors import InvalidTypeError, InvalidValueError, type_name
from unistep._scores import as_array
from unistep.backends._tensors import Tensors
from unistep.metrics import Metric

RESERVED = ("epoch", "loss", "lr", "nonfinite", "seconds")
# The methods that update, read and reset: ours and TensorLayerX's, Keras's, Paddle's, MindSpore's, torchmetrics'.
_PROTOCOLS = (
    ("update", "result", "reset"),
    ("update_state", "result", "reset_state"),
    ("update", "accumulate", "reset"),
    ("update", "eval", "clear"),
    ("update", "compute", "reset"),
)


class Meter:
    def __init__(self, name: str, metric: Any) -> None:
        if isinstance(metric, type):
            raise InvalidTypeError(f"A metric is the class {metric.__name__}. Call it to make an instance.")
        self.name, self.higher_is_better = name, getattr(metric, "higher_is_better", None)
        self.takes_arrays = type(metric).__module__ == Metric.__module__
        if (protocol := _protocol(metric)) is None:
            if not callable(metric):
                raise InvalidTypeError(
                    "A metric must be one from unistep.metrics, a function of (output, label), or an object with "
                    f"update, result and reset; not {type_name(metric)} ({metric!r})."
                )
            metric, protocol = _Mean(name, metric), _PROTOCOLS[0]
        self._metric, self._protocol = metric, protocol
        self._fresh: dict[str, Any] = {}

    def update(self, output: Any, label: Any, weight: float) -> None:
        metric = self._metric
        if isinstance(metric, _Mean):
            metric.update(output, label, weight)
        elif self._protocol[0] == "update_state":
            metric.update_state(label, output)
        elif self._protocol[1] == "accumulate" and hasattr(metric, "compute"):
            computed = metric.compute(output, label)
            metric.update(*(computed if isinstance(computed, tuple | list) else [computed]))
        else:
            metric.update(output, label)

    def result(self) -> float:
        value = as_array(f"The result of the metric {self.name!r}", getattr(self._metric, self._protocol[1])())
        if value.size != 1:
            raise InvalidValueError(
                f"The metric {self.name!r} gives {value.size} numbers, and a history takes one. Use a metric for each."
            )
        return float(value.item())

    def reset(self, tensors: Tensors) -> None:
        getattr(self._metric, self._protocol[2])()
        self._fresh = _state(self._metric, tensors)

    def state(self, tensors: Tensors) -> dict[str, Any]:
        """What has changed since the reset, which leaves the metric's settings out."""
        now = _state(self._metric, tensors)
        return {path: value for path, value in now.items() if path not in self._fresh or value != self._fresh[path]}

    def load_state(self, state: Mapping[str, Any], tensors: Tensors) -> None:
        for path, value in state.items():
            *owners, name = path.split("/")
            holder = self._metric
            for owner in owners:
                holder = getattr(holder, owner)
            if name == "state_dict()":
                holder.load_state_dict(codec.decode(value, tensors))
            elif name == "variables()":
                for variable, array in zip(holder.variables, codec.decode(value), strict=True):
                    variable.assign(array)
            else:
                setattr(holder, name, codec.decode(value, tensors))


class _Mean:
    """The mean of a function's values, in which each batch counts as it does in the loss."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._label_first = name, function, False
        with contextlib.suppress(TypeError, ValueError):
            self._label_first = list(inspect.signature(function).parameters)[:2] == ["y_true", "y_pred"]
        self.reset()

    def update(self, output: Any, label: Any, weight: float) -> None:
        value = self._function(label, output) if self._label_first else self._function(output, label)
        self._total += weight * float(as_array(f"The result of the metric {self._name!r}", value).mean(dtype=float))
        self._weight += weight

    def result(self) -> float:
        return self._total / self._weight if self._weight else math.nan

    def reset(self) -> None:
        self._total = self._weight = 0.0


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
