"""The checkpoint file, and the way of a model's tensors into it and out of it. docs/reference/formats.md has the format."""
