"""Imports TensorLayerX, which was written for torch 1.10 and takes its framework from the environment."""

import importlib
import os
import sys
import tempfile
import types
import warnings
from unittest import mock


def load(backend):
    """A process has TensorLayerX on one framework only: the first that is asked for."""
    if "tensorlayerx" in sys.modules:
        return sys.modules["tensorlayerx"]
    importlib.import_module(backend)
    # It writes a file of settings into the home folder, and imports torchvision for three functions on boxes.
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home, TL_BACKEND=backend):
        sys.modules["torchvision"] = types.ModuleType("torchvision")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tlx = importlib.import_module("tensorlayerx")
        finally:
            del sys.modules["torchvision"]
    tlx.logging.set_verbosity(tlx.logging.ERROR)
    if backend == "torch":
        members = tlx.nn.Module._named_members
        tlx.nn.Module._named_members = lambda *args, remove_duplicate=True, **kwargs: members(*args, **kwargs)
    return tlx
