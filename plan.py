"""Write text by minimising an energy.

    E(y) = sum of weight * task(y) + sum of guardrail(y) + gamma * implausibility(y)
           + echo(y) + dead ends(y) + residual(y)

y is a whole text, finished or not. The search keeps several drafts side by side, extends each by a
few tokens, and replaces those of high energy by copies of the best. A smaller gamma steers harder.

A topic's words are not among the model's likeliest, so drafts are sampled from a proposal q that
leans towards the costs. But q only proposes: E decides, and knows nothing of q.

    python plan.py --mode energy --gamma 0.1
    python plan.py --model HuggingFaceTB/SmolLM2-135M --task football --prompt "Yesterday we"
    python plan.py --task economy --guard no-numbers --require bread --prompt "Prices rose by"
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from costs import Cost, check_names, gradient_of, heading, learned, token_gains, weighted
from nanorudder import show
from nanorudder.cache import worth_computing
from nanorudder.checks import Default, check, several
from nanorudder.cli import Parser, guarded, number, say
from nanorudder.compiling import compile_blocks
from nanorudder.continuation import Continuation
from nanorudder.drafts import AVERAGE_RATE
from nanorudder.resampling import open_residual
from nanorudder.research import planning as research
from nanorudder.runs import Run, open_run
from nanorudder.step import Predict, Reading, Step
from nanorudder.text import InputError

# Shapes: R rows (all drafts of all prompts), K candidates, S states, C state width, V vocabulary.

GAMMA = 0.1  # the default, at which the constants were chosen
# The energy.
ENOUGH = 0.6  # of a task's target, for a text's mean closeness: grammar alone keeps a mean low
ARRIVAL = 32  # tokens that a text may take to get there: sooner is more abrupt
NEAR = 2.0  # weight of mean closeness in a guardrail: a text can stay near it in general words
ECHO = 0.8  # without it, the likeliest text is a loop
DEAD_END = 1.0  # for each time that all the model wanted to write was forbidden
OWED = 10.0  # nats that each token of a requirement is expected to cost when it comes
# The proposal.
HINT = 0.7  # how far q follows a reader of the examples: further is surer, and refers back to them
PUSH = 1.4  # what a task's favourite tokens gain in log q, times gamma, while the task is far away
GENTLE = 0.25  # of that push is enough beside a hint
AWAY = 2.5  # what a near guardrail's favourites lose: more leaks less, and reads worse
VETO = 3.0  # what a guardrail's own tokens lose: enough to overrule any task
FLOOR = 0.3  # smaller gains are mostly the examples' style, and cost fluency for nothing
TELLING = 0.6  # a gain that marks even a common token as a word of the subject
REPEAT = 0.2  # what a repetition loses: more stops loops sooner, and raises perplexity
SPACING = 10  # spare tokens for each missing word, from which it is pulled in with full force
# Looking ahead.
LEADS = 16  # of q's likeliest tokens, that are tried as the lead-up to a missing word
REACH = 0.12  # how far a candidate may trail q's first choice, times gamma, and still be tried
DISCOUNT = 0.25  # on each imagined step's gradient, which is much noisier than the real state's
BY_TOKEN = ("candidates", "horizon", "proposal", "real", "imagined", "plan_if_entropy")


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
    caution: float = 0.7  # how much a full push sharpens the sampling
    drafts: int = 8
    residual: str | Path | None = None  # a residual energy: by default the run's, if any; or "none"
    block = 4  # tokens between prunings: fewer prunes a topic's first word before it has paid off

    def __post_init__(self) -> None:
        check(**vars(self))
        self.tasks = [cost.on(self.run) for cost in several(self.tasks)]
        guards = [cost.on(self.run) for cost in several(self.guards)]
        self.guards = [replace(cost, closeness=cost.narrow or cost.closeness) for cost in guards]
        self.gamma = min(max(self.gamma, 1e-5), 1e9)  # past these, float32 loses the smaller term
        self.temperature = min(self.temperature, 1e6)
        self.candidates = min(self.candidates, self.run.model.config.vocab)
        given = [name for name in BY_TOKEN if getattr(self, name) != getattr(Planner, name)]
        if given := given + ["horizon"] * (not isinstance(self.horizon, Default)):
            if self.drafts not in (1, Planner.drafts):
                raise InputError(f"'{given[0]}' has a meaning only with --drafts 1")
            self.drafts = 1
        if not self.run.imagines and (self.mode == "mpc" or not self.real):
            raise InputError(f"mpc and --no-real need a predictor; {self.run.folder} has none")
        self.residual_energy = open_residual(self.run, self.residual) if self.searches else None

    @property
    def searches(self) -> bool:
        return self.mode == "energy" and self.drafts > 1

    # -----------------------------------------------------------------------------------------
    # The energy.

    def energy(self, y: Reading, texts: Sequence[Continuation] = ()) -> dict[str, Tensor]:
        """The terms of E for whole `texts`; or, without them, for one token and where it leads."""
        zero = torch.zeros_like(y.log_p[..., 0])
        due = zero + 1  # the share of a task's target that should have been reached by now
        if texts:  # one that has ended owes it all: falling silent is no way to obey
            progress = [1 if text.done else min(1, len(text.steps) / ARRIVAL) for text in texts]
            due = ENOUGH * (zero.new_tensor(progress) / max(1, len(self.tasks))).sqrt()
        tasks = (c.weight * (due - y.mean(c.along(y)) / c.target).relu() for c in self.tasks)
        # A mean alone would dilute a guardrail that one state breaks.
        guardrails = (
            c.weight * (y.most(c.guardrail(y.z)) + NEAR * y.mean(c.along(y)).relu())
            for c in self.guards
        )
        residual = self.residual_energy(y, texts) if self.residual_energy and texts else zero
        return {
            "task": sum(tasks, zero),
            "guardrail": sum(guardrails, y.most(self.forbidden[y.tokens])),
            "implausibility": self.gamma * y.mean(-y.log_p),
            "echo": ECHO * y.mean(y.echo),
            "dead_end": DEAD_END * (y.blocked.square() * y.written).sum(-1),
            "residual": self.gamma * residual,  # it corrects -log p, so it has the same weight
        }

    def cost(self, states: Tensor, averages: Tensor | None = None) -> Tensor:
        """Tasks and guardrails alone, on states (..., S, C). Tasks read `averages`, if given."""
        about = states if averages is None else averages
        tasks = [c.weight * c.task(about).mean(-1) for c in self.tasks]
        guardrails = [c.weight * c.guardrail(states).amax(-1) for c in self.guards]
        return sum(tasks + guardrails, torch.zeros_like(states[..., 0, 0]))

    @cached_property
    def vetoes(self) -> list[Tensor]:
        """For each guardrail, how far each token (V,) is one of its own, from 0 to 1."""
        none = torch.zeros_like(self.run.frequency)
        known = [cost.actions if self.action else None for cost in self.guards]
        return [none if actions is None else above_floor(actions) for actions in known]

    @cached_property
    def forbidden(self) -> Tensor:
        return sum(self.vetoes, torch.zeros_like(self.run.frequency))

    # -----------------------------------------------------------------------------------------
    # The search over drafts. The loop that calls these is in nanorudder/drafts.py.

    def width(self, text: Continuation) -> int:
        """How many drafts to keep. With nothing asked for, there is nothing to search for."""
        asked = self.tasks or self.guards or text.bans or text.requires
        return self.drafts if self.searches and asked else 1

    @cached_property
    def hint(self) -> str:
        """What q reads before the prompt, and E does not: the tasks' examples, in turns."""
        turns = zip_longest(*(cost.examples for cost in self.tasks if cost.weight))
        return " ".join(line for turn in turns for line in turn if line) if self.searches else ""

    def outlook(self, y: Reading, texts: list[Continuation]) -> dict[str, Tensor]:
        """E, and what each draft has still to pay, as in A*. Else those that put it off win."""
        owed = y.log_p.new_tensor([OWED * len(text.completion) for text in texts])
        return self.energy(y, texts) | {"owed": self.gamma * owed / y.log_p.size(-1)}

    def survivors(self, terms: dict[str, Tensor], drafts: int) -> Tensor:
        """For each prompt, the draft that each row goes on from: the better half, twice over."""
        order = total(terms).view(-1, drafts).argsort(dim=1, stable=True)
        return order[:, torch.arange(drafts, device=order.device) // 2]

    # -----------------------------------------------------------------------------------------
    # Imagination.

    def depth(self, helps: bool) -> int:
        """Imagining takes time, so where it has not been seen to help, it has to be asked for."""
        return self.horizon if helps or not isinstance(self.horizon, Default) else 0

    def imagine(self, predict: Predict, z: Tensor, steps: int) -> Tensor:
        """z (N, C) and the states after it (N, S, C). Each action is the expected next token."""
        states = [z]
        for _ in range(steps if self.imagined and self.run.imagines else 0):
            states.append(predict(states[-1], self.run.expected_action(states[-1].detach())))
        return torch.stack(states, dim=1)

    def futures(self, step: Step, candidates: Tensor, live: Tensor) -> Tensor:
        """The states (R, K, S, C) that follow the `live` candidates (R, K)."""
        model, K = self.run.model, candidates.size(1)
        # A candidate with no rival needs no future, unless a guardrail asks where it leads.
        picks = worth_computing(live if self.guards else live & live[:, 1:].any(1, keepdim=True))
        predict, z = step.predictor(picks // K), step.z[picks // K]
        if self.real:
            z = model.state(step.prefixes.peek(candidates, live).flatten(0, 1)[picks])
        elif self.imagined:
            z = predict(z, model.action(candidates.flatten()[picks]))
        helps = bool(self.guards) or self.proposal == "free" or not self.real
        found = self.imagine(predict, z, self.depth(helps))
        states = found.new_zeros(live.numel(), *found.shape[1:]).index_copy_(0, picks, found)
        return states.unflatten(0, live.shape)

    def twist(self, step: Step, log_q: Tensor) -> Tensor:
        """Favour the tokens that lead up to a missing word, so that it fits when it comes.

        log q(a) += log sum over b of p(b | the state imagined after a) * exp(pull(b))
        """
        if step.pull is None or not (self.run.imagines and any(t.require for t in step.drafts)):
            return log_q  # an ending alone gains nothing from it
        tokens, (pulls, words) = (log_q + step.pull).topk(LEADS).indices, step.pull.topk(LEADS)
        rows = torch.arange(tokens.numel(), device=tokens.device) // LEADS
        z = step.predictor(rows)(step.z[rows], self.run.model.action(tokens.flatten()))
        chances = self.run.chances(z.unflatten(0, tokens.shape), words)  # (R, tokens, words)
        gain = (chances * pulls.expm1()[:, None]).sum(-1).log1p() * step.has_words()
        gain *= step.pull.gather(1, tokens) == 0  # or one missing word would bring on the next
        return log_q.scatter_add(1, tokens, gain - gain.amin(1, keepdim=True))

    # -----------------------------------------------------------------------------------------
    # The proposal.

    def permitted(self, step: Step, log_q: Tensor) -> Tensor:
        """log q (R, V), less the guardrails' own tokens and repetition."""
        if self.guards:
            log_q = self.without(log_q, self.forbidden * (VETO / self.gamma))
        vetoes = any(cost.actions is not None for cost in self.guards)
        if (self.tasks or vetoes or self.searches) and self.proposal != "free":  # all breed loops
            loss = step.repetition() * REPEAT / self.gamma
            log_q = log_q.scatter_add(1, step.recent[:, 2:], -loss)
        return log_q

    def propose(self, step: Step) -> Tensor:
        """log q (R, V): the model's own, moved away from the guardrails and towards the tasks."""
        log_q, boldness = step.log_p, min(1, GAMMA / self.gamma)
        if step.hinted is not None:
            log_q = log_q.lerp(step.hinted, HINT * boldness)
        log_q = unpushed = self.permitted(step, log_q)
        # The loop is closed: each push is as strong as its cost is high, and fades with it.
        distances = [cost.task(step.average).clamp(max=1)[:, None] for cost in self.tasks]
        nearnesses = [cost.nearness(step.average)[:, None] for cost in self.guards]
        for cost, nearness in zip(self.guards, nearnesses, strict=True):
            away = self.gains(cost, step).relu() * (nearness * cost.weight * AWAY / self.gamma)
            log_q = self.without(log_q, away)
        if self.tasks:
            gains = [self.gains(cost, step) for cost in self.tasks]
            force = PUSH / self.gamma
            if step.hinted is not None:  # a chat model is surer of itself, and needs twice as much
                force *= GENTLE * (1 + step.drafts[0].answer)
            forces = [force * c.weight * d for c, d in zip(self.tasks, distances, strict=True)]
            log_q = self.push(step, log_q, gains, forces)
        # A push brings unlikely tokens into play, so the sampling is sharper while it lasts.
        hinting = torch.full_like(log_q[:, :1], 0 if step.hinted is None else HINT)
        strength = torch.stack([hinting, *distances, *(n / 2 for n in nearnesses)]).amax(0)
        log_q = log_q * (1 + self.caution * boldness * strength)
        return log_q.where(step.planned[:, None], unpushed) if self.plan_if_entropy else log_q

    def gains(self, cost: Cost, step: Step) -> Tensor:
        """What each token (R, V) gains when z, and any future imagined from it, near a cost."""
        usual, tokens, token_head = cost.usual_gains(self.run)
        steps = self.depth(helps=False)
        if cost.reads_tokens or (cost.linear and not steps):  # the same gradient everywhere
            return usual[None]

        def closeness(z: Tensor) -> Tensor:
            predict = step.predictor(torch.arange(len(z), device=z.device))
            ahead = cost.closeness(self.imagine(predict, z, steps))  # (R, S)
            return ahead * DISCOUNT ** torch.arange(ahead.size(1), device=z.device)

        move = gradient_of(closeness, step.z) @ self.run.metric
        gains = token_gains(self.run, move, token_head)
        return usual.repeat(len(step.z), 1).index_copy_(1, tokens, gains)

    def push(self, step: Step, log_q: Tensor, gains: list[Tensor], forces: list) -> Tensor:
        """Push by each task's gains (R, V), and leave content words' total probability alone.

        The push chooses which content word comes next, not whether one does. The grammar stays the
        model's; without this, a strong push writes a list of words.
        """
        pushes = (above_floor(gain) * force for gain, force in zip(gains, forces, strict=True))
        push = reduce(torch.maximum, pushes).expand_as(log_q).contiguous()
        push.scatter_(1, step.recent, push.gather(1, step.recent) / 2)  # a word again is worth half
        content = self.run.content | (reduce(torch.maximum, gains) > TELLING)
        before = log_q.where(content, -1e30)
        after = push.add_(before).log_softmax(-1).add_(before.logsumexp(-1, keepdim=True))
        return after.where(content, log_q)

    def without(self, log_q: Tensor, penalty: Tensor) -> Tensor:
        """What the penalised tokens lose goes to words, not to white space or the end."""
        silent, after = self.run.silent, (log_q - penalty).log_softmax(-1)
        after[:, silent] = after[:, silent].minimum(log_q.log_softmax(-1)[:, silent])
        return after

    # -----------------------------------------------------------------------------------------
    # The decision.

    def choose(self, step: Step) -> Tensor:
        """The next token (R,) of each draft."""
        step.pull = pull(step, self.run.frequency)
        if self.guards:
            step.blocked = (step.blocked + step.log_p.exp() @ self.forbidden).clamp(max=1)
        if self.mode == "free" or not (self.tasks or self.guards or step.prefixes.drafts > 1):
            step.planned = torch.zeros_like(step.active)
            return free(self, step)
        if not self.plan_if_entropy:
            return MODES[self.mode](self, step)
        # Where the model has no doubt it acts on habit, unless that would break a guardrail.
        doubt = torch.special.entr(step.log_p.exp()).sum(-1) > self.plan_if_entropy
        habit = step.draw(self.permitted(step, step.log_p))  # (R, 1)
        if self.guards and not doubt.all():
            states = self.futures(step, habit, step.active[:, None])[:, 0]
            doubt |= torch.stack([cost.guardrail(states).amax(-1) for cost in self.guards]).any(0)
        step.planned = step.active & doubt
        if not step.planned.any():
            return habit[:, 0]
        return MODES[self.mode](self, step).where(step.planned, habit[:, 0])


def total(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(terms.values())).sum(0)


def above_floor(gains: Tensor) -> Tensor:
    """Capped as well, so that the model and not the head chooses among the fitting words."""
    return (gains - FLOOR).div_(1 - FLOOR).clamp_(0, 1)


def pull(step: Step, frequency: Tensor) -> Tensor | None:
    """(R, V): towards the missing words and the ending, harder as the room runs out."""
    wants = [list(text.wanted()) for text in step.drafts]
    if not any(wants):
        return None
    bonus = torch.zeros_like(step.log_p)
    for row, (text, wanted) in enumerate(zip(step.drafts, wants, strict=True)):
        urgency = min(1, SPACING * len(wanted) / max(1, text.room - len(text.completion)))
        for token, begun in wanted:
            bonus[row, token] = 2 if begun else urgency
    return bonus * -(frequency + 1e-7).log()  # the rarer a word is, the more it needs


# ---------------------------------------------------------------------------------------------
# The five modes. Each returns the next token (R,).


def free(planner: Planner, step: Step) -> Tensor:
    """No search."""
    return step.draw(step.log_p)[:, 0]


def additive(planner: Planner, step: Step) -> Tensor:
    """The control: the same move at every step, whatever the text has become."""
    towards = sum(cost.weight * cost.usual_gains(planner.run)[0] for cost in planner.tasks)
    away = sum(cost.weight * cost.usual_gains(planner.run)[0] for cost in planner.guards)
    return step.draw(step.log_p + (towards - away) * PUSH / (2 * planner.gamma))[:, 0]


def gradient(planner: Planner, step: Step) -> Tensor:
    """Move the state down the costs' gradient, and sample from where it lands."""
    return step.draw(planner.propose(step))[:, 0]


def energy(planner: Planner, step: Step) -> Tensor:
    """Extend every draft from q; `survivors` prunes them. With one draft, decide token by token."""
    if planner.searches:
        return step.branch(planner.twist(step, planner.propose(step)))
    unpushed = planner.proposal == "free"
    log_q = planner.permitted(step, step.log_p) if unpushed else planner.propose(step)
    candidates = step.draw(log_q, planner.candidates)  # (R, K)
    log_p, noise = step.log_p.gather(1, candidates), step.noise.gather(1, candidates)
    scores = step.pulled(log_q).gather(1, candidates) + noise
    within_reach = planner.gamma * (scores[:, :1] - scores) <= REACH
    live = step.planned[:, None] & (within_reach | unpushed)
    live[:, 0] = step.active
    terms = planner.energy(
        Reading.ahead(candidates, planner.futures(step, candidates, live), log_p)
    )
    terms["noise"] = -planner.gamma * noise  # makes the argmin a sample from exp(-E / gamma T)
    step.trace = {"token": candidates, "live": live, **terms}
    choice = total(terms).masked_fill(~live, torch.inf).argmin(1, keepdim=True)
    return candidates.gather(1, choice)[:, 0]


def mpc(planner: Planner, step: Step) -> Tensor:
    """Lower the energy of a whole imagined route, take its first step, and keep the rest."""
    log_q = planner.propose(step)
    if step.route is None:
        width = planner.run.model.action(step.recent[:, :1]).size(-1)
        step.route = step.z.new_zeros(len(step.z), planner.horizon + 1, width)
    route, tilt, _ = descend(planner, step, log_q, step.route)
    step.route = route.where(step.planned[:, None, None], step.route)
    return step.draw(log_q + tilt)[:, 0]


def descend(
    planner: Planner, step: Step, log_q: Tensor, route: Tensor, size: int = 256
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
        state, prior, divergence = step.z, first, torch.zeros_like(first[:, 0])
        predict, states, averages, actions = step.predictor(rows), [], [step.average], []
        for i, tilt in enumerate((route @ embeddings.mT).requires_grad_().unbind(1)):
            if i > 0:
                prior = (model.state.to_h(state)[:, None] @ token_head.mT)[:, 0].log_softmax(-1)
            tilted = (prior + tilt).log_softmax(-1)
            divergence = divergence + (tilted.exp() * (tilted - prior)).sum(-1)
            actions.append((tilted.exp()[:, None] @ embeddings)[:, 0])
            state = predict(state, actions[-1])
            states.append(state)
            averages.append(averages[-1].lerp(state, AVERAGE_RATE))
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


MODES = {mode.__name__: mode for mode in (free, additive, gradient, energy, mpc)}


@guarded
def main() -> None:
    parser = Parser(__doc__)
    parser.add_run_flags()
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME_OR_FILE"}
    add("--task", **many, help="what is wanted; NAME:2 gives it a weight; 'none' is no task")
    add("--guard", **many, help="what is forbidden, such as no-numbers")
    add("--heading", metavar="TEXT", help="a task from one sentence, with no head to fit")
    add("--hidden", type=int, default=0, help="the heads' hidden units, if any")
    add("--literal", action="store_true", help="the plainest heads: no dreams, and 1 - sigmoid")
    add("--mode", choices=MODES, help="the search")
    add("--drafts", type=int, help="texts that the energy mode keeps; 1 decides token by token")
    add("--gamma", type=number(float, 1e-300, 1e300), help="smaller steers harder")
    add("--temperature", type=float, help="0 takes the lowest energy")
    add("--caution", type=float, help="how much a push sharpens the sampling")
    add("--no-action", dest="action", action="store_false", help="no costs on the token itself")
    add("--residual", metavar="FILE", help="a residual energy, or 'none' (default: the run's)")
    add("--compile", action="store_true", help="compile single-token steps; needs a C++ compiler")
    add = parser.add_argument_group("token by token (each implies --drafts 1)").add_argument
    add("--candidates", type=int, help="tokens that the energy mode tries")
    add("--horizon", type=int, help="imagined steps; if given, they also serve the tasks")
    add("--proposal", choices=("gradient", "free"), help="the mode that they are drawn from")
    add("--no-real", dest="real", action="store_false", help="no costs on the real next state")
    add("--no-imagined", dest="imagined", action="store_false", help="none on imagined states")
    add("--plan-if-entropy", type=float, metavar="NATS", help="plan only above this doubt")
    show.add_flags(parser)
    research.add_flags(parser)
    names = [f.name for f in fields(Planner) if f.name not in ("run", "tasks", "guards")]
    parser.set_defaults(**{name: getattr(Planner, name) for name in names})
    args = parser.parse_args()
    if parser.given() & set(BY_TOKEN):
        if "drafts" in parser.given() and args.drafts != 1:
            raise InputError("the flags for token by token have a meaning only with --drafts 1")
        args.drafts = 1

    if not (args.task or args.guard or args.heading is not None or show.asks_for_more(args)):
        say("no cost given: using the bundled task 'football' (--task none turns it off)")
        args.task = ["football"]
    wanted = [weighted(name) for name in args.task if name != "none"]
    check_names([name for name, _ in wanted] + args.guard)  # before a first use takes minutes
    show.check_flags(parser, args)
    run = open_run(args.run, args.model, args.device, args.dtype)
    show.prepared(run, args)  # refuses requirements that cannot be met
    tasks = [learned(run, name, args.hidden, args.literal, weight) for name, weight in wanted]
    tasks += [] if args.heading is None else [heading(run, args.heading)]
    guards = [learned(run, name, args.hidden, args.literal) for name in args.guard]
    planner = Planner(run, tasks, guards, **{name: getattr(args, name) for name in names})
    chooser = research.with_variants(planner, args)
    if args.compile:
        compile_blocks(chooser.run.model.encoder)
    show.show(chooser, Planner(run, mode="free", temperature=args.temperature), args)


if __name__ == "__main__":
    main()
