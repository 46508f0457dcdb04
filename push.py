"""The action costs, which turn the model's p into the proposal q that candidates are drawn from.

    log q(a) = log p(a) - (veto(a) + repetition(a) - push(a)) / gamma

Reranking the likeliest tokens cannot steer, because a topic's words are not among them. So the
state is moved down the costs' gradient, and the token head says which tokens gain by the move:
their lifts. The loop is closed: each move is as long as its cost is high, and vanishes with it.

Shapes: B texts, N of them planned, S states along a future, C state width, V vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from continuation import Step
from costs import COMMON, Cost, lift
from decode import worth_computing
from products import packed
from runs import Run

if TYPE_CHECKING:
    from plan import Planner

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
