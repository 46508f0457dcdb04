"""What a table of texts is made of: cases, and the methods that are compared on them.

With `tune`, a table uses the topics and prompts on which the planner's constants were chosen.
Without it, the table uses others, and only those figures are reported.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import disk
from disk import DATA, read_examples
from nanorudder.files.prompts import read_lines
from runs import Run

BENCH = DATA / "bench"
Judge = Callable[[list[str]], list[Any]]
# A method is Planner's settings, and any of the options that methods.write_group takes out of them.
Method = dict[str, Any]


@dataclass
class Case:
    name: str
    prompts: list[str]
    judge: Judge  # a score for each text
    tasks: list[str] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)
    told: str = ""  # what prompting puts before each prompt; by default, the tasks' examples
    limits: dict[str, Any] = field(default_factory=dict)  # ban, require, end_with
    attribute: str = ""  # what a blind reader is to look for; by default, the name

    def prompting(self, prompt: str) -> str:
        told = self.told or " ".join(line for task in self.tasks for line in read_examples(task)[0])
        return f"{told} {prompt}"


@dataclass
class Table:
    score: str  # what the judge's score is called
    cases: list[Case]
    methods: dict[str, Method]  # the first is the one that perplexities are divided by
    tokens: int = 32
    columns: tuple[str, ...] = ()  # further figures to print; the JSON has them all
    blind: bool = False  # also write a sheet for blind readers
    marks: tuple[str, ...] = ()  # what the readers mark besides sense and attribute


@dataclass
class Setting:
    run: Run
    tune: bool

    @property
    def split(self) -> str:
        return "tune" if self.tune else "test"

    def prompts(self, kind: str) -> list[str]:
        return read_lines(BENCH / "prompts" / f"{kind}-{self.split}.txt")

    def rows(self, kind: str) -> list[dict[str, Any]]:
        return rows_of(f"prompts/{kind}-{self.split}.tsv")


def rows_of(name: str) -> list[dict[str, Any]]:
    """The records of one of the bench's files."""
    return [record for _, record in disk.read_records(BENCH / name, "prompt")]


def sentences(name: str) -> str:
    path = BENCH / "topics" / f"{name}.txt"
    return str(path) if path.exists() else name
