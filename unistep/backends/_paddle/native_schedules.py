"""Reads a `paddle.optimizer.lr` scheduler."""

from __future__ import annotations

from typing import Any

from paddle.optimizer import lr

from unistep.backends._native import SCHEDULE_ADVICE, Rate, Request, Spec, known_class, refuse_schedule, spec

# unistep has these under the same names, with these arguments and `learning_rate`.
_ALIKE = {
    "NoamDecay": "d_model warmup_steps",
    "NaturalExpDecay": "gamma",
    "InverseTimeDecay": "gamma",
    "PolynomialDecay": "decay_steps end_lr power cycle",
    "ExponentialDecay": "gamma",
    "MultiStepDecay": "milestones gamma",
    "StepDecay": "step_size gamma",
    "LambdaDecay": "lr_lambda",
    "CosineAnnealingDecay": "T_max eta_min",
    "ReduceOnPlateau": "mode factor patience threshold threshold_mode cooldown min_lr epsilon",
}
_KINDS = (*_ALIKE, "PiecewiseDecay", "LinearWarmup", "LinearLR", "CosineAnnealingWarmRestarts", "OneCycleLR")


def read(native: Any, request: Request) -> tuple[Rate, int | None]:
    """The rate, and how often it has been stepped."""
    if not isinstance(native, lr.LRScheduler):
        return float(native), None
    if request.leaves_out("schedule"):
        return float(native()), None
    return _schedule(native), int(native.last_epoch)


def _schedule(native: Any) -> Spec:
    kind, first = known_class(native, lr, _KINDS, SCHEDULE_ADVICE), native.base_lr
    match kind:
        case "PiecewiseDecay":
            # Paddle allows values to spare, and ends on the last.
            values = [*native.values[: len(native.boundaries)], native.values[-1]]
            return spec(kind, boundaries=list(native.boundaries), values=values)
        case "LinearWarmup":
            after = native.learning_rate
            # The warm-up steps its schedule with an epoch, which these two take for something else.
            if isinstance(after, lr.ReduceOnPlateau | lr.LinearLR):
                refuse_schedule(f"a LinearWarmup of a {type(after).__name__}")
            after = _schedule(after) if isinstance(after, lr.LRScheduler) else float(after)
            return spec(kind, learning_rate=after, **_attributes(native, "warmup_steps start_lr end_lr"))
        case "LinearLR":
            start, end = first * native.start_factor, first * native.end_factor
            return spec("PolynomialDecay", learning_rate=start, decay_steps=native.total_steps, end_lr=end)
        case "CosineAnnealingWarmRestarts":
            if native.T_cur % 1:
                refuse_schedule("a CosineAnnealingWarmRestarts that is stepped by fractions of an epoch")
            return spec("CosineRestarts", learning_rate=first, **_attributes(native, "T_0 T_mult eta_min"))
        case "OneCycleLR":
            return _one_cycle(native)
    found = spec(kind, learning_rate=first, **_attributes(native, _ALIKE[kind]))
    if kind == "ReduceOnPlateau":
        best = None if native.best is None else float(native.best)
        counts = {"bad_steps": native.num_bad_epochs, "cooldown_left": native.cooldown_counter}
        return found._replace(state={"lr": native.last_lr, "best": best, **counts})
    return found


def _attributes(native: Any, names: str) -> dict[str, Any]:
    return {name: getattr(native, name) for name in names.split()}


def _one_cycle(native: Any) -> Spec:
    first, peak, *_, last = native._lr_config
    if not last:
        refuse_schedule("a OneCycleLR that ends at a rate of 0")
    # Paddle keeps only what it has worked out from these three. Rounding gives back the numbers that were written.
    ratios = {
        "pct_start": (native._step_config[1] + 1) / native.total_steps,
        "div_factor": peak / first,
        "final_div_factor": first / last,
    }
    return spec(
        "OneCycle",
        max_lr=peak,
        total_steps=native.total_steps,
        anneal_strategy="cos" if native.anneal_func == native._cos_annealing else "linear",
        three_phase=len(native._lr_config) == 4,
        **{name: float(f"{value:.12g}") for name, value in ratios.items()},
    )
