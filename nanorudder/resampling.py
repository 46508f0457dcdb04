"""Using a trained residual energy: as a term of the planner's, and to keep one of several texts."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanorudder.cli import say
from nanorudder.continuation import Continuation
from nanorudder.files import load_file
from nanorudder.runs import Run
from nanorudder.text import InputError
from nce_train import CONTINUATION, PREFIX, continuation_features, energy, evidence, text_features


def load_residual(run: Run, path: Path | None = None) -> dict[str, Any]:
    path = path or run.folder / "residual.pt"
    if not os.path.exists(path):
        raise InputError(f"{path} is missing; train it: nce_train.py --run {run.folder} --data ...")
    saved = load_file(path, "residual energy")
    if saved["run"] != run.identity:
        raise InputError(f"{path} was trained on another run than {run.folder}")
    tensors = {name: saved[name].to(run.device) for name in ("parameters", "test")}
    return saved | tensors | {"lexicon": set(saved["lexicon"].tolist())}


class Residual:
    """The energy of drafts, in nats a token, from the states that the search has computed."""

    evidence = staticmethod(evidence)

    def __init__(self, run: Run, saved: dict[str, Any]) -> None:
        self.run, self.saved = run, saved
        self.prefix = lru_cache(256)(self.read_prefix)

    def read_prefix(self, prompt: str) -> tuple[Tensor, Tensor]:
        tokens = torch.tensor(self.run.encode(prompt)[-PREFIX:], device=self.run.device)
        return tokens, self.run.model.state(self.run.model.encoder(tokens[None])[0]).mean(0)

    def __call__(self, means: Tensor, texts: Sequence[Continuation]) -> Tensor:
        """`means` (R, C + 3) are each text's mean evidence."""
        features = []
        for mean, text in zip(means, texts, strict=True):
            tokens = text.token_ids[-CONTINUATION:] or [self.run.tokenizer.eos]
            parts = (*self.prefix(text.prompt), torch.tensor(tokens, device=mean.device), mean)
            features.append(continuation_features(self.run, *parts, self.saved["lexicon"]))
        return energy(self.saved["parameters"], torch.stack(features)) / CONTINUATION


def open_residual(run: Run, name: str | Path | None) -> Residual | None:
    """The one in the file `name`; by default the run's, if it has one."""
    if name == "none" or not (name or (run.folder and (run.folder / "residual.pt").exists())):
        return None
    if not name and load_file(run.folder / "residual.pt", "residual energy")["run"] != run.identity:
        say(f"warning: {run.folder}'s residual.pt is older than its weights, and is not used")
        return None
    return Residual(run, load_residual(run, Path(name) if name else None))


def residual_energy(run: Run, residual: dict[str, Any], text: Continuation) -> float:
    """A long text is judged in pieces as long as training's, and gets their mean."""
    prefix = run.encode(text.prompt)[-PREFIX:]
    tokens, total = torch.tensor([prefix + text.token_ids], device=run.device), 0.0
    for first in range(len(prefix), tokens.size(1), CONTINUATION):
        before = min(first, PREFIX)
        window = tokens[:, first - before : first + CONTINUATION]
        features, _ = text_features(run, window, before, residual["lexicon"])
        total += energy(residual["parameters"], features).item() * (window.size(1) - before)
    return total / len(text.token_ids) if text.token_ids else 1e9  # silence is a last resort


def resample(
    run: Run, residual: dict[str, Any], rivals: Sequence[Continuation], seed: int
) -> Continuation:
    """One of several continuations of a prompt, drawn by softmax(-E)."""
    energies = torch.tensor([residual_energy(run, residual, text) for text in rivals])
    generator = torch.Generator().manual_seed(seed)
    return rivals[int((-energies).softmax(0).multinomial(1, generator=generator))]
