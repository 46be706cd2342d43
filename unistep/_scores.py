"""An alias."""

from unistep.backends._registry import to_host

on_host = to_host
