"""plan.py's prompts and output: streamed text, JSON, or a trace of every decision."""

import argparse
import json
from pathlib import Path
from typing import Any

from nanorudder.checks import check, check_limits, check_request
from nanorudder.cli import Parser, number, say, visible
from nanorudder.continuation import Continuation
from nanorudder.resampling import open_residual, resample
from nanorudder.runs import Run
from nanorudder.text import InputError, read_prompts, tidy_prompt
from nanorudder.trace import print_trace
from nanorudder.writing import pieces, prepare, steps

SAMPLE_STRIDE = 1_000_003  # between the seeds of one prompt's samples, far from its neighbours'
DEMO_PROMPTS = ["Yesterday we", "In the morning", "My friend"]


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group("the text")
    source, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    source("--prompt", type=tidy_prompt, metavar="TEXT", help="the text to continue")
    source("--prompts", type=Path, metavar="FILE", help="many; the i-th gets seed + i; - is stdin")
    add("--chat", action="store_true", help="the prompt is a message, and the text its answer")
    add("--system", type=tidy_prompt, metavar="TEXT", help="a system message; implies --chat")
    add("--no-heal", dest="heal", action="store_false", help="keep a last token that is cut short")
    add("--tokens", type=number(int, 1, 1e6), default=48, help="most tokens to write")
    add("--ignore-eos", action="store_true", help="never choose the end-of-text token")
    add("--stop", action="append", default=[], help="end just before this text")
    add("--ban", action="append", default=[], metavar="REGEX", help="never write it")
    add("--require", nargs="+", action="extend", default=[], metavar="WORD", help="always write it")
    add("--end-with", metavar="TEXT", help="what the text ends with")
    add("--samples", type=number(int, 1, 1024), default=1, help="search so often, and keep one")
    output = group.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print one JSON object for each prompt")
    output("--trace", action="store_true", help="print the rivals, their energies and futures")


def asks_for_more(args: argparse.Namespace) -> bool:
    """Whether there is something to plan for besides costs, so that no default task is wanted."""
    return bool(args.require or args.end_with or args.chat or args.system is not None)


def check_flags(parser: Parser, args: argparse.Namespace) -> None:
    """All that can be refused without a model. Leaves the prompts in `args.items`."""
    check(**vars(args))
    check_limits(args.stop, args.ban)
    if args.samples > 1 and args.trace:
        raise InputError("--trace follows one text; it does not go with --samples")
    unused = set() if args.mode == "energy" else {"drafts", "candidates"}
    if args.samples == 1 and (unused or args.drafts == 1):
        unused.add("residual")
    parser.name_unused(unused, f"by --mode {args.mode}" if "drafts" in unused else "with one draft")
    args.chat = args.chat or args.system is not None
    args.given = args.prompt is not None or args.prompts is not None
    args.items = read_prompts(args.prompts) if args.prompts else [args.prompt]
    if not args.given:
        args.items = DEMO_PROMPTS[: 1 if args.json or args.samples > 1 else None]
    if args.prompts and str(args.items[0]).startswith('{"'):
        say(f"warning: {args.prompts} is read as plain text; JSON Lines needs a name in .jsonl")
    for item in args.items:
        check_request(item, args.require, args.end_with)


def prepared(run: Run, args: argparse.Namespace) -> list[Continuation]:
    limits = (args.stop, args.ban, args.require, args.end_with, args.chat)
    return prepare(run, args.items, args.tokens, *limits)


def opening(text: Continuation) -> str:
    return "" if text.answer else visible(text.prompt)


def show(planner: Any, free: Any, args: argparse.Namespace) -> None:
    """With no prompt given, show `free` beside `planner`, so that the difference can be seen."""
    run, options = planner.run, (args.ignore_eos, args.system, args.heal)
    if run.tokenizer.template and not args.chat:
        say("this model has a chat template: add --chat to have the prompt answered")
    if args.json or args.samples > 1 or (args.prompts and not args.trace):
        show_finished(planner, args)
        return
    for seed, text in enumerate(prepared(run, args), args.seed):
        if not args.given:
            [plain] = prepare(run, text.prompt, args.tokens, args.stop, chat=args.chat)
            written = "".join(pieces(plain, steps(free, [plain], seed, *options)))
            print(f"free:    {opening(text)}{visible(written)}\nsteered: ", end="")
        print(opening(text), end="\n" if args.trace else "", flush=True)
        if args.trace:
            print_trace(planner.run, text, steps(planner, [text], seed, *options))
        else:
            for piece in pieces(text, steps(planner, [text], seed, *options)):
                print(visible(piece), end="", flush=True)
        print("" if args.given else "\n")


def show_finished(planner: Any, args: argparse.Namespace) -> None:
    """Each text as soon as it and those before it are done, so that an interrupt loses none."""
    run, options = planner.run, (args.ignore_eos, args.system, args.heal)

    def emit(text: Continuation) -> None:
        line = json.dumps(text.record()) if args.json else f"{opening(text)}{visible(text.text)}\n"
        print(line, flush=True)

    texts, printed = prepared(run, args), 0
    if args.samples == 1:
        for _ in steps(planner, texts, args.seed, *options, quiet=False):
            while printed < len(texts) and texts[printed].done:
                emit(texts[printed])
                printed += 1
        return
    residual = open_residual(run, args.residual)
    for first in range(0, len(texts), 8):
        rounds = [[text.copy() for text in texts[first : first + 8]] for _ in range(args.samples)]
        for n, rivals in enumerate(rounds):
            for _ in steps(planner, rivals, args.seed + first + n * SAMPLE_STRIDE, *options):
                pass
        for seed, group in enumerate(zip(*rounds, strict=True), args.seed + first):
            best = min(group, key=lambda text: sum(text.energy.values()))
            best = resample(run, residual.saved, group, seed) if residual else best
            best.seconds = sum(rival.seconds for rival in group)
            emit(best)
