"""Two ways to let the world model tell the search over drafts what a draft will cost later.

Neither has beaten spending the same time on more drafts (docs/results.md), so plan.py has neither.

Shapes: R drafts, K candidates, N tokens that an imagined state is read for, C state width.
"""

from functools import cached_property

import torch
from torch import Tensor

from nanorudder.continuation import Continuation
from nanorudder.fast import Product, product
from nanorudder.step import Reading, Step
from plan import Planner

CANDIDATES = 16  # of each draft, that are looked past
READ = 2048  # the commonest tokens, which stand in for the whole vocabulary
ROLLOUT = 6  # imagined steps that the value head sums up
VALUE = 0.5  # its weight beside E


class Twisted(Planner):
    """Prefers the tokens after which a missing word is likely, and a forbidden token is not.

    That is a twist, as in sequential Monte Carlo:

    log q(a) += log sum over b of p(b | the state imagined after a) * exp(what b would gain)
    """

    @cached_property
    def common(self) -> tuple[Tensor, Product]:
        tokens = self.run.frequency.topk(min(READ, len(self.run.frequency))).indices
        return tokens, product(self.run.model.encoder.token_head[tokens])

    def propose(self, step: Step) -> Tensor:
        log_q, model = super().propose(step), self.run.model
        tokens, head = self.common
        pull = torch.zeros_like(log_q) if step.pull is None else step.pull
        candidates = (log_q + pull).topk(CANDIDATES).indices  # (R, K)
        z = step.z[:, None].expand(-1, CANDIDATES, -1)
        h = model.state.to_h(model.predictor(z, model.action(candidates)))
        h = h.to(model.encoder.token_head.dtype)
        wanted = pull.amax(0).index_fill(0, tokens, 0).nonzero()[:, 0]
        logits = torch.cat((head(h), h @ model.encoder.token_head[wanted].T), dim=-1).float()
        read = torch.cat((tokens, wanted))
        gain = pull[:, read] + (1 - self.forbidden[read]).clamp(min=0.02).log()  # (R, N)
        twist = (logits.log_softmax(-1) + gain[:, None]).logsumexp(-1)
        twist = twist * (pull.gather(1, candidates) == 0)  # or the words would come as a list
        least = twist.amin(1, keepdim=True)
        return log_q.scatter_add(1, candidates, twist - least)


class Valued(Planner):
    """Prunes by E plus a linear value head, fitted on the costs of imagined rollouts."""

    @cached_property
    def value(self) -> Tensor:
        model, generator = self.run.model, torch.Generator().manual_seed(0)
        tokens = self.run.frequency.topk(min(READ, len(self.run.frequency))).indices
        head, states = model.encoder.token_head[tokens].float(), []
        z = start = model.state(self.run.background[::2])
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
