"""plan.py's command line: its flags, their checks, and the planner that they ask for."""

import argparse
import re
from collections.abc import Callable
from inspect import signature
from pathlib import Path

from costs import check_names, heading, learned, weighted
from nanorudder import show
from nanorudder.checks import BY_TOKEN, CHOICES, check, check_limits, check_request
from nanorudder.cli import Parser, guarded, number, say
from nanorudder.compiling import compile_blocks
from nanorudder.protocol import Planning
from nanorudder.research import planning as research
from nanorudder.runs import open_run
from nanorudder.text import InputError, parse_json, read_prompts, read_text, tidy_prompt

DEMO_PROMPTS = ["Yesterday we", "In the morning", "My friend"]


def add_flags(parser: Parser) -> None:
    parser.add_run_flags()
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME_OR_FILE"}
    add("--task", **many, help="what is wanted; NAME:2 gives it a weight; 'none' is no task")
    add("--guard", **many, help="what is forbidden, such as no-numbers")
    add("--heading", metavar="TEXT", help="a task from one sentence, with no head to fit")
    add("--hidden", type=int, default=0, help="the heads' hidden units, if any")
    add("--literal", action="store_true", help="the plainest heads: no dreams, and 1 - sigmoid")
    add("--mode", choices=CHOICES["mode"], help="the search")
    add("--drafts", type=int, help="texts that the energy mode keeps; 1 decides token by token")
    add("--gamma", type=number(float, 1e-300, 1e300), help="smaller steers harder")
    add("--temperature", type=float, help="0 takes the lowest energy")
    add("--caution", type=float, help="how much a push sharpens the sampling")
    add("--no-action", dest="action", action="store_false", help="no costs on the token itself")
    add("--residual", metavar="FILE", help="a residual energy, or 'none' (default: the run's)")
    add("--speculate", type=int, metavar="N", help="tokens guessed ahead (default: where it pays)")
    add("--compile", action="store_true", help="compile single-token steps; needs a C++ compiler")
    add = parser.add_argument_group("token by token (each implies --drafts 1)").add_argument
    add("--candidates", type=int, help="tokens that the energy mode tries")
    add("--horizon", type=int, help="imagined steps; if given, they also serve the tasks")
    add("--proposal", choices=("gradient", "free"), help="the mode that they are drawn from")
    add("--no-real", dest="real", action="store_false", help="no costs on the real next state")
    add("--no-imagined", dest="imagined", action="store_false", help="none on imagined states")
    add("--plan-if-entropy", type=float, metavar="NATS", help="plan only above this doubt")
    group = parser.add_argument_group("the text")
    source, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    source("--prompt", type=tidy_prompt, metavar="TEXT", help="the text to continue")
    source("--prompts", type=Path, metavar="FILE", help="many; the i-th gets seed + i; - is stdin")
    source("--interactive", action="store_true", help="a conversation on the terminal")
    add("--chat", action="store_true", help="the prompt is a message, and the text its answer")
    add("--system", type=tidy_prompt, metavar="TEXT", help="a system message; implies --chat")
    add("--no-heal", dest="heal", action="store_false", help="keep a last token that is cut short")
    add("--tokens", type=number(int, 1, 1e6), help="most tokens (default: 48; 256 interactively)")
    add("--min-tokens", type=int, default=0, help="nothing ends the text sooner")
    add("--ignore-eos", action="store_true", help="never choose the end-of-text token")
    add("--stop", action="append", default=[], help="end just before this text")
    add("--ban", action="append", default=[], metavar="REGEX", help="never write it")
    add("--require", nargs="+", action="extend", default=[], metavar="WORD", help="always write it")
    add("--end-with", metavar="TEXT", help="what the text ends with")
    add("--match", metavar="REGEX", help="the whole text matches it")
    add("--schema", type=Path, metavar="FILE", help="the text is JSON that meets this schema")
    add("--otherwise", type=tidy_prompt, metavar="TEXT", help="the text, if a guardrail rings")
    add("--samples", type=number(int, 1, 1024), default=1, help="search so often, and keep one")
    output = group.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print one JSON object for each prompt")
    output("--trace", action="store_true", help="print the rivals, their energies and futures")


