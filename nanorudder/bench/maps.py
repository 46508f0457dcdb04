"""The bench's table of the fifteen presets, which docs/variants.md calls maps.

    python bench.py maps --data data/bbc.jsonl --train "--width 256 --steps 2000"

Each preset is trained, then measured. Both are kept, so an interrupted command carries on. One
judge is another run, with a head from sentences that no planner sees. The other is the embedding
judge, which shares not even a corpus with the planner.
"""

import argparse
import math
import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from costs import learned
from nanorudder.bench import judges
from nanorudder.bench.figures import Record, affinities, code_digest, kept, markdown
from nanorudder.cli import say
from nanorudder.hub import require
from nanorudder.research.rudder import with_rudder
from nanorudder.research.subgoals import Subgoals
from nanorudder.research.training import PRESETS
from nanorudder.runs import Run, digest, load_run
from nanorudder.text import DATA, InputError, read_lines
from nanorudder.writing import generate
from plan import Planner
from train import train

MAPS = DATA / "bench" / "maps"
CONTROL, JUDGE = "reg1", "reg1-lat1o"
# The presets, then three maps of our own, then further seeds that size the noise.
ROWS = {name: f"--preset {name}" for name in PRESETS}
ROWS |= {"wm0.01-sz1": "--wm 0.01 --sigreg-z", "anchored": "--preset wm1n2e-sz1-ss1 --anchor"}
ROWS |= {"wm1": "--wm 1"}
RESEEDED = (CONTROL, "wm1-sz1", "anchored")
TEXTS = 100
LONG, JUDGED = 96, 32  # tokens of a long text, and the last so many that are judged


@dataclass
class Trial:
    """Writes texts and has them judged. Each result is one figure for each text."""

    files: Path
    judge: Run
    count: int
    seed: int
    embedder: str

    def write(self, planner: Any, prompts: str, tokens: int) -> list[list[int]]:
        lines = (read_lines(self.files / prompts) * self.count)[: self.count]
        texts = generate(planner, lines, tokens, seed=self.seed, ignore_eos=True)
        return [text.token_ids[-JUDGED:] for text in texts]

    def topic(self, planner: Any, tokens: int = JUDGED) -> Record:
        texts = [*map(planner.run.tokenizer.decode, self.write(planner, "prompts.txt", tokens))]
        affinity = affinities(self.judge, self.files / "judge.txt", texts)
        nearest = judges.topics(texts, judge=self.embedder)
        found = {"values": affinity, "perplexity": self.perplexity(texts), "texts": texts}
        return found | {"on topic": [int("football" in labels) for labels in nearest]}

    def digits(self, planner: Any) -> Record:
        """The source's measure: the share of tokens that are numeric."""
        decode, rows = planner.run.tokenizer.decode, self.write(planner, "number-prompts.txt", 16)
        shares = [np.mean([decode([token]).isdigit() for token in row]) for row in rows]
        return {"values": shares, "texts": [*map(decode, rows)]}

    def perplexity(self, texts: list[str]) -> float:
        judge, losses = self.judge, []
        for text in filter(None, texts):
            following = torch.tensor(judge.tokenizer.encode(text)[1:], device=judge.device).long()
            logits = judge.model.logits(judge.read(text))[:-1]
            losses.append(F.cross_entropy(logits, following, reduction="none"))
        return torch.cat(losses).mean().exp().item()


def measure(run: Run, trial: Trial, folder: Path) -> Record:
    ten, three = trial.files / "ten.txt", folder / "three.txt"
    three.write_text("\n".join(read_lines(ten)[:3]), encoding="utf-8")
    probes = (trial.files / "football.txt", trial.files / "economy.txt", MAPS / "code.txt")
    found: Record = {"report": run.report}
    for head in (three, ten):
        found[head.stem] = [np.mean(affinities(run, head, read_lines(p))) for p in probes]

    tasks, guards = [learned(run, str(three))], [learned(run, str(trial.files / "no-numbers.txt"))]
    free, steered = Planner(run, mode="free"), Planner(run, tasks, drafts=1)
    literal = [learned(run, str(three), literal=True)]
    recipe = Planner(run, literal, proposal="free", temperature=0, imagined=False)
    states_alone = Planner(run, guards=guards, proposal="free", action=False)
    found |= {
        "free": trial.topic(free),
        "steered": trial.topic(steered),
        "from ten": trial.topic(replace(steered, tasks=[learned(run, str(ten))])),
        "recipe": trial.topic(recipe),
        "unguarded": trial.digits(free),
        "real": trial.digits(replace(states_alone, imagined=False)),
        "guarded": trial.digits(Planner(run, guards=guards, drafts=1)),
    }
    if run.origin["imagines"]:
        found["imagined"] = trial.digits(replace(states_alone, real=False))
    if "rudder" in run.origin["parts"]:
        found["rudder"] = trial.topic(Planner(with_rudder(run, tasks), mode="free"))
    if "level2" in run.origin["parts"]:
        planners: dict[str, Any] = {
            "free": free,
            "free + subgoal": Subgoals(free, tasks, free.gamma),
            "steered": steered,
            "steered + subgoal": Subgoals(steered, tasks, steered.gamma),
            "steered + unplanned": Subgoals(steered, tasks, steered.gamma, length=0),
        }
        found |= {f"long {name}": trial.topic(each, LONG) for name, each in planners.items()}
    return found


