"""Limits that hold for only a part of a text: its first token, a way round, a forced close."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nanorudder.limits.layer import Layer
from nanorudder.limits.words import ends_sentence


@dataclass(frozen=True, eq=False)
class FirstToken(Layer):
    """The next token is one of these. Then this layer is gone."""

    tokens: list[int]

    @cached_property
    def mask(self) -> Tensor:
        index = torch.tensor(self.tokens, device=self.inner.mask.device)
        return self.inner.mask & torch.zeros_like(self.inner.mask).index_fill(0, index, True)

    def after(self, token: int) -> Layer | None:
        return self.inner.after(token) if token in self.tokens else None


@dataclass(frozen=True, eq=False)
class UntilSentenceEnd(Layer):
    """Done at the first end of a sentence, once the text has so many tokens."""

    least: int

    @property
    def done(self) -> bool:
        return self.inner.done or (self.written >= self.least and ends_sentence(self.text))


@dataclass(frozen=True, eq=False)
class Forced(Layer):
    """Exactly these tokens come, and then the text is done."""

    tokens: tuple[int, ...]

    @cached_property
    def mask(self) -> Tensor:
        index = torch.tensor(self.tokens[:1], dtype=torch.long, device=self.inner.mask.device)
        return torch.zeros_like(self.inner.mask).index_fill(0, index, True)

    def after(self, token: int) -> "Forced | None":
        inner = self.inner.after(token) if (token,) == self.tokens[:1] else None
        return inner and replace(self, inner=inner, tokens=self.tokens[1:])

    @property
    def done(self) -> bool:
        return not self.tokens or self.inner.done

    @property
    def stopped(self) -> bool:
        return False  # it did not end by itself
