"""The public face of every optimizer. Its formula is in `UpdateRule`, and its training state in `OptimizerCore`."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from unistep import _networks
from unistep._configurable import TRACED, as_code
from unistep._engines.dispatch import EngineChoice
from unistep._transform import Clip, check_clip
from unistep._utils.errors import InvalidTypeError, InvalidValueError, TracingError, printable, type_name
from unistep._utils.signals import DeferSignals
from unistep.backends._capabilities import attributes
from unistep.backends._interface.backend import Backend, Gradients, WeightInfo
from unistep.backends._interface.tensors import Tensor
from unistep.optimizers._core import OptimizerCore, UpdateReport, UpdateRequest
from unistep.optimizers._rule import UpdateRule, rate_at

_Self = TypeVar("_Self", bound="Optimizer")
_USAGE = "apply_gradients takes (gradient, weight) pairs, as from zip(grads, weights)"
_ALWAYS_SHOWN = ("shape", "groups", "lr", "weight_decay")
_USUAL = {"aliases": (), "frozen": False, "lr_scale": 1.0, "l1_decay": None, "l2_decay": None, "need_clip": True}


class Optimizer(UpdateRule):
    """The base of all optimizers. A subclass declares hyperparameters and writes `init` and `update`.

    Args:
        lr: A number, or a function of the number of applied updates, counted from 0.
        grad_clip: A clip from `unistep.clipping`.
        transforms: Applied to the gradients in order, after the clip.
        groups: `Group`s of weights with hyperparameters of their own.
        on_nonfinite: What a gradient does that is infinite, NaN, or so large that the weights or the state would
            overflow. "skip" changes nothing and warns the first time, "raise" changes nothing and raises, and
            "ignore" does not look.
        max_skips: The skip that makes this many in a row raises.
        engine: "fused" raises for a weight that the fused engine cannot take, "auto" gives such a weight to
            the ops engine, and "ops" gives it all of them.
        weight_attributes: Whether to apply the training attributes that a weight itself carries, as Paddle's do:
            `learning_rate`, `regularizer` and `need_clip`.
        state_dtype: "bfloat16" halves the memory of the state that is shaped like the weights. The arithmetic stays
            float32, and its results are rounded stochastically. None keeps float32, or float64 for such weights.
        rounding_seed: The seed of that rounding.

    Every argument is an attribute that can be set at any time, and is checked when it is.
    """

    @property
    def step_count(self) -> int:
        """The number of updates applied."""
        return self._synchronized("step_count", "state.step, which counts from 1").step_count

    @property
    def skip_count(self) -> int:
        """The number of updates skipped for a gradient that was not finite, or too large."""
        return self._synchronized("skip_count", "the state").skip_count

    @property
    def current_lr(self) -> float:
        """The rate of the next update, before any group changes it."""
        return rate_at(self.lr, self._synchronized("current_lr", "self.lr").step_count)

    def bind(self: _Self, net: Any) -> _Self:
        """Take the weights' names and layouts from a model, or their names from a dict. Steps call this."""
        backend, infos = _networks.weights_of(net)
        if not any(info.trainable for info in infos):
            raise InvalidValueError(_networks.NO_WEIGHTS)
        if isinstance(net, Mapping):
            self._optimizer_core.bind_weights(backend, infos)
        else:
            self._optimizer_core.bind_model(net, _describe_network)
        return self

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor | None, Tensor]]) -> UpdateReport:
        """Update the weights in place from `(gradient, weight)` pairs. A None gradient leaves its weight alone."""
        grads, weights = _unzip(grads_and_vars)
        with DeferSignals(allow_second_ctrl_c=True):
            report = self._optimizer_core.update(UpdateRequest(grads, weights)).report
        assert report is not None
        return report

    def gradient(self, loss: Tensor, weights: Iterable[Tensor], grad_clip: Clip | None = None) -> Gradients:
        """The gradients of a computed loss, on torch and Paddle. Elsewhere use `unistep.WithGrad`."""
        clip = check_clip("grad_clip", grad_clip)
        listed = _networks.listed_weights("weights", weights)[1]
        backend = _networks.backend_of_weights(listed)
        _networks.check_loss(backend, loss)
        grads = backend.gradient(loss, listed)
        _networks.check_dependence(grads, "weight")
        if clip is None:
            return grads
        read = attributes.reader(backend)
        needs = [not self.weight_attributes or read(f"weight_{i}", w).need_clip for i, w in enumerate(listed)]
        clipped = clip([grad if need else None for grad, need in zip(grads, needs, strict=True)], listed)
        return [new if need else old for new, old, need in zip(clipped, grads, needs, strict=True)]

    def describe(self) -> Description:
        """Each weight's settings for the next update, with its groups and its own attributes applied."""
        return Description(type(self).__name__, self._optimizer_core.describe())

    def engines(self) -> dict[str, EngineChoice]:
        """The engine of each weight that is known and not frozen, with the reason, by name."""
        return self._optimizer_core.engines()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the run has changed, as dicts, numbers and NumPy arrays."""
        with DeferSignals(allow_second_ctrl_c=True):
            return self._optimizer_core.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict()`, whole or not at all. State waits for a weight that has not appeared yet."""
        with DeferSignals(allow_second_ctrl_c=True):
            self._optimizer_core.load_state_dict(state)

    def _start(self) -> None:
        self._optimizer_core = OptimizerCore(self)

    def _synchronized(self, name: str, instead: str) -> OptimizerCore:
        """The core with its counts up to date, for the property `name`, which a rule must not read."""
        if TRACED in vars(self):
            raise TracingError(f"self.{name} would be read only once, when the rule is traced. Use {instead}.")
        self._optimizer_core.synchronize()
        return self._optimizer_core

    def __copy__(self) -> Any:
        raise InvalidTypeError(
            "A shallow copy would share this optimizer's state. Use state_dict() or copy.deepcopy()."
        )


