"""Write text by minimising an energy.

    E(text) = the mean over its tokens of (task + guardrail + implausibility + echo) + residual

    task             weight * how far from the examples the text is heading, by the critic
    guardrail        weight * (how near the state is to the forbidden examples + the token's veto)
    implausibility   gamma * -log p(token), so a smaller gamma steers harder
    echo             ECHO if the token repeats a word or a phrase
    residual         gamma * nce_train.py's judgement, if that is trained; it only ranks drafts

The search keeps a few drafts. For each it samples some candidates for the next token, the predictor
imagines the state after each candidate, and the terms choose among them, with the sampling noise
left in. The encoder reads the winner, and the draft pays the same terms on the real state. Every
few tokens the better drafts replace the worse. This is a stochastic beam search: it looks for a low
E, and is not an unbiased sampler.

Planning by imagined states follows LeCun's "A Path Towards Autonomous Machine Intelligence" (2022).
Candidates are drawn by the Gumbel top-k trick (Kool et al., 2019). The hint is classifier-free
guidance (Sanchez et al., 2023), and `gradient` is a kin of PPLM (Dathathri et al., 2020).

The file has the terms, the loop, the gate, the five modes, and `main`, in that order. "The package"
is the folder nanorudder/, which adds pretrained models, chat and more. This script runs without it.

    python plan.py --mode energy --gamma 0.1
    python plan.py --task cooking --guard no-numbers --prompt "Yesterday we"
"""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, zip_longest
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

import console
import disk
import runs
from console import InputError, checked, say, visible
from costs import Cost, above_floor, check_name, heading, learned, open_critic, token_gains
from nce_train import CONTINUATION, Residual, evidence, open_residual
from runs import Run
from wm import Prefixes, gumbel

# Shapes: B prompts, D drafts of each, R = B * D rows, K candidates for a token, S states after each
# candidate, C state width, V vocabulary.

# The search's tuned numbers. `bench.py ablations` changes those for a task in turn.
GAMMA = 0.1  # the default, at which the others were chosen
DRAFTS = 4  # more find a lower energy, and each takes the encoder's time
CANDIDATES = 16  # more steer harder, and cost little when their states are imagined
BLOCK = 4  # tokens between prunings: fewer prune a topic's first word before it has paid off
ECHO = 0.4  # without it, the likeliest text is a loop
HINT = 0.7  # how far the proposal follows the hint: further is surer, and refers back to it
VETO = 2.0  # what a guardrail's own tokens cost: enough to overrule a task
# The other modes'.
PUSH = 0.7  # what the tokens that a gradient favours gain in log q, times gamma
ROUTE = 3  # steps that mpc imagines after the next token
# Sizes.
RECENT = 128  # tokens within which echo notices a phrase,
RECENT_WORDS = 40  # and a word: a long text has to be free to name its subject again
HINTED_PROMPT = 32  # tokens of the prompt that follow the hint; from further away it does nothing
HINT_CONTEXT = 256  # a model with a shorter context has no room for a hint
NEVER = -1e9  # the logit of a token that may not come; finite, so that differences are never NaN


# ---------------------------------------------------------------------------------------------
# The energy. A term takes tokens (R, K) and the states (S, R, K, C) that follow each, real or
# imagined, and gives their cost (R, K): zero at best, and about 1 at worst. To add one, write such
# a function and list it in TERMS; that turns the search on, as a task does. Where many tokens share
# one state, the states are (S, R, 1, C), so a term should broadcast.


def task(planner: "Planner", drafts: "Drafts", tokens: Tensor, states: Tensor) -> Tensor:
    """How far from the examples the text is heading, by the critic, on average over the states."""
    lacks = [torch.zeros_like(tokens, dtype=states.dtype)]
    for cost in planner.tasks:
        if cost.reads_states:
            lacks.append(cost.weight * cost.task(planner.critic(states)).mean(0))
        elif cost.actions is not None and planner.action:  # a cost that reads tokens alone
            lacks.append(cost.weight * (1 - cost.own(tokens)))
    # Several tasks add up as a distance does, so that the one that is furthest away counts most.
    return torch.stack(torch.broadcast_tensors(*lacks)).norm(dim=0)


def guardrail(planner: "Planner", drafts: "Drafts", tokens: Tensor, states: Tensor) -> Tensor:
    """The worst of the states, and a veto on the token if it is one of the examples' own."""
    charge = torch.zeros_like(tokens, dtype=states.dtype)
    for cost in planner.guards:
        charge = charge + cost.weight * cost.guardrail(states).amax(0)
        if planner.action:
            charge = charge + cost.weight * VETO * cost.own(tokens)
    return charge


def implausibility(planner: "Planner", drafts: "Drafts", tokens: Tensor, states: Tensor) -> Tensor:
    return planner.gamma * -drafts.log_p.gather(1, tokens)


