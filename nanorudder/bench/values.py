"""The bench's table of whether a schema harms what is extracted. For a chat model."""

import argparse
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Any

from nanorudder.bench.cases import BENCH, rows_of
from nanorudder.bench.figures import Record, kept_row, markdown
from nanorudder.writing.generate import generate
from nanorudder.writing.planner import Planner
from runs import Run

ROWS: dict[str, dict[str, Any]] = {
    "no schema, 128 tokens": {"tokens": 128},
    "--schema": {},
}


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no object or list, with the last key on the way to it."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from leaves(child, key)
    elif isinstance(value, list):
        for child in value:
            yield from leaves(child, name)
    else:
        yield name, value


def names_in(schema: dict[str, Any]) -> list[str]:
    fields = schema["properties"].items()
    return [n for key, each in fields for n in (names_in(each) if "properties" in each else [key])]


def parsed(text: str) -> Any:
    """The first JSON object in a text, whatever stands round it."""
    for opening in re.finditer(r"\{", text):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode(text, opening.start())[0]
    return None


def plain(value: Any) -> Any:
    """So that 12, 12.0 and "12" are one value, which is generous to the row without a schema."""
    with suppress(ValueError):
        return float(str(value))
    return str(value).strip().lower()


def right_fields(text: str, values: dict[str, Any]) -> list[bool]:
    found = {(name, plain(value)) for name, value in leaves(parsed(text))}
    return [(name, plain(value)) in found for name, value in leaves(values)]


def extract(run: Run, row: str, args: argparse.Namespace) -> list[Record]:
    schemas = json.loads((BENCH / "values" / "schemas.json").read_text(encoding="utf-8"))
    cases = rows_of(f"values/{'tune' if args.tune else 'test'}.jsonl")[: args.most]
    prompts = []
    for case in cases:
        schema = schemas[case["schema"]]
        asked = f"Extract as JSON, with the keys {', '.join(names_in(schema))}: {case['message']}"
        prompts.append({"prompt": asked, "schema": schema if "--schema" in row else None})
    texts = generate(Planner(run), prompts, chat=True, seed=args.seed, **ROWS[row])
    pairs = zip(texts, cases, strict=True)
    return [t.record() | {"right": right_fields(t.text, case["values"])} for t, case in pairs]


def values(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Fields that are extracted rightly from short messages, with and without their schema."""
    found = {row: kept_row(run, args, row, partial(extract, run, row, args)) for row in ROWS}
    lines = []
    for row, records in found.items():
        right = [field for record in records for field in record["right"]]
        valid = f"{fmean(r['satisfied'] for r in records):.0%}" if "--schema" in row else ""
        ended = fmean(record["finish_reason"] == "stop" for record in records)
        lines.append([row, f"{fmean(right):.1%} of {len(right)}", valid, f"{ended:.0%}"])
    return markdown(["method", "fields right", "valid", "ended by itself"], lines), found
