"""The package that docs/writing-a-backend.md builds. The page is its only source."""

import re

from tests.processes import ROOT

PAGE = (ROOT / "docs/writing-a-backend.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL))


def write(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def declare(folder, distribution, **entries):
    """Leave in `folder` what pip would for a distribution with these entry points."""
    (info := folder / f"{distribution}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n")
    lines = "".join(f"{name} = {target}\n" for name, target in entries.items())
    (info / "entry_points.txt").write_text(f"[unistep.backends]\n{lines}")
