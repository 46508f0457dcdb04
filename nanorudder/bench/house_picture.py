"""The picture of `bench.py house`: the routes that mpc imagines, and the one that it takes."""

import random
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import plan
from nanorudder.writing.planner import Planner
from runs import Limit
from wm import Prefixes

MOVES = (0, 3, 6)  # after which the imagined routes are drawn


class Watched(plan.Drafts):
    """Keeps the tokens that the predictor is asked about, at each step of each route."""

    asked: list[Tensor]

    def read_logits(self) -> None:
        super().read_logits()
        self.asked = []

    def imagine(self, z: Tensor, tokens: Tensor) -> Tensor:
        self.asked.append(tokens[0])
        return super().imagine(z, tokens)


def watch(planner: Planner, start: str) -> tuple[str, list[list[str]]]:
    """The text, and for each of its tokens the routes that were imagined after it."""
    run = planner.run
    prompt = plan.Prompt(run.encode(f"Start {start}"), Limit(run, 32, may_end=False), seed=0)
    prefixes = Prefixes(run.model, [prompt.tokens])
    drafts = Watched(planner, plan.choose_settings(planner), [prompt], prefixes)
    imagined = []
    for _ in plan.search(planner, drafts):
        routes = torch.stack(drafts.asked[1:], dim=1).tolist()  # the first are the next tokens
        imagined.append([run.tokenizer.decode(route) for route in routes])
    return run.tokenizer.decode(drafts.tokens[0]), imagined


def draw(house: Any, planner: Planner, start: str, goal: str, path: Path) -> None:
    text, imagined = watch(planner, start)
    taken = house.judge(start, text, goal).rooms
    spots = {room: (column / 8, -line / 2) for room, (line, column) in house.places.items()}
    dice = random.Random(0)

    def line(axes: Any, rooms: list[str], spread: float = 0, **style: Any) -> None:
        dx, dy = dice.gauss(0, spread), dice.gauss(0, spread)  # or equal routes would hide
        points = [(spots[room][0] + dx, spots[room][1] + dy) for room in rooms]
        axes.plot(*zip(*points, strict=True), **style)

    figure = Figure(figsize=(12, 4.2), dpi=80, layout="constrained")
    for axes, moves in zip(figure.subplots(1, len(MOVES)), MOVES, strict=True):
        so_far = taken[: moves + 1]
        for room, doors in house.doors.items():
            for other in doors.values():
                line(axes, [room, other], color="0.85", linewidth=14, zorder=0)
            colour = "gold" if room == goal else "lightblue" if room == so_far[-1] else "white"
            box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "0.6"}
            axes.text(*spots[room], room, ha="center", va="center", bbox=box, fontsize=10)
        for route in imagined[2 * (len(so_far) - 1)]:
            rooms = [word for word in route.split() if word in spots]
            line(axes, [so_far[-1], *rooms], 0.05, color="darkorange", alpha=0.12, zorder=1)
        line(axes, taken, color="tab:blue", linestyle=":", linewidth=2, zorder=2)
        line(axes, so_far, color="tab:blue", linewidth=4, zorder=2)
        axes.set_title(f"after {len(so_far) - 1} moves")
        axes.margins(0.12)
        axes.axis("off")
    figure.suptitle(
        f"From the {start} to the {goal}. Orange: imagined routes. Blue: the one taken."
    )
    figure.savefig(path)
