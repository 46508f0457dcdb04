"""Faster matrix products on a CPU. Only the rounding differs.

A decoding step multiplies a few rows by every frozen weight. `F.linear` rearranges the weights for
each product; done once beforehand, the products take half as long, and those for eight candidates
little longer than those for one. `plan.py --compile` also compiles the steps of a single token.
"""

import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorudder.text import InputError


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """The operators are private to torch, so they are tried before they are relied on."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    try:
        x = torch.ones(8, 8, dtype=dtype)
        return bool((project(x, torch.ops.mkldnn._reorder_linear_weight(x, 8)) == 8).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def packed(weight: Tensor) -> Tensor:
    """On an x86 CPU, the matrix in oneDNN's own layout, which only `project` can read."""
    if weight.is_cpu and can_pack(weight.dtype):
        return torch.ops.mkldnn._reorder_linear_weight(weight, 8)  # 8: the usual number of rows
    return weight.detach()  # never a Parameter, which a module would register as its own


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. The weight may be packed."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Product(torch.autograd.Function):
    """`project`, with a gradient for x. That is one more product, with the transposed weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: "Linear") -> Tensor:
        context.transposed = layer.transposed
        return project(x, layer.weight, layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return project(gradient, context.transposed), None


class Linear(nn.Linear):
    transposed: Tensor | None = None
    unpacked: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.unpacked is not None and torch.compiler.is_compiling():
            y = (x * self.unpacked).sum(-1)[None]  # compiles to one pass over the weights
            return y if self.bias is None else y + self.bias
        if self.weight.is_mkldnn and x.requires_grad:
            return Product.apply(x, self)
        return project(x, self.weight, self.bias)


def pack(module: nn.Module, differentiable: bool) -> None:
    """Pack a frozen module's layers, once it has its device and dtype. It cannot be copied then."""
    for layer in module.modules():
        if isinstance(layer, Linear):
            if differentiable:
                layer.transposed = packed(layer.weight.T.contiguous())
            layer.weight = nn.Parameter(packed(layer.weight), requires_grad=False)


def compile_for_one_row(blocks: nn.ModuleList) -> None:
    """With one token at a time, Python takes as long as the products. Compiled blocks avoid that.

    The compiler cannot read packed weights, so it gets a copy. Several rows are faster packed.
    """

    def either(compiled: Callable, plain: Callable, x: Tensor, *rest: Any) -> Tensor:
        return (compiled if len(x) == 1 else plain)(x, *rest)

    if not shutil.which(os.environ.get("CXX", "c++")):
        raise InputError("--compile needs a C++ compiler: install one, or name it in CXX")
    for layer in blocks.modules():
        if isinstance(layer, Linear):
            weight = layer.weight.detach().to_dense()
            # Most models are published in bfloat16. Then half the bytes hold the same numbers.
            layer.unpacked = weight.bfloat16() if (weight.bfloat16() == weight).all() else weight
    for block in blocks:  # they are alike, so they share their compiled code
        compiled = torch.compile(block.forward, dynamic=True, options={"cpp_wrapper": True})
        block.forward = partial(either, compiled, block.forward)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Causal without a mask. On a CPU, the gradient is five times faster in float32."""
    if q.requires_grad and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return attention(q.float(), k.float(), v.float(), mask)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
