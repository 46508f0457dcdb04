"""`plan.py --compile`: a block's step for a single token, as one call into compiled code.

With one token, Python takes as long as the products. The blocks are alike, so one is compiled, with
its weights as arguments. It is compiled ahead of time, since the checks that `torch.compile` makes
at each call would cost as much as it saves. Steps of several tokens keep packing.py's products.
"""

import copy
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from console import InputError
from nanorudder.speed.cache import attend
from nanorudder.speed.packing import Packed
from wm import Encoder


class OneRow(nn.Module):
    """A linear layer in a form that compiles to one pass over its weights."""

    def __init__(self, layer: nn.Linear | Packed) -> None:
        super().__init__()
        weight = layer.unpacked() if isinstance(layer, Packed) else layer.weight
        fits = (weight.bfloat16() - weight).abs().max() < 1e-7
        self.weight = nn.Parameter(weight.bfloat16() if fits else weight, requires_grad=False)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        stored = x.float().as_strided(x.shape, x.stride())  # or each output would work x out anew
        y = (stored * self.weight).sum(-1)[None].to(x.dtype)
        return y if self.bias is None else y + self.bias


def compilable(block: nn.Module) -> nn.Module:
    """A twin of the block, since the compiler cannot read packed weights."""
    twin = copy.copy(block)
    twin._modules = dict(block._modules)
    for name, layer in block.named_children():
        if isinstance(layer, nn.Linear | Packed):
            setattr(twin, name, OneRow(layer))
    return twin


class AnyBlock(nn.Module):
    """A block as a function of tensors alone."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.call = partial(torch.func.functional_call, block)
        self.names = [name for name, _ in block.named_parameters()]

    def forward(self, *tensors: Tensor) -> Tensor:
        x, cos, sin, keys, values, slots, mask, *weights = tensors
        inputs = (x, cos, sin, partial(attend, keys, values, slots, mask))
        return self.call(dict(zip(self.names, weights, strict=True)), inputs)


def compiled(block: nn.Module, encoder: Encoder) -> Callable[[list[Tensor]], list[Tensor]]:
    config, zeros = encoder.config, encoder.embedding.new_zeros
    turns = [zeros(1, 1, 1, config.head_width) for _ in range(2)]
    mask = zeros(1, 1, config.heads // config.kv_heads, 5)
    cache = [zeros(1, config.kv_heads, 7, config.head_width) for _ in range(2)]
    inputs = (zeros(1, 1, config.width), *turns, *cache, zeros(1).long(), mask)
    example = (*inputs, *(weight.data for weight in block.parameters()))
    varying: Any = torch.export.ShapesCollection()
    varying[mask] = {3: torch.export.Dim.DYNAMIC}
    varying[cache[0]] = varying[cache[1]] = {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(AnyBlock(block), example, dynamic_shapes=varying)
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/block.pt2")
        return torch._inductor.aoti_load_package(path, run_single_threaded=True).loader.boxed_run


def compile_blocks(encoder: Encoder) -> None:
    if not shutil.which(os.environ.get("CXX", "c++")):
        raise InputError("--compile needs a C++ compiler: install one, or name it in CXX")
    if not isinstance(encoder, Encoder):
        raise InputError("--compile is for the models that wm.py's own encoder runs")
    twins = [compilable(block) for block in encoder.blocks]
    with warnings.catch_warnings():  # torch warns about its own code here
        warnings.simplefilter("ignore", FutureWarning)
        run = compiled(twins[0], encoder)

    def forward(plain: Callable, weights: list[Tensor], *inputs: Any) -> Tensor:
        x, cos, sin, layer = inputs
        if x.shape[:2] != (1, 1) or getattr(layer, "func", None) is not attend:
            return plain(*inputs)
        return run([x, cos, sin, *layer.args, *weights])[0]

    for block, twin in zip(encoder.blocks, twins, strict=True):
        weights = [weight.data for weight in twin.parameters()]
        block.forward = partial(forward, block.forward, weights)  # type: ignore[method-assign]
