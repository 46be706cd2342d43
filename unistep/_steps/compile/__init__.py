"""Compiles a step's forward and backward passes into graphs, where that cannot change what they compute.

Tracing runs a model's Python once and freezes it. So `purity` first reads the bytecode (`bytecode`) of all that the
loss can reach, and looks for side effects. It lists the Python values that a graph will freeze (`frozen`), and `cache`
traces again when one of those, or the kind of the arguments, has changed.
"""
