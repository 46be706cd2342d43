"""Checks of optimizers and clips on a backend's weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from unistep.backends._interface.tensors import Array
from unistep.clipping import ClipByGlobalNorm, ClipByNorm, ClipByValue
from unistep.optimizers import SGD, Adafactor, AdamW, Momentum, Muon, Optimizer
from unistep.testing import _formulas
from unistep.testing._check import TOLERANCE, Body, Subject, check, equal, numbers, refusal, require, same
from unistep.testing._formulas import RATE

_SUSPECTS = "Tensors.assign, Tensors.copy, Tensors.library"
_WEIGHT_SHAPES = ((4, 3), (5,), ())


def _follows(
    subject: Subject,
    make: Callable[..., Optimizer],
    rule: _formulas.Rule,
    engines: Sequence[str],
    clip: Callable[[list[Array]], list[Array]] = list,
) -> None:
    for engine in engines:
        optimizer = make(lr=RATE, engine=engine)
        run = _formulas.Reference(rule, [numbers(0, *shape) for shape in _WEIGHT_SHAPES])
        weights = [subject.weight(values) for values in run.weights]
        for count in range(1, 4):
            arrays = [numbers(count, *shape) for shape in _WEIGHT_SHAPES]
            grads = [subject.tensor(array) for array in arrays]
            report = optimizer.apply_gradients(zip(grads, weights, strict=True))
            run.update(clip(arrays))
            when = f"after update {count} on the {engine} engine"
            same(f"the gradients' norm {when}", report.grad_norm, _formulas.norm(*arrays), TOLERANCE)
            for weight, expected, grad, given in zip(weights, run.weights, grads, arrays, strict=True):
                subject.expect(f"a weight of shape {given.shape} {when}", weight, expected, TOLERANCE)
                subject.expect(f"a gradient, which must not be written, {when}", grad, given)


@check(_SUSPECTS)
def momentum_follows_its_formula(subject: Subject) -> None:
    """Nesterov's momentum under a clip by value gives the float64 formula's weights."""
    make = partial(Momentum, nesterov=True, grad_clip=ClipByValue(-1.0, 0.5))
    _follows(subject, make, _formulas.nesterov, subject.engines, lambda grads: [np.clip(g, -1, 0.5) for g in grads])


@check(_SUSPECTS)
def adamw_follows_its_formula(subject: Subject) -> None:
    """AdamW under a clip by the global norm gives the float64 formula's weights."""
    make = partial(AdamW, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0))
    _follows(subject, make, _formulas.adamw, subject.engines, partial(_formulas.clipped, limit=1.0))


@check(_SUSPECTS)
def adafactor_follows_its_formula(subject: Subject) -> None:
    """Adafactor, whose state has shapes of its own, gives the float64 formula's weights."""
    _follows(subject, Adafactor, _formulas.adafactor, ["auto"])


@check(_SUSPECTS)
def muon_follows_its_formula(subject: Subject) -> None:
    """Muon, which multiplies matrices, gives the float64 formula's weights."""
    _follows(subject, partial(Muon, ns_steps=2), _formulas.muon, ["auto"])


@check("Tensors.sum, Tensors.copy")
def clips_give_new_tensors(subject: Subject) -> None:
    """A clip that is called by itself gives the formula's tensors, and leaves its arguments alone."""
    arrays = [numbers(1, 2, 3), numbers(2, 2) / 8]
    grads = [subject.tensor(array) for array in arrays]
    for clip, expected in (
        (ClipByNorm(1.0), [_formulas.clipped([array], 1.0)[0] for array in arrays]),
        (ClipByGlobalNorm(1.0), _formulas.clipped(arrays, 1.0)),
    ):
        for result, wanted, grad, given in zip(clip(grads), expected, grads, arrays, strict=True):
            subject.expect(f"the result of {clip!r}", result, wanted, TOLERANCE)
            subject.expect(f"the argument of {clip!r}", grad, given)


@check("Tensors.sum, Tensors.loses_nan, and bool() and float() of a scalar tensor")
def the_guard_changes_nothing(subject: Subject) -> None:
    """One NaN or infinity in a gradient leaves all weights, state and counts as they were."""
    for engine in subject.engines:
        optimizer = Momentum(RATE, nesterov=True, on_nonfinite="raise", engine=engine)
        run = _formulas.Reference(_formulas.nesterov, [numbers(0, 3), numbers(1, 3)])
        weights = [subject.weight(values) for values in run.weights]
        for last in (1.0, np.nan, np.inf, -np.inf, 2.0):
            arrays = [numbers(2, 3), np.array([1.0, last, 1.0])]
            pairs = zip(map(subject.tensor, arrays), weights, strict=True)
            if np.isfinite(last):
                optimizer.apply_gradients(pairs)
                run.update(arrays)
            else:
                with refusal(f"a gradient with {last}", naming="weight_1"):
                    optimizer.apply_gradients(pairs)
            for weight, expected in zip(weights, run.weights, strict=True):
                subject.expect(f"a weight after a gradient with {last} ({engine} engine)", weight, expected, TOLERANCE)
        equal("(step_count, skip_count)", (optimizer.step_count, optimizer.skip_count), (2, 3))


