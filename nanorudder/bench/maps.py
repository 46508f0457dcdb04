"""The bench's table of the fifteen presets, which docs/variants.md calls maps.

    python bench.py maps --data data/bbc.jsonl --train "--width 256 --steps 2000"

Each preset is trained, writes its texts, and is judged. Runs and texts are kept, so an interrupted
command carries on. The embedding judge shares not even a corpus with the planner.
"""

import argparse
import math
import shlex
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

import disk
from console import InputError
from costs import learned
from nanorudder.bench import judges
from nanorudder.bench.cases import BENCH
from nanorudder.bench.figures import Record, kept_row, markdown
from nanorudder.bench.judge_run import affinities, train_aside
from nanorudder.files.prompts import read_lines
from nanorudder.models.hub import require
from nanorudder.models.loading import load_run
from nanorudder.research.flags import PRESETS
from nanorudder.research.rudder import with_rudder
from nanorudder.research.subgoals import with_subgoal
from nanorudder.writing.generate import generate
from nanorudder.writing.planner import Planner
from runs import Run

MAPS = BENCH / "maps"
ROWS = {name: f"--preset {name}" for name in PRESETS}
ROWS |= {"anchored": "--preset wm1n2e-sz1-ss1 --anchor", "wm1": "--wm 1"}  # two of our own
TEXTS = 100
FIGURES = {
    "perplexity": "{perplexity:.1f}",
    "imagined": "{imagined_perplexity:.1f}",
    "rank of z": "{effective_rank:.0f}",
    "level 2: cosine, copy": "{level2_cosine:.2f}, {level2_copy_cosine:.2f}",
    "its variance, rank": "{level2_variance:.2g}, {level2_rank:.0f}",
    "zeta: prior, posterior error": "{prior_error:.3f}, {posterior_error:.3f}",
}
# Each column's rows of texts. The first is the one that the others are compared with.
ON_TOPIC = {
    "on football, %: free, three, ten": ("free", "three", "ten"),
    "free, rudder": ("free", "rudder"),
    "free, subgoal, unplanned": ("free", "subgoal", "unplanned"),
}
NUMERIC = ("unguarded", "imagined", "real")


def measure(run: Run, count: int, seed: int) -> Record:
    """All that needs the run: its figures, its head's, and its texts."""

    def write(planner: Planner, prompts: str = "prompts.txt", tokens: int = 32) -> list[list[int]]:
        lines = (read_lines(MAPS / prompts) * count)[:count]
        texts = generate(planner, lines, tokens, seed=seed, ignore_eos=True, watch=len)
        return [text.token_ids for text in texts]

    ten = read_lines(MAPS / "ten.txt")
    tasks = [learned(run, ten[:3])]
    planners = {"free": Planner(run), "three": Planner(run, tasks)}
    planners["ten"] = Planner(run, [learned(run, ten)])
    if "rudder" in run.origin["parts"]:
        planners["rudder"] = Planner(with_rudder(run, tasks))
    if "level2" in run.origin["parts"]:  # with no task, so that only level 2 steers
        planners["subgoal"] = with_subgoal(Planner(run), tasks)
        planners["unplanned"] = with_subgoal(Planner(run), tasks, length=0)
    texts = {name: [*map(run.tokenizer.decode, write(each))] for name, each in planners.items()}

    guard = learned(run, str(MAPS / "no-numbers.txt"))
    on_states = Planner(run, guards=[replace(guard, actions=None)])
    guarded = {"unguarded": Planner(run), "real": replace(on_states, real=True)}
    guarded |= {"imagined": on_states} if run.imagines else {}
    numeric = {
        name: [
            fmean(run.pieces[t].isdigit() for t in row) for row in write(each, "numbers.txt", 16)
        ]
        for name, each in guarded.items()
    }
    subjects = (read_lines(MAPS / f"{name}.txt") for name in ("football", "economy", "code"))
    head = [fmean(affinities(run, ten[:3], lines)) for lines in subjects]
    report = {k: x for k, x in run.report.items() if run.imagines or k != "imagined_perplexity"}
    return {"report": report, "head": head, "texts": texts, "numeric": numeric}


def changes(scores: dict[str, list], names: tuple[str, ...]) -> str:
    """Means in percent, with a star where the difference from the first is outside the interval."""
    if not scores.keys() & names[1:]:
        return ""
    cells = []
    for name in names:
        if name not in scores:
            cells.append("-")
            continue
        gaps = np.subtract(scores[name], scores[names[0]])
        clear = abs(gaps.mean()) > 1.96 * gaps.std(ddof=1) / math.sqrt(len(gaps))
        cells.append(f"{100 * fmean(scores[name]):.0f}" + ("\\*" if clear else ""))
    return ", ".join(cells)


def tabulate(results: dict[str, Record]) -> str:
    trained, steered = [], []
    for name, found in results.items():
        report = found["report"]
        known = {form: form.split("{")[1].split(":")[0] in report for form in FIGURES.values()}
        trained.append(
            [name, *(form.format(**report) if has else "" for form, has in known.items())]
        )
        on_topic = {
            row: [float(topic == "football") for topic in judges.topics(texts)]
            for row, texts in found["texts"].items()
        }
        cells = [changes(on_topic, names) for names in ON_TOPIC.values()]
        head = ", ".join(f"{x:.2f}" for x in found["head"])
        steered.append([name, head, *cells, changes(found["numeric"], NUMERIC)])
    header = ["map", "head: football, economy, code", *ON_TOPIC, f"digits, %: {', '.join(NUMERIC)}"]
    return f"{markdown(['map', *FIGURES], trained)}\n\n{markdown(header, steered)}"


def maps(args: argparse.Namespace) -> tuple[str, Record]:
    """Train the fifteen presets on --data, and measure each. Takes about an hour."""
    if args.data is None:
        raise InputError("the maps table needs a corpus: --data FILE_OR_DIR")
    require("bench", "transformers")  # now, not after the training
    key = disk.digest((args.data.resolve(), args.train, args.seed))
    results = {}
    for name in ROWS:
        if not args.rows or name in args.rows:
            folder = args.out / f"maps-{args.data.stem}-{key}" / name
            flags = [*ROWS[name].split(), "--seed", str(args.seed), "--data", str(args.data)]
            train_aside([*flags, "--device", args.device, *shlex.split(args.train)], folder)
            run = load_run(folder, args.device)
            make = partial(measure, run, args.most or TEXTS, args.seed)
            results[name] = kept_row(run, args, f"maps: {name}", make)
    return tabulate(results), results
