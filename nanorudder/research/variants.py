"""The research variants: optional parts of the world model.

    level 2   predicts whole chunks of tokens, from a small macro-action
    zeta      a sampled latent, for what the action does not tell the predictor
    memory    the predictor reads the text's past, also beyond the encoder's context
    rudder    every block accepts a heading: the pooled state of the text to come
    DINO      self-distillation, which makes two parts of one text look alike to the encoder

The main path uses none of them.
parts.py has the parts, and subgoals.py and rudder.py plan with two.

    python train.py --preset wm1n2z16-sz1

Shapes: B texts, T positions, N chunks, C state width.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanorudder.research.parts import Dino, Level2, Memory, Parts, RudderEncoder, Zeta, unit
from wm import Config, Encoder, WorldModel


class Variant(WorldModel):
    """Zeta and the memory reach the predictor as additions to its action."""

    def __init__(self, config: Config, parts: Parts) -> None:
        super().__init__(RudderEncoder(config) if parts.rudder else Encoder(config))
        self.parts = parts
        self.level2 = Level2(config.width, parts.level2) if parts.level2 else None
        self.zeta = Zeta(config.width, parts.zeta, parts.zeta_dropout) if parts.zeta else None
        self.memory = Memory(config.width) if parts.memory else None
        self.dino = Dino(self.encoder) if parts.dino else None

    def actions_along(self, tokens: Tensor, target: Tensor | None = None) -> Tensor:
        actions = unit(self.action(tokens).detach())
        if self.memory:
            positions = torch.arange(tokens.size(1), device=tokens.device)
            actions = actions + self.memory(actions, positions)
        return actions + self.zeta(actions, target) if self.zeta else actions

    def imagine(self, z: Tensor, tokens: Tensor) -> Tensor:
        """With no text to go by, the memory is empty, and zeta comes from the prior."""
        actions = unit(self.action(tokens))
        actions = actions + self.zeta(actions, None) if self.zeta else actions
        return self.predictor(z.expand(*tokens.shape, -1), actions)

    def imagine_after(self, texts: list[list[int]], z: Tensor, tokens: Tensor) -> Tensor:
        """The same for tokens (R, K), with what the memory recalls of each of R texts."""
        device = self.encoder.embedding.device
        added = torch.zeros(len(texts), self.config.width, device=device)
        if self.memory:
            rows = [unit(self.action(torch.tensor(text, device=device))) for text in texts]
            past = pad_sequence(rows, batch_first=True, padding_side="left")
            added += self.memory(past, torch.tensor([past.size(1)], device=device))[:, 0]
        if self.zeta:  # seeded by its text, so that a text gets the same alone and in a batch
            noise = [torch.Generator().manual_seed(zlib.crc32(repr(t).encode())) for t in texts]
            zetas = [torch.randn(self.zeta.size, generator=each) for each in noise]
            added += self.zeta.widen(torch.stack(zetas).to(device))
        return self.predictor(z, unit(self.action(tokens)) + added[:, None])

    def rollouts(
        self, z: Tensor, tokens: Tensor, eos: int, steps: int, actions: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Only in training does zeta see the states that are to be predicted."""
        actions = self.actions_along(tokens, z if self.training else None)
        return super().rollouts(z, tokens, eos, steps, actions)

    def further_losses(self, tokens: Tensor, h: Tensor, z: Tensor, wm: float) -> dict[str, Tensor]:
        losses = {}
        if self.level2:
            losses["level2"] = wm * self.level2.loss(z, self.action(tokens).detach(), self.parts)
        if self.zeta:
            losses["zeta"] = wm * self.zeta.loss(z)
        if self.dino:
            losses["dino"] = self.parts.dino * self.dino(self.encoder, tokens, h)
        return losses

    def further_figures(self, tokens: Tensor, z: Tensor) -> dict[str, float]:
        figures = self.level2.figures(z, self.action(tokens)) if self.level2 else {}
        for name, target in {"prior": None, "posterior": z}.items() if self.zeta else ():
            predicted = self.predictor(z[:, :-1], self.actions_along(tokens, target)[:, 1:])
            figures[f"{name}_error"] = F.mse_loss(predicted, z[:, 1:]).item()
        return figures


def build(config: Config, parts: dict[str, Any]) -> WorldModel:
    """The plain world model, unless some part is asked for."""
    return Variant(config, Parts(**parts)) if parts else WorldModel(Encoder(config))
