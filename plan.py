"""Write text by minimising an energy.

    E(a) = task(z) + guardrails(z) + action costs(a) + gamma * (-log p(a))

z ranges over the states that follow the token a: the real next one, and those that the predictor
imagines after it. A smaller gamma steers harder. Five modes search for a token of low energy. All
sample with the same noise, so with no cost they write the same text.

    python plan.py --mode energy --gamma 0.1
    python plan.py --model HuggingFaceTB/SmolLM2-135M --task football --prompt "Yesterday we"
    python plan.py --task economy --guard no-numbers --prompt "Prices rose by"
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from console import Parser, guarded, number, say
from continuation import Step
from costs import COMMON, Cost, check_names, heading, learned, lift
from route import descend
from runs import Run
from show import add_text_flags, show
from train import open_run

# Shapes: B texts, K candidates, S states along a future, C state width, V vocabulary.

PUSH = 1.1  # what a task's favourite tokens gain in log p, times gamma, while the task is far away
LIFT_FLOOR = 0.3  # smaller lifts are mostly the examples' style, and cost fluency for nothing
TELLING = 0.6  # a lift that marks even a common token as a word of the subject
DISCOUNT = 0.25  # on each imagined step's gradient, which is much noisier than the real state's
CHECK = 0.3  # weight of a task on future states, once the push has counted it; more adds noise
REACH = 0.12  # how far a candidate's energy may trail the leader's, and still be worth trying
VETO = 3.0  # weight of a guardrail on the token itself: enough to overrule any task
REPEAT = 0.2  # cost of a repetition: more stops loops sooner, and raises perplexity
MEMORY = 64  # tokens over which repetition counts
SHORTLIST = 256  # tokens that imagined actions are made of


@dataclass
class Planner:
    run: Run
    tasks: list[Cost] = field(default_factory=list)
    guards: list[Cost] = field(default_factory=list)
    mode: str = "energy"
    gamma: float = 0.1
    temperature: float = 0.8
    horizon: int = 3
    candidates: int = 8
    proposal: str = "gradient"  # or "free": where the energy mode's candidates come from
    real: bool = True  # costs on the real next state,
    imagined: bool = True  # on imagined states,
    action: bool = True  # and on the token itself
    plan_if_entropy: float = 0.0
    caution: float = 0.6  # how much a full push sharpens the sampling

    def __post_init__(self) -> None:
        self.gamma = min(max(self.gamma, 1e-5), 1e9)  # past these, float32 loses the smaller term

    # -----------------------------------------------------------------------------------------
    # The energy.

    def energy(self, states: Tensor, log_p: Tensor) -> dict[str, Tensor]:
        """The terms of E, for futures (..., S, C) whose actions have log-probability (...)."""
        task, guardrail = torch.zeros_like(log_p), torch.zeros_like(log_p)
        weight = 1 if self.proposal == "free" else CHECK
        if states.size(-2):  # there are none when real and imagined states are both off
            for cost in self.tasks:
                task = task + weight * cost.task(states).mean(-1)
            for cost in self.guards:  # a mean would dilute a guardrail that one state breaks
                guardrail = guardrail + cost.guardrail(states).amax(-1)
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
    def silent(self) -> Tensor:
        """The tokens that write nothing visible: white space, and the end of the text."""
        tokens, decode = range(self.run.model.config.vocab), self.run.tokenizer.decode
        return torch.tensor([t for t in tokens if not decode([t]).strip()], device=self.run.device)

    def permitted(self, step: Step) -> Tensor:
        """log p (B, V) less the action costs: forbidden tokens and, under a task, repetition."""
        log_p = step.log_p
        if self.guards:
            log_p = (log_p - self.forbidden / self.gamma).log_softmax(-1)
            # What the forbidden tokens lose goes to words: falling silent is no way to obey.
            log_p[:, self.silent] = log_p[:, self.silent].minimum(step.log_p[:, self.silent])
        if self.tasks and self.proposal != "free":
            log_p = log_p - repetition(step).mul_(REPEAT / self.gamma)
        return log_p

    def review(self, predicted: Tensor, real: Tensor, log_p: Tensor) -> dict[str, Tensor]:
        """For the record: the energy that was expected of a token, and the cost that it had."""
        expected = total(self.energy(self.imagine(predicted), log_p))
        return {"predicted_energy": expected, "cost": self.cost(real[:, None])}

    # -----------------------------------------------------------------------------------------
    # Imagination.

    @cached_property
    def shortlist(self) -> tuple[Tensor, Tensor]:
        """The token head's rows, and the embeddings, of the commonest tokens."""
        tokens = self.run.frequency.argsort(descending=True)[:SHORTLIST]
        return self.run.model.encoder.token_head[tokens], self.run.model.action(tokens)

    def imagine(self, z: Tensor) -> Tensor:
        """z and the `horizon` states after it (..., S, C). Each action is the expected token."""
        model, (token_head, embeddings) = self.run.model, self.shortlist
        states = [z]
        for _ in range(self.horizon if self.imagined else 0):
            chances = F.linear(model.state.to_h(states[-1]), token_head).softmax(-1)
            states.append(model.predictor(states[-1], chances.detach() @ embeddings))
        return torch.stack(states, dim=-2)

    def futures(self, step: Step, candidates: Tensor, live: Tensor) -> Tensor:
        """The states (B, K, S, C) that follow the `live` candidates (B, K)."""
        model = self.run.model
        if self.real:
            return self.imagine(model.state(step.draft.peek(candidates, live)))
        z = step.z[:, None].expand(*candidates.shape, -1)
        states = self.imagine(model.predictor(z, model.action(candidates)))
        return states if self.imagined else states[:, :, :0]

    # -----------------------------------------------------------------------------------------
    # The push.

    def lifts(self, cost: Cost, z: Tensor) -> Tensor:
        """The tokens (B, V) that gain when z, and the future imagined from it, move to a cost."""
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            closeness = cost.closeness(self.imagine(z))  # (B, S)
            weights = DISCOUNT ** torch.arange(closeness.size(1), device=z.device)
            slope = torch.autograd.grad((closeness @ weights).sum(), z)[0]
        return lift(self.run, slope @ self.run.metric)

    @cached_property
    def constant_push(self) -> Tensor:
        """Logits (V,) from one fixed move: towards each task, and away from each guardrail."""
        centre, direct = self.run.model.state.z_mean[None], replace(self, horizon=0)
        towards = [direct.lifts(cost, centre) for cost in self.tasks]
        away = [-direct.lifts(cost, centre) for cost in self.guards]
        return torch.cat(towards + away).sum(0) * PUSH / (2 * self.gamma)

    def pushed(self, step: Step, log_p: Tensor) -> Tensor:
        """log q (B, V): the token head reads a state moved down the costs' gradient.

        The loop is closed: each move is as long as its cost is high, and vanishes with it.
        """
        push, farthest = torch.zeros_like(log_p), torch.zeros_like(log_p[:, :1])
        content = (self.run.frequency < COMMON).repeat(len(log_p), 1)
        for cost in self.tasks:
            lifts = self.lifts(cost, step.z)
            if self.action and cost.actions is not None:
                lifts = lifts.maximum((lifts + cost.actions) / 2)
            content |= lifts > TELLING
            # No text is wholly about several things, so each of several tasks is done sooner.
            progress = (1 - cost.task(step.gist)) * len(self.tasks) ** 0.75
            distance = (1 - progress).clamp(0, 1)[:, None]
            push = push.maximum(above_floor(lifts).mul_(distance))
            farthest = farthest.maximum(distance)
        recent = step.recent(MEMORY)
        push.scatter_(1, recent, push.gather(1, recent) / 2)  # a word again is half the progress
        for cost in self.guards:
            lifts = self.lifts(cost, step.z)
            content |= lifts > TELLING
            distance = cost.guardrail(step.gist).clamp(max=1)[:, None]
            push -= above_floor(lifts).mul_(distance)
            farthest = farthest.maximum(distance)
        content[:, self.run.tokenizer.eos] = False
        log_q = tilt_within(content, log_p, push.mul_(PUSH / self.gamma))
        # A push brings unlikely tokens into play, so implausibility counts for more while it lasts.
        log_q *= 1 + self.caution * farthest * min(1, Planner.gamma / self.gamma)
        return log_q.where(step.planned[:, None], log_p)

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
        habit = step.draw(self.permitted(step))  # (B, 1)
        if self.guards and not doubt.all():
            states = self.futures(step, habit, step.active[:, None])
            doubt |= self.energy(states, step.log_p.gather(1, habit))["guardrail"][:, 0] > 0
        step.planned = step.active & doubt
        if not step.planned.any():
            return habit[:, 0]
        return MODES[self.mode](self, step).where(step.planned, habit[:, 0])


