"""What a package needs to add a framework to unistep: subclass `Backend` and `Tensors`, and declare an entry point.

The manual's "Writing a backend" lists which members of these classes are public. The others serve the built-in
backends, and can change in any release.
"""

# Nothing outside this package imports a framework. Inside it:
#
#   _interface/      what every backend implements
#   _capabilities/   the optional features, each a typed key and a protocol
#   _registry.py     finds and loads the backend for a name or an object
#   _libraries.py    hands the models of Keras and TensorLayerX to their own folders
#   _shared/         code that several frameworks have in common
#   _torch/ etc.     one folder for each framework, whose `__init__.py` has its `Backend`

from unistep._utils.random_state import RandomSource
from unistep.backends._capabilities.layers import LAYERS, LayerInfo, LayerInspector, TensorRole
from unistep.backends._interface.backend import Backend, Capability, Problem, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import TensorInfo, Tensors

__all__ = [
    "LAYERS",
    "Backend",
    "Capability",
    "LayerInfo",
    "LayerInspector",
    "Layout",
    "Problem",
    "RandomSource",
    "TensorInfo",
    "TensorRole",
    "Tensors",
    "WeightInfo",
]
