"""Rebuild the tables in docs/results.md. Needs the `bench` extra.

Every method uses the same sampler, prompts and seeds, and is scored by judges that share nothing
with the planner. A table is printed as Markdown and saved, with every text, as JSON. Finished rows
are kept, so a command that was interrupted carries on where it stopped.

    python bench.py --model HuggingFaceTB/SmolLM2-135M --quick
    python bench.py --model HuggingFaceTB/SmolLM2-135M topics digits
"""

import argparse
import json
import math
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from torch import Tensor, nn

import plan
from costs import learned, open_head
from nanorudder.bench import judges
from nanorudder.bench.figures import (
    WRITERS,
    Record,
    affinities,
    against_sample,
    kept,
    layout,
    markdown,
    plot,
    summarise,
)
from nanorudder.bench.maps import maps
from nanorudder.bench.partition import joint_perplexity
from nanorudder.bench.speed import scaling, speed
from nanorudder.bench.tables import TABLES, Case, Method, Setting, Table
from nanorudder.cli import Parser, guarded, number, say
from nanorudder.fast import pack
from nanorudder.pretrained import require
from nanorudder.resampling import load_residual, resample
from nanorudder.runs import OUT, Run, digest, load_run, open_run
from nanorudder.text import DATA, HERE, InputError, read_corpus, read_examples
from nanorudder.writing import Continuation, Step, generate
from plan import Planner
from wm import View, WorldModel

QUICK_PROMPTS = 5
QUICK_CASES = 2
JUDGE_SENTENCES = DATA / "bench" / "judge.txt"  # on football; no planner sees them


# ---------------------------------------------------------------------------------------------
# Controls for the world model.


class TrueRollouts(Planner):
    """Looks ahead with the language model itself, greedily: what the predictor stands in for."""

    def futures(self, step: Step, candidates: Tensor, live: Tensor) -> Tensor:
        model, prefixes, K = self.run.model, step.prefixes, candidates.size(1)
        states = [prefixes.peek(candidates, live)]
        view = prefixes.view(K, live)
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
    torch.manual_seed(0)
    model = WorldModel(run.model.encoder)
    model.state, model.packed_head = run.model.state, run.model.packed_head
    for layer in model.predictor.children():
        assert isinstance(layer, nn.Linear)
        layer.reset_parameters()
    pack(model.requires_grad_(False).to(run.device).predictor, differentiable=True)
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
    constants = settings.pop("constants", {})
    planner = kind(run, tasks, guards, **settings)
    must_finish = table.judged_tokens > 0
    with patch.dict(vars(plan), constants):
        texts = generate(
            planner, prompts * best_of, table.tokens, seed=seed, ignore_eos=must_finish
        )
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
    for index, case in enumerate(table.cases):
        texts = write_case(run, case, method, table, seed + 1000 * index)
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
    code = [(HERE / name).read_bytes() for name in (*WRITERS, "nanorudder/bench/judges.py")]
    if method.get("residual"):
        code.append(load_residual(run)["parameters"].cpu().numpy().tobytes())
    dtype = run.model.encoder.embedding.dtype
    key = digest((run.identity, dtype, code, cases, table.tokens, changes, args.seed))
    return kept(args.out / "rows" / f"{key}.json", partial(measure, run, table, method, args.seed))


# ---------------------------------------------------------------------------------------------
# Tables.


