"""Rebuild the tables in docs/results.md. All but `house` and `source` need the `bench` extra.

Every method uses the same sampler, prompts and seeds, and is scored by judges that share nothing
with the planner. A table is printed as Markdown and saved, with every text, as JSON. Finished rows
are kept, so a command that was interrupted carries on where it stopped.

    python bench.py house
    python bench.py source
    python bench.py --model HuggingFaceTB/SmolLM2-135M sense digits
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import console
import disk
from console import InputError, number, say
from disk import read_examples
from nanorudder.bench import blind, judges
from nanorudder.bench.cases import Method, Setting, Table
from nanorudder.bench.figures import Record, kept_row, layout, markdown, summarise
from nanorudder.bench.growth import growth
from nanorudder.bench.harm import harm
from nanorudder.bench.house import house
from nanorudder.bench.maps import maps
from nanorudder.bench.methods import write_cases
from nanorudder.bench.news import news
from nanorudder.bench.partition import joint_perplexity
from nanorudder.bench.scope import scope
from nanorudder.bench.source import source
from nanorudder.bench.speed import speed
from nanorudder.bench.tables import TABLES
from nanorudder.bench.tree import tree
from nanorudder.bench.values import values
from nanorudder.cli import common
from nanorudder.models.hub import require
from runs import OUT, Run


def measure(run: Run, table: Table, method: Method, seed: int) -> list[Record]:
    """One record for each text of a row."""
    records = []
    for case, texts in zip(table.cases, write_cases(run, table, method, seed), strict=True):
        examples = [line for task in case.tasks for line in read_examples(task)[0]]
        written = [text.text for text in texts]
        losses = judges.implausibility(case.prompts, written)
        scores = case.judge(written)
        for prompt, text, score, loss in zip(case.prompts, texts, scores, losses, strict=True):
            record = text.record() | {"case": case.name, "attribute": case.attribute or case.name}
            record |= {"shown": prompt + text.text, "copies": judges.copies(examples, text.text)}
            records.append(record | {"score": score, "loss": loss[0], "loss_tokens": loss[1]})
    return records


def texts_table(name: str, run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    table = TABLES[name](Setting(run, args.tune))
    table.cases = [replace(c, prompts=(c.prompts * args.times)[: args.most]) for c in table.cases]
    if unknown := set(args.rows or ()) - set(table.methods):
        say(f"warning: the {name} table has no row '{unknown.pop()}'")
    rows: dict[str, Record] = {}
    for label, method in table.methods.items():
        if not args.rows or label in args.rows:
            make = partial(measure, run, table, method, args.seed)
            records = kept_row(run, args, f"{name}: {label}", make)
            baseline = next(iter(rows.values()))["records"] if rows else records
            rows[label] = summarise(records, baseline) | {"records": records}
    if not rows:
        raise InputError(f"--rows: the {name} table has {', '.join(table.methods)}")
    text = f"{len(records)} texts a row, {table.tokens} tokens\n\n{layout(table, rows)}"
    if table.blind:
        text += f"\n\n{blind.reading(name, rows, table.marks, args)}"
    return text, rows


def joint(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Perplexity with and without the run's residual energy, on its held-out documents."""
    figures = joint_perplexity(run, args.most or 32, args.seed)
    return markdown(list(figures), [[f"{value:.4g}" for value in figures.values()]]), figures


WITH_OWN_RUNS = {"house": house, "source": source, "maps": maps}
OTHER_TABLES = {t.__name__: t for t in (news, values, harm, scope, joint, speed, growth, tree)}


def run_table(name: str, args: argparse.Namespace) -> tuple[str, Record]:
    if name in WITH_OWN_RUNS:
        return WITH_OWN_RUNS[name](args)
    require("bench", "transformers")
    run = common.open_run(args)
    return OTHER_TABLES[name](run, args) if name in OTHER_TABLES else texts_table(name, run, args)


@console.script
def main() -> None:
    every: dict[str, object] = {**WITH_OWN_RUNS, **TABLES, **OTHER_TABLES}
    listing = [f"  {name:10} {table.__doc__}" for name, table in every.items()]
    parser = console.Parser(f"{__doc__}\ntables:\n" + "\n".join(listing))
    parser.add_run_flags()
    add = parser.add_argument
    add("tables", nargs="+", choices=every, metavar="TABLE", help="see above")
    add("--times", type=number(int, 1, 10), default=1, help="so many times as many texts a row")
    add("--most", type=number(int, 2), metavar="N", help="prompts for each case: a quick check")
    add("--rows", nargs="+", metavar="METHOD", help="only these rows")
    add("--tune", action="store_true", help="use the tuning topics and prompts")
    add("--marks", type=Path, nargs="+", metavar="FILE", help="each blind reader's, for one table")
    add("--out", type=Path, default=OUT / "bench", metavar="DIR", help="where the JSON goes")
    add("--task", metavar="FILE", help="source: your sentences; half of them are the judge's")
    add("--prompts", type=Path, metavar="FILE", help="source: your prompts, one a line")
    add("--judge-run", metavar="DIR", help="source: the run that judges (default: it trains one)")
    add("--data", type=Path, help="the corpus; for house a map; for scope CLINC150")
    add("--train", default="", metavar="FLAGS", help='maps: for train.py, such as "--steps 2000"')
    args = parser.parse()
    disk.check_writable(args.out / "table.json")
    for name in args.tables:
        text, rows = run_table(name, args)
        print(f"## {name}\n\n{text}\n", flush=True)
        flags = {name: value for name, value in vars(args).items() if name in args.given}
        with disk.replacing(args.out / f"{name}{'-tune' if args.tune else ''}.json") as file:
            file.write(json.dumps({"flags": flags, "rows": rows}, indent=1, default=str).encode())
