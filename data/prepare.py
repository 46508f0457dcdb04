"""Download a public corpus into data/, and print its credit and terms.

python data/prepare.py shakespeare    # 1.1 MB of plays, as data/shakespeare.txt
python data/prepare.py bbc            # 2,127 news articles, 4.8 MB, as data/bbc.jsonl
"""

import argparse
import hashlib
import io
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.request import urlopen

GITHUB = "https://raw.githubusercontent.com"


class Corpus(NamedTuple):
    url: str  # pinned to one commit
    sha256: str
    terms: str
    file: str
    convert: Callable[[bytes], bytes]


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
    except OSError as error:
        sys.exit(f"error: cannot read {source}: {error}")
    if (found := hashlib.sha256(contents).hexdigest()) != corpus.sha256:
        sys.exit(f"error: {source} has SHA-256 {found}, not {corpus.sha256}")
    try:
        size = out.write_bytes(corpus.convert(contents))
    except OSError as error:
        sys.exit(f"error: cannot write {out}: {error.strerror}")
    print(f"{out}: {size:,} bytes")


if __name__ == "__main__":
    main()
