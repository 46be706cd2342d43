"""Training on many processes."""

from unistep._communication.communicator import Communicator
from unistep._communication.connect import connect
from unistep._communication.wire import Traffic
from unistep.parallel._layers.layer import LayerParallel

__all__ = ["Communicator", "LayerParallel", "Traffic", "connect"]
