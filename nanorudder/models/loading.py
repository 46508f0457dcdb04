"""Loading a run of any kind and format, with the fastest way to encode that suits its model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import console
import runs
from console import InputError
from nanorudder.files.old_formats import load_saved
from nanorudder.models import hub, pretrained
from nanorudder.models.adapter import Adapter, BorrowedPrefixes
from nanorudder.models.tokenizer import PretrainedTokenizer
from nanorudder.research.variants import build
from nanorudder.speed import packing
from nanorudder.speed.cache import CachedPrefixes
from runs import Run
from wm import Prefixes, WorldModel


def prefixes_for(model: Any) -> type[Prefixes]:
    if isinstance(model.encoder, Adapter):
        return BorrowedPrefixes
    return CachedPrefixes


def open_pretrained(folder: Path, saved: dict[str, Any], device: str, dtype: str) -> Run:
    """The run holds only the world model. The encoder is read from where the run found it."""
    source = hub.locate_again(saved["origin"], folder)
    encoder = pretrained.open_encoder(source, console.number_format(dtype, device), device)
    if encoder.config != runs.stored_config(folder, saved):
        name = saved["origin"]["name"]
        raise InputError(f"{folder} was fitted on another model than {name} is now")
    model = WorldModel(encoder, saved["weights"]["predictor.down.weight"].size(1))
    saved["weights"] |= encoder.state_dict(prefix="encoder.")
    run = runs.assemble(folder, saved, model, PretrainedTokenizer(source), device)
    pretrained.speed_up(model.encoder)
    packing.pack(model.predictor, differentiable=True)
    return run


@torch.inference_mode(False)  # gradients pass through the predictor, whatever the caller does
def load_run(folder: str | Path, device: str = "cpu", dtype: str = "float32") -> Run:
    """Only the encoder may be bfloat16: states, heads, energies and sampling stay in float32."""
    folder = Path(folder)
    saved = load_saved(folder)
    with console.seeded(0):  # a new module draws its first weights at random
        if "name" in saved["origin"]:
            run = open_pretrained(folder, saved, device, dtype)
        else:
            model = build(runs.stored_config(folder, saved), saved["origin"].get("parts", {}))
            run = runs.open_trained(folder, saved, model, device, dtype)
    return replace(run, prefixes=prefixes_for(run.model))