def repetition(step: Step) -> Tensor:
    """How often each token (B, V) would repeat a trigram, or a bigram past its second use."""
    recent = step.recent(MEMORY)
    bigram = (recent[:, 1:-1] == recent[:, -1:]) & (recent[:, 2:] != step.texts[0].tokenizer.eos)
    trigram = bigram & (recent[:, :-2] == recent[:, -2:-1])
    uses = torch.zeros_like(step.log_p).scatter_add_(1, recent[:, 2:], bigram.float())
    return uses.sub_(1).clamp_(min=0).scatter_add_(1, recent[:, 2:], trigram.float())


def above_floor(lifts: Tensor) -> Tensor:
    """Capped as well, so that the model and not the head chooses among the fitting words."""
    return lifts.sub_(LIFT_FLOOR).div_(1 - LIFT_FLOOR).clamp_(0, 1)


def tilt_within(content: Tensor, log_p: Tensor, push: Tensor) -> Tensor:
    """Push among the content tokens, and leave their total probability as it was.

    The push chooses which content word comes next, not whether one does. The grammar stays the
    model's; without this, a strong push writes a list of words.
    """
    before = log_p.masked_fill(~content, -1e30)
    after = before + push
    after += before.logsumexp(-1, keepdim=True) - after.logsumexp(-1, keepdim=True)
    return after.where(content, log_p)


