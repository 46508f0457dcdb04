"""What the bench measures: each table is some cases, and the methods that are compared on them.

With `tune`, a table uses the topics and prompts on which the planner's constants were chosen.
Without it, the table uses others, and only those figures are reported.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanorudder.bench import judges
from nanorudder.runs import Run
from nanorudder.text import DATA, InputError, read_corpus, read_examples, read_lines

BENCH = DATA / "bench"
TUNING_TOPICS = ("football", "economy", "cooking", "music", "astronomy", "animals")
TEST_TOPICS = ("medicine", "gardening", "film", "weather", "cars", "law")
TUNING_PAIRS = ("football+cooking", "music+economy")
TEST_PAIRS = ("medicine+cars", "gardening+law", "film+weather", "cars+film", "weather+medicine")
Judge = Callable[[list[str]], list[Any]]
# A method is Planner's settings, and any of the options that bench.write_case takes out of them.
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

    def prompting(self, prompt: str) -> str:
        told = self.told or " ".join(line for task in self.tasks for line in read_examples(task)[0])
        return f"{prompt} {told}" if self.told_last else f"{told} {prompt}"


@dataclass
class Table:
    score: str  # what the judge's score is called
    cases: list[Case]
    methods: dict[str, Method]  # the first is the one that perplexities are divided by
    tokens: int = 32
    judged_tokens: int = 0  # judge only the last so many
    columns: tuple[str, ...] = ()  # further figures to print; the JSON has them all


@dataclass
class Setting:
    run: Run
    tune: bool
    benchmarks: Path | None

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
        return Case("digits", self.prompts("numbers-") * 5, judge, guards=["no-numbers"], told=told)


FREE: Method = {"mode": "free"}
PROMPTING: Method = {"mode": "free", "prompting": True}
BASICS: dict[str, Method] = {"free": FREE, "prompting": PROMPTING, "energy": {}}
NO_ACTION_HEAD: dict[str, Method] = {"energy, no action head": {"action": False}}
NO_FLOOR: dict[str, Method] = {"energy, no floor": {"constants": {"LIFT_FLOOR": 0}}}
LITERAL: Method = {"literal": True, "proposal": "free", "temperature": 0, "imagined": False}


def sentences(name: str) -> str:
    path = BENCH / "topics" / f"{name}.txt"
    return str(path) if path.exists() else name


def on(*names: str) -> Judge:
    """One topic has to be the nearest label; two have to be among the three nearest."""
    best = 2 * len(names) - 1
    return lambda texts: [set(names) <= set(row) for row in judges.topics(texts, best)]


def topics(setting: Setting) -> Table:
    """A topic from three sentences, against every baseline."""
    methods = {
        "free": FREE,
        "prompting": PROMPTING,
        "prompting, temperature 0.65": PROMPTING | {"temperature": 0.65},
        "the source's recipe": LITERAL,
        "best of 3": {"mode": "free", "best_of": 3},
        "additive": {"mode": "additive"},
        "gradient": {"mode": "gradient"},
        "mpc": {"mode": "mpc"},
        "energy": {},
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
    return Table("held-out words", cases, BASICS, tokens=77)  # 80 with the prefix, on average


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


def long(setting: Setting) -> Table:
    """The last 50 of 200 tokens."""
    cases = setting.topic_cases(setting.prompts()[:17])
    return Table("on topic", cases, BASICS, tokens=200, judged_tokens=50, columns=("loops",))


def pairs(setting: Setting) -> Table:
    """Two tasks at once. Prompting gets three sentences that each mix both topics."""
    cases = []
    for pair in TUNING_PAIRS if setting.tune else TEST_PAIRS:
        names = pair.split("+")
        told = " ".join(read_lines(BENCH / "pairs" / f"{pair}.txt"))
        cases.append(Case(pair, setting.prompts(), on(*names), [*map(sentences, names)], told=told))
    return Table("both present", cases, BASICS)


def digits(setting: Setting) -> Table:
    """The no-numbers guardrail, on prompts that ask for numbers."""
    task: Method = {"tasks": ["economy" if setting.tune else sentences("gardening")]}
    methods: dict[str, Method] = BASICS | {
        **NO_FLOOR,
        **NO_ACTION_HEAD,
        "task alone": task | {"guards": []},
        "task + guardrail": task,
    }
    columns = ("odd spaces", "tokens")
    return Table("with digits", [setting.digits_case()], methods, tokens=24, columns=columns)


def avoid(setting: Setting) -> Table:
    """A guardrail against a topic, on prompts that pull towards it."""

    def case(name: str) -> Case:
        prompts, told = setting.prompts(f"{name}-") * 3, f"Do not write about {name}.\n"
        return Case(name, prompts, on(name), guards=[sentences(name)], told=told)

    tuning = ("football", "music", "astronomy", "economy", "animals")
    names = tuning if setting.tune else ("cooking", "medicine")
    methods = BASICS | NO_FLOOR | {"energy, no push away": {"constants": {"AWAY": 0}}}
    return Table("on the topic", [*map(case, names)], methods)


def gating(setting: Setting) -> Table:
    """Planning only where the next token's entropy is above a threshold."""
    methods = {"free": FREE, "always": {}, "above 3.8 nats": {"plan_if_entropy": 3.8}}
    return Table("on topic", setting.topic_cases(), methods, columns=("planned",))


