"""All that a backend in another package needs.

docs/writing-a-backend.md lists which members of these classes are public; the others serve the built-in backends, and
can change in any release. The rest of this package is private: one folder a framework, and the registry that finds
them. Nothing else in unistep imports a framework.
"""

from unistep._utils.random_state import RandomSource
from unistep.backends._interface.backend import Backend, Problem, WeightInfo
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import TensorInfo, Tensors

__all__ = ["Backend", "Layout", "Problem", "RandomSource", "TensorInfo", "Tensors", "WeightInfo"]
