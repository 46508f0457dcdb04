"""The optional parts of the world model, each a module. variants.py puts them together.

Shapes: B texts, T positions, N chunks, C state width.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanorudder.speed.parallel import gathered, mean_across
from report import effective_rank
from wm import Attend, Block, Config, Encoder, Predictor, sigreg, surprise, whitener

CHUNK = 8  # tokens in one step of level 2
MACRO = 8  # width of a macro-action: wider predicts better, and is harder to search
LEVEL2_SHARE = 0.1  # of its gradient that reaches z; all of it lowers z's rank by half
FREE_NATS = 0.5  # that each of zeta's channels may carry at no cost
KL_WEIGHT = 0.01
DECAYS = (0.7, 0.9, 0.98)  # for each token that passes, one for each slot of the memory
FORGET = 0.25  # share of training texts whose memory is empty, as it is after a short prompt
HEADING = 0.1  # its size in training; a larger one drowns the embeddings
PROTOTYPES = 256
SIGREG_WEIGHT = 2.9  # on level 2, which has few states in a batch


@dataclass(frozen=True)
class Parts:
    level2: str | None = None
    sigreg_s: bool = False
    anchor: bool = False
    zeta: int = 0
    zeta_dropout: float = 0.0
    memory: bool = False
    rudder: bool = False
    dino: float = 0.0


class Level2(nn.Module):
    """s' = P(s, m): a chunk's state s, and a macro-action m that sums up the next chunk.

    It reads z whitened. Otherwise m is spent on z's strongest directions, which hold grammar.
    A `mean` s stays in level 1's space. A `learned` one can shrink to nothing, and a `scaled` one,
    whose length is fixed, can turn to a single direction, unless SIGReg holds them open. Even
    then s keeps only what is easy to predict. An anchor trains it to be read back instead.
    """

    def __init__(self, width: int, kind: str) -> None:
        super().__init__()
        learned = [nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)]
        scaled = [*learned, nn.RMSNorm(width, elementwise_affine=False)]
        self.abstract = nn.Sequential(*{"mean": [], "learned": learned, "scaled": scaled}[kind])
        self.readout = nn.Identity() if kind == "mean" else nn.Linear(width, width)  # s back to z
        self.macro = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, MACRO))
        self.widen = nn.Linear(MACRO, width)
        self.predictor = Predictor(width)

    def forward(self, s: Tensor, macro: Tensor) -> Tensor:
        return self.predictor(s, self.widen(macro))

    def loss(self, z: Tensor, actions: Tensor, parts: Parts) -> Tensor:
        means = chunk_means(whitened(z.detach().lerp(z, LEVEL2_SHARE)))  # (B, N, C)
        s, macro = self.abstract(means), self.macro(chunk_means(actions))
        target = s.detach() if parts.anchor else s
        error = F.mse_loss(self(s[:, :-1], macro[:, 1:]), target[:, 1:])
        error = error + F.mse_loss(self.readout(s if parts.anchor else s.detach()), means.detach())
        # Gaussian macro-actions can be searched without a model of which ones are likely.
        spread = sigreg(gathered(macro)) + (sigreg(gathered(s)) if parts.sigreg_s else 0)
        return error + SIGREG_WEIGHT * spread

    def figures(self, z: Tensor, actions: Tensor) -> dict[str, float]:
        s = self.abstract(chunk_means(whitened(z)))
        predicted = self(s[:, :-1], self.macro(chunk_means(actions))[:, 1:])
        return {
            "level2_cosine": 1 - surprise(predicted, s[:, 1:]).mean().item(),
            "level2_copy_cosine": 1 - surprise(s[:, :-1], s[:, 1:]).mean().item(),
            "level2_variance": s.flatten(0, 1).var(0).mean().item(),
            "level2_rank": effective_rank(s.flatten(0, 1)),
        }


def whitened(z: Tensor) -> Tensor:
    states = z.detach().flatten(0, 1)
    with torch.autocast(z.device.type, enabled=False):
        return (z - states.mean(0)) @ whitener(states)


def chunk_means(x: Tensor) -> Tensor:
    return x.unfold(1, CHUNK, CHUNK).mean(-1)


class Zeta(nn.Module):
    """Trained from a posterior that has seen the next state; used from the prior N(0, I).

    The posterior can smuggle the answer to the predictor, which then fails without it. Dropout
    swaps in a sample of the prior, so that the predictor cannot rely on zeta.
    """

    def __init__(self, width: int, size: int, dropout: float) -> None:
        super().__init__()
        self.size, self.dropout = size, dropout
        self.posterior = nn.Linear(width, 2 * size)
        self.widen = nn.Linear(size, width, bias=False)

    def forward(self, actions: Tensor, target: Tensor | None) -> Tensor:
        zeta = torch.randn_like(actions[..., :1].expand(-1, -1, self.size))
        if target is not None:
            mean, log_std = self.posterior(target.detach()).chunk(2, dim=-1)
            informed = torch.rand_like(zeta[..., :1]) >= self.dropout * self.training
            zeta = (mean + log_std.exp() * zeta).where(informed, zeta)
        return self.widen(zeta)

    def loss(self, target: Tensor) -> Tensor:
        mean, log_std = self.posterior(target.detach()).chunk(2, dim=-1)
        divergence = (mean.square() + (2 * log_std).exp() - 1) / 2 - log_std
        return KL_WEIGHT * divergence.mean((0, 1)).clamp(min=FREE_NATS).sum()


class Memory(nn.Module):
    """Fading sums of the actions so far, at three speeds."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(len(DECAYS) * width, width, bias=False)

    def forward(self, actions: Tensor, before: Tensor) -> Tensor:
        """What is recalled (B, N, C) of the actions (B, T, C) before each of N positions."""
        age = before[:, None] - torch.arange(actions.size(1), device=actions.device)  # (N, T)
        weights = [(1 - decay**2) ** 0.5 * decay ** (age - 1).clamp(min=0) for decay in DECAYS]
        recalled = self.read(torch.cat([(w * (age > 0)) @ actions for w in weights], dim=-1))
        return recalled * (torch.rand_like(recalled[:, :1, :1]) >= FORGET * self.training)


