"""The manual's code runs, its links lead somewhere, and its generated parts are up to date.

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
import runpy

import pytest

import unistep
from benchmarks import chart
from tests.conformance import toy_package
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)
EXCERPT = re.compile(r"# From (examples/\w+\.py)\n")
NOT_RUN = re.compile(r"# Needs a (GPU|launcher)\b")
FRAMEWORKS = {name: name for name in ("torch", "tensorflow", "paddle", "mindspore", "jax")}
FRAMEWORKS |= {"keras": "tensorflow", "tensorlayerx": "tensorflow", "flax": "jax", "optax": "jax"}


@functools.cache
def text_of(page):
    return page.read_text(encoding="utf-8")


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
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


def for_pages_in(name):
    return for_pages(lambda page: runnable(page) and environment(page) == name)


@pytest.fixture
def namespace(page, tmp_path, monkeypatch):
    """What the page's samples leave behind."""
    monkeypatch.chdir(tmp_path)
    found = {"__name__": page.stem}
    for number, code in enumerate(runnable(page), start=1):
        exec(compile(code, f"{page.name}, sample {number}", "exec", dont_inherit=True), found)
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


def prose(page):
    return FENCED.sub("", text_of(page))


def anchors(page):
    """As GitHub makes them. A heading that comes twice has only its first."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


@for_pages()
def test_links(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} - set(links(PAGES[0])) == set()


@pytest.fixture(scope="module")
def api():
    return runpy.run_path(str(ROOT / "scripts/api.py"))


@pytest.mark.on("jax")  # Only there can every public module be imported.
def test_the_reference_is_up_to_date(framework, api):
    assert text_of(api["PAGE"]) == api["reference"](), "Run python scripts/api.py"


def test_the_reference_has_every_public_module(api):
    def public(package):
        yield package
        for module in pkgutil.iter_modules([str(ROOT.joinpath(*package.split(".")))]):
            if not module.name.startswith("_"):
                yield from public(f"{package}.{module.name}")

    assert set(public("unistep")) == set(api["MODULES"])


def test_the_reference_refuses_a_name_without_a_summary_or_a_page(api, monkeypatch):
    monkeypatch.setattr(unistep.clipping.ClipByValue, "__doc__", None)
    with pytest.raises(api["UndocumentedError"], match="ClipByValue has no docstring"):
        list(api["section"]("unistep.clipping"))
    with pytest.raises(api["UndocumentedError"], match="ClipByLuck is on none of these pages"):
        api["link"](unistep.clipping, "ClipByLuck")


def test_the_chart_shows_the_figures_of_the_benchmarks_page():
    assert chart.description().encode() in chart.PICTURE.read_bytes(), "Run python -m benchmarks.chart"
