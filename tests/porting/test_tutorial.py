import re

import pytest

from tests import processes


@pytest.mark.across
def test_the_tutorial_finds_its_planted_difference_and_then_none(tmp_path):
    printed = processes.output(processes.ROOT / "examples/port.py", cwd=tmp_path, PYTHONPATH=str(processes.ROOT))
    manual = (processes.ROOT / "docs/guide/porting.md").read_text(encoding="utf-8")
    verdicts = re.findall(r"^A \(torch\).*?\.", manual, re.MULTILINE)
    assert len(verdicts) == 2
    assert re.findall(r"^A \(torch\).*?\.", printed, re.MULTILINE) == verdicts
    assert re.search(r"# (AdamW\(lr.*), \.\.\.", manual)[1] in printed
