"""Distributed training: process groups, the collectives over them, and the strategies that a step uses."""
