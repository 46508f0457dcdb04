"""The variants' side of train.py: their flags, and their presets."""

import argparse
from dataclasses import fields
from typing import Any

from console import InputError, Parser, number
from nanorudder.research.parts import CHUNK, Parts

# Each preset is the flags that it stands for.
PRESETS = {
    "reg1": "--wm 0",
    "reg1-lat1o": "--wm 0 --rudder",
    "reg1-dino1-lat1o": "--wm 0 --dino 1 --rudder",
    "wm1-sz1": "--wm 1 --sigreg-z",
    "wm1det": "--wm 1 --detach",
    "wm1n2-sz1": "--wm 1 --sigreg-z --level2 mean",
    "wm1n2z16-sz1": "--wm 1 --sigreg-z --level2 mean --zeta 16",
    "wm1n2e-sz1": "--wm 1 --sigreg-z --level2 learned",
    "wm1n2mem-sz1": "--wm 1 --sigreg-z --level2 mean --memory",
    "wm0.1-sz1": "--wm 0.1 --sigreg-z",
    "wm0.1n2-sz1-lat1o": "--wm 0.1 --sigreg-z --level2 mean --rudder",
    "wm1n2z16zd0.5-sz1": "--wm 1 --sigreg-z --level2 mean --zeta 16 --zeta-dropout 0.5",
    "wm1n2e-sz1-ss1": "--wm 1 --sigreg-z --level2 learned --sigreg-s",
    "wm-sobre-dino": "--wm 0 --dino 1 --rudder --afterwards",
    "wm1n2en-sz1": "--wm 1 --sigreg-z --level2 scaled",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("research variants (see docs/variants.md)").add_argument
    add("--preset", choices=PRESETS, metavar="NAME", help=f"one of: {', '.join(PRESETS)}")
    add("--detach", action="store_true", help="the world model leaves the encoder alone")
    add("--afterwards", action="store_true", help="with --wm 0: then fit one on the frozen encoder")
    add("--level2", choices=("mean", "learned", "scaled"), help="a second level, and its states")
    add("--sigreg-s", action="store_true", help="keep level 2's states Gaussian")
    add("--anchor", action="store_true", help="train level 2's states to be read back as z")
    add("--zeta", type=number(int, 0, 1024), default=0, metavar="WIDTH", help="a sampled latent")
    add("--zeta-dropout", type=number(float, 0, 1), default=0, help="how often it is the prior's")
    add("--memory", action="store_true", help="the predictor reads the text's past")
    add("--rudder", action="store_true", help="the blocks accept a heading")
    add("--dino", type=number(float), default=0, metavar="WEIGHT", help="self-distillation")


def parts_in(args: argparse.Namespace) -> dict[str, Any]:
    """The parts that the flags ask for."""
    return {f.name: getattr(args, f.name) for f in fields(Parts) if getattr(args, f.name)}


def check(args: argparse.Namespace) -> None:
    """A combination that would do nothing is refused."""
    needs_world_model = args.level2 or args.zeta or args.memory or args.detach
    faults = {
        "the research variants train from scratch, not with --model": args.model
        and (parts_in(args) or args.preset or args.detach or args.afterwards),
        "--level2, --zeta, --memory and --detach need --wm above 0": needs_world_model
        and not args.wm,
        "--afterwards needs --wm 0": args.afterwards and args.wm,
        "--sigreg-s and --anchor need --level2 learned or scaled": (args.sigreg_s or args.anchor)
        and args.level2 in (None, "mean"),
        "--zeta-dropout needs --zeta": args.zeta_dropout and not args.zeta,
        f"--level2 needs a --context of {2 * CHUNK}": args.level2 and args.context < 2 * CHUNK,
    }
    for message in (message for message, found in faults.items() if found):
        raise InputError(message)


def parse(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """With a preset's flags before the others, so that those win."""
    preset = PRESETS.get(parser.parse_args(argv).preset, "")
    args = parser.parse([*preset.split(), *argv])
    if not args.resume:
        check(args)
    return args
