"""Every rule that torch also has, at its defaults, against torch's fastest setting."""

import functools
import inspect

from benchmarks import timing, update
from unistep import optimizers

TARGET = 4  # For an elementwise rule of which torch has no fused form, on the large size.
MATRIX_ROUNDS = 2  # One update of Muon takes seconds, and torch's far longer on a CPU without bfloat16.

# Our name and torch's.
RULES = {
    "SGD": "SGD",
    "Momentum": "SGD",
    "Adam": "Adam",
    "AdamW": "AdamW",
    "Adagrad": "Adagrad",
    "Adadelta": "Adadelta",
    "RMSprop": "RMSprop",
    "Adamax": "Adamax",
    "Nadam": "NAdam",
    "RAdam": "RAdam",
    "Adafactor": "Adafactor",
    "Muon": "Muon",
}
NOT_ELEMENTWISE = ("Adafactor", "Muon")


def _settings(theirs):
    """The arguments among which torch's fastest is."""
    parameters = inspect.signature(theirs).parameters
    if "fused" in parameters:
        return [{"fused": True}]
    return [{"foreach": True}, {"foreach": False}] if "foreach" in parameters else [{}]


def _compare(name, size, arrays, gradient_sets, rounds):
    # Imported here, because importing torch changes the thread settings of the other suites' processes.
    import torch

    from benchmarks.native import with_torch

    theirs, tolerance = getattr(torch.optim, RULES[name]), 1e-5
    if name == "Muon":
        # torch's takes only matrices, and iterates in bfloat16.
        arrays, *gradient_sets = ([array for array in each if array.ndim == 2] for each in (arrays, *gradient_sets))
        rounds, tolerance = min(rounds, MATRIX_ROUNDS), 1e-4
    arguments, settings = {"momentum": 0.9} if name == "Momentum" else {}, _settings(theirs)
    others = [
        with_torch.side(
            f"{RULES[name]}({', '.join(f'{key}={value}' for key, value in (arguments | setting).items())})",
            functools.partial(theirs, **arguments, **setting),
            arrays,
            gradient_sets,
        )
        for setting in settings
    ]
    ours = update.unistep_side(with_torch, getattr(optimizers, name)(), arrays, gradient_sets)
    has_target = size == "large" and name not in NOT_ELEMENTWISE and "fused" not in settings[0]
    reference = None
    if name == "Adafactor":
        # torch's float32 norm of millions of elements is off by 2e-4, and its step with it.
        wide = [[array.astype("float64") for array in each] for each in (arrays, *gradient_sets)]
        reference = with_torch.side("Adafactor in float64", theirs, wide[0], wide[1:])
    result = update.compare(ours, others, rounds, tolerance, reference)
    return update.row(f"{name}, {size}", result, TARGET if has_target else None)


def _streaming(size, arrays, gradient_sets, rounds):
    """RMSprop against torch's plainest operations over the same bytes, which is as fast as memory allows."""
    import torch

    from benchmarks.native import with_torch

    weight, state, grad = (torch.ones(sum(array.size for array in arrays)) for _ in range(3))

    def stream():
        grad.sum()  # The guard's read. Then one more read of it, and a read and a write of the other two.
        weight.add_(grad)
        state.neg_()

    plain = timing.Side("plain streaming", lambda number: None, stream, None, same_maths=False)
    ours = update.unistep_side(with_torch, optimizers.RMSprop(), arrays, gradient_sets)
    return update.row(f"RMSprop's bytes, {size}", update.compare(ours, [plain], rounds), None)


def rules(options):
    """With the guard on and no clip, on the large size, or on the sizes given if that is not among them."""
    yield update.HEADER, True
    for size in ["large"] if "large" in options.sizes else options.sizes:
        arrays, gradient_sets = update.data(size)
        for name in RULES:
            yield _compare(name, size, arrays, gradient_sets, options.rounds)
        yield _streaming(size, arrays, gradient_sets, options.rounds)
