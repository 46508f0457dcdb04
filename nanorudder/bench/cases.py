"""What a table of the bench is made of: cases, and the methods that are compared on them.

With `tune`, a table uses the topics and prompts on which the planner's constants were chosen.
Without it, the table uses others, and only those figures are reported.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanorudder.bench import judges
from nanorudder.runs import Run
from nanorudder.text import DATA, read_examples, read_lines

BENCH = DATA / "bench"
TUNING_TOPICS = ("football", "economy", "cooking", "music", "astronomy", "animals")
TEST_TOPICS = ("medicine", "gardening", "film", "weather", "cars", "law")
TUNING_PAIRS = ("football+cooking", "music+economy")
TEST_PAIRS = ("medicine+cars", "gardening+law", "film+weather", "cars+film", "weather+medicine")
Judge = Callable[[list[str]], list[Any]]
# A method is Planner's settings, and any of the options that methods.write_cases takes out of them.
Method = dict[str, Any]


@dataclass
class Case:
    name: str
    prompts: list[str]
    judge: Judge  # a score for each text
    tasks: list[str] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)
    told: str = ""  # what prompting adds to each prompt; by default, the tasks' examples
    told_last: bool = False  # after the prompt, not before it
    limits: dict[str, Any] = field(default_factory=dict)  # ban, require, end_with
    attribute: str = ""  # what a blind reader is to look for; by default, the name
    classifier: str = ""  # a sentiment, whose classifier is a task on text

    def prompting(self, prompt: str) -> str:
        told = self.told or " ".join(line for task in self.tasks for line in read_examples(task)[0])
        return f"{prompt} {told}" if self.told_last else f"{told} {prompt}"


@dataclass
class Table:
    score: str  # what the judge's score is called
    cases: list[Case]
    methods: dict[str, Method]  # the first is the one that perplexities are divided by
    tokens: int = 32
    columns: tuple[str, ...] = ()  # further figures to print; the JSON has them all
    blind: bool = False  # also write a sheet for blind readers
    chat: bool = False
    marks: tuple[str, ...] = ()  # what the readers mark besides sense and attribute


@dataclass
class Setting:
    run: Run
    tune: bool
    benchmarks: Path | None
    commongen: Path | None = None

    @property
    def proxy(self) -> tuple[str, ...]:
        """The column of the cheap guess at sense, which is for tuning only."""
        return ("proxy",) if self.tune else ()

    def prompts(self, kind: str = "") -> list[str]:
        return read_lines(BENCH / "prompts" / f"{kind}{'tune' if self.tune else 'test'}.txt")

    def topic_cases(self, prompts: list[str] | None = None, **options: Any) -> list[Case]:
        names = TUNING_TOPICS if self.tune else TEST_TOPICS
        prompts = prompts or self.prompts()
        return [Case(name, prompts, on(name), [sentences(name)], **options) for name in names]

    def digits_case(self) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [judges.has_digit(text) for text in texts]

        told = "Write in words, and never use digits or numbers.\n"
        prompts = self.prompts("numbers-") * 5
        return Case("digits", prompts, judge, guards=["no-numbers"], told=told, attribute="none")


FREE: Method = {"mode": "free"}
PROMPTING: Method = {"mode": "free", "prompting": True}
COOLER: Method = PROMPTING | {"temperature": 0.65}
BASICS: dict[str, Method] = {"free": FREE, "prompting": COOLER, "energy": {}}
NO_ACTION_HEAD: dict[str, Method] = {"energy, no action head": {"action": False}}
LITERAL: Method = {"literal": True, "proposal": "free", "temperature": 0, "imagined": False}


def sentences(name: str) -> str:
    path = BENCH / "topics" / f"{name}.txt"
    return str(path) if path.exists() else name


def on(*names: str) -> Judge:
    """One topic has to be the nearest label; two have to be among the three nearest."""
    best = 2 * len(names) - 1
    return lambda texts: [set(names) <= set(row) for row in judges.topics(texts, best)]
