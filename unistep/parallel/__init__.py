"""Training on many processes."""

from unistep._communication.communicator import Communicator
from unistep._communication.connect import connect
from unistep._communication.wire import Traffic

__all__ = ["Communicator", "Traffic", "connect"]
