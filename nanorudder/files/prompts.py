"""A file of prompts: one a line, or records that may bring their own limits."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import console
import disk
from console import InputError
from disk import parse_json
from nanorudder.files.tables import TABLES

LIMITS = ("require", "end_with", "match", "schema")  # the fields that may go with a prompt


def read_lines(path: Path) -> list[str]:
    return [disk.tidy(line) for _, line in disk.placed_lines(path, disk.read_text(path))]


def words_in(cell: str, place: str) -> Any:
    """Words with spaces, commas or semicolons between; or a list, as JSON or pandas writes it."""
    if not re.search(r"""^'|["\u201c\[({|]""", cell):
        return re.findall(r"(?:[^\s,;\u3001\uff0c\uff1b]|(?<=\d),(?=\d))+", cell)  # "1,000" is one
    place += f' {cell[:60]!r} is neither plain words nor a list such as ["dog", "New York"]'
    return parse_json(cell if '"' in cell else cell.replace("'", '"'), place)


def read_prompts(path: Path, tell: Callable[[str], object] = console.say) -> list[Any]:
    """Strings; or records with `prompt` or `messages`, and any of LIMITS."""
    if path.suffix.lower() not in disk.READERS:
        return read_lines(path)
    prompts = []
    unused = set()
    for place, record in disk.read_records(path, key="prompt"):
        if path.suffix.lower() in TABLES:
            record = {name: cell.strip() for name, cell in record.items() if name or cell}
            for name, parse in (("require", words_in), ("schema", parse_json)):
                if record.get(name):
                    record[name] = parse(record[name], f"{place}, {name}")
        prompt = {name: record[name] for name in LIMITS if record.get(name) not in (None, "")}
        if record.get("prompt") is None and isinstance(record.get("messages"), list):
            prompt["messages"] = record["messages"]
        else:
            prompt["prompt"] = disk.composed(disk.string_in(record, "prompt", place))
        prompts.append(prompt)
        unused |= record.keys() - {"prompt", *LIMITS, *prompt}
    if not prompts:
        raise InputError(f"{path} holds no prompt")
    if unused:
        names = ", ".join(map(repr, sorted(unused)))
        tell(f"warning: {path}: fields not used: {names}; a prompt may have {', '.join(LIMITS)}")
    return prompts
