"""What every backend implements: `Backend` for models and autodiff, and `Tensors` for memory and operations."""