class RudderBlock(Block):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rudder = nn.Linear(config.width, config.width, bias=False)
        nn.init.zeros_(self.rudder.weight)
        self.heading: Tensor | None = None  # one for all the texts (C,), or one for each

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        if self.heading is not None:
            x = x + self.rudder(self.heading.to(x))
        return super().forward(x, cos, sin, attend)


class RudderEncoder(Encoder):
    """In training, half the texts get their own mean state as a heading. Later, only a task's."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleList(RudderBlock(config) for _ in range(config.layers))

    def head_for(self, heading: Tensor | None, gain: float = 1) -> None:
        if heading is not None:
            heading = gain * HEADING * unit(heading)
        for block in self.blocks:
            assert isinstance(block, RudderBlock)
            block.heading = heading

    def forward(self, tokens: Tensor, *cache: Any) -> Tensor:  # type: ignore[override]
        if self.training:
            self.head_for(None)
            with torch.no_grad():
                pooled = super().forward(tokens[: len(tokens) // 2]).mean(1)
            headings = F.pad(pooled - pooled.mean(0), (0, 0, 0, len(tokens) - len(pooled)))
            self.head_for(headings[:, None])
        return super().forward(tokens, *cache)


class Dino(nn.Module):
    """Caron et al. (2021). From half a text, predict a slow teacher's label for the rest."""

    centre: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        width = encoder.config.width
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, PROTOTYPES))
        self.teacher = copy.deepcopy(nn.ModuleList([encoder, self.head]))
        self.teacher.requires_grad_(False).eval()
        self.register_buffer("centre", torch.zeros(PROTOTYPES))

    def forward(self, encoder: Encoder, tokens: Tensor, h: Tensor) -> Tensor:
        half = tokens.size(1) // 2
        with torch.no_grad():
            student = (*encoder.parameters(), *self.head.parameters())
            for slow, fast in zip(self.teacher.parameters(), student, strict=True):
                slow.lerp_(fast, 1 - 0.996)
            crops = torch.cat((tokens[:, -half:], tokens[:, :half]))
            logits = self.teacher[1](self.teacher[0](crops).mean(1)).float()
            labels = ((logits - self.centre) / 0.04).softmax(-1)  # centred, then sharpened
            self.centre.lerp_(mean_across(logits.mean(0)), 1 - 0.9)
        pooled = torch.cat((h[:, :half].mean(1), h[:, -half:].mean(1)))
        return F.cross_entropy(self.head(pooled) / 0.1, labels)


def unit(actions: Tensor) -> Tensor:
    return F.rms_norm(actions, actions.shape[-1:])
