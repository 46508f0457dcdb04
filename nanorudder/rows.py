"""The side of a search that is plain Python: each draft as a string, its limits, and its noise.

It decides nothing. Between two steps it reads the tokens that were chosen, and fills the tensors
that the next step reads. Those are changed in place, so that a GPU can replay the step.

Shapes: B prompts, D drafts of each, R = B * D rows, K candidates, V vocabulary.
"""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nanorudder.cache import gumbel
from nanorudder.continuation import Continuation
from nanorudder.prompts import read_openings
from nanorudder.protocol import Planning
from nanorudder.record import Record
from nanorudder.research.variants import predictors

NEVER = -1e9  # a logit; finite, so that differences of logits are never NaN
TRIED = 64  # tokens that are tested against the limits before a fallback is taken


class Rows:
    def __init__(self, planner: Planning, texts: list[Continuation], D: int, choices: int) -> None:
        """Each row has noise for `choices` tokens."""
        self.planner, self.run, self.texts, self.D = planner, planner.run, texts, D
        hinted = [planner.hinted(text) for text in texts]
        # With hints, the cache has R more rows: the same drafts, after the hint.
        self.prefixes = read_openings(self.run, texts, hinted, planner.candidates, D)
        self.drafts = [text.copy() if D > 1 else text for text in texts for _ in range(D)]
        self.limited = any(text.bans or text.requires for text in texts)
        self.generators = [torch.Generator().manual_seed(text.seed) for text in texts]
        self.unfinished, self.record = list(range(len(texts))), Record(planner)
        R, like = len(self.drafts), self.run.frequency
        self.noise, self.active = like.new_zeros(R, choices), like.new_ones(R, dtype=torch.bool)
        self.barred = like.new_zeros(R, len(like))  # added to the logits
        self.bars: list[tuple | None] = [None] * R  # what each row of it was made for
        self.tokens = like.new_zeros(R, dtype=torch.long)  # the last step's
        self.log_p, self.planned = like.new_zeros(R), torch.zeros_like(self.active)
        self.trace: dict[str, Tensor] = {}  # the last step's candidates and their terms (R, K)
        self.pruning: dict[str, Any] = {}  # the drafts before it pruned them, and what was kept

    def __iter__(self) -> Iterator[Continuation]:
        return iter(self.drafts)

    def group(self, i: int) -> list[Continuation]:
        return self.drafts[i * self.D : (i + 1) * self.D]

    # -----------------------------------------------------------------------------------------
    # Before a step.

    def prepare(self) -> None:
        so_far = (draft.opening + draft.token_ids for draft in self)
        generators = [generator for generator in self.generators for _ in range(self.D)]
        self.predictor = predictors(self.run.model, so_far, generators)
        self.noise.copy_(gumbel(self.generators, self.D * self.noise.size(1)).view_as(self.noise))
        self.trace, self.pruning = {}, {}
        for row, draft in enumerate(self):
            bars = (draft.answer, len(draft.token_ids) < draft.least, draft.healed)
            if bars != self.bars[row]:
                self.bars[row], self.barred[row] = bars, self.bar(*bars)

    def bar(self, answer: bool, too_soon: bool, healed: str) -> Tensor:
        tokenizer, barred = self.run.tokenizer, torch.zeros(self.barred.size(1))
        if healed:
            barred.fill_(2 * NEVER)[self.run.vocabulary.beginning_with(healed)] = 0
        barred[tokenizer.ends] += NEVER * too_soon
        barred[tokenizer.size :] = 2 * NEVER  # ids that the tokenizer cannot decode
        barred[[token for token in tokenizer.markup if answer and token < len(barred)]] = 2 * NEVER
        return barred.to(self.run.device)

    # -----------------------------------------------------------------------------------------
    # Within a step, between proposing and encoding: bans and requirements.

    def allowed(self, scores: Tensor, k: int) -> Tensor:
        """The k tokens (R, k) of highest score (R, V) that each row's limits allow."""
        if not self.limited:
            return scores.topk(k).indices if k > 1 else scores.max(-1, keepdim=True).indices
        rows, best = [], scores.topk(min(k + TRIED, scores.size(1))).indices.tolist()
        for draft, order, row in zip(self, best, scores, strict=True):
            found = list(itertools.islice(allowed(draft, order, row), k))
            rows.append(found + found[:1] * (k - len(found)))
        return torch.tensor(rows, device=scores.device)

    def parted(self, tokens: Tensor, scores: Tensor, log_q: Tensor, spread: float) -> Tensor:
        """Each row's best allowed token (R,), less `spread` for each twin that took it already."""
        taken: Counter[tuple] = Counter()
        chosen, table = [], torch.stack((tokens.float(), scores), -1).tolist()
        for row, (draft, pairs) in enumerate(zip(self, table, strict=True)):
            twins = (row // self.D, hash(tuple(draft.token_ids[-TRIED:])))
            ranked = sorted((spread * taken[twins, t] - score, int(t)) for t, score in pairs)
            chosen.append(next(allowed(draft, [token for _, token in ranked], log_q[row])))
            taken[twins, chosen[-1]] += 1
        return torch.tensor(chosen, device=tokens.device)

    def banned(self, p: Tensor) -> Tensor | float:
        """The probability (R,) of those of the four likeliest tokens that a ban forbids."""
        if not self.texts[0].bans:
            return 0.0
        top = p.topk(4)
        rows = zip(self, top.indices.tolist(), strict=True)
        banned = [[draft.after(token) is None for token in row] for draft, row in rows]
        return (top.values * p.new_tensor(banned)).sum(-1)

    # -----------------------------------------------------------------------------------------
    # After a step.

    def follow(self, before: Tensor, z: Tensor, guarded: Tensor) -> None:
        """Add the step's tokens to the strings. They led from the states `before` to z (R, C)."""
        table = torch.cat((torch.stack((self.tokens, self.planned), 1), guarded), 1).tolist()
        names, records = [f"guarded {guard.name}" for guard in self.planner.guards], []
        for draft, (token, planned, *levels) in zip(self, table, strict=True):
            records.append({"planned": bool(planned), **dict(zip(names, levels, strict=True))})
            if not draft.done:
                draft.add(int(token), records[-1])
        self.before = before
        self.record.add(self.predictor, records, before, self.tokens, self.log_p, z)
        self.prefixes.note([int(row[0]) for row in table] * (len(self.prefixes.h) // len(table)))
        if any(draft.done for draft in self):
            self.active.copy_(torch.tensor([not draft.done for draft in self]))

    def keep(self, index: Tensor, terms: dict[str, Tensor]) -> None:
        """Row i becomes a copy of row index[i]. `terms` are the reason, for the trace."""
        kept, R = index.tolist(), len(index)
        self.pruning = {"drafts": self.drafts, "terms": terms, "kept": kept}
        self.drafts = [self.drafts[row].copy() for row in kept]
        self.active.copy_(self.active[index])
        if len(self.prefixes.h) > R:
            index, kept = torch.cat((index, index + R)), kept + [row + R for row in kept]
        self.prefixes.keep(index, kept)
        for i in self.unfinished:  # what all its drafts agree on can be streamed
            text = self.texts[i]
            text.text += os.path.commonprefix(
                [d.settled()[len(text.text) :] for d in self.group(i)]
            )

    def ended(self) -> list[int]:
        """The prompts whose last draft has just ended."""
        return [i for i in self.unfinished if all(draft.done for draft in self.group(i))]

    def finish(self, i: int, terms: dict[str, Tensor], closeness: Tensor) -> None:
        """Prompt i's text is its draft of lowest energy."""
        self.record.review()
        energies = torch.stack(list(terms.values()), 1).view(len(self.texts), self.D, -1)[i]
        best, text = int(energies.sum(1).argmin()), self.texts[i]
        vars(text).update(vars(self.group(i)[best].copy()), seconds=text.seconds)
        text.energy = dict(zip(terms, energies[best].tolist(), strict=True))
        text.closeness = closeness[i * self.D + best].tolist()
        for guard in self.planner.guards:
            levels = [step[f"guarded {guard.name}"] for step in text.steps]
            text.guarded = text.guarded | {guard.name: max(levels, default=0.0)}
        self.unfinished.remove(i)


def allowed(text: Continuation, best: list[int], scores: Tensor) -> Iterator[int]:
    """The allowed tokens among the best. If there is none: the completion's, or any other."""
    none = True
    for token in best if text.done else filter(text.allows, best):
        none = False
        yield token
    if none:  # with no requirement left, ending the text is allowed, so there is always one
        rest = text.completion[:1] or scores.argsort(descending=True).tolist()
        yield next(filter(text.allows, rest))
