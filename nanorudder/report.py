"""What a run records about its model: figures on held-out text, and states of ordinary text."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder.runs import Run
from wm import WorldModel, effective_rank, surprise

BACKGROUND_STATES = 8192  # more make better heads, and slower ones


@torch.no_grad()
def evaluate(model: WorldModel, tokens: Tensor, h: Tensor, eos: int) -> dict[str, float]:
    """Figures on held-out windows (N, T) and their states (N, T, C)."""
    pairs = zip(h, tokens, strict=True)
    losses = [F.cross_entropy(model.logits(states[:-1]), row[1:]) for states, row in pairs]
    z = model.state(h)
    predicted = model.predictor(z[:, :-1], model.actions_along(tokens)[:, 1:])
    same_document = tokens[:, 1:] != eos
    return {
        "perplexity": torch.stack(losses).mean().exp().item(),
        "prediction_cosine": 1 - surprise(predicted, z[:, 1:])[same_document].mean().item(),
        "copy_cosine": 1 - surprise(z[:, :-1], z[:, 1:])[same_document].mean().item(),
        "state_variance": z.flatten(0, 1).var(0).mean().item(),
        "effective_rank": effective_rank(z.flatten(0, 1)),
        **model.further_figures(tokens, z),
    }


def describe(run: Run) -> str:
    line = (
        "validation perplexity {perplexity:.1f} | "
        "next-state cosine {prediction_cosine:.3f} (copy baseline {copy_cosine:.3f}) | "
        "collapse check: variance {state_variance:.2f}, effective rank {effective_rank:.0f} of {0}"
    )
    further = [f" | {name} {x:.3g}" for name, x in run.report.items() if f"{{{name}:" not in line]
    return line.format(run.model.config.width, **run.report) + "".join(further)


@torch.no_grad()
def take_background(model: WorldModel, h: Tensor) -> tuple[Tensor, Tensor]:
    """From the states (N, C) of ordinary text: the way back from z, and what heads compare with."""
    model.state.fit_way_back(h)
    background = h[:: math.ceil(len(h) / BACKGROUND_STATES)]
    totals = [model.logits(chunk).softmax(-1).sum(0) for chunk in background.split(128)]
    return background, torch.stack(totals).sum(0) / len(background)
