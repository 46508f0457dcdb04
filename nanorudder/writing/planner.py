"""The Planner and the Cost of the Python interface: the scripts' own, with checks and additions.

A cost here may read tokens alone, or whole texts, in place of states. terms.py has their terms.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

import console
import costs
import plan
from console import InputError, checked
from nce_train import Residual, open_residual
from runs import Run

PROPOSALS = ("hint", *plan.PROPOSALS)


def nowhere(z: Tensor) -> Tensor:
    return 0 * z[..., 0]


@dataclass(eq=False)
class Cost(costs.Cost):
    closeness: costs.Closeness = nowhere  # leave it out for a cost that reads tokens or texts
    text: Callable[[list[str]], Sequence[float]] | None = None  # each whole text's closeness

    @property
    def reads_states(self) -> bool:
        return self.closeness is not nowhere

    def task(self, z: Tensor) -> Tensor:
        return super().task(z) if self.reads_states else nowhere(z)


def checked_cost(given: costs.Cost, run: Run) -> Cost:
    """A copy that is sure to work with this run."""
    cost = copy.copy(given) if isinstance(given, Cost) else Cost(**vars(given))
    checked("weight", cost.weight)
    if cost.actions is not None:
        cost.actions = torch.as_tensor(cost.actions).to(run.frequency)
    has_head = cost.reads_states or cost.actions is not None
    misshapen = cost.actions is not None and cost.actions.shape != run.frequency.shape
    if has_head == (cost.text is not None) or misshapen:
        raise InputError(
            f"'{cost.name}' needs a closeness, or one action for each of run.pieces, or text="
        )
    try:
        fault = "" if cost.closeness(run.ordinary[:2, None]).shape == (2, 1) else "its shape"
    except Exception as error:  # such as a function of text, which has just been given a tensor
        fault = f"{type(error).__name__}: {str(error).strip()[:80]}"
    if fault:
        raise InputError(
            f"the closeness of '{cost.name}' must map states (..., C) to a tensor (...), and "
            f"fails ({fault}); give a function of texts as text="
        )
    return cost


@dataclass
class Planner(plan.Planner):
    """Its arguments get the same checks as the flags of the same names."""

    tasks: Sequence[Any] = ()  # each is replaced by a checked Cost of this module's kind
    guards: Sequence[Any] = ()
    proposal: str = "hint"  # see hint.py; on a run from scratch it is the same as "free"
    residual: Any = None  # a file, or "none"; by default, the run's own
    speculate: int | None = None  # tokens that are guessed ahead

    def __post_init__(self) -> None:
        self.check_settings()
        for name in ("tasks", "guards"):
            given = console.several(getattr(self, name))
            if not all(isinstance(cost, costs.Cost) for cost in given):
                raise InputError(f"{name} must be costs, such as learned(run, sentences)")
            setattr(self, name, [checked_cost(cost, self.run) for cost in given])
        if any(cost.text for cost in [*self.tasks, *self.guards]):
            if self.mode != "energy" or self.drafts == 1:
                raise InputError(
                    "a cost on text ranks drafts, so it needs --mode energy and several"
                )
            self.drafts = self.drafts or 2 * plan.DRAFTS  # it steers only by choosing among them
        if self.residual is not False and not isinstance(self.residual, Residual):
            # False stands for none, so that a copy of this planner does not look for one again.
            self.residual = open_residual(self.run, self.residual) or False
        super().__post_init__()

    def shares(self, tasks: Sequence[Any], z: Tensor) -> list[tuple[costs.Cost, Tensor]]:
        """A task on tokens or on text has a term of its own, and takes no turn."""
        on_states = [cost for cost in tasks if cost.reads_states]
        return super().shares(on_states, z) if on_states else []

    def check_settings(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in console.RANGES and not (value is None and field.default is None):
                setattr(self, field.name, checked(field.name, value))
        for name, choices in (("mode", plan.MODES), ("proposal", PROPOSALS)):
            if getattr(self, name) not in choices:
                raise InputError(f"--{name} must be one of {', '.join(choices)}")


def extended(planner: plan.Planner) -> Planner:
    """The same planner, as this module's kind."""
    if isinstance(planner, Planner):
        return planner
    settings: dict[str, Any] = {**vars(planner), "residual": planner.residual or False}
    settings["proposal"] = planner.proposal or Planner.proposal
    return Planner(**settings)
