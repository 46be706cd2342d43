"""The package imports its parts on first use, so any of them can come first."""

import unistep
from tests import processes

ONE_BY_ONE = """
import sys
import unistep

for name in unistep.__all__:
    for module in [module for module in sys.modules if module.partition(".")[0] == "unistep"]:
        del sys.modules[module]
    exec(f"from unistep import {name}")
    print(name)
"""


def test_any_public_name_can_be_the_first_that_is_imported():
    assert processes.output("-c", ONE_BY_ONE).split() == unistep.__all__


def test_importing_the_package_loads_no_engine_and_no_step():
    code = "import sys, unistep; print({'unistep._engines', 'unistep._steps'} & set(sys.modules))"
    assert processes.output("-c", code) == "set()"
