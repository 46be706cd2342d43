import importlib

import pytest

from unistep.testing import CHECKS


@pytest.mark.parametrize("check", CHECKS)
def test_conforms(framework, check):
    check(importlib.import_module(f"tests.conformance.with_{framework.name}").Adapter())
