"""Planning with the deep rudder: every block of the encoder is told where the text is going.

`plan.py --rudder` does this, on a run that was trained with `--rudder`.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from console import InputError
from costs import Cost
from nanorudder.research.parts import RudderEncoder
from plan import covariance, slope
from runs import Run

GAIN = 2  # times a heading's size in training: more steers harder, and reads worse


@torch.inference_mode(False)
def with_rudder(run: Run, tasks: Sequence[Cost]) -> Run:
    """A copy of the run whose heading is the move of h that leads to the tasks."""
    model = copy.deepcopy(run.model)
    if not isinstance(model.encoder, RudderEncoder):
        raise InputError(f"--rudder: {run.folder} was trained without --rudder")
    if not tasks:
        raise InputError("--rudder needs a task")
    z = model.state.z_mean[None].clone().requires_grad_()
    gradients = torch.cat([slope(cost.closeness(z), z) for cost in tasks])
    moves = gradients @ covariance(run) @ model.state.inverse
    model.encoder.head_for(torch.nn.functional.normalize(moves, dim=-1).sum(0), GAIN)
    return replace(run, model=model)
