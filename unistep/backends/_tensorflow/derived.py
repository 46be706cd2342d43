"""What layers work out from their variables once. On TensorFlow, only Keras's do."""

from unistep.backends._keras.derived import refresh

__all__ = ["refresh"]
