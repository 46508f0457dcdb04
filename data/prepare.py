"""Write a corpus into data/, and print its credit and terms.

python data/prepare.py house          # offline: walks through data/house.txt, as data/house.jsonl
python data/prepare.py shakespeare    # downloads 1.1 MB of plays, as data/shakespeare.txt
python data/prepare.py bbc            # downloads 2,127 news articles, 4.8 MB, as data/bbc.jsonl
"""

import argparse
import hashlib
import io
import json
import random
import re
import sys
import zipfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.request import urlopen

GITHUB = "https://raw.githubusercontent.com"
WALKS = 3000
MOVES = 40  # in each walk
Doors = dict[str, dict[str, str]]  # for each room, where "north" and so on lead


class Corpus(NamedTuple):
    url: str  # pinned to one commit
    sha256: str | None  # a map may be changed, so it has none
    terms: str
    file: str
    convert: Callable[[bytes], bytes]


def places_in(drawing: str) -> dict[str, tuple[int, int]]:
    """The line and column at which each room's name begins on a map."""
    lines = enumerate(drawing.splitlines())
    return {room[0]: (i, room.start()) for i, line in lines for room in re.finditer(r"\w+", line)}


def doors_in(drawing: str) -> Doors:
    """A door is a row of - between two names, or a | between their first letters."""
    lines = drawing.splitlines()
    places = places_in(drawing)
    doors: Doors = {room: {} for room in places}
    for room, (line, column) in places.items():
        for other, place in places.items():
            gap = lines[line][column + len(room) : place[1]]
            if place[0] == line and set(gap) == {"-"}:
                doors[room]["east"] = other
                doors[other]["west"] = room
            if place == (line + 2, column) and lines[line + 1][column:].startswith("|"):
                doors[room]["south"] = other
                doors[other]["north"] = room
    if not doors or not all(doors.values()):
        raise ValueError("a map needs rooms, each with a door; see data/house.txt")
    return doors


def walks(drawing: bytes) -> bytes:
    """Random walks, such as "Start hall east stairs south kitchen", as JSON Lines."""
    doors = doors_in(drawing.decode("utf-8-sig"))
    dice = random.Random(0)
    lines = []
    for _ in range(WALKS):
        room = dice.choice(sorted(doors))
        text = f"Start {room}"
        for _ in range(MOVES):
            way = dice.choice(sorted(doors[room]))
            room = doors[room][way]
            text += f" {way} {room}"
        lines.append(json.dumps({"text": text}) + "\n")
    return "".join(lines).encode()


def articles(archive: bytes) -> bytes:
    """Each distinct article as JSON Lines. Members are named bbc-fulltext/bbc/TOPIC/NNN.txt."""
    topics: dict[str, str] = {}
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        for name in sorted(members.namelist()):
            path = PurePosixPath(name)
            if path.match("bbc-fulltext/bbc/*/*.txt"):
                text = members.read(name).decode(errors="replace")  # one article has a stray byte
                lines = [line.strip() for line in text.splitlines() if line.strip()]
                topics.setdefault("\n".join(lines), path.parent.name)
    records = (json.dumps({"topic": topic, "text": text}) for text, topic in topics.items())
    return "".join(f"{record}\n" for record in records).encode()


CORPORA = {
    "bbc": Corpus(
        f"{GITHUB}/HichamSad/News-Categorizer-NeuralFH/"  # a third party's copy
        "edcb13afe38e29a5924cf318427e5120462b305b/bbc-fulltext.zip",
        "3b63088333102316c4780aff395f5eebd3cebfdb117691af7e8380905ccff8bd",
        "BBC News set: D. Greene and P. Cunningham, ICML 2006. "
        "The articles are copyright BBC, and for non-commercial research only.",
        "bbc.jsonl",
        articles,
    ),
    "house": Corpus(
        Path(__file__).resolve().with_name("house.txt").as_uri(),
        None,
        "Random walks through a house. With --copy, they are through a map of your own.",
        "house.jsonl",
        walks,
    ),
    "shakespeare": Corpus(
        f"{GITHUB}/karpathy/char-rnn/"
        "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
        "Tiny Shakespeare: W. Shakespeare, in the public domain; put together by A. Karpathy.",
        "shakespeare.txt",
        bytes,
    ),
}


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("corpus", nargs="?", choices=CORPORA, default="bbc")
    parser.add_argument("--copy", "--zip", type=Path, help="use this copy, with no download")
    parser.add_argument("--out", type=Path, help="the file to write (default: one in data/)")
    args = parser.parse_args()
    corpus = CORPORA[args.corpus]
    out = args.out or Path(__file__).with_name(corpus.file)
    source = args.copy or corpus.url
    print(corpus.terms, file=sys.stderr)
    try:
        with args.copy.open("rb") if args.copy else urlopen(source, timeout=60) as file:
            contents = file.read()
    except (OSError, HTTPException) as error:  # the second is a download that was cut off
        sys.exit(f"error: cannot read {source}: {error}")
    found = hashlib.sha256(contents).hexdigest()
    if corpus.sha256 not in (None, found):
        sys.exit(f"error: {source} has SHA-256 {found}, not {corpus.sha256}")
    try:
        size = out.write_bytes(corpus.convert(contents))
    except ValueError as error:
        sys.exit(f"error: {source}: {error}")
    except OSError as error:
        sys.exit(f"error: cannot write {out}: {error.strerror}")
    print(f"{out}: {size:,} bytes")


if __name__ == "__main__":
    main()
