"""The package's terms of the energy. They have the same shape as plan.py's.

    subject   keeps a steered text on its prompt's subject
    lead_up   favours a state after which a missing word would be likely
    dead_end  avoids a phrase whose end is forbidden
    linger    on a way round, drives the text right off the forbidden subject
    owed      keeps drafts from putting their requirements off

A task on tokens alone adds to `task`. A cost on text adds to `task` or to `guardrail`, whenever
drafts are compared.

Shapes: R rows, K candidates, S states, N wanted tokens, C state width, V vocabulary.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import plan
from console import InputError, several
from costs import keyword_score
from nanorudder.limits.bans import Ban
from nanorudder.limits.layer import find
from nanorudder.limits.words import ends_sentence
from nanorudder.speed.speculation import shortlist
from nanorudder.writing.hint import eased, hint_for
from nanorudder.writing.planner import Cost, Planner
from nanorudder.writing.requests import Request
from plan import Drafts, Settings, Term
from runs import Run

SUBJECT = 0.6  # weight of keeping to the prompt's subject: more keeps it, and repeats the prompt
LATEST = 48  # tokens of a prompt that give its subject
FRAGMENT = 7  # an unfinished sentence of so few, such as "Before breakfast we", has none yet
DEAD_END = 3.0  # what it costs if the model is sure to want something forbidden next
OWED = 10.0  # nats that each token of a requirement is expected to cost when it comes
Doomed = dict[int, float]  # tokens that led to an alarm, each with the chance that it would again


def subject_of(run: Run, request: Request) -> Tensor | None:
    """(C,) the mean state of the prompt's last sentences, centred; if they have a subject."""
    tokens = run.tokenizer.encode(request.prompt)[-LATEST:]
    text = run.tokenizer.decode(tokens).strip()
    if request.answer or not run.pretrained:
        return None  # an answer keeps to its question by itself
    if not (ends_sentence(text) or len(run.tokenizer.encode(text)) > FRAGMENT):
        return None
    # A model's first state is unlike all others, so the prompt is read after a full stop.
    return run.model.state(run.read(f". {text}")[1:]).mean(0) - run.model.state.z_mean


