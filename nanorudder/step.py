"""What the loop hands to a planner: a Step to choose a token from, and a Reading to judge.

Shapes: R rows (the drafts of all the prompts), T tokens, C state width, V vocabulary.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nanorudder.cache import Prefixes, gumbel
from nanorudder.continuation import Continuation

Predict = Callable[[Tensor, Tensor], Tensor]  # from states and actions to the next states
LIKELIEST = 64  # tokens that a draft samples from, and that are first tried against the limits
SPREAD = 2.0  # what a token loses in log q for each identical draft that has taken it already


@dataclass
class Reading:
    """Texts as the energy reads them: one entry (..., T) for each token."""

    tokens: Tensor
    z: Tensor  # (..., T, C) the state after it
    log_p: Tensor  # its log-probability, after the user's prompt alone
    echo: Tensor  # 1 if it is a content word that came before
    blocked: Tensor  # how much of the model's probability was on forbidden tokens just then
    entropy: Tensor  # of the model's distribution just then; only the residual energy reads it
    written: Tensor  # 0 after the text has ended

    @classmethod
    def ahead(cls, tokens: Tensor, z: Tensor, log_p: Tensor) -> "Reading":
        """One token (...), and the states (..., S, C) that follow it."""
        zero = torch.zeros_like(log_p[..., None])
        return cls(tokens[..., None], z, log_p[..., None], zero, zero, zero, zero + 1)

    def columns(self) -> list[Tensor]:
        return [getattr(self, column.name) for column in fields(self)]

    def __getitem__(self, index: Any) -> "Reading":
        return Reading(*(column[index] for column in self.columns()))

    def mean(self, x: Tensor) -> Tensor:
        """Over each text's own tokens."""
        written = self.written.expand_as(x)
        return (x * written).sum(-1) / written.sum(-1).clamp(min=1)

    def most(self, x: Tensor) -> Tensor:
        return (x * self.written).amax(-1)


@dataclass
class Step:
    """One token's decision, for a batch of texts."""

    prefixes: Prefixes
    texts: list[Continuation]  # for each prompt, what all its drafts agree on
    drafts: list[Continuation]  # for each row; with one draft a prompt, the same as `texts`
    z: Tensor  # (R, C)
    average: Tensor  # (R, C) a moving average of z: what the text is about, less its grammar
    predictor: Callable[[Tensor], Predict]  # for some of the rows
    log_p: Tensor  # (R, V)
    hinted: Tensor | None  # (R, V) logits for a reader who has also seen the hint
    recent: Tensor  # (R, n) the last tokens, the prompt's included
    active: Tensor  # (R,) the rows that have not ended
    planned: Tensor  # (R,) those that the entropy gate lets through
    blocked: Tensor  # (R,) the probability of forbidden tokens
    temperature: float
    generators: list[torch.Generator]  # one for each prompt
    identities: list[Hashable]  # equal for drafts that are the same so far
    review: Callable[[], None] = lambda: None  # completes the figures in each draft's `steps`
    route: Tensor | None = None  # mpc's plan, handed on from step to step
    pull: Tensor | None = None  # (R, V) added to log q: towards the requirements
    trace: dict[str, Tensor] = field(default_factory=dict)  # each (R, K)
    pruning: dict[str, Any] = field(default_factory=dict)  # what was kept after this step, and why

    @cached_property
    def noise(self) -> Tensor:
        """(R, V) Gumbel noise, times the temperature."""
        return gumbel(self.generators, self.log_p.size(1)).to(self.z.device).mul_(self.temperature)

    def repetition(self) -> Tensor:
        """For each recent token but the first two, 1 if writing it now would repeat a trigram."""
        last = self.recent
        return ((last[:, 1:-1] == last[:, -1:]) & (last[:, :-2] == last[:, -2:-1])).float()

    def has_words(self) -> Tensor:
        """(R, 1): 1 for the rows whose prompt has required words."""
        return self.log_p.new_tensor([[bool(text.require)] for text in self.drafts])

    def pulled(self, log_q: Tensor) -> Tensor:
        return log_q if self.pull is None else log_q + self.pull

    def draw(self, log_q: Tensor, k: int = 1) -> Tensor:
        """k different samples (R, k) from q, best first, that the bans and requirements allow."""
        scores = self.pulled(log_q) + self.noise  # the largest is a sample from q
        if not any(text.bans or text.requires for text in self.drafts):
            return scores.topk(k).indices if k > 1 else scores.max(-1, keepdim=True).indices
        rows, best = [], scores.topk(min(k + LIKELIEST, scores.size(1))).indices.tolist()
        for text, order, row in zip(self.drafts, best, scores, strict=True):
            found = list(itertools.islice(allowed(text, order, row), k))
            rows.append(found + found[:1] * (k - len(found)))
        return torch.tensor(rows, device=scores.device)

    def branch(self, log_q: Tensor) -> Tensor:
        """A sample (R,) from q for each draft. Drafts that are the same tend to part.

        Otherwise they would all follow a set phrase, and all be caught if its end is forbidden.
        """
        log_q = self.pulled(log_q)
        top = log_q.topk(min(LIKELIEST, log_q.size(1)))
        noise = gumbel(self.generators, top.values.numel() // len(self.texts)).to(log_q.device)
        scores = top.values + self.temperature * noise.view_as(top.values)
        taken: Counter[tuple[Hashable, int]] = Counter()
        chosen = []
        for row, pairs in enumerate(torch.stack((top.indices.float(), scores), -1).tolist()):
            identity = self.identities[row]
            ranked = sorted((SPREAD * taken[identity, t] - score, int(t)) for t, score in pairs)
            chosen.append(next(allowed(self.drafts[row], [t for _, t in ranked], log_q[row])))
            taken[identity, chosen[-1]] += 1
        return torch.tensor(chosen)


def allowed(text: Continuation, best: list[int], scores: Tensor) -> Iterator[int]:
    """The allowed tokens among the best. If there is none: the completion's, or any other."""
    none = True
    for token in best if text.done else filter(text.allows, best):
        none = False
        yield token
    if none:  # with no requirement left, ending the text is allowed, so there is always one
        rest = text.completion[:1] or scores.argsort(descending=True).tolist()
        yield next(filter(text.allows, rest))
