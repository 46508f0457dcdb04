"""`--samples`: search several times, and keep one text."""

from dataclasses import replace

import torch

from nanorudder.writing.generate import job_for, warn_of_failed_tasks, warn_of_faults, write
from nanorudder.writing.jobs import Continuation, Job
from nanorudder.writing.planner import Planner
from nanorudder.writing.requests import Request
from nce_train import CONTINUATION, PREFIX, Residual, energy, text_features

STRIDE = 1_000_003  # between the seeds of one prompt's samples, far from its neighbours'


def residual_energy(residual: Residual, text: Continuation) -> float:
    """A long text is judged in pieces as long as training's, and gets their mean."""
    run = residual.run
    prefix = run.encode(text.prompt)[-PREFIX:]
    tokens = torch.tensor([prefix + text.token_ids], device=run.device)
    total = 0.0
    for first in range(len(prefix), tokens.size(1), CONTINUATION):
        before = min(first, PREFIX)
        window = tokens[:, first - before : first + CONTINUATION]
        features, _ = text_features(run, window, before, residual.lexicon)
        total += energy(residual.parameters, features).item() * (window.size(1) - before)
    return total / len(text.token_ids) if text.token_ids else 1e9  # silence is a last resort


def resample(energies: list[float], seed: int) -> int:
    """One of several, drawn by softmax(-E)."""
    generator = torch.Generator().manual_seed(seed)
    return int((-torch.tensor(energies)).softmax(0).multinomial(1, generator=generator))


def best_of(planner: Planner, request: Request, count: int) -> Job:
    """The text of lowest energy; or, with a residual energy, one that is drawn by it."""
    seeds = (request.seed + n * STRIDE for n in range(count))
    rivals = [job_for(planner, replace(request, seed=seed)) for seed in seeds]
    for _ in write(planner, rivals, warns=False):
        pass
    valid = [job for job in rivals if job.result.satisfied] or rivals
    valid = [job for job in valid if not job.fault] or valid
    if residual := planner.residual:
        best = valid[resample([residual_energy(residual, j.result) for j in valid], request.seed)]
    else:
        best = min(valid, key=lambda job: sum(job.result.energy.values()))
    best.result.seconds = sum(job.result.seconds for job in rivals)
    warn_of_faults([best])
    warn_of_failed_tasks(planner, [best])
    return best
