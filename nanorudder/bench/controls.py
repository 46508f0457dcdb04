"""Runs whose predictor knows less, to show what the world model adds.

The critic is made from the predictor, so each of these gets a critic that knows as little. One that
sees only the token expects nothing to last, which also weakens a task's pull.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from runs import Run


def with_predictor(run: Run, predictor: Callable[[Tensor, Tensor], Tensor]) -> Run:
    """A copy of the run that has no folder, so that its critic is not stored as the run's own."""
    model = copy.copy(run.model)
    vars(model)["predictor"] = predictor  # beside the modules, which the two models share
    nowhere: Any = None
    return replace(run, model=model, folder=nowhere)


def copying(run: Run) -> Run:
    """Its predictor imagines that nothing changes."""
    return with_predictor(run, lambda z, action: z)


def token_only(run: Run) -> Run:
    """Its predictor sees the token, and the mean state in place of the present one."""
    mean = run.model.state.z_mean
    return with_predictor(run, lambda z, action: run.model.predictor(mean.expand_as(z), action))
