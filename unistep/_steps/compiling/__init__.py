"""Decides whether a step's passes can be frozen into graphs, and keeps those graphs true to the model."""
