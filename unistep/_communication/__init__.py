"""Moves values between processes, over an engine that exists already."""
