"""`--samples`: search several times, and keep one text."""

from dataclasses import replace

import torch

from nanorudder.writing.generate import job_for, warn_of_failed_tasks, warn_of_faults, write
from nanorudder.writing.jobs import Job
from nanorudder.writing.planner import Planner
from nanorudder.writing.requests import Request
from nce_train import Residual

STRIDE = 1_000_003  # between the seeds of one prompt's samples, far from its neighbours'


def residual_energy(residual: Residual, job: Job) -> float:
    if not job.result.token_ids:
        return 1e9  # silence is a last resort
    found = torch.cat([moment.features for moment in job.track.moments])
    return residual(job.opening, job.track.tokens, found).item()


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
    # The first decides on a refusal. Or each further sample would be a try at a guardrail's gaps.
    valid = rivals[:1] if rivals[0].reply is not None else [j for j in rivals if j.reply is None]
    valid = [job for job in valid if job.result.satisfied] or valid
    valid = [job for job in valid if not job.fault] or valid
    if residual := planner.residual:
        best = valid[resample([residual_energy(residual, job) for job in valid], request.seed)]
    else:
        best = min(valid, key=lambda job: sum(job.result.energy.values()))
    best.result.seconds = sum(job.result.seconds for job in rivals)
    warn_of_faults([best])
    warn_of_failed_tasks(planner, [best])
    return best
