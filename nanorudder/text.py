"""Text on disk: corpora, sentence files and prompt files.

Every file goes through `read_lines`, so a byte-order mark, Windows line ends, blank lines,
trailing spaces and decomposed accents make no difference anywhere in the project.
"""

import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent.parent
# A wheel installs data/ inside the package, where it cannot clash with another project's.
DATA = HERE / "nanorudder/data" if (HERE / "nanorudder/data").is_dir() else HERE / "data"
CORPUS_SUFFIXES = (".txt", ".md", ".jsonl")
# Size limits, in bytes. A file is read whole, and every state of a sentence file is kept.
CORPUS_LIMIT, FILE_LIMIT, SENTENCES_LIMIT = 2_000_000_000, 20_000_000, 100_000


class InputError(ValueError):
    """A fault that the user can mend. The scripts print it as one line."""


def tidy_prompt(text: str) -> str:
    """Composed accents. A prompt's spaces and blank lines are its author's choice."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


def tidy(text: str) -> str:
    """Composed accents, no trailing spaces, no blank lines."""
    lines = tidy_prompt(text).split("\n")
    return "\n".join(line.rstrip() for line in lines if line.strip())


def check_size(name: Path, files: list[Path], limit: int) -> None:
    if (size := sum(file.stat().st_size for file in files)) > limit:
        raise InputError(f"{name} has {size:,} bytes; the limit is {limit:,}")


def numbered_lines(path: Path, limit: int) -> list[tuple[int, str]]:
    """The lines that hold something, each with the number that an editor shows for it."""
    check_size(path, [path], limit)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return [(n, tidy(line)) for n, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_lines(path: Path, limit: int = FILE_LIMIT) -> list[str]:
    return [line for _, line in numbered_lines(path, limit)]


def read_records(path: Path, limit: int = FILE_LIMIT) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file, each with its place, for error messages."""
    for number, line in numbered_lines(path, limit):
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{place}: not JSON ({error.msg})") from None
        if not isinstance(record, dict):
            raise InputError(f"{place}: not a JSON object")
        yield place, record


def read_texts(path: Path, limit: int = FILE_LIMIT) -> Iterator[str]:
    """The `text` field of each object of a JSON Lines file."""
    for place, record in read_records(path, limit):
        if not isinstance(record.get("text"), str):
            raise InputError(f'{place}: needs a "text" field that is a string')
        yield tidy(record["text"])


def corpus_files(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        files = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in CORPUS_SUFFIXES
            and file.is_file()
            and file.stat().st_size
            and not file.name.startswith(".")
        ]
    if not files:
        raise InputError(f"{path} holds no text in {', '.join(CORPUS_SUFFIXES)} files")
    check_size(path, files, CORPUS_LIMIT)
    return files


def read_corpus(path: Path) -> list[str]:
    """Documents: a text file is one, JSON Lines holds one a line, a folder holds such files."""
    documents: list[str] = []
    for file in corpus_files(path):
        if file.suffix.lower() == ".jsonl":
            documents += filter(None, read_texts(file, CORPUS_LIMIT))
        else:
            documents.append("\n".join(read_lines(file, CORPUS_LIMIT)))
    return documents


def read_examples(name: str) -> tuple[list[str], list[str]]:
    """The examples and counter-examples of a sentence file, given by path or by bundled name."""
    bundled = {file.stem: file for file in sorted((DATA / "costs").glob("*.txt"))}
    path = Path(name) if Path(name).is_file() else bundled.get(name)
    if path is None:
        raise InputError(f"'{name}' is neither a file nor one of: {', '.join(bundled)}")
    lines = [line.strip() for line in read_lines(path, SENTENCES_LIMIT)]
    divide = lines.index("---") if "---" in lines else len(lines)
    examples = list(dict.fromkeys(lines[:divide]))
    counters = [line for line in dict.fromkeys(lines[divide:]) if line != "---"]
    if not examples:
        raise InputError(f"{path} has no example before its '---' line")
    return examples, counters
