"""plan.py's output: streamed text, JSON, a trace of every decision, or a conversation."""

import argparse
import json
import signal
import sys
from contextlib import suppress
from inspect import signature
from typing import Any

from nanorudder.cli import on_interrupts, say, visible
from nanorudder.continuation import Continuation
from nanorudder.protocol import Planning
from nanorudder.resampling import open_residual, resample
from nanorudder.runs import Run
from nanorudder.text import tidy_prompt
from nanorudder.trace import print_trace
from nanorudder.writing import pieces, prepare, steps

SAMPLE_STRIDE = 1_000_003  # between the seeds of one prompt's samples, far from its neighbours'
OPTIONS = list(signature(prepare).parameters)[2:]  # each is also a flag


def prepared(run: Run, args: argparse.Namespace, items: Any, **changes: Any) -> list[Continuation]:
    return prepare(run, items, **{name: getattr(args, name) for name in OPTIONS} | changes)


def opening(text: Continuation) -> str:
    return visible(text.before)


def show(planner: Planning, free: Planning, args: argparse.Namespace) -> None:
    """With no prompt given, show `free` beside `planner`, so that the difference can be seen."""
    if args.interactive:
        converse(planner, args)
        return
    run, texts = planner.run, prepared(planner.run, args, args.items)
    if run.tokenizer.chats and not any(text.answer for text in texts):
        say("this model has a chat template: add --chat to have the prompt answered")
    if args.json or args.samples > 1 or (args.prompts and not args.trace):
        show_finished(planner, texts, args)
        return
    for text in texts:
        if not args.given:
            limits = dict.fromkeys(("ban", "require", "end_with", "match", "schema", "otherwise"))
            [plain] = prepared(run, args, text.prompt, seed=text.seed, **limits)
            written = "".join(pieces(free, plain))
            print(f"free:    {opening(text)}{visible(written)}\nsteered: ", end="")
        print(opening(text), end="\n" if args.trace else "", flush=True)
        if args.trace:
            print_trace(planner, text)
        else:
            for piece in pieces(planner, text):
                print(visible(piece), end="", flush=True)
        print("" if args.given else "\n")


def show_finished(planner: Planning, texts: list[Continuation], args: argparse.Namespace) -> None:
    """Each text as soon as it and those before it are done, so that an interrupt loses none."""

    def emit(text: Continuation) -> None:
        line = json.dumps(text.record()) if args.json else f"{opening(text)}{visible(text.text)}\n"
        print(line, flush=True)

    run, printed = planner.run, 0
    if args.samples == 1:
        for _ in steps(planner, texts, quiet=False):
            while printed < len(texts) and texts[printed].done:
                emit(texts[printed])
                printed += 1
        return
    residual = open_residual(run, args.residual)
    for text in texts:
        rivals = [text.copy() for _ in range(args.samples)]
        for n, rival in enumerate(rivals):
            rival.seed += n * SAMPLE_STRIDE
        for _ in steps(planner, rivals):
            pass
        valid = [rival for rival in rivals if rival.satisfied] or rivals
        best = min(valid, key=lambda rival: sum(rival.energy.values()))
        best = resample(run, residual.saved, valid, text.seed) if residual else best
        best.seconds = sum(rival.seconds for rival in rivals)
        emit(best)


def converse(planner: Planning, args: argparse.Namespace) -> None:
    """Ctrl-C ends an answer. At the prompt it ends the conversation, as Ctrl-D does."""

    def interrupt(kind: int, _: object) -> None:
        raise KeyboardInterrupt if kind == signal.SIGINT else SystemExit(128 + kind)

    messages: list[dict[str, str]] = []
    with on_interrupts(interrupt), suppress(EOFError):
        while True:
            if not (line := input("> " * sys.stdin.isatty()).strip()):
                continue
            messages.append({"role": "user", "content": tidy_prompt(line)})
            seed, said = args.seed + len(messages) // 2, ""
            with suppress(KeyboardInterrupt):
                for piece in pieces(planner, *prepared(planner.run, args, messages, seed=seed)):
                    said += piece
                    print(visible(piece), end="", flush=True)
            print(flush=True)
            messages.append({"role": "assistant", "content": said})
