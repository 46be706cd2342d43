"""The extras keep out the versions that a resolver would take, and beside which their framework does not import."""

import re

import pytest
import tomllib
from packaging.requirements import Requirement

from tests.processes import ROOT


def allows(extra, name, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"][extra])
    return all(version in each.specifier for each in requirements if each.name == name)


@pytest.mark.parametrize(
    ("extra", "name", "works", "breaks"),
    [("jax", "jax", "0.12.1", "0.12.2"), ("tensorflow", "numpy", "2.5.5", "2.6.0")],
)
def test_an_extra_stops_short_of_the_version_that_breaks_it(extra, name, works, breaks):
    assert (allows(extra, name, works), allows(extra, name, breaks)) == (True, False)


@pytest.mark.parametrize("extra", ["torch", "tensorflow", "paddle", "mindspore", "jax"])
def test_an_extra_allows_the_versions_that_are_tested(extra):
    pins = re.findall(r"([\w-]+)==([\d.]+)", (ROOT / "tox.ini").read_text())
    assert pins
    assert [pin for pin in pins if not allows(extra, *pin)] == []
