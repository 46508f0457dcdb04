"""Rebuild the tables in docs/results.md. Needs the `bench` extra.

Every method uses the same sampler, prompts and seeds, and is scored by judges that share nothing
with the planner. A table is printed as Markdown and saved, with every text, as JSON. Finished rows
are kept, so a command that was interrupted carries on where it stopped.

    python bench.py --model HuggingFaceTB/SmolLM2-135M --quick
    python bench.py --model HuggingFaceTB/SmolLM2-135M topics digits
"""

import argparse
import copy
import json
import math
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import judges
from console import Parser, guarded, say
from continuation import Continuation, Step, generate
from costs import learned, open_head, probabilities
from nce_train import load_residual, resample
from partition import joint_perplexity
from plan import Planner
from pretrained import require
from runs import OUT, Run, digest, load_run
from tables import TABLES, Case, Method, Setting, Table
from text import DATA, HERE, InputError, read_corpus, read_examples
from train import open_run
from wm import View

Record = dict[str, Any]
QUICK_PROMPTS = 5
QUICK_CASES = 2
# A kept row is used again only while these files, which decide what is written, stay the same.
WRITERS = ("wm.py", "decode.py", "costs.py", "continuation.py", "route.py", "plan.py")


# ---------------------------------------------------------------------------------------------
# Controls for the world model.


class TrueRollouts(Planner):
    """Looks ahead with the language model itself, greedily: what the predictor stands in for."""

    def futures(self, step: Step, candidates: Tensor, live: Tensor) -> Tensor:
        model, draft, K = self.run.model, step.draft, candidates.size(1)
        states = [draft.peek(candidates, live)]
        view = draft.view(K, live)
        assert view.mask is not None
        own_branch = view.mask[..., -K:]  # each candidate's future sees only its own tokens
        for _ in range(self.horizon):
            assert view.cache is not None and view.mask is not None
            cache = replace(view.cache, length=view.cache.length + K)
            view = View(
                view.positions + 1, torch.cat((view.mask, own_branch), -1), cache, view.live
            )
            states.append(model.encoder(model.logits(states[-1]).argmax(-1), view))
        return model.state(torch.stack(states, dim=2))


def with_untrained_predictor(run: Run) -> Run:
    model = copy.deepcopy(run.model, memo={id(run.model.encoder): run.model.encoder})
    torch.manual_seed(0)
    for layer in model.predictor.children():
        assert isinstance(layer, nn.Linear)
        layer.reset_parameters()
    return replace(run, model=model)


# ---------------------------------------------------------------------------------------------
# Writing and judging one row.


def write_case(run: Run, case: Case, method: Method, table: Table, seed: int) -> list[Continuation]:
    settings = dict(method)
    literal, best_of = settings.pop("literal", False), settings.pop("best_of", 1)
    residual = load_residual(run) if settings.pop("residual", False) else None
    prompts = case.prompts
    if settings.pop("prompting", False):
        prompts = [case.prompting(prompt) for prompt in prompts]
    tasks = [learned(run, name, literal=literal) for name in settings.pop("tasks", case.tasks)]
    guards = [learned(run, name, literal=literal) for name in settings.pop("guards", case.guards)]
    kind = TrueRollouts if settings.pop("rollouts", False) else Planner
    if settings.pop("untrained", False):
        run = with_untrained_predictor(run)
    planner = kind(run, tasks, guards, **settings)
    must_finish = table.judged_tokens > 0
    texts = generate(planner, prompts * best_of, table.tokens, seed=seed, ignore_eos=must_finish)
    chosen = []
    for row in range(len(prompts)):
        rivals = texts[row :: len(prompts)]
        best = min(rivals, key=lambda text: text.mean("cost") if text.steps else math.inf)
        if residual:
            best = resample(run, residual, rivals, seed + row)
        best.seconds = sum(text.seconds for text in rivals)
        chosen.append(best)
    return chosen


def measure(run: Run, table: Table, method: Method, seed: int) -> list[Record]:
    """One record for each text of a row."""
    records = []
    for number, case in enumerate(table.cases):
        texts = write_case(run, case, method, table, seed + 1000 * number)
        judged = [text.text for text in texts]
        if table.judged_tokens:
            judged = [run.tokenizer.decode(t.token_ids[-table.judged_tokens :]) for t in texts]
        rows = zip(case.prompts, texts, judged, strict=True)
        before = [prompt + text.text.removesuffix(part) for prompt, text, part in rows]
        losses = judges.implausibility(before, judged)
        for text, score, (loss, count) in zip(texts, case.judge(judged), losses, strict=True):
            verdict = {"case": case.name, "score": score, "loss": loss, "loss_tokens": count}
            records.append(text.record() | verdict)
    return records


