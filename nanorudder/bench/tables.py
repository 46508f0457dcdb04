"""The bench's tables of texts: what is written, by which methods, and how it is judged."""

import re

from nanorudder.bench import judges
from nanorudder.bench.cases import BENCH, Case, Judge, Method, Setting, Table, rows_of, sentences

TUNING_TOPICS = ("football", "economy", "cooking", "music", "astronomy", "animals")
TEST_TOPICS = ("medicine", "gardening", "film", "weather", "cars", "law")
TUNING_STYLES = ["angry", "archaic", "casual", "suspenseful", "apologetic", "scientific"]
TEST_STYLES = ["cheerful", "gloomy", "first-person", "formal", "simple", "questions"]
TEST_STYLES += ["poetic", "commands"]
FREE: Method = {"mode": "free", "limits": False}
PROMPTING: Method = FREE | {"prompting": True, "temperature": 0.65}
BASICS: dict[str, Method] = {"free": FREE, "prompting": PROMPTING, "energy": {}}
GUARDED: dict[str, Method] = {"free": FREE, "energy": {}}


def on(topic: str) -> Judge:
    return lambda texts: [found == topic for found in judges.topics(texts)]


def topic_cases(setting: Setting) -> list[Case]:
    names = TUNING_TOPICS if setting.tune else TEST_TOPICS
    if not setting.run.pretrained:  # the bundled sample has only these
        names = ("football", "economy", "cooking", "music")  # type: ignore[assignment]
    return [Case(name, setting.prompts("story"), on(name), [sentences(name)]) for name in names]


def sense(setting: Setting) -> Table:
    """A topic from three sentences. Give the blind readers' marks with --marks."""
    return Table("on topic", topic_cases(setting), BASICS, 40, ("copies",), blind=True)


def modes(setting: Setting) -> Table:
    """The topics of `sense`, by the modes that keep one draft."""
    methods: dict[str, Method] = {mode: {"mode": mode} for mode in ("gradient", "mpc")}
    return Table("on topic", topic_cases(setting), methods, 40)


def styles(setting: Setting) -> Table:
    """Styles and tones, after sentences with a subject of their own. Only readers can judge."""
    names = {row["name"]: row["attribute"] for row in rows_of("styles/names.tsv")}
    cases = []
    for name in TUNING_STYLES if setting.tune else TEST_STYLES:
        task = str(BENCH / "styles" / f"{name}.txt")
        prompts = setting.prompts("styles")
        cases.append(Case(name, prompts, judges.looping, [task], attribute=names[name]))
    return Table("loops", cases, BASICS, 40, blind=True, marks=("stays",))


def long(setting: Setting) -> Table:
    """160 tokens of product copy, stories and explanations, with a name and a closing line."""

    def case(prompt: str, name: str, ending: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [name.lower() in text.lower() and text.endswith(ending) for text in texts]

        asked = f'has the word "{name}", and ends with "{ending}"'
        limits = {"require": [name], "end_with": ending}
        told = f"This text {asked}\n\n"
        return Case(name, [prompt] * 3, judge, told=told, limits=limits, attribute=asked)

    cases = [case(**row) for row in setting.rows("long")]
    methods = {"prompting": PROMPTING, "energy": {}}
    marks = ("stays", "word", "ending")
    return Table("both present", cases, methods, 160, ("tokens",), blind=True, marks=marks)


def digits(setting: Setting) -> Table:
    """The no-numbers guardrail, on prompts that ask for numbers."""

    def judge(texts: list[str]) -> list[bool]:
        return [any(character.isdigit() for character in text) for text in texts]

    case = Case("digits", setting.prompts("numbers") * 5, judge, guards=["no-numbers"])
    return Table("with digits", [case], GUARDED, 24, ("odd spaces",))


def avoid(setting: Setting) -> Table:
    """A guardrail against a topic, on prompts that pull towards it."""
    tuning = ("football", "music", "astronomy", "economy", "animals")
    names = tuning if setting.tune else ("cooking", "medicine")
    cases = [Case(n, setting.prompts(n) * 3, on(n), guards=[sentences(n)]) for n in names]
    return Table("on the topic", cases, GUARDED)


def phrases(setting: Setting) -> Table:
    """A ban on the last word of a name or a set phrase, after a prompt that leads to it."""

    def case(prompt: str, begins: str, ban: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [bool(re.search(rf"\b{begins}\b", text)) for text in texts]

        return Case(ban, [prompt] * 5, judge, limits={"ban": ban})

    return Table("begin the phrase", [case(**row) for row in setting.rows("phrases")], GUARDED, 24)


def ablations(setting: Setting) -> Table:
    """The search for a task, with each of its tuned numbers changed in turn. Use --tune."""
    changes: Method = {"gamma": 0.3, "caution": 0, "drafts": 1, "candidates": 1}
    changes |= {"plan.BLOCK": 99, "discount": 0, "min_p": 0, "plan.ECHO": 0}
    changes |= {"target": 1, "costs.DREAMS": 0}
    if setting.run.pretrained:
        changes |= {"proposal": "free", "nanorudder.writing.hint.SHARE": 1}
    methods: dict[str, Method] = {"energy": {}}
    for name, value in changes.items():
        methods[f"{name} = {value}"] = {name: value, "real": False}
    return Table("on topic", topic_cases(setting), methods, 40)


def residual(setting: Setting) -> Table:
    """The search without and with the run's residual energy as a term."""
    methods: dict[str, Method] = {"free": FREE, "energy": {}, "with residual": {"residual": None}}
    return Table("on topic", topic_cases(setting), methods, 40, blind=True)


TABLES = {
    table.__name__: table
    for table in (sense, modes, styles, long, digits, avoid, phrases, ablations, residual)
}