def change(found: Record, name: str, baseline: str, key: str) -> str:
    """A mean, and a star if its difference from the baseline is outside the 95% interval."""
    if name not in found:
        return "-"
    values = np.array(found[name][key])
    gaps = values - found[baseline][key]
    different = len(set(found[name]["texts"]))  # at temperature 0, a prompt always gives one text
    clear = abs(gaps.mean()) > 1.96 * gaps.std(ddof=1) / math.sqrt(different)
    return f"{values.mean():.2f}" + "\\*" * bool(clear)


def cells(found: Record, control: float, source: dict[str, str]) -> list[dict[str, str]]:
    """One map's row of each table. The source's figures follow ours, in brackets."""
    report = found["report"]

    def figures(pattern: str) -> str:
        return pattern.format(**report) if pattern.split("{")[1].split(":")[0] in report else ""

    def beside(ours: str, key: str) -> str:
        return f"{ours} [{source[key]}]" if source.get(key) else ours

    def changes(baseline: str, *names: str, key: str = "values") -> str:
        if key not in found.get(baseline, {}) or not any(name in found for name in names):
            return ""
        return " ".join(change(found, name, baseline, key) for name in (baseline, *names))

    def separation(head: str) -> str:
        return beside(" ".join(f"{x:.2f}" for x in found[head]), f"{head} sentences")

    cost = f"{report['perplexity']:.1f}, {report['perplexity'] / control - 1:+.1%}"
    fluency = " ".join(f"{found[name]['perplexity']:.0f}" for name in ("free", "steered"))
    digits = changes("unguarded", "imagined", "real", "guarded")
    model = {
        "generator": beside(cost, "generator"),
        "imagined": figures("{imagined_perplexity:.1f}") if "imagined" in found else "",
        "cosine, copy": figures("{prediction_cosine:.2f} {copy_cosine:.2f}"),
        "variance, rank": figures("{state_variance:.2f} {effective_rank:.0f}"),
        "level 2: cosine, copy": figures("{level2_cosine:.2f} {level2_copy_cosine:.2f}"),
        "variance, rank ": figures("{level2_variance:.2g} {level2_rank:.0f}"),
        "zeta: prior, posterior error": figures("{prior_error:.3f} {posterior_error:.3f}"),
    }
    steering = {
        "three sentences": separation("three"),
        "ten sentences": separation("ten"),
        "affinity: free, steered, recipe": beside(changes("free", "steered", "recipe"), "affinity"),
        "perplexity: free, steered": beside(fluency, "perplexity"),
        "numeric: free, imagined, real, default": beside(digits, "numeric tokens"),
    }
    scores = partial(changes, key="on topic")
    planning = {
        "on topic: free, steered, from ten, recipe": scores(
            "free", "steered", "from ten", "recipe"
        ),
        "free, rudder": scores("free", "rudder"),
        "long: free, + subgoal": scores("long free", "long free + subgoal"),
        "long: steered, + subgoal, + unplanned": scores(
            "long steered", "long steered + subgoal", "long steered + unplanned"
        ),
    }
    return [model, steering, planning]


def tabulate(results: dict[str, Record]) -> str:
    header, *lines = ([c.strip() for c in x.split("|")] for x in read_lines(MAPS / "source.txt"))
    source = {line[0]: dict(zip(header, line, strict=True)) for line in lines}
    control = results[CONTROL]["report"]["perplexity"]
    rows = [cells(found, control, source.get(name, {})) for name, found in results.items()]
    tables = []
    for table in zip(*rows, strict=True):
        body = [[name, *row.values()] for name, row in zip(results, table, strict=True)]
        tables.append(markdown(["map", *table[0]], body))
    return "\n\n".join(tables)


def maps(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Train the fifteen presets on --data, and measure each. Takes most of an hour."""
    if args.data is None:
        raise InputError("the maps table needs a corpus: --data FILE_OR_DIR")
    require("bench", "transformers")  # now, not after the training
    home = (
        args.out / f"maps-{args.data.stem}-{digest((args.data.resolve(), args.train, args.seed))}"
    )
    wanted = {name: (name, args.seed) for name in ROWS}
    wanted |= {f"{n}, seed {args.seed + i}": (n, args.seed + i) for n in RESEEDED for i in (1, 2)}
    folders = {}
    for label, (name, seed) in wanted.items():
        if not args.rows or label in (CONTROL, JUDGE, *args.rows):
            folder = folders[label] = home / f"{name}-{seed}"
            flags = [*ROWS[name].split(), "--seed", seed, "--data", args.data, "--out", folder]
            flags += ["--device", args.device, *shlex.split(args.train)]
            train([*map(str, flags), *["--resume"] * (folder / "run.pt").exists()])

    results, files = {}, MAPS / args.language
    inputs = [code_digest(), *(file.read_bytes() for file in sorted(files.iterdir()))]
    for label, folder in folders.items():
        say(f"maps: {label}")
        run = load_run(folder, args.device)
        judge = load_run(folders[CONTROL if label == JUDGE else JUDGE], args.device)
        embedder = judges.EMBEDDER if args.language == "en" else judges.MULTILINGUAL
        trial = Trial(files, judge, 10 if args.quick else TEXTS, args.seed, embedder)
        key = digest((run.identity, judge.identity, trial.count, inputs))
        results[label] = kept(folder / f"{key}.json", partial(measure, run, trial, folder))
    return tabulate(results), results
