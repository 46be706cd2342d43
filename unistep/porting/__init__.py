"""Tools for moving a model and its training from one framework to another."""

from unistep._checkpoint.convert.feature_maps import FeatureMap
from unistep._recording.compare import Comparison, StepComparison, compare
from unistep._recording.phases import Difference
from unistep.backends._shared.weights import register_layout
from unistep.porting._bridge import Bridge, bridge
from unistep.porting._native import from_native

__all__ = [
    "Bridge",
    "Comparison",
    "Difference",
    "FeatureMap",
    "StepComparison",
    "bridge",
    "compare",
    "from_native",
    "register_layout",
]
