"""plan.py's output: streamed text, JSON, or a trace of every decision."""

import argparse
import json

from nanorudder.cli import say, visible
from nanorudder.continuation import Continuation
from nanorudder.protocol import Planning
from nanorudder.resampling import open_residual, resample
from nanorudder.runs import Run
from nanorudder.trace import print_trace
from nanorudder.writing import pieces, prepare, steps

SAMPLE_STRIDE = 1_000_003  # between the seeds of one prompt's samples, far from its neighbours'


def prepared(run: Run, args: argparse.Namespace) -> list[Continuation]:
    limits = (args.stop, args.ban, args.require, args.end_with, args.chat)
    return prepare(run, args.items, args.tokens, *limits)


def opening(text: Continuation) -> str:
    return "" if text.answer else visible(text.prompt)


def show(planner: Planning, free: Planning, args: argparse.Namespace) -> None:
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


def show_finished(planner: Planning, args: argparse.Namespace) -> None:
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
