"""Training on many processes: `connect` joins a job, and `LayerParallel` partitions a deep network's layers."""

from unistep._distributed.communicator import Communicator
from unistep._distributed.connect import connect
from unistep._distributed.process_group import Traffic
from unistep.parallel._layer_parallel import LayerParallel
from unistep.parallel._runner import Solve, Solves

__all__ = ["Communicator", "LayerParallel", "Solve", "Solves", "Traffic", "connect"]
