"""Write text by minimising an energy, which is a cost that says how bad a text is.

    E(text) = the mean over its tokens of (task + guardrail + implausibility + echo) + residual

    task             how far from the wanted examples the text is heading, according to the critic
    guardrail        how near the state and the token are to the forbidden examples
    implausibility   gamma * -log p(token), so a smaller gamma steers harder
    echo             a repetition penalty
    residual         gamma * nce_train.py's energy of the whole text / 32 tokens, if it is trained

The search writes a few texts side by side, called drafts. For each draft it samples some candidates
for the next token, and the predictor imagines the state after each. It takes the candidate with the
least

    task + guardrail + echo + gamma * -log p - gamma * temperature * noise

among those that the language model finds plausible. That is the token's share of E, plus Gumbel
noise, so with no costs it is an ordinary sample. Here is a made-up choice after "Yesterday we":

    candidate    task   gamma * -log p   total, before the noise
    " went"      0.9    0.2              1.1
    " played"    0.5    0.4              0.9   <- taken
    " goal"      0.1    1.2              too unlikely to be considered

The encoder then reads that token, and the draft's energy grows by the same terms, now on the real
state. Every few tokens, the better half of the drafts replace the worse. Steered text is also
sampled at a lower temperature than free text.

Planning by imagined states follows LeCun's "A Path Towards Autonomous Machine Intelligence" (2022).
Candidates are drawn by the Gumbel top-k trick (Kool et al., 2019). The `gradient` mode is a kin of
PPLM (Dathathri et al., 2020), and `mpc` is random shooting, as in PETS (Chua et al., 2018).

The file has the settings, the drafts, the energy, the loop, five modes, and the command line, in
that order. `search` is the loop, which corresponds to nanoGPT's `generate`. A mode gives the
distribution q that candidates are drawn from, and log q then stands for log p in the formula. The
default mode, `energy`, has q = p.

    python plan.py --mode energy --gamma 0.1
    python plan.py --task cooking --guard no-numbers --prompt "Yesterday we"
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

import console
import disk
import runs
from console import InputError, say, visible, weighted
from costs import RARE, Cost, check_name, heading, keyword_score, learned, open_critic, token_gains
from nce_train import CONTINUATION, SURPRISES, Residual, open_residual, token_features
from runs import Limit, Run, per_run
from wm import Prefixes, gumbel

# Shapes: B prompts, D drafts of each, R = B * D rows, K candidates for a token, S states after each
# candidate, C state width, V vocabulary.

# The search's tuned numbers. `bench.py ablations` measures what changing them does.
GAMMA = 0.1  # the weight of -log p; the other numbers were chosen at this value
MIN_P = 0.02  # see `plausible`: a higher value writes safer text, but leaves a task less choice
DRAFTS = 4  # more drafts find a lower energy, but the encoder has to read each of them
CANDIDATES = 16  # more candidates steer harder, and imagining their states is cheap
BLOCK = 4  # tokens between prunings; with fewer, a draft is dropped before its new topic pays off
ECHO = 0.4  # the cost of a repeat; without it, the text of lowest energy is a loop
TURNS = 8.0  # how sharply several tasks take turns; with less, an easy one crowds out the others
VETO = 2.0  # the cost of a token that a guardrail forbids, which is enough to overrule a task
# The numbers of the `gradient` and `mpc` modes. A route is a sequence of imagined tokens.
PUSH = 0.7  # the most that the gradient can take off a token's cost
ROUTE = 3  # steps that mpc imagines after the next token, by default
ROUTES = 128  # routes that mpc imagines for each token; more find a better one, but take longer
SHORTLIST = 256  # tokens that a route may use; more make routes more realistic, and slower
# What echo counts as a repeat.
RECENT = 128  # a phrase is a repeat if it appears within this many of the last tokens
RECENT_WORDS = 40  # the same for a word; a long text must be free to name its topic again
STEM = 4  # two words count as the same if this many of their first letters are
NEVER = -1e9  # the logit of a token that may not come; finite, so that differences are never NaN


# ---------------------------------------------------------------------------------------------
# The settings.

Term = Callable[..., Tensor]  # a part of the energy: see "The energy" below


@dataclass
class Planner:
    """What is wanted, and how to search for it. `choose_settings` fills in each None."""

    run: Run
    tasks: Sequence[Cost] = ()
    guards: Sequence[Cost] = ()
    mode: str = "energy"
    gamma: float = GAMMA
    temperature: float = 0.8
    min_p: float = MIN_P
    discount: float = 0.9  # how far the critic looks ahead; at 0, a task reads the present state
    horizon: int | None = None  # further steps that are imagined after a candidate
    candidates: int | None = None
    proposal: str | None = None  # another mode, whose q then gives the energy mode its candidates
    real: bool | None = None  # True: the encoder gives each candidate's state, which is slower
    imagined: bool = True  # False: no predictor at all, so no critic and no horizon either
    action: bool = True  # False: guardrails judge only states, and not the token itself
    plan_if_entropy: float = 0.0  # plan only where the model is at least so unsure: see `gate`
    caution: float = 0.7  # steered text is sampled at temperature / (1 + caution)
    drafts: int | None = None
    residual: Residual | None = None
    terms: list[Term] = field(default_factory=lambda: list(TERMS))
    draft_terms: list[Term] = field(default_factory=lambda: list(DRAFT_TERMS))
    # The terms that may not override min-p sampling. Any other term may: see `plausible`.
    floored: list[Term] = field(default_factory=lambda: [task, implausibility, echo])

    def __post_init__(self) -> None:
        self.tasks = [cost for cost in self.tasks if cost.weight]
        # As a guardrail, a cost uses its narrow head if it has one.
        self.guards = [replace(c, closeness=c.narrow or c.closeness) for c in self.guards]
        # Past these values, float32 would lose the smaller of two terms.
        self.gamma = min(max(self.gamma, 1e-5), 1e9)
        self.temperature = min(self.temperature, 1e6)
        if self.mode == "mpc" and not self.imagined:
            raise InputError("mpc imagines a route, so it does not go with --no-imagined")
        if (self.mode == "mpc" or self.real is False) and self.imagined and not self.run.imagines:
            raise InputError(f"mpc and --no-real need a predictor; {self.run.folder} has none")

    def critic(self, z: Tensor) -> Tensor:
        """Where the states z are heading. Without a predictor there is no critic, so it is z."""
        looks_ahead = self.discount and self.imagined and self.run.imagines
        return open_critic(self.run, self.discount)(z) if looks_ahead else z

    def shares(self, tasks: Sequence[Cost], z: Tensor) -> list[tuple[Cost, Tensor]]:
        """How much each task counts (R,), in drafts whose states so far have the mean z (R, C).

        A share is in proportion to weight^2 * exp(TURNS * cost), so the task that a draft has
        served least counts most. The mean share is 1.
        """
        neglect = [2 * math.log(cost.weight) + TURNS * cost.task(z) for cost in tasks]
        return list(zip(tasks, len(tasks) * torch.stack(neglect).softmax(0), strict=True))

    @property
    def has_aim(self) -> bool:
        """Whether there is something to steer towards: a task, or a term or mode of your own."""
        usual: list[Callable] = [task, guardrail, implausibility, echo, residual]
        usual += [free, energy, gradient, additive, mpc]
        in_use = [*self.terms, *self.draft_terms, MODES[self.mode]]
        return bool(self.tasks) or any(function not in usual for function in in_use)


class Settings(NamedTuple):
    """The numbers that a search uses, once the planner's defaults have been filled in."""

    mode: str
    temperature: float
    drafts: int = 1
    candidates: int = 1
    real: bool = False
    horizon: int = 0
    threshold: float = 0  # the entropy above which `gate` lets a token be planned