def kept_or_measured(
    run: Run, table: Table, method: Method, args: argparse.Namespace
) -> list[Record]:
    defaults = {field.name: field.default for field in fields(Planner)}
    changes = sorted((key, value) for key, value in method.items() if value != defaults.get(key))
    cases = [
        (c.name, c.prompts, c.prompting(""), [read_examples(name) for name in c.tasks + c.guards])
        for c in table.cases
    ]
    code = [(HERE / name).read_bytes() for name in (*WRITERS, "judges.py")]
    if method.get("residual"):
        code.append(load_residual(run)["parameters"].cpu().numpy().tobytes())
    key = digest((run.identity, code, cases, table.tokens, changes, args.seed))
    path = args.out / "rows" / f"{key}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(measure(run, table, method, args.seed)))
        partial.replace(path)
    return json.loads(path.read_text())


# ---------------------------------------------------------------------------------------------
# Figures.


def wilson(rate: float, n: int) -> list[float]:
    """The 95% interval of a proportion, which is sound at 0 and 1 too."""
    z2 = 1.96**2
    half = math.sqrt(z2 * (rate * (1 - rate) / n + z2 / (4 * n * n)))
    return [(rate + z2 / (2 * n) + sign * half) / (1 + z2 / n) for sign in (-1, 1)]


def summarise(records: list[Record], baseline: list[Record]) -> Record:
    """Intervals are Wilson's for rates, and otherwise from resampling the prompts."""

    def column(key: str, rows: list[Record] = records) -> np.ndarray:
        return np.array([row[key] for row in rows])

    def perplexity(rows: list[Record], picks: np.ndarray) -> np.ndarray:
        loss, count = (column(key, rows)[picks].sum(-1) for key in ("loss", "loss_tokens"))
        return np.exp(loss / count.clip(min=1))

    n, scores, cases = len(records), column("score"), column("case")
    everything, draws = np.arange(n), np.random.default_rng(0).integers(n, size=(2000, n))
    ratios = perplexity(records, draws) / perplexity(baseline, draws)
    texts, lengths = [r["text"] for r in records], [len(r["token_ids"]) for r in records]
    resampled = np.percentile(scores[draws].mean(1), [2.5, 97.5]).tolist()
    return {
        "texts": n,
        "score": scores.mean(),
        "score_interval": wilson(scores.mean(), n) if scores.dtype == bool else resampled,
        "by_case": {case: scores[cases == case].mean() for case in dict.fromkeys(cases.tolist())},
        "perplexity": perplexity(records, everything),
        "ratio": perplexity(records, everything) / perplexity(baseline, everything),
        "ratio_interval": np.percentile(ratios, [2.5, 97.5]).tolist(),
        "repeats": np.mean([judges.repeats(r["token_ids"]) for r in records]),
        "distinct-2": judges.distinct(texts, 2),
        "loops": np.mean([judges.loops(text) for text in texts]),
        "odd spaces": np.mean([judges.has_odd_space(text) for text in texts]),
        "tokens": np.mean(lengths),
        "planned": column("planned_fraction").mean(),
        "surprise": column("surprise").mean(),
        "predicted energy": column("predicted_energy").mean(),
        "ms/token": 1000 * column("seconds").sum() / max(1, sum(lengths)),
    }


def against_sample(texts: list[str]) -> Record:
    """How much a model trained on the bundled sample merely recites it."""
    corpus = "\n".join(read_corpus(DATA / "sample"))

    def share_known(n: int) -> float:
        known = set(judges.ngrams(corpus, n))
        grams = [gram for text in texts for gram in judges.ngrams(text, n)]
        return sum(gram in known for gram in grams) / max(1, len(grams))

    return {"known words": share_known(1), "copied 8-grams": share_known(8)}


def affinity(judge: Run, task: str, texts: list[str]) -> float:
    """The source's judge: the mean probability by a head on another run's encoder."""
    head, _ = open_head(judge, task)
    return float(np.mean([probabilities(judge, head, t).mean().nan_to_num().item() for t in texts]))


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def layout(table: Table, rows: dict[str, Record]) -> str:
    lines = []
    for name, row in rows.items():
        worst = min(row["by_case"], key=row["by_case"].get)
        cells = {
            "method": name,
            table.score: "{:.2f} ({:.2f}-{:.2f})".format(row["score"], *row["score_interval"]),
            **({"worst": f"{row['by_case'][worst]:.2f} {worst}"} if len(table.cases) > 1 else {}),
            "perplexity": f"{row['perplexity']:.1f}",
            "x free": "{:.2f} ({:.2f}-{:.2f})".format(row["ratio"], *row["ratio_interval"]),
        }
        cells |= {
            key: f"{row[key]:.3f}"
            for key in ("repeats", "distinct-2", *table.columns)
            if key in row
        }
        cells["ms/token"] = f"{row['ms/token']:.0f}"
        lines.append(list(cells.values()))
    return markdown(list(cells), lines)


