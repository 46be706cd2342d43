"""docs/optimizers.md keeps up with the code."""

import re
from pathlib import Path

import pytest

from tests.optimizers.rules.table import OPTIMIZERS, defaults

PAGE = Path(__file__).parents[3] / "docs" / "optimizers.md"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_shows_the_arguments_and_their_defaults(name):
    shown = re.search(rf"^### {name}\n\n`{name}(\(.*\))`$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert shown, f"{name} has no section."
    assert list(eval(f"dict{shown[1]}").items()) == list(defaults(OPTIMIZERS[name]).items())
