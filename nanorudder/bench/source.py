"""The source's experiments, on any run and task. It needs only torch and numpy.

    python bench.py source                   # the small run, and football
    python bench.py source --run out/mine --task my_sentences.txt --rows predictors

As in the source, affinity is the mean probability that a head on another run's encoder gives to a
text, and that head learns from other sentences than the planner's. The source's figures are from
another corpus, model and judge, so only the pattern can be compared.
"""

import argparse
import importlib.util
import io
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import console
import disk
from console import InputError
from corpus import corpus_path, read_corpus
from costs import Cost, heading, learned
from disk import read_examples
from nanorudder.bench.cases import BENCH
from nanorudder.bench.controls import copying, token_only
from nanorudder.bench.figures import Record, markdown
from nanorudder.bench.judge_run import affinities, perplexity, train_aside
from nanorudder.files.prompts import read_lines
from nanorudder.models.loading import load_run, load_saved
from nanorudder.training.first_use import open_run
from nanorudder.writing.generate import generate
from nanorudder.writing.jobs import Continuation
from nanorudder.writing.planner import Planner
from runs import OUT, Run

RECIPE = ["--wm", "1", "--sigreg-z"]
JUDGE = [*RECIPE, "--seed", "1", "--steps", "300"]
TEXTS = 60
TOKENS = 32
TIMED = 10  # texts that are written again one at a time, since a batch hides what the gate saves
# The source's search: one draft, and eight of the model's own tokens with three steps after each.
IMAGINED: dict[str, Any] = {"drafts": 1, "candidates": 8, "horizon": 3, "real": False}
REAL: dict[str, Any] = IMAGINED | {"real": True}


@dataclass
class Lab:
    run: Run
    judge: Run
    judged_by: list[str]  # the sentences of the judge's head
    prompts: list[str]
    count: int
    seed: int
    rows: Record = field(default_factory=dict)  # every row so far, by its name
    writers: dict[str, Callable[..., list[Continuation]]] = field(default_factory=dict)

    def measure(
        self, name: str, tasks: list[Cost], prompts: Sequence[str] = (), **settings: Any
    ) -> None:
        console.say(f"source: {name}")
        run = settings.pop("run", self.run)
        lines = (list(prompts or self.prompts) * self.count)[: self.count]
        planner = Planner(run, tasks, residual="none", **settings)
        self.writers[name] = partial(generate, planner, tokens=TOKENS, ignore_eos=True, watch=len)
        written = self.writers[name](lines, seed=self.seed)
        texts = [text.text for text in written]
        self.rows[name] = {
            "texts": texts,
            "affinity": affinities(self.judge, self.judged_by, texts),
            "numeric": [fmean(run.pieces[t].isdigit() for t in x.token_ids) for x in written],
            "perplexity": perplexity(self.judge, texts),
            "surprise": fmean(text.surprise for text in written),
            "predicted energy": fmean(text.predicted_energy for text in written),
            "planned": fmean(text.planned_fraction for text in written),
        }

    def time(self, names: Collection[str]) -> None:
        """The rows take turns, so that a busy machine slows them all alike."""
        prompts = (self.prompts * TIMED)[: min(TIMED, self.count)]
        for seed, prompt in enumerate(prompts, self.seed):
            for name in names:
                with redirect_stderr(io.StringIO()):  # a control warns that it misses its task
                    [text] = self.writers[name](prompt, seed=seed)
                self.rows[name].setdefault("ms", []).append(1000 * text.seconds / TOKENS)

    def above(self, first: str, second: str, figure: str = "affinity") -> bool:
        """Whether the first row's figure is above the second's, by more than a 95% interval."""
        gaps = np.subtract(self.rows[first][figure], self.rows[second][figure])
        return bool(gaps.mean() > 1.96 * gaps.std(ddof=1) / len(gaps) ** 0.5)

    def table(self, columns: dict[str, str], source: dict[str, tuple]) -> str:
        """`columns` gives each figure's format. The source's figures follow ours, in brackets."""
        lines = []
        for name, theirs in source.items():
            cells = [name]
            for i, (figure, form) in enumerate(columns.items()):
                cell = format(np.mean(self.rows[name][figure]), form)
                known = i < len(theirs) and theirs[i] is not None
                cells.append(f"{cell} [{theirs[i]:{form}}]" if known else cell)
            lines.append(cells)
        return markdown(["", *columns], lines)


def verdict(*claims: tuple[str, bool, bool]) -> str:
    """One sentence. A claim has {} for "does" or "does not", then its truth there and here."""
    same: list[str] = []
    different: list[str] = []
    for claim, there, here in claims:
        found = claim.format("does" if here else "does not")
        (same if here == there else different).append(found)
    if not different:
        return f"The pattern is the same: {', and '.join(same)}."
    agreeing = f"; but as in the source, {', and '.join(same)}" if same else ""
    return f"The pattern differs: here {', and '.join(different)}{agreeing}."


