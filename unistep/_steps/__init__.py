"""The training step and its parts. Start at `train_one_step.TrainOneStep.__call__`."""
