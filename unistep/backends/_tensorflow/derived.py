"""What Keras layers work out from their variables once, rather than in each call."""

from __future__ import annotations

from collections.abc import Iterable

import keras

from unistep.backends._backend import Module
from unistep.backends._tensorflow import structure


def refresh(modules: Iterable[Module]) -> None:
    """After the variables have been overwritten, as Keras's own `load_own_variables` does."""
    for layer in structure.keras_layers(modules):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
