"""Runs of format 1: how they are opened, and the corpus reader and loss that they resume with."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanorudder.parallel import shared_sigreg
from nanorudder.text import InputError, tidy_prompt
from wm import WorldModel

SIGREG_WEIGHT = 0.09
ROLLOUT = 3


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a run.pt, as format 2 has them."""
    if saved["format"] == 1:
        training = saved["training"]
        stores = [training["weights"], training["average"]] if training else []
        for weights in (saved["weights"], *stores):
            weights["state.inverse"] = weights.pop("state.back")
        if training:
            training["recipe"] |= {"began_in_format": 1}
    return saved


def corpus_files(path: Path) -> list[Path]:
    """Hidden folders were read, and only three suffixes."""
    found = (file for file in sorted(path.rglob("*")) if file.is_file() and file.stat().st_size)
    named = [f for f in found if f.suffix.lower() in (".txt", ".md", ".jsonl") and f.name[0] != "."]
    return named if path.is_dir() else [path]


def read_corpus(path: Path) -> list[str]:
    """Blank lines were dropped, and any file but JSON Lines was one document."""

    def without_blank_lines(text: str) -> str:
        return "\n".join(line.rstrip() for line in tidy_prompt(text).split("\n") if line.strip())

    documents: list[str] = []
    try:
        for file in corpus_files(path):
            texts = [without_blank_lines(file.read_text(encoding="utf-8-sig"))]
            if file.suffix.lower() == ".jsonl":
                texts = [json.loads(line)["text"] for line in texts[0].split("\n")]
            documents += filter(None, map(without_blank_lines, texts))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"--resume: {path} has changed since the run was trained") from None
    return documents


def rollout_error(model: WorldModel, z: Tensor, target: Tensor, tokens: Tensor, eos: int) -> Tensor:
    errors = []
    for step, (imagined, inside) in enumerate(model.rollouts(z, tokens, eos, ROLLOUT), 1):
        error = (imagined - target[:, step:]).square().mean(-1)
        errors.append((error * inside).sum() / inside.sum().clamp(min=1))
    return torch.stack(errors).mean()


def world_loss(
    model: WorldModel, h: Tensor, tokens: Tensor, eos: int, args: argparse.Namespace
) -> Tensor:
    """Squared error through a learned map to z, with all of its gradient reaching the encoder."""
    z = model.state(h.detach() if args.detach else h)
    loss = rollout_error(model, z, z if args.sigreg_z else z.detach(), tokens, eos)
    return loss + SIGREG_WEIGHT * shared_sigreg(z) if args.sigreg_z else loss


def fit_world_model(model: WorldModel, tokens: Tensor, h: Tensor, eos: int) -> None:
    """The second stage of --afterwards: the squared error alone."""
    model.state.requires_grad_(False).whiten(h.flatten(0, 1))
    z, span, steps = model.state(h), min(16, h.size(1)), 250
    optimizer = torch.optim.AdamW(model.predictor.requires_grad_().parameters(), weight_decay=0.1)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 576 / z.size(-1)) * (1 - step / steps)
        rows = torch.randint(len(z), (32, 1))
        at = rows, torch.randint(z.size(1) - span + 1, (32, 1)) + torch.arange(span)
        optimizer.zero_grad()
        rollout_error(model, z[at], z[at], tokens[at], eos).backward()
        optimizer.step()