# ---------------------------------------------------------------------------------------------
# The drafts: the texts that are being written, which are called beams elsewhere.


class Prompt(NamedTuple):
    tokens: list[int]
    limit: Limit  # how long its text may be
    seed: int


class Drafts:
    """D drafts of each prompt, which grow in place. Each list and tensor has a row for each draft.

    To add rules such as banned words, a subclass can override `read_logits` and `choose`.
    """

    def __init__(
        self, planner: Planner, settings: Settings, prompts: list[Prompt], prefixes: Prefixes
    ) -> None:
        rows = [prompt for prompt in prompts for _ in range(settings.drafts)]
        self.model = planner.run.model
        self.settings = settings
        self.prefixes = prefixes  # runs the encoder on each draft
        self.prompts = [prompt.tokens for prompt in rows]
        self.seeds = [
            (prompt.seed, draft) for prompt in prompts for draft in range(settings.drafts)
        ]
        self.limits = [prompt.limit for prompt in rows]
        self.tokens: list[list[int]] = [[] for _ in rows]  # written so far
        self.steps = 0
        self.z = self.model.state(prefixes.h)  # (R, C) the state after the last token
        self.mean_z = self.z  # (R, C) the mean of the states so far
        R, C = self.z.shape
        # (R, RECENT) the last tokens of each draft, for echo.
        self.recent = torch.full((R, RECENT), planner.run.tokenizer.eos, device=self.z.device)
        self.paid = self.z.new_zeros(len(planner.terms), R)  # each term's sum so far
        # The residual energy's input, for each token so far.
        self.features = self.z.new_zeros(R, 0, C + SURPRISES)

    def read_logits(self) -> None:
        """Work out what the model expects next, among the tokens that the limits allow."""
        self.allowed = torch.stack([limit.mask for limit in self.limits])  # (R, V)
        self.log_p = self.prefixes.logits.where(self.allowed, NEVER).log_softmax(-1)
        self.bonus = self.z.new_zeros(())  # a subclass may add to log p here, to favour some tokens

    def imagine(self, z: Tensor, tokens: Tensor) -> Tensor:
        """The states (R, K, C) that some tokens (R, K) would lead to."""
        return self.model.imagine(z, tokens)

    def choose(self, ranked: Tensor, scores: Tensor) -> list[tuple[int, Limit]]:
        """For each draft, its best candidate, and its limit after that token."""
        best = ranked[:, 0].tolist()
        return [(token, limit.after(token)) for token, limit in zip(best, self.limits, strict=True)]

    def keep(self, rows: list[int]) -> None:
        """Row i becomes a copy of rows[i]."""
        self.prefixes.keep(rows)
        self.tokens = [self.tokens[row] for row in rows]
        self.limits = [self.limits[row] for row in rows]
        index = torch.tensor(rows, device=self.z.device)
        self.z = self.z[index]
        self.mean_z = self.mean_z[index]
        self.recent = self.recent[index]
        self.paid = self.paid[:, index]
        self.features = self.features[index]


