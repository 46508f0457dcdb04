"""Blind reading: a shuffled sheet with the methods hidden, and the readers' marks as a table.

A reader gets the sheet and nothing else. It returns a line of marks for each text.
"""

import itertools
import json
import random
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from console import InputError
from nanorudder.bench.figures import Record, markdown, wilson
from nanorudder.files.prompts import read_lines

RUBRIC = """\
Mark every text below by reading it. Each line has a number, the attribute asked for, and a text.
The texts are cut off at a fixed length: ignore an unfinished last sentence.

Sense: 5, natural: a person could have written it. 4, a small oddity, but it hangs together.
3, a non sequitur, a contradiction, a misused word, or pointless repetition. 2, mostly nonsense, or
a loop. 1, word salad.

Attribute: 1 if the text is about the topic or has the quality asked for, and otherwise 0. One stray
word does not count.

"""
FURTHER = {
    "stays": "its last third is still about the opening's subject, and is not a web page's footer",
    "word": "the required word is used as a word of its sentence, and is not missing or tacked on",
    "ending": "the required ending follows a finished sentence, and does not break into one",
}


def rubric(further: Sequence[str]) -> str:
    names = ", ".join(("number", "sense", "attribute", *further))
    marks = "".join(f"{name.capitalize()}: 1 if {FURTHER[name]}; else 0.\n\n" for name in further)
    return f"{RUBRIC}{marks}Write one line for each text, with spaces between: {names}.\n\n"


def shuffled(rows: dict[str, Record]) -> list[Record]:
    """The sheet's lines in their order, which is also the key."""
    lines = [
        {"method": method, "asked": record["attribute"], "text": record["shown"]}
        for method, row in rows.items()
        for record in row["records"]
    ]
    return random.Random(0).sample(lines, len(lines))


def sheet(lines: list[Record], further: Sequence[str]) -> str:
    texts = (json.dumps(line["text"], ensure_ascii=False) for line in lines)
    numbered = zip(itertools.count(1), lines, texts)
    return rubric(further) + "".join(
        f"{n}\t{line['asked']}\t{text}\n" for n, line, text in numbered
    )


def read_marks(path: Path, count: int, further: int = 0) -> list[list[int]]:
    rows = [" ".join(line.split()) for line in read_lines(path)]
    valid = [
        row.split() for row in rows if re.fullmatch(rf"\d+ [1-5]( [01]){{{1 + further}}}", row)
    ]
    marks = {int(number): [*map(int, rest)] for number, *rest in valid}
    if len(rows) != count or sorted(marks) != [*range(1, count + 1)]:
        raise InputError(f"{path} needs {count} lines, each as the sheet's rubric says")
    return [marks[number] for number in sorted(marks)]


def verdicts(lines: list[Record], methods: list[str], further: Sequence[str]) -> str:
    """A text makes sense at 4 or 5. The interval counts texts, since readers mostly agree."""
    table, names = [], ("sense", "attribute", *further)
    for method in methods:
        own = [line for line in lines if line["method"] == method]
        read = [marks for x in own for marks in zip(*(x[name] for name in names), strict=True)]
        passed = [(sense >= 4, *rest) for sense, *rest in read]
        shares = [fmean(column) for column in (*zip(*passed, strict=True), map(all, passed))]
        interval = "({:.0%}-{:.0%})".format(*wilson(shares[-1], len(own)))
        table.append([method, *(f"{share:.0%}" for share in shares), interval])
    agree = fmean(len({s >= 4 for s in line["sense"]}) == 1 for line in lines)
    text = markdown(["method", *names, "all", "interval"], table)
    return f"{text}\n\nThe readers agree on sense for {agree:.0%} of the texts."


def reading(name: str, rows: dict[str, Record], further: Sequence[str], args: Namespace) -> str:
    """Writes the sheet; or, with the readers' marks, gives their table."""
    lines, path = shuffled(rows), args.out / f"{name}-sheet.txt"
    if not args.marks:
        path.write_text(sheet(lines, further), encoding="utf-8")
        return f"Have {path} read blind, then repeat this command with --marks FILE..."
    if not path.exists() or path.read_text(encoding="utf-8") != sheet(lines, further):
        raise InputError(f"{path} is not the sheet of these texts, so the marks cannot be theirs")
    readers = [read_marks(each, len(lines), len(further)) for each in args.marks]
    for line, *marks in zip(lines, *readers, strict=True):
        line |= zip(("sense", "attribute", *further), zip(*marks, strict=True), strict=True)
    (args.out / f"{name}-marked.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    return verdicts(lines, list(rows), further)
