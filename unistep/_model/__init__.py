"""The training loop behind `unistep.Model`."""
