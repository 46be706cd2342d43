"""The conformance suite: what unistep relies on in a backend, as checks that any backend can run.

Fill in an `Adapter`, and call each of `CHECKS` with it. Under pytest:

    @pytest.mark.parametrize("check", unistep.testing.CHECKS)
    def test_conformance(check):
        check(MyAdapter())

A check returns None, or raises an `AssertionError` that says what is required, what was found and which methods
to look at. None is ever skipped: where the adapter says that the backend lacks something, the check is that
asking for it is refused.
"""

from unistep.testing import _model_checks, _step_checks, _tensor_checks, _update_checks
from unistep.testing._adapter import Adapter
from unistep.testing._check import Check as _Check
from unistep.testing._check import checks_in as _checks_in

CHECKS: tuple[_Check, ...] = _checks_in(_tensor_checks, _update_checks, _model_checks, _step_checks)
"""Functions of an adapter, each with a `__name__`. Each builds on those before it, so fix the first that fails."""

__all__ = ["CHECKS", "Adapter"]
