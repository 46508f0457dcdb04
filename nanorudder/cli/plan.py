"""plan.py as a command, with the package: further flags, and further ways to show a text."""

import argparse
import json
import re
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import console
import disk
import plan
from console import InputError, Parser, say, visible
from disk import composed
from nanorudder.cli import common
from nanorudder.cli.conversation import converse
from nanorudder.cli.trace import print_trace
from nanorudder.files.prompts import read_prompts
from nanorudder.research.rudder import with_rudder
from nanorudder.research.subgoals import with_subgoal
from nanorudder.writing.generate import pieces, prepare, warn_of_unused, write
from nanorudder.writing.jobs import Job
from nanorudder.writing.planner import PROPOSALS, Planner, extended
from nanorudder.writing.requests import check_against, requests_of
from nanorudder.writing.samples import best_of
from nanorudder.writing.scope import open_scope
from runs import Run

OPTIONS = list(signature(requests_of).parameters)[1:]  # each is also a flag
ANSWER_TOKENS = 256  # by default, in a conversation


def add_flags(parser: Parser) -> None:
    [proposal] = [action for action in parser._actions if action.dest == "proposal"]
    proposal.choices = PROPOSALS

    group = parser.add_argument_group("prompts and output (from the package, as are all below)")
    add = group.add_argument
    add("--prompts", type=Path, metavar="FILE", help="many; the i-th gets seed + i; - is stdin")
    add("--no-heal", dest="heal", action="store_false", help="keep a last token that is cut short")
    add("--samples", type=console.number(int, 1, 1024), default=1, help="search so often; keep one")
    output = group.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print one JSON object for each prompt")
    output("--trace", action="store_true", help="print the candidates, their futures and terms")

    add = parser.add_argument_group("chat").add_argument
    add("--chat", action="store_true", help="the prompt is a message, and the text its answer")
    add("--system", type=composed, metavar="TEXT", help="a system message; implies --chat")
    add("--interactive", action="store_true", help="a conversation on the terminal")
    add(
        "--only", metavar="FILE", help="messages that it is for; others are refused; implies --chat"
    )
    add("--otherwise", type=composed, metavar="TEXT", help="the reply to what is refused or rings")

    add = parser.add_argument_group("hard limits").add_argument
    add("--min-tokens", type=int, default=0, help="nothing ends the text sooner")
    add("--stop", action="append", default=[], help="end just before this text")
    add("--ban", action="append", default=[], metavar="REGEX", help="never write it")
    add("--require", nargs="+", action="extend", default=[], metavar="WORD", help="always write it")
    add("--end-with", metavar="TEXT", help="what the text ends with")
    add(
        "--match", metavar="REGEX", help="the whole text matches it, in up to 512 tokens by default"
    )
    add("--schema", type=Path, metavar="FILE", help="the same for JSON that meets this schema")

    add = parser.add_argument_group("speed").add_argument
    add("--speculate", type=int, metavar="N", help="tokens guessed ahead (default: where it pays)")

    add = parser.add_argument_group("research variants (see docs/variants.md)").add_argument
    add("--subgoal", action="store_true", help="follow level 2's plan (a run with --level2)")
    add("--rudder", action="store_true", help="head for the tasks (a run with --rudder)")


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as `generate` takes them."""
    schema = args.schema and disk.parse_json(disk.read_text(args.schema), args.schema)
    return {name: getattr(args, name) for name in OPTIONS} | {"schema": schema}


def check_flags(args: argparse.Namespace) -> None:
    if len(args.given & {"prompt", "prompts", "interactive"}) > 1:
        raise InputError("give only one of --prompt, --prompts and --interactive")
    if args.samples > 1 and args.trace:
        raise InputError("--trace follows one text; it does not go with --samples")
    if args.interactive and (args.json or args.trace or args.samples > 1):
        raise InputError("--interactive does not go with --json, --trace or --samples")
    if any(re.search(r"\\[nt]", stop) for stop in args.stop):
        say(r"warning: --stop takes '\n' as a backslash and a letter; bash's newline is $'\n'")
    if not (args.guard or args.only):
        console.name_unused(args, ["otherwise"], "without --guard or --only")
    if args.mode == "free":
        console.name_unused(args, ["subgoal"], "by --mode free")


def imply_flags(args: argparse.Namespace) -> None:
    """Set the flags that follow from others."""
    args.chat = args.chat or bool(args.given & {"system", "interactive", "only"})
    if args.interactive and not (args.tokens or args.given & {"match", "schema"}):
        args.tokens = ANSWER_TOKENS
    if args.chat or args.given & {"prompts", "require", "end_with", "match", "schema"}:
        args.task = args.task or ["none"]  # this is no demonstration


def prompts_of(args: argparse.Namespace) -> list[Any]:
    if not args.prompts:
        return plan.DEMO_PROMPTS[:1] if args.prompt is None else [args.prompt]
    items = read_prompts(args.prompts, say)
    if str(items[0]).startswith('{"'):
        say(f"warning: {args.prompts} is read as plain text; JSON Lines needs a name in .jsonl")
    return items


def plan_fully() -> None:
    parser = plan.make_parser()
    add_flags(parser)
    args = parser.parse()
    check_flags(args)
    imply_flags(args)
    items = prompts_of(args)
    options = options_of(args)
    requests = requests_of(items, **options)  # which refuses all that it can without a model
    options["only"] = args.only and open_scope(args.only)

    def open_run(args: argparse.Namespace) -> Run:
        run = common.open_run(args)
        check_against(run, requests)  # before any head is fitted
        if run.tokenizer.chats and not any(request.answer for request in requests):
            say("this model has a chat template: add --chat to have the prompt answered")
        return run

    planner = plan.planner_from(args, open_run)
    if args.rudder:
        planner.run = with_rudder(planner.run, planner.tasks)
    if args.subgoal:
        planner = with_subgoal(planner, planner.tasks)
    show(replace(extended(planner), speculate=args.speculate), items, options, args)


def show(
    planner: Planner, items: list[Any], options: dict[str, Any], args: argparse.Namespace
) -> None:
    def print_text(each: plan.Planner, prompt: str, seed: int) -> None:
        if each is planner:
            [job] = prepare(planner, prompt, **options | {"seed": seed})
            print_job(planner, job, args.trace)
        else:  # the free text beside it has no limits
            kept = {name: options[name] for name in ("tokens", "ignore_eos", "chat", "system")}
            free = extended(each)
            [job] = prepare(free, prompt, seed=seed, **kept)
            print_job(free, job)

    if args.interactive:
        converse(planner, options)
    elif args.prompts and args.trace:
        for job in prepare(planner, items, **options):
            print_job(planner, job, trace=True)
    elif args.prompts or args.json or args.samples > 1:
        print_finished(planner, prepare(planner, items, **options), args)
    elif args.prompt is None:
        plan.compare(planner, args.seed, print_text)
    else:
        print_text(planner, args.prompt, args.seed)


def print_job(planner: Planner, job: Job, trace: bool = False) -> None:
    """One text, as it is written."""
    print(visible(job.request.before), end="\n" if trace else "", flush=True)
    if trace:
        print_trace(planner, job)
        return
    for piece in pieces(planner, job):
        print(visible(piece), end="\n" if job.result.done else "", flush=True)


def print_finished(planner: Planner, jobs: list[Job], args: argparse.Namespace) -> None:
    """Each text as soon as it and those before it are done, so that an interrupt loses none."""

    def emit(job: Job) -> None:
        text = visible(job.request.before + job.result.text)
        print(json.dumps(job.result.record()) if args.json else f"{text}\n", flush=True)

    if args.samples > 1:
        warn_of_unused(replace(planner, residual=False), jobs)  # that chooses among the samples
        for job in jobs:
            emit(best_of(planner, job.request, args.samples))
        return
    printed = 0
    for _ in write(planner, jobs, quiet=False):
        while printed < len(jobs) and jobs[printed].result.done:
            emit(jobs[printed])
            printed += 1
