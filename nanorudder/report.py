"""What a run records about its model: figures on held-out text, and states of ordinary text."""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder.research.variants import Variant
from nanorudder.runs import Run
from wm import WorldModel, effective_rank, sigreg, surprise

BACKGROUND_STATES = 8192  # more make better heads, and slower ones
DISCOUNT = 0.75  # that a bigram table takes from each count, for the pairs that it has not seen
FIGURES = (
    "validation perplexity {perplexity:.1f}: lower is better",
    "imagined perplexity {imagined_perplexity:.1f}: it should come near that",
    "a bigram table's {bigram_perplexity:.1f}: the imagined one should beat it",
    "next-state cosine {prediction_cosine:.3f}: it should beat copying's {copy_cosine:.3f}",
    "effective rank {effective_rank:.0f} of {width}: near 1, the states would have collapsed",
    "variance {state_variance:.2f}: it should stay well above 0",
)


@torch.no_grad()
def evaluate(
    model: WorldModel, tokens: Tensor, h: Tensor, eos: int, steps: int = 1
) -> dict[str, float]:
    """Figures on held-out windows (N, T) and their states (N, T, C), up to `steps` ahead."""
    z = model.state(h)
    rollouts = list(model.rollouts(z, tokens, eos, steps))
    totals = torch.zeros(2 + 2 * steps, device=h.device)
    for row, following in enumerate(tokens):  # one at a time, since the logits are large
        real = model.logits(h[row]).log_softmax(-1)
        figures = [F.nll_loss(real[:-1], following[1:])]
        for step, (imagined, _) in enumerate(rollouts, 1):
            read = model.logits(model.state.to_h(imagined[row])).log_softmax(-1)
            if step == 1:
                figures.append(F.nll_loss(read[:-1], following[2:]))
            figures.append((real[step:].exp() * (real[step:] - read)).sum(-1).mean())
            figures.append((real[step:].argmax(-1) == read.argmax(-1)).float().mean())
        totals += torch.stack(figures) / len(tokens)
    real_loss, imagined_loss, *ahead = totals.tolist()
    names = [f"{name}_{step}" for step in range(1, steps + 1) for name in ("kl", "agreement")]
    (predicted, same_document), states = rollouts[0], z.flatten(0, 1)
    some = (states - states.mean(0))[:: math.ceil(len(states) / 2048)]
    return {
        "perplexity": math.exp(min(real_loss, 700)),
        "imagined_perplexity": math.exp(min(imagined_loss, 700)),
        **dict(zip(names, ahead, strict=True)),
        "prediction_cosine": 1 - surprise(predicted, z[:, 1:])[same_document].mean().item(),
        "copy_cosine": 1 - surprise(z[:, :-1], z[:, 1:])[same_document].mean().item(),
        "state_variance": states.var(0).mean().item(),
        "effective_rank": effective_rank(states),
        "encoder_rank": effective_rank(h.flatten(0, 1)),
        "sigreg": sigreg(some, 256).item(),
        **(model.further_figures(tokens, z) if isinstance(model, Variant) else {}),
    }


def bigram_perplexity(known: Tensor, held_out: Tensor, vocab: int) -> float:
    """Of a Kneser-Ney table from tokens (N,), on the tokens that `imagined_perplexity` scores."""
    known, held_out = known[: 10**7].cpu().long(), held_out.cpu()
    pairs, counts = (known[:-1] * vocab + known[1:]).unique(return_counts=True)
    first, second = held_out[:, 1:-1].flatten(), held_out[:, 2:].flatten()
    place = torch.searchsorted(pairs, first * vocab + second).clamp(max=len(pairs) - 1)
    seen = (counts[place] - DISCOUNT) * (pairs[place] == first * vocab + second)
    contexts = torch.bincount(pairs % vocab, minlength=vocab) + 0.1  # that each token has followed
    spare = DISCOUNT * torch.bincount(pairs // vocab, minlength=vocab)[first] + 1e-6
    uses = torch.bincount(known[:-1], minlength=vocab)[first] + 1e-6
    return (-((seen + spare * contexts[second] / contexts.sum()) / uses).log().mean()).exp().item()


def describe(run: Run) -> str:
    return ", ".join(line.partition(":")[0].strip() for line in explain(run).split("\n")[:2])


def explain(run: Run) -> str:
    """Each figure on a line, with what it should be. Then those of a variant's parts."""
    known = run.report | {"width": run.model.config.width}
    shown = [line for line in FIGURES if run.imagines or not re.search("imagined|cosine", line)]
    lines = [x.format(**known) for x in shown if set(re.findall(r"\{(\w+)", x)) <= known.keys()]
    lines += [f"{name} {x:.3g}" for name, x in known.items() if re.search("level2|_error", name)]
    return "\n".join(f"  {line}" for line in lines)


@torch.no_grad()
def take_background(model: WorldModel, h: Tensor) -> tuple[Tensor, Tensor]:
    """From the states (N, C) of ordinary text: some for heads, and each token's frequency."""
    model.state.fit_inverse(h)
    background = h[:: math.ceil(len(h) / BACKGROUND_STATES)]
    totals = [model.logits(chunk).softmax(-1).sum(0) for chunk in background.split(128)]
    return background, torch.stack(totals).sum(0) / len(background)
