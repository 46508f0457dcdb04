"""train.py's command line, with the package's flags: --model, and the research variants."""

import argparse
from pathlib import Path

import torch

import console
import launch
import report
import train
from console import InputError, Parser
from nanorudder.files.old_formats import load_saved
from nanorudder.research import flags as research
from nanorudder.speed import parallel
from nanorudder.training import curves, folders, frozen
from nanorudder.training.scratch import FullTraining

FOR_BOTH = ("data", "out", "steps", "seed", "device", "dtype")  # with --model and without


def flags() -> Parser:
    parser = train.flags()
    group = parser.add_argument_group(
        "a pretrained model",
        "Only the predictor is fitted: python train.py --model HuggingFaceTB/SmolLM2-135M\n"
        f"By default it takes one step for every {frozen.STATES_A_STEP} states.",
    )
    group.add_argument("--model", metavar="NAME", help="a hub name, or a folder")
    states = f"tokens to fit on (default: {frozen.STATES}, or fewer on a CPU)"
    group.add_argument("--states", type=console.number(int, 1, 1e7), help=states)
    research.add_flags(parser)
    return parser


def parse(argv: list[str]) -> tuple[argparse.Namespace, str]:
    """The flags, and the name of a new run's folder."""
    args = research.parse(flags(), argv)
    name = args.preset or train.run_name(args)
    if args.model and args.resume:
        raise InputError("--resume continues a run that was trained from scratch, not with --model")
    if args.model:
        name = folders.model_folder(args.model).name
        from_scratch = vars(train.flags().parse_args([])).keys() - FOR_BOTH
        console.name_unused(args, from_scratch, "with --model")
        args.steps = args.steps if "steps" in args.given else None
    elif not args.resume:
        console.name_unused(args, ["states"], "without --model")
        args.states = args.preset = None  # not stored, so that the scripts alone can resume the run
    return args, name


def fit_pretrained(args: argparse.Namespace, folder: Path, show: bool) -> None:
    if parallel.processes() > 1:
        raise InputError("--model fits in a single process; run it without torchrun")
    run, log = frozen.fit_pretrained(args, folder)
    if show:
        curves.draw(folder, log)
        print(f"{report.explain(run)}\nnext: {report.steering_command(run)}")


@torch.inference_mode(False)
def train_run(argv: list[str], show: bool) -> Path:
    """Do what `python train.py` does with these arguments. Gives the run's folder."""
    args, name = parse(argv)
    with parallel.group(args.device), folders.claimed(args, name) as folder:
        if args.model:
            fit_pretrained(args, folder, show)
            return folder
        saved = load_saved(folder) if args.resume else None
        if saved and not saved["training"]:
            raise InputError(f"--resume: {folder} was fitted on a frozen model, in one go")
        if saved:
            args = launch.resumed_flags(flags(), argv, saved)
        training = FullTraining(args, folder, saved)
        training.run()
        if show:
            training.print_report()
        return folder


def train_fully(argv: list[str]) -> None:
    train_run(argv, show=True)
