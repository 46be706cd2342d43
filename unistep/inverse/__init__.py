"""Fitting a field, an input or a network to a sum of loss terms, with L-BFGS or any optimizer."""

from unistep.inverse._driver import Iterate, Result
from unistep.inverse._minimize import minimize
from unistep.inverse._terms import LossTerm

__all__ = ["Iterate", "LossTerm", "Result", "minimize"]
