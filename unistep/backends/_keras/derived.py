"""What Keras layers work out from their variables once, rather than in each call."""

from __future__ import annotations

from collections.abc import Iterable

import keras

from unistep.backends._interface.backend import Module
from unistep.backends._keras.models import walker_for


def refresh(modules: Iterable[Module]) -> None:
    """After the variables have been overwritten, as Keras's own `load_own_variables` does."""
    for module in modules:
        for layer in walker_for(module).keras_layers([module]):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
