"""Planning with level 2: it chooses where the next chunk of text should be, and level 1 follows.

    subgoal = z(m), for the macro-action m of a given length that comes closest to the tasks

z(m) is where level 2 expects m to lead. Macro-actions are Gaussian, so those of one length are
equally plausible. Length 0 is the control: the chunk that level 2 expects with no plan. The
distance to the subgoal is one more term of the energy.

    python plan.py --run out/wm1n2-sz1 --subgoal
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from console import InputError
from costs import Cost
from nanorudder.research.parts import MACRO
from nanorudder.research.variants import Variant
from plan import Drafts, Planner, covariance, slope
from runs import Run

WEIGHT = 2.0  # of the term
LENGTH = 2 * MACRO**0.5  # twice the usual: a new subject is an unusual macro-action
ITERATIONS = 3
AnyKind = TypeVar("AnyKind", bound=Planner)


@torch.enable_grad()
def best_chunk(run: Run, tasks: Sequence[Cost], subject: Tensor, length: float = LENGTH) -> Tensor:
    """From where the texts are heading (R, C), the best next chunk's state, white and centred."""
    assert isinstance(run.model, Variant) and run.model.level2
    level2 = run.model.level2
    centre = run.model.state.z_mean
    unwhitening = run.whitening @ covariance(run)
    s = level2.abstract((subject - centre) @ run.whitening)

    def closeness(macro: Tensor) -> Tensor:
        z = centre + level2.readout(level2(s, macro)) @ unwhitening
        return torch.stack([cost.closeness(z) for cost in tasks]).sum(0)

    macro = s.new_zeros(len(s), MACRO)
    for iteration in range(ITERATIONS):  # ever smaller steps, each kept only if it helps
        macro = macro.detach().requires_grad_()
        now = closeness(macro)
        step = LENGTH / 2**iteration * F.normalize(slope(now, macro), dim=-1)
        trial = length * F.normalize(macro + step, dim=-1)
        macro = trial.where((closeness(trial) > now)[:, None], macro) if iteration else trial
    return level2.readout(level2(s, macro)).detach()


def with_subgoal(planner: AnyKind, tasks: Sequence[Cost], length: float = LENGTH) -> AnyKind:
    """The planner with one more term, which heads for these tasks by way of level 2."""
    run = planner.run
    if not (isinstance(run.model, Variant) and run.model.level2):
        raise InputError(f"--subgoal: {run.folder} was trained without --level2")
    if not tasks:
        raise InputError("--subgoal needs a task")

    def subgoal(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
        goal = best_chunk(run, tasks, planner.critic(drafts.z), length)[:, None]
        whitened = (states - run.model.state.z_mean) @ run.whitening
        return WEIGHT * (1 - F.cosine_similarity(whitened, goal, dim=-1)).mean(0)

    return replace(planner, terms=[*planner.terms, subgoal], floored=[*planner.floored, subgoal])
