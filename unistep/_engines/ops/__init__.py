"""The ops engine: runs any program on any device with the framework's own operations, under its compiler if it has one.

`interpreter.py` evaluates a graph, `buckets.py` applies that to one weight or to many flattened together, and
`runner.py` drives the buckets of one device.
"""