def asks_for_more(args: argparse.Namespace) -> bool:
    """Whether there is something to plan for besides costs, so that no default task is wanted."""
    own = (item.keys() - {"prompt"} for item in args.items if isinstance(item, dict))
    patterns = args.match is not None or args.schema is not None
    return bool(args.require or args.end_with or args.chat or patterns or any(own))


def check_flags(parser: Parser, args: argparse.Namespace) -> None:
    """All that can be refused without a model. Leaves the prompts in `args.items`."""
    args.tokens = args.tokens or (256 if args.interactive else 48)
    check(**vars(args))
    check_limits(args.stop, args.ban, args.otherwise)
    if any(re.search(r"\\[nt]", stop) for stop in args.stop):
        say(r"warning: --stop takes '\n' as a backslash and a letter; bash's newline is $'\n'")
    if args.samples > 1 and args.trace:
        raise InputError("--trace follows one text; it does not go with --samples")
    if args.interactive and (args.json or args.trace or args.samples > 1):
        raise InputError("--interactive does not go with --json, --trace or --samples")
    unused = set() if args.mode == "energy" else {"drafts", "candidates"}
    if args.samples == 1 and (unused or args.drafts == 1):
        unused.add("residual")
    parser.name_unused(unused, f"by --mode {args.mode}" if "drafts" in unused else "with one draft")
    parser.name_unused(() if args.guard else ["otherwise"], "without --guard")
    args.chat = args.chat or args.system is not None or args.interactive
    args.schema = args.schema and parse_json(read_text(args.schema), args.schema)
    args.given = args.prompt is not None or args.prompts is not None
    args.items = read_prompts(args.prompts, say) if args.prompts else [args.prompt]
    if not args.given:
        args.items = DEMO_PROMPTS[: 1 if args.json or args.samples > 1 else None]
    if args.prompts and str(args.items[0]).startswith('{"'):
        say(f"warning: {args.prompts} is read as plain text; JSON Lines needs a name in .jsonl")
    for item in args.items:
        check_request(item, vars(args), args.chat, args.system, args.otherwise)


@guarded
def main(make_planner: Callable[..., Planning], description: str | None) -> None:
    parser = Parser(description)
    add_flags(parser)
    research.add_flags(parser)
    settings = list(signature(make_planner).parameters.values())[3:]  # after the run and its costs
    parser.set_defaults(**{setting.name: setting.default for setting in settings})
    args = parser.parse_args()
    if parser.given() & set(BY_TOKEN):
        if "drafts" in parser.given() and args.drafts != 1:
            raise InputError("the flags for token by token have a meaning only with --drafts 1")
        args.drafts = 1

    check_flags(parser, args)
    if not (args.task or args.guard or args.heading is not None or asks_for_more(args)):
        say("no cost given: using the bundled task 'football' (--task none turns it off)")
        args.task = ["football"]
    wanted = [weighted(name) for name in args.task if name != "none"]
    check_names([name for name, _ in wanted] + args.guard)  # before a first use takes minutes
    run = open_run(args.run, args.model, args.device, args.dtype)
    show.prepared(run, args, args.items)  # refuses requirements that cannot be met
    tasks = [learned(run, name, args.hidden, args.literal, weight) for name, weight in wanted]
    tasks += [] if args.heading is None else [heading(run, args.heading)]
    guards = [learned(run, name, args.hidden, args.literal) for name in args.guard]
    args.speculate = 0 if args.compile else args.speculate
    given = {setting.name: getattr(args, setting.name) for setting in settings}
    planner = research.with_variants(make_planner(run, tasks, guards, **given), args)
    if args.compile:
        compile_blocks(planner.run.model.encoder)
    show.show(planner, make_planner(run, mode="free", temperature=args.temperature), args)
