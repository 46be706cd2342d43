"""Try each installed framework in a process of its own, with one real step."""

from __future__ import annotations

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import numpy as np

import unistep
from unistep._cli.output import CommandResult, table
from unistep._utils import checks, files
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend
from unistep.backends._interface.tensors import Tensor

# The child must find what this process finds, though it runs in an empty folder.
_CHILD = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from unistep._cli.doctor import trial; trial()"
_LINES_OF_OUTPUT = 15
# A dense layer gives 1.5 and 4.5, so the errors are 1 and 3, and their mean square is 5.
_WEIGHT, _BIAS = np.array([[1, 2]], "float32"), np.array([0.5], "float32")
_DATA, _LABEL = np.array([[1.0, 0.0], [0.0, 2.0]]), np.array([[0.5], [1.5]])
_LOSS, _GRADIENTS, _RATE, _UPDATED = 5.0, ([[1, 6]], [4]), 0.1, [0.9, 1.4, 0.1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if an installed framework is broken, or if one that was named is not installed."
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="the ones to try (default: all)")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each (default: 120)")


def run(options: argparse.Namespace) -> CommandResult:
    timeout = checks.number("--timeout", options.timeout, above=0, at_most=1e6)
    names = list(dict.fromkeys(map(_registry.canonical_name, options.backends))) or _registry.names()
    results = [_examine(name, timeout) for name in names]
    accepted = ("ok",) if options.backends else ("ok", "not installed")
    ok = all(result["status"] in accepted for result in results)
    system = {"unistep": unistep.__version__, "python": platform.python_version(), "platform": platform.platform()}
    rows = [("Backend", "Status", "Versions", "Engine", "Device")]
    details = []
    for result in results:
        versions = ", ".join(f"{package} {version}" for package, version in result["versions"].items())
        rows.append((result["backend"], result["status"], versions, result["engine"] or "", result["device"] or ""))
        if result["status"] not in accepted:
            details += ["", f"{result['backend']}: {result['problem']}", *(f"    {line}" for line in result["output"])]
    heading = "unistep {unistep}, Python {python}, {platform}".format(**system)
    text = "\n".join([heading, "", table(rows), *details])
    return CommandResult(text, {"ok": ok, **system, "backends": results}, ok)


def _examine(name: str, timeout: float) -> dict[str, Any]:
    result: dict[str, Any] = {"backend": name, "status": "broken", "versions": {}, "engine": None}
    result |= {"engine_reason": None, "device": None, "problem": None, "output": []}
    if not _registry.is_installed(name):
        return result | {"status": "not installed", "problem": f"Install it with: pip install 'unistep[{name}]'"}
    result["versions"] = _registry.versions(name)
    with tempfile.TemporaryDirectory(prefix="unistep-doctor-", ignore_cleanup_errors=True) as folder:
        report, output = Path(folder, "report.json"), Path(folder, "output.txt")
        problem = _run_child(name, report, output, timeout)
        if report.exists():
            result |= json.loads(report.read_text(encoding="utf-8"))
        elif problem is None:
            problem = "Its process ended before the step did."
        if (problem := result["problem"] or problem) is None:
            return result | {"status": "ok"}
        lines = output.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return result | {"problem": problem, "output": lines[-_LINES_OF_OUTPUT:]}


def _run_child(name: str, report: Path, output: Path, timeout: float) -> str | None:
    """What went wrong with the process, if anything."""
    path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    environment = {key: value for key, value in os.environ.items() if key not in ("UNISTEP_BACKEND", "TL_BACKEND")}
    # A file rather than a pipe, which a process that the framework starts could hold open past the timeout.
    with open(output, "wb") as file:
        try:
            code = subprocess.run(
                [sys.executable, "-X", "faulthandler", "-c", _CHILD, path, name, str(report)],
                cwd=report.parent,  # Some frameworks leave files behind.
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                timeout=timeout,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"It did not finish within {timeout:g} seconds. --timeout gives it longer."
    if code < 0:
        return f"Its process was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"Its process exited with code {code}." if code else None


def trial() -> None:
    """The child process: takes one step, and writes a report."""
    name, report = sys.argv[2:]
    try:
        result = _try(_registry.load(name))
    except Exception as error:
        traceback.print_exc()
        result = {"problem": f"{type(error).__name__}: {error}"}
    with files.atomic_write(Path(report)) as file:
        file.write(json.dumps(result).encode())


def _try(backend: Backend) -> dict[str, Any]:
    tensors, optimizer = backend.tensors, unistep.optimizers.SGD(_RATE)
    if (layer := backend.dense_layer(_WEIGHT, _BIAS)) is None:  # NumPy has no layers, and a plug-in need not offer one.
        weights = [tensors.new_weight(tensors.from_numpy(array, ""), "") for array in (_WEIGHT, _BIAS)]
        grads = [tensors.from_numpy(np.array(grad, "float32"), "") for grad in _GRADIENTS]
        optimizer.apply_gradients(zip(grads, weights, strict=True))
        loss = _LOSS
    else:

        def mean_square(output: Tensor, label: Tensor) -> Tensor:
            return tensors.sum((output - label) ** 2, (0, 1)) / len(_LABEL)

        step = unistep.TrainOneStep(unistep.WithLoss(layer, mean_square), optimizer)
        loss, weights = float(step(_DATA, _LABEL)), step.train_weights
    found = [float(value) for weight in weights for value in tensors.to_numpy(weight).ravel()]
    engine, reason = next(iter(optimizer.engines().values()))
    result = {"engine": engine, "engine_reason": reason, "device": tensors.describe(weights[0]).device or "default"}
    if not np.allclose([loss, *found], [_LOSS, *_UPDATED], rtol=0, atol=1e-5):
        result["problem"] = f"One step gave the loss {loss} and the weights {found}, not {_LOSS} and {_UPDATED}."
    return result
