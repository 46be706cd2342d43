"""Runs Python in a process of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**variables):
    """For a new process. The backend variables are unset, unless they are given."""
    found = {key: value for key, value in os.environ.items() if key not in ("UNISTEP_BACKEND", "TL_BACKEND")}
    found |= variables
    return found | {"PYTHONPATH": os.pathsep.join(filter(None, [found.get("PYTHONPATH"), str(ROOT / "tests/startup")]))}


def run(*arguments, cwd=ROOT, python=sys.executable, **variables):
    command = [python, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=600)


def output(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@contextlib.contextmanager
def without_keras_extras():
    """Keras imports these if it can, which takes a third of its time. They can be imported afterwards."""
    hidden = dict.fromkeys({"sklearn", "matplotlib", "pandas"} - sys.modules.keys())
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
