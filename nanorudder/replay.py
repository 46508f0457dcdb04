"""On a CUDA GPU, a step is recorded once as a graph, and replayed for every later token.

A step is hundreds of small operations, and launching each from Python leaves the GPU idle. A graph
repeats the same operations on the same memory. So a step changes its tensors in place, reads no
tensor's value, and changes nothing in Python.
"""

from collections.abc import Callable

import torch

from nanorudder.cache import Prefixes
from nanorudder.cli import say
from nanorudder.rows import Rows

Step = Callable[[], None]


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def record(step: Step, device: torch.device) -> Step:
    """Recording runs nothing: each call of the result takes one step."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        step()
    return graph.replay


class Replayed:
    """Takes the place of `step`, if it is `plain`: tensors alone, with no Python in between."""

    def __init__(self, step: Step, rows: Rows, plain: bool) -> None:
        self.step, self.prefixes = step, rows.prefixes
        ours = type(rows.prefixes) is Prefixes and not rows.guesser
        self.wanted = plain and ours and has_graphs(rows.run.device)
        self.graph: Step | None = None
        self.version = -1  # of the cache, at the last step

    def __call__(self) -> None:
        if self.version != self.prefixes.version:
            # The first step on new tensors is eager. It also makes whatever is made only once.
            self.graph, self.version = None, self.prefixes.version
        elif self.wanted and self.graph is None:
            try:
                self.graph = record(self.step, self.prefixes.device)
            except RuntimeError as error:
                reason, self.wanted = str(error).strip().partition("\n")[0], False
                say(f"warning: the step cannot be a CUDA graph, so it runs eagerly: {reason}")
        (self.graph or self.step)()
