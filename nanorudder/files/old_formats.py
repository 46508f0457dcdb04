"""Runs of formats 1 and 2: bringing them up to date, and reading their corpora as they did."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import disk
import train
from console import InputError
from disk import Records
from nanorudder.files import tables

WORDS = r" ?[^\W\d]{1,40}|\d| ?[^\s\w]{1,40}|\n {0,40}|\s"  # a combining mark ended a word


def load_saved(folder: Path) -> dict[str, Any]:
    """The contents of a run.pt of any format, as today's has them."""
    saved = disk.load_file(folder / "run.pt", "run")
    training = saved["training"]
    in_training = [training["weights"], training["average"]] if training else []
    if saved["format"] == 1:
        for weights in (saved["weights"], *in_training):
            weights["state.inverse"] = weights.pop("state.back")
    if saved["format"] <= 2 and "merges" in saved["origin"]:
        saved["origin"]["words"] = WORDS
    if saved["format"] <= 2 and training:
        recipe = training["recipe"]
        recipe["reader"] = recipe.get("began_in_format", saved["format"])
        recipe["share"] = 0 if recipe["detach"] else train.SHARE
        # Format 1 learned a map to z. It is frozen from here on, and the loss reads through it.
        for weights in in_training if recipe["reader"] == 1 else ():
            weights["state.inverse"] = torch.linalg.pinv(weights["state.weight"])
            weights["state.z_mean"] = weights["state.bias"].clone()
            weights["state.h_mean"] = torch.zeros_like(weights["state.bias"])
    return saved


def first_files(path: Path) -> list[Path]:
    """Format 1 read hidden folders, and only three suffixes."""
    found = (file for file in sorted(path.rglob("*")) if file.is_file() and file.stat().st_size)
    named = [f for f in found if f.suffix.lower() in (".txt", ".md", ".jsonl") and f.name[0] != "."]
    return named if path.is_dir() else [path]


def first_corpus(path: Path) -> list[str]:
    """Format 1 dropped blank lines, and took any file but JSON Lines as one document."""

    def without_blank_lines(text: str) -> str:
        return "\n".join(line.rstrip() for line in disk.composed(text).split("\n") if line.strip())

    documents: list[str] = []
    try:
        for file in first_files(path):
            texts = [without_blank_lines(file.read_text(encoding="utf-8-sig"))]
            if file.suffix.lower() == ".jsonl":
                texts = [json.loads(line)["text"] for line in texts[0].split("\n")]
            documents += filter(None, map(without_blank_lines, texts))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"--resume: {path} has changed since the run was trained") from None
    return documents


def second_table(path: Path, text: str, key: str) -> Records:
    """Format 2 skipped a .csv file without commas, and a .tsv file without tabs."""
    found = tables.header_of(text, key)
    if found and set(found.groups()) - {"", "," if path.suffix.lower() == ".csv" else "\t"}:
        raise disk.OtherContents(f"{path}, as this run always has")
    return tables.table_records(path, text, key)


def read_corpus(path: Path, reader: int, tell: Callable[[str], object]) -> list[str]:
    """The documents, as a run that began in format `reader` has always read them."""
    if reader == 1:
        return first_corpus(path)
    if reader == 2:
        with patch.dict(disk.READERS, dict.fromkeys(tables.TABLES, second_table)):
            return train.read_corpus(path, tell, marker=None)
    return train.read_corpus(path, tell)
