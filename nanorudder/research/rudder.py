"""Planning with the deep rudder: every block of the encoder is told where the text is going.

`plan.py --rudder` does this, on a run that was trained with `--rudder`.
"""

import copy
from dataclasses import replace

import torch

from costs import Cost, usual_gradient
from nanorudder.research.parts import RudderEncoder
from nanorudder.runs import Run
from nanorudder.text import InputError

GAIN = 2  # times a heading's size in training: more steers harder, and reads worse


def with_rudder(run: Run, tasks: list[Cost]) -> Run:
    """A copy of the run whose heading is the move of h that leads to the tasks."""
    model = copy.deepcopy(run.model)
    if not isinstance(model.encoder, RudderEncoder):
        raise InputError(f"--rudder: {run.folder} was trained without --rudder")
    if not tasks:
        raise InputError("--rudder needs a task")
    moves = torch.cat([usual_gradient(run, cost) for cost in tasks]) @ run.geometry.metric
    moves = moves @ model.state.inverse
    model.encoder.head_for(torch.nn.functional.normalize(moves, dim=-1).sum(0), GAIN)
    return replace(run, model=model)
