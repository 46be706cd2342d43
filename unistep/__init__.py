"""One optimizer and one training step for torch, TensorFlow/Keras, Paddle and MindSpore."""

from unistep import callbacks, clipping, inverse, maths, metrics, optimizers, parallel, schedules, transforms
from unistep._errors import (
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
    TracingError,
    UnistepError,
    UnistepWarning,
    UnsupportedError,
)
from unistep._model.history import History
from unistep._model.model import Model
from unistep._steps.passes import CompileChoice
from unistep._steps.saving import LoadReport
from unistep._steps.train_one_step import TrainOneStep, TrainOneStepWithGradientClipping
from unistep._steps.updating import StepReport
from unistep._steps.weights import named_weights, to_numpy, trainable_weights
from unistep._steps.with_grad import WithGrad
from unistep._steps.with_loss import WithLoss
from unistep._version import __version__ as __version__
from unistep.backends._registry import SELECTED as _SELECTED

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
    "schedules",
    "to_numpy",
    "trainable_weights",
    "transforms",
]
