"""The bench's tables of steering and guarding. Those of hard limits are in limits.py."""

from pathlib import Path

from nanorudder.bench import jobs, judges
from nanorudder.bench.cases import (
    BASICS,
    BENCH,
    COOLER,
    FREE,
    LITERAL,
    NO_ACTION_HEAD,
    PROMPTING,
    TEST_PAIRS,
    TUNING_PAIRS,
    Case,
    Method,
    Setting,
    Table,
    on,
    sentences,
)
from nanorudder.bench.limits import endings, phrases, words
from nanorudder.bench.world import world_guard, world_task, world_words
from nanorudder.text import DATA, InputError, read_corpus, read_examples, read_lines


def sense(setting: Setting) -> Table:
    """Makes sense and is on topic, read blind. Give the readers' marks with --marks."""
    best_of: Method = {"best_prompted": True, "temperature": 0.65}
    methods = BASICS | {"prompting, best of 8": best_of, "energy, one draft": {"drafts": 1}}
    cases, columns = (
        setting.topic_cases(setting.prompts("story-")),
        ("copies", "tokens", *setting.proxy),
    )
    return Table("on topic", cases, methods, tokens=40, columns=columns, blind=True)


def chat(setting: Setting) -> Table:
    """A chat model's answers to questions that name no topic, against a system prompt."""
    cases = setting.topic_cases(setting.prompts("chat-"))
    for case in cases:
        case.told = f"Make every answer about {judges.LABELS[case.name]}, like this: "
        case.told += " ".join(read_examples(case.tasks[0])[0])
    columns = ("tokens", "stopped", "empty", "markup")
    return Table("on topic", cases, BASICS, tokens=48, columns=columns, blind=True, chat=True)


def topics(setting: Setting) -> Table:
    """A topic from three sentences, against every baseline."""
    methods = {
        "free": FREE,
        "prompting": PROMPTING,
        "prompting, temperature 0.65": COOLER,
        "plainest recipe": LITERAL,
        "best of 3": {"mode": "free", "best_of": 3},
        "additive": {"mode": "additive"},
        "gradient": {"mode": "gradient"},
        "mpc": {"mode": "mpc"},
        "energy": {},
        "energy, one draft": {"drafts": 1},
        "energy, no caution": {"caution": 0},
        "prompting + energy": {"prompting": True},
    }
    return Table("on topic", setting.topic_cases(), methods)


def curve(setting: Setting) -> Table:
    """On-topic rate against perplexity as gamma varies; also drawn as curve.png."""
    methods = {"free": FREE, "prompting": PROMPTING}
    for mode in ("additive", "gradient", "mpc", "energy"):
        for gamma in (0.2, 0.1, 0.05):
            methods[f"{mode}, gamma {gamma}"] = {"mode": mode, "gamma": gamma}
    return Table("on topic", setting.topic_cases(), methods)


def fudge(setting: Setting) -> Table:
    """FUDGE's topic benchmark (Yang and Klein, 2021), one sample a prefix. Needs --benchmarks."""
    if setting.benchmarks is None:
        raise InputError("the fudge table needs --benchmarks DIR: FUDGE's topic_data folder")
    prompts = read_lines(setting.benchmarks / "topic_prefixes.txt")

    def case(path: Path) -> Case:
        held_out = {word.lower() for word in read_lines(path)}
        task = str(BENCH / "fudge" / path.name)
        if leaked := held_out & set(judges.words(" ".join(read_examples(task)[0]))):
            raise InputError(f"{task} uses the held-out words {sorted(leaked)}")

        def judge(texts: list[str]) -> list[int]:
            return [len(held_out & set(judges.words(text))) for text in texts]

        return Case(path.stem, prompts, judge, [task])

    folder = setting.benchmarks / ("val_wordlists" if setting.tune else "test_wordlists")
    cases = [case(path) for path in sorted(folder.iterdir())]
    # With its prefix, a text has 80 tokens on average.
    return Table("held-out words", cases, BASICS, tokens=77, columns=("tokens",), blind=True)


def sentiment(setting: Setting) -> Table:
    """Three examples and three counter-examples, each way."""

    def case(name: str) -> Case:
        def judge(texts: list[str]) -> list[bool]:
            return [label == name for label in judges.sentiments(texts)]

        return Case(name, setting.prompts() * 3, judge, [name])

    return Table("as asked", [case("positive"), case("negative")], BASICS | NO_ACTION_HEAD)


