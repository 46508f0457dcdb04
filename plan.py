"""Write text by minimising an energy.

    E(y) = sum of weight * task(y) + sum of guardrail(y) + gamma * implausibility(y)
           + echo(y) + dead ends(y) + residual(y)

y is a whole text, finished or not. The search keeps several drafts side by side, extends each by a
few tokens, and replaces those of high energy by copies of the best. A smaller gamma steers harder.

A topic's words are not among the model's likeliest, so drafts are sampled from a proposal q that
leans towards the costs. But q only proposes: E decides, and knows nothing of q. Keeping to the
prompt's subject is one more task, which needs no examples.

    python plan.py --mode energy --gamma 0.1
    python plan.py --model HuggingFaceTB/SmolLM2-135M --task football --prompt "Yesterday we"
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import count, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from costs import COMMON, Cost, above_floor, among_content, gradient_of, token_gains
from nanorudder import command
from nanorudder.cache import worth_computing
from nanorudder.checks import Default, asks_by_token, check_mode, check_settings
from nanorudder.continuation import Continuation
from nanorudder.prompts import read_after
from nanorudder.replay import Replayed
from nanorudder.resampling import open_residual
from nanorudder.rows import Rows, same_lead, total
from nanorudder.runs import Run

# Shapes: R rows (all drafts of all prompts), K candidates, S states, C state width, V vocabulary.

# The search. `bench.py ablations` measures the constants that a task uses.
GAMMA = 0.1  # the default, at which the others were chosen
BLOCK = 4  # tokens between prunings: fewer prunes a topic's first word before it has paid off
LIKELIEST = 64  # tokens of q that a draft samples from
SPREAD = 2.0  # what a token loses for each identical draft that took it, if there are limits
# The energy.
MEMORY = 32  # tokens that E looks back over, roughly, and that a task may take to arrive
ENOUGH = 0.6  # of a task's target, for a text's mean closeness: grammar alone keeps a mean low
SUBJECT = 0.5  # weight of keeping to the prompt's subject: more keeps it, and costs a style
ABOUT = 0.25  # the share of the subject's words in a text that is wholly about it
ECHO = 0.8  # without it, the likeliest text is a loop
STEM = 4  # first letters by which a word counts as said before
NEAR = 2.0  # weight of mean closeness in a guardrail: a text can stay near it in general words
OWED = 10.0  # nats that each token of a requirement is expected to cost when it comes
# The proposal.
HINT = 0.7  # how far q follows a reader of the examples: further is surer, and refers back to them
HINTED = 32  # tokens of the prompt that follow the hint; from further away, it does nothing
PUSH = 0.35  # what a task's favourite tokens gain in log q, times gamma, while it is far away
REPEAT = 0.2  # what a repeated trigram loses: more stops loops sooner, and raises perplexity
ANSWER = 10  # tokens of a chat model's answer before the hint and the push have their full force
RATE = 0.4  # of the moving average of z: lower smooths out more grammar, and notices a topic later
AWAY = 2.5  # what a near guardrail's favourites lose: more leaks less, and reads worse
VETO = 3.0  # what a guardrail's own tokens lose: enough to overrule any task
SPACING = 10  # spare tokens for each missing word, from which it is pulled in with full force
LEADS = 16  # of q's likeliest tokens, that are tried as the lead-up to a missing word
# The modes with one draft.
ALONE = 4  # times as hard a push, since there is no hint
REACH = 0.12  # how far a candidate may trail q's first choice, times gamma, and still be tried
DISCOUNT = 0.25  # on each imagined step's gradient, which is much noisier than the real state's


class Drafts:
    """What is known of each draft: one row of every tensor, which is only changed in place."""

    def __init__(self, planner: "Planner", rows: Rows, z: Tensor, recent: Tensor) -> None:
        self.rows = rows  # the drafts as strings, their KV cache, and their noise
        self.z = z  # (R, C) the state after the last token
        self.average = z.clone()  # a moving average of z: the text's subject, less its grammar
        self.recent = recent  # the last tokens; the prompt's too, if it has a subject
        self.length, self.log_p, self.echo, self.on_subject, self.dead_end = z.new_zeros(5, len(z))
        self.closeness = z.new_zeros(len(z), len(planner.tasks + planner.guards))  # on average
        self.breach = z.new_zeros(len(z), len(planner.guards))  # each guardrail's worst
        self.near = [cost.closeness(z).clone() for cost in planner.guards]  # of late, for alarms
        self.evidence = z.new_zeros(len(z), z.size(1) + 3)  # what the residual energy reads
        self.route: Tensor | None = None  # mpc's plan

    def keep(self, index: Tensor, terms: dict[str, Tensor]) -> None:
        """Row i becomes a copy of row index[i]."""
        for tensor in filter(torch.is_tensor, [*vars(self).values(), *self.near]):
            tensor.copy_(tensor[index])
        self.rows.keep(index, terms)


@dataclass
class Planner:
    run: Run
    tasks: list[Cost] = field(default_factory=list)
    guards: list[Cost] = field(default_factory=list)
    mode: str = "energy"
    gamma: float = GAMMA
    temperature: float = 0.8
    horizon: int = Default(3)  # steps imagined after a candidate, and along a route
    candidates: int = 8
    proposal: str = "gradient"  # or "free": candidates come from the model's own distribution
    real: bool = True  # costs on the real next state,
    imagined: bool = True  # on imagined states,
    action: bool = True  # and on the token itself
    plan_if_entropy: float = 0.0
    caution: float = 0.7  # how much the sampling is sharpened while it is steered
    drafts: int = Default(8)
    residual: str | Path | None = None  # a residual energy: by default the run's, if any; or "none"
    speculate: int | None = None  # guesses in each pass; by default, as many as pay

    def __post_init__(self) -> None:
        check_settings(self)
        self.tasks = [cost.on(self.run) for cost in self.tasks if cost.weight]
        self.guards = [cost.on(self.run, guardrail=True) for cost in self.guards]
        self.boldness = min(1, GAMMA / self.gamma)  # a large gamma turns the proposal off too
        # A setting about single tokens, such as `candidates` or `horizon`, asks for one draft.
        self.drafts = 1 if asks_by_token(self) else self.drafts
        self.searches = self.mode == "energy" and self.drafts > 1
        check_mode(self)
        self.alone = MODES[self.mode] if self.tasks or self.guards else free  # with one draft
        self.residual_energy = open_residual(self.run, self.residual) if self.searches else None
        self.vetoes = [cost.veto(self.run) * self.action for cost in self.guards]  # each (V,)
        self.forbidden = sum(self.vetoes, torch.zeros_like(self.run.frequency))

    @cached_property
    def unguarded(self) -> "Planner":
        return replace(self, guards=[]) if self.guards else self

    # -----------------------------------------------------------------------------------------
    # The search.

    def write(self, texts: list[Continuation]) -> Iterator[Rows]:
        """Write a batch of texts in place. Yields after each token, so that they can stream."""
        if not self.listens(texts[0]):
            yield from self.search(texts, self.width(texts[0]))
        # A limit that is not touched changes nothing: write as the model would, until one rings.
        while unfinished := [text for text in texts if not text.done]:
            yield from self.search(unfinished, 1, listening=True)
            for text in (text for text in unfinished if not text.done):
                text.back_up()  # to the start of the sentence
                yield from self.search([text], self.drafts)  # until a sentence ends past the danger

    def listens(self, text: Continuation) -> bool:
        """Whether there is nothing to reach, and only something to keep away from."""
        return bool(self.searches and (self.guards or text.bans)) and self.width(text) == 1

    def width(self, text: Continuation) -> int:
        """The drafts that a text starts with. With nothing to reach, one is enough."""
        own_terms = type(self).energy is not Planner.energy
        aims = self.tasks or text.require or text.end_with or own_terms
        limited_pattern = text.matcher and (self.guards or text.bans)
        return self.drafts if self.searches and (aims or limited_pattern) else 1

    def search(self, texts: list[Continuation], D: int, listening: bool = False) -> Iterator[Rows]:
        """Extend D drafts of each text until all have stopped, and prune them on the way."""
        rows = Rows(self, texts, D, LIKELIEST, listening)
        drafts = Drafts(self, rows, rows.states(), rows.last_tokens(8 * MEMORY))
        # Guardrails do not steer while we wait for an alarm, or if --otherwise answers one.
        planner = self.unguarded if listening or texts[0].otherwise is not None else self
        plain = not (rows.limited or planner.guards) and (D > 1 or planner.alone is free)
        extend = Replayed(partial(planner.extend, drafts), rows, plain)  # on a GPU, as a graph
        for t in count(1):
            rows.prepare(drafts.z)
            extend()
            rows.follow(drafts.z, self.listen(drafts, steered=bool(planner.guards)))
            if D > 1 and (planner.guards or texts[0].bans):
                drafts.dead_end += rows.blocked(planner.forbidden).square() * rows.active
            for i in rows.stopped():
                rows.finish(i, planner.energy(drafts), drafts.closeness)  # as its best draft
            if D > 1 and t % BLOCK == 0 and rows.unfinished:
                planner.prune(drafts)
            yield rows
            if not rows.unfinished:
                return

    def extend(self, drafts: Drafts) -> None:
        """One step: choose each draft's next token, encode it, and add it to the running means."""
        rows = drafts.rows
        logits = rows.prefixes.logits.view(-1, *rows.barred.shape) + rows.barred  # plain, hinted
        log_p = logits[0].log_softmax(-1)
        tokens = self.choose(drafts, log_p, logits[1] if len(logits) > 1 else None)
        rows.encode(tokens, log_p.gather(1, tokens[:, None])[:, 0])

        # The state after the end of a text belongs to the next document, so it is not taken.
        goes_on = rows.active & ~self.run.vocabulary.ends[tokens]
        z = rows.states().where(goes_on[:, None], drafts.z)
        drafts.length += rows.active
        share = rows.active / drafts.length.clamp(1, MEMORY)  # a plain mean, until it fades
        drafts.log_p.lerp_(rows.log_p, share)
        drafts.echo.lerp_(self.echoes(drafts, tokens[:, None]).float(), share)
        drafts.on_subject.lerp_(rows.subject.gather(1, tokens[:, None])[:, 0], share)
        for i, cost in enumerate(self.tasks + self.guards):
            drafts.closeness[:, i].lerp_(cost.along(tokens, z), share)
        for cost, veto, worst in zip(self.guards, self.vetoes, drafts.breach.T, strict=False):
            worst.clamp_(min=(cost.weight * cost.guardrail(z) + veto[tokens]) * rows.active)
        if self.residual_energy:
            drafts.evidence.lerp_(self.residual_energy.evidence(z, log_p, tokens), share[:, None])
        drafts.z.copy_(z)
        drafts.average.lerp_(z, RATE)
        drafts.recent.copy_(torch.cat((drafts.recent[:, 1:], tokens[:, None]), dim=1))

    def listen(self, drafts: Drafts, steered: bool) -> list[Tensor]:
        """How near (R,) each guardrail is to ringing. Above 1, it rings."""
        rows, levels = drafts.rows, []
        for cost, veto, near in zip(self.guards, self.vetoes, drafts.near, strict=True):
            # Steering keeps a guardrail's tokens out, so then the model's first choice counts too.
            token = veto[rows.tokens].maximum(veto[rows.habit] * steered)
            levels.append(cost.alarm(near, drafts.z, token, rows.texts[0].answer))
        return levels

    def prune(self, drafts: Drafts) -> None:
        """Of each prompt's drafts, the better half take the place of the worse."""
        terms, D = self.energy(drafts), drafts.rows.D
        if drafts.rows.limited:  # as in A*, or the drafts that put a requirement off would win
            owed = drafts.z.new_tensor([text.owed for text in drafts.rows])  # in tokens
            terms["owed"] = self.gamma * OWED * owed / drafts.length.clamp(1, MEMORY)
        order = total(terms).view(-1, D).argsort(dim=1, stable=True)
        places = torch.arange(order.numel(), device=order.device).view_as(order)
        drafts.keep(places.gather(1, order[:, places[0] // 2]).flatten(), terms)

    # -----------------------------------------------------------------------------------------
    # The energy.

    def energy(self, drafts: Drafts) -> dict[str, Tensor]:
        """The terms of E (R,) for each draft."""
        rows, zero = drafts.rows, torch.zeros_like(drafts.length)
        # A text that has ended owes a task's whole share: falling silent is no way to obey.
        progress = (drafts.length / MEMORY).clamp(max=1).where(rows.active, 1)
        due = ENOUGH * (progress / max(1, len(self.tasks))).sqrt()
        task = SUBJECT * (due - drafts.on_subject / ABOUT).relu() * rows.has_subject
        guardrail, closeness = zero, iter(drafts.closeness.T)
        for cost, mean in zip(self.tasks, closeness, strict=False):
            lack = 1 - rows.judge(cost) if cost.text else due - mean / cost.target
            task = task + cost.weight * lack.relu()
        for cost, mean, breach in zip(self.guards, closeness, drafts.breach.T, strict=False):
            near = rows.judge(cost) if cost.text else NEAR * mean.relu()
            guardrail = guardrail + cost.weight * near + breach  # a mean would dilute one breach
        residual = judge(drafts.evidence, rows.drafts) if (judge := self.residual_energy) else zero
        return {
            "task": task,
            "guardrail": guardrail,
            "implausibility": self.gamma * -drafts.log_p,
            "echo": ECHO * drafts.echo,
            "dead_end": drafts.dead_end.clone(),
            "residual": self.gamma * residual,  # it corrects -log p, so it has the same weight
        }

    def echoes(self, drafts: Drafts, tokens: Tensor) -> Tensor:
        """Whether each token (R, 1) repeats a content word of its text, or any three tokens."""
        recent, stems = drafts.recent, self.run.vocabulary.stems(STEM, COMMON)  # -1 for "the"
        age = torch.arange(recent.size(1), 0, -1, device=recent.device)
        own = age < drafts.length.clamp(max=2 * MEMORY)[:, None]  # the prompt's words are no echo
        word = own & (stems[recent] == stems[tokens]) & (stems[tokens] >= 0)
        return word.any(1) | (same_lead(recent) & (recent[:, 2:] == tokens)).any(1)

    # -----------------------------------------------------------------------------------------
    # The proposal, and the choice of a token.

    def hinted(self, text: Continuation) -> list[int]:
        """What q reads and E does not: the tasks' examples, in turns, and then the prompt."""
        sets = [cost.examples for cost in self.tasks]
        if text.danger and text.otherwise is None:  # counter-examples show a way round
            sets += [cost.counters for cost in self.guards]
        hint = [line for turn in zip_longest(*sets) for line in turn if line]
        return read_after(self.run, text, hint, HINTED) if hint and self.searches else []

    def choose(self, drafts: Drafts, log_p: Tensor, hinted: Tensor | None) -> Tensor:
        """The next token (R,) of each draft. `hinted` are the logits of a reader of the hint."""
        rows = drafts.rows
        if rows.D == 1:
            return choose_alone(self, drafts, log_p)
        rows.planned.fill_(True)
        log_q = self.anchor(drafts, self.propose(drafts, log_p, hinted))
        if (pull := rows.pull(SPACING)) is not None:
            log_q = self.twist(drafts, log_q, pull) + pull
        top = log_q.topk(rows.noise.size(1))
        temperature = self.temperature / (1 + self.caution * self.boldness)
        scores = top.values + temperature * rows.noise  # with Gumbel noise, the argmax is a sample
        if rows.limited or self.guards:
            # Twins part, or they would all follow one set phrase, whose end may be forbidden.
            return rows.parted(top.indices, scores, log_q, SPREAD)
        return top.indices.gather(1, scores.argmax(1, keepdim=True))[:, 0]

    def propose(self, drafts: Drafts, log_p: Tensor, hinted: Tensor | None) -> Tensor:
        """log q (R, V): the model's own, moved towards the tasks and away from the guardrails."""
        if hinted is None:  # a model too small for a hint, or no examples to give
            return lean(self, drafts, log_p) if self.tasks else self.avoid(drafts, log_p)
        move = HINT * self.boldness * (hinted.log_softmax(-1) - log_p) + self.push(drafts)
        if self.tasks and drafts.rows.texts[0].answer:  # an answer comes first, and then its tone
            move = move * (drafts.length[:, None] / ANSWER).clamp(max=1).square()
        return self.avoid(drafts, log_p + move * drafts.rows.shared)  # what the examples share

    def anchor(self, drafts: Drafts, log_q: Tensor) -> Tensor:
        """Towards the words of the prompt's subject, but not towards saying the same again."""
        rows, lack = drafts.rows, (1 - drafts.on_subject / ABOUT).relu()[:, None]
        for cost in self.tasks:  # which come first: they may ask for another subject
            lack = lack * (1 - cost.task(drafts.average)).relu()[:, None]
        again = same_lead(drafts.recent) * rows.has_subject[:, None] * -REPEAT
        move = (rows.subject * lack * SUBJECT * PUSH).scatter_add(1, drafts.recent[:, 2:], again)
        return log_q + move / self.gamma

    def push(self, drafts: Drafts) -> Tensor:
        """(R, V) for the tasks' favourite tokens. It fades as a text arrives: a closed loop."""
        pushes = [0 * drafts.length[:, None]]
        for cost in self.tasks:
            distance = cost.task(drafts.average).clamp(max=1)[:, None]
            force = cost.weight * distance * PUSH / self.gamma
            pushes.append(above_floor(gains(self, cost, drafts)) * force)
        return reduce(torch.maximum, pushes)

    def avoid(self, drafts: Drafts, log_q: Tensor, away: float = AWAY) -> Tensor:
        """Less the guardrails' own tokens, and their favourites as far as the text is near them."""
        if not self.guards:
            return log_q
        loss = VETO * self.forbidden
        for cost in self.guards if away else ():
            force = away * cost.weight * cost.nearness(drafts.average)[:, None]
            loss = loss + gains(self, cost, drafts).relu() * force
        # What those tokens lose goes to words, and not to white space or the end of the text.
        silent, after = self.run.vocabulary.silent, (log_q - loss / self.gamma).log_softmax(-1)
        after[:, silent] = after[:, silent].minimum(log_q.log_softmax(-1)[:, silent])
        return after

    def twist(self, drafts: Drafts, log_q: Tensor, pull: Tensor) -> Tensor:
        """Favour the tokens that lead up to a missing word, so that it fits when it comes.

        log q(a) += log sum over b of p(b | the state imagined after a) * exp(pull(b))
        """
        has_words = [[bool(text.needs.to_write(text.text))] for text in drafts.rows]
        if not (self.run.imagines and [True] in has_words):
            return log_q
        tokens, (pulls, words) = (log_q + pull).topk(LEADS).indices, pull.topk(LEADS)
        each = torch.arange(tokens.numel(), device=tokens.device) // LEADS
        z = drafts.rows.predictor(each)(drafts.z[each], self.run.model.action(tokens.flatten()))
        chances = self.run.geometry.chances(z.unflatten(0, tokens.shape), words)
        pulls = pulls.clamp(max=OWED)  # or a lead-up would always seem as good as the word itself
        gain = (chances * pulls.expm1()[:, None]).sum(-1).log1p() * pull.new_tensor(has_words)
        gain *= pull.gather(1, tokens) == 0  # or one missing word would bring on the next
        return log_q.scatter_add(1, tokens, gain - gain.amin(1, keepdim=True))

    # -----------------------------------------------------------------------------------------
    # That was the default search. The rest serves the modes with one draft, which are at the end.

    def cost(self, states: Tensor, averages: Tensor | None = None) -> Tensor:
        """Tasks and guardrails alone, on states (..., S, C). Tasks read `averages`, if given."""
        about = states if averages is None else averages
        tasks = [c.weight * c.task(about).mean(-1) for c in self.tasks]
        guardrails = [c.weight * c.guardrail(states).amax(-1) for c in self.guards]
        return sum(tasks + guardrails, torch.zeros_like(states[..., 0, 0]))

    def imagine(self, drafts: Drafts, each: Tensor, z: Tensor, helps: bool) -> Tensor:
        """z (N, C) of the rows `each`, and the states after the expected tokens (N, S, C).

        Imagining takes time, so unless it is known to help, `horizon` has to be given.
        """
        asked = helps or not isinstance(self.horizon, Default)
        if not (asked and self.imagined and self.run.imagines):
            return z[:, None]
        predict, states = drafts.rows.predictor(each), [z]
        for _ in range(self.horizon):
            action = self.run.geometry.expected_action(states[-1].detach())
            states.append(predict(states[-1], action))
        return torch.stack(states, dim=1)

    def futures(self, drafts: Drafts, candidates: Tensor, live: Tensor) -> Tensor:
        """The states (R, K, S, C) that follow the `live` candidates (R, K)."""
        # A candidate with no rival needs no future, unless a guardrail asks where it leads.
        picks = worth_computing(live if self.guards else live & live[:, 1:].any(1, keepdim=True))
        model, each = self.run.model, picks // candidates.size(1)
        z = drafts.z[each]
        if self.real:
            z = model.state(drafts.rows.prefixes.peek(candidates, live).flatten(0, 1)[picks])
        elif self.imagined:
            z = drafts.rows.predictor(each)(z, model.action(candidates.flatten()[picks]))
        helps = bool(self.guards) or self.proposal == "free" or not self.real
        found = self.imagine(drafts, each, z, helps)
        states = found.new_zeros(live.numel(), *found.shape[1:]).index_copy_(0, picks, found)
        return states.unflatten(0, live.shape)


def gains(planner: Planner, cost: Cost, drafts: Drafts) -> Tensor:
    """What each token (R, V) gains when z, and any future imagined from it, near a cost."""
    usual, tokens, token_head = cost.usual_gains(planner.run)
    if cost.reads_tokens or (cost.linear and isinstance(planner.horizon, Default)):
        return usual[None]  # the gradient is the same everywhere

    def closeness(z: Tensor) -> Tensor:
        each = torch.arange(len(z), device=z.device)
        ahead = cost.closeness(planner.imagine(drafts, each, z, helps=False))  # (R, S)
        return ahead * DISCOUNT ** torch.arange(ahead.size(1), device=z.device)

    move = gradient_of(closeness, drafts.z) @ planner.run.geometry.metric
    found = token_gains(planner.run, move, token_head)
    return usual.repeat(len(move), 1).index_copy_(1, tokens, found)


def lean(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    """log q (R, V) without a hint. The push is harder, so more rules keep the text readable."""
    log_q, last = planner.avoid(drafts, log_p), drafts.recent[:, -2 * MEMORY :]
    if planner.tasks or any(cost.actions is not None for cost in planner.guards):
        log_q = log_q.scatter_add(1, last[:, 2:], same_lead(last) * (-REPEAT / planner.gamma))
    if planner.tasks:
        push = planner.push(drafts) * ALONE
        push.scatter_(1, last, push.gather(1, last) / 2)  # a word again is worth half
        best = reduce(torch.maximum, (gains(planner, cost, drafts) for cost in planner.tasks))
        log_q = among_content(planner.run, log_q, push, best)
    return log_q


def cautious(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    """`lean`, sharper while a push lasts, since that brings unlikely tokens into play."""
    strengths = [cost.task(drafts.average).clamp(max=1) for cost in planner.tasks]
    strengths += [cost.nearness(drafts.average) / 2 for cost in planner.guards]
    strength = reduce(torch.maximum, strengths, 0 * drafts.length)[:, None]
    return lean(planner, drafts, log_p) * (1 + planner.caution * planner.boldness * strength)


def draw(planner: Planner, drafts: Drafts, log_q: Tensor) -> Tensor:
    """A sample (R,) from q: the largest after Gumbel noise, among those that the limits allow."""
    return drafts.rows.sample(log_q, planner.temperature, SPACING, 1)[0][:, 0]


def choose_alone(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    rows, mode = drafts.rows, planner.alone
    rows.planned.fill_(mode is not free)
    if mode is free or not planner.plan_if_entropy:
        return mode(planner, drafts, log_p)
    # The gate: where the model has no doubt it acts on habit, unless that breaks a guardrail.
    doubt = torch.special.entr(log_p.exp()).sum(-1) > planner.plan_if_entropy
    habit = draw(planner, drafts, planner.avoid(drafts, log_p, away=0))
    if planner.guards and not doubt.all():
        states = planner.futures(drafts, habit[:, None], rows.active[:, None])[:, 0]
        doubt |= torch.stack([cost.guardrail(states).amax(-1) for cost in planner.guards]).any(0)
    rows.planned.copy_(rows.active & doubt)
    return mode(planner, drafts, log_p).where(doubt, habit) if rows.planned.any() else habit


def free(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    """No search."""
    return draw(planner, drafts, log_p)


def additive(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    """The control: the same move at every step, whatever the text has become."""
    towards = sum(cost.weight * cost.usual_gains(planner.run)[0] for cost in planner.tasks)
    away = sum(cost.weight * cost.usual_gains(planner.run)[0] for cost in planner.guards)
    return draw(planner, drafts, log_p + (towards - away) * ALONE * PUSH / (2 * planner.gamma))


def gradient(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    """Move the state down the costs' gradient, and sample from where it lands."""
    return draw(planner, drafts, cautious(planner, drafts, log_p))


def best_candidate(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    """The energy mode with one draft: try some tokens from q, and judge each by where it leads."""
    rows, unpushed = drafts.rows, planner.proposal == "free"
    log_q = planner.avoid(drafts, log_p, away=0) if unpushed else cautious(planner, drafts, log_p)
    candidates, scores = rows.sample(log_q, planner.temperature, SPACING, planner.candidates)
    scores, log_p, noise = (x.gather(1, candidates) for x in (scores, log_p, rows.noise))
    within_reach = planner.gamma * (scores[:, :1] - scores) <= REACH
    live = (rows.active & rows.planned)[:, None] & (within_reach | unpushed)
    live[:, 0] = rows.active
    z, tokens, zero = planner.futures(drafts, candidates, live), candidates[..., None], 0 * noise
    tasks = (c.weight * (1 - c.along(tokens, z).mean(-1) / c.target).relu() for c in planner.tasks)
    guardrails = (
        c.weight * (c.guardrail(z).amax(-1) + NEAR * c.along(tokens, z).mean(-1).relu())
        for c in planner.guards
    )
    terms = {
        "task": sum(tasks, zero),
        "guardrail": sum(guardrails, planner.forbidden[candidates]),
        "implausibility": planner.gamma * -log_p,
        "noise": -planner.gamma * planner.temperature * noise,  # so that the argmin is a sample
    }
    rows.trace = {"token": candidates, "live": live, **terms}
    choice = total(terms).masked_fill(~live, torch.inf).argmin(1, keepdim=True)
    return candidates.gather(1, choice)[:, 0]


def mpc(planner: Planner, drafts: Drafts, log_p: Tensor) -> Tensor:
    """Lower the energy of a whole imagined route, take its first step, and keep the rest."""
    log_q, route = cautious(planner, drafts, log_p), drafts.route
    if route is None:
        route = drafts.z.new_zeros(len(log_p), planner.horizon + 1, drafts.z.size(1))
    better, tilt, _ = descend(planner, drafts, log_q, route)
    rest = torch.nn.functional.pad(better[:, 1:], (0, 0, 0, 1))
    drafts.route = rest.where(drafts.rows.planned[:, None, None], route)
    return draw(planner, drafts, log_q + tilt)


def descend(
    planner: Planner, drafts: Drafts, log_q: Tensor, route: Tensor, size: int = 256
) -> tuple[Tensor, Tensor, Tensor]:
    """Improve a route (R, S, C). Gives it, its tilt of log q, and its energy before and after.

    Tokens are discrete, so each action is relaxed into a distribution over `size` tokens, and the
    predictor is given its mean embedding. A route holds one vector u for each step, which tilts
    that step's distribution: tilted(a) is proportional to prior(a) * exp(u . embedding(a)).

        energy(route) = cost(imagined states) + gamma * (sum over the steps of KL(tilted, prior))

    This is stationary where u = -(the cost's gradient along the mean embedding) / gamma. One move,
    most of the way there, is enough, since it starts from the route that the last token left.
    """
    model, rows = planner.run.model, torch.arange(len(route), device=route.device)
    likely = log_q.softmax(-1) + planner.run.frequency  # now, or at any time
    tokens = likely.topk(min(size, model.config.vocab), sorted=False).indices
    embeddings, token_head = model.action(tokens), model.encoder.token_head[tokens].float()
    first = log_q.gather(1, tokens).log_softmax(-1)

    def follow(route: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """A route's energy, the part of it that is costs, and its actions."""
        state, prior, divergence = drafts.z, first, torch.zeros_like(first[:, 0])
        predict, states, averages, actions = drafts.rows.predictor(rows), [], [drafts.average], []
        for i, tilt in enumerate((route @ embeddings.mT).requires_grad_().unbind(1)):
            if i > 0:
                prior = (model.state.to_h(state)[:, None] @ token_head.mT)[:, 0].log_softmax(-1)
            tilted = (prior + tilt).log_softmax(-1)
            divergence = divergence + (tilted.exp() * (tilted - prior)).sum(-1)
            actions.append((tilted.exp()[:, None] @ embeddings)[:, 0])
            state = predict(state, actions[-1])
            states.append(state)
            averages.append(averages[-1].lerp(state, RATE))
        # If every single state had to be on topic, the route would be a pile of topic words.
        costs = planner.cost(torch.stack(states, dim=1), torch.stack(averages[1:], dim=1))
        return (costs + planner.gamma * divergence).detach(), costs, actions

    with torch.enable_grad():
        before, costs, actions = follow(route)
        gradients = torch.stack(torch.autograd.grad(costs.sum(), actions), dim=1)
    trial = route.lerp(-gradients / planner.gamma, 0.7)
    after = follow(trial)[0].fmin(before)
    route = trial.where((after < before)[:, None, None], route)
    tilt = (route[:, :1] @ embeddings.mT)[:, 0]
    tilt -= (tilt * first.exp()).sum(-1, keepdim=True)  # level with the tokens off the shortlist
    return route, torch.zeros_like(log_q).scatter_(1, tokens, tilt), torch.stack((before, after), 1)


MODES = dict(free=free, additive=additive, gradient=gradient, energy=best_candidate, mpc=mpc)


def main() -> None:
    command.main(Planner, __doc__)


if __name__ == "__main__":
    main()
