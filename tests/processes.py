"""Runs Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*arguments, cwd=ROOT, python=sys.executable, **variables):
    """The backend variables are unset, unless they are given."""
    environment = {key: value for key, value in os.environ.items() if key not in ("UNISTEP_BACKEND", "TL_BACKEND")}
    command = [python, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=600)


def output(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()
