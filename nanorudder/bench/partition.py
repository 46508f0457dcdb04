"""The joint model's perplexity, which needs the normaliser Z(x) = E_{y ~ LM}[exp(-E(x, y))].

    log P(y | x) = log P_LM(y | x) - E(x, y) - log Z(x)

With n samples from the untruncated language model, T_n = log mean exp(-E) is too low on average,
and (2n - 1) T_n - 2 (n - 1) T_{n-1} is too high (Deng et al., 2020). The first flatters the joint
model; the second gives the pessimistic perplexity.
"""

import math

import torch
from torch import Tensor

from console import InputError, progress
from nce_train import CONTINUATION, PREFIX, energy, open_residual, resampled, text_features
from runs import Run

SAMPLES = 32  # for each prefix


def log_z_bounds(energies: Tensor) -> tuple[Tensor, Tensor]:
    """Lower and upper estimates of log Z, from the energies (..., n) of the model's samples."""
    n = energies.size(-1)
    scores = -energies.double()
    lower = scores.logsumexp(-1) - math.log(n)
    itself = torch.eye(n, dtype=torch.bool)
    others = scores[..., None, :].masked_fill(itself, -torch.inf)  # each row leaves one sample out
    one_fewer = (others.logsumexp(-1) - math.log(n - 1)).mean(-1)
    return lower, (2 * n - 1) * lower - 2 * (n - 1) * one_fewer


def joint_perplexity(run: Run, prefixes: int, seed: int) -> dict[str, float]:
    residual = open_residual(run)
    if residual is None:
        raise InputError(f"{run.folder} has no residual energy; nce_train.py --data trains one")
    test = residual.saved["test"].to(run.device)
    data = test[:: max(1, len(test) // prefixes)][:prefixes]
    noise = []
    for number, window in enumerate(progress(data, len(data), "estimating log Z")):
        samples = resampled(run, window.expand(SAMPLES, -1), seed + 10**6 + number * SAMPLES)
        features, _ = text_features(run, samples, PREFIX, residual.lexicon)
        noise.append(energy(residual.parameters, features).cpu())
    features, log_p = text_features(run, data, PREFIX, residual.lexicon)
    lower, upper = log_z_bounds(torch.stack(noise))
    unnormalised = -energy(residual.parameters, features).cpu()

    def perplexity(gain: Tensor | float) -> float:
        return math.exp(-(log_p.cpu() + gain).mean() / CONTINUATION)

    gain = unnormalised - upper
    return {
        "prefixes": len(data),
        "base": perplexity(0),
        "joint, optimistic": perplexity(unnormalised - lower),
        "joint, pessimistic": perplexity(gain),
        "pessimistic gain, nats a text": gain.mean().item(),
        "its 95% half-width": 1.96 * gain.std().item() / math.sqrt(len(gain)),
    }
