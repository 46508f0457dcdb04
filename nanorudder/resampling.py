"""Using the residual energy: write several continuations, and keep one, drawn by softmax(-E).

`plan.py --samples 4` does this, in any mode.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nanorudder.runs import Run, load_file
from nanorudder.text import InputError
from nanorudder.writing import Continuation
from nce_train import CONTINUATION, PREFIX, energy, text_features


def load_residual(run: Run, path: Path | None = None) -> dict[str, Any]:
    path = path or run.folder / "residual.pt"
    if not path.exists():
        raise InputError(f"{path} is missing; train it: nce_train.py --run {run.folder} --data ...")
    saved = load_file(path, "residual energy")
    if saved["run"] != run.identity:
        raise InputError(f"{path} was trained on another run than {run.folder}")
    tensors = {name: saved[name].to(run.device) for name in ("parameters", "test")}
    return saved | tensors | {"lexicon": set(saved["lexicon"].tolist())}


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