def modes(lab: Lab, head: list[Cost], sentence: list[Cost]) -> str:
    for mode in ("additive", "gradient", "mpc"):
        lab.measure(f"{mode}, heading", sentence, mode=mode)
    lab.measure("mpc, head", head, mode="mpc")
    for cost, tasks in (("heading", sentence), ("head", head)):
        lab.measure(f"energy, {cost}, imagined", tasks, **IMAGINED)
        lab.measure(f"energy, {cost}, real", tasks, **REAL)
    lab.measure("energy, head, the default search", head)
    source = {
        "free": (0.256, 48.5, 0.170, None, 20),
        "additive, heading": (0.191, 82.4, 0.148, None, 20),
        "gradient, heading": (0.339, 149.6, 0.168, 0.64, 30),
        "mpc, heading": (0.219, 48.5, 0.141, 0.76, 90),
        "mpc, head": (0.268, 69.7, 0.146, 0.55, 90),
        "energy, heading, imagined": (0.200, 19.8, 0.162, 1.51, 40),
        "energy, heading, real": (0.251, 149.2, 0.259, 1.53, 60),
        "energy, head, imagined": (),
        "energy, head, real": (0.355, 36.7, 0.162, 1.51, 60),
        "energy, head, the default search": (),
    }
    lab.time(source)
    best, imagined = "energy, head, real", "energy, heading, imagined"
    found = verdict(
        ("a head on real states {} steer", True, lab.above(best, "free")),
        ("a head {} beat a heading", True, lab.above(best, "energy, heading, real")),
        ("a heading {} steer on imagined states", False, lab.above(imagined, "free")),
        ("additive {} steer", False, lab.above("additive, heading", "free")),
    )
    columns = {"affinity": ".2f", "perplexity": ".1f", "surprise": ".2f"}
    columns |= {"predicted energy": ".2f", "ms": ".1f"}
    return f"{lab.table(columns, source)}\n\n{found}"


def gammas(lab: Lab, head: list[Cost], sentence: list[Cost]) -> str:
    source = {"gamma 1": (0.174,), "gamma 0.1": (0.355, 36.7), "gamma 0.02": (0.465, 88.5)}
    for name in source:
        lab.measure(name, head, gamma=float(name.split()[1]), **REAL)
    dearer = lab.rows["gamma 0.02"]["perplexity"] > lab.rows["gamma 0.1"]["perplexity"]
    found = verdict(
        ("gamma 1 {} steer", False, lab.above("gamma 1", "free")),
        ("0.1 {} steer more than 1", True, lab.above("gamma 0.1", "gamma 1")),
        ("0.02 {} steer more than 0.1", True, lab.above("gamma 0.02", "gamma 0.1")),
        ("0.02 {} cost perplexity", True, dearer),
    )
    return f"{lab.table({'affinity': '.2f', 'perplexity': '.1f'}, source)}\n\n{found}"


def numbers(lab: Lab, head: list[Cost], sentence: list[Cost]) -> str:
    asked: dict[str, Any] = {"prompts": read_lines(BENCH / "prompts" / "small-numbers.txt")}
    guarded: dict[str, Any] = asked | {"guards": [learned(lab.run, "no-numbers")]}
    lab.measure("unsteered", [], **asked)
    lab.measure("heading", sentence, **asked, **IMAGINED)
    lab.measure("+ guardrail, imagined", sentence, action=False, **guarded, **IMAGINED)
    lab.measure("+ guardrail, real", sentence, action=False, **guarded, **REAL)
    lab.measure("+ guardrail, with its veto on tokens", sentence, **guarded, **IMAGINED)
    source = {
        "unsteered": (0.406, 10.7),
        "heading": (0.452, 13.0),
        "+ guardrail, imagined": (0.143, 38.6),
        "+ guardrail, real": (0.276, 26.1),
        "+ guardrail, with its veto on tokens": (),
    }
    dearer = lab.rows["+ guardrail, real"]["perplexity"] > lab.rows["heading"]["perplexity"]
    fewer = partial(lab.above, "heading", figure="numeric")
    found = verdict(
        ("the guardrail {} act on imagined states", True, fewer("+ guardrail, imagined")),
        ("it {} act on real ones", True, fewer("+ guardrail, real")),
        ("it {} cost perplexity", True, dearer),
    )
    return f"{lab.table({'numeric': '.1%', 'perplexity': '.1f'}, source)}\n\n{found}"


def gates(lab: Lab, head: list[Cost], sentence: list[Cost]) -> str:
    source = {
        "above 0 nats": (1, 0.355, 36.7),
        "above 2 nats": (0.98, 0.355, 36.7),
        "above 3 nats": (0.90, 0.357, 37.0),
        "above 4 nats": (0.77, 0.355, 36.8),
    }
    for name in source:
        lab.measure(name, head, plan_if_entropy=float(name.split()[1]), **REAL)
    lab.time(source)
    always = sum(lab.rows["above 0 nats"]["ms"])
    for name in source:
        lab.rows[name]["time saved"] = 1 - sum(lab.rows[name]["ms"]) / always
    found = verdict(
        ("the gate {} save time", True, lab.rows["above 4 nats"]["time saved"] > 0.1),
        ("at 2 nats it {} lose affinity", False, lab.above("above 0 nats", "above 2 nats")),
        ("at 4 nats it {} lose affinity", False, lab.above("above 0 nats", "above 4 nats")),
    )
    columns = {"planned": ".0%", "affinity": ".2f", "perplexity": ".1f", "time saved": ".0%"}
    return f"{lab.table(columns, source)}\n\n{found}"


