"""Text on disk: corpora, sentence files and prompt files. A file's suffix says how it is read.

Every file goes through `read_text`, so a byte-order mark, Windows line ends, trailing spaces and
decomposed accents make no difference anywhere in the project.
"""

import csv
import io
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent.parent
# A wheel installs data/ inside the package, where it cannot clash with another project's.
DATA = HERE / "nanorudder/data" if (HERE / "nanorudder/data").is_dir() else HERE / "data"
DELIMITERS = {".csv": ",", ".tsv": "\t"}
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", *DELIMITERS)
LIMITS = ("require", "end_with", "match", "schema")  # the fields that may go with a prompt
# Size limits, in bytes. A file is read whole, and every state of a sentence file is kept.
CORPUS_LIMIT, FILE_LIMIT, SENTENCES_LIMIT = 2_000_000_000, 20_000_000, 100_000
RULE = r"[-_*=~#+\u2010-\u2015\u2212\u2500-\u257f]"  # what people draw a dividing line with
Records = Iterator[tuple[str, dict[str, Any]]]  # each with its place, for error messages


class InputError(ValueError):
    """A fault that the user can mend. The scripts print it as one line."""


class MissingField(InputError):
    """The file is well formed, but holds something else."""


def tidy_prompt(text: str) -> str:
    """Composed accents. A prompt's spaces and blank lines are its author's choice."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


def tidy(text: str) -> str:
    """Composed accents, no trailing spaces, and one blank line between paragraphs."""
    lines = (line.rstrip() for line in tidy_prompt(text).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")


def check_size(name: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{name} has {size:,} bytes; the limit is {limit:,}")


def read_text(path: Path, limit: int = FILE_LIMIT) -> str:
    """The whole of a file, or of standard input if the path is `-`."""
    if str(path) == "-":
        contents = sys.stdin.buffer.read(limit + 1)
    elif not os.path.exists(path):  # Path.exists raises on a name that is too long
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
        raise InputError(f"{path} is empty")
    return text


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that hold something, each with the number that an editor shows for it."""
    return [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_lines(path: Path, limit: int = FILE_LIMIT) -> list[str]:
    return [tidy(line) for _, line in numbered_lines(read_text(path, limit))]


def parse_json(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # a huge integer is a ValueError too
        reason = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        brief = reason if "\n" in text.strip() else reason.partition(":")[0]  # or with its line
        raise InputError(f"{place}: not JSON ({brief[:80]})") from None


def table_rows(path: Path, text: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[tuple[str, list]]:
    """The rows that hold something, each with its place."""
    csv.field_size_limit(CORPUS_LIMIT)
    lines = (line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    mark = DELIMITERS[path.suffix.lower()]
    reader = csv.reader(lines, delimiter=mark, quoting=quoting, skipinitialspace=True, strict=True)
    try:
        return [(f"{path}, line {reader.line_num}", row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        if mark == "\t" and quoting != csv.QUOTE_NONE:  # in much TSV, quotation marks are only text
            return table_rows(path, text, csv.QUOTE_NONE)
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def table_records(path: Path, text: str, field: str) -> Records:
    # If the column is there but would not be found, the refusal names the cause.
    start = text[:10_000].lstrip(',;\t" \n')
    found = re.search(rf'(^|[,;\t|])[ "]*{field}[ "]*($|[,;\t|])', start, re.I | re.M)
    if found and set(found.groups()) - {"", DELIMITERS[path.suffix.lower()]}:
        raise MissingField(f"{path}: a .csv file needs commas and a .tsv file tabs, not semicolons")
    if found and "\n" in start[: found.start()]:
        raise MissingField(f"{path}: the header must be the first row; remove the title above it")
    rows = table_rows(path, text)
    header = [name.strip().lower() for _, names in rows[:1] for name in names]
    if twice := [name for name in (field, *LIMITS) if header.count(name) > 1]:
        raise InputError(f'{path} has more than one "{twice[0]}" column')
    for place, row in rows[1:]:
        if any(row[len(header) :]):
            raise InputError(f"{place}: more cells than the header {header} has")
        yield place, dict(zip(header, row + [""] * len(header), strict=False))


def is_chat(value: Any, field: str) -> bool:
    """Whether it is a list of messages, and not of records."""
    items = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return any("role" in item and not item.keys() & {field, "messages"} for item in items)


def read_records(path: Path, limit: int = FILE_LIMIT, field: str = "text") -> Records:
    """The rows of a table, the items of a JSON array, or else the objects of JSON Lines.

    A bare string stands for an object with that `field` alone, and a bare chat for its `messages`.
    """
    text, suffix = read_text(path, limit), path.suffix.lower()
    if suffix in DELIMITERS:
        yield from table_records(path, text, field)
        return
    if suffix == ".json" and not re.match(r".*[}\]]\s*\n\s*[{\[]", text.lstrip()):  # or JSON Lines
        value = parse_json(text, path)
        values = value if isinstance(value, list) and not is_chat(value, field) else [value]
        items = ((f"{path}, item {n}", item) for n, item in enumerate(values, 1))
    else:
        places = ((f"{path}, line {n}", line) for n, line in numbered_lines(text))
        items = ((place, parse_json(line, place)) for place, line in places)
    for place, item in items:
        item = {"messages": item} if is_chat(item, field) else item
        if not isinstance(item, dict | str):
            raise MissingField(f"{place}: not a JSON object")
        yield place, {field: item} if isinstance(item, str) else item


def string_in(record: dict[str, Any], field: str, place: str) -> str:
    if not isinstance(record.get(field), str):
        found = ", ".join(map(repr, list(record)[:8]))
        raise MissingField(f'{place}: needs a "{field}" field that is a string; it has {found}')
    return record[field]


def read_texts(path: Path, limit: int = FILE_LIMIT) -> Iterator[str]:
    """The `text` field of each record."""
    for place, record in read_records(path, limit):
        yield tidy(string_in(record, "text", place))


def words_in(cell: str, place: str) -> Any:
    """Words with spaces, commas or semicolons between; or a list, as JSON or pandas writes it."""
    if not re.search(r"""^'|["\u201c\[({|]""", cell):
        return re.findall(r"[^\s,;\u3001\uff0c\uff1b]+", cell)
    place += f' {cell[:60]!r} is neither plain words nor a list such as ["dog", "New York"]'
    return parse_json(cell if '"' in cell else cell.replace("'", '"'), place)


def read_prompts(path: Path, tell: Callable[[str], object] = len) -> list[Any]:
    """One a line; or records with `prompt` or `messages`, and any of LIMITS."""
    if path.suffix.lower() not in RECORD_SUFFIXES:
        return read_lines(path)
    prompts, unused = [], set()
    for place, record in read_records(path, field="prompt"):
        if path.suffix.lower() in DELIMITERS:
            record = {name: cell.strip() for name, cell in record.items() if name or cell}
            for name, parse in (("require", words_in), ("schema", parse_json)):
                if record.get(name):
                    record[name] = parse(record[name], f"{place}, {name}")
        prompt = {name: record[name] for name in LIMITS if record.get(name) not in (None, "")}
        if record.get("prompt") is None and isinstance(record.get("messages"), list):
            prompt["messages"] = record["messages"]
        else:
            prompt["prompt"] = tidy_prompt(string_in(record, "prompt", place))
        prompts.append(prompt)
        unused |= record.keys() - {"prompt", *LIMITS, *prompt}
    if not prompts:
        raise InputError(f"{path} holds no prompt")
    if unused:
        names = ", ".join(map(repr, sorted(unused)))
        tell(f"warning: {path}: fields not used: {names}; a prompt may have {', '.join(LIMITS)}")
    return prompts


def read_examples(name: str) -> tuple[list[str], list[str]]:
    """The examples and counter-examples of a sentence file, given by path or by bundled name."""
    bundled = {file.stem: file for file in sorted((DATA / "costs").glob("*.txt"))}
    path = Path(name) if os.path.isfile(name) else bundled.get(str(name))
    if path is None:
        raise InputError(f"'{name}' is neither a file nor one of: {', '.join(bundled)}")
    if path.suffix.lower() in RECORD_SUFFIXES:
        records = read_records(path, SENTENCES_LIMIT)
        lines = [(place, string_in(record, "text", place)) for place, record in records]
    else:
        numbered = numbered_lines(read_text(path, SENTENCES_LIMIT))
        lines = [(f"{path}, line {n}", line) for n, line in numbered]
    return divide(lines, path)


def divide(lines: list[tuple[str, str]], name: object) -> tuple[list[str], list[str]]:
    """The sentences before the first dividing line, and those after it. Each has its place."""
    examples: dict[str, None] = {}
    counters: dict[str, None] = {}
    side = examples
    for place, line in ((place, tidy(line).strip()) for place, line in lines):
        if re.fullmatch(rf"(?:{RULE}|[\s./\\|])+", line):
            side = counters
        elif re.match(rf"{RULE}{{3,}}\s|-{{3}}", line) or re.search(r"\s-{3,}$", line):
            raise InputError(f"{place}: a dividing line is '---', with nothing else on it")
        elif line:
            side[line] = None
    if not examples:
        raise InputError(f"{name} has no example before its '---' line")
    return list(examples), list(counters)


def corpus_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, and those to skip: hidden, empty, or of another type."""
    files = [path] if os.path.exists(path) else []
    skipped: list[Path] = []
    if os.path.isdir(path):
        files = []
        for file in filter(Path.is_file, sorted(path.rglob("*"))):
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            known = file.suffix.lower() in (".txt", ".md", *RECORD_SUFFIXES)
            (files if known and not hidden and file.stat().st_size else skipped).append(file)
    if not files:
        raise InputError(f"found no text at {path} (.txt, .md, {', '.join(RECORD_SUFFIXES)})")
    check_size(path, sum(file.stat().st_size for file in files), CORPUS_LIMIT)
    return files, skipped


def read_corpus(path: Path, tell: Callable[[str], object] = len) -> list[str]:
    """Documents: a text file is one, so is each record, and a folder holds such files."""
    files, skipped = corpus_files(path)
    texts: list[str] = []
    for file in list(files):
        try:
            if file.suffix.lower() in RECORD_SUFFIXES:
                texts += list(read_texts(file, CORPUS_LIMIT))
            else:
                texts.append(tidy(read_text(file, CORPUS_LIMIT)))
        except MissingField as error:
            if file == path or file.suffix.lower() == ".jsonl":
                raise
            tell(f"skipping {error}")  # such as a folder's metadata.json
            files.remove(file)
            skipped.append(file)
    documents = [text for text in texts if text]
    some = ", ".join(str(file.relative_to(path)) for file in skipped[:3])
    tell(
        f"{path}: read {len(documents):,} documents from {len(files):,} files; skipped "
        f"{len(texts) - len(documents):,} empty documents and {len(skipped):,} files"
        + (f" (such as {some})" if skipped else "")
    )
    return documents
