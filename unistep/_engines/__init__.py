"""Runs traced programs on real tensors: in one generated CPU kernel, or with the framework's operations."""
