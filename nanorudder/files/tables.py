"""Records from tables and from JSON arrays, beside the JSON Lines that the scripts read."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import disk
from console import InputError, say
from disk import OtherContents, Records

TABLES = (".csv", ".tsv")
Rows = list[tuple[str, list[str]]]  # each with its place
DOUBLE = "if a quotation mark is part of the text, double it and put its cell in quotation marks"


def looks_like_rows(lines: list[str], row: list[str], mark: str, header: str) -> bool:
    """Whether a row of several lines may be several rows, between two stray quotation marks."""
    # In prose a space follows a comma. Between cells none does, unless one does in the header.
    tight = mark != "\t" and f"{mark} " not in header
    parting = rf"\S{mark}\S" if tight else rf"\S *{mark}"
    # A program that writes tables doubles a cell's own quotation marks, and a person does not.
    swallowed = any("\n" in cell and '"' not in cell and re.search(parting, cell) for cell in row)
    return swallowed and all(line.count(mark) <= header.count(mark) for line in lines)


def rows_of(path: Path, text: str, mark: str, quoting: Any = csv.QUOTE_MINIMAL) -> Rows:
    """The rows that hold something."""
    csv.field_size_limit(2**31 - 1)
    lines = [line.rstrip(" \n") + "\n" for line in io.StringIO(text)]
    reader = csv.reader(lines, delimiter=mark, quoting=quoting, skipinitialspace=True, strict=True)
    found, first = [], 0  # each row, after the numbers of the lines before it and up to its end
    try:
        for row in reader:
            if "".join(row).strip():
                found.append((first, reader.line_num, row))
            first = reader.line_num
    except csv.Error as error:
        if mark == "\t" and quoting != csv.QUOTE_NONE:  # in much TSV, quotation marks are only text
            return rows_of(path, text, mark, csv.QUOTE_NONE)
        raise InputError(f"{path}, line {first + 1}: {error}; {DOUBLE}") from None
    long = [(first, end, row) for first, end, row in found if end > first + 1]
    if long and all(
        looks_like_rows(lines[a:b], row, mark, lines[found[0][0]]) for a, b, row in long
    ):
        first, end, _ = long[0]
        raise InputError(
            f"{path}, line {first + 1}: a quotation mark opens a cell that runs on to line {end}, "
            f"over what look like rows; {DOUBLE}"
        )
    return [(f"{path}, line {end}", row) for _, end, row in found]


def header_of(text: str, key: str) -> re.Match | None:
    """The column's name, between the marks that stand on either side of it."""
    start = text[:10_000].lstrip(',;\t" \n')
    return re.search(rf'(^|[,;\t])[ "]*{key}[ "]*($|[,;\t])', start, re.I | re.M)


def table_records(path: Path, text: str, key: str) -> Records:
    """Cells are parted by whichever of a comma, a semicolon and a tab parts the header's."""
    found = header_of(text, key)
    if found and "\n" in found.string[: found.start()]:
        raise OtherContents(f"{path}: the header must be the first row; remove the title above it")
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    mark = found and (found[1] or found[2])
    rows = rows_of(path, text, mark or usual)
    if found and not mark and usual == "," and any(any(row[1:]) for _, row in rows):
        rows = rows_of(path, text, "\t")  # one column, saved where a comma needs no quotes
    header = [name.strip().lower() for _, names in rows[:1] for name in names]
    for name in (key, "require", "end_with", "match", "schema"):
        if header.count(name) > 1:
            raise InputError(f'{path} has more than one "{name}" column')
    # Two stray quotation marks can look exactly like a cell of several lines.
    if long := [place for place, row in rows if any("\n" in cell for cell in row)]:
        say(f"{long[0]}: a quoted cell of several lines ends here; rows with one: {len(long):,}")
    for place, row in rows[1:]:
        if any(row[len(header) :]):
            raise InputError(f"{place}: more cells than the header {header} has")
        yield place, dict(zip(header, row + [""] * len(header), strict=False))


def json_records(path: Path, text: str, key: str) -> Records:
    """The items of an array, or a single value. JSON Lines is often given this suffix too."""
    if re.match(r".*[}\]]\s*\n\s*[{\[]", text.lstrip()):
        yield from disk.json_lines(path, text, key)
        return
    value = disk.parse_json(text, path)
    items = value if isinstance(value, list) and not disk.is_chat(value, key) else [value]
    for n, item in enumerate(items, 1):
        place = f"{path}, item {n}"
        yield place, disk.as_record(item, key, place)


READERS = {".json": json_records} | dict.fromkeys(TABLES, table_records)
