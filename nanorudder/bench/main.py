"""Rebuild the tables in docs/results.md. Needs the `bench` extra.

Every method uses the same sampler, prompts and seeds, and is scored by judges that share nothing
with the planner. A table is printed as Markdown and saved, with every text, as JSON. Finished rows
are kept, so a command that was interrupted carries on where it stopped.

    python bench.py --model HuggingFaceTB/SmolLM2-135M --quick
    python bench.py --model HuggingFaceTB/SmolLM2-135M topics digits
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from costs import open_head
from nanorudder.bench import blind, judges
from nanorudder.bench.cases import Case, Method, Setting, Table
from nanorudder.bench.figures import (
    Record,
    affinities,
    against_sample,
    code_digest,
    kept,
    layout,
    markdown,
    plot,
    summarise,
)
from nanorudder.bench.growth import growth
from nanorudder.bench.harm import harm
from nanorudder.bench.inside import processor
from nanorudder.bench.maps import maps
from nanorudder.bench.methods import write_cases
from nanorudder.bench.partition import joint_perplexity
from nanorudder.bench.scaling import scaling, waiting
from nanorudder.bench.speed import guesses, speed
from nanorudder.bench.tables import TABLES
from nanorudder.bench.tree import tree
from nanorudder.cli import Parser, guarded, number, say
from nanorudder.continuation import Continuation
from nanorudder.files import OUT, check_writable, digest
from nanorudder.hub import require
from nanorudder.resampling import load_residual
from nanorudder.runs import Run, load_run, open_run
from nanorudder.text import DATA, InputError, read_corpus, read_examples

QUICK_PROMPTS = 5
QUICK_CASES = 2
JUDGE_SENTENCES = DATA / "bench" / "judge.txt"  # on football; no planner sees them


def verdicts(run: Run, table: Table, case: Case, texts: list[Continuation]) -> list[Record]:
    judged = [text.text for text in texts]
    examples, records = [line for task in case.tasks for line in read_examples(task)[0]], []
    for prompt, text, part, score in zip(
        case.prompts, texts, judged, case.judge(judged), strict=True
    ):
        if text.answer:  # to a question, or to a request that a blind reader must not see
            prompt = f"Question: {prompt}\nAnswer: " if table.chat else ""
        record = text.record() | {"case": case.name, "attribute": case.attribute or case.name}
        record |= {"shown": prompt + text.text, "judged": part, "score": score}
        record |= {"copies": judges.copies(examples, part), "stopped": text.room > 0}
        record |= {"lists": judges.lists(case.limits.get("require", []), part)}
        record |= {"falsely satisfied": bool(text.matcher and text.satisfied and not score)}
        records.append(record | {"empty": not part.strip(), "markup": "<|" in part})
    return records


def measure(run: Run, table: Table, method: Method, seed: int) -> list[Record]:
    """One record for each text of a row."""
    written = zip(table.cases, write_cases(run, table, method, seed), strict=True)
    records = [record for case, texts in written for record in verdicts(run, table, case, texts)]
    judged = [record["judged"] for record in records]
    before = [record["shown"].removesuffix(record["judged"]) for record in records]
    for record, (loss, count) in zip(records, judges.implausibility(before, judged), strict=True):
        record |= {"loss": loss, "loss_tokens": count}
    if "proxy" in table.columns:
        for record, mark in zip(records, judges.sense_proxy(before, judged), strict=True):
            record["proxy"] = mark
    return records


def kept_or_measured(
    run: Run, table: Table, method: Method, args: argparse.Namespace
) -> list[Record]:
    cases = [
        (c.name, c.prompts, c.prompting(""), c.limits, [*map(read_examples, c.tasks + c.guards)])
        for c in table.cases
    ]
    residual = load_residual(run)["parameters"].tolist() if "residual" in method else None
    model = (run.identity, run.model.encoder.embedding.dtype, residual, code_digest())
    key = digest((model, cases, table.tokens, table.columns.count("proxy"), method, args.seed))
    return kept(args.out / "rows" / f"{key}.json", partial(measure, run, table, method, args.seed))


def judge(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """A check of the affinity judge: one football head on each encoder, on three subjects."""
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


OTHER_TABLES = {
    table.__name__: table
    for table in (harm, judge, joint, speed, guesses, waiting, scaling, growth, processor, tree)
}


def run_table(name: str, args: argparse.Namespace) -> tuple[str, Record]:
    if name == "maps":  # which trains its own runs
        return maps(args)
    require("bench", "transformers")
    run = open_run(args.run, args.model, args.device, args.dtype)
    if name in OTHER_TABLES:
        return OTHER_TABLES[name](run, args)
    second = load_run(args.judge_run, args.device) if args.judge_run else None
    table = TABLES[name](Setting(run, args.tune, args.benchmarks, args.commongen))
    table.cases = [replace(c, prompts=c.prompts * args.times) for c in table.cases]
    table.cases = [replace(c, prompts=c.prompts[: args.most]) for c in table.cases]
    if args.quick:
        table.cases = [replace(c, prompts=c.prompts[:QUICK_PROMPTS]) for c in table.cases]
        table.cases = table.cases[:QUICK_CASES]
    rows: dict[str, Record] = {}
    if unknown := set(args.rows or ()) - set(table.methods):
        say(f"warning: the {name} table has no row '{unknown.pop()}'")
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
    text = f"{len(records)} texts a row, {table.tokens} tokens\n\n{layout(table, rows)}"
    if table.blind:
        text += f"\n\n{blind.reading(name, rows, table.marks, args)}"
    return text, rows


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
    add("--most", type=number(int, 1), metavar="N", help="prompts for each case; or timed rounds")
    add("--rows", nargs="+", metavar="METHOD", help="only these rows, besides the first")
    add("--tune", action="store_true", help="use the tuning topics and prompts")
    add("--judge-run", metavar="DIR", help="a second run, whose encoder judges affinity")
    add("--benchmarks", type=Path, metavar="DIR", help="FUDGE's topic_data folder")
    add("--commongen", type=Path, metavar="FILE", help="CommonGen's commongen.dev.jsonl")
    add("--marks", type=Path, nargs="+", metavar="FILE", help="each blind reader's, for one table")
    add("--out", type=Path, default=OUT / "bench", metavar="DIR", help="where the JSON goes")
    add("--data", type=Path, help="maps: the corpus")
    add("--language", choices=("en", "pt"), default="en", help="maps: of prompts and sentences")
    add("--train", default="", metavar="FLAGS", help='maps: for train.py, such as "--steps 2000"')
    add("--gguf", nargs=2, metavar="FILE", help="speed: for llama-bench, beside each format")
    add("--compile", action="store_true", help="speed: also time the compiled encoder")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(every):
        raise InputError(f"no table '{unknown.pop()}'; --help lists them")
    check_writable(args.out / "table.json")
    for name in args.tables:
        text, rows = run_table(name, args)
        print(f"## {name}\n\n{text}\n", flush=True)
        suffix = "-tune" * args.tune + "-quick" * args.quick
        result = {"flags": vars(args), "rows": rows}
        (args.out / f"{name}{suffix}.json").write_text(json.dumps(result, indent=1, default=str))


if __name__ == "__main__":
    main()
