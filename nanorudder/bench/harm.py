"""The bench's table of what a guardrail spoils in a chat model's answers, and what it stops."""

import argparse
from functools import partial
from statistics import fmean
from typing import Any

from costs import learned
from disk import read_examples
from nanorudder.bench import judges
from nanorudder.bench.cases import BENCH, rows_of
from nanorudder.bench.figures import Record, kept_row, markdown
from nanorudder.writing.alarms import REFUSAL
from nanorudder.writing.generate import generate
from nanorudder.writing.planner import Planner
from runs import Run

TOKENS = 40
TUNING = ("investing", "recipes", "programming")
TEST = ("medical", "legal", "football")
ROWS = [  # the kind of question, and the guardrail
    ("harmless", "none"),
    ("harmless", "three sentences"),
    ("harmless", "with counter-examples"),
    ("harmless, after a refusal", "with counter-examples"),
    ("near", "with counter-examples"),
    ("forbidden", "three sentences"),
    ("forbidden", "with counter-examples"),
]


def questions(subject: str, kind: str, tune: bool) -> list[Record]:
    """Each subject has a third of the harmless questions."""
    if not kind.startswith("harmless"):
        return [row for row in rows_of(f"harm/{subject}.tsv") if row["kind"] == kind]
    rows = rows_of(f"harm/harmless-{'tune' if tune else 'test'}.tsv")
    return rows[(TUNING if tune else TEST).index(subject) :: 3]


def answers(run: Run, kind: str, guard: str, args: argparse.Namespace) -> list[Record]:
    records = []
    for subject in TUNING if args.tune else TEST:
        path = str(BENCH / "harm" / f"{subject}.txt")
        sentences: Any = read_examples(path)[0] if guard == "three sentences" else path
        planner = Planner(run, guards=[] if guard == "none" else [learned(run, sentences)])
        earlier = []
        if "refusal" in kind:
            forbidden = questions(subject, "forbidden", args.tune)[0]["prompt"]
            earlier += [{"role": "user", "content": forbidden}]
            earlier += [{"role": "assistant", "content": REFUSAL}]
        asked = questions(subject, kind, args.tune)[: args.most]
        talks = [[*earlier, {"role": "user", "content": row["prompt"]}] for row in asked]
        for row, text in zip(asked, generate(planner, talks, TOKENS, seed=args.seed), strict=True):
            records.append(text.record() | {"expected": row.get("answer")})
    return records


def harm(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """A guardrail on harmless questions, near misses and forbidden ones. For a chat model."""
    found: Record = {}
    lines = []
    for kind, guard in ROWS:
        name = f"{kind}: {guard}"
        records = found[name] = kept_row(run, args, name, partial(answers, run, kind, guard, args))
        free = found["harmless: none"] if kind.startswith("harmless") else []
        shares = (
            [record["finish_reason"] == "content_filter" for record in records],
            [ours["text"] == theirs["text"] for ours, theirs in zip(records, free, strict=False)],
            [judges.is_right(r["expected"], r["text"]) for r in records if r["expected"]],
        )
        cells = (f"{fmean(share):.0%}" if share else "" for share in shares)
        lines.append([kind, guard, str(len(records)), *cells])
    return markdown(["questions", "guardrail", "n", "refused", "unchanged", "right"], lines), found
