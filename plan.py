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
from functools import cached_property, partial

import torch
from torch import Tensor

from console import Parser, guarded, number, say
from continuation import Step
from costs import Cost, check_names, heading, learned
from decode import worth_computing
from products import compile_for_one_row, project
from push import GAMMA, PUSH, VETO, above_floor, permitted, pushed, usual_lifts
from route import descend
from rudder import with_rudder
from runs import Run
from show import add_text_flags, show
from subgoals import Subgoals
from text import InputError
from train import open_run
from wm import Predict

# Shapes: B texts, K candidates, S states along a future, C state width, V vocabulary.

CHECK = 0.3  # weight of a cost on future states, once the push has counted it; more adds noise
REACH = 0.12  # how far a candidate's energy may trail the leader's, and still be worth trying
GUARDED_REACH = 0.3  # the same under a guardrail, which may well reject the leader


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
            z = model.state(step.draft.peek(candidates, live).flatten(0, 1)[picks])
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
