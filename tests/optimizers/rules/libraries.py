"""Other libraries' optimizers, in float64, called as the formulas are and with unistep's keywords."""

import contextlib
from unittest import mock

from tests import frameworks

TORCH_NAMES = {"Momentum": "SGD", "Nadam": "NAdam"}

# The options that give another framework's rule, at the values that give the library's own.
NEUTRAL = {
    "decoupled_weight_decay": False,
    "lr_in_momentum": False,
    "eps_in_root": False,
    "initial_variance": 0,
    "bias_correction": "moments",
    "eps_placement": "gradient",
    "trust_ratio": True,
}


def _without_neutral(arguments):
    return {key: value for key, value in arguments.items() if (key, value) not in NEUTRAL.items()}


def torch_keywords(name, arguments):
    """A full set of our arguments, as torch spells them."""
    keywords = dict(arguments) if name in ("Nadam", "RAdam") else _without_neutral(arguments)
    keywords.pop("lazy", None)
    if name == "Muon":
        return {key: keywords[key] for key in keywords.keys() - {"adamw", "beta_1", "beta_2", "adamw_eps"}}
    if name == "Adafactor":
        keywords["eps"] = keywords["eps"], keywords.pop("min_scale")
        keywords["beta2_decay"], keywords["d"] = keywords.pop("beta_2_decay"), keywords.pop("clip_threshold")
    if name == "RMSprop":
        keywords["alpha"] = keywords.pop("rho")
    if "beta_1" in keywords:
        keywords["betas"] = keywords.pop("beta_1"), keywords.pop("beta_2")
    return keywords


def torch_class(name):
    if name == "ScheduleFreeAdamW":
        from schedulefree import AdamWScheduleFree

        return AdamWScheduleFree
    import torch

    return getattr(torch.optim, TORCH_NAMES.get(name, name))


@contextlib.contextmanager
def _default_type(dtype):
    """torch keeps scalar state, such as Nadam's product, in the default type."""
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def in_torch(name, w, steps, **arguments):
    import torch

    if name == "Muon" and (arguments["adamw"] or w.ndim != 2):
        shared = {key: arguments[key] for key in ("beta_1", "beta_2", "weight_decay")}
        return in_torch("AdamW", w, steps, eps=arguments["adamw_eps"], **shared)
    weight, trajectory = torch.nn.Parameter(torch.tensor(w)), []
    with _default_type(weight.dtype):
        optimizer = torch_class(name)([weight], **torch_keywords(name, arguments))
        if name == "ScheduleFreeAdamW":
            optimizer.train()
        for _, grad, lr in steps:
            weight.grad, optimizer.param_groups[0]["lr"] = torch.tensor(grad, dtype=weight.dtype), lr
            optimizer.step()
            trajectory.append(weight.detach().numpy().copy())
    return trajectory


def in_torch_without_bfloat16(name, w, steps, **arguments):
    """torch's own Muon, with the one cast that rounds it taken out."""
    import torch

    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        return in_torch(name, w, steps, **arguments)


def keras_class(name):
    frameworks.load("tensorflow")  # It sets up the devices, which must come before any other use.
    import keras

    return getattr(keras.optimizers, name)


def keras_keywords(arguments):
    spellings = {"lr": "learning_rate", "lr_power": "learning_rate_power", "eps": "epsilon"}
    return {spellings.get(key, key): value for key, value in _without_neutral(arguments).items()}


def in_keras(name, w, steps, **arguments):
    # Ftrl's decay is TensorLayerX's, which adds it to the gradient before calling Keras.
    penalty = arguments.pop("weight_decay") if name == "Ftrl" else 0
    optimizer, tensorflow = keras_class(name)(**keras_keywords(arguments)), frameworks.load("tensorflow")
    weight = tensorflow.weight(w, "float64")
    for _, grad, lr in steps:
        optimizer.learning_rate = lr
        optimizer.apply_gradients([(tensorflow.tensor(grad + penalty * w, "float64"), weight)])
        yield (w := tensorflow.numpy(weight))
