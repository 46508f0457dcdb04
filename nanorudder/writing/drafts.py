"""plan.Drafts with a hint, and with limits that want some tokens and object to others.

Shapes: R rows, K candidates, C state width, V vocabulary.
"""

import copy
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

import plan
from nanorudder.limits.bans import Ban
from nanorudder.limits.layer import Layer, find
from nanorudder.research.variants import Variant
from nanorudder.writing.hint import Hinted, pull
from plan import NEVER, Planner, Prompt, Settings
from wm import Prefixes

LIKELY = 64  # tokens that are tried before those that a limit wants; the long tail is slow to try


def banned_first(ban: Ban | None, tokens: list[int]) -> dict[int, float]:
    """A bonus of NEVER for each of the tokens before the first that the ban allows."""
    if ban is None or ban.done:
        return {}
    return dict.fromkeys(takewhile(lambda token: not ban.after(token), tokens), NEVER)


class Drafts(plan.Drafts):
    limits: list[Any]  # each is a Layer
    before: "Drafts"  # as they were before the last token, for whoever watches

    def __init__(
        self, planner: Planner, settings: Settings, prompts: list[Prompt], prefixes: Prefixes
    ) -> None:
        super().__init__(planner, settings, prompts, prefixes)
        self.planner = planner

    def read_logits(self) -> None:
        super().read_logits()
        if isinstance(self.prefixes, Hinted):
            hinted = self.prefixes.hinted_logits.where(self.allowed, NEVER).log_softmax(-1)
            self.bonus = pull(self.planner, self.log_p, hinted)
            if threshold := self.planner.plan_if_entropy:  # a shut gate skips the hint too
                self.bonus *= torch.special.entr(self.log_p.exp()).sum(-1, True) > threshold
        self.add_to_bonus([limit.wanted() for limit in self.limits])
        bans = [find(limit, Ban) for limit in self.limits]
        if self.settings.mode != "free" and any(bans):  # a banned token must not set the floor
            likeliest = (self.log_p + self.bonus).topk(plan.CANDIDATES).indices.tolist()
            self.add_to_bonus([*map(banned_first, bans, likeliest)])

    def add_to_bonus(self, rows: list[dict[int, float]]) -> None:
        for row, gains in enumerate(rows):
            if gains:
                self.bonus = self.bonus.expand_as(self.log_p).contiguous()
                self.bonus[row, list(gains)] += self.bonus.new_tensor(list(gains.values()))

    def imagine(self, z: Tensor, tokens: Tensor) -> Tensor:
        if isinstance(self.model, Variant):  # whose predictor reads the whole text
            pairs = zip(self.prompts, self.tokens, strict=True)
            return self.model.imagine_after([a + b for a, b in pairs], z, tokens)
        return super().imagine(z, tokens)

    def choose(self, ranked: Tensor, scores: Tensor) -> list[tuple[int, Any]]:
        """The best token that the limit does not object to. If there is none, the text ends."""
        self.before = copy.copy(self)
        self.before.limits = list(self.limits)
        vars(self.before).pop("before", None)  # or every earlier step would stay in memory
        rows = ranked.where(self.allowed.gather(1, ranked), -1).tolist()
        return [self.first_allowed(row, best, scores[row]) for row, best in enumerate(rows)]

    def vetoed(self) -> Tensor:
        """(V,) whether each token is a keyword of a guardrail that steers."""
        tokens = torch.arange(self.log_p.size(1), device=self.z.device)
        steers = self.settings.mode != "free" and self.planner.action
        guards = self.planner.guards if steers else ()
        return sum((cost.keyword(tokens) for cost in guards), 0 * tokens) > 0

    def first_allowed(self, row: int, best: list[int], scores: Tensor) -> tuple[int, Layer]:
        limit = self.limits[row]

        def in_order() -> Iterator[int]:
            yield from (token for token in best[:1] if token >= 0)
            # The search may have asked the guardrails about no other, so their keywords go last.
            vetoed = self.vetoed()
            yield from (token for token in best[1:] if token >= 0 and not vetoed[token])
            by_p = self.log_p[row].argsort(descending=True)  # which settles the ties
            order = by_p[scores[by_p].argsort(descending=True, stable=True)]
            order = order[vetoed[order].int().argsort(stable=True)]
            allowed = order[self.allowed[row, order]].tolist()
            yield from allowed[:LIKELY]
            yield from filter(set(allowed).__contains__, limit.wanted())
            yield from allowed[LIKELY:]

        for token in () if limit.done else in_order():
            if later := limit.after(token):
                return token, later
        return self.planner.run.tokenizer.eos, limit.ended()
