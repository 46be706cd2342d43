"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from tests.processes import ROOT

PAGES = sorted(ROOT.glob("docs/*.md"))


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run(page):
    namespace = {"__name__": page.stem}
    for number, sample in enumerate(samples(page), start=1):
        exec(compile(sample, f"{page.name}, sample {number}", "exec", dont_inherit=True), namespace)
    return namespace


def needs_torch(page):
    return any("import torch" in sample for sample in samples(page))


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p) and not needs_torch(p)], ids=lambda page: page.name)
def test_samples_run(page):
    assert len(run(page)) > 2


@pytest.mark.on("torch")
@pytest.mark.parametrize("page", [ROOT / "README.md", *filter(needs_torch, PAGES)], ids=lambda page: page.name)
def test_samples_with_a_model_train_it(framework, page):
    assert run(page)["optimizer"].step_count > 0


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