def subject_term(run: Run, requests: list[Request], drafts: int) -> list[Term]:
    """The term for this batch of prompts, if any of them has a subject."""
    found = [subject_of(run, request) for request in requests]
    if all(goal is None for goal in found):
        return []
    centre = run.model.state.z_mean
    goals = torch.stack([0 * centre if goal is None else goal for goal in found])
    goals = goals.repeat_interleave(drafts, 0)[:, None]  # (R, 1, C)
    padded = [([0] * LATEST + run.tokenizer.encode(r.prompt))[-LATEST:] for r in requests]
    prompts = torch.tensor(padded, device=run.device).repeat_interleave(drafts, 0)

    def subject(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
        """Like a task, it reads the critic. Copying the prompt is no way to it."""
        heading = planner.critic(states[0]) - centre
        distance = 1 - F.cosine_similarity(heading, goals, dim=-1)
        copies = plan.repeats_three(drafts, tokens, prompts)
        return (SUBJECT * distance + plan.ECHO * copies) * goals.any(-1)

    return [subject]


def token_tasks(planner: Planner) -> list[Term]:
    """The term for the tasks that read tokens alone, if there are any."""
    costs = [cost for cost in planner.tasks if not (cost.reads_states or cost.text)]

    def task(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
        return torch.stack([cost.weight * (1 - cost.keyword(tokens)) for cost in costs]).norm(dim=0)

    return [task] if costs and planner.action else []


def lead_up(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
    """-gamma * log of the sum over tokens b of p(b | the state) * exp(b's bonus)."""
    run = planner.run
    limits: list[Any] = drafts.limits
    rows = [sorted(limit.wanted().items(), key=lambda x: -x[1])[:16] for limit in limits]
    width = max(map(len, rows))
    if not any(bonus for row in rows for _, bonus in row):
        return torch.zeros_like(tokens, dtype=states.dtype)
    padded = states.new_tensor([row + [(0, 0)] * (width - len(row)) for row in rows])
    words, bonuses = padded[..., 0].long(), padded[..., 1]  # (R, N)
    h = run.model.state.to_h(states[0])  # (R, K, C)
    _, commonest = shortlist(run)  # which stand in for all the other tokens
    odds = h @ run.model.encoder.token_head[words].float().mT - commonest(h).logsumexp(-1, True)
    # The bonus is capped, or a lead-up would always seem as good as the word itself.
    gain = (odds.sigmoid() * bonuses.clamp(max=OWED).expm1()[:, None]).sum(-1).log1p()
    is_word = ((tokens[..., None] == words[:, None]) & (bonuses[:, None] > 0)).any(-1)
    return -planner.gamma * gain * ~(is_word | run.ends[tokens])


def blocked(planner: Planner, drafts: Drafts) -> Tensor:
    """(R,) the model's chance of a forbidden token next. For bans, only the likeliest counts."""
    p = drafts.log_p.exp()
    chance = p.new_zeros(len(p))
    if any(bans := [find(limit, Ban) for limit in drafts.limits]):
        top, likeliest = p.max(-1)
        pairs = zip(bans, likeliest.tolist(), strict=True)
        chance = top * p.new_tensor([bool(ban and not ban.after(token)) for ban, token in pairs])
    for guard in planner.guards:
        if guard.actions is not None and planner.action:
            chance = chance + p @ keyword_score(guard.actions)
    return chance.clamp(max=1)


def dead_end_term(run: Run, doomed: list[Doomed], drafts: int) -> Term:
    """The term for a batch of prompts, each with its own known dead ends."""
    known = run.frequency.new_zeros(len(doomed), len(run.frequency))
    for row, chances in zip(known, doomed, strict=True):
        row[list(chances)] = known.new_tensor(list(chances.values()))
    known = known.repeat_interleave(drafts, 0)  # (R, V)

    def dead_end(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
        """A draft pays for a known dead end as it enters, and for a new one as it gets out."""
        entered = known.gather(1, tokens)
        return DEAD_END * (entered.square() + blocked(planner, drafts)[:, None].square())

    return dead_end


def forbidden_subjects(planner: Planner) -> list[Cost]:
    return [guard for guard in planner.guards if guard.reads_states and guard.narrow is None]


def linger(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
    """A task in reverse. A text can keep to a subject in words that are all below the margin."""
    charge = torch.zeros_like(tokens, dtype=states.dtype)
    for guard in forbidden_subjects(planner):
        charge = charge + guard.weight * guard.closeness(planner.critic(states[0])).relu()
        if guard.actions is not None and planner.action:
            charge = charge + guard.weight * guard.actions[tokens].relu()
    return charge


def owed(planner: Planner, drafts: Drafts) -> Tensor:
    """As in A*: what a draft's requirements will cost, as a mean over the tokens that it has."""
    limits: list[Any] = drafts.limits
    pairs = zip(limits, drafts.tokens, strict=True)
    shares = [limit.owed / max(1, len(tokens)) for limit, tokens in pairs]
    return planner.gamma * OWED * drafts.z.new_tensor(shares)


@dataclass
class TextCosts:
    """Asks the costs on text, which are never shown a text twice."""

    known: dict[tuple[int, int], float] = field(default_factory=dict)

    def closeness(self, cost: Cost, texts: list[str]) -> list[float]:
        assert cost.text is not None
        keys = {text: (id(cost.text), hash(text)) for text in texts}
        new = [text for text, key in keys.items() if key not in self.known]
        found = several(cost.text(list(new))) if new else []
        try:
            values = [float(value) for value in found]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(new) or not all(map(math.isfinite, values)):
            raise InputError(f"'{cost.name}' must give one finite number for each of its texts")
        self.known.update(zip((keys[text] for text in new), values, strict=True))
        return [self.known[keys[text]] for text in texts]

    def of_drafts(self, cost: Cost, drafts: Drafts) -> Tensor:
        limits: list[Any] = drafts.limits
        return drafts.z.new_tensor(self.closeness(cost, [limit.text for limit in limits]))

    def task(self, planner: Planner, drafts: Drafts) -> Tensor:
        costs = (cost for cost in planner.tasks if cost.text)
        lacks = (cost.weight * (1 - self.of_drafts(cost, drafts)).relu() for cost in costs)
        return sum(lacks, 0 * drafts.z[:, 0])

    def guardrail(self, planner: Planner, drafts: Drafts) -> Tensor:
        costs = (cost for cost in planner.guards if cost.text)
        return sum(
            (cost.weight * self.of_drafts(cost, drafts) for cost in costs), 0 * drafts.z[:, 0]
        )


def with_terms(
    planner: Planner,
    settings: Settings,
    requests: list[Request],
    texts: TextCosts,
    doomed: list[Doomed] | None = None,
) -> Planner:
    """The planner with the terms that a batch needs. Only a way round has `doomed` tokens."""
    terms = list(planner.terms)
    draft_terms = list(planner.draft_terms)
    aims = token_tasks(planner)  # which keep to the floor, as a task does
    proposal = planner.proposal
    if any(cost.text for cost in [*planner.tasks, *planner.guards]):
        draft_terms += [texts.task, texts.guardrail]
    if settings.mode == "energy":
        if planner.guards or requests[0].bans:
            terms.append(
                dead_end_term(planner.run, doomed or [{}] * len(requests), settings.drafts)
            )
        if doomed is None:  # a way round has to leave its subject
            aims += subject_term(planner.run, requests, settings.drafts)
        elif forbidden_subjects(planner):
            terms.append(linger)
            if proposal == "hint":  # it has none, and the model's own candidates are all on topic
                proposal = "gradient"
        if any(request.require for request in requests):
            aims.append(lead_up)
        if any(request.requires or request.grammar for request in requests):
            draft_terms.append(owed)
    tasks = [*map(eased, planner.tasks)] if hint_for(planner, settings) else planner.tasks
    return replace(
        planner,
        tasks=tasks,
        terms=terms + aims,
        draft_terms=draft_terms,
        floored=planner.floored + aims,
        proposal=proposal,
    )
