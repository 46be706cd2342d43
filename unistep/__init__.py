"""One optimizer and one training step for torch, TensorFlow/Keras, Paddle, MindSpore, JAX and NumPy."""

import importlib as _importlib
import typing as _typing

from unistep._utils.errors import (
    CheckpointError,
    CommunicationError,
    ConvergenceWarning,
    FileError,
    InvalidAttributeError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    MissingFrameworkError,
    NonFiniteError,
    NonFiniteWarning,
    OtherRankError,
    TracingError,
    UnistepError,
    UnistepWarning,
    UnsupportedError,
)
from unistep._version import __version__ as __version__
from unistep.backends._registry import SELECTED as _SELECTED

# The rest is imported on first use, so a program waits only for the parts that it needs.
_MODULES = (
    "callbacks",
    "clipping",
    "inverse",
    "maths",
    "metrics",
    "optimizers",
    "parallel",
    "porting",
    "schedules",
    "transforms",
)
_HOMES = {
    "CompileChoice": "_steps.forward_backward",
    "History": "_model.history",
    "LoadReport": "_steps.checkpoint",
    "Model": "_model.model",
    "StepReport": "_steps.state",
    "TrainOneStep": "_steps.train_one_step",
    "TrainOneStepWithGradientClipping": "_steps.train_one_step",
    "WithGrad": "_steps.objective",
    "WithLoss": "_steps.with_loss",
    "named_weights": "_networks",
    "skip_extra_state": "_checkpoint.extra_states",
    "to_numpy": "_networks",
    "trainable_weights": "_networks",
}

if _typing.TYPE_CHECKING:
    from unistep import (
        callbacks,
        clipping,
        inverse,
        maths,
        metrics,
        optimizers,
        parallel,
        porting,
        schedules,
        transforms,
    )
    from unistep._checkpoint.extra_states import skip_extra_state
    from unistep._model.history import History
    from unistep._model.model import Model
    from unistep._networks import named_weights, to_numpy, trainable_weights
    from unistep._steps.checkpoint import LoadReport
    from unistep._steps.forward_backward import CompileChoice
    from unistep._steps.objective import WithGrad
    from unistep._steps.state import StepReport
    from unistep._steps.train_one_step import TrainOneStep, TrainOneStepWithGradientClipping
    from unistep._steps.with_loss import WithLoss
else:

    def __getattr__(name):
        if name in _MODULES:
            return _importlib.import_module(f"unistep.{name}")
        if name in _HOMES:
            globals()[name] = found = getattr(_importlib.import_module(f"unistep.{_HOMES[name]}"), name)
            return found
        raise AttributeError(f"module 'unistep' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


BACKEND: str | None = _SELECTED
"""The backend that `UNISTEP_BACKEND` chose at import, or None if each object takes its own from its model."""

__all__ = [
    "BACKEND",
    "CheckpointError",
    "CommunicationError",
    "CompileChoice",
    "ConvergenceWarning",
    "FileError",
    "History",
    "InvalidAttributeError",
    "InvalidTypeError",
    "InvalidValueError",
    "LoadReport",
    "MissingFileError",
    "MissingFrameworkError",
    "Model",
    "NonFiniteError",
    "NonFiniteWarning",
    "OtherRankError",
    "StepReport",
    "TracingError",
    "TrainOneStep",
    "TrainOneStepWithGradientClipping",
    "UnistepError",
    "UnistepWarning",
    "UnsupportedError",
    "WithGrad",
    "WithLoss",
    "callbacks",
    "clipping",
    "inverse",
    "maths",
    "metrics",
    "named_weights",
    "optimizers",
    "parallel",
    "porting",
    "schedules",
    "skip_extra_state",
    "to_numpy",
    "trainable_weights",
    "transforms",
]