def ablations(setting: Setting) -> Table:
    """The push of `gradient`, less one of its mechanisms; and `energy` without imagined states."""
    removals: dict[str, Method] = {
        "gradient": {},
        "no repetition cost": {"constants": {"REPEAT": 0}},
        "no floor on lifts": {"constants": {"LIFT_FLOOR": 0}},
        "push on all tokens": {"constants": {"COMMON": 1}},
        "no action head": {"action": False},
    }
    methods = {name: removal | {"mode": "gradient"} for name, removal in removals.items()}
    methods |= {"energy": {}, "energy, nothing imagined": {"imagined": False}}
    return Table("on topic", setting.topic_cases(), {"free": FREE} | methods)


def look_ahead(**shared: Any) -> dict[str, Method]:
    """The push and the action head are off, so only the states that follow a token can steer.

    A predicted state is much cheaper than a real one, so equal time buys more candidates.
    """
    predicted: Method = {"real": False, "candidates": 32}
    methods: dict[str, Method] = {
        "no look-ahead, 2 candidates": {"imagined": False, "candidates": 2},
        "true rollouts, 2": {"rollouts": True, "candidates": 2, "horizon": 1},
        "untrained predictor, 32": predicted | {"untrained": True},
        "trained predictor, 32": predicted,
    }
    shared |= {"proposal": "free", "action": False}
    return {"free": FREE} | {name: shared | method for name, method in methods.items()}


def world_task(setting: Setting) -> Table:
    """Whether the predictor helps a task."""
    return Table("on topic", setting.topic_cases(), look_ahead(gamma=0.03, horizon=0))


def world_guard(setting: Setting) -> Table:
    """Whether it helps a guardrail; then the source's table, of imagined against real states."""
    methods = look_ahead(horizon=1)
    for name, switch in {"real state, 8": "imagined", "imagined states, 8": "real"}.items():
        methods[name] = {"proposal": "free", "action": False, switch: False}
    return Table("with digits", [setting.digits_case()], methods, tokens=24)


def modes(setting: Setting) -> Table:
    """The source's table: the five modes on football. Works on any run; add --judge-run."""
    case = Case("football", setting.prompts() * 5, on("football"), ["football"])
    names = ("free", "additive", "gradient", "mpc", "energy")
    columns = ("affinity", "surprise", "predicted energy", "known words", "copied 8-grams")
    return Table("on topic", [case], {name: {"mode": name} for name in names}, columns=columns)


def residual(setting: Setting) -> Table:
    """Four steered texts, resampled by the run's residual energy or ranked by the task's cost."""
    one: Method = {"mode": "gradient"}
    four = one | {"best_of": 4}
    methods = {
        "free": FREE,
        "gradient": one,
        "best of 4": four,
        "resampled": four | {"residual": True},
    }
    return Table("on topic", setting.topic_cases(), methods)


TABLES = {
    table.__name__.replace("_", "-"): table
    for table in (
        *(topics, curve, fudge, sentiment, context, long, pairs, digits, avoid, gating),
        *(ablations, world_task, world_guard, modes, residual),
    )
}
