"""Random edits with training between them, a save, and a load into the same edited model built anew."""

import warnings

import numpy as np

import unistep
from tests.checkpoint.edits.editable import batch, editable
from unistep import NonFiniteWarning
from unistep._steps.train_one_step import state_of
from unistep.optimizers import Adafactor, AdamW, Group, Momentum, ScheduleFreeAdamW
from unistep.transforms import GradientNoise

QUICK = {"numpy": 12, "torch": 10, "paddle": 6, "mindspore": 1, "tensorflow": 1, "jax": 1}
RULES = (AdamW, Momentum, Adafactor, ScheduleFreeAdamW)


def optimizer_for(seed):
    groups = [Group("layer1*", lr_scale=0.5, optional=True), Group("*.0.*", lr_scale=0.25, optional=True)]
    noise = [GradientNoise(1e-3)] * (seed % 5 == 4)  # It follows from the weights' positions.
    return RULES[seed % len(RULES)](lr=0.01, groups=groups[: seed % 3], transforms=noise)


def future(step, start, spoiled):
    """The losses of the next calls, one of which may be skipped, and then all that the run has."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NonFiniteWarning)
        calls = ((batch(start + n), np.float32(np.nan if n == spoiled else 1)) for n in range(4))
        found = {"losses": [step(ids, label * factor) for (ids, label), factor in calls]}
    step.flush()
    for name, saved in step.optimizer.state_dict()["weights"].items():
        found |= {f"{name}/{entry}": value for entry, value in saved["state"].items()} if saved["step"] else {}
    found |= {name: unistep.to_numpy(each) for name, each in state_of(step).objective.model_tensors().named().items()}
    with step.averaged_weights():
        return found | {
            f"ema/{n}": unistep.to_numpy(each) for n, each in state_of(step).objective.model_tensors().named().items()
        }


def check(framework, seed, path):
    choices = np.random.default_rng(seed)
    options = {"accumulate": int(choices.integers(1, 4)), "ema": 0.8, "compile": "auto" if seed % 2 else False}
    sparse, spoiled = seed % 4 == 1, choices.integers(-1, 2)
    count = len(editable(framework, 0).edits())
    # An edit, the number that it takes, and how many calls come before it.
    script = choices.integers([count, 30, 3], size=(5, 3)).tolist()
    script[0][2], last_calls = 3, int(choices.integers(2))

    def run():
        model, calls = editable(framework, 0, sparse), iter(range(100))
        step = model.step(optimizer_for(seed), **options)
        for edit, number, before in script:
            for _ in range(before):
                step(*batch(next(calls)))
            model.edits()[edit](number)
        for _ in range(last_calls):
            step(*batch(next(calls)))
        return step

    step, rebuilt = run(), editable(framework, 1, sparse)
    told = f"seed {seed}: {options}, {[(rebuilt.edits()[e].__name__, *rest) for e, *rest in script]}, {last_calls}"
    step.save(path)
    expected = future(step, 100, spoiled)
    for edit, number, _ in script:
        if rebuilt.edits()[edit].__name__ != "freeze_or_thaw":  # That is the load's job.
            rebuilt.edits()[edit](number)
    for resumed in (rebuilt.step(optimizer_for(seed), **options), step):
        assert resumed.load(path).not_carried == (), told
        np.testing.assert_equal(future(resumed, 100, spoiled), expected, told)
    if framework.name in ("numpy", "torch"):
        np.testing.assert_equal(future(run(), 100, spoiled), expected, f"The save changed the run. {told}")


def test_a_run_goes_on_exactly_after_any_edits(framework, tmp_path, pytestconfig):
    count = QUICK[framework.name] * (10 if pytestconfig.getoption("--long") else 1)
    for seed in range(count):
        check(framework, seed, tmp_path / "run")
