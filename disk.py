"""Reading and writing files: the text that users bring, and the tensors that the scripts store.

This is plumbing. None of it is needed to follow the five scripts.
"""

import hashlib
import io
import json
import os
import re
import sys
import tempfile
import time
import unicodedata
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from console import InputError, needs_package, several

FORMAT = 4  # of stored files
HERE = Path(__file__).parent
# A wheel installs data/ inside the package, where it cannot clash with another project's.
DATA = HERE / "nanorudder/data" if (HERE / "nanorudder/data").is_dir() else HERE / "data"


# ---------------------------------------------------------------------------------------------
# Stored files. They are written whole or not at all, carry a format version, and hold no code.


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make the file's folder, and name the file in any fault."""
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Fail now, and not after the work."""
    with writing_to(path):
        tempfile.TemporaryFile(dir=path.parent).close()


def sweep(folder: Path, seconds: float = 600) -> None:
    """Remove the half-written files that a killed process left so long ago."""
    for partial in folder.glob("[0-9a-f]" * 32 + ".partial"):  # named by `replacing`
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime >= seconds:
                partial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is complete."""
    with writing_to(path):
        sweep(path.parent)
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")  # each thread has its own
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def save_file(path: Path, kind: str, contents: dict[str, Any], overwrite: bool = True) -> None:
    written = path if overwrite else path.with_stem(f"{path.stem[:40]}-{uuid.uuid4().hex[:8]}")
    with replacing(written) as file:
        try:
            torch.save({"format": FORMAT, "kind": kind, **contents}, file)
        except RuntimeError:  # which is how torch reports a failed write
            raise InputError(f"cannot write {path}; is the disk full?") from None
    if not overwrite:
        try:
            path.touch(exist_ok=False)  # of several writers, exactly one succeeds
        except FileExistsError:
            raise InputError(f"{path} exists, so this {kind} is kept as {written}") from None
        written.replace(path)


def load_file(path: Path, kind: str, mmap: bool = False) -> dict[str, Any]:
    if not os.path.exists(path):  # Path.exists raises on a name that is too long
        raise InputError(f"cannot find {path}")
    path.open("rb").close()  # a forbidden file is reported as such, not as damaged
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception:  # damage surfaces as errors of many kinds
        raise InputError(f"{path} is damaged, or is no {kind} file") from None
    if not isinstance(contents, dict) or contents.get("kind") != kind:
        raise InputError(f"{path} is no {kind} file")
    if contents["format"] > FORMAT:
        raise InputError(f"{path} has format {contents['format']}; it needs a newer nanorudder")
    return contents


def cached_file(path: Path, kind: str, make: Callable[[], dict], mmap: bool = False) -> dict:
    """What `make` gives. It is worked out again only if its file is missing or damaged."""
    with suppress(InputError):
        return load_file(path, kind, mmap)
    check_writable(path)
    save_file(path, kind, make())
    return load_file(path, kind, mmap)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


# ---------------------------------------------------------------------------------------------
# Text files. A byte-order mark, line ends, trailing spaces and decomposed accents do not matter.

FILE_LIMIT = 20_000_000  # bytes; a file is read whole
Records = Iterator[tuple[str, dict[str, Any]]]  # each with its place, for error messages


class OtherContents(InputError):
    """The file is well formed, but holds nothing, or something else than was asked for."""


class EmptyFile(OtherContents):
    """It holds nothing but white space."""


def composed(text: str) -> str:
    """Composed accents. A prompt gets no more: its spaces are its author's choice."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


def tidy(text: str) -> str:
    """Composed accents, no trailing spaces, and one blank line between paragraphs."""
    lines = (line.rstrip() for line in composed(text).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")


def check_size(name: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{name} has {size:,} bytes; the limit is {limit:,}")


def read_text(path: Path, limit: int = FILE_LIMIT) -> str:
    """The whole of a file, or of standard input if the path is `-`."""
    if str(path) == "-":
        contents = sys.stdin.buffer.read(limit + 1)
    elif not os.path.exists(path):
        raise InputError(f"cannot find {path}")
    else:
        check_size(path, path.stat().st_size, limit)
        contents = path.read_bytes()
    check_size(path, len(contents), limit)  # a pipe has no size beforehand
    try:
        text = io.TextIOWrapper(io.BytesIO(contents), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16, and in nearly every binary file
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise EmptyFile(f"{path} is empty")
    return text


def placed_lines(path: Path, text: str) -> list[tuple[str, str]]:
    """The lines that hold something, each with its place as an editor shows it."""
    numbered = enumerate(text.split("\n"), 1)
    return [(f"{path}, line {n}", line) for n, line in numbered if line.strip()]


def parse_json(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # a huge integer is a ValueError too
        reason = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        brief = reason if "\n" in text.strip() else reason.partition(":")[0]  # or with its line
        raise InputError(f"{place}: not JSON ({brief[:80]})") from None


def is_chat(value: Any, key: str) -> bool:
    """Whether it is a list of messages, and not of records with this key."""
    items = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return any("role" in item and not item.keys() & {key, "messages"} for item in items)


def as_record(value: Any, key: str, place: str) -> dict[str, Any]:
    """A bare string stands for an object with that key alone, and a bare chat for `messages`."""
    if isinstance(value, str):
        return {key: value}
    if is_chat(value, key):
        return {"messages": value}
    if not isinstance(value, dict):
        raise OtherContents(f"{place}: not a JSON object")
    return value


def json_lines(path: Path, text: str, key: str) -> Records:
    for place, line in placed_lines(path, text):
        yield place, as_record(parse_json(line, place), key, place)


def not_here(path: Path, text: str, key: str) -> Records:
    needs_package(f"{path}: this kind of file")


# How each kind of file with records is read. Importing the package fills in the last three.
READERS: dict[str, Callable[[Path, str, str], Records]] = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
}
READERS |= dict.fromkeys((".json", ".csv", ".tsv"), not_here)


def read_records(path: Path, key: str = "text", limit: int = FILE_LIMIT) -> Records:
    """A file's records, read as its suffix says, and otherwise as JSON Lines."""
    reader = READERS.get(path.suffix.lower(), json_lines)
    return reader(path, read_text(path, limit), key)


