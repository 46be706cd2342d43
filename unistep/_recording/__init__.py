"""Logs of training runs, and their comparison. Nothing here needs a framework."""
