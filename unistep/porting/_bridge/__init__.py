"""Makes a function from one framework differentiable inside another."""

from unistep.porting._bridge.function import Bridge, bridge

__all__ = ["Bridge", "bridge"]
