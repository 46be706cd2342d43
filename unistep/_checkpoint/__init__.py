"""The checkpoint file, and the way of a model's tensors into it and out of it. docs/checkpoints.md has the format."""
