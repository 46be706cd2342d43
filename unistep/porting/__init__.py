"""Tools for moving a model and its training from one framework to another."""

from unistep._checkpoint.carrying.mapping import FeatureMap
from unistep.backends._registered import register_layout

__all__ = ["FeatureMap", "register_layout"]
