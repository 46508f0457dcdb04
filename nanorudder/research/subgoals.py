"""Planning with level 2: it chooses where the next chunk of text should be, and level 1 follows.

    subgoal = z(m), for the macro-action m of a given length that comes closest to the tasks

z(m) is where level 2 expects m to lead. Macro-actions are Gaussian, so those of one length are
equally plausible. Length 0 is the control: the chunk that level 2 expects with no plan.

    python plan.py --run out/wm1n2-sz1 --subgoal
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from costs import Cost, above_floor, among_content, gradient_of, token_gains
from nanorudder.protocol import Planning
from nanorudder.research.parts import MACRO
from nanorudder.research.variants import Variant
from nanorudder.text import InputError

FORCE = 1.4  # what the subgoal's favourite tokens gain in log p, times gamma
LENGTH = 2 * MACRO**0.5  # twice the usual: a new subject is an unusual macro-action
ITERATIONS = 3


class Subgoals:
    """Pushes towards level 2's subgoal, then lets another planner choose the token."""

    def __init__(
        self, follower: Planning, tasks: list[Cost], gamma: float, length: float = LENGTH
    ) -> None:
        twin: Any = copy.copy(follower)
        self.follower, self.follow, twin.choose = twin, twin.choose, self.choose
        self.goals, self.gamma, self.length = tasks, gamma, length
        if not (isinstance(self.run.model, Variant) and self.run.model.level2):
            raise InputError(f"--subgoal: {self.run.folder} was trained without --level2")
        if not tasks:
            raise InputError("--subgoal needs a task")
        self.level2 = self.run.model.level2
        self.unwhitening = self.run.geometry.whitening.cpu().inverse().to(self.run.device)

    def subgoal(self, average: Tensor) -> Tensor:
        """From the texts' recent states (B, C), the best next chunk's (B, C)."""
        centre = self.run.model.state.z_mean
        s = self.level2.abstract((average - centre) @ self.run.geometry.whitening)

        def outcome(macro: Tensor) -> Tensor:
            return centre + self.level2.readout(self.level2(s, macro)) @ self.unwhitening

        def closeness(macro: Tensor) -> Tensor:
            return torch.stack([cost.closeness(outcome(macro)) for cost in self.goals])

        macro = s.new_zeros(len(s), MACRO)
        for iteration in range(ITERATIONS):  # ever smaller steps, each kept only if it helps
            step = LENGTH / 2**iteration * F.normalize(gradient_of(closeness, macro), dim=-1)
            trial = self.length * F.normalize(macro + step, dim=-1)
            better = closeness(trial).sum(0) > closeness(macro).sum(0)
            macro = trial.where(better[:, None], macro) if iteration else trial
        return outcome(macro)

    def choose(self, drafts: Any, log_p: Tensor, hinted: Tensor | None) -> Tensor:
        # This push does not fade: a subgoal lies so near the text that it would fade at once.
        gains = token_gains(self.run, self.subgoal(drafts.average) - self.run.model.state.z_mean)
        push = above_floor(gains) * FORCE / self.gamma
        push.scatter_(1, drafts.recent, push.gather(1, drafts.recent) / 2)  # a word again
        return self.follow(drafts, among_content(self.run, log_p, push, gains), hinted)

    def __getattr__(self, name: str) -> Any:
        """In all else it is the follower."""
        return getattr(self.follower, name)
