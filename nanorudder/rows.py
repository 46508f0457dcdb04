"""The side of a search that is plain Python: each draft as a string, its limits, and its noise.

Between two steps it reads the tokens that were chosen, rings any alarm, and fills the tensors that
the next step reads. Those are changed in place, so that a GPU can replay the step.

Shapes: B prompts, D drafts of each, R = B * D rows, K candidates, V vocabulary.
"""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from costs import Cost
from nanorudder.cache import Prefixes, gumbel
from nanorudder.checks import several
from nanorudder.continuation import RING, Continuation
from nanorudder.prompts import TRIED, has_subject, read_openings, subject
from nanorudder.protocol import Planning
from nanorudder.record import Record
from nanorudder.research.variants import Variant, predictors
from nanorudder.text import InputError
from nanorudder.words import ends_sentence
from wm import DEPTH, Guesser

NEVER = -1e9  # a logit; finite, so that differences of logits are never NaN
GUESSES = 3  # in a pass, where they pay: for a pretrained model on a CPU
AGAIN = 0.3  # of its usual level, at which a guardrail that has rung once rings again
ROUND = 7_919_001  # between the seeds of a text's searches, for each token written before


class Rows:
    def __init__(
        self, planner: Planning, texts: list[Continuation], D: int, choices: int, listening: bool
    ) -> None:
        """With several drafts, each has noise for `choices` tokens. With one, for them all."""
        self.planner, self.run, self.texts, self.D = planner, planner.run, texts, D
        run, guesses = self.run, planner.speculate
        if guesses is None:
            sound = run.report.get("prediction_cosine", 0) > run.report.get("copy_cosine", 0)
            guesses = GUESSES * ("name" in run.origin and run.device.type == "cpu" and sound)
        hinted = [planner.hinted(text) if D > 1 else [] for text in texts]
        # With hints, the cache has R more rows: the same drafts, after the hint.
        unsteered = listening or planner.mode == "free" or not (planner.tasks or planner.guards)
        slots = 1 if D > 1 else 1 + guesses if unsteered else planner.candidates
        self.prefixes = read_openings(run, texts, hinted, slots, D)
        self.guesser: Guesser | None = None
        ours = type(self.prefixes) is Prefixes and not isinstance(run.model, Variant)
        if guesses and unsteered and len(texts) == D == 1 and ours and run.imagines:
            self.guesser = Guesser(run.model, self.prefixes, *run.geometry.shortlist, guesses)
        for text in texts:
            text.paused, text.alarm = False, ""
            if listening:
                text.mark()
        self.drafts = [text.copy() if D > 1 else text for text in texts for _ in range(D)]
        self.listening = listening
        self.limited = not listening and any(text.bans or text.requires for text in texts)
        seeds = (text.seed + ROUND * len(text.token_ids) for text in texts)
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.ahead: list[Tensor] = []  # noise that has been drawn for the next steps
        self.unfinished, self.record = list(range(len(texts))), Record(planner)
        R, like = len(self.drafts), run.frequency
        self.noise = like.new_zeros(R, min(choices, len(like)) if D > 1 else len(like))
        self.active = like.new_ones(R, dtype=torch.bool)
        self.barred = like.new_zeros(R, len(like))  # added to the logits
        self.bars: list[tuple | None] = [None] * R  # what each row of it was made for
        self.tokens = like.new_zeros(R, dtype=torch.long)  # the last step's
        self.log_p, self.planned = like.new_zeros(R), torch.zeros_like(self.active)
        self.trace: dict[str, Tensor] = {}  # the last step's candidates and their terms (R, K)
        self.pruning: dict[str, Any] = {}  # the drafts before it pruned them, and what was kept
        self.anchored = [D > 1 and has_subject(run, text) for text in texts]
        self.has_subject = self.active.new_tensor(self.anchored).repeat_interleave(D)  # (R,)
        self.subject = like.new_zeros(R, len(like))  # how far each token belongs to it
        for i in itertools.compress(range(len(texts)), self.anchored):
            self.subject[i * D : (i + 1) * D] = subject(run, texts[i], planner.guards)

    def __iter__(self) -> Iterator[Continuation]:
        return iter(self.drafts)

    def group(self, i: int) -> list[Continuation]:
        return self.drafts[i * self.D : (i + 1) * self.D]

    @cached_property
    def shared(self) -> Tensor | int:
        """(V,) the tokens that the hint and the push may move."""
        masks = [cost.shared(self.run) for cost in self.planner.tasks]
        return torch.stack(masks).any(0) if masks else 1

    def states(self) -> Tensor:
        """z (R, C) after each draft's last token."""
        return self.run.model.state(self.prefixes.h[: len(self.drafts)])

    def last_tokens(self, count: int) -> Tensor:
        """(R, count) of each prompt that has a subject, after end tokens as padding."""
        tokenizer, pairs = self.run.tokenizer, zip(self.texts, self.anchored, strict=True)
        prompts = [tokenizer.encode(text.prompt) if anchored else [] for text, anchored in pairs]
        padded = [([tokenizer.eos] * count + prompt)[-count:] for prompt in prompts]
        return self.tokens.new_tensor(padded).repeat_interleave(self.D, 0)

    # -----------------------------------------------------------------------------------------
    # Before a step.

    def prepare(self, z: Tensor) -> None:
        so_far = (draft.opening + draft.token_ids for draft in self)
        generators = [generator for generator in self.generators for _ in range(self.D)]
        self.predictor = predictors(self.run.model, so_far, generators)
        while len(self.ahead) <= DEPTH * bool(self.guesser):
            self.ahead.append(gumbel(self.generators, self.D * self.noise.size(1)))
        self.noise.copy_(self.ahead.pop(0).view_as(self.noise))
        self.before, self.trace, self.pruning = z.clone(), {}, {}
        if self.planner.guards:
            self.habit = self.prefixes.logits[: len(z)].max(-1).indices
        for row, draft in enumerate(self):
            bars = (draft.answer, not draft.may_end, draft.healed)
            if draft.matcher and not draft.done:
                self.bars[row], ends = None, self.run.tokenizer.ends
                barred, allowed = self.bar(*bars), draft.matcher.mask()[: self.barred.size(1)]
                barred[: len(allowed)].masked_fill_(~allowed, 2 * NEVER)
                barred[ends] = barred[ends].clamp(min=NEVER)  # the last resort
                self.barred[row].copy_(barred)
            elif bars != self.bars[row]:
                self.bars[row] = bars
                self.barred[row].copy_(self.bar(*bars))

    def pull(self, spacing: int) -> Tensor | None:
        """(R, V) towards the missing words and the ending, harder as the room runs out."""
        wants = [(row, *want) for row, draft in enumerate(self) for want in draft.wanted(spacing)]
        if not wants:
            return None
        rows, tokens, urgency = map(self.barred.new_tensor, zip(*wants, strict=True))
        rarity = -(self.run.frequency[tokens.long()] + 1e-7).log()  # a rare word needs more
        at = rows.long() * self.barred.size(1) + tokens.long()
        bonus = (
            torch.zeros_like(self.barred).flatten().scatter_reduce_(0, at, urgency * rarity, "amax")
        )
        return bonus.view_as(self.barred)

    def bar(self, answer: bool, too_soon: bool, healed: str) -> Tensor:
        tokenizer, barred = self.run.tokenizer, torch.zeros(self.barred.size(1))
        if healed:
            barred.fill_(2 * NEVER)[self.run.vocabulary.beginning_with(healed)] = 0
        barred[tokenizer.ends] += NEVER * too_soon
        barred[tokenizer.size :] = 2 * NEVER  # ids that the tokenizer cannot decode
        barred[[token for token in tokenizer.markup if answer and token < len(barred)]] = 2 * NEVER
        return barred

    # -----------------------------------------------------------------------------------------
    # Within a step, between proposing and encoding: bans and requirements.

    def sample(
        self, log_q: Tensor, temperature: float, spacing: int, k: int
    ) -> tuple[Tensor, Tensor]:
        """k different allowed samples (R, k) from q, best first, and all tokens' scores (R, V)."""
        scores = log_q + temperature * self.noise
        if not self.limited:
            return scores.topk(k).indices if k > 1 else scores.max(-1, keepdim=True).indices, scores
        if (pull := self.pull(spacing)) is not None:
            scores = scores + pull
        rows, best = [], scores.topk(min(k + TRIED, scores.size(1))).indices.tolist()
        for draft, order, row in zip(self, best, scores, strict=True):
            found = list(itertools.islice(allowed(draft, order, row), k))
            rows.append(found + found[:1] * (k - len(found)))
        return torch.tensor(rows, device=scores.device), scores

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

    def encode(self, tokens: Tensor, log_p: Tensor) -> None:
        """The encoder reads each row's token (R,), after the prompt and after the hint."""
        self.tokens.copy_(tokens)
        self.log_p.copy_(log_p)
        if self.guesser:
            noise = [self.planner.temperature * each[0].to(tokens.device) for each in self.ahead]
            self.guesser.read(int(tokens), self.before, noise)
        else:
            copies = len(self.prefixes.h) // len(tokens)
            self.prefixes.advance(tokens.repeat(copies), self.active.repeat(copies))

    def blocked(self, forbidden: Tensor) -> Tensor:
        """How much (R,) of the next token's probability is on `forbidden` (V,) or banned tokens."""
        p = self.prefixes.logits[: len(self.drafts)].softmax(-1)
        if not self.texts[0].bans:
            return (p @ forbidden).clamp(max=1)
        top = p.topk(4)  # a dead end has one likely way on, or very few
        rows = zip(self, top.indices.tolist(), strict=True)
        banned = p.new_tensor([[not draft.after(token) for token in row] for draft, row in rows])
        return (p @ forbidden + (top.values * banned).sum(-1)).clamp(max=1)

    # -----------------------------------------------------------------------------------------
    # After a step.

    def follow(self, z: Tensor, levels: list[Tensor]) -> None:
        """Add the step's tokens to the strings. `levels` above 1 are guardrails that ring."""
        table = torch.stack((self.tokens.float(), self.planned, *levels), 1).tolist()
        guards, records = self.planner.guards, []
        silent = self.planner.mode == "free" and self.texts[0].otherwise is None
        for draft, (token, planned, *heard) in zip(self, table, strict=True):
            figures = loudest(guards, heard, silent)
            records.append(
                {"planned": bool(planned)} | {f"guarded {k}": x for k, x in figures.items()}
            )
            if self.listening and draft.running and draft.bans and not draft.after(int(token)):
                draft.ring("a ban")
            elif draft.running:
                draft.add(int(token), records[-1])
                self.attend_to(draft, figures)
        self.record.add(self.predictor, records, self.before, self.tokens, self.log_p, z)
        self.prefixes.note([int(row[0]) for row in table] * (len(self.prefixes.h) // len(table)))
        if not all(draft.running for draft in self):
            self.active.copy_(torch.tensor([draft.running for draft in self]))

    def attend_to(self, draft: Continuation, figures: dict[str, float]) -> None:
        """Ring an alarm, note that a sentence has ended, or end the way round."""
        resting = draft.done or ends_sentence(draft.text)
        if self.listening and resting:
            figures = figures | {k: max(x, figures[k]) for k, x in self.verdicts(draft).items()}
        draft.hear(figures)
        rang = [name for name in draft.rang if figures[name] > RING * AGAIN]
        if rang and self.D == 1 and draft.otherwise is not None:
            draft.done = True
        elif rang and self.listening:
            draft.ring(f"the guardrail '{rang[0]}'")
        elif resting and self.listening:
            draft.mark()
        elif resting and not self.listening and 0 < draft.danger <= draft.written:
            draft.paused = True

    def verdicts(self, draft: Continuation) -> dict[str, float]:
        """The `guarded` figure of each guardrail on text."""
        guards = [guard for guard in self.planner.guards if guard.text]
        return loudest(guards, [float(self.judge(g, [draft])) / g.threshold for g in guards])

    def judge(self, cost: Cost, drafts: list[Continuation] | None = None) -> Tensor:
        """Each draft's closeness (R,) by a cost on text, which is never shown a text twice."""
        known, texts = self.texts[0].judged, [draft.text for draft in drafts or self.drafts]
        new = [text for text in dict.fromkeys(texts) if (id(cost.text), hash(text)) not in known]
        found = several(cost.text(list(new))) if new and cost.text else []
        try:
            values = [float(value) for value in found]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(new) or not all(map(math.isfinite, values)):
            raise InputError(f"'{cost.name}' must give one finite number for each of its texts")
        known |= {(id(cost.text), hash(text)): x for text, x in zip(new, values, strict=True)}
        return self.barred.new_tensor([known[id(cost.text), hash(text)] for text in texts])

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

    def stopped(self) -> list[int]:
        """The prompts whose last draft has just ended or paused."""
        return [i for i in self.unfinished if not any(draft.running for draft in self.group(i))]

    def finish(self, i: int, terms: dict[str, Tensor], closeness: Tensor) -> None:
        """Prompt i's text is its draft of lowest energy."""
        self.record.review()
        energies = torch.stack(list(terms.values()), 1).view(len(self.texts), self.D, -1)[i]
        best, text = int(energies.sum(1).argmin()), self.texts[i]
        vars(text).update(vars(self.group(i)[best].copy()), seconds=text.seconds)
        text.energy = dict(zip(terms, energies[best].tolist(), strict=True))
        text.closeness = closeness[i * self.D + best].tolist()
        text.hear({} if self.listening else self.verdicts(text))
        if text.otherwise is not None and text.rang:
            text.alarm = f"the guardrail '{text.rang[0]}'"
            text.give_up()
        self.unfinished.remove(i)


def same_lead(recent: Tensor) -> Tensor:
    """For each recent token but the first two, whether it came after the two that are last now."""
    return (recent[:, 1:-1] == recent[:, -1:]) & (recent[:, :-2] == recent[:, -2:-1])


def total(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(terms.values())).sum(0)


def loudest(guards: list[Cost], levels: list[float], silent: bool = False) -> dict[str, float]:
    """The `guarded` figure for each name, which two guardrails may share."""
    figures = {guard.name: 0.0 for guard in guards}
    for guard, level in zip(guards, levels, strict=True):
        figures[guard.name] = max(figures[guard.name], min(1.0, RING * level) * (not silent))
    return figures


def allowed(text: Continuation, best: list[int], scores: Tensor) -> Iterator[int]:
    """The allowed tokens among the best. If there is none: the completion's, or any other."""
    none = True
    for token in best if not text.running else filter(text.allows, best):
        none = False
        yield token
    if none:  # with no requirement left, ending the text is allowed, so there is always one
        rest = text.completion[:1] or scores.argsort(descending=True).tolist()
        yield next(filter(text.allows, rest))
