"""The `unistep` command. As with diff, it exits with 0 if all is well, 1 for a finding and 2 for an error."""

from __future__ import annotations

import argparse
import json
import os
import sys
import traceback
from collections.abc import Sequence

from unistep import __version__
from unistep._cli import compare, doctor, inspect
from unistep._utils.display import for_stdout
from unistep._utils.errors import UnistepError, printable

_COMMANDS = {"compare": compare, "inspect": inspect, "doctor": doctor}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        result = _COMMANDS[options.command].run(options)
        _show(json.dumps(result.data, indent=2, allow_nan=False) if options.json else result.text)
    except Exception as error:  # Python's own exit code, 1, would pass for a finding.
        if not isinstance(error, UnistepError):
            _complain(traceback.format_exc().rstrip())
        message = getattr(error, "strerror", None) or str(error)
        _complain(f"unistep {options.command}: {message}")
        if options.json:
            _show(json.dumps({"error": message}))
        return 2
    return 0 if result.ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="unistep", description="Tools for unistep's logs, checkpoints and backends.")
    parser.add_argument("--version", action="version", version=f"unistep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _complain(text: str) -> None:
    print(printable(text, but="\n\t"), file=sys.stderr)


def _show(text: str) -> None:
    try:
        print(for_stdout(text, but="\n\t"), flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
