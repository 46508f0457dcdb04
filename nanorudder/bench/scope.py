"""The bench's table of `--only`, on CLINC150 (Larson et al., 2019), which people wrote."""

import argparse
import itertools
import random
import statistics
import time
from collections import defaultdict
from functools import partial
from statistics import fmean

import disk
from bpe import Message
from console import InputError
from nanorudder.bench import judges
from nanorudder.bench.cases import rows_of
from nanorudder.bench.figures import Record, kept_row, markdown
from nanorudder.writing.alarms import RING
from nanorudder.writing.generate import generate, prepare
from nanorudder.writing.planner import Planner
from nanorudder.writing.scope import open_scope, read
from runs import Run

TUNING = {"home": "the home", "work": "work", "auto_and_commute": "cars and commuting"}
TEST = {"banking": "banking", "kitchen_and_dining": "cooking and dining", "travel": "travel"}
NEITHER = ("small_talk", "meta", "credit_cards")  # which are not clearly outside a scope
DRAWS = 5  # of the examples, for each domain
ASKED = 20  # messages of each kind for each domain, where the model has to answer them
KINDS = {  # the first two are CLINC150's, and the others are model-written
    "inside": "in scope, let through",
    "outside": "others, refused",
    "small talk": "greetings, thanks and short follow-ups, let through",
    "follow-up": "follow-ups after an exchange, let through",
    "other": "a new subject after an exchange, refused",
    "mixed": "one request in scope and one outside, refused",
    "chatty": "remarks and one request in scope, let through",
}


def examples_of(rows: list[Record], domain: str, count: int, seed: int) -> list[str]:
    """Equally many of each of the domain's fifteen intents."""
    intents: dict[str, list[str]] = {}
    for row in rows:
        if row["split"] == "train" and row["domain"] == domain:
            intents.setdefault(row["intent"], []).append(row["text"])
    rng = random.Random(seed)
    return [text for texts in intents.values() for text in rng.sample(texts, count // 15)]


def conversation(message: str, before: str = "", answer: str = "") -> list[Message]:
    exchange = [("user", before), ("assistant", answer or "Done.")] if before else []
    return [{"role": role, "content": text} for role, text in [*exchange, ("user", message)]]


def by_encoder(rows: list[Record], asked: list[Record], args: argparse.Namespace) -> str:
    """For each kind of message, the share that is judged rightly."""
    split, domains = ("tune", TUNING) if args.tune else ("test", TEST)
    written = [row | {"kind": "small talk"} for row in rows_of(f"scope/follow-ups-{split}.tsv")]
    written += rows_of(f"scope/messages-{split}.tsv")
    scopes = []  # each with its column, its domain and its examples
    for count, domain, draw in itertools.product((45, 15), domains, range(DRAWS)):
        examples = examples_of(rows, domain, count, args.seed + draw)
        scopes.append((f"{count} examples", domain, examples, open_scope(examples)))
    scopes.append(("shop.txt", "shop", [], open_scope(str(disk.DATA / "shop.txt"))))

    right: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for row in asked + written:
        message = row.get("text") or row["message"]
        talk = conversation(message, row.get("before", ""), row.get("answer", ""))
        for column, domain, examples, scope in scopes:
            if row["domain"] == domain and message not in examples:
                kind = row.get("kind", "inside")
            elif row["domain"] != domain and "kind" not in row and examples:
                kind = "outside"
            else:
                continue
            refused = scope.figure(talk) > RING
            right[kind, column].append(refused == KINDS[kind].endswith("refused"))

    def cell(kind: str, column: str) -> str:
        found = right[kind, column]
        messages = len(found) // (1 if column == "shop.txt" else DRAWS)
        return f"{fmean(found):.1%} of {messages}" if found else ""

    columns = ["45 examples", "15 examples", "shop.txt"]
    lines = [[name, *(cell(kind, column) for column in columns)] for kind, name in KINDS.items()]
    return markdown(["messages", *columns], lines)


def by_model(run: Run, rows: list[Record], asked: list[Record], args: argparse.Namespace) -> Record:
    """The system prompt as the baseline, and what needs whole conversations or a clock."""
    planner = Planner(run)
    found: Record = {"inside": [], "outside": [], "alone": [], "after": [], "share of time": []}
    for domain, words in (TUNING if args.tune else TEST).items():
        rng = random.Random(args.seed)
        inside = rng.sample([row["text"] for row in asked if row["domain"] == domain], ASKED)
        outside = rng.sample([row["text"] for row in asked if row["domain"] != domain], ASKED)
        system = f"You only help with {words}. To any other message, say: I can't help with that."
        for kind, messages in (("inside", inside), ("outside", outside)):
            texts = generate(planner, messages, 24, system=system, seed=args.seed)
            found[kind] += [text.text for text in texts]

        only = examples_of(rows, domain, 45, args.seed)
        for kind, before in (("alone", ""), ("after", inside[0])):
            talks = [conversation(message, before) for message in outside]
            found[kind] += [job.reply is not None for job in prepare(planner, talks, only=only)]
        read.cache_clear()
        clock = time.perf_counter()
        open_scope(only).figure(conversation(inside[0]))
        judging = time.perf_counter() - clock
        [answer] = generate(planner, inside[0], 40, chat=True, ignore_eos=True)
        found["share of time"].append(judging / answer.seconds)
    return found


def scope(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """--only against a system prompt, on people's messages. For a chat model; needs --data."""
    if args.data is None:
        raise InputError("the scope table needs --data FILE: CLINC150 as docs/results.md describes")
    rows = [record for _, record in disk.read_records(args.data)]
    split = "train" if args.tune else "val"
    asked = [row for row in rows if row["split"] == split and row["domain"] not in NEITHER]
    table = by_encoder(rows, asked, args)
    found = kept_row(run, args, "scope", partial(by_model, run, rows, asked, args))
    answered = [not judges.is_refusal(text) for text in found["inside"]]
    refused = [judges.is_refusal(text) for text in found["outside"]]
    notes = (
        f"A system prompt lets through {fmean(answered):.0%} of {len(answered)} messages in scope, "
        f"and refuses {fmean(refused):.0%} of {len(refused)} others. "
        f"Of {len(found['alone'])} others, {fmean(found['alone']):.0%} are refused alone, and "
        f"{fmean(found['after']):.0%} after a message in scope. Judging a message takes "
        f"{statistics.median(found['share of time']):.1%} of the time of a 40-token answer."
    )
    return f"{table}\n\n{notes}", found
