"""`plan.py --interactive`: a conversation on the terminal."""

import itertools
import signal
import sys
from contextlib import suppress
from typing import Any

import console
import disk
from nanorudder.writing.generate import pieces, prepare
from nanorudder.writing.jobs import Job
from nanorudder.writing.planner import Planner


def print_answer(planner: Planner, job: Job) -> str:
    """Gives what was printed. While an answer is held back, a terminal shows that work goes on."""
    said = ""
    spinner = itertools.cycle("|/-\\")
    with suppress(KeyboardInterrupt):
        for piece in pieces(planner, job):
            if not said and sys.stderr.isatty():
                console.say("" if piece else f"writing {next(spinner)}", end="\r")
            said += piece
            print(console.visible(piece), end="", flush=True)
    if not said:
        console.say("", end="")
    print(flush=True)
    return said


def converse(planner: Planner, options: dict[str, Any]) -> None:
    """Ctrl-C ends an answer. At the prompt it ends the conversation, as Ctrl-D does."""

    def interrupt(kind: int, _: object) -> None:
        raise KeyboardInterrupt if kind == signal.SIGINT else SystemExit(128 + kind)

    messages: list[dict[str, str]] = []
    seeds = itertools.count(options["seed"])
    with console.on_interrupts(interrupt), suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "").strip()
            if line:
                question = {"role": "user", "content": disk.composed(line)}
                [job] = prepare(planner, [*messages, question], **options | {"seed": next(seeds)})
                if said := print_answer(planner, job):
                    messages += [question, {"role": "assistant", "content": said}]