def echo(planner: "Planner", drafts: "Drafts", tokens: Tensor, states: Tensor) -> Tensor:
    """ECHO for a token that repeats a content word, or that completes a repeat of three tokens."""
    run = planner.run
    stems = run.stems[drafts.recent[:, -RECENT_WORDS:]]
    used = torch.zeros_like(drafts.log_p).scatter(1, stems, 1)  # (R, V)
    same_word = (used.gather(1, run.stems[tokens]) > 0) & run.content[tokens]
    same_phrase = repeats_three(drafts, tokens, drafts.recent) & ~run.ends[tokens]
    return ECHO * (same_word | same_phrase)


def repeats_three(drafts: "Drafts", tokens: Tensor, earlier: Tensor) -> Tensor:
    """Whether a draft's last two tokens, and then each of these, also stand in `earlier` (R, T)."""
    first = earlier[:, :-2] == drafts.recent[:, -2:-1]
    second = earlier[:, 1:-1] == drafts.recent[:, -1:]
    thirds = torch.zeros_like(drafts.log_p).scatter_add(1, earlier[:, 2:], (first & second).float())
    return thirds.gather(1, tokens) > 0


def residual(planner: "Planner", drafts: "Drafts") -> Tensor:
    """A term (R,) on whole drafts. It corrects -log p, so it has the same weight."""
    if not (isinstance(planner.residual, Residual) and drafts.settings.drafts > 1):
        return drafts.z.new_zeros(len(drafts.z))
    return planner.gamma * planner.residual(drafts.prompts, drafts.tokens, drafts.evidence)


Term = Callable[["Planner", "Drafts", Tensor, Tensor], Tensor]
DraftTerm = Callable[["Planner", "Drafts"], Tensor]
TERMS: list[Term] = [task, guardrail, implausibility, echo]
DRAFT_TERMS: list[DraftTerm] = [residual]


def token_energy(planner: "Planner", drafts: "Drafts", tokens: Tensor, states: Tensor) -> Tensor:
    """(terms, R, K): what each of the planner's terms charges for some next tokens."""
    costs = [term(planner, drafts, tokens, states) for term in planner.terms]
    return torch.stack([cost.expand(tokens.shape).float() for cost in costs])


def draft_energy(planner: "Planner", drafts: "Drafts") -> Tensor:
    """(terms, R): each term of E. Drafts are compared by their means, or the shortest would win."""
    lengths = drafts.z.new_tensor([max(1, len(tokens)) for tokens in drafts.tokens])
    whole = [term(planner, drafts) for term in planner.draft_terms]
    return torch.stack([*(drafts.paid / lengths), *whole])


# ---------------------------------------------------------------------------------------------
# What the loop works with: a planner, its settings, limits, prompts and drafts.


@dataclass
class Planner:
    """What is wanted, and how to search for it. `choose_settings` fills in what is left None."""

    run: Run
    tasks: list[Cost] = field(default_factory=list)
    guards: list[Cost] = field(default_factory=list)
    mode: str = "energy"
    gamma: float = GAMMA
    temperature: float = 0.8
    discount: float = 0.9  # how far the critic looks: at 0, a task reads the present state
    horizon: int | None = None  # further steps that are imagined after a candidate
    candidates: int | None = None
    proposal: str = "hint"  # where the energy mode's candidates come from: see `energy`
    real: bool | None = None  # whether the encoder reads each candidate
    imagined: bool = True  # whether the predictor is used
    action: bool = True  # whether costs read the token itself
    plan_if_entropy: float = 0.0  # the gate
    caution: float = 0.7  # steering divides the temperature by 1 + this, which makes it 0.47
    drafts: int | None = None
    residual: str | Path | Residual | None = None  # a file, or "none"; by default the run's own
    speculate: int | None = None  # for the package: tokens that are guessed ahead
    terms: list[Term] = field(default_factory=lambda: list(TERMS))
    draft_terms: list[DraftTerm] = field(default_factory=lambda: list(DRAFT_TERMS))

    def __post_init__(self) -> None:
        check_settings(self)
        self.tasks = [cost.on(self.run) for cost in self.tasks if cost.weight]
        self.guards = [cost.on(self.run, guardrail=True) for cost in self.guards]
        if self.mode == "energy" and not isinstance(self.residual, Residual):
            self.residual = open_residual(self.run, self.residual) or "none"

    def critic(self, z: Tensor) -> Tensor:
        """Where the states z are heading. It is made from the predictor, so it needs one."""
        looks_ahead = self.discount and self.imagined and self.run.imagines
        return open_critic(self.run, self.discount)(z) if looks_ahead else z

    @property
    def has_aim(self) -> bool:
        """Whether there is something to reach: a task, or a term that someone has added."""
        usual = (task, guardrail, implausibility, echo, residual)
        return bool(self.tasks) or any(t not in usual for t in (*self.terms, *self.draft_terms))