def string_in(record: dict[str, Any], key: str, place: str) -> str:
    if key not in record:
        found = ", ".join(map(repr, list(record)[:8]))
        raise OtherContents(f'{place}: needs a "{key}" field that is a string; it has {found}')
    if not isinstance(record[key], str):
        raise OtherContents(f'{place}: its "{key}" field is {record[key]!r:.40}, and not a string')
    return record[key]


def read_texts(path: Path, limit: int = FILE_LIMIT) -> Sequence[str]:
    """The `text` field of each record."""
    records = read_records(path, limit=limit)
    return [tidy(string_in(record, "text", place)) for place, record in records]


def read_contrasts(path: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """The prefix, the positives and the negatives of each of nce_train.py's records."""
    for place, fields in read_records(path):
        if not isinstance(fields.get("prefix"), str):
            raise InputError(f'{place}: "prefix" must be a string')
        sides = []
        for side in ("positives", "negatives"):
            texts = fields.get(side)
            if not (texts and isinstance(texts, list) and all(isinstance(t, str) for t in texts)):
                raise InputError(f'{place}: "{side}" must be a list of one or more strings')
            sides.append([tidy(text) for text in texts])
        yield tidy(fields["prefix"]), sides[0], sides[1]


# ---------------------------------------------------------------------------------------------
# Sentence files: examples, then a dividing line, then counter-examples.

SENTENCES_LIMIT = 100_000  # bytes; every state of a sentence file is kept
RULE = r"[-_*=~#+\u2010-\u2015\u2212\u2500-\u257f]"  # what people draw a dividing line with
DIVIDER = rf"(?:{RULE}|[\s./\\|])+"
Sentences = tuple[list[str], list[str]]  # examples and counter-examples


def read_examples(name: str | Sequence[str]) -> Sentences:
    """Of a sentence file, given by its path, by its bundled name, or as a list of its lines."""
    if not isinstance(name, str | os.PathLike):
        lines = several(name)
        if not all(isinstance(line, str) for line in lines):
            raise InputError("sentences are given by a file's name, or as a list of strings")
        return divide([(f"sentence {n}", line) for n, line in enumerate(lines, 1)], "the list")
    bundled = {file.stem: file for file in sorted((DATA / "costs").glob("*.txt"))}
    path = Path(name) if os.path.isfile(name) else bundled.get(str(name))
    if path is None:
        raise InputError(f"'{name}' is neither a file nor one of: {', '.join(bundled)}")
    if path.suffix.lower() not in READERS:
        return divide(placed_lines(path, read_text(path, SENTENCES_LIMIT)), path)

    records = list(read_records(path, limit=SENTENCES_LIMIT))
    texts = [(place, string_in(record, "text", place)) for place, record in records]
    for column in sorted({key for _, record in records for key in record} - {"text", "id", ""}):
        if len({repr(record.get(column)) for _, record in records}) > 1:  # it may be a label
            raise InputError(
                f'{path}: every row would be an example, whatever its "{column}" says; remove '
                "that column, and put any counter-examples after a row of ---"
            )
    return divide(texts, path)


def divide(lines: list[tuple[str, str]], name: object) -> Sentences:
    """The sentences before the first dividing line, and those after it. Each has its place."""
    lines = [(place, tidy(line).strip()) for place, line in lines]
    if len(lines) > 1 and re.fullmatch("=+", lines[1][1]):  # the first line is a title
        lines = lines[2:]
    elif len(lines) > 1 and re.fullmatch(DIVIDER, lines[1][1]) and lines[1][1] != "---":
        raise InputError(
            f"{lines[1][0]}: this may underline a title, or come before counter-examples; "
            "remove the title and the rule, or divide with exactly '---'"
        )
    examples: dict[str, None] = {}
    counters: dict[str, None] = {}
    side = examples
    for place, line in lines:
        if re.fullmatch(DIVIDER, line):
            side = counters
        elif re.match(rf"{RULE}{{3,}}\s|-{{3}}", line) or re.search(r"\s-{3,}$", line):
            raise InputError(f"{place}: a dividing line is '---', with nothing else on it")
        elif line:
            side[line] = None
    if not examples:
        raise InputError(f"{name} has no example before its '---' line")
    return list(examples), list(counters)
