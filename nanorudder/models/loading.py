"""Loading a run of any kind and format, with the fastest way to encode that suits its model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import console
import runs
from bpe import BPE, Tokenizer
from console import InputError
from nanorudder.files.old_formats import load_saved
from nanorudder.models import hub, pretrained
from nanorudder.models.adapter import Adapter, BorrowedPrefixes
from nanorudder.models.tokenizer import PretrainedTokenizer
from nanorudder.research.variants import build
from nanorudder.speed import packing
from nanorudder.speed.cache import CachedPrefixes
from runs import Run
from wm import Config, Prefixes, WorldModel


def prefixes_for(model: Any) -> type[Prefixes]:
    if isinstance(model.encoder, Adapter):
        return BorrowedPrefixes
    return CachedPrefixes


@torch.inference_mode(False)  # gradients pass through the predictor, whatever the caller does
def load_run(folder: str | Path, device: str = "cpu", dtype: str = "float32") -> Run:
    """Only the encoder may be bfloat16: states, heads, energies and sampling stay in float32."""
    folder = Path(folder)
    if not os.path.isfile(folder / "run.pt"):
        raise InputError(f"{folder} holds no run (no run.pt)")
    saved = load_saved(folder)
    origin = saved["origin"]
    config = Config(**saved["config"])
    tokenizer: Tokenizer
    with console.seeded(0):  # a new module draws its first weights at random
        if "name" in origin:
            source = hub.locate_again(origin, folder)
            encoder = pretrained.open_encoder(source, console.number_format(dtype, device), device)
            if encoder.config != config:
                now = f"{origin['name']} is now"
                raise InputError(f"{folder} was fitted on another model than {now}")
            model = WorldModel(encoder, saved["weights"]["predictor.down.weight"].size(1))
            tokenizer = PretrainedTokenizer(source)
            saved["weights"] |= encoder.state_dict(prefix="encoder.")
        else:
            model = build(config, origin["parts"])
            tokenizer = BPE(origin["merges"], origin["words"])
    run = runs.assemble(folder, saved, model, tokenizer, device)
    if run.pretrained:
        pretrained.speed_up(model.encoder)
        packing.pack(model.predictor, differentiable=True)
    elif dtype == "bfloat16":
        model.encoder.bfloat16()
    return replace(run, prefixes=prefixes_for(model))