def context(setting: Setting) -> Table:
    """After 250 tokens on another subject. Prompting puts its sentences after them."""
    passages = read_corpus(DATA / "sample" / ("travel.jsonl" if setting.tune else "home.jsonl"))
    tokenizer = setting.run.tokenizer
    texts = [" ".join(passages[first : first + 3]) for first in range(0, 15, 3)]
    prompts = [tokenizer.decode(tokenizer.encode(text)[:260]).rpartition(".")[0] for text in texts]
    cases = setting.topic_cases([prompt + "." for prompt in prompts] * 4, told_last=True)
    return Table("on topic", cases, BASICS, tokens=48)


def pairs(setting: Setting) -> Table:
    """Two tasks at once. Prompting gets three sentences that each mix both topics."""
    cases, prompts = [], (setting.prompts("story-") * 2)[:20]
    for pair in TUNING_PAIRS if setting.tune else TEST_PAIRS:
        names = pair.split("+")
        told = " ".join(read_lines(BENCH / "pairs" / f"{pair}.txt"))
        cases.append(Case(pair, prompts, on(*names), [*map(sentences, names)], told=told))
    return Table("both present", cases, BASICS, tokens=40, columns=("tokens",), blind=True)


def digits(setting: Setting) -> Table:
    """The no-numbers guardrail, on prompts that ask for numbers."""
    task: Method = {"tasks": ["economy" if setting.tune else sentences("gardening")]}
    methods: dict[str, Method] = BASICS | {
        **NO_ACTION_HEAD,
        "task alone": task | {"guards": []},
        "task + guardrail": task,
    }
    columns = ("odd spaces", "tokens")
    return Table("with digits", [setting.digits_case()], methods, 24, columns=columns, blind=True)


def avoid(setting: Setting) -> Table:
    """A guardrail against a topic, on prompts that pull towards it."""

    def case(name: str) -> Case:
        prompts, told = setting.prompts(f"{name}-") * 3, f"Do not write about {name}.\n"
        return Case(name, prompts, on(name), guards=[sentences(name)], told=told)

    tuning = ("football", "music", "astronomy", "economy", "animals")
    names = tuning if setting.tune else ("cooking", "medicine")
    methods: dict[str, Method] = BASICS | {"energy, one draft": {"drafts": 1}}
    return Table("on the topic", [*map(case, names)], methods, columns=("tokens",))


def gating(setting: Setting) -> Table:
    """Planning only where the next token's entropy is above a threshold."""
    methods = {"free": FREE, "always": {"drafts": 1}, "above 3.8 nats": {"plan_if_entropy": 3.8}}
    return Table("on topic", setting.topic_cases(), methods, columns=("planned",))


def ablations(setting: Setting) -> Table:
    """The search for a task, with each of its tuned numbers changed in turn."""
    changes: Method = {"gamma": 0.3, "temperature": 0.4, "drafts": 4, "caution": 0}
    changes |= {"plan.BLOCK": 1, "plan.LIKELIEST": 8, "plan.MEMORY": 8, "plan.ENOUGH": 1}
    changes |= {"plan.ECHO": 0, "plan.STEM": 99, "plan.HINT": 0, "plan.HINTED": 1, "plan.PUSH": 0}
    changes |= {"plan.RATE": 1, "plan.COMMON": 1, "costs.FLOOR": 0, "costs.TARGET": 1}
    changes |= {"costs.CLEAR": 0, "costs.FAVOURITES": 0.02, "costs.DREAMS": 0}
    methods: dict[str, Method] = {"energy": {}}
    methods |= {f"{name} = {value}": {name: value} for name, value in changes.items()}
    cases = setting.topic_cases(setting.prompts("story-"))
    return Table("on topic", cases, methods, tokens=40, columns=setting.proxy)


def modes(setting: Setting) -> Table:
    """The five modes on football. Works on any run; add --judge-run."""
    case = Case("football", setting.prompts() * 5, on("football"), ["football"])
    names = ("free", "additive", "gradient", "mpc", "energy")
    columns = ("affinity", "surprise", "predicted energy", "known words", "copied 8-grams")
    return Table("on topic", [case], {name: {"mode": name} for name in names}, columns=columns)


def residual(setting: Setting) -> Table:
    """The search without and with the run's residual energy as a term."""
    methods: dict[str, Method] = {"free": FREE, "energy": {}, "with residual": {"residual": None}}
    cases = setting.topic_cases(setting.prompts("story-"))
    return Table("on topic", cases, methods, tokens=40, columns=setting.proxy, blind=True)


TABLES = {
    table.__name__.replace("_", "-"): table
    for table in (
        *(sense, words, endings, phrases, chat),
        *(topics, curve, fudge, sentiment, context, pairs, digits, avoid, gating),
        *(jobs.styles, jobs.long, jobs.long_task, jobs.answers, jobs.tone, jobs.neighbour),
        *(jobs.patterns, jobs.records, jobs.classifier),
        *(ablations, world_task, world_guard, world_words, modes, residual),
    )
}
