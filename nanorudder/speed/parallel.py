"""Training in several processes under `torchrun`. In a single one, none of this has an effect."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from console import InputError


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if "LOCAL_RANK" in os.environ else 0


def processes() -> int:
    return dist.get_world_size() if joined() else 1


@contextmanager
def group(device: str) -> Iterator[None]:
    """Join the processes that torchrun started. Each takes a GPU of its own."""
    if "LOCAL_RANK" not in os.environ:
        yield
        return
    here, kind = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.device(device).type
    if kind not in ("cpu", "cuda") or not dist.is_available():
        raise InputError(f"torchrun cannot train on {device} here; try --device cpu, or python")
    if kind == "cuda":
        if here > 1 and device != "cuda":
            raise InputError(f"{here} processes cannot share {device}; use --device cuda")
        if here > (gpus := torch.cuda.device_count()):
            raise InputError(f"{here} processes need a GPU each, and there are {gpus}")
        torch.cuda.set_device(torch.device(device).index or int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo")
    try:
        yield
        dist.barrier()  # the others wait while the first one saves
    finally:
        dist.destroy_process_group()


@contextmanager
def first_process_first() -> Iterator[None]:
    if joined() and rank() > 0:
        dist.barrier()
    yield
    if joined() and rank() == 0:
        dist.barrier()


def share_gradients(parts: list[nn.Module]) -> None:
    """Each process gets the mean of all their gradients, in one exchange."""
    if not joined():
        return
    gradients = [p.grad for part in parts for p in part.parameters() if p.grad is not None]
    means = mean_across(torch.cat([gradient.flatten() for gradient in gradients]))
    for gradient, mean in zip(gradients, means.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(mean.view_as(gradient))


def mean_across(x: Tensor) -> Tensor:
    """The mean over the processes, without a gradient."""
    total = x.detach().clone()
    if joined():
        dist.all_reduce(total)
    return total / processes()


def in_any_process(happened: bool) -> bool:
    """The processes agree on this through the CPU, so none of them waits for its GPU."""
    return bool(mean_across(torch.tensor(float(happened))))


def gathered(x: Tensor) -> Tensor:
    """The rows of all the processes. The gradient is right once they have averaged theirs."""
    if not joined():
        return x
    rows = [x.new_empty(x.shape) for _ in range(processes())]
    dist.all_gather(rows, x.detach().contiguous())
    rows[rank()] = x.detach() + processes() * (x - x.detach())
    return torch.cat(rows)
