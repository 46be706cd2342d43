"""Logs that have been through an editor, and those that are past the manual's limits."""

import codecs
import tracemalloc
import zlib
from pathlib import Path

import pytest

from tests import frameworks
from tests.porting import recorded
from unistep import InvalidValueError, UnistepWarning
from unistep._cli import main
from unistep._recording import log
from unistep.porting import compare

CLEAN = Path(__file__).with_name("log_version_1.jsonl")
HEADER = b'{"format":"unistep-log","version":1,"backend":"numpy"'
NUMPY = frameworks.load("numpy")

EDITS = {
    "byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "blank last line": lambda data: data + b"\n",
    "blank lines and spaces": lambda data: b"\n" + data.replace(b"\n", b" \t\n \n"),
    "no last newline": bytes.rstrip,
    "Notepad": lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") + b"\r\n",
    "carriage returns": lambda data: data.replace(b"\n", b"\r"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_reads_as_the_clean_one_and_is_known_for_a_log(tmp_path, capsys, edit):
    path = tmp_path / "log"
    path.write_bytes(EDITS[edit](CLEAN.read_bytes()))
    assert compare(path, CLEAN).as_json() == compare(CLEAN, CLEAN).as_json()
    assert main(["inspect", str(path)]) == 2
    assert "is a log, not a checkpoint" in capsys.readouterr().err
    recorded.record(path, recorded.mlp(NUMPY), recorded.batches(1))
    assert len(compare(path, path).history) == 1


def sealed(*bodies):
    lines, checksum = [], 0
    for body in bodies:
        checksum = zlib.crc32(body, checksum)
        lines.append(b'%b,"crc":"%08x"}\n' % (body, checksum))
    return b"".join(lines)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CLEAN.read_text().encode("utf-16"), "another encoding than UTF-8"),
        (lambda: CLEAN.read_bytes().replace(b'":', b'": '), "reformatted"),
        (lambda: b"\n\n" + CLEAN.read_bytes().replace(b"Adam", b"Ad\xe4m"), "checksum of line 4"),
        (lambda: sealed(HEADER + b',"note":"%b"' % (b"x" * 65_536)), "Line 1 is longer than the limit of 65,536"),
        (lambda: sealed(HEADER + b',"note":' + b"[" * 32 + b"]" * 32), "Line 1 is nested more than 32 deep"),
        (lambda: sealed(HEADER, b'{"step":' + b"[" * 10**6), "Line 2 is nested more than 32 deep"),
        (lambda: sealed(HEADER + b',"note":' + b"[" * 31 + b"]" * 31), "holds no step"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, make, message):
    (tmp_path / "log").write_bytes(make())
    with pytest.raises(InvalidValueError, match=message):
        compare(tmp_path / "log", CLEAN)


@pytest.mark.parametrize("start", [HEADER, sealed(HEADER)])
def test_an_endless_line_is_read_only_up_to_the_limit(tmp_path, monkeypatch, start):
    monkeypatch.setattr(log, "LONGEST_LINE", 100_000)
    with open(tmp_path / "log", "wb") as file:
        file.write(start)
        file.truncate(10**9)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidValueError, match="longer than the limit"):
            compare(tmp_path / "log", CLEAN)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_line_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "LONGEST_LINE", 1000)
    with pytest.warns(UnistepWarning, match="ends after 0 steps.*a line can have 1,000"):
        recorded.record(tmp_path / "log", recorded.mlp(NUMPY), recorded.batches(1))
    with pytest.raises(InvalidValueError, match="could not be written further"):
        compare(tmp_path / "log", tmp_path / "log")
