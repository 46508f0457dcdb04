"""What every script gets from the package: files of all formats, and runs of all kinds."""

import argparse

from console import Parser
from nanorudder.training import first_use
from runs import Run


def parse(parser: Parser, argv: list[str] | None = None) -> argparse.Namespace:
    return parser.parse(argv)


def open_run(args: argparse.Namespace) -> Run:
    return first_use.open_run(args.run, args.model, args.device, args.dtype)