def core_of(optimizer: Optimizer) -> OptimizerCore:
    """An optimizer's internal interface. It is a function, so that users' subclasses do not inherit it."""
    return optimizer._optimizer_core  # noqa: SLF001


def _describe_network(net: object) -> tuple[Backend, Sequence[WeightInfo], object]:
    return *_networks.weights_of(net), _networks.root(net)


def _unzip(pairs: Any) -> tuple[list[Tensor], list[Tensor]]:
    sides: Any = pairs.__reduce__()[1] if type(pairs) is zip else ()
    if len(sides) == 2 and sides[0] is not sides[1]:
        # Reading a zip's two iterators is quicker than running it, and shows if it would drop the end of one.
        grads, weights = list(sides[0]), list(sides[1])
        if len(grads) != len(weights):
            used_up = "" if grads and weights else " If one was a generator, it has been used up."
            raise InvalidValueError(f"apply_gradients got {len(grads)} gradients for {len(weights)} weights.{used_up}")
    else:
        if isinstance(pairs, Mapping) or not isinstance(pairs, Iterable):
            raise InvalidTypeError(f"{_USAGE}, not {type_name(pairs)}.")
        grads, weights = [], []
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InvalidTypeError(f"{_USAGE}, but item {len(grads)} is a {type_name(pair)}.")
            grads.append(pair[0])
            weights.append(pair[1])
    if not weights:
        raise InvalidValueError(f"{_USAGE}, and got none. A zip or a generator can be used only once.")
    return grads, weights


class Description(Mapping[str, Mapping[str, Any]]):
    """What `optimizer.describe()` gives. It prints as a table, and maps each weight's name to a dict of its settings.

    Besides the rule's hyperparameters, a dict has the weight's `aliases` and `shape`, the indices of its `groups`,
    whether it is `frozen`, and its `lr_scale`. `lr` is the next update's rate, with that factor. `l1_decay`,
    `l2_decay` and `need_clip` are a Paddle weight's own attributes.
    """

    def __init__(self, rule: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
        self._rule, self._rows = rule, rows

    def __getitem__(self, name: str) -> Mapping[str, Any]:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        from rich.cells import cell_len

        caption, table = self._cells()
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in table
        )
        return "\n".join([caption, *lines])

    def _repr_html_(self) -> str:
        caption, (head, *body) = self._cells()

        def row(tag: str, cells: Sequence[str]) -> str:
            inner = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{inner}</tr>"

        # The classes keep a notebook from reading dollar signs as formulas.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>'
            f"<thead>{row('th', head)}</thead><tbody>{''.join(row('td', cells) for cells in body)}</tbody></table>"
        )

    def _cells(self) -> tuple[str, list[list[str]]]:
        """A caption with what all weights share, and a table of the rest."""
        shown = {name: {key: _shown(key, value) for key, value in row.items()} for name, row in self._rows.items()}
        columns, shared = [], []
        for key, first in next(iter(shown.values())).items():
            usual = _shown(key, _USUAL[key]) if key in _USUAL else first
            if key in _ALWAYS_SHOWN or any(row[key] != usual for row in shown.values()):
                columns.append(key)
            elif key not in _USUAL:
                shared.append(f"{key}={first}")
        table = [["weight", *columns], *([name, *(row[key] for key in columns)] for name, row in shown.items())]
        return printable(f"{self._rule}({', '.join(shared)})"), [list(map(printable, row)) for row in table]


def _shown(key: str, value: Any) -> str:
    if key in ("aliases", "groups"):
        return ", ".join(map(str, value[:4])) + (f" and {len(value) - 4} more" if value[4:] else "") or "-"
    return f"{value:.6g}" if isinstance(value, float) else as_code(value)
