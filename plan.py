"""Write text by minimising an energy.

    E(a) = task(z) + guardrails(z) + action costs(a) + gamma * (-log p(a))

z ranges over the states that follow the token a: the real next one, and those that the predictor
imagines after it. A smaller gamma steers harder. Five modes search for a token of low energy. All
sample with the same noise, so with no cost they write the same text.

    python plan.py --mode energy --gamma 0.1
    python plan.py --model HuggingFaceTB/SmolLM2-135M --task football --prompt "Yesterday we"
    python plan.py --task economy --guard no-numbers --prompt "Prices rose by"
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from costs import COMMON, Cost, check_names, heading, learned, lift
from nanorudder.cache import worth_computing
from nanorudder.cli import Parser, guarded, number, say
from nanorudder.fast import compile_for_one_row, packed, project
from nanorudder.runs import Run, open_run
from nanorudder.show import add_text_flags, show
from nanorudder.text import InputError
from nanorudder.writing import Step
from wm import Predict

# Shapes: B texts, K candidates, S states along a future, C state width, V vocabulary.

CHECK = 0.3  # weight of a cost on future states, once the push has counted it; more adds noise
REACH = 0.12  # how far a candidate's energy may trail the leader's, and still be worth trying
GUARDED_REACH = 0.3  # the same under a guardrail, which may well reject the leader
GAMMA = 0.1  # the default, at which the constants were chosen
PUSH = 1.4  # what a task's favourite tokens gain in log p, times gamma, while the task is far away
AWAY = 2.5  # what a guardrail's favourites lose at full alarm: more leaks less, and reads worse
LIFT_FLOOR = 0.3  # smaller lifts are mostly the examples' style, and cost fluency for nothing
TELLING = 0.6  # a lift that marks even a common token as a word of the subject
DISCOUNT = 0.25  # on each imagined step's gradient, which is much noisier than the real state's
VETO = 3.0  # weight of a guardrail on the token itself: enough to overrule any task
REPEAT = 0.2  # cost of a repetition: more stops loops sooner, and raises perplexity
MEMORY = 64  # tokens over which repetition counts
SHORTLIST = 4096  # tokens whose lift is worked out anew at each step; the rest keep their usual one
ITERATIONS = 2
ROUTE_TOKENS = 256


@dataclass
class Planner:
    run: Run
    tasks: list[Cost] = field(default_factory=list)
    guards: list[Cost] = field(default_factory=list)
    mode: str = "energy"
    gamma: float = GAMMA
    temperature: float = 0.8
    horizon: int = 3
    candidates: int = 8
    proposal: str = "gradient"  # or "free": where the energy mode's candidates come from
    real: bool = True  # costs on the real next state,
    imagined: bool = True  # on imagined states,
    action: bool = True  # and on the token itself
    plan_if_entropy: float = 0.0
    caution: float = 0.7  # how much a full push sharpens the sampling

    def __post_init__(self) -> None:
        self.gamma = min(max(self.gamma, 1e-5), 1e9)  # past these, float32 loses the smaller term
        self.guards = [replace(c, closeness=c.narrow or c.closeness) for c in self.guards]
        if not self.run.origin.get("imagines", True):
            if self.mode == "mpc" or not self.real:
                raise InputError(f"mpc and --no-real need a predictor; {self.run.folder} has none")
            self.imagined = False

    # -----------------------------------------------------------------------------------------
    # The energy.

    def energy(self, states: Tensor, log_p: Tensor) -> dict[str, Tensor]:
        """The terms of E, for futures (..., S, C) whose actions have log-probability (...)."""
        task, guardrail = torch.zeros_like(log_p), torch.zeros_like(log_p)
        if states.size(-2):  # there are none when real and imagined states are both off
            for cost in self.tasks:
                task = task + cost.task(states).mean(-1)
            for cost in self.guards:  # a mean would dilute a guardrail that one state breaks
                guardrail = guardrail + cost.guardrail(states).amax(-1)
        if self.proposal != "free":
            task, guardrail = CHECK * task, CHECK * guardrail
        return {"task": task, "guardrail": guardrail, "implausibility": -self.gamma * log_p}

    def cost(self, states: Tensor) -> Tensor:
        """Tasks and guardrails alone."""
        return total(self.energy(states, torch.zeros_like(states[..., 0, 0])))

    @cached_property
    def forbidden(self) -> Tensor:
        """The guardrails' cost (V,) of each token as an action."""
        costs = torch.zeros_like(self.run.frequency)
        for cost in self.guards:
            if self.action and cost.actions is not None:
                costs += VETO * above_floor(cost.actions.clone())
        return costs

    @cached_property
    def usual(self) -> dict[Cost, tuple[Tensor, Tensor, Tensor]]:
        return {cost: usual_lifts(self.run, cost) for cost in self.tasks + self.guards}

    def review(self, predicted: Tensor, real: Tensor, log_p: Tensor) -> dict[str, Tensor]:
        """For the record: the energy that was expected of a token, and the cost that it had."""
        expected = total(self.energy(predicted[:, None], log_p))
        return {"predicted_energy": expected, "cost": self.cost(real[:, None])}

    # -----------------------------------------------------------------------------------------
    # Imagination.

    def imagine(self, predict: Predict, z: Tensor) -> Tensor:
        """z (N, C) and the `horizon` states after it (N, S, C). Actions are expected tokens."""
        weight, bias, embeddings = self.run.commonest
        states = [z]
        for _ in range(self.horizon if self.imagined else 0):
            p = project(states[-1].detach(), weight, bias).softmax(-1)
            states.append(predict(states[-1], project(p, embeddings)))
        return torch.stack(states, dim=1)

    def futures(self, step: Step, candidates: Tensor, live: Tensor) -> Tensor:
        """The states (B, K, S, C) that follow the `live` candidates (B, K)."""
        model, K = self.run.model, candidates.size(1)
        # A candidate with no rival needs no future, unless a guardrail asks where it leads.
        picks = worth_computing(live if self.guards else live & live[:, 1:].any(1, keepdim=True))
        predict = step.foresight(picks // K)
        if self.real:
            z = model.state(step.prefixes.peek(candidates, live).flatten(0, 1)[picks])
        else:
            z = predict(step.z[picks // K], model.action(candidates.flatten()[picks]))
        found = self.imagine(predict, z)
        states = found.new_zeros(live.numel(), *found.shape[1:]).index_copy_(0, picks, found)
        return states.unflatten(0, live.shape)[:, :, : None if self.real or self.imagined else 0]

    # -----------------------------------------------------------------------------------------
    # The decision.

    def choose(self, step: Step) -> Tensor:
        """The next token (B,) of each text."""
        if self.mode == "free" or not (self.tasks or self.guards):
            step.planned = torch.zeros_like(step.active)
            return free(self, step)
        if not self.plan_if_entropy:
            return MODES[self.mode](self, step)
        # Where the model has no doubt it acts on habit, unless that would break a guardrail.
        doubt = torch.special.entr(step.log_p.exp()).sum(-1) > self.plan_if_entropy
        habit = step.draw(permitted(self, step))  # (B, 1)
        if self.guards and not doubt.all():
            states = self.futures(step, habit, step.active[:, None])
            doubt |= self.energy(states, step.log_p.gather(1, habit))["guardrail"][:, 0] > 0
        step.planned = step.active & doubt
        if not step.planned.any():
            return habit[:, 0]
        return MODES[self.mode](self, step).where(step.planned, habit[:, 0])


def total(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(terms.values())).sum(0)


# ---------------------------------------------------------------------------------------------
# The five modes. Each returns the next token (B,).


def free(planner: Planner, step: Step) -> Tensor:
    """No search."""
    return step.draw(step.log_p)[:, 0]


def additive(planner: Planner, step: Step) -> Tensor:
    """The control: the same move at every step, whatever the text has become."""
    towards = sum(planner.usual[cost][0] for cost in planner.tasks)
    away = sum(planner.usual[cost][0] for cost in planner.guards)
    return step.draw(step.log_p + (towards - away) * PUSH / (2 * planner.gamma))[:, 0]


def gradient(planner: Planner, step: Step) -> Tensor:
    """Move the state down the costs' gradient, and sample from where it lands."""
    return step.draw(pushed(planner, step))[:, 0]


def energy(planner: Planner, step: Step) -> Tensor:
    """Draw candidates, look at where each leads, and take the one with the lowest energy."""
    log_q = permitted(planner, step) if planner.proposal == "free" else pushed(planner, step)
    candidates = step.draw(log_q, planner.candidates)  # (B, K)
    log_p, log_q, noise = (x.gather(1, candidates) for x in (step.log_p, log_q, step.noise))
    behind = planner.gamma * ((log_q + noise)[:, :1] - (log_q + noise))
    within_reach = behind <= (GUARDED_REACH if planner.guards else REACH)
    live = step.planned[:, None] & (within_reach | (planner.proposal == "free"))
    live[:, 0] = step.active
    terms = planner.energy(planner.futures(step, candidates, live), log_p)
    # The push is an action cost as well. If it were left out here, log p would undo it.
    terms["action"] = planner.gamma * (log_p - log_q)
    terms["noise"] = -planner.gamma * noise  # makes the argmin a sample from exp(-E / gamma T)
    step.trace = {"token": candidates, "live": live, **terms}
    choice = total(terms).masked_fill(~live, torch.inf).argmin(1, keepdim=True)
    return candidates.gather(1, choice)[:, 0]


def mpc(planner: Planner, step: Step) -> Tensor:
    """Lower the energy of a whole imagined route, take its first step, and keep the rest."""
    log_q = pushed(planner, step)
    if step.route is None:
        step.route = step.z.new_zeros(len(step.z), planner.horizon + 1, step.z.size(1))
    rows = worth_computing(step.planned)
    start = (partial(step.foresight, rows), step.z[rows], log_q[rows], step.route[rows])
    route, tilt, _ = descend(planner.run, *start, planner.cost, planner.gamma)
    step.route = step.route.index_copy(0, rows, route).where(
        step.planned[:, None, None], step.route
    )
    return step.draw(log_q.index_add(0, rows, tilt))[:, 0]


MODES = {"free": free, "additive": additive, "gradient": gradient, "energy": energy, "mpc": mpc}


def permitted(planner: Planner, step: Step) -> Tensor:
    """log p (B, V) less the costs of forbidden tokens, and of repetition."""
    log_p = step.log_p
    if planner.guards:
        log_p = without(planner.run, log_p, planner.forbidden / planner.gamma)
    vetoes = any(cost.actions is not None for cost in planner.guards)
    if (planner.tasks or vetoes) and planner.proposal != "free":  # both breed loops
        log_p = log_p - repetition(step).mul_(REPEAT / planner.gamma)
    return log_p


def pushed(planner: Planner, step: Step) -> Tensor:
    """log q (B, V): the permitted tokens, pushed away from guardrails and towards tasks."""
    everywhere = permitted(planner, step)
    # No text is wholly about several things, so each of several tasks is done sooner.
    sooner = len(planner.tasks) ** 0.75
    distances = [(1 - sooner * (1 - c.task(step.gist))).clamp(0, 1) for c in planner.tasks]
    alarms = [cost.alarm(step.gist) for cost in planner.guards]
    strength = torch.stack(distances + [alarm / 2 for alarm in alarms]).amax(0)  # (B,)
    rows = worth_computing(step.planned & (strength > 0))
    if not len(rows):
        return everywhere

    log_q = everywhere[rows]  # (N, V)
    for cost, alarm in zip(planner.guards, alarms, strict=True):
        away = lifts_now(planner, cost, step, rows).clamp_(min=0).mul_(alarm[rows, None])
        log_q = without(planner.run, log_q, away.mul_(AWAY / planner.gamma))
    push, content = torch.zeros_like(log_q), planner.run.frequency < COMMON
    for cost, distance in zip(planner.tasks, distances, strict=True):
        lifts = lifts_now(planner, cost, step, rows)
        if planner.action and cost.actions is not None:
            lifts = lifts.maximum((lifts + cost.actions) / 2)
        content = content | (lifts > TELLING)
        push = push.maximum(above_floor(lifts).mul_(distance[rows, None]))
    if planner.tasks:
        recent = step.recent(MEMORY)[rows]
        push.scatter_(1, recent, push.gather(1, recent) / 2)  # a word again is half the progress
        content[:, planner.run.tokenizer.eos] = False
        log_q = tilt_within(content, log_q, push.mul_(PUSH / planner.gamma))
    # A push brings unlikely tokens into play, so implausibility counts for more while it lasts.
    log_q *= 1 + planner.caution * strength[rows, None] * min(1, GAMMA / planner.gamma)
    return everywhere.index_copy(0, rows, log_q).where(step.planned[:, None], everywhere)


def usual_lifts(run: Run, cost: Cost) -> tuple[Tensor, Tensor, Tensor]:
    """A cost's lifts (V,) on ordinary text, their top tokens, and those rows of the token head."""
    lifts = lift(run, usual_slope(run, cost) @ run.metric)[0]
    tokens = lifts.topk(min(SHORTLIST, len(lifts))).indices
    return lifts, tokens, packed(run.model.encoder.token_head[tokens].float())


def usual_slope(run: Run, cost: Cost) -> Tensor:
    """(1, C): the direction in which a cost's closeness rises on ordinary text."""
    ordinary = run.model.state(run.background[None, :: len(run.background) // 32 + 1])
    return slope(cost.closeness, ordinary).mean(1)


def lifts_now(planner: Planner, cost: Cost, step: Step, rows: Tensor) -> Tensor:
    """The tokens (N, V) that gain when z, and the future imagined from it, move towards a cost."""

    def closeness(z: Tensor) -> Tensor:
        ahead = cost.closeness(planner.imagine(step.foresight(rows), z))  # (N, S)
        return ahead * DISCOUNT ** torch.arange(ahead.size(1), device=z.device)

    usual, tokens, token_head = planner.usual[cost]
    lifts = lift(planner.run, slope(closeness, step.z[rows]) @ planner.run.metric, token_head)
    return usual.repeat(len(rows), 1).index_copy_(1, tokens, lifts)


@torch.enable_grad()
def slope(function: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    z = z.detach().requires_grad_()
    return torch.autograd.grad(function(z).sum(), z)[0]


def above_floor(lifts: Tensor) -> Tensor:
    """Capped as well, so that the model and not the head chooses among the fitting words."""
    return lifts.sub_(LIFT_FLOOR).div_(1 - LIFT_FLOOR).clamp_(0, 1)


def without(run: Run, log_p: Tensor, penalty: Tensor) -> Tensor:
    """What the penalised tokens lose goes to words: falling silent is no way to obey."""
    after = (log_p - penalty).log_softmax(-1)
    after[:, run.silent] = after[:, run.silent].minimum(log_p[:, run.silent])
    return after


def tilt_within(content: Tensor, log_p: Tensor, push: Tensor) -> Tensor:
    """Push among the content tokens, and leave their total probability as it was.

    The push chooses which content word comes next, not whether one does. The grammar stays the
    model's; without this, a strong push writes a list of words.
    """
    before = log_p.masked_fill(~content, -1e30)
    after = before + push
    after += before.logsumexp(-1, keepdim=True) - after.logsumexp(-1, keepdim=True)
    return after.where(content, log_p)


def repetition(step: Step) -> Tensor:
    """How often each token (B, V) would repeat a trigram, or a bigram past its second use."""
    recent = step.recent(MEMORY)
    bigram = (recent[:, 1:-1] == recent[:, -1:]) & (recent[:, 2:] != step.texts[0].tokenizer.eos)
    trigram = bigram & (recent[:, :-2] == recent[:, -2:-1])
    uses = torch.zeros_like(step.log_p).scatter_add_(1, recent[:, 2:], bigram.float())
    return uses.sub_(1).clamp_(min=0).scatter_add_(1, recent[:, 2:], trigram.float())


def descend(
    run: Run,
    imaginer: Callable[[], Predict],
    z: Tensor,
    log_q: Tensor,
    route: Tensor,
    cost: Callable[[Tensor], Tensor],
    gamma: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Improve a route (B, S, C) from state z (B, C), whose first step has the prior log_q (B, V).

    Returns the route, what it adds to the first step's logits (B, V), and its energy (B,) at the
    start and after each iteration.
    """
    model = run.model
    size = min(ROUTE_TOKENS, model.config.vocab)
    tokens = (log_q.exp() + run.frequency).topk(size).indices  # likely now, or at any time
    embeddings = model.action(tokens)  # (B, N, C)
    token_head = model.encoder.token_head[tokens].float()
    first = log_q.gather(1, tokens).log_softmax(-1)

    @torch.enable_grad()
    def follow(route: Tensor) -> tuple[Tensor, Tensor]:
        """A route's energy, and the way to the stationary route."""
        state, prior, divergence = z, first, torch.zeros_like(z[:, 0])
        predict, states, actions = imaginer(), [], []
        for tilt in (route @ embeddings.mT).requires_grad_().unbind(1):
            tilted = (prior + tilt).log_softmax(-1)
            divergence = divergence + (tilted.exp() * (tilted - prior)).sum(-1)
            actions.append((tilted.exp()[:, None] @ embeddings)[:, 0])
            state = predict(state, actions[-1])
            states.append(state)
            prior = (model.state.to_h(state)[:, None] @ token_head.mT)[:, 0].log_softmax(-1)
        costs = cost(torch.stack(states, dim=1))
        slopes = torch.stack(torch.autograd.grad(costs.sum(), actions), dim=1)
        return (costs + gamma * divergence).detach(), -slopes / gamma - route

    energy, direction = follow(route)
    energies, rate = [energy], torch.full_like(route[:, :1, :1], 0.7)
    for _ in range(ITERATIONS):
        trial = route + rate * direction
        energy, trial_direction = follow(trial)
        better = (energy < energies[-1])[:, None, None]
        route, direction = trial.where(better, route), trial_direction.where(better, direction)
        rate = rate.where(better, rate / 3)
        energies.append(energy.where(better[:, 0, 0], energies[-1]))
    tilt = (route[:, :1] @ embeddings.mT)[:, 0]
    tilt -= (tilt * first.exp()).sum(-1, keepdim=True)  # level with the tokens off the shortlist
    return route, torch.zeros_like(log_q).scatter_(1, tokens, tilt), torch.stack(energies, dim=1)


@guarded
def main() -> None:
    parser = Parser(__doc__)
    parser.add_run_flags()
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME_OR_FILE"}
    add("--task", **many, help="what is wanted; with no cost given, football; or 'none'")
    add("--guard", **many, help="what is forbidden, such as no-numbers")
    add("--heading", metavar="TEXT", help="a task from one sentence, with no head to fit")
    add("--hidden", type=number(int, 0, 4096), default=0, help="the heads' hidden units, if any")
    add("--literal", action="store_true", help="the source's heads: no dreams, and 1 - sigmoid")
    add("--mode", choices=MODES, help="the search")
    add("--gamma", type=number(float, 1e-300, 1e300), help="smaller steers harder")
    add("--temperature", type=number(float), help="0 takes the lowest energy")
    add("--horizon", type=number(int, 0, 64), help="imagined steps after each candidate")
    add("--candidates", type=number(int, 1, 256), help="tokens that the energy mode tries")
    add("--proposal", choices=("gradient", "free"), help="the mode that they are drawn from")
    add("--no-real", dest="real", action="store_false", help="no costs on the real next state")
    add("--no-imagined", dest="imagined", action="store_false", help="none on imagined states")
    add("--no-action", dest="action", action="store_false", help="none on the token itself")
    add("--plan-if-entropy", type=number(float), metavar="NATS", help="plan only above this doubt")
    add("--caution", type=number(float, 0, 100), help="how much a push sharpens the sampling")
    add("--subgoal", action="store_true", help="follow level 2's plan (a run with --level2)")
    add("--rudder", action="store_true", help="head for the tasks (a run with --rudder)")
    add("--compile", action="store_true", help="slower to start, then faster; needs a C++ compiler")
    add_text_flags(parser)
    settings = [f.name for f in fields(Planner) if f.name not in ("run", "tasks", "guards")]
    parser.set_defaults(**{name: getattr(Planner, name) for name in settings})
    args = parser.parse_args()
    from nanorudder.research.rudder import with_rudder
    from nanorudder.research.subgoals import Subgoals

    if not (args.task or args.guard or args.heading is not None):
        say("no cost given: using the bundled task 'football' (--task none turns it off)")
        args.task = ["football"]
    wanted = [name for name in args.task if name != "none"]
    check_names(wanted + args.guard)  # before a first use spends minutes on the run
    run = open_run(args.run, args.model, args.device, args.dtype)
    tasks = [learned(run, name, args.hidden, args.literal) for name in wanted]
    guards = [learned(run, name, args.hidden, args.literal) for name in args.guard]
    if args.heading is not None:
        tasks.append(heading(run, args.heading))
    steered = with_rudder(run, tasks) if args.rudder else run
    if args.compile:
        compile_for_one_row(steered.model.encoder.blocks)
    planner = Planner(steered, tasks, guards, **{name: getattr(args, name) for name in settings})
    chooser = Subgoals(planner, tasks, planner.gamma) if args.subgoal else planner
    show(chooser, Planner(run, mode="free", temperature=args.temperature), args)


if __name__ == "__main__":
    main()
