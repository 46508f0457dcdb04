"""One text while it is written: how far it has come, and the result that the caller gets."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import console
from nanorudder.limits.layer import Layer, find
from nanorudder.limits.stops import Stops
from nanorudder.writing.alarms import RING, Figures, figures_of
from nanorudder.writing.planner import Cost, Planner
from nanorudder.writing.requests import Request
from wm import surprise


@dataclass
class Continuation:
    """What was written after one prompt, and what the planner thought on the way."""

    prompt: str
    text: str = ""  # until it is done, the part that cannot be taken back
    token_ids: list[int] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list, repr=False)  # each token's figures
    seconds: float = 0.0
    satisfied: bool = True
    energy: dict[str, float] = field(default_factory=dict)  # the finished text's terms
    guarded: Figures = field(default_factory=dict)  # how near each guardrail came
    finish_reason: str = "length"
    done: bool = False

    @property
    def planned_fraction(self) -> float:
        return self.mean("planned")

    @property
    def surprise(self) -> float:
        return self.mean("surprise")

    @property
    def predicted_energy(self) -> float:
        return self.mean("predicted_energy")

    @property
    def rang(self) -> list[str]:
        return [name for name, figure in self.guarded.items() if figure > RING]

    def mean(self, figure: str) -> float:
        return sum(step[figure] for step in self.steps) / max(1, len(self.steps))

    def record(self) -> dict[str, Any]:
        """One line of `plan.py --json`."""
        names = ["prompt", "text", "token_ids", "seconds", "planned_fraction", "surprise"]
        names += ["predicted_energy", "satisfied", "energy", "guarded", "finish_reason"]
        return {name: getattr(self, name) for name in names}


def labelled(planner: Planner, values: list[float]) -> dict[str, float]:
    """The values of the planner's terms, by name. Terms that share a name are added up."""
    found: dict[str, float] = {}
    for term, value in zip([*planner.terms, *planner.draft_terms], values, strict=False):
        function = getattr(term, "func", term)  # a functools.partial is called after its function
        name = getattr(term, "__name__", getattr(function, "__name__", type(term).__name__))
        found[name] = found.get(name, 0.0) + value
    return found


class Moment(NamedTuple):
    """One token of a draft."""

    token: int
    planned: bool
    log_p: Tensor
    before: Tensor  # (C,) the state z
    after: Tensor
    levels: Tensor  # of each guardrail: above 1, it rings
    features: Tensor  # (1, C + 3) for the residual energy; (0, C + 3) if there is none


class Track(NamedTuple):
    """A draft so far. Like a limit it never changes, so to go back is to keep an earlier one."""

    limit: Layer
    moments: tuple[Moment, ...] = ()
    near: Tensor | None = None  # each guardrail's moving average

    @property
    def tokens(self) -> list[int]:
        return [moment.token for moment in self.moments]

    @property
    def heard(self) -> int:
        """How many of its tokens can ring. Those that may be part of a stop string cannot."""
        stops = find(self.limit, Stops)
        return stops.settled_tokens if stops else len(self.moments)

    def figures(self, guards: list[Cost], first: int = 0) -> list[Figures]:
        """The guardrails' figures at each token from the `first` on."""
        levels = [moment.levels for moment in self.moments[first:]]
        rows = torch.stack(levels).tolist() if levels and guards else [[] for _ in levels]
        heard = self.heard
        silent = [0.0] * len(guards)
        return [figures_of(guards, x if i < heard else silent) for i, x in enumerate(rows, first)]


@dataclass(eq=False)
class Job:
    request: Request
    result: Continuation
    guards: list[Cost]  # those that can ring
    replies: dict[str, str]  # for the guardrails that replace the text when they ring
    opening: list[int]  # what the model reads first
    healed: str  # what was taken off the end of the prompt
    start: Layer  # the limit before the first token
    track: Track  # what is sure so far: the next search goes on from here
    alarm: str = ""  # what has just rung,
    given_up: Track | None = None  # the draft that it cost,
    doomed: dict[int, float] = field(default_factory=dict)  # and the tokens that led to it
    closeness: list[float] = field(default_factory=list)  # to each task, on average
    fault: str = ""  # why the text is not as it was asked for

    @property
    def reply(self) -> str | None:
        return next((self.replies[name] for name in self.result.rang if name in self.replies), None)

    @property
    def over(self) -> bool:
        return self.reply is not None or self.track.limit.done

    def hear(self, figures: Figures) -> None:
        for name, figure in figures.items():
            self.result.guarded[name] = max(figure, self.result.guarded.get(name, 0.0))

    def settle(self, text: str) -> None:
        """This much can be streamed, unless a reply may still take the place of it all."""
        if self.replies.keys() <= {"only"} and len(text) > len(self.result.text):
            self.result.text = text

    def finish(self, planner: Planner) -> None:
        result, limit = self.result, self.track.limit
        result.done = True
        if self.reply is not None:
            result.text = self.reply
            result.finish_reason = "content_filter"
            result.satisfied = not (self.request.requires or self.request.grammar)
            return
        result.text = limit.text
        result.token_ids = self.track.tokens
        result.satisfied = limit.satisfied
        result.finish_reason = "stop" if limit.stopped else "length"
        if self.track.moments:
            result.steps = figures_along(planner, self.track.moments)
            for step, figures in zip(result.steps, self.track.figures(self.guards), strict=True):
                step |= {f"guarded {name}": figure for name, figure in figures.items()}
            z = torch.stack([moment.after for moment in self.track.moments])
            self.closeness = [task.closeness(z).mean().item() for task in planner.tasks]


def figures_along(planner: Planner, moments: tuple[Moment, ...]) -> list[dict[str, Any]]:
    """For each token: what the world model expected of it, and what came of it."""
    run = planner.run
    z = torch.stack([moments[0].before, *(moment.after for moment in moments)])
    predicted = z[:-1]
    if planner.imagined:
        tokens = torch.tensor([[0, *(moment.token for moment in moments)]], device=run.device)
        with console.seeded(0, run.device):  # a variant's predictor may draw noise
            predicted = next(run.model.rollouts(z[None], tokens, run.tokenizer.eos, 1))[0][0]

    def cost(states: Tensor) -> list[float]:
        costs = [c.weight * c.task(states) for c in planner.tasks if c.reads_states]
        costs += [c.weight * c.guardrail(states) for c in planner.guards]
        return sum(costs, 0 * states[:, 0]).tolist()

    columns = cost(predicted), cost(z[1:]), surprise(predicted, z[1:]).tolist()
    log_ps = torch.stack([moment.log_p for moment in moments]).tolist()
    return [
        {
            "planned": moment.planned,
            "predicted_energy": expected - planner.gamma * log_p,
            "cost": real,
            "surprise": surprised,
        }
        for moment, expected, real, surprised, log_p in zip(moments, *columns, log_ps, strict=True)
    ]
