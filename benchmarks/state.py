"""bfloat16 state against float32: the update's time, the state's bytes, and the tutorials' final losses."""

import importlib
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks import timing, update
from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from unistep import TrainOneStep, WithLoss, named_weights
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import Adam, AdamW
from unistep.optimizers._base import core_of
from unistep.schedules import WarmupCosine

TYPES = {"float32": None, "bfloat16": "bfloat16"}
TARGETS = {"torch": 1.0, "paddle": 1.0, "mindspore": 1.0, "tensorflow": None}  # Speed-ups at 25M weights.
SEEDS, STANDARD_ERRORS = 10, 3


def _megabytes(optimizer):
    core = core_of(optimizer)
    held = (parameter.held(core.backend.tensors, name) for parameter in core.parameters for name in parameter.state)
    return sum(entry.nbytes for entry in held) / 1e6


def speed(framework, options):
    """AdamW with a global-norm clip and the guard on."""
    native = importlib.import_module(f"benchmarks.native.with_{framework}")
    yield "| Case | float32, MB | bfloat16, MB | float32, ms | bfloat16, ms | Speed-up (quartiles) | Target |", True
    yield "|---|--:|--:|--:|--:|--:|--:|", True
    for size in options.sizes:
        data, sides, sizes = update.data(size), [], []
        for name, state_dtype in TYPES.items():
            clip = ClipByGlobalNorm(CLIP_NORM)
            optimizer = AdamW(LR, weight_decay=WEIGHT_DECAY, grad_clip=clip, state_dtype=state_dtype)
            sides.append(update.unistep_side(native, optimizer, *data)._replace(name=name))
            timing.run(sides[-1], 1)
            sizes.append(_megabytes(optimizer))
        # Each of four updates moves a weight by about LR, and the rounded state changes that by under 1%.
        result = update.compare(sides[1], sides[:1], options.rounds, tolerance=0.04 * LR)
        line, reached = update.row(f"{framework}, {size}", result, TARGETS[framework] if size == "large" else None)
        yield line.replace("| float32 |", "| {:.1f} | {:.1f} |".format(*sizes)), reached


def _on_digits(net, framework, optimizer, epochs, training):
    """The mean loss of the last epoch."""
    step = TrainOneStep(WithLoss(net, framework.cross_entropy), optimizer)
    return [np.mean([step(*batch) for batch in training]) for _ in range(epochs)][-1]


def _quickstart(framework, seed, options):
    import digits
    import quickstart as tutorial

    layers = framework.mlp(tutorial.PIXELS, tutorial.HIDDEN, tutorial.DIGITS)
    net, training = framework.sequential(framework.nn.Flatten(), layers), digits.load(tutorial.BATCH_SIZE, seed)[0]
    optimizer = AdamW(lr=0.01, grad_clip=ClipByGlobalNorm(1.0), **options)
    return _on_digits(net, framework, optimizer, tutorial.EPOCHS, training)


def _cnn(framework, seed, options):
    import cnn as tutorial
    import digits

    training = digits.load(seed=seed)[0]
    optimizer = AdamW(lr=WarmupCosine(0.03, warmup_steps=5, total_steps=tutorial.EPOCHS * len(training)), **options)
    return _on_digits(framework.cnn(dropout=0.25), framework, optimizer, tutorial.EPOCHS, training)


def _gan(framework, seed, options):
    """The generator's mean loss over the last quarter of the rounds."""
    import gan as tutorial

    generator, critic, mean = framework.mlp(tutorial.NOISE, 16, 2), framework.mlp(2, 32, 1), framework.mean
    train_critic = TrainOneStep(
        lambda real, noise: mean((critic(real) - 1) ** 2) + mean(critic(generator(noise)) ** 2),
        Adam(lr=0.03, beta_1=0.5, **options),
        named_weights(critic),
    )
    train_generator = TrainOneStep(
        lambda noise: mean((critic(generator(noise)) - 1) ** 2),
        Adam(lr=0.005, beta_1=0.5, **options),
        named_weights(generator),
    )
    random, found = np.random.default_rng(seed), []
    for _ in range(tutorial.ROUNDS):
        noise = random.normal(size=(tutorial.BATCH_SIZE, tutorial.NOISE))
        train_critic(random.normal(tutorial.CENTRE, tutorial.SPREAD, (tutorial.BATCH_SIZE, 2)), noise)
        found.append(train_generator(noise))
    return np.mean(found[-tutorial.ROUNDS // 4 :])


def losses(options):
    """The tutorials' models and settings, on torch. A seed gives both runs the same start and the same batches."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from networks import Torch

    yield "| Tutorial | float32, mean ± s.d. | bfloat16, mean ± s.d. | Difference ± s.e. | Target |", True
    yield "|---|--:|--:|--:|--:|", True
    for name, train in {"quickstart": _quickstart, "cnn": _cnn, "gan": _gan}.items():
        plain = [float(train(Torch(seed), seed, {})) for seed in range(SEEDS)]
        rounded = [float(train(Torch(s), s, {"state_dtype": "bfloat16", "rounding_seed": s})) for s in range(SEEDS)]
        differences = [b - a for a, b in zip(plain, rounded, strict=True)]
        difference, error = statistics.mean(differences), statistics.stdev(differences) / SEEDS**0.5
        cells = [f"{statistics.mean(each):.4f} ± {statistics.stdev(each):.4f}" for each in (plain, rounded)]
        reached = abs(difference) <= STANDARD_ERRORS * error
        verdict = f"within {STANDARD_ERRORS} s.e." + ("" if reached else " MISSED")
        yield f"| {name} | {' | '.join(cells)} | {difference:+.4f} ± {error:.4f} | {verdict} |", reached
