"""On a CUDA GPU, the encoder's pass is recorded once for each shape as a graph, and replayed.

A pass is hundreds of small operations, and launching each from Python leaves the GPU idle. A graph
repeats the same operations on the same memory, so it belongs to one store of keys and values. A
store that a search has finished with is therefore kept, with its graphs, for the next search.
"""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from console import say
from wm import Encoder

Pass = Callable[..., Tensor]
Graphs = dict[int, Pass]  # by the number of new tokens in a row
IDLE_BYTES = 500e6  # of the stores that are kept for each encoder; the oldest go first
idle: weakref.WeakKeyDictionary[Encoder, deque[tuple[Tensor, Graphs]]] = weakref.WeakKeyDictionary()
failed: weakref.WeakSet[Encoder] = weakref.WeakSet()  # whose pass could not be recorded


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capacity(slots: int, device: torch.device) -> int:
    """With graphs there are only a few sizes of store, so that the same ones keep coming up."""
    return max(256, 1 << (slots - 1).bit_length()) if has_graphs(device) else slots


def capture(step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """On a stream of its own. Whatever happens, the caller's stream is current again afterwards."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return graph, step()
        finally:
            graph.capture_end()


def record(step: Pass, inputs: tuple[Tensor, ...]) -> Pass:
    """A function that gives what `step` gives, for any inputs of these shapes."""
    fixed = [tensor.clone() for tensor in inputs]
    with torch.cuda.device(fixed[0].device):
        step(*fixed)  # whatever is made only once has to be made before the recording
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph has a pool of its own, and cannot free memory for it
        try:
            graph, output = capture(lambda: step(*fixed))
        except RuntimeError:
            # torch's random numbers take themselves to be in a capture until one has succeeded.
            with suppress(RuntimeError):
                capture(lambda: fixed[0] + 1)
            raise

    def replay(*inputs: Tensor) -> Tensor:
        for place, tensor in zip(fixed, inputs, strict=True):
            place.copy_(tensor)
        graph.replay()
        return output.clone()

    return replay


def put_by(kept: deque[tuple[Tensor, Graphs]], tensor: Tensor, graphs: Graphs) -> None:
    if tensor.nbytes <= IDLE_BYTES:
        kept.append((tensor, graphs))
    while sum(each.nbytes for each, _ in kept) > IDLE_BYTES:
        kept.popleft()


class Store:
    """Keys and values (layers, 2, B, kv_heads, slots, head_width), on loan to one cache."""

    def __init__(self, encoder: Encoder, shape: tuple[int, ...]) -> None:
        self.encoder = encoder
        kept = idle.setdefault(encoder, deque())
        fitting = [i for i, (tensor, _) in enumerate(kept) if tensor.shape == shape]
        if fitting:
            self.tensor, self.graphs = kept[fitting[-1]]
            del kept[fitting[-1]]
        else:
            self.tensor, self.graphs = encoder.embedding.new_zeros(shape), {}
        if has_graphs(self.tensor.device):
            weakref.finalize(self, put_by, kept, self.tensor, self.graphs)

    @torch.inference_mode()
    def replay(self, step: Pass, *inputs: Tensor) -> Tensor:
        """What `step` gives. It must read no other tensors than these, the store and weights."""
        size = inputs[0].size(1)
        if size not in self.graphs and self.encoder not in failed:
            try:
                self.graphs[size] = record(step, inputs)
            except RuntimeError as error:
                failed.add(self.encoder)
                reason = str(error).strip().partition("\n")[0]
                say(f"warning: the encoder cannot be a CUDA graph, so it runs eagerly: {reason}")
        return self.graphs.get(size, step)(*inputs)
