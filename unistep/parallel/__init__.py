"""Training on many processes."""

from unistep._communication.communicator import Communicator
from unistep._communication.connect import connect
from unistep._communication.wire import Traffic
from unistep.parallel._layers.layer import LayerParallel
from unistep.parallel._layers.reports import Solve, Solves

__all__ = ["Communicator", "LayerParallel", "Solve", "Solves", "Traffic", "connect"]
