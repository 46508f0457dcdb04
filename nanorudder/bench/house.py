"""Does the planner plan? `python bench.py house` asks in a world with a known answer.

The run is trained on random walks through a house, and never sees the map. A task is three walks
that end in one corner room, and a trial starts four or more doors from there. The judge reads the
map, so it is exact. This needs only torch and numpy.
"""

import argparse
import importlib.util
import runpy
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import console
import disk
from costs import Cost, learned
from disk import DATA
from nanorudder.bench.cases import BENCH
from nanorudder.bench.controls import copying, token_only
from nanorudder.bench.figures import Record, markdown
from nanorudder.bench.judge_run import train_aside
from nanorudder.models.loading import load_run
from nanorudder.writing.generate import prepare, write
from nanorudder.writing.planner import Planner
from runs import Run

RECIPE = ["--wm", "1", "--sigreg-z", "--layers", "2", "--width", "64"]
MPC: dict[str, Any] = {"mode": "mpc", "horizon": 12}
TOKENS = 32  # which are 16 moves
FAR = 4  # doors between a trial's start and its goal, at least
PREPARE = runpy.run_path(str(DATA / "prepare.py"))  # the script that reads a map


class Walk(NamedTuple):
    rooms: list[str]  # that were really entered, up to the goal or the first false word
    true: bool  # whether no word was false before the goal


class House:
    def __init__(self, path: Path) -> None:
        self.drawing = disk.read_text(path)
        self.doors: dict[str, dict[str, str]] = PREPARE["doors_in"](self.drawing)
        self.places: dict[str, tuple[int, int]] = PREPARE["places_in"](self.drawing)
        rows = [line.replace("-", " ").split() for line in self.drawing.strip().splitlines()[::2]]
        self.corners = [rows[0][0], rows[0][-1], rows[-1][0], rows[-1][-1]]
        middle = rows[len(rows) // 2]
        self.centre = middle[len(middle) // 2]

    def examples(self, room: str) -> list[str]:
        """Three walks that end in a room."""
        ways_in = [
            f"Start {other} {way} {room}"
            for other, doors in self.doors.items()
            for way, beyond in doors.items()
            if beyond == room
        ]
        return [f"Start {room}", *ways_in[:2]]

    def forbidding(self, room: str) -> list[str]:
        """Counter-examples that differ only in the room tell the head to mean just that word."""
        others = [f"Start {other}" for other in self.doors if other != room]
        return [f"Start {room}", "---", *others]

    def far_from(self, goal: str) -> list[str]:
        near = {goal}
        for _ in range(FAR - 1):
            near |= {room for each in near for room in self.doors[each].values()}
        return [room for room in self.doors if room not in near]

    def judge(self, start: str, text: str, goal: str) -> Walk:
        rooms = [start]
        words = text.split()
        for way, named in zip(words[::2], words[1::2], strict=False):
            if rooms[-1] == goal:
                break
            if self.doors[rooms[-1]].get(way) != named:
                return Walk(rooms, False)
            rooms.append(named)
        return Walk(rooms, True)


def trained_in(house: House, folder: Path, flags: list[str]) -> Path:
    """The run of this house. It is trained if it is not there yet."""
    corpus = folder / "walks.jsonl"
    with disk.replacing(corpus) as file:
        file.write(PREPARE["walks"](house.drawing.encode()))
    train_aside([*RECIPE, "--data", str(corpus), *flags], folder)
    return folder


def trials(
    house: House, tasks: dict[str, Cost], run: Run, seed: int, most: int | None, **settings: Any
) -> list[Record]:
    """One record for each start that is far from each goal."""
    records: list[Record] = []
    for goal, task in tasks.items():
        starts = house.far_from(goal)[:most]
        planner = Planner(run, [task], **settings)
        prompts = [f"Start {room}" for room in starts]
        jobs = prepare(planner, prompts, TOKENS, seed=seed + len(records), ignore_eos=True)
        for _ in write(planner, jobs, warns=False):  # a control would warn that it misses its task
            pass
        for start, job in zip(starts, jobs, strict=True):
            rooms, true = house.judge(start, job.result.text, goal)
            record = {"goal": goal, "text": f"Start {start}{job.result.text}", "true": true}
            records.append(record | {"reached": goal in rooms, "centre": house.centre in rooms[1:]})
    return records


def house(args: argparse.Namespace) -> tuple[str, Record]:
    """Routes through a house, judged exactly, offline. It trains what it lacks."""
    if args.model:
        raise console.InputError("the house table trains its own run; it does not go with --model")
    path = args.data or (BENCH / "house-tune.txt" if args.tune else DATA / "house.txt")
    world = House(path)
    folder = args.out / f"house-{disk.digest(world.drawing)}"
    folder = Path(args.run) if args.run else trained_in(world, folder, ["--device", args.device])
    run = load_run(folder, args.device)
    tasks = {goal: learned(run, world.examples(goal)) for goal in world.corners}
    guard = learned(run, world.forbidding(world.centre))
    methods: dict[str, dict[str, Any]] = {
        "free": {"mode": "free"},
        "additive": {"mode": "additive"},
        "gradient": {"mode": "gradient"},
        "energy": {},
        "mpc": MPC,
        "energy, no floor": {"min_p": 0},
        "energy, no critic": {"discount": 0},
        "energy, a predictor that copies the state": {"run": copying(run)},
        "mpc, no critic": MPC | {"discount": 0},
        "mpc, a predictor that sees only the token": MPC | {"run": token_only(run)},
        "mpc, a guardrail on the centre": MPC | {"guards": [guard]},
    }
    rows: Record = {}
    lines = []
    for name, settings in methods.items():
        if not args.rows or name in args.rows:
            console.say(f"house: {name}")
            given = {"run": run, "seed": args.seed, "most": args.most}
            rows[name] = records = trials(world, tasks, **given | settings)
            shares = (fmean(x[mark] for x in records) for mark in ("reached", "true", "centre"))
            lines.append([name, *(f"{share:.0%}" for share in shares)])
    if not rows:
        raise console.InputError(f"--rows: the house table has {'; '.join(methods)}")
    header = ["method", "truly reaches the goal", "true", f"enters the centre ({world.centre})"]
    parts = [
        f"```text\n{world.drawing.strip()}\n```",
        f"{len(records)} trials a row, of {TOKENS} tokens. mpc has --horizon {MPC['horizon']}. "
        "No floor is --min-p 0, and no critic is --discount 0.",
        markdown(header, lines),
    ]
    for name, records in rows.items():
        if lie := next((x for x in records if not x["true"]), None):
            parts.append(f"A false text of '{name}', for the {lie['goal']}: {lie['text'][:80]!r}")
    if importlib.util.find_spec("matplotlib"):
        from nanorudder.bench.house_picture import draw

        goal, *_, start = world.corners
        draw(world, Planner(run, [tasks[goal]], **MPC), start, goal, args.out / "house.png")
        parts.append(f"The imagined routes and the one taken are in {args.out / 'house.png'}.")
    return "\n\n".join(parts), rows
