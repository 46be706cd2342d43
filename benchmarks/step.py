"""A whole step of a small MLP, compiled by compile="auto" and eager."""

import numpy as np

from benchmarks import timing
from unistep import TrainOneStep, WithLoss, to_numpy, trainable_weights
from unistep.optimizers import AdamW

FRAMEWORKS = ("tensorflow", "mindspore")
WIDTHS, BATCH, CHECKED_STEPS, TOLERANCE = (64, 128, 128, 10), 32, 10, 1e-5


def _tensorflow():
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "tanh") for width in WIDTHS[1:-1]]
    model = keras.Sequential([keras.Input(WIDTHS[:1]), *hidden, keras.layers.Dense(WIDTHS[-1])])
    return WithLoss(model, keras.losses.MeanSquaredError())


def _mindspore():
    import mindspore
    from mindspore import nn

    mindspore.set_seed(0)
    hidden = [nn.Dense(*WIDTHS[index : index + 2], activation="tanh") for index in range(len(WIDTHS) - 2)]
    return WithLoss(nn.SequentialCell([*hidden, nn.Dense(*WIDTHS[-2:])]), nn.MSELoss())


def _side(framework, setting, batch):
    with_loss = _tensorflow() if framework == "tensorflow" else _mindspore()
    step = TrainOneStep(with_loss, AdamW(1e-3), compile=setting)
    for _ in range(CHECKED_STEPS):
        step(*batch)
    if step.compilation.compiled is not bool(setting):
        raise RuntimeError(f"compile={setting!r} gave {step.compilation}")
    weights = trainable_weights(with_loss)
    return timing.Side(setting, lambda number: None, lambda: step(*batch), lambda: list(map(to_numpy, weights)))


def step(framework, options):
    random = np.random.default_rng(0)
    batch = [random.normal(size=(BATCH, width)).astype("float32") for width in (WIDTHS[0], WIDTHS[-1])]
    sides = [_side(framework, setting, batch) for setting in ("auto", False)]
    error = max(np.abs(a - b).max() for a, b in zip(*(side.weights() for side in sides), strict=True))
    compiled, eager = timing.in_turns(sides, options.rounds).values()
    ratio = timing.Spread.of([b / a for a, b in zip(compiled, eager, strict=True)])
    cells = [f"{np.median(times) * 1e3:.2f}" for times in (compiled, eager)]
    cells.append(f"{ratio.median:.1f}× ({ratio.low:.1f}–{ratio.high:.1f})" + ("" if ratio.median > 1 else " MISSED"))
    cells.append(f"{error:.1e}" + ("" if error <= TOLERANCE else " MISSED"))
    yield '| Backend | `"auto"`, ms | `False`, ms | Speed-up (quartiles) | Largest difference in a weight |', True
    yield "|---|--:|--:|--:|--:|", True
    yield f"| {framework} | {' | '.join(cells)} |", ratio.median > 1 and error <= TOLERANCE
