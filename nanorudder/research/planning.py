"""The variants' side of plan.py: their flags, and the planner that those ask for."""

import argparse
from dataclasses import replace
from typing import Any

from nanorudder.protocol import Planning
from nanorudder.research.rudder import with_rudder
from nanorudder.research.subgoals import Subgoals


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("research variants (see docs/variants.md)").add_argument
    add("--subgoal", action="store_true", help="follow level 2's plan (a run with --level2)")
    add("--rudder", action="store_true", help="head for the tasks (a run with --rudder)")


def with_variants(planner: Planning, args: argparse.Namespace) -> Any:
    if args.rudder:
        planner = replace(planner, run=with_rudder(planner.run, planner.tasks))  # type: ignore[type-var]
    return Subgoals(planner, planner.tasks, planner.gamma) if args.subgoal else planner