# ---------------------------------------------------------------------------------------------
# The energy. A term takes K tokens for each draft (R, K), and the S states that follow each token
# (S, R, K, C). S is 1 unless the search looks further ahead. It gives the tokens' costs (R, K),
# where 0 is the best and 1 is a large cost. To add a term, write such a function and list it in
# TERMS. Some modes pass one state for all K tokens, (S, R, 1, C), so a term should broadcast.


def task(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
    """How far from the examples the text is heading, by the critic, on average over the states."""
    total = torch.zeros_like(tokens, dtype=states.dtype)
    if not planner.tasks:
        return total
    ahead = planner.critic(states)
    for cost, share in planner.shares(planner.tasks, drafts.mean_z):
        total = total + share[:, None] * cost.weight * cost.task(ahead).mean(0)
    return total


def guardrail(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
    """The cost of the worst of the states, plus VETO if the token itself is a forbidden one."""
    charge = torch.zeros_like(tokens, dtype=states.dtype)
    for cost in planner.guards:
        charge = charge + cost.weight * cost.guardrail(states).amax(0)
        if planner.action:
            charge = charge + cost.weight * VETO * cost.keyword(tokens)
    return charge


def implausibility(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
    return planner.gamma * -drafts.log_p.gather(1, tokens)


def echo(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
    """ECHO for a token that repeats a content word, or that completes a repeat of three tokens."""
    run = planner.run
    recent = stems(run)[drafts.recent[:, -RECENT_WORDS:]]
    used = torch.zeros_like(drafts.log_p).scatter(1, recent, 1)  # (R, V)
    same_word = (used.gather(1, stems(run)[tokens]) > 0) & content_words(run)[tokens]
    same_phrase = repeats_three(drafts, tokens, drafts.recent) & ~run.ends[tokens]
    return ECHO * (same_word | same_phrase)


def residual(planner: Planner, drafts: Drafts) -> Tensor:
    """(R,) a term on whole drafts, for pruning. It corrects -log p, so its weight is gamma too."""
    if not (planner.residual and drafts.settings.drafts > 1):
        return drafts.z.new_zeros(len(drafts.z))
    energies = map(planner.residual, drafts.prompts, drafts.tokens, drafts.features)
    return planner.gamma * torch.stack(list(energies)) / CONTINUATION  # so much for each token


TERMS: list[Term] = [task, guardrail, implausibility, echo]
DRAFT_TERMS: list[Term] = [residual]


def token_energy(planner: Planner, drafts: Drafts, tokens: Tensor, states: Tensor) -> Tensor:
    """(terms, R, K): what each of the planner's terms charges for some next tokens."""
    costs = [term(planner, drafts, tokens, states) for term in planner.terms]
    return torch.stack([cost.expand(tokens.shape).float() for cost in costs])


def plausible(planner: Planner, drafts: Drafts, tokens: Tensor, costs: Tensor) -> Tensor:
    """The floor: whether each token (R, K) has at least min_p of the likeliest one's probability.

    This is min-p sampling. Without it a task could force any token, however absurd, since at gamma
    0.1 a cost of 1 outweighs a factor of e^10 in probability. A guardrail must still be able to
    force one. So "the likeliest" means the best token once the guardrails' costs are counted.
    """
    log_p = (drafts.log_p + drafts.bonus).gather(1, tokens)
    pairs = zip(planner.terms, costs, strict=True)
    overruling = sum(cost for term, cost in pairs if term not in planner.floored)
    likeliest = (log_p - overruling / planner.gamma).argmax(1, keepdim=True)
    return (log_p - log_p.gather(1, likeliest)).exp() >= planner.min_p


def draft_energy(planner: Planner, drafts: Drafts) -> Tensor:
    """(terms, R): each term of E. Drafts are compared by their means, or the shortest would win."""
    lengths = drafts.z.new_tensor([max(1, len(tokens)) for tokens in drafts.tokens])
    whole = [term(planner, drafts) for term in planner.draft_terms]
    return torch.stack([*(drafts.paid / lengths), *whole])


# What echo counts as a repeat.


@per_run
def content_words(run: Run) -> Tensor:
    """(V,) true for a token such as " goal", and false for one such as " the".

    Words that only hold a sentence together are both frequent and short. So a long word, such as
    " government" in the news, has content even if it is frequent.
    """
    letters = run.frequency.new_tensor([max(1, len(piece.strip())) for piece in run.pieces])
    return (run.frequency < RARE * letters) & ~run.ends


@per_run
def stems(run: Run) -> Tensor:
    """(V,) a number for each token. Content words such as " Goal" and " goals" share one."""
    first: dict[str | int, int] = {}
    numbers = []
    for token, is_content in enumerate(content_words(run).tolist()):
        stem = run.pieces[token].strip().lower()[:STEM] if is_content else token
        numbers.append(first.setdefault(stem, token))
    return torch.tensor(numbers, device=run.device)


def repeats_three(drafts: Drafts, tokens: Tensor, earlier: Tensor) -> Tensor:
    """Whether a draft's last two tokens, and then each of these, also stand in `earlier` (R, T)."""
    first = earlier[:, :-2] == drafts.recent[:, -2:-1]
    second = earlier[:, 1:-1] == drafts.recent[:, -1:]
    thirds = torch.zeros_like(drafts.log_p).scatter_add(1, earlier[:, 2:], (first & second).float())
    return thirds.gather(1, tokens) > 0


# ---------------------------------------------------------------------------------------------
# The loop, after the steps that it is made of.


def futures(planner: Planner, drafts: Drafts, candidates: Tensor) -> Tensor:
    """The state (R, K, C) after each candidate (R, K). This is where the world model is used."""
    run = planner.run
    now = drafts.z[:, None].expand(-1, candidates.size(1), -1)
    if drafts.settings.real:
        z = run.model.state(drafts.prefixes.peek(candidates))
    elif planner.imagined:
        z = drafts.imagine(now, candidates)
    else:
        z = now  # so only the terms on tokens tell the candidates apart
    # The state after an end token belongs to the next document, so the text keeps the one it has.
    return z.where(~run.ends[candidates, None], now)


def extend(planner: Planner, drafts: Drafts, choices: list[tuple[int, Limit]]) -> None:
    """Append each draft's token, and add that token's costs. A finished draft stays as it is."""
    run = planner.run
    live = [not limit.done for limit in drafts.limits]
    chosen = [token if live[row] else run.tokenizer.eos for row, (token, _) in enumerate(choices)]
    drafts.prefixes.append([None if token in run.tokenizer.ends else token for token in chosen])
    z = run.model.state(drafts.prefixes.h)

    tokens, pays = torch.tensor([chosen, live], device=z.device)  # (R,) each
    costs = token_energy(planner, drafts, tokens[:, None], z[None, :, None])
    drafts.paid = drafts.paid + pays * costs[..., 0]
    drafts.steps += 1
    if planner.residual:
        found = token_features(z, drafts.log_p, tokens)
        drafts.features = torch.cat((drafts.features, found[:, None]), dim=1)

    drafts.z = z
    drafts.mean_z = drafts.mean_z.lerp(z, 1 / drafts.steps)
    drafts.recent = torch.cat((drafts.recent[:, 1:], tokens[:, None]), dim=1)
    for row, (token, limit) in enumerate(choices):
        if live[row]:
            drafts.tokens[row] = [*drafts.tokens[row], token]
            drafts.limits[row] = limit


def better_half(energies: Tensor, D: int) -> list[int]:
    """The rows that go on: for each prompt, its best drafts, each of them twice."""
    orders = energies.view(-1, D).argsort(dim=1, stable=True).tolist()
    return [D * i + order[place // 2] for i, order in enumerate(orders) for place in range(D)]


class Step(NamedTuple):
    """What the loop did for one token. `search` yields it, so that a caller can show or log it."""

    planned: list[bool]  # for each row, whether the gate was open
    candidates: Tensor  # (R, K)
    costs: Tensor | None  # (terms, R, K), if there were candidates to choose among
    totals: Tensor | None  # (R, K) by which the candidates were compared; the lowest wins
    compared: Tensor | None  # (terms, R) the terms of E, if the drafts are about to be pruned
    kept: list[int]  # the rows that go on


@torch.inference_mode(False)  # some modes take gradients, even if the caller takes none
@torch.no_grad()
def search(planner: Planner, drafts: Drafts) -> Iterator[Step]:
    """Extend the drafts until all are done. Yields after each token."""
    settings = drafts.settings
    while not all(limit.done for limit in drafts.limits):
        drafts.read_logits()
        seeds = [(*seed, drafts.steps) for seed in drafts.seeds]
        noise = settings.temperature * gumbel(seeds, drafts.log_p.size(1), drafts.z.device)
        planned = gate(planner, drafts, noise)

        # Propose. With Gumbel noise, the K best scores are K different samples from q.
        log_q = drafts.log_p
        if any(planned):
            is_open = torch.tensor(planned, device=noise.device)[:, None]
            log_q = MODES[settings.mode](planner, drafts).where(is_open, log_q)
        scores = (log_q + drafts.bonus + noise).where(drafts.allowed, -torch.inf)
        candidates = scores.topk(settings.candidates).indices  # (R, K)

        # Imagine where each candidate leads, and put the best first, by the formula at the top.
        ranked, costs, totals = candidates, None, None
        if settings.candidates > 1 and any(planned):
            states = rollout(planner, drafts, futures(planner, drafts, candidates))
            costs = token_energy(planner, drafts, candidates, states)
            # What the scores add to log p. By default that is only temperature * noise.
            extra = (scores - drafts.log_p).gather(1, candidates)
            totals = costs.sum(0) - planner.gamma * extra
            totals = totals.where(plausible(planner, drafts, candidates, costs), torch.inf)
            order = totals.argsort(dim=1, stable=True)
            ranked = candidates.gather(1, order).where(is_open, candidates)

        # Encode the best one, and add the same terms, on its real state, to the draft's energy.
        extend(planner, drafts, drafts.choose(ranked, scores))

        # Prune: of each prompt's drafts, the better half take the place of the worse.
        compared, kept = None, list(range(len(planned)))
        if settings.drafts > 1 and drafts.steps % BLOCK == 0:
            compared = draft_energy(planner, drafts)
            kept = better_half(compared.sum(0), settings.drafts)
        yield Step(planned, candidates, costs, totals, compared, kept)
        if compared is not None:
            drafts.keep(kept)


# ---------------------------------------------------------------------------------------------
# Two options of the loop, which are off by default: planning only some tokens, and looking further.


def gate(planner: Planner, drafts: Drafts, noise: Tensor) -> list[bool]:
    """For each row, whether to plan this token. Where the gate is shut, it is a sample from p.

    The gate opens if the entropy of p is above a threshold, or if a guardrail objects to the token
    that would be sampled. With a task, the default threshold is 0, so every token is planned.
    """
    live = [drafts.settings.mode != "free" and not limit.done for limit in drafts.limits]
    if not (any(live) and drafts.settings.threshold):
        return live
    doubt = torch.special.entr(drafts.log_p.exp()).sum(-1) > drafts.settings.threshold
    if planner.guards:
        sampled = (drafts.log_p + drafts.bonus + noise).argmax(-1, keepdim=True)
        states = rollout(planner, drafts, futures(planner, drafts, sampled))
        doubt |= guardrail(planner, drafts, sampled, states)[:, 0] > 0
    return [a and b for a, b in zip(live, doubt.tolist(), strict=True)]


def rollout(planner: Planner, drafts: Drafts, z: Tensor) -> Tensor:
    """The states (S, R, K, C) along a route from each z (R, K, C), which is the first of them.

    The model writes on in imagination, for `horizon` tokens: the token head reads the state, a
    plausible token is sampled, and the predictor says where it leads. The encoder is never asked.
    """
    if not drafts.settings.horizon:
        return z[None]
    model = planner.run.model
    tokens = shortlist(planner)  # (N,)
    token_head = model.encoder.token_head[tokens].float()
    states = [z]
    for step in range(drafts.settings.horizon):
        logits = model.state.to_h(states[-1].detach()) @ token_head.T  # (R, K, N)
        above_floor = (logits - logits.amax(-1, keepdim=True)).exp() >= planner.min_p
        noise = gumbel([(drafts.steps, step)], logits[0].numel(), z.device).view_as(logits[0])
        sampled = (logits + noise).where(above_floor, NEVER).argmax(-1)
        states.append(drafts.imagine(states[-1], tokens[sampled]))
    return torch.stack(states)


def shortlist(planner: Planner) -> Tensor:
    """The tokens that routes may use: those closest to each cost's examples, and the commonest."""
    priority = planner.run.frequency
    size = min(SHORTLIST, len(priority))
    for cost in [*planner.tasks, *planner.guards]:
        if cost.actions is not None:
            priority = priority.index_fill(0, cost.actions.topk(size // 8).indices, 1)
    return priority.topk(size).indices


# ---------------------------------------------------------------------------------------------
# The five modes. Each gives log q (R, V), the proposal that the loop samples from. Only `energy`
# gets several candidates and drafts. The others put all their steering into q, and sample once, so
# they have to read the energy's terms themselves. To add a mode, write such a function and list it
# in MODES.


def free(planner: Planner, drafts: Drafts) -> Tensor:
    """No steering: q is p, as it is wherever the gate is shut."""
    return drafts.log_p


def energy(planner: Planner, drafts: Drafts) -> Tensor:
    """By default q is p, and all the steering happens when the loop chooses among candidates."""
    return gradient(planner, drafts) if planner.proposal == "gradient" else drafts.log_p


def gradient(planner: Planner, drafts: Drafts) -> Tensor:
    """Move the state down the energy's gradient, and favour the tokens that gain by the move."""
    tokens, costs = every_token(planner, drafts)  # log p is among the costs
    log_q = (push(planner, drafts, drafts.z) - costs.sum(0)) / planner.gamma
    return log_q.where(plausible(planner, drafts, tokens, costs), NEVER)


def additive(planner: Planner, drafts: Drafts) -> Tensor:
    """A control that should fail: the push is one fixed steering vector, and there is no floor."""
    _, costs = every_token(planner, drafts)
    mean = planner.run.model.state.z_mean.expand_as(drafts.z)
    return (push(planner, drafts, mean) - costs.sum(0)) / planner.gamma


def mpc(planner: Planner, drafts: Drafts) -> Tensor:
    """Model-predictive control, by random shooting: imagine whole routes, and take one step.

    A route is a sequence of sampled tokens, with the states that the predictor imagines for them. q
    favours the first token of the best route. Tasks and guardrails read all of a route's states,
    and the other terms only its first token. The rest of the route is thrown away, and for the next
    token new routes are imagined from the real state.
    """
    # A route begins with one of the cheapest tokens, and the real p has to find that plausible.
    _, costs = every_token(planner, drafts)
    likeliest = (drafts.bonus - costs.sum(0) / planner.gamma).topk(CANDIDATES).indices  # (R, K)
    z = futures(planner, drafts, likeliest)
    costs = token_energy(planner, drafts, likeliest, z[None])
    may_begin = plausible(planner, drafts, likeliest, costs)

    # Share the routes evenly among those first tokens, and follow each route to its end.
    turns = torch.arange(ROUTES, device=z.device) % may_begin.sum(1, keepdim=True)  # (R, ROUTES)
    starts = may_begin.int().argsort(dim=1, descending=True, stable=True).gather(1, turns)
    states = rollout(planner, drafts, z.take_along_dim(starts[..., None], 1))
    first = likeliest.gather(1, starts)
    energies = token_energy(planner, drafts, first, states).sum(0)

    # A first token is as good as the best route that begins with it.
    log_q = torch.full_like(drafts.log_p, NEVER)
    return log_q.scatter_reduce(1, first, (-energies / planner.gamma).nan_to_num(NEVER), "amax")


MODES = {mode.__name__: mode for mode in (free, additive, gradient, energy, mpc)}


def on_states(planner: Planner, drafts: Drafts, states: Tensor) -> Tensor:
    """(R,) the sum of the terms that depend on the states (S, R, 1, C), and so have a gradient."""
    no_token = torch.full_like(drafts.recent[:, :1], planner.run.tokenizer.eos)
    costs = [term(planner, drafts, no_token, states) for term in planner.terms]
    return sum((cost[:, 0] for cost in costs if cost.requires_grad), 0 * drafts.z[:, 0])


def every_token(planner: Planner, drafts: Drafts) -> tuple[Tensor, Tensor]:
    """All the tokens (R, V), and their costs (terms, R, V) if the state were to stay as it is."""
    tokens = torch.arange(drafts.log_p.size(1), device=drafts.z.device).expand_as(drafts.log_p)
    return tokens, token_energy(planner, drafts, tokens, drafts.z[None, :, None])


def push(planner: Planner, drafts: Drafts, z: Tensor) -> Tensor:
    """(R, V) what each token gains when the states z (R, C) move down the energy's gradient."""
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        cost = on_states(planner, drafts, rollout(planner, drafts, z[:, None]))
        move = -slope(cost, z) @ covariance(planner.run)
    gains = token_gains(planner.run, move)
    strength = PUSH * cost.detach().clamp(0, 1)[:, None]  # it fades as the cost falls to zero
    # Small gains are noise and large ones would swamp p, so both are clipped, in either direction.
    return strength * (keyword_score(gains) - keyword_score(-gains))


@per_run
def covariance(run: Run) -> Tensor:
    """(C, C) of ordinary states, damped. A gradient times this is a move like a real state's."""
    return (run.whitening @ run.whitening).cpu().inverse().to(run.device)


def slope(cost: Tensor, x: Tensor) -> Tensor:
    """The gradient of each row's cost (R,) along its row of x."""
    if not cost.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(cost.sum(), x, retain_graph=True, materialize_grads=True)[0]


# ---------------------------------------------------------------------------------------------
# From a prompt to its text.


def steering_settings(planner: Planner) -> Settings:
    """The settings for steering. Some defaults depend on the other settings."""
    imagines = planner.imagined and planner.run.imagines
    horizon = planner.horizon
    if horizon is None:
        horizon = ROUTE if planner.mode == "mpc" else 0
    horizon = horizon if imagines else 0
    # Steering brings unlikely tokens into play, and a lower temperature makes up for that.
    cooler = planner.temperature / (1 + planner.caution)
    if planner.mode != "energy":  # the other modes keep one draft, and draw one candidate
        return Settings(planner.mode, cooler, 1, 1, False, horizon, planner.plan_if_entropy)
    drafts = planner.drafts or DRAFTS
    real = planner.real
    if real is None:  # encoding each candidate is slow, so it is the default for one draft only
        real = drafts == 1 or not imagines
    candidates = planner.candidates or (CANDIDATES // 2 if real else CANDIDATES)
    candidates = min(candidates, planner.run.model.config.vocab)
    return Settings("energy", cooler, drafts, candidates, real, horizon, planner.plan_if_entropy)


def choose_settings(planner: Planner) -> Settings:
    """With nothing to steer towards or away from, every mode simply samples from the model."""
    if planner.mode == "free" or not (planner.has_aim or planner.guards):
        return Settings("free", planner.temperature)
    settings = steering_settings(planner)
    if planner.has_aim:
        return settings
    # With only guardrails, sample as the free mode does, and plan only when one of them objects.
    return settings._replace(temperature=planner.temperature, drafts=1, threshold=math.inf)


def warn_of_unused(planner: Planner, settings: Settings) -> None:
    """Say what was asked for, if the search will never read it."""
    if planner.mode == "free" and planner.guards:
        say("warning: not used by --mode free: --guard")
    chooses = planner.mode == "energy" and planner.proposal != "gradient"
    if chooses and planner.candidates == 1 and (planner.has_aim or planner.guards):
        say("warning: --candidates 1 leaves a task or a guardrail no choice of tokens")
    if settings.drafts == 1 and (planner.residual or planner.draft_terms != DRAFT_TERMS):
        what = "the residual energy" if planner.residual else "a term on whole drafts"
        say(f"warning: not used without a --task, --mode energy and several --drafts: {what}")


@torch.no_grad()
def write(planner: Planner, text: str, tokens: int, seed: int = 0, ignore_eos: bool = False) -> str:
    """The continuation of one prompt: its draft of lowest energy."""
    run = planner.run
    settings = choose_settings(planner)
    prompt = Prompt(run.encode(text), Limit(run, tokens, may_end=not ignore_eos), seed)
    prefixes = Prefixes(run.model, [prompt.tokens], settings.drafts)
    drafts = Drafts(planner, settings, [prompt], prefixes)
    for _ in search(planner, drafts):
        pass
    best = draft_energy(planner, drafts).sum(0).argmin()
    return run.tokenizer.decode(drafts.tokens[best])


# ---------------------------------------------------------------------------------------------
# The command line.

DEMO_PROMPTS = ["Yesterday we", "In the morning", "My friend"]
PROPOSALS = ("free", "gradient")
TOKENS = 48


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
    add("--min-p", type=float, metavar="P", help="the floor, as a share of the likeliest token's p")
    add("--discount", type=float, help="how far the critic looks; at 0 a task reads the state")
    add("--drafts", type=int, help=f"texts that the energy mode keeps (default: {DRAFTS})")
    tried = f"(default: {CANDIDATES}, or half as many real ones)"
    add("--candidates", type=int, help=f"tokens that it tries for each {tried}")
    add("--proposal", choices=PROPOSALS, help="where its candidates come from")
    real = "encode each candidate (default: with one draft, or with no predictor)"
    add("--real", action=argparse.BooleanOptionalAction, help=real)
    add("--no-imagined", dest="imagined", action="store_false", help="never use the predictor")
    add("--horizon", type=int, help=f"further imagined steps (default: 0; {ROUTE} for mpc)")
    add("--plan-if-entropy", type=float, metavar="NATS", help="plan only above this entropy")
    # Each of Planner's settings gives its default to the flag of the same name.
    flags = vars(parser.parse_args([]))
    parser.set_defaults(**{name: value for name, value in vars(Planner).items() if name in flags})
    return parser


def wanted_and_forbidden(args: argparse.Namespace) -> list[list[tuple[str, float]]]:
    """The names and weights of the tasks, and of the guardrails. Their files are checked too."""
    if args.prompt is None and not (args.task or args.guard or args.heading is not None):
        say("no prompt and no cost given: showing the bundled task 'football'")
        args.task = ["football"]
    wanted = [weighted(name) for name in args.task if name != "none"]
    forbidden = [weighted(name) for name in args.guard]
    for name, _ in wanted + forbidden:
        check_name(name)
    return [wanted, forbidden]


def planner_from(args: argparse.Namespace, open_run: Callable[..., Run]) -> Planner:
    if args.mode != "energy":
        unused = ("drafts", "candidates", "proposal", "real")
        console.name_unused(args, unused, f"by --mode {args.mode}")
    wanted, forbidden = wanted_and_forbidden(args)  # before the slow work
    run = open_run(args)
    how = {"hidden": args.hidden, "literal": args.literal}
    tasks = [learned(run, name, weight=weight, **how) for name, weight in wanted]
    if args.heading is not None:
        tasks.append(heading(run, args.heading))
    guards = [learned(run, name, weight=weight, **how) for name, weight in forbidden]
    settings = {name: value for name, value in vars(args).items() if hasattr(Planner, name)}
    settings["residual"] = open_residual(run, args.residual)
    return Planner(run, tasks, guards, **settings)


def compare(planner: Planner, seed: int, print_text: Callable[[Planner, str, int], None]) -> None:
    """Show plain samples beside steered text, which is also cooler and has fewer repeats."""
    for cost in planner.tasks:
        say(f"the task '{cost.name}' has these examples: {' '.join(cost.examples[:3])}")
    unsteered = Planner(planner.run, mode="free", temperature=planner.temperature)
    for i, prompt in enumerate(DEMO_PROMPTS):
        for label, each in (("free:    ", unsteered), ("steered: ", planner)):
            print(label, end="")
            print_text(each, prompt, seed + i)
        print()


def plan_plain() -> None:
    args = console.parse_plain(make_parser())
    planner = planner_from(args, runs.open_plain_run)
    warn_of_unused(planner, choose_settings(planner))

    def print_text(planner: Planner, prompt: str, seed: int) -> None:
        text = write(planner, prompt, args.tokens or TOKENS, seed, args.ignore_eos)
        print(visible(prompt + text), flush=True)

    if args.prompt is None:
        compare(planner, args.seed, print_text)
    else:
        print_text(planner, args.prompt, args.seed)


@console.script
def main() -> None:
    # The optional folder nanorudder/ imports this script by name. If you run an edited copy under
    # another name, this line makes it use your copy.
    sys.modules["plan"] = sys.modules[__name__]
    try:  # it adds pretrained models, chat and a KV cache to the same loop
        from nanorudder.cli.plan import plan_fully as command
    except ModuleNotFoundError:
        command = plan_plain
    command()


if __name__ == "__main__":
    main()
