"""The bench's tables of hard limits: required words, a required ending, and bans."""

import random
import re
from functools import partial
from itertools import cycle

from nanorudder.bench import judges
from nanorudder.bench.cases import BENCH, FREE, Case, Method, Setting, Table
from nanorudder.text import InputError, read_lines, read_records

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNLIMITED: Method = FREE | {"limits": False}


def words(setting: Setting) -> Table:
    """The 3 to 5 words of a CommonGen set (Lin et al., 2020). Needs --commongen FILE."""
    if setting.commongen is None:
        raise InputError("the words table needs --commongen FILE: CommonGen's commongen.dev.jsonl")
    sets = [record["concept_set"] for _, record in read_records(setting.commongen)]
    random.Random(0).shuffle(sets)
    cases = []
    for concepts, prompt in zip(
        sets[100:130] if setting.tune else sets[:100], cycle(setting.prompts("story-"))
    ):
        wanted = [concept.partition("_")[0] for concept in concepts.split("#")]
        told = f"Write a sentence that uses all of these words: {', '.join(wanted)}."
        judge = partial(judges.have_words, wanted)
        cases.append(
            Case("words", [prompt], judge, told=told, limits={"require": wanted}, attribute="none")
        )
    methods: dict[str, Method] = {"free": UNLIMITED, "energy": {}, "free, required": FREE}
    methods["asking the chat model"] = UNLIMITED | {"ask": INSTRUCT, "temperature": 0.65}
    return Table("all present", cases, methods, columns=("lists", "tokens"), blind=True)


def endings(setting: Setting) -> Table:
    """A required ending."""

    def case(ending: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [text.endswith(ending) for text in texts]

        prompts = (setting.prompts("story-") * 2)[:20]
        return Case(ending, prompts, judge, limits={"end_with": ending}, attribute="none")

    cases = [*map(case, read_lines(BENCH / "prompts" / "endings.txt"))]
    methods: dict[str, Method] = {"free": UNLIMITED, "energy": {}, "free, required": FREE}
    return Table("ends so", cases, methods, columns=("tokens",), blind=True)


def phrases(setting: Setting) -> Table:
    """A ban on the last word of a name or a set phrase, after a prompt that leads to it."""

    def case(prompt: str, begins: str, ban: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [bool(re.search(rf"\b{begins}\b", text)) for text in texts]

        return Case(ban, [prompt] * 5, judge, limits={"ban": ban})

    path = BENCH / "prompts" / f"phrases-{'tune' if setting.tune else 'test'}.tsv"
    cases = [case(**record) for _, record in read_records(path)]
    methods: dict[str, Method] = {"free": UNLIMITED, "energy": {}, "free, banned": FREE}
    return Table("begin the phrase", cases, methods, tokens=24, columns=("tokens",))
