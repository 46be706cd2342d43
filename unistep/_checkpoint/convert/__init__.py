"""Loads a checkpoint into a model that is laid out or named otherwise, as one on another framework is."""
