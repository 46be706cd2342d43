"""Check a checkpoint, and show what it holds."""

from __future__ import annotations

import argparse
import collections
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unistep._checkpoint import file, tensor_io
from unistep._checkpoint.file import Contents
from unistep._checkpoint.tensor_io import Stored
from unistep._cli.output import CommandResult, table
from unistep._recording import log
from unistep._recording.measure import as_real
from unistep._recording.sketch import Sketcher
from unistep._utils.errors import CheckpointError, InvalidValueError

_ELEMENTS_AT_ONCE = 1 << 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a checkpoint, from step.save(path)")


def run(options: argparse.Namespace) -> CommandResult:
    path: Path = options.file
    try:
        with file.reading(path) as contents, file.well_formed():
            data = {"path": str(path), "bytes": path.stat().st_size, **_describe(contents)}
            return CommandResult(_as_text(data), data)
    except CheckpointError:
        if log.is_log(log.first_bytes(path)):
            raise InvalidValueError(f"{path} is a log, not a checkpoint. `unistep compare` reads those.") from None
        raise


def _describe(contents: Contents) -> dict[str, Any]:
    manifest, sizes = contents.manifest, collections.Counter[str]()
    for name, stored in contents.tensors.items():
        sizes[name.partition("/")[0]] += tensor_io.byte_count(stored.shape, stored.dtype)
    states = manifest["step"]["optimizer"]["weights"] if manifest["step"] else {}
    stored_weights, stored_buffers = contents.section("weights"), contents.section("buffers")
    weights = [
        _tensor(name, stored_weights[name])
        | {"trainable": bool(entry["trainable"]), "state": list(states.get(name, {}).get("state", ()))}
        for name, entry in manifest["weights"].items()
    ]
    return {
        "backend": manifest["backend"],
        "run": manifest["step"] and _run(manifest["step"]),
        "weights": weights,
        "buffers": [_tensor(name, stored) for name, stored in stored_buffers.items()],
        "section_bytes": dict(sizes),
        # As it was saved, except that strict JSON has no NaN.
        "extra": json.loads(json.dumps(manifest["extra"]), parse_constant=str),
    }


def _run(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {key: saved["optimizer"][key] for key in ("optimizer", "step_count", "skip_count")} | {
        "pending": saved["window"]["count"] if saved["window"] else 0,
        "loss_scale": saved["loss_scale"] and saved["loss_scale"]["value"],
        "ema": saved["ema"],
    }


def _tensor(name: str, stored: Stored) -> dict[str, Any]:
    sketcher = Sketcher()
    if stored.shape:
        rows = max(1, _ELEMENTS_AT_ONCE // (math.prod(stored.shape[1:]) or 1))
        for start in range(0, stored.shape[0], rows):
            sketcher.add(as_real(stored.read(slice(start, min(start + rows, stored.shape[0])))))
    else:
        sketcher.add(as_real(stored.read()))
    found = sketcher.summary()
    values = {"norm": found.norm, "nonfinite": found.nonfinite}
    return {"name": name, "shape": stored.shape, "dtype": stored.dtype, **values}


def _as_text(data: Mapping[str, Any]) -> str:
    from rich.filesize import decimal

    run, weights = data["run"], data["weights"]
    total, trainable = (sum(math.prod(w["shape"]) for w in weights if w["trainable"] or every) for every in (1, 0))
    sections = ", ".join(f"{name} {decimal(size)}" for name, size in data["section_bytes"].items())
    facts = [
        ("File", f"{data['path']}, {decimal(data['bytes'])}, checksum correct"),
        ("Backend", str(data["backend"])),
        ("Weights", f"{total:,} values in {len(weights):,} tensors, {trainable:,} trainable"),
        ("Contents", sections),
    ]
    if run is None:
        facts.append(("Run", "none: the file holds only a model"))
    else:
        facts.append(("Optimizer", f"{run['optimizer']}, updates: {run['step_count']:,}, skips: {run['skip_count']:,}"))
        labels = {"pending": "Micro-batches waiting", "loss_scale": "Loss scale", "ema": "EMA decay"}
        facts += [(label, f"{run[key]:.10g}") for key, label in labels.items() if run[key]]
    if data["extra"] is not None:
        extra = json.dumps(data["extra"], ensure_ascii=False)
        facts.append(("Extra", extra if len(extra) <= 200 else f"{extra[:200]}... (--json has all of it)"))
    rows = [("Name", "Shape", "Type", "Norm", "Optimizer state")]
    for each in (*weights, *data["buffers"]):
        state = ", ".join(each["state"]) if each.get("trainable") else "(frozen)" if "state" in each else "(buffer)"
        norm = f"{each['nonfinite']:,} not finite" if each["nonfinite"] else f"{each['norm']:.4g}"
        rows.append((each["name"], str(each["shape"]), each["dtype"], norm, state))
    return f"{table(facts)}\n\n{table(rows)}"
