"""Runs of formats 1 and 2 are brought to format 3 here. runs.py takes them on from there."""

from pathlib import Path
from typing import Any

import torch

import runs

WORDS = r" ?[^\W\d]{1,40}|\d| ?[^\s\w]{1,40}|\n {0,40}|\s"  # a combining mark ended a word


def load_saved(folder: Path) -> dict[str, Any]:
    """The contents of a run.pt of any format, as today's has them."""
    saved = runs.load_stored(folder)
    training = saved["training"]
    in_training = [training["weights"], training["average"]] if training else []
    if saved["format"] == 1:
        for weights in (saved["weights"], *in_training):
            weights["state.inverse"] = weights.pop("state.back")
    if saved["format"] <= 2 and "merges" in saved["origin"]:
        saved["origin"]["words"] = WORDS
    if saved["format"] <= 2 and training:
        recipe = training["recipe"]
        recipe["reader"] = recipe.pop("began_in_format", saved["format"])
        recipe["share"] = 0 if recipe["detach"] else 0.3
        # Format 1 learned a map to z. It is frozen from here on, and the loss reads through it.
        for weights in in_training if recipe["reader"] == 1 else ():
            weights["state.inverse"] = torch.linalg.pinv(weights["state.weight"])
            weights["state.z_mean"] = weights["state.bias"].clone()
            weights["state.h_mean"] = torch.zeros_like(weights["state.bias"])
    return runs.upgraded(saved)
