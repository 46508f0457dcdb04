"""plan.py's prompts and output: streamed text, JSON, or a trace of every decision."""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nanorudder.cli import Parser, number
from nanorudder.resampling import load_residual, resample
from nanorudder.text import InputError, read_lines, tidy_prompt
from nanorudder.writing import Chooser, Step, generate

SAMPLE_STRIDE = 1_000_003  # between the seeds of one prompt's samples, far from its neighbours'
DEMO_PROMPTS = ["Yesterday we", "In the morning", "My friend"]


def pattern(text: str) -> str:
    try:
        if re.search(text, ""):
            raise argparse.ArgumentTypeError(f"'{text}' matches the empty text")
    except re.error as error:
        raise argparse.ArgumentTypeError(f"'{text}' is no regular expression: {error}") from None
    return text


def stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def prompts_file(name: str) -> list[str]:
    try:
        return read_lines(Path(name))
    except (InputError, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_text_flags(parser: Parser) -> None:
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompt", type=tidy_prompt, metavar="TEXT", help="the text to continue")
    source(
        "--prompts", type=prompts_file, metavar="FILE", help="one a line; the i-th gets seed + i"
    )
    add = parser.add_argument
    add("--tokens", type=number(int, 1, 1e6), default=48, help="most tokens to write")
    add("--ignore-eos", action="store_true", help="never choose the end-of-text token")
    add("--stop", type=stop_string, action="append", default=[], help="end just before this text")
    add("--ban", type=pattern, action="append", default=[], metavar="REGEX", help="never write it")
    add("--samples", type=number(int, 1, 1024), default=1, help="write so many, and keep one")
    add(
        "--residual",
        type=Path,
        metavar="FILE",
        help="the energy that picks it (default: the run's)",
    )
    output = parser.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print one JSON object for each prompt")
    output("--trace", action="store_true", help="print each step's candidates and their energies")


def streamer() -> Callable[[Step], None]:
    printed = 0

    def stream(step: Step) -> None:
        nonlocal printed
        settled = step.texts[0].settled()
        print(settled[printed:], end="", flush=True)
        printed = len(settled)

    return stream


def trace(step: Step) -> None:
    text = step.texts[0]
    chosen = step.prefixes.windows[0][-1]
    if chosen == text.tokenizer.eos:
        return
    figures = text.steps[-1]
    print(
        f"{text.tokenizer.decode([chosen])!r}: {'planned' if figures['planned'] else 'unplanned'}, "
        f"predicted energy {figures['predicted_energy']:.2f}, surprise {figures['surprise']:.2f}"
    )
    columns = {name: values[0].tolist() for name, values in step.trace.items()}
    tokens, live = columns.pop("token", []), columns.pop("live", [])
    for k, token in enumerate(tokens):
        terms = "  ".join(f"{name} {values[k]:+.2f}" for name, values in columns.items())
        mark = ">" if token == chosen else " "
        print(f"  {mark} {text.tokenizer.decode([token])!r:16} {terms if live[k] else 'not tried'}")


def show(planner: Chooser, free: Chooser, args: argparse.Namespace) -> None:
    """With no prompt given, show `free` beside `planner`, so that the difference can be seen."""
    given = args.prompts if args.prompt is None else [args.prompt]
    prompts = given or DEMO_PROMPTS
    write = partial(generate, tokens=args.tokens, stop=args.stop, ignore_eos=args.ignore_eos)
    if args.samples > 1 and args.trace:
        raise InputError("--trace follows one text; it does not go with --samples")
    if args.json or args.samples > 1 or (args.prompts and not args.trace):
        prompts = given or prompts[:1]
        residual = load_residual(planner.run, args.residual) if args.samples > 1 else None
        rounds = [
            write(planner, prompts, seed=args.seed + n * SAMPLE_STRIDE, ban=args.ban)
            for n in range(args.samples)
        ]
        for seed, rivals in enumerate(zip(*rounds, strict=True), args.seed):
            text = resample(planner.run, residual, rivals, seed) if residual else rivals[0]
            text.seconds = sum(rival.seconds for rival in rivals)
            print(json.dumps(text.record()) if args.json else f"{text.prompt}{text.text}\n")
        return
    for seed, prompt in enumerate(prompts, args.seed):
        if not given:
            print(f"free:    {prompt}{write(free, [prompt], seed=seed)[0].text}\nsteered: ", end="")
        print(prompt, end="\n" if args.trace else "", flush=True)
        watch = trace if args.trace else streamer()
        write(planner, [prompt], seed=seed, ban=args.ban, watch=watch)
        print("" if given else "\n")
