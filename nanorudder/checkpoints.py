"""Saving a training from scratch, and taking it up again."""

import argparse
import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from nanorudder import format1, parallel
from nanorudder.bpe import BPE
from nanorudder.cli import say
from nanorudder.corpus import Corpus, open_corpus, spread_windows
from nanorudder.files import load_file
from nanorudder.report import BACKGROUND_STATES, bigram_perplexity, evaluate, take_background
from nanorudder.research import training as research
from nanorudder.runs import Run, save_run
from nanorudder.text import DATA, InputError
from wm import WorldModel

# The settings that define a training, which --resume takes from the run itself.
RECIPE: tuple[str, ...] = ("wm", "sigreg_z", "data", "seed", "batch", "lr", *research.RECIPE)
RECIPE += ("layers", "width", "context", "vocab", "dtype", "began_in_format")


class Training(Protocol):
    """What a checkpoint holds of train.py's Training."""

    args: argparse.Namespace
    corpus: Corpus
    tokenizer: BPE
    train: torch.Tensor
    held_out: torch.Tensor
    step: int
    model: WorldModel
    average: WorldModel
    optimizers: list[torch.optim.Optimizer]


def save(training: Training, folder: Path, fit_world_model: Callable[..., None]) -> Run:
    """The run with the averaged weights, and all that --resume needs."""
    args, eos, model = training.args, training.tokenizer.eos, copy.deepcopy(training.average)
    seen = spread_windows(training.train, args.context, 2 * BACKGROUND_STATES // args.context + 1)
    seen, unseen = seen.to(args.device), spread_windows(training.held_out, args.context, 256)
    h, unseen = model.encoder(seen), unseen.to(args.device)
    if not h.isfinite().all():
        raise InputError(f"training diverged by step {training.step}; try a lower --lr")
    second_stage = args.afterwards and training.step == args.steps
    if second_stage:
        fit = format1.fit_world_model if args.began_in_format == 1 else fit_world_model
        fit(model, seen, h, eos)
    stored = take_background(model, h.flatten(0, 1))
    report = evaluate(model, unseen, model.encoder(unseen), eos)
    report["bigram_perplexity"] = bigram_perplexity(training.train, unseen, model.config.vocab)
    imagines = bool(args.wm or second_stage)
    origin = {"merges": training.corpus.merges, "parts": args.parts, "imagines": imagines}
    run = Run(folder, model, training.tokenizer, origin, *stored, report)
    state = {
        "step": training.step,
        "steps": args.steps,
        "recipe": {flag: getattr(args, flag) for flag in RECIPE},
        "corpus": training.corpus.identity,
        "weights": training.model.state_dict(),
        "average": training.average.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in training.optimizers],
    }
    save_run(run, state)
    return run


def settle(args: argparse.Namespace, folder: Path) -> tuple[Corpus, dict[str, Any]]:
    """Complete the settings, from the run if it is resumed. Gives the corpus and saved state."""
    args.began_in_format, state, merges = 2, {}, None
    if args.resume:
        saved = format1.migrated(load_file(folder / "run.pt", "run"))
        if not (state := saved["training"]):
            raise InputError(f"--resume: {folder} was fitted on a frozen model, in one go")
        recipe, merges = state["recipe"], saved["origin"]["merges"]
        recipe = recipe | {"data": args.data or recipe["data"]}  # it may have moved
        known = recipe | recipe["parts"]
        for name in sorted(args.given & {*RECIPE, *research.FLAGS}):
            if getattr(args, name) != known.get(name):
                kept = f"; the run has {known[name]}" if name in known else ""
                say(f"warning: --resume does not use --{name.replace('_', '-')}{kept}")
        vars(args).update(recipe)
        args.steps = args.steps or state["steps"]
    if args.batch % parallel.processes() or args.batch < 2 * parallel.processes():
        raise InputError("--batch must give every process the same number of windows, 2 or more")
    path = Path(args.data or DATA / "sample")
    if state and not os.path.exists(path):
        raise InputError(f"--resume: {path} is gone; if it has moved, give its place with --data")
    with parallel.first_process_first():  # so that only one tokenises
        corpus = open_corpus(path, args.vocab, merges, args.began_in_format)
    if state and state["corpus"] != corpus.identity:
        raise InputError(f"--resume: {path} has changed since the run was trained")
    return corpus, state


def restore(training: Training, state: dict[str, Any]) -> None:
    training.step = state["step"]
    training.model.load_state_dict(state["weights"])
    training.average.load_state_dict(state["average"])
    for optimizer, saved in zip(training.optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(saved)