def plot(rows: dict[str, Record], path: Path) -> None:
    require("bench", "matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for mode in dict.fromkeys(name.partition(",")[0] for name in rows):
        points = {name: row for name, row in rows.items() if name.partition(",")[0] == mode}
        x, y = ([row[key] for row in points.values()] for key in ("ratio", "score"))
        axes.plot(x, y, "o-" if len(x) > 1 else "*", markersize=5 if len(x) > 1 else 14, label=mode)
        for name, place in zip(points, zip(x, y, strict=True), strict=True):
            gamma = name.partition("gamma ")[2]
            axes.annotate(gamma, place, (4, -10), textcoords="offset points", fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="perplexity / free generation's (points are gammas)", ylabel="on topic")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def validate_judges(runs: list[Run]) -> tuple[str, Record]:
    """The source's check of its judge: one football head on each encoder, on three subjects."""
    subjects = ("football", "economy", "code")
    passages = {name: read_corpus(DATA / "sample" / f"{name}.jsonl")[:20] for name in subjects}
    rows = {}
    for run in runs:
        scores = {name: affinity(run, "football", texts) for name, texts in passages.items()}
        rows[run.folder.name] = {"accuracy": open_head(run, "football")[1]["accuracy"]} | scores
    lines = [[name, *(f"{value:.3f}" for value in row.values())] for name, row in rows.items()]
    return markdown(["encoder", "held-out accuracy", *subjects], lines), rows


def run_table(
    name: str, run: Run, judge: Run | None, args: argparse.Namespace
) -> tuple[str, Record]:
    if name == "judge":
        return validate_judges([run, judge] if judge else [run])
    if name == "joint":
        figures = joint_perplexity(run, 4 if args.quick else 32, args.seed)
        return markdown(list(figures), [[f"{value:.4g}" for value in figures.values()]]), figures
    table = TABLES[name](Setting(run, args.tune, args.benchmarks))
    if args.quick:
        table.cases = [replace(c, prompts=c.prompts[:QUICK_PROMPTS]) for c in table.cases]
        table.cases = table.cases[:QUICK_CASES]
    rows: dict[str, Record] = {}
    for label, method in table.methods.items():
        say(f"{name}: {label}")
        records = kept_or_measured(run, table, method, args)
        row = summarise(records, next(iter(rows.values()))["records"] if rows else records)
        texts = [record["text"] for record in records]
        if "copied 8-grams" in table.columns and "merges" in run.origin:
            row |= against_sample(texts)
        if "affinity" in table.columns and judge:
            row["affinity"] = affinity(judge, table.cases[0].tasks[0], texts)
        rows[label] = row | {"records": records}
    if name == "curve":
        plot(rows, args.out / "curve.png")
    return f"{len(records)} texts a row, {table.tokens} tokens\n\n{layout(table, rows)}", rows


@guarded
def main() -> None:
    listing = [f"  {name:12} {table.__doc__}" for name, table in TABLES.items()]
    listing.append(f"  {'judge':12} {validate_judges.__doc__}")
    listing.append(f"  {'joint':12} {joint_perplexity.__doc__}")
    parser = Parser(f"{__doc__}\ntables:\n" + "\n".join(listing))
    parser.add_run_flags()
    add = parser.add_argument
    add("tables", nargs="*", default=["topics", "digits"], metavar="TABLE", help="see above")
    add("--quick", action="store_true", help="a few texts a row: a check, not a measurement")
    add("--tune", action="store_true", help="use the tuning topics and prompts")
    add("--judge-run", metavar="DIR", help="a second run, whose encoder judges affinity")
    add("--benchmarks", type=Path, metavar="DIR", help="FUDGE's topic_data folder")
    add("--out", type=Path, default=OUT / "bench", metavar="DIR", help="where the JSON goes")
    args = parser.parse_args()
    if unknown := set(args.tables) - {*TABLES, "judge", "joint"}:
        raise InputError(f"no table '{unknown.pop()}'; --help lists them")
    require("bench", "transformers")
    run = open_run(args.run, args.model, args.device)
    judge = load_run(args.judge_run, args.device) if args.judge_run else None
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.tables:
        text, rows = run_table(name, run, judge, args)
        print(f"## {name}\n\n{text}\n", flush=True)
        suffix = "-tune" * args.tune + "-quick" * args.quick
        result = {"run": str(run.folder), "seed": args.seed, "rows": rows}
        (args.out / f"{name}{suffix}.json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
