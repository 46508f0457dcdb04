"""Launching a training: the folder that it claims, and the flags and corpus that it resumes with.

This is plumbing. None of it is needed to follow the five scripts.
"""

import argparse
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout  # which is installed with torch

from console import InputError, Parser, say
from corpus import corpus_path
from disk import check_writable, sweep
from runs import OUT, latest_run

WRITTEN = ("run.pt", "log.csv", "curves.png")  # by a training
NOT_STORED = {"resume", "out", "device"}  # every other flag is part of the run


def in_the_way(folder: Path) -> list[str]:
    """The files that a new training in this folder would overwrite."""
    return [name for name in WRITTEN if os.path.lexists(folder / name)]


def folders_for(args: argparse.Namespace, name: str) -> Iterator[Path]:
    """Where a training may go: --out, the run to resume, or out/NAME, out/NAME-2 and so on."""
    if args.resume:
        folder = Path(args.out) if args.out else latest_run(certain=True)
        if folder is None or not os.path.exists(folder / "run.pt"):
            raise InputError(f"--resume: no run trained from scratch in {args.out or OUT}")
        yield folder
    elif args.out:
        found = in_the_way(Path(args.out))
        if "run.pt" in found:
            raise InputError(f"{args.out} holds a run; add --resume, or choose another --out")
        if found:
            raise InputError(f"training would overwrite {found[0]} in {args.out}; move it first")
        yield Path(args.out)
    else:
        folders = (OUT / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        yield from (folder for folder in folders if not in_the_way(folder))


@contextmanager
def claimed(args: argparse.Namespace, name: str) -> Iterator[Path]:
    """The folder for a training, locked against every other until it ends."""
    for folder in folders_for(args, name):
        is_new = not os.path.exists(folder)
        check_writable(folder / "run.pt")
        lock = FileLock(folder / ".training.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        try:
            if args.resume or not in_the_way(folder):  # another may have just finished
                sweep(folder, seconds=0)
                yield folder
                return
        finally:
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()  # only if nothing was saved
    raise InputError(f"another training is using {folder}; choose another --out")


def stored_flags(args: argparse.Namespace) -> str:
    """As JSON. A value such as a path becomes a string, which its flag's type reads again."""
    flags = {name: value for name, value in vars(args).items() if name not in NOT_STORED}
    return json.dumps(flags, default=str)


def resumed_flags(parser: Parser, argv: list[str], saved: dict[str, Any]) -> argparse.Namespace:
    """The run's own flags. Only --steps, and --data if the corpus has moved, can be changed."""
    known = vars(parser.parse_args([]))
    for name, value in json.loads(saved["training"]["flags"]).items():
        if name in known:
            parser.set_defaults(**{name: value})
        elif value:
            raise InputError(f"--resume: the run has {as_flag(name)}, which this script lacks")
    args = parser.parse_args([])
    for name, value in sorted(vars(parser.parse_args(argv)).items()):
        if name in (*NOT_STORED, "steps", "data"):
            setattr(args, name, value)
        elif value != (kept := getattr(args, name)):
            say(f"warning: --resume does not use {as_flag(name)}; the run has {kept}")
    if args.data and not os.path.exists(args.data):
        raise InputError(f"--resume: {args.data} is gone; if it has moved, give --data")
    return args


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_corpus(saved: dict[str, Any], data: str | None, identity: str) -> None:
    """A run resumes on the tokens that it began with, or its held-out text would not be new."""
    training = saved["training"]
    began_with = json.loads(training["flags"])["data"]
    if saved["format"] < 4:
        say(
            "warning: this older run held out other text than today's reading and split of its "
            "corpus do, so its validation figures will flatter it"
        )
    elif identity != training["corpus"] and data == began_with:
        raise InputError(f"--resume: {corpus_path(data)} has changed since the run was trained")
    elif identity != training["corpus"]:
        raise InputError(f"--resume: {data} is another corpus than {corpus_path(began_with)}")
