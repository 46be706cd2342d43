"""One row a schedule, with no argument at its default: (value, another value) by argument."""

from unistep import schedules
from unistep.schedules import ExponentialDecay, ReduceOnPlateau, StepDecay


def harmonic(t):
    return 1 / (1 + t)


def constant(t):
    return 0.5


RATE = (0.5, 0.4)
WARMUP = {"learning_rate": RATE, "warmup_steps": (5, 6), "total_steps": (30, 31)}
ENDS = {"end_lr": (0.01, 0.02), "start_lr": (0.1, 0.2)}
TABLE = {
    "StepDecay": {"learning_rate": RATE, "step_size": (7, 8), "gamma": (0.6, 0.7)},
    "MultiStepDecay": {"learning_rate": RATE, "milestones": ([3, 10, 11], [3, 10, 12]), "gamma": (0.6, 0.7)},
    "ExponentialDecay": {"learning_rate": RATE, "gamma": (0.9, 0.8)},
    "NaturalExpDecay": {"learning_rate": RATE, "gamma": (0.07, 0.08)},
    "InverseTimeDecay": {"learning_rate": RATE, "gamma": (0.3, 0.4)},
    "PolynomialDecay": {
        "learning_rate": RATE,
        "decay_steps": (13, 14),
        "end_lr": (0.02, 0.03),
        "power": (1.7, 0.5),
        "cycle": (True, False),
    },
    "CosineAnnealingDecay": {"learning_rate": RATE, "T_max": (17, 18), "eta_min": (0.03, 0.04)},
    "NoamDecay": {"d_model": (48, 64), "warmup_steps": (9, 10), "learning_rate": RATE},
    "PiecewiseDecay": {"boundaries": ([4, 9], [4, 10]), "values": ([0.3, 0.7, 0.1], [0.3, 0.7, 0.2])},
    "LinearWarmup": {"learning_rate": RATE, "warmup_steps": (6, 7), "start_lr": (0.1, 0.2), "end_lr": (0.6, 0.7)},
    "LambdaDecay": {"learning_rate": RATE, "lr_lambda": (harmonic, constant)},
    "ReduceOnPlateau": {
        "learning_rate": RATE,
        "mode": ("max", "min"),
        "factor": (0.5, 0.6),
        "patience": (1, 2),
        "threshold": (0.1, 0.5),
        "threshold_mode": ("abs", "rel"),
        "cooldown": (2, 3),
        "min_lr": (0.01, 0.1),
        "epsilon": (1e-3, 0.1),
    },
    "WarmupCosine": WARMUP | ENDS,
    "WarmupStableDecay": WARMUP | {"decay_steps": (10, 11)} | ENDS | {"decay": ("sqrt", "cosine")},
    "CosineRestarts": {"learning_rate": RATE, "T_0": (4, 5), "T_mult": (3, 2), "eta_min": (0.03, 0.04)},
    "OneCycle": {
        "max_lr": RATE,
        "total_steps": (41, 42),
        "pct_start": (0.25, 0.35),
        "anneal_strategy": ("linear", "cos"),
        "div_factor": (10.0, 20.0),
        "final_div_factor": (50.0, 5.0),
        "three_phase": (True, False),
    },
    "Join": {
        "schedules": ([0.3, ExponentialDecay(0.5, 0.9), harmonic], [0.3, 0.5, harmonic]),
        "boundaries": ([3, 12], [4, 12]),
    },
    "Manual": {"schedule": (StepDecay(0.5, 3, 0.6), harmonic)},
}
# Climbs by 0.3 at a time, then wanders.
METRICS = [10 + 0.3 * n for n in range(8)] + [12 + 0.05 * (n * 7 % 11) for n in range(52)]


def arguments(name, **changes):
    return {argument: value for argument, (value, _) in TABLE[name].items()} | changes


def build(name, **changes):
    return getattr(schedules, name)(**arguments(name, **changes))


def rates(schedule, count=60):
    """The first rates, with a step after each where the schedule is moved by hand."""
    found = []
    for t in range(count):
        found.append(schedule(t))
        if isinstance(schedule, ReduceOnPlateau):
            schedule.step(METRICS[t])
        elif isinstance(schedule, schedules.Manual):
            schedule.step()
    return found