@check("Tensors.describe, Tensors.addresses, Tensors.assign")
def gradients_may_lie_anywhere(subject: Subject) -> None:
    """A gradient may be None, transposed or broadcast, and a weight is followed when its memory is replaced."""
    tensors, start, grad = subject.tensors, numbers(0, 3, 3), numbers(1, 3, 3)
    for engine in subject.engines:
        optimizer, weight, idle = SGD(1.0, engine=engine), subject.weight(start), subject.weight(start)
        for what, tensor, values in (
            ("plain", subject.tensor(grad), grad),
            ("transposed", tensors.transpose(subject.tensor(grad), (1, 0)), grad.T),
            ("broadcast", tensors.library.broadcast_to(subject.tensor(grad[:1]), (3, 3)), grad[:1]),
        ):
            optimizer.apply_gradients([(tensor, weight), (None, idle)])
            subject.expect(f"a weight after a {what} gradient on the {engine} engine", weight, start - values)
            with tensors.evaluating(subject.device):
                tensors.assign(weight, subject.tensor(start))
        subject.expect("a weight whose gradient is None", idle, start)


@check("Tensors.describe")
def a_gradient_that_does_not_fit_is_refused(subject: Subject) -> None:
    """A gradient of another shape or type raises before any weight is written."""
    first, second = subject.weight([1.0, 2.0]), subject.weight([1.0, 2.0])
    for what, grad in {"shape": subject.tensor([1.0]), "type": subject.tensor([1, 2], "int32")}.items():
        with refusal(f"a gradient of another {what}", naming=what):
            SGD(1.0).apply_gradients([(subject.tensor([1.0, 1.0]), first), (grad, second)])
    subject.expect("the weight whose gradient did fit", first, [1.0, 2.0])


def _refuses(dtype: str) -> Body:
    def body(subject: Subject) -> None:
        """No such weight can be made, or its update must raise."""
        try:
            weight, grad = subject.weight([1.0], dtype), subject.tensor([1.0], dtype)
        except Exception:  # The framework itself refuses, in its own way.
            return
        if subject.tensors.describe(weight).dtype == dtype:
            with refusal(f"an update of a {dtype} weight", naming="complex" if dtype == "complex64" else dtype):
                SGD(engine="ops").apply_gradients([(grad, weight)])

    return body


def _float64_is_refused(subject: Subject) -> None:
    """No such weight can be made, or its update must raise. The widest type must be float32."""
    _refuses("float64")(subject)
    equal("widest_type()", subject.tensors.widest_type(subject.device), "float32")


@check("Tensors.cast, Tensors.from_numpy, Tensors.widest_type", float64=_float64_is_refused)
def float64_weights_keep_their_precision(subject: Subject) -> None:
    """Neither a float64 weight nor its rate passes through float32."""
    start, grad = numbers(0, 5) / 3, numbers(1, 5) / 7
    for engine in subject.engines:
        weight = subject.weight(start, "float64")
        SGD(RATE, engine=engine).apply_gradients([(subject.tensor(grad, "float64"), weight)])
        subject.expect(f"the weight on the {engine} engine", weight, start - RATE * grad, 1e-15)


def _has_a_master(subject: Subject, dtype: str, gap: float) -> None:
    """`gap` is the distance from 1 to the next number of the type."""
    for engine in subject.engines:
        optimizer, weight = SGD(gap / 4, engine=engine), subject.weight([1.0, 1.5], dtype)
        for _ in range(4):
            optimizer.apply_gradients([(subject.tensor([-1.0, 2.0], dtype), weight)])
        subject.expect(f"the weight on the {engine} engine", weight, [1 + gap, 1.5 - 2 * gap])
        equal("its type", subject.tensors.describe(weight).dtype, dtype)


@check("Tensors.cast, Tensors.assign", float16=_refuses("float16"))
def float16_weights_have_a_master(subject: Subject) -> None:
    """Updates that are too small for float16 add up in a float32 master."""
    _has_a_master(subject, "float16", 2.0**-10)


@check("Tensors.cast, Tensors.assign", bfloat16=_refuses("bfloat16"))
def bfloat16_weights_have_a_master(subject: Subject) -> None:
    """Updates that are too small for bfloat16 add up in a float32 master."""
    _has_a_master(subject, "bfloat16", 2.0**-7)


@check("Tensors.as_pairs, Tensors.from_pairs", complex64=_refuses("complex64"))
def complex_weights_are_pairs_of_reals(subject: Subject) -> None:
    """The real and imaginary parts are updated as two numbers, and lie in that order along a last axis."""
    start, grad, unit = numbers(0, 3, 2), numbers(1, 3, 2), np.array([1, 1j])
    subject.expect("as_pairs", subject.tensors.as_pairs(subject.tensor(start @ unit, "complex64")), start)
    for engine in subject.engines:
        optimizer, weight = AdamW(RATE, weight_decay=0.1, engine=engine), subject.weight(start @ unit, "complex64")
        optimizer.apply_gradients([(subject.tensor(grad @ unit, "complex64"), weight)])
        expected = _formulas.adamw(start, grad, {}, 1) @ unit
        subject.expect(f"the weight on the {engine} engine", weight, expected, TOLERANCE)
        require(subject.tensors.describe(weight).dtype == "complex64", "the weight is no longer complex64")
