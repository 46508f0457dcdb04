"""Download the BBC News corpus (2,127 articles, 4.8 MB) and write it as JSON Lines.

python data/prepare.py
python train.py --wm 1 --sigreg-z --data data/bbc.jsonl
"""

import argparse
import hashlib
import io
import json
import sys
import urllib.request
import zipfile
from pathlib import Path, PurePosixPath

# A third party's copy, pinned to one commit.
URL = (
    "https://raw.githubusercontent.com/HichamSad/News-Categorizer-NeuralFH/"
    "edcb13afe38e29a5924cf318427e5120462b305b/bbc-fulltext.zip"
)
SHA256 = "3b63088333102316c4780aff395f5eebd3cebfdb117691af7e8380905ccff8bd"
TERMS = (
    "BBC News set: D. Greene and P. Cunningham, ICML 2006. "
    "The articles are copyright BBC, and for non-commercial research only."
)


def articles(archive: bytes) -> dict[str, str]:
    """Each distinct article, with its topic. Members are named bbc-fulltext/bbc/TOPIC/NNN.txt."""
    topics: dict[str, str] = {}
    with zipfile.ZipFile(io.BytesIO(archive)) as members:
        for name in sorted(members.namelist()):
            path = PurePosixPath(name)
            if path.match("bbc-fulltext/bbc/*/*.txt"):
                text = members.read(name).decode(errors="replace")  # one article has a stray byte
                lines = [line.strip() for line in text.splitlines() if line.strip()]
                topics.setdefault("\n".join(lines), path.parent.name)
    return topics


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--zip", type=Path, help="use this copy of the archive, with no download")
    default = Path(__file__).with_name("bbc.jsonl")
    parser.add_argument("--out", type=Path, default=default, help="default: data/bbc.jsonl")
    args = parser.parse_args()
    print(TERMS, file=sys.stderr)
    try:
        with args.zip.open("rb") if args.zip else urllib.request.urlopen(URL, timeout=60) as source:
            archive = source.read()
    except OSError as error:
        sys.exit(f"error: cannot read {args.zip or URL}: {error}")
    if (found := hashlib.sha256(archive).hexdigest()) != SHA256:
        sys.exit(f"error: {args.zip or URL} has SHA-256 {found}, not {SHA256}")
    lines = [
        json.dumps({"topic": topic, "text": text}) for text, topic in articles(archive).items()
    ]
    args.out.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"{args.out}: {len(lines)} articles")


if __name__ == "__main__":
    main()
