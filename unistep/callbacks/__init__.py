"""What `Model.train` can do besides training."""

from unistep._model.run import Callback, Run
from unistep.callbacks._files import Checkpoint, CSVLog
from unistep.callbacks._schedules import Plateau, StepSchedule
from unistep.callbacks._stopping import EarlyStop

__all__ = ["CSVLog", "Callback", "Checkpoint", "EarlyStop", "Plateau", "Run", "StepSchedule"]