class Settings(NamedTuple):
    """The numbers that one search really uses."""

    mode: str
    temperature: float
    drafts: int = 1
    candidates: int = 1
    real: bool = False
    horizon: int = 0


def choose_settings(planner: Planner, limited: bool = False) -> Settings:
    """Every default that depends on another setting. `limited`: a limit needs a search."""
    idle = planner.mode == "energy" and not (planner.has_aim or planner.guards or limited)
    if planner.mode == "free" or idle:
        return Settings("free", planner.temperature)  # with nothing to search for, just sample
    imagines = planner.imagined and planner.run.imagines
    horizon = planner.horizon
    if horizon is None:
        horizon = ROUTE if planner.mode == "mpc" else 0
    horizon = horizon if imagines else 0
    # Steering brings unlikely tokens into play, and a lower temperature makes up for that.
    cooler = planner.temperature / (1 + planner.caution)
    if planner.mode != "energy":  # one sample of the proposal, and so nothing to choose among
        temperature = cooler if planner.has_aim else planner.temperature
        return Settings(planner.mode, temperature, horizon=horizon)
    only_ranks = any(cost.text for cost in planner.tasks + planner.guards)  # so it needs more
    drafts = planner.drafts or (2 * DRAFTS if only_ranks else DRAFTS)
    real = planner.real
    if real is None:  # one draft can afford real states, and without a predictor there is no other
        real = drafts == 1 or not imagines
    candidates = planner.candidates or (CANDIDATES // 2 if real else CANDIDATES)
    candidates = min(candidates, planner.run.model.config.vocab)
    return Settings("energy", cooler, drafts, candidates, real, horizon)


class Limit(Protocol):
    """What a text must keep to, whatever its energy. It never changes: `after` gives a new one."""

    @property
    def done(self) -> bool: ...
    @property
    def mask(self) -> Tensor:
        """(V,) false for the tokens that may not come next."""

    def wanted(self) -> dict[int, float]:
        """Tokens that it needs, each with a bonus for its log-probability."""

    def after(self, token: int) -> "Limit | None":
        """The limit after one more token, or None if that token would break it."""

    def ended(self) -> "Limit":
        """The limit of a text that goes no further."""


@dataclass(frozen=True)
class Length:
    """The only limit in this file. The package adds bans, required words and patterns."""

    writable: Tensor  # (V,) false for the tokens that may never come
    ends: list[int]  # the tokens that end a text
    room: int  # tokens that are left
    least: float = 0  # tokens that have to come before an end token
    over: bool = False

    @property
    def done(self) -> bool:
        return self.over or self.room <= 0

    @cached_property
    def mask(self) -> Tensor:
        return self.writable.index_fill(0, torch.tensor(self.ends), self.least <= 0)

    def wanted(self) -> dict[int, float]:
        return {}

    def after(self, token: int) -> "Length":
        return Length(self.writable, self.ends, self.room - 1, self.least - 1, token in self.ends)

    def ended(self) -> "Length":
        return replace(self, over=True)


class Prompt(NamedTuple):
    tokens: list[int]
    hinted: list[int]  # the same after the hint; empty if there is none
    limit: Limit


@dataclass
class Drafts:
    """The texts that a search is writing. Each list and each tensor has a row for each draft."""

    settings: Settings
    prefixes: Prefixes  # with a hint it has R more rows: the same drafts, read after the hint
    prompts: list[list[int]]
    tokens: list[list[int]]  # written so far, with the end token if one has come
    limits: list[Limit]
    recent: Tensor  # (R, RECENT) the last tokens written, after end tokens as padding
    z: Tensor  # (R, C) the state after the last token
    paid: Tensor  # (terms, R) each term's sum over the tokens so far
    evidence: Tensor  # (R, C + 3) running means of nce_train.evidence, for the residual
    route: Tensor  # (R, S, C) mpc's plan
    logits: Tensor  # (1 or 2, R, V) for the next token: the model's own, then those after the hint

    @property
    def hinted(self) -> bool:
        return len(self.logits) > 1

    @cached_property
    def readings(self) -> Tensor:
        """(1 or 2, R, V): the logits as log-probabilities among the tokens that may come."""
        masks = torch.stack([limit.mask for limit in self.limits]).to(self.z.device)
        return self.logits.where(masks, NEVER).log_softmax(-1)

    @property
    def log_p(self) -> Tensor:
        return self.readings[0]


class Step(NamedTuple):
    """What the loop did for one token, for whoever wants to watch."""

    before: Drafts
    planned: Tensor  # (R,) whether the gate was open
    candidates: Tensor  # (R, K)
    costs: Tensor | None  # (terms, R, K), if there were candidates to choose among
    ranks: Tensor | None  # (R, K) by which they were chosen: the lowest is the best
    after: Drafts
    compared: Tensor | None  # (terms, R) the terms of E, if the drafts were pruned
    kept: list[int]  # the rows of `after` that go on


# ---------------------------------------------------------------------------------------------
# The loop.


@torch.inference_mode(False)  # some modes take gradients, even if the caller takes none
@torch.no_grad()
def search(planner: Planner, drafts: Drafts, seeds: list[int]) -> Iterator[Step]:
    """Extend the drafts until all are done. Yields after each token."""
    settings = drafts.settings
    R, V = drafts.log_p.shape
    for t in count(1):
        keys = [(seed, draft, t - 1) for seed in seeds for draft in range(settings.drafts)]
        noise = settings.temperature * gumbel(keys, V, drafts.z.device)
        planned = gate(planner, drafts, noise)

        # Propose. With Gumbel noise, the K best scores are K different samples from q.
        log_q = drafts.log_p
        if planned.any():
            log_q = MODES[settings.mode](planner, drafts).where(planned[:, None], log_q)
        scores = log_q + bonus(drafts) + noise
        candidates = scores.topk(settings.candidates).indices  # (R, K)

        # Imagine where each candidate leads, and put the best first. The score takes the place of
        # log p here, so they are ranked by task + guardrail + echo - gamma * score.
        ranked, costs, ranks = candidates, None, None
        if settings.candidates > 1 and planned.any():
            states = futures(planner, drafts, candidates, planned)
            costs = token_energy(planner, drafts, candidates, states)
            ranks = costs.sum(0) + planner.gamma * (drafts.log_p - scores).gather(1, candidates)
            order = ranks.argsort(dim=1, stable=True)
            ranked = candidates.gather(1, order).where(planned[:, None], candidates)

        # Encode the first that the limit allows, and pay the same terms on the real state.
        after = extend(planner, drafts, ranked, scores, planned)

        # Prune: of each prompt's drafts, the better half take the place of the worse.
        compared, kept = None, list(range(R))
        if settings.drafts > 1 and t % BLOCK == 0:
            compared = draft_energy(planner, after)
            kept = better_half(compared.sum(0), settings.drafts)
        yield Step(drafts, planned, candidates, costs, ranks, after, compared, kept)
        if all(limit.done for limit in after.limits):
            return
        drafts = after if compared is None else keep(after, kept)


def futures(planner: Planner, drafts: Drafts, candidates: Tensor, planned: Tensor) -> Tensor:
    """The states (S, R, K, C) after the candidates (R, K). This is where the predictor decides."""
    run = planner.run
    now = drafts.z[:, None].expand(-1, candidates.size(1), -1)
    if drafts.settings.real:
        rows = planned.nonzero()[:, 0]
        h = drafts.prefixes.peek(rows.tolist(), candidates[rows])
        z = now.index_copy(0, rows, run.model.state(h))
    elif planner.imagined:
        z = drafts.prefixes.predict(now, run.model.action(candidates))
    else:
        z = now  # so only the terms on tokens tell the candidates apart
    # The state after an end token belongs to the next document, so the text keeps the one it has.
    return onwards(run, drafts, z).where(~run.ends[candidates, None], now)


def onwards(run: Run, drafts: Drafts, z: Tensor) -> Tensor:
    """z (R, K, C), and `horizon` more states along the tokens that are expected after it."""
    states = [z]
    for _ in range(drafts.settings.horizon):
        action = run.expected_action(states[-1].detach())
        states.append(drafts.prefixes.predict(states[-1], action))
    return torch.stack(states)


def bonus(drafts: Drafts) -> Tensor:
    """(R, V) for the tokens that the limits want. `Length` wants none."""
    found = torch.zeros_like(drafts.log_p)
    for row, limit in enumerate(drafts.limits):
        if wanted := limit.wanted():
            found[row, list(wanted)] = found.new_tensor(list(wanted.values()))
    return found


def first_allowed(limit: Limit, ranked: list[int], scores: Tensor, eos: int) -> tuple[int, Limit]:
    """The best token that keeps a limit, and the limit after it. If none does, the text ends."""

    def in_order() -> Iterator[int]:
        yield from ranked
        best_first = scores.argsort(descending=True).cpu()
        order = best_first[limit.mask[best_first]].tolist()
        yield from order[:64]
        yield from limit.wanted()  # before the long tail, which is slow to try
        yield from order[64:]

    for token in in_order():
        if limit.mask[token] and (later := limit.after(token)):
            return token, later
    return eos, limit.ended()


def extend(
    planner: Planner, drafts: Drafts, ranked: Tensor, scores: Tensor, planned: Tensor
) -> Drafts:
    """The drafts with one more token each. Those that are done stay as they are."""
    run, eos = planner.run, planner.run.tokenizer.eos
    chosen, written, limits = [], [], []
    for row, best in enumerate(ranked.tolist()):
        token, so_far, limit = eos, drafts.tokens[row], drafts.limits[row]
        if not limit.done:
            token, limit = first_allowed(limit, best, scores[row], eos)
            so_far = [*so_far, token]
        chosen.append(token)
        written.append(so_far)
        limits.append(limit)

    read = [None if token in run.tokenizer.ends else token for token in chosen]
    drafts.prefixes.append(read * len(drafts.logits))
    z = run.model.state(drafts.prefixes.h[: len(chosen)])

    tokens = torch.tensor(chosen, device=z.device)[:, None]
    live = z.new_tensor([not limit.done for limit in drafts.limits])
    paid = drafts.paid + live * token_energy(planner, drafts, tokens, z[None, :, None])[..., 0]
    means = drafts.evidence
    if isinstance(planner.residual, Residual) and drafts.settings.drafts > 1:
        share = live / z.new_tensor([min(max(1, len(each)), CONTINUATION) for each in written])
        means = means.lerp(evidence(z, drafts.log_p, tokens[:, 0]), share[:, None])
    return replace(
        drafts,
        tokens=written,
        limits=limits,
        recent=torch.cat((drafts.recent[:, 1:], tokens), dim=1),
        z=z,
        paid=paid,
        evidence=means,
        route=drafts.route * planned[:, None, None],  # an unplanned token leaves the route
        logits=drafts.prefixes.logits.view_as(drafts.logits),
    )


def better_half(energies: Tensor, D: int) -> list[int]:
    """The rows that go on: for each prompt, its best drafts, each of them twice."""
    orders = energies.view(-1, D).argsort(dim=1, stable=True).tolist()
    return [D * i + order[place // 2] for i, order in enumerate(orders) for place in range(D)]


def keep(drafts: Drafts, rows: list[int]) -> Drafts:
    """Row i becomes a copy of rows[i]."""
    R = len(rows)
    drafts.prefixes.keep([R * part + row for part in range(len(drafts.logits)) for row in rows])
    index = torch.tensor(rows, device=drafts.z.device)
    return replace(
        drafts,
        tokens=[drafts.tokens[row] for row in rows],
        limits=[drafts.limits[row] for row in rows],
        recent=drafts.recent[index],
        z=drafts.z[index],
        paid=drafts.paid[:, index],
        evidence=drafts.evidence[index],
        route=drafts.route[index],
        logits=drafts.prefixes.logits.view_as(drafts.logits),
    )


# ---------------------------------------------------------------------------------------------
# The gate.


def gate(planner: Planner, drafts: Drafts, noise: Tensor) -> Tensor:
    """(R,) whether to plan this token: if the model is in doubt, or if a guardrail objects.

    Otherwise the mode's proposal and the candidates' states are skipped, and the token is simply
    a sample from p, at the same temperature. By default the threshold is 0, and all are planned.
    """
    steers = drafts.settings.mode != "free"
    live = torch.tensor([steers and not limit.done for limit in drafts.limits], device=noise.device)
    if not (steers and planner.plan_if_entropy):
        return live
    doubt = torch.special.entr(drafts.log_p.exp()).sum(-1) > planner.plan_if_entropy
    if planner.guards and (sure := live & ~doubt).any():
        sampled = (drafts.log_p + noise).argmax(-1, keepdim=True)
        states = futures(planner, drafts, sampled, sure)
        doubt |= guardrail(planner, drafts, sampled, states)[:, 0] > 0
    return live & doubt


# ---------------------------------------------------------------------------------------------
# The five modes. Each gives log q (R, V), the proposal that the loop samples from. Only `energy`
# gets several candidates and drafts; the others put all their steering into q, and sample once.
# To add a mode, write such a function and list it in MODES. It feels the energy's terms only if it
# reads them itself, as `gradient` does through `on_states` and `on_tokens`.


def free(planner: Planner, drafts: Drafts) -> Tensor:
    """No steering: q is p, as it is wherever the gate is shut."""
    return drafts.log_p


def energy(planner: Planner, drafts: Drafts) -> Tensor:
    """Only propose, and let the loop choose by the energy.

    A topic's words are seldom among the model's likeliest. So q moves towards a second reading of
    the text, which has the tasks' examples in front of it as a hint. train.py's small model has too
    short a context for that, so there q is p.
    """
    if planner.proposal == "gradient":
        return gradient(planner, drafts)
    if not drafts.hinted:
        return drafts.log_p
    # A large gamma turns the hint off, along with the rest of the steering.
    return drafts.log_p.lerp(drafts.readings[1], HINT * min(1, GAMMA / planner.gamma))


def gradient(planner: Planner, drafts: Drafts) -> Tensor:
    """Move the state down the energy's gradient, and favour the tokens that gain by the move."""
    with torch.enable_grad():
        z = drafts.z.detach().requires_grad_()
        cost = on_states(planner, drafts, onwards(planner.run, drafts, z[:, None]))
        move = -slope(cost, z) @ planner.run.metric
    gains = token_gains(planner.run, move)  # (R, V)
    strength = PUSH * cost.detach().clamp(0, 1)[:, None]  # it fades as the text arrives
    push = strength * (above_floor(gains) - above_floor(-gains))
    return (push - on_tokens(planner, drafts)) / planner.gamma  # log p is in on_tokens


def additive(planner: Planner, drafts: Drafts) -> Tensor:
    """The control: `gradient` at the mean state, and so the same move whatever has been written."""
    mean = planner.run.model.state.z_mean.expand_as(drafts.z)
    return gradient(planner, replace(drafts, z=mean))


def mpc(planner: Planner, drafts: Drafts) -> Tensor:
    """Model-predictive control: improve a whole imagined route, and take only its first step.

    Tokens are discrete, so each step is relaxed into a distribution over some likely tokens, and
    the predictor is given their mean action. The route holds a vector u for each step:

        q(token) is proportional to p(token) * exp(u . the token's action)
        energy(route) = the terms on its imagined states + gamma * KL(q, p) at each step

    That is lowest where u = -(the terms' gradient along the mean action) / gamma.
    """
    model = planner.run.model
    log_q = (-on_tokens(planner, drafts) / planner.gamma).log_softmax(-1)
    likely = log_q.exp() + planner.run.frequency  # for the next token, or for later steps
    tokens = likely.topk(min(512, likely.size(1))).indices  # (R, N)
    actions = model.action(tokens)  # (R, N, C)
    token_head = model.encoder.token_head[tokens].float()

    with torch.enable_grad():
        z, logits = drafts.z[:, None], log_q.gather(1, tokens)[:, None]
        means, states = [], []
        for u in drafts.route.split(1, dim=1):
            means.append(((logits + u @ actions.mT).softmax(-1) @ actions).requires_grad_())
            z = drafts.prefixes.predict(z, means[-1])
            states.append(z)
            logits = model.state.to_h(z.detach()) @ token_head.mT
        cost = on_states(planner, drafts, torch.stack(states))
        best = torch.cat([-slope(cost, mean) for mean in means], dim=1) / planner.gamma

    route = drafts.route.lerp(best, 0.5)  # only half way, since the gradient moves with the route
    drafts.route = F.pad(route[:, 1:], (0, 0, 0, 1))  # the next token starts from the rest of it
    tilt = (route[:, :1] @ actions.mT)[:, 0]
    # On average it is zero, so that the tokens outside the shortlist neither gain nor lose.
    tilt = tilt - (tilt * log_q.gather(1, tokens).softmax(-1)).sum(-1, keepdim=True)
    return log_q.scatter_add(1, tokens, tilt)


MODES = {mode.__name__: mode for mode in (free, additive, gradient, energy, mpc)}


def on_states(planner: Planner, drafts: Drafts, states: Tensor) -> Tensor:
    """(R,) the terms that read the states (S, R, 1, C): those that have a gradient."""
    no_token = torch.full_like(drafts.recent[:, :1], planner.run.tokenizer.eos)
    costs = [term(planner, drafts, no_token, states) for term in planner.terms]
    return sum((cost[:, 0] for cost in costs if cost.requires_grad), 0 * drafts.z[:, 0])


def on_tokens(planner: Planner, drafts: Drafts) -> Tensor:
    """(R, V) the energy of every token, if the state were to stay as it is."""
    tokens = torch.arange(drafts.log_p.size(1), device=drafts.z.device).expand_as(drafts.log_p)
    costs = token_energy(planner, drafts, tokens, drafts.z[None, :, None])
    if not planner.has_aim:  # then nothing invites a loop, and an idle guardrail changes nothing
        costs = costs[[term is not echo for term in planner.terms]]
    return costs.sum(0)


def slope(cost: Tensor, x: Tensor) -> Tensor:
    """The gradient of each row's cost (R,) along its row of x."""
    if not cost.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(cost.sum(), x, retain_graph=True, materialize_grads=True)[0]


# ---------------------------------------------------------------------------------------------
# From a prompt to its text.


def write(planner: Planner, text: str, tokens: int, seed: int = 0, ignore_eos: bool = False) -> str:
    """The continuation of one prompt: its draft of lowest energy."""
    run = planner.run
    settings = choose_settings(planner)
    limit = length_limit(run, tokens, least=torch.inf if ignore_eos else 0)
    prompt = Prompt(run.encode(text), after_hint(run, hint(planner, settings), text), limit)
    for step in search(planner, first_drafts(planner, settings, [prompt]), [seed]):
        drafts = step.after
    best = drafts.tokens[draft_energy(planner, drafts).sum(0).argmin()]
    return run.tokenizer.decode(best)


def length_limit(run: Run, tokens: int, least: float = 0) -> Length:
    writable = torch.arange(run.model.config.vocab) < run.tokenizer.size
    return Length(writable, run.tokenizer.ends, tokens, least)


def hint(planner: Planner, settings: Settings) -> str:
    """The tasks' examples, in turns, as far as the model has room for them."""
    run = planner.run
    context = run.model.config.context
    if settings.mode != "energy" or planner.proposal != "hint" or context < HINT_CONTEXT:
        return ""
    turns = zip_longest(*(cost.examples for cost in planner.tasks))
    examples = " ".join(line for turn in turns for line in turn if line)
    return run.tokenizer.decode(run.tokenizer.encode(examples)[: min(256, context // 8)])


def after_hint(run: Run, hint: str, text: str) -> list[int]:
    if not hint:
        return []
    return run.encode(hint) + run.tokenizer.encode(f" {text}" if text else "")[-HINTED_PROMPT:]


@torch.inference_mode(False)
@torch.no_grad()
def first_drafts(
    planner: Planner,
    settings: Settings,
    prompts: list[Prompt],
    encode: Callable[..., Prefixes] | None = None,
) -> Drafts:
    """D empty drafts of each prompt. `encode` takes the place of the run's way to encode."""
    run = planner.run
    readings = [p.tokens for p in prompts] + [p.hinted for p in prompts if p.hinted]
    prefixes = (encode or run.prefixes)(run.model, readings, settings.drafts)
    rows = [prompt for prompt in prompts for _ in range(settings.drafts)]
    z = run.model.state(prefixes.h[: len(rows)])
    R, C = z.shape
    return Drafts(
        settings=settings,
        prefixes=prefixes,
        prompts=[prompt.tokens for prompt in rows],
        tokens=[[] for _ in rows],
        limits=[prompt.limit for prompt in rows],
        recent=torch.full((R, RECENT), run.tokenizer.eos, device=z.device),
        z=z,
        paid=z.new_zeros(len(planner.terms), R),
        evidence=z.new_zeros(R, C + 3),
        route=z.new_zeros(R, settings.horizon + 1, C),
        logits=prefixes.logits.unflatten(0, (-1, R)),
    )


# ---------------------------------------------------------------------------------------------
# The command line.

DEMO_PROMPTS = ["Yesterday we", "In the morning", "My friend"]
PROPOSALS = ("hint", "gradient", "free")
TOKENS = 48
# The flags that are Planner's settings of the same name.
SETTINGS = ["mode", "gamma", "temperature", "caution", "drafts", "candidates", "horizon"]
SETTINGS += ["discount"]
SETTINGS += ["proposal", "real", "imagined", "action", "plan_if_entropy", "residual", "speculate"]


def check_settings(planner: Planner) -> None:
    """Settings from Python get the same checks as flags."""
    for name in SETTINGS:
        value = getattr(planner, name)
        if name in console.RANGES and not (value is None and getattr(Planner, name) is None):
            setattr(planner, name, checked(name, value))
    for name, choices in (("mode", MODES), ("proposal", PROPOSALS)):
        if getattr(planner, name) not in choices:
            raise InputError(f"--{name} must be one of {', '.join(choices)}")
    for name in ("tasks", "guards"):
        setattr(planner, name, console.several(getattr(planner, name)))
        if not all(isinstance(cost, Cost) for cost in getattr(planner, name)):
            raise InputError(f"{name} must be costs, such as learned(run, sentences)")
    # Past these values, float32 would lose the smaller of two terms.
    planner.gamma = min(max(planner.gamma, 1e-5), 1e9)
    planner.temperature = min(planner.temperature, 1e6)
    needs_predictor = planner.mode == "mpc" or (planner.real is False and planner.imagined)
    if needs_predictor and not planner.run.imagines:
        raise InputError(f"mpc and --no-real need a predictor; {planner.run.folder} has none")
    if planner.mode == "mpc" and not planner.imagined:
        raise InputError("mpc imagines a route, so it does not go with --no-imagined")
    ranks = planner.mode == "energy" and planner.drafts != 1
    if not ranks and any(cost.text for cost in planner.tasks + planner.guards):
        raise InputError("a cost on text ranks drafts, so it needs --mode energy and several")


def make_parser() -> console.Parser:
    parser = console.Parser(__doc__)
    parser.add_run_flags()
    add = parser.add_argument
    add("--prompt", type=disk.composed, metavar="TEXT", help="the text to continue")
    add("--tokens", type=console.number(int, 1, 1e6), help=f"most tokens (default: {TOKENS})")
    add("--ignore-eos", action="store_true", help="never choose the end-of-text token")

    add = parser.add_argument_group("the costs").add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME_OR_FILE"}
    add("--task", **many, help="what is wanted; NAME:2 gives it a weight; 'none' is no task")
    add("--guard", **many, help="what is forbidden, such as no-numbers")
    add("--heading", metavar="TEXT", help="a task from one sentence, with no head to fit")
    add("--hidden", type=int, default=0, help="the heads' hidden units, if any")
    add("--literal", action="store_true", help="the plainest heads: no dreams, and 1 - sigmoid")
    add("--residual", metavar="FILE", help="a residual energy, or 'none' (default: the run's)")
    add("--no-action", dest="action", action="store_false", help="no costs on the token itself")

    add = parser.add_argument_group("the search").add_argument
    add("--mode", choices=MODES, help="how tokens are proposed and chosen")
    add("--gamma", type=console.number(float, 1e-300, 1e300), help="smaller steers harder")
    cooler = f"{Planner.temperature / (1 + Planner.caution):.2f}"
    add("--temperature", type=float, help=f"steering divides it by 1 + --caution, to {cooler}")
    add("--caution", type=float, help="how much cooler steered sampling is")
    add("--discount", type=float, help="how far the critic looks; at 0 a task reads the state")
    add("--drafts", type=int, help=f"texts that the energy mode keeps (default: {DRAFTS})")
    tried = f"(default: {CANDIDATES}, or half as many real ones)"
    add("--candidates", type=int, help=f"tokens that it tries for each {tried}")
    add("--proposal", choices=PROPOSALS, help="where its candidates come from")
    real = "encode each candidate (default: with one draft, or with no predictor)"
    add("--real", action=argparse.BooleanOptionalAction, help=real)
    add("--no-imagined", dest="imagined", action="store_false", help="never use the predictor")
    add("--horizon", type=int, help=f"further imagined steps (default: 0; {ROUTE} for mpc)")
    add("--plan-if-entropy", type=float, metavar="NATS", help="plan only above this doubt")
    parser.set_defaults(**{name: getattr(Planner, name) for name in SETTINGS})
    return parser


def weighted(name: str) -> tuple[str, float]:
    """NAME:2 is a name and a weight, unless a file is really called so."""
    stem, _, suffix = name.rpartition(":")
    try:
        weight = float(suffix)
    except ValueError:
        return name, 1.0
    return (stem, checked("weight", weight)) if stem and not os.path.isfile(name) else (name, 1.0)


def show_plain(planner: Planner, args: argparse.Namespace) -> None:
    def print_text(planner: Planner, prompt: str, seed: int) -> None:
        text = write(planner, prompt, args.tokens or TOKENS, seed, args.ignore_eos)
        print(visible(prompt + text), flush=True)

    print_texts(planner, args, print_text)


def print_texts(
    planner: Planner, args: argparse.Namespace, print_text: Callable[..., None]
) -> None:
    """With no prompt, show free text beside steered text, so that the difference can be seen."""
    if args.prompt is not None:
        print_text(planner, args.prompt, args.seed)
        return
    unsteered = Planner(planner.run, mode="free", temperature=planner.temperature)
    for seed, prompt in enumerate(DEMO_PROMPTS, args.seed):
        for label, each in (("free:    ", unsteered), ("steered: ", planner)):
            print(label, end="")
            print_text(each, prompt, seed)
        print()


@console.script
def main() -> None:
    try:  # pretrained models, chat, bans, patterns, streaming and a KV cache, round the same loop
        from nanorudder.cli.plan import open_run, parse, show
    except ModuleNotFoundError:
        open_run, parse, show = runs.open_plain_run, console.parse_plain, show_plain

    args = parse(make_parser())
    if args.mode != "energy":
        unused = ("drafts", "candidates", "proposal", "real")
        console.name_unused(args, unused, f"by --mode {args.mode}")
    if args.prompt is None and not (args.task or args.guard or args.heading is not None):
        say("no prompt and no cost given: showing the bundled task 'football'")
        args.task = ["football"]
    wanted = [weighted(name) for name in args.task if name != "none"]
    forbidden = [weighted(name) for name in args.guard]
    for name, _ in wanted + forbidden:
        check_name(name)

    run = open_run(args)
    how = {"hidden": args.hidden, "literal": args.literal}
    tasks = [learned(run, name, weight=weight, **how) for name, weight in wanted]
    if args.heading is not None:
        tasks.append(heading(run, args.heading))
    guards = [learned(run, name, weight=weight, **how) for name, weight in forbidden]
    show(Planner(run, tasks, guards, **{name: getattr(args, name) for name in SETTINGS}), args)


if __name__ == "__main__":
    main()
