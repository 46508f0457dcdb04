"""A value head for the search over drafts: what the world model expects a draft to cost later.

It has shown no gain, so plan.py does without it.
"""

from functools import cached_property

import torch
from torch import Tensor

from nanorudder.continuation import Continuation
from nanorudder.runs import USUAL
from nanorudder.step import Reading
from plan import Planner

ROLLOUT = 6  # imagined steps that the value head sums up
VALUE = 0.5  # its weight beside E


class Valued(Planner):
    """Prunes by E plus a linear value head, fitted on the costs of imagined rollouts."""

    @cached_property
    def value(self) -> Tensor:
        model, generator = self.run.model, torch.Generator().manual_seed(0)
        tokens = self.run.by_frequency[:USUAL]
        head, states = model.encoder.token_head[tokens].float(), []
        z = start = self.run.ordinary[::2]
        for _ in range(ROLLOUT):
            chances = (model.state.to_h(z) @ head.T).softmax(-1).cpu()
            drawn = chances.multinomial(1, generator=generator)[:, 0].to(z.device)
            z = model.predictor(z, model.action(tokens[drawn]))
            states.append(z)
        x, y = start - start.mean(0), self.cost(torch.stack(states, dim=1))
        ridge = 0.1 * len(x) * torch.eye(x.size(1), device=x.device)
        return torch.linalg.solve(x.T @ x + ridge, x.T @ y)

    def outlook(self, y: Reading, texts: list[Continuation]) -> dict[str, Tensor]:
        later = y.z[:, -2:].mean(1) @ self.value
        return super().outlook(y, texts) | {"later": VALUE * later}