def judge(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """The source's check of its judge: one football head on each encoder, on three subjects."""
    subjects = ("football", "economy", "code")
    passages = {name: read_corpus(DATA / "sample" / f"{name}.jsonl")[:20] for name in subjects}
    rows = {}
    for each in [run, load_run(args.judge_run, args.device)] if args.judge_run else [run]:
        row = {"accuracy": open_head(each, str(JUDGE_SENTENCES))[1]["accuracy"]}
        row |= {name: fmean(affinities(each, JUDGE_SENTENCES, passages[name])) for name in subjects}
        rows[each.folder.name] = row
    lines = [[name, *(f"{value:.3f}" for value in row.values())] for name, row in rows.items()]
    return markdown(["encoder", "held-out accuracy", *subjects], lines), rows


def joint(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Perplexity with and without the run's residual energy, on its held-out documents."""
    figures = joint_perplexity(run, 4 if args.quick else 32, args.seed)
    return markdown(list(figures), [[f"{value:.4g}" for value in figures.values()]]), figures


OTHER_TABLES = {table.__name__: table for table in (judge, joint, speed, scaling)}


def run_table(name: str, args: argparse.Namespace) -> tuple[str, Record]:
    if name == "maps":  # which trains its own runs
        return maps(args)
    require("bench", "transformers")
    run = open_run(args.run, args.model, args.device, args.dtype)
    if name in OTHER_TABLES:
        return OTHER_TABLES[name](run, args)
    second = load_run(args.judge_run, args.device) if args.judge_run else None
    table = TABLES[name](Setting(run, args.tune, args.benchmarks))
    table.cases = [replace(c, prompts=c.prompts * args.times) for c in table.cases]
    if args.quick:
        table.cases = [replace(c, prompts=c.prompts[:QUICK_PROMPTS]) for c in table.cases]
        table.cases = table.cases[:QUICK_CASES]
    rows: dict[str, Record] = {}
    for label, method in table.methods.items():
        if rows and args.rows and label not in args.rows:
            continue
        say(f"{name}: {label}")
        records = kept_or_measured(run, table, method, args)
        row = summarise(records, next(iter(rows.values()))["records"] if rows else records)
        texts = [record["text"] for record in records]
        if "copied 8-grams" in table.columns and "merges" in run.origin:
            row |= against_sample(texts)
        if "affinity" in table.columns and second:
            row["affinity"] = fmean(affinities(second, JUDGE_SENTENCES, texts))
        rows[label] = row | {"records": records}
    if name == "curve":
        plot(rows, args.out / "curve.png")
    return f"{len(records)} texts a row, {table.tokens} tokens\n\n{layout(table, rows)}", rows


@guarded
def main() -> None:
    every: dict[str, object] = {**TABLES, **OTHER_TABLES, "maps": maps}
    listing = [f"  {name:12} {table.__doc__}" for name, table in every.items()]
    parser = Parser(f"{__doc__}\ntables:\n" + "\n".join(listing))
    parser.add_run_flags()
    add = parser.add_argument
    add("tables", nargs="*", default=["topics", "digits"], metavar="TABLE", help="see above")
    add("--quick", action="store_true", help="a few texts a row: a check, not a measurement")
    add("--times", type=number(int, 1, 10), default=1, help="so many times as many texts a row")
    add("--rows", nargs="+", metavar="METHOD", help="only these rows, besides the first")
    add("--tune", action="store_true", help="use the tuning topics and prompts")
    add("--judge-run", metavar="DIR", help="a second run, whose encoder judges affinity")
    add("--benchmarks", type=Path, metavar="DIR", help="FUDGE's topic_data folder")
    add("--out", type=Path, default=OUT / "bench", metavar="DIR", help="where the JSON goes")
    add("--data", type=Path, help="maps: the corpus")
    add("--language", choices=("en", "pt"), default="en", help="maps: of prompts and sentences")
    add("--train", default="", metavar="FLAGS", help='maps: for train.py, such as "--steps 2000"')
    add("--gguf", nargs=2, metavar="FILE", help="speed: float32 and bfloat16 files for llama-bench")
    add("--compile", action="store_true", help="speed: also time the compiled encoder")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(every):
        raise InputError(f"no table '{unknown.pop()}'; --help lists them")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.tables:
        text, rows = run_table(name, args)
        print(f"## {name}\n\n{text}\n", flush=True)
        suffix = "-tune" * args.tune + "-quick" * args.quick
        result = {"flags": vars(args), "rows": rows}
        (args.out / f"{name}{suffix}.json").write_text(json.dumps(result, indent=1, default=str))


if __name__ == "__main__":
    main()
