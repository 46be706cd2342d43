"""The manual's code runs, and what it says about the repository is true. `mkdocs build --strict` checks its links.

A page's Python samples run in order, in one namespace, in the environment of the frameworks that they import. A sample
can opt out by its first line:

    # From examples/gan.py     It quotes that script, which has a test of its own.
    # Needs a GPU              Or a launcher. It is compiled, and what it imports from unistep must exist.
"""

import ast
import functools
import importlib
import pkgutil
import re

import numpy as np
import pytest

from benchmarks import chart
from tests.conformance import toy_package
from tests.processes import ROOT
from unistep import optimizers

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)
EXCERPT = re.compile(r"# From (examples/\w+\.py)\n")
NOT_RUN = re.compile(r"# Needs a (GPU|launcher)\b")
FRAMEWORKS = {name: name for name in ("torch", "tensorflow", "paddle", "mindspore", "jax")}
FRAMEWORKS |= {"keras": "tensorflow", "tensorlayerx": "tensorflow", "flax": "jax", "optax": "jax"}


@functools.cache
def text_of(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def samples(page):
    return [code for label, code in FENCED.findall(text_of(page)) if label == "python"]


def runnable(page):
    return [code for code in samples(page) if not EXCERPT.match(code) and not NOT_RUN.match(code)]


def environment(page):
    """Where a page runs. All that is not for one of the quick backends goes to the one with every framework."""
    imported = re.findall(r"^ *(?:import|from) (\w+)", "".join(runnable(page)), re.MULTILINE)
    needed = "+".join({FRAMEWORKS[name] for name in imported if name in FRAMEWORKS}) or "numpy"
    return needed if needed in ("numpy", "torch", "jax") else "all"


def for_pages(wanted=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=name_of)


def for_pages_in(name):
    return for_pages(lambda page: runnable(page) and environment(page) == name)


@pytest.fixture
def namespace(page, tmp_path, monkeypatch):
    """What the page's samples leave behind."""
    monkeypatch.chdir(tmp_path)
    found = {"__name__": page.stem}
    for number, code in enumerate(runnable(page), start=1):
        exec(compile(code, f"{name_of(page)}, sample {number}", "exec", dont_inherit=True), found)
    return found


@for_pages_in("numpy")
def test_samples_run(namespace):
    assert len(namespace) > 2


@pytest.mark.on("torch")
@for_pages_in("torch")
def test_torch_samples_train(framework, namespace):
    assert namespace["optimizer"].step_count > 0


@pytest.mark.on("jax")
@for_pages_in("jax")
def test_jax_samples_train(framework, namespace):
    assert namespace["step"].compilation.compiled
    assert namespace["state"].step_count == namespace["optimizer"].step[...] == 1


@pytest.mark.across
@for_pages_in("all")
def test_samples_across_frameworks_train(namespace):
    assert namespace["step"].optimizer.step_count > 0


@for_pages(lambda page: samples(page) != runnable(page))
def test_other_samples_quote_a_script_or_import_what_exists(page):
    for code in set(samples(page)) - set(runnable(page)):
        compile(code, page.name, "exec")
        if excerpt := EXCERPT.match(code):
            written = {line.strip() for line in text_of(ROOT / excerpt[1]).splitlines()}
            quoted = [line.strip() for line in code.splitlines() if not line.startswith("#")]
            assert [line for line in quoted if line not in written] == []
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("unistep"):
                assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


@for_pages()
def test_no_sample_hides_under_another_label(page):
    blocks = FENCED.findall(text_of(page))
    assert 2 * len(blocks) == len(re.findall(r"```|~~~", text_of(page)))
    # The plug-in's files are installed and run by tests/conformance/test_outside_package.py.
    assert {label for label, code in blocks if code not in toy_package.FILES.values()} <= {"python", "sh", "text"}


def test_every_page_of_the_guide_opens_with_a_sample_that_runs():
    guide = [page for page in PAGES if page.parent.name == "guide"]
    assert guide
    for page in guide:
        assert samples(page)[0] in runnable(page), name_of(page)
        assert samples(page)[0] in text_of(page).partition("\n## ")[0], name_of(page)


@for_pages(lambda page: page.parent.name != "api")
def test_the_files_that_a_page_names_exist(page):
    """The site cannot link to them, so MkDocs does not check them."""
    named = re.findall(r"(?<![\w/.-])(?:examples|scripts|tests)/[\w/]*\w(?:\.py)?", text_of(page))
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_pages_that_the_code_names_exist():
    folders = ("unistep", "tests", "examples", "benchmarks", "scripts")
    sources = [source for folder in folders for source in (ROOT / folder).rglob("*.py")]
    named = {name for source in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", text_of(source))}
    assert "docs/benchmarks.md" in named
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", text_of(PAGES[0])))
    assert {name_of(page) for page in PAGES[1:] if page.parent.name != "api"} - linked == set()


def test_the_api_pages_have_every_public_module():
    def public(package):
        yield package
        for module in pkgutil.iter_modules([str(ROOT.joinpath(*package.split(".")))]):
            if not module.name.startswith("_"):
                yield from public(f"{package}.{module.name}")

    documented = {name for page in PAGES for name in re.findall(r"^::: ([a-z.]+)$", text_of(page), re.MULTILINE)}
    assert documented == set(public("unistep"))


def test_the_table_of_rules_names_each_rules_state():
    page = text_of(ROOT / "docs/reference/optimizers.md")
    # Entries in brackets are those that an option adds.
    rows = dict(re.findall(r"^\| `(\w+)` \| [^|]+ \| [^|]+ \| ([^|(]*)", page, re.MULTILINE))
    exported = [getattr(optimizers, name) for name in optimizers.__all__ if name != "Optimizer"]
    rules = [each for each in exported if isinstance(each, type) and issubclass(each, optimizers.Optimizer)]
    assert set(rows) == {rule.__name__ for rule in rules}
    for rule in rules:
        optimizer = rule(engine="ops")
        optimizer.apply_gradients([(np.ones((2, 2)), np.ones((2, 2)))])
        state = optimizer.state_dict()["weights"]["weight_0"]["state"]
        assert set(re.findall(r"`(\w+)`", rows[rule.__name__])) == set(state), rule.__name__


def test_the_chart_shows_the_figures_of_the_benchmarks_page():
    assert chart.description().encode() in chart.PICTURE.read_bytes(), "Run python -m benchmarks.chart"
