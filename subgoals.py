"""Planning with level 2: it chooses where the next chunk of text should be, and level 1 follows.

    subgoal = the z(m) of lowest  task(z(m)) + gamma * |m|^2 / (2 * CHUNK)

m is a macro-action and z(m) is where level 2 expects it to lead. Macro-actions are Gaussian, so
the second term is the usual implausibility, for each token.

    python plan.py --run out/wm1n2-sz1 --subgoal
"""

import torch
from torch import Tensor

from continuation import Chooser, Step
from costs import COMMON, Cost, lift
from push import PUSH, above_floor, tilt_within
from text import InputError
from variants import CHUNK, MACRO, Variant

TRIED = 256  # macro-actions at each step
SPREAD = 1.5  # of those, in standard deviations: a new subject is an unusual macro-action


class Subgoals:
    """Pushes towards level 2's subgoal, then lets another planner choose the token."""

    def __init__(self, follower: Chooser, tasks: list[Cost], gamma: float) -> None:
        self.run, self.temperature = follower.run, follower.temperature
        self.candidates, self.horizon = follower.candidates, follower.horizon
        self.follower, self.tasks, self.gamma = follower, tasks, gamma
        if not (isinstance(self.run.model, Variant) and self.run.model.level2):
            raise InputError(f"--subgoal: {self.run.folder} was trained without --level2")
        if not tasks:
            raise InputError("--subgoal needs a task")
        self.level2 = self.run.model.level2
        macros = torch.randn(TRIED, MACRO, generator=torch.Generator().manual_seed(0))
        self.macros = SPREAD * macros.to(self.run.device)

    def subgoal(self, gist: Tensor) -> Tensor:
        """From the texts' recent states (B, C), the best next chunk's (B, C)."""
        s = self.level2.abstract(gist)[:, None].expand(-1, TRIED, -1)
        z = self.level2.readout(self.level2(s, self.macros.expand(len(s), -1, -1)))
        implausibility = self.macros.square().sum(-1) / (2 * CHUNK)
        energy = sum((cost.task(z) for cost in self.tasks), self.gamma * implausibility)
        return z.take_along_dim(energy.argmin(1)[:, None, None], dim=1)[:, 0]

    def choose(self, step: Step) -> Tensor:
        centre = self.run.model.state.z_mean
        goal = self.subgoal(step.gist) - centre
        wanted, reached = goal @ self.run.whitening, (step.gist - centre) @ self.run.whitening
        progress = (reached * wanted).sum(-1) / wanted.square().sum(-1).clamp(min=1e-12)
        push = above_floor(lift(self.run, goal)) * (1 - progress).clamp(0, 1)[:, None]
        content = self.run.frequency < COMMON
        step.log_p = tilt_within(content, step.log_p, push * (PUSH / self.gamma))
        return self.follower.choose(step)

    def review(self, predicted: Tensor, real: Tensor, log_p: Tensor) -> dict[str, Tensor]:
        return self.follower.review(predicted, real, log_p)
