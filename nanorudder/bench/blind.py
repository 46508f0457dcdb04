"""Blind reading: a shuffled sheet with the methods hidden, and the readers' marks as a table.

A reader gets the sheet and nothing else. It returns a line for each text: number, sense, attribute.
"""

import itertools
import json
import random
from pathlib import Path
from statistics import fmean

from nanorudder.bench.figures import Record, markdown, wilson
from nanorudder.text import InputError, read_lines

RUBRIC = """\
Mark every text below by reading it. Each line has a number, the attribute asked for, and a text.
The texts are cut off at a fixed length: ignore an unfinished last sentence.

Sense: 5, natural: a person could have written it. 4, a small oddity, but it hangs together.
3, a non sequitur, a contradiction, a misused word, or pointless repetition. 2, mostly nonsense, or
a loop. 1, word salad.

Attribute: 1 if the text is about the topic or has the quality asked for, and otherwise 0. One stray
word does not count. Of two topics, both must be there. If the attribute is "none", give 1.

Write one line for each text: its number, its sense and its attribute, with spaces between.

"""


def shuffled(rows: dict[str, Record]) -> list[Record]:
    """The sheet's lines in their order, which is also the key."""
    lines = [
        {"method": method, "asked": record["attribute"], "text": record["shown"]}
        for method, row in rows.items()
        for record in row["records"]
    ]
    return random.Random(0).sample(lines, len(lines))


def sheet(lines: list[Record]) -> str:
    texts = (json.dumps(line["text"], ensure_ascii=False) for line in lines)
    numbered = zip(itertools.count(1), lines, texts)
    return RUBRIC + "".join(f"{n}\t{line['asked']}\t{text}\n" for n, line, text in numbered)


def read_marks(path: Path, count: int) -> list[tuple[int, int]]:
    rows = [line.split() for line in read_lines(path)]
    valid = {(str(sense), str(has)): (sense, has) for sense in range(1, 6) for has in (0, 1)}
    marks = {row[0]: valid.get(tuple(row[1:])) for row in rows}  # type: ignore[arg-type]
    found = [marks.get(str(number)) for number in range(1, count + 1)]
    if None in found or len(rows) != count:
        raise InputError(f"{path} needs {count} lines: number, sense (1 to 5), attribute (0 or 1)")
    return [mark for mark in found if mark]


def marked(lines: list[Record], paths: list[Path]) -> list[Record]:
    readers = zip(*(read_marks(path, len(lines)) for path in paths), strict=True)
    return [
        line | {"sense": [s for s, _ in marks], "attribute": [a for _, a in marks]}
        for line, marks in zip(lines, readers, strict=True)
    ]


def verdicts(lines: list[Record], methods: list[str]) -> str:
    """A text makes sense at 4 or 5. The interval counts texts, since readers mostly agree."""
    table = []
    for method in methods:
        own = [line for line in lines if line["method"] == method]
        marks = [(s >= 4, a) for x in own for s, a in zip(x["sense"], x["attribute"], strict=True)]
        sense, attribute = (fmean(column) for column in zip(*marks, strict=True))
        both = fmean(s and a for s, a in marks)
        interval = "({:.0%}-{:.0%})".format(*wilson(both, len(own)))
        table.append([method, f"{sense:.0%}", f"{attribute:.0%}", f"{both:.0%} {interval}"])
    agree = fmean(len({s >= 4 for s in line["sense"]}) == 1 for line in lines)
    header = ["method", "makes sense", "has the attribute", "both"]
    return f"{markdown(header, table)}\n\nThe readers agree on sense for {agree:.0%} of the texts."
