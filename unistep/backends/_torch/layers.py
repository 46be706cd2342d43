"""torch's layers, for TensorLayerX's."""

from unistep.backends._capabilities.layers import LAYERS
from unistep.backends._torch import TorchBackend

_inspector = TorchBackend().require(LAYERS)
named, piece, facts, links = _inspector.named, _inspector.piece, _inspector.facts, _inspector.links
