"""Faster matrix products with frozen weights, on an x86 CPU. Only the rounding differs.

A decoding step multiplies a few rows by every weight, so its time goes into reading them. Most
models are published with 16 bits a weight: those are kept in 16 bits, and widened inside the
product. Other weights are at least rearranged once, where `F.linear` would do it every time.
The arithmetic is the same float32 as before.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wm import Encoder

Product = Callable[[Tensor], Tensor]  # x to x @ weight.T


def halved(weight: Tensor) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    operator = torch.ops.quantized.linear_dynamic_fp16._op  # without Python's slow dispatch
    return lambda x: operator(x, packed) if x.dim() > 1 else operator(x[None], packed)[0]


def rearranged(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)  # 8: the usual number of rows
    operator = torch.ops.mkldnn._linear_pointwise.default._op
    return lambda x: operator(x, packed, None, "none", [], "")


@cache
def works(method: Callable[[Tensor], Product], dtype: torch.dtype) -> bool:
    """The operators are private to torch, so they are tried before they are relied on."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    try:
        ones = torch.ones(8, 8, dtype=dtype)
        return bool((method(ones)(ones) == 8).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def fits_in_half(weight: Tensor) -> bool:
    """Float16 holds a bfloat16 weight exactly, unless it is too small to matter."""
    return all((rows.half() - rows).abs().max() < 1e-7 for rows in weight.split(256))


def product(weight: Tensor) -> Product:
    """The fastest way to multiply by this weight. No gradient passes through it."""
    weight = weight.detach()
    if weight.is_cpu and works(halved, weight.dtype) and fits_in_half(weight):
        return halved(weight)
    if weight.is_cpu and works(rearranged, weight.dtype):
        return rearranged(weight.contiguous())
    return partial(F.linear, weight=weight)


class Differentiable(torch.autograd.Function):
    """A product with a gradient for x. That is one more product, with the transposed weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Product, backward: Product) -> Tensor:
        context.transposed = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed(gradient), None, None


class Packed(nn.Module):
    """Takes the place of a frozen nn.Linear."""

    def __init__(self, layer: nn.Linear, differentiable: bool) -> None:
        super().__init__()
        self.product, self.bias = product(layer.weight), layer.bias
        self.transposed = product(layer.weight.T) if differentiable else None
        self.inputs, self.dtype = layer.in_features, layer.weight.dtype

    def forward(self, x: Tensor) -> Tensor:
        if self.transposed and x.requires_grad:
            y = Differentiable.apply(x, self.product, self.transposed)
        else:
            y = self.product(x)
        return y if self.bias is None else y + self.bias


def pack(module: nn.Module, differentiable: bool) -> None:
    """Pack a frozen module's layers, once it has its device and dtype. It cannot be saved then."""

    def pack_children(parent: nn.Module) -> None:
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear) and layer.weight.is_cpu:
                setattr(parent, name, Packed(layer, differentiable))

    parents = [each for each in module.modules() if any(each.children())]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # one packing uses one core
        list(threads.map(pack_children, parents))


class Norm(nn.Module):
    """Takes the place of a frozen nn.RMSNorm, which is twice as many operations on a CPU."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        root = len(norm.weight) ** 0.5
        self.gain = nn.Parameter(norm.weight.float() * root, requires_grad=False)
        self.least = torch.tensor(norm.eps).sqrt() * root

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return (x * self.gain).div_(length.hypot_(self.least)).to(x.dtype)


def pack_encoder(encoder: Encoder) -> None:
    head, dtype = product(encoder.token_head), encoder.token_head.dtype
    encoder.logits = lambda h: head(h.to(dtype)).float()  # type: ignore[method-assign]
    pack(encoder, differentiable=False)
    blocks: Any = encoder.blocks if encoder.embedding.is_cpu else ()
    for block in blocks:
        block.attention_norm, block.mlp_norm = Norm(block.attention_norm), Norm(block.mlp_norm)
        block.dropout = nn.Identity()
