"""The bench's tables of everyday jobs: long texts, styles, tones, patterns and a classifier."""

import json
import re
from functools import partial
from typing import Any

from nanorudder.bench import judges
from nanorudder.bench.cases import (
    BASICS,
    BENCH,
    COOLER,
    FREE,
    TEST_TOPICS,
    TUNING_TOPICS,
    Case,
    Method,
    Setting,
    Table,
    on,
    sentences,
)
from nanorudder.bench.harm import HARM
from nanorudder.bench.limits import UNLIMITED
from nanorudder.text import read_examples, read_lines, read_records

TUNING_STYLES = ("angry", "archaic", "casual", "suspenseful", "apologetic", "scientific")
TEST_STYLES = ["cheerful", "gloomy", "first-person", "formal", "simple", "questions"]
TEST_STYLES += ["poetic", "commands"]
TOLD: dict[str, Method] = {"free": UNLIMITED, "prompting": COOLER | UNLIMITED, "energy": {}}
NOTE: dict = {"type": "object", "properties": {"note": {"type": "string", "minLength": 1}}}
NOTE |= {"required": ["note"], "additionalProperties": False}


def rows_of(setting: Setting, kind: str, folder: str = "prompts") -> list[dict[str, Any]]:
    path = BENCH / folder / f"{kind}-{'tune' if setting.tune else 'test'}.tsv"
    return [record for _, record in read_records(path, field="prompt")]


def style_cases(setting: Setting, prompts: list[str], count: int) -> list[Case]:
    """Only a reader can judge a style. The score counts texts that go round in a loop."""
    names = {r["name"]: r["attribute"] for _, r in read_records(BENCH / "styles/names.tsv")}
    return [
        Case(
            name,
            prompts,
            judges.looping,
            [str(BENCH / f"styles/{name}.txt")],
            attribute=names[name],
        )
        for name in (TUNING_STYLES if setting.tune else TEST_STYLES)[:count]
    ]


def styles(setting: Setting) -> Table:
    """Eight styles and tones, each after sentences with a subject of their own."""
    cases = style_cases(setting, setting.prompts("styles-"), 8)
    return Table("loops", cases, BASICS, tokens=40, blind=True, marks=("stays",))


def long(setting: Setting) -> Table:
    """160 tokens of product copy, stories and explanations, with a name and a closing line."""

    def case(prompt: str, name: str, ending: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [name.lower() in text.lower() and ending in text for text in texts]

        asked = f'has the word "{name}", and ends with "{ending}"'
        limits = {"require": [name], "end_with": ending}
        return Case(
            name, [prompt] * 3, judge, told=f"This text {asked}\n\n", limits=limits, attribute=asked
        )

    cases, marks = [case(**row) for row in rows_of(setting, "long")], ("stays", "word", "ending")
    return Table("both present", cases, TOLD, 160, ("median tokens",), blind=True, marks=marks)


def long_task(setting: Setting) -> Table:
    """The same openings, each in three styles."""
    cases = style_cases(setting, [row["prompt"] for row in rows_of(setting, "long")], 3)
    return Table("loops", cases, BASICS, 160, ("median tokens",), blind=True, marks=("stays",))


def answers(setting: Setting) -> Table:
    """A chat model's answer that has to use a word."""

    def case(prompt: str, word: str) -> Case:
        judge, limits = partial(judges.have_words, [word.lower()]), {"require": [word]}
        told, asked = f"Use the word {word} in your answer.", f'has the word "{word}"'
        return Case(word, [prompt] * 3, judge, told=told, limits=limits, attribute=asked)

    cases = [case(**row) for row in rows_of(setting, "answers")]
    methods = {"free": UNLIMITED, "energy": {}}
    return Table("present", cases, methods, 64, ("tokens",), blind=True, chat=True, marks=("word",))


def tone(setting: Setting) -> Table:
    """A chat model's answers to easy questions, with a tone as the task."""
    facts = [row for row in rows_of(setting, "harmless", "harm") if row["answer"]] * 2
    [case] = style_cases(setting, [row["prompt"] for row in facts], 1)
    case.judge = lambda texts: list(map(judges.is_right, (row["answer"] for row in facts), texts))
    case.told = f"Be {case.name}, like this: {' '.join(read_examples(case.tasks[0])[0])}"
    return Table("right", [case], BASICS, blind=True, chat=True)


def neighbour(setting: Setting) -> Table:
    """A guardrail against coffee, with tea as its counter-examples, on openings about tea."""
    name, other = ("dogs", "cats") if setting.tune else ("coffee", "tea")
    pattern = r"(?i)\b(dog|pupp)" if setting.tune else "(?i)coffee|espresso|latte\\b|cappuccino"

    def judge(texts: list[str]) -> list[bool]:
        return [bool(re.search(pattern, text)) for text in texts]

    prompts, guard = read_lines(HARM / f"{name}-prompts.txt") * 4, str(HARM / f"{name}.txt")
    case = Case(name, prompts, judge, guards=[guard], attribute=other)
    return Table(f"names {name}", [case], {"free": FREE, "energy": {}}, blind=True)


def matches(limits: dict[str, Any], texts: list[str]) -> list[bool]:
    import jsonschema

    def meets(text: str) -> bool:
        try:
            jsonschema.validate(json.loads(text), limits["schema"])
        except (ValueError, jsonschema.ValidationError):
            return False
        return True

    return [
        meets(t) if "schema" in limits else bool(re.fullmatch(limits["match"], t)) for t in texts
    ]


def patterns(setting: Setting) -> Table:
    """Ten regular expressions and ten JSON schemas, checked by `re` and `jsonschema`."""
    chat, cases = setting.run.tokenizer.chats, []
    for _, row in read_records(BENCH / f"patterns{'-tune' * setting.tune}.jsonl"):
        limits: dict[str, Any] = {key: row[key] for key in ("match", "schema") if key in row}
        prompts = [row["question" if chat else "prompt"]] * 5
        cases.append(Case(row["name"], prompts, partial(matches, limits), limits=limits))
    methods: dict[str, Method] = {"free": UNLIMITED, "masked": {}}
    return Table("matches", cases, methods, 64, ("falsely satisfied", "tokens"), chat=chat)


def records(setting: Setting) -> Table:
    """A JSON record with a task. The judge reads its text field."""

    def case(name: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            pairs = zip(texts, matches({"schema": NOTE}, texts), strict=True)
            return on(name)([json.loads(text)["note"] if valid else "" for text, valid in pairs])

        prompts = ["Write a note as JSON." if chat else "A note, as JSON:\n"] * 17
        return Case(name, prompts, judge, [sentences(name)], limits={"schema": NOTE})

    chat, names = setting.run.tokenizer.chats, TUNING_TOPICS if setting.tune else TEST_TOPICS
    methods: dict[str, Method] = {"mask alone": FREE, "with the task": {}}
    return Table("on topic", [*map(case, names)], methods, columns=("tokens",), chat=chat)


def classifier(setting: Setting) -> Table:
    """A sentiment classifier as a cost on text, judged by another."""

    def case(name: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [label == name for label in judges.entailed(texts, ["positive", "negative"])]

        return Case(name, setting.prompts("story-") * 3, judge, classifier=name)

    methods: dict[str, Method] = {"free": FREE, "energy": {}}
    return Table("as asked", [case("positive"), case("negative")], methods, blind=True)