def predictors(lab: Lab, head: list[Cost], sentence: list[Cost]) -> str:
    rows: dict[str, dict[str, Any]] = {
        "no steering": {"mode": "free"},
        "a predictor that copies the state": {"run": copying(lab.run)},
        "one that sees only the token": {"run": token_only(lab.run)},
        "the trained predictor": {},
        "real states": {"real": True, "candidates": 16},
    }
    for name, settings in rows.items():
        lab.measure(name, head, **settings)
    lab.time(rows)
    _, *blinded, trained, real = rows
    found = verdict(("encoding the candidates {} steer better", True, lab.above(real, trained)))
    controls = " and ".join(
        f"{'beats' if lab.above(trained, control) else 'does not beat'} {control}"
        for control in blinded
    )
    columns = {"affinity": ".2f", "perplexity": ".1f", "ms": ".1f"}
    table = lab.table(columns, dict.fromkeys(rows, ()))
    return f"{table}\n\n{found} The source has no controls; here {trained} {controls}."


EXPERIMENTS = {
    "The five modes, at gamma 0.1 (the source's additive is at gamma 1)": modes,
    "Gamma, with a head on real states": gammas,
    "The numeric guardrail: the share of tokens that are digits": numbers,
    "The gate, with a head on real states": gates,
    "What the world model adds to the default search": predictors,
}


def plot(rows: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), dpi=100, layout="constrained")
    axes = figure.subplots()
    for name, row in rows.items():
        if name.startswith(("free", "additive", "gradient", "mpc", "energy", "gamma")):
            marker = "s" if name.startswith("energy") else "^" if name.startswith("gamma") else "o"
            axes.scatter(row["perplexity"], fmean(row["affinity"]), marker=marker, label=name)
    axes.set(xlabel="perplexity, by the judge", ylabel="affinity, by the judge", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=8)
    figure.savefig(path)


def own_sentences(task: str) -> tuple[list[str], list[str]]:
    """A sentence file's lines for the planner, and for the judge. Each has half of them."""
    examples, counters = read_examples(task)
    if len(examples) < 2:
        raise InputError(f"{task} needs two examples or more, since the judge takes half of them")
    return [*examples[::2], "---", *counters[::2]], [*examples[1::2], "---", *counters[1::2]]


def judge_for(run: Run, args: argparse.Namespace) -> Run:
    """A second run on the same corpus, with another seed."""
    if args.judge_run:
        return load_run(Path(args.judge_run), args.device)
    training = load_saved(run.folder)["training"]
    data = args.data or (training and json.loads(training["flags"])["data"])
    folder = args.out / f"judge-{disk.digest(read_corpus(corpus_path(data)))}"
    train_aside([*JUDGE, *(["--data", str(data)] if data else []), "--device", args.device], folder)
    return load_run(folder, args.device)


def source(args: argparse.Namespace) -> tuple[str, Record]:
    """The source's experiments, offline, on the small run or your own. It trains what it lacks."""
    chosen = {t: f for t, f in EXPERIMENTS.items() if not args.rows or f.__name__ in args.rows}
    if not chosen:
        names = ", ".join(experiment.__name__ for experiment in EXPERIMENTS.values())
        raise InputError(f"--rows: the source table has {names}")
    examples, judged_by = read_examples("football")[0], read_lines(BENCH / "judge.txt")
    if args.task:
        examples, judged_by = own_sentences(args.task)
    prompts = read_lines(args.prompts or BENCH / "prompts" / "test.txt")
    folder = args.run
    if not (folder or args.model):
        folder = OUT / "wm1-sz1"
        if not (folder / "run.pt").exists():
            train_aside([*RECIPE, "--device", args.device], folder)
    run = open_run(folder, args.model, args.device, args.dtype)
    if not run.imagines:
        raise InputError(f"{run.folder} has no predictor, so it has no world model to measure")
    lab = Lab(run, judge_for(run, args), judged_by, prompts, args.most or TEXTS, args.seed)
    head = [learned(run, examples)]
    sentence = [heading(run, examples[0])]
    lab.measure("free", sentence, mode="free")
    parts = [
        f"{lab.count} texts a row, of {TOKENS} tokens. The source's figures are in brackets. "
        f"ms is for each token, of {min(TIMED, lab.count)} texts that are written one at a time."
    ]
    for title, experiment in chosen.items():
        parts.append(f"### {title}\n\n{experiment(lab, head, sentence)}")
    if importlib.util.find_spec("matplotlib"):
        plot(lab.rows, args.out / "source.png")
        parts.append(f"Affinity is drawn against perplexity in {args.out / 'source.png'}.")
    return "\n\n".join(parts), lab.rows
