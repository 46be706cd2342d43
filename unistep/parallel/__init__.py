"""Training on many processes."""

from unistep._distributed.communicator import Communicator
from unistep._distributed.connect import connect
from unistep._distributed.process_group import Traffic
from unistep.parallel._layers.layer import LayerParallel
from unistep.parallel._layers.reports import Solve, Solves

__all__ = ["Communicator", "LayerParallel", "Solve", "Solves", "Traffic", "connect"]
