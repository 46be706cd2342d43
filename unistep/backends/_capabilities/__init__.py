"""The optional features of a backend, one to a module.

Each module has a `Capability` key, the protocol that a backend implements to offer it, and the code that the
implementations share. A caller writes `backend.require(KEY)`, or `backend.get(KEY)` if it can do without.
"""
