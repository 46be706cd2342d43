"""Tools for moving a model and its training from one framework to another."""

from unistep.porting._native import from_native

__all__ = ["from_native"]
