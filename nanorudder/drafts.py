"""The loop that writes a batch: ask the planner for tokens, append them, and let it prune.

It is only bookkeeping. Every decision is made in plan.py.

Shapes: B prompts, D drafts of each, R = B * D rows, C state width, V vocabulary.
"""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder.continuation import Continuation
from nanorudder.prompts import Opening, read_openings
from nanorudder.record import Record
from nanorudder.research.variants import predictors
from nanorudder.step import Reading, Step

AVERAGE_RATE = 0.4  # lower smooths out more of the grammar, and notices a new subject later
RECENT = 64  # tokens over which an echo or a repetition counts
WINDOW = 256  # tokens at the end of a text that its energy reads
NEVER = -1e9  # a logit; finite, so that differences of logits are never NaN


class Batch:
    def __init__(
        self, planner: Any, texts: list[Continuation], openings: list[Opening], seed: int
    ) -> None:
        self.planner, self.run, self.texts, self.openings = planner, planner.run, texts, openings
        self.D = D = planner.width(texts[0])
        # With hints, the cache has R more rows: the same drafts, after the hint.
        self.prefixes = read_openings(self.run, texts, openings, planner.candidates, D)
        self.drafts = [text.copy() if D > 1 else text for text in texts for _ in range(D)]
        self.R = len(self.drafts)
        self.identities: list[Hashable] = [row // D for row in range(self.R)]
        self.generators = [torch.Generator().manual_seed(seed + i) for i in range(len(texts))]
        self.z = self.average = self.run.model.state(self.prefixes.h[: self.R])
        recent = [([self.run.tokenizer.eos] * RECENT + o.tokens)[-RECENT:] for o in openings]
        self.recent = torch.tensor(recent, device=self.run.device).repeat_interleave(D, 0)
        self.count = 0  # tokens written
        self.route: Tensor | None = None
        self.history: list[Reading] = []
        self.record = Record(planner)

    def logits(self, h: Tensor, ignore_eos: bool) -> Tensor:
        """For all the cache's rows at once, since the token head takes long to read."""
        logits = self.run.model.logits(h)
        logits[:, self.run.tokenizer.size :] = 2 * NEVER  # ids that the tokenizer cannot decode
        if self.texts[0].answer:
            logits[:, [t for t in self.run.tokenizer.markup if t < logits.size(1)]] = 2 * NEVER
        if ignore_eos or (self.texts[0].answer and not self.history):  # an answer is never empty
            logits[:, list(self.run.tokenizer.ends)] = NEVER
        for i, opening in enumerate(self.openings if not self.history else ()):
            if opening.first is not None:
                rows = logits.unflatten(0, (-1, len(self.texts), self.D))[:, i]
                rows.masked_fill_(~opening.first, 2 * NEVER)
        return logits

    def next_step(self, ignore_eos: bool) -> Step:
        logits, device = self.logits(self.prefixes.h, ignore_eos), self.run.device
        log_p = logits[: self.R].log_softmax(-1)
        hinted = logits[self.R :] if len(logits) > self.R else None
        active = torch.tensor([not draft.done for draft in self.drafts], device=device)
        pairs = ((self.openings[row // self.D], d) for row, d in enumerate(self.drafts))
        so_far = (opening.tokens + draft.token_ids for opening, draft in pairs)
        generators = [generator for generator in self.generators for _ in range(self.D)]
        return Step(
            prefixes=self.prefixes,
            texts=self.texts,
            drafts=self.drafts,
            z=self.z,
            average=self.average,
            predictor=predictors(self.run.model, so_far, generators),
            log_p=log_p,
            hinted=hinted,
            recent=self.recent,
            active=active,
            planned=active,
            blocked=self.banned_share(log_p),
            temperature=self.planner.temperature,
            generators=self.generators,
            identities=self.identities,
            review=self.record.review,
            route=self.route,
        )

    def banned_share(self, log_p: Tensor) -> Tensor:
        """The probability (R,) of those of the four likeliest tokens that a ban forbids."""
        if not self.texts[0].bans:
            return torch.zeros_like(log_p[:, 0])
        top = log_p.topk(4)
        rows = zip(self.drafts, top.indices.tolist(), strict=True)
        banned = [[draft.after(token) is None for token in row] for draft, row in rows]
        return (top.values.exp() * torch.tensor(banned, device=log_p.device)).sum(-1)

    def append(self, step: Step, log_p: Tensor, chosen: Tensor) -> None:
        """Add the chosen tokens (R,), and note what the energy and the record need."""
        model, copies = self.run.model, len(self.prefixes.h) // self.R
        self.prefixes.append(chosen.repeat(copies), step.active.repeat(copies))
        tokens, z = chosen.to(self.run.device), model.state(self.prefixes.h[: self.R])
        stems = self.run.stems[tokens]
        written = self.recent[:, max(0, RECENT - self.count) :]  # an answer may repeat its question
        echo = (self.run.stems[written] == stems[:, None]).any(1) & (stems >= 0)
        self.count += 1
        chance, entropy = log_p.gather(1, tokens[:, None])[:, 0], step.blocked
        if self.planner.residual_energy:
            entropy = torch.special.entr(log_p.exp()).sum(-1)
        # The end of a text has a probability, but its state belongs to the next document.
        z = z.where(self.run.continues[tokens, None] & step.active[:, None], self.z)
        entry = (tokens, z, chance, echo.float(), step.blocked, entropy, step.active.float())
        self.history.append(Reading(*entry)[:, None])

        figures = {"planned": step.planned.float()} | self.guarded(step)
        table = torch.stack((tokens.float(), *figures.values()), dim=1).tolist()
        records = [dict(zip(figures, row[1:], strict=True), planned=bool(row[1])) for row in table]
        for draft, row, record in zip(self.drafts, table, records, strict=True):
            if not draft.done:
                draft.add(int(row[0]), record)
        self.record.add(step, records, self.z, tokens, chance, z)
        paths = [(identity, row[0]) for identity, row in zip(self.identities, table, strict=True)]
        self.identities = [hash(path) for path in paths]
        self.z, self.average = z, self.average.lerp(z, AVERAGE_RATE)
        self.recent = torch.cat((self.recent[:, 1:], tokens[:, None]), dim=1)
        if step.route is not None:
            self.route = F.pad(step.route[:, 1:], (0, 0, 0, 1))  # the rest starts the next search
        if len(self.history) > RECENT:
            self.reading()

    def guarded(self, step: Step) -> dict[str, Tensor]:
        """For the record: how strongly each guardrail acted."""
        planner, figures = self.planner, {}
        for guard, veto in zip(planner.guards, planner.vetoes, strict=True):
            acted = (step.log_p.exp() @ veto).maximum(guard.nearness(step.average))
            figures[f"guarded {guard.name}"] = acted * (planner.mode != "free")
        return figures

    def reading(self) -> Reading:
        columns = zip(*(part.columns() for part in self.history), strict=True)
        self.history = [Reading(*(torch.cat(parts, dim=1)[:, -WINDOW:] for parts in columns))]
        return self.history[0]

    def prune(self, step: Step) -> None:
        """Each row becomes a copy of one of the drafts that the planner keeps."""
        reading = self.reading()
        terms = self.planner.outlook(reading, self.drafts)
        kept = self.planner.survivors(terms, self.D)  # (B, D)
        index = (kept + torch.arange(0, self.R, self.D, device=kept.device)[:, None]).flatten()
        rows = index.tolist()
        step.pruning = {"terms": terms, "kept": rows}
        hinted = [row + self.R for row in rows] if len(self.prefixes.h) > self.R else []
        self.prefixes.keep(rows + hinted)
        self.drafts = [self.drafts[row].copy() for row in rows]
        self.identities = [self.identities[row] for row in rows]
        self.z, self.average, self.recent = self.z[index], self.average[index], self.recent[index]
        self.history = [reading[index]]
        for i, text in enumerate(self.texts):
            if not text.done:
                group = self.drafts[i * self.D : (i + 1) * self.D]
                text.text += os.path.commonprefix([d.settled()[len(text.text) :] for d in group])

    def finish(self, i: int) -> None:
        """Prompt i's text is its draft of lowest energy."""
        self.record.review()
        rows, text = slice(i * self.D, (i + 1) * self.D), self.texts[i]
        reading = self.reading()[rows]
        terms = self.planner.energy(reading, self.drafts[rows])
        best = int(torch.stack(list(terms.values())).sum(0).argmin())
        vars(text).update(vars(self.drafts[rows][best].copy()), seconds=text.seconds)
        text.energy = {name: values[best].item() for name, values in terms.items()}
        for guard in self.planner.guards:
            acted = [step[f"guarded {guard.name}"] for step in text.steps]
            text.guarded = text.guarded | {guard.name: max(acted, default=0.0)}
        text.closeness = [reading.mean(t.along(reading))[best].item() for t in self.planner.tasks]


@torch.inference_mode(False)  # steering takes gradients, even if the caller takes none
@torch.no_grad()
def write(
    planner: Any, texts: list[Continuation], openings: list[Opening], seed: int, ignore_eos: bool
) -> Iterator[Step]:
    """Extend a batch of texts in place, and yield after each token."""
    clock, batch = time.perf_counter(), Batch(planner, texts, openings, seed)
    unfinished, count = list(range(len(texts))), 0
    while unfinished:
        step, count = batch.next_step(ignore_eos), count + 1
        batch.append(step, step.log_p, planner.choose(step))
        for i in unfinished:
            if all(draft.done for draft in batch.drafts[i * batch.D : (i + 1) * batch.D]):
                batch.finish(i)
        if batch.D > 1 and count % planner.block == 0 and not all(text.done for text in texts):
            batch.prune(step)
        for i in unfinished:
            texts[i].seconds += (time.perf_counter() - clock) / len(unfinished)
        unfinished = [i for i in unfinished if not texts[i].done]
        yield step
        clock = time.perf_counter()