def total(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(terms.values())).sum(0)


# ---------------------------------------------------------------------------------------------
# The five modes. Each returns the next token (B,).


def free(planner: Planner, step: Step) -> Tensor:
    """No search."""
    return step.draw(step.log_p)[:, 0]


def additive(planner: Planner, step: Step) -> Tensor:
    """The control: the same move at every step, whatever the text has become."""
    return step.draw(step.log_p + planner.constant_push)[:, 0]


def gradient(planner: Planner, step: Step) -> Tensor:
    """Move the state down the costs' gradient, and sample from where it lands."""
    return step.draw(planner.pushed(step, planner.permitted(step)))[:, 0]


def energy(planner: Planner, step: Step) -> Tensor:
    """Draw candidates, look at where each leads, and take the one with the lowest energy."""
    permitted = planner.permitted(step)
    # Reranking the likeliest tokens cannot steer: the topic's words are not among them.
    log_q = permitted if planner.proposal == "free" else planner.pushed(step, permitted)
    candidates = step.draw(log_q, planner.candidates)  # (B, K)
    log_p, log_q, noise = (x.gather(1, candidates) for x in (step.log_p, log_q, step.noise))
    behind = planner.gamma * ((log_q + noise)[:, :1] - (log_q + noise))
    must_try_all = bool(planner.guards) or planner.proposal == "free"
    live = step.planned[:, None] & ((behind <= REACH) | must_try_all)
    live[:, 0] = step.active
    terms = planner.energy(planner.futures(step, candidates, live), log_p)
    # The push is an action cost as well. If it were left out here, log p would undo it.
    terms["action"] = planner.gamma * (log_p - log_q)
    terms["noise"] = (
        -planner.gamma * noise
    )  # with it, the argmin is a sample from exp(-E / gamma T)
    step.trace = {"token": candidates, "live": live, **terms}
    choice = total(terms).masked_fill(~live, torch.inf).argmin(1, keepdim=True)
    return candidates.gather(1, choice)[:, 0]


def mpc(planner: Planner, step: Step) -> Tensor:
    """Lower the energy of a whole imagined route, take its first step, and keep the rest."""
    log_q = planner.pushed(step, planner.permitted(step))
    if step.route is None:
        step.route = step.z.new_zeros(len(step.z), planner.horizon + 1, step.z.size(1))
    route, tilt, _ = descend(planner.run, step.z, log_q, step.route, planner.cost, planner.gamma)
    step.route = torch.where(step.planned[:, None, None], route, step.route)
    return step.draw(log_q + tilt)[:, 0]


MODES = {"free": free, "additive": additive, "gradient": gradient, "energy": energy, "mpc": mpc}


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
    add_text_flags(parser)
    settings = [f.name for f in fields(Planner) if f.name not in ("run", "tasks", "guards")]
    parser.set_defaults(**{name: getattr(Planner, name) for name in settings})
    args = parser.parse_args()

    if not (args.task or args.guard or args.heading is not None):
        say("no cost given: using the bundled task 'football' (--task none turns it off)")
        args.task = ["football"]
    wanted = [name for name in args.task if name != "none"]
    check_names(wanted + args.guard)  # before a first use spends minutes on the run
    run = open_run(args.run, args.model, args.device)
    tasks = [learned(run, name, args.hidden, args.literal) for name in wanted]
    guards = [learned(run, name, args.hidden, args.literal) for name in args.guard]
    if args.heading is not None:
        tasks.append(heading(run, args.heading))
    planner = Planner(run, tasks, guards, **{name: getattr(args, name) for name in settings})
    show(planner, Planner(run, mode="free", temperature=args.temperature), args)


if __name__ == "__main__":
    main()
