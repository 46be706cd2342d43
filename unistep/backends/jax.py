"""unistep's optimizers for JAX code that has a training step of its own."""

from unistep.backends._jax.functional import OptaxState, OptaxTransformation, as_optax

__all__ = ["OptaxState", "OptaxTransformation", "as_optax"]
