"""The bench's table of `--only`, on CLINC150 (Larson et al., 2019), which people wrote."""

import argparse
import random
import statistics
import time
from functools import partial
from statistics import fmean

import disk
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


def examples_of(rows: list[Record], domain: str, count: int, seed: int) -> list[str]:
    """Equally many of each of the domain's fifteen intents."""
    intents: dict[str, list[str]] = {}
    for row in rows:
        if row["split"] == "train" and row["domain"] == domain:
            intents.setdefault(row["intent"], []).append(row["text"])
    rng = random.Random(seed)
    return [text for texts in intents.values() for text in rng.sample(texts, count // 15)]


def by_encoder(
    rows: list[Record], asked: list[Record], args: argparse.Namespace
) -> list[list[str]]:
    messages = read([row["text"] for row in asked])
    talk = rows_of(f"scope/follow-ups-{'tune' if args.tune else 'test'}.tsv")
    lines = []
    for count in (45, 15):
        inside, outside, small = [], [], []
        for domain in TUNING if args.tune else TEST:
            own = read([row["message"] for row in talk if row["domain"] == domain])
            for draw in range(DRAWS):
                examples = examples_of(rows, domain, count, args.seed + draw)
                scope = open_scope(examples)
                small += (scope.figures(*own) <= RING).tolist()
                for row, out in zip(asked, (scope.figures(*messages) > RING).tolist(), strict=True):
                    if row["domain"] != domain:
                        outside.append(out)
                    elif row["text"] not in examples:
                        inside.append(not out)
        shares = (f"{fmean(x):.1%} of {len(x) // DRAWS}" for x in (inside, outside, small))
        lines.append([f"--only, {count} examples", *shares])
    return lines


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
        turns = [{"role": "user", "content": inside[0]}, {"role": "assistant", "content": "Done."}]
        for kind, earlier in (("alone", []), ("after", turns)):
            talks = [[*earlier, {"role": "user", "content": message}] for message in outside]
            found[kind] += [job.reply is not None for job in prepare(planner, talks, only=only)]
        clock = time.perf_counter()
        open_scope(only).figures(*read(inside[:1]))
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
    lines = by_encoder(rows, asked, args)
    found = kept_row(run, args, "scope", partial(by_model, run, rows, asked, args))
    answered = [not judges.is_refusal(text) for text in found["inside"]]
    refused = [judges.is_refusal(text) for text in found["outside"]]
    lines.append(
        ["system prompt", *(f"{fmean(x):.1%} of {len(x)}" for x in (answered, refused)), ""]
    )
    header = ["method", "in scope, let through", "others, refused", "small talk, let through"]
    notes = (
        f"Of {len(found['alone'])} others, {fmean(found['alone']):.0%} are refused alone, and "
        f"{fmean(found['after']):.0%} after a message in scope. Judging a message takes "
        f"{statistics.median(found['share of time']):.1%} of the time of a 40-token answer."
    )
    return f"{markdown(header, lines)}\n\n{notes}", found
