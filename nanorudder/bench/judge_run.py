"""A second run as the judge, as in the source. It needs nothing but torch."""

from pathlib import Path

import torch
import torch.nn.functional as F

import runs
from costs import open_head, probabilities
from nanorudder.training.first_use import make_run
from runs import Run


def train_aside(flags: list[str], folder: Path) -> None:
    """Train a run, or finish it, without making it the latest one."""
    latest = runs.latest_run()
    try:
        resume = ["--resume"] if (folder / "run.pt").exists() else []
        make_run([*flags, "--out", str(folder), *resume])
    finally:
        runs.LATEST.unlink(missing_ok=True)
        if latest:
            runs.note_latest(latest)


def affinities(judge: Run, sentences: str | list[str], texts: list[str]) -> list[float]:
    """Each text's mean probability by a head on the judge's encoder."""
    head, _ = open_head(judge, sentences)
    return [probabilities(judge, head, text).mean().nan_to_num().item() for text in texts]


def perplexity(judge: Run, texts: list[str]) -> float:
    losses = []
    for text in filter(None, texts):
        following = torch.tensor(judge.tokenizer.encode(text)[1:], device=judge.device).long()
        logits = judge.model.logits(judge.read(text))[:-1]
        losses.append(F.cross_entropy(logits, following, reduction="none"))
    return torch.cat(losses).mean().exp().item()
