"""The research variants: optional parts of the world model, and the presets that combine them.

    level 2   predicts whole chunks of tokens, from a small macro-action
    zeta      a sampled latent, for what the action does not tell the predictor
    memory    the predictor reads the text's past, also beyond the encoder's context
    rudder    every block accepts a heading: the pooled state of the text to come
    DINO      self-distillation, which makes two parts of one text look alike to the encoder

The main path uses none of them. subgoals.py and rudder.py plan with level 2 and the rudder.

    python train.py --preset wm1n2z16-sz1

Shapes: B texts, T positions, N chunks, C state width.
"""

import argparse
import copy
import itertools
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nanorudder.cli import number
from nanorudder.parallel import mean_across
from nanorudder.text import InputError
from wm import (
    SIGREG_WEIGHT,
    Block,
    Config,
    Encoder,
    Foresight,
    Predict,
    Predictor,
    View,
    WorldModel,
    effective_rank,
    sigreg,
    surprise,
    whitener,
)

CHUNK = 8  # tokens in one step of level 2
MACRO = 8  # width of a macro-action: wider predicts better, and is harder to search
LEVEL2_SHARE = 0.1  # of its gradient that reaches z; all of it lowers z's rank by half
FREE_NATS = 0.5  # that each of zeta's channels may carry at no cost
KL_WEIGHT = 0.01
DECAYS = (0.7, 0.9, 0.98)  # for each token that passes, one for each slot of the memory
FORGET = 0.25  # share of training texts whose memory is empty, as it is after a short prompt
HEADING = 0.1  # its size in training; a larger one drowns the embeddings
PROTOTYPES = 256

# Each preset is the flags that it stands for.
PRESETS = {
    "reg1": "--wm 0",
    "reg1-lat1o": "--wm 0 --rudder",
    "reg1-dino1-lat1o": "--wm 0 --dino 1 --rudder",
    "wm1-sz1": "--wm 1 --sigreg-z",
    "wm1det": "--wm 1 --detach",
    "wm1n2-sz1": "--wm 1 --sigreg-z --level2 mean",
    "wm1n2z16-sz1": "--wm 1 --sigreg-z --level2 mean --zeta 16",
    "wm1n2e-sz1": "--wm 1 --sigreg-z --level2 learned",
    "wm1n2mem-sz1": "--wm 1 --sigreg-z --level2 mean --memory",
    "wm0.1-sz1": "--wm 0.1 --sigreg-z",
    "wm0.1n2-sz1-lat1o": "--wm 0.1 --sigreg-z --level2 mean --rudder",
    "wm1n2z16zd0.5-sz1": "--wm 1 --sigreg-z --level2 mean --zeta 16 --zeta-dropout 0.5",
    "wm1n2e-sz1-ss1": "--wm 1 --sigreg-z --level2 learned --sigreg-s",
    "wm-sobre-dino": "--wm 0 --dino 1 --rudder --afterwards",
    "wm1n2en-sz1": "--wm 1 --sigreg-z --level2 scaled",
}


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
        return error + SIGREG_WEIGHT * (sigreg(macro) + (sigreg(s) if parts.sigreg_s else 0))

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
        self.heading: Tensor | None = None  # one for all the tokens (C,), or one for each

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, view: View) -> Tensor:
        if self.heading is not None:
            x = x + self.rudder(self.heading.to(x))
        return super().forward(x, cos, sin, view)


class RudderEncoder(Encoder):
    """In training, half the texts get their own mean state as a heading. Later, only a task's."""

    block = RudderBlock

    def head_for(self, heading: Tensor | None, gain: float = 1) -> None:
        if heading is not None:
            heading = gain * HEADING * unit(heading)
        for block in self.blocks:
            assert isinstance(block, RudderBlock)
            block.heading = heading

    def forward(self, tokens: Tensor, view: View | None = None) -> Tensor:
        if self.training:
            self.head_for(None)
            with torch.no_grad():
                pooled = super().forward(tokens[: len(tokens) // 2]).mean(1)
            headings = F.pad(pooled - pooled.mean(0), (0, 0, 0, len(tokens) - len(pooled)))
            self.head_for(headings.repeat_interleave(tokens.size(1), dim=0))
        return super().forward(tokens, view)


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
        actions = unit(super().actions_along(tokens))
        if self.memory:
            positions = torch.arange(tokens.size(1), device=tokens.device)
            actions = actions + self.memory(actions, positions)
        return actions + self.zeta(actions, target) if self.zeta else actions

    def foresight(self, texts: list[list[int]], noise: list[torch.Generator]) -> Foresight:
        """The memory holds each text so far, and each imagined step has a zeta of its own."""
        device = self.encoder.embedding.device
        extra = torch.zeros(len(texts), CHUNK, self.config.width, device=device)
        if self.memory:
            rows = [unit(self.action(torch.tensor(text, device=device))) for text in texts]
            past = pad_sequence(rows, batch_first=True, padding_side="left")
            extra += self.memory(past, torch.tensor([past.size(1)], device=device))
        if self.zeta:
            zetas = [torch.randn(CHUNK, self.zeta.size, generator=each) for each in noise]
            extra += self.zeta.widen(torch.stack(zetas).to(device))

        def for_rows(rows: Tensor) -> Predict:
            steps = itertools.cycle(extra[rows].unbind(1))
            return lambda z, action: self.predictor(z, unit(action) + next(steps))

        return for_rows

    def prediction_error(
        self, z: Tensor, target: Tensor, tokens: Tensor, eos: int, steps: int
    ) -> Tensor:
        error = super().prediction_error(z, target, tokens, eos, steps)
        if self.level2:
            actions = self.action(tokens).detach()
            error = error + self.level2.loss(target, actions, self.parts)
        return error + self.zeta.loss(target) if self.zeta else error

    def further_loss(self, tokens: Tensor, h: Tensor) -> Tensor | float:
        return self.parts.dino * self.dino(self.encoder, tokens, h) if self.dino else 0.0

    def further_figures(self, tokens: Tensor, z: Tensor) -> dict[str, float]:
        figures = self.level2.figures(z, self.action(tokens)) if self.level2 else {}
        for name, target in {"prior": None, "posterior": z}.items() if self.zeta else ():
            predicted = self.predictor(z[:, :-1], self.actions_along(tokens, target)[:, 1:])
            figures[f"{name}_error"] = F.mse_loss(predicted, z[:, 1:]).item()
        return figures


def unit(actions: Tensor) -> Tensor:
    return F.rms_norm(actions, actions.shape[-1:])


def build(config: Config, parts: dict[str, Any]) -> WorldModel:
    """The plain world model, unless some part is asked for."""
    return Variant(config, Parts(**parts)) if parts else WorldModel(Encoder(config))


def add_variant_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("research variants (see docs/variants.md)").add_argument
    add("--preset", choices=PRESETS, metavar="NAME", help=f"one of: {', '.join(PRESETS)}")
    add("--detach", action="store_true", help="the world model leaves the encoder alone")
    add("--afterwards", action="store_true", help="with --wm 0: then fit one on the frozen encoder")
    add("--level2", choices=("mean", "learned", "scaled"), help="a second level, and its states")
    add("--sigreg-s", action="store_true", help="keep level 2's states Gaussian")
    add("--anchor", action="store_true", help="train level 2's states to be read back as z")
    add("--zeta", type=number(int, 0, 1024), default=0, metavar="WIDTH", help="a sampled latent")
    add("--zeta-dropout", type=number(float, 0, 1), default=0, help="how often it is the prior's")
    add("--memory", action="store_true", help="the predictor reads the text's past")
    add("--rudder", action="store_true", help="the blocks accept a heading")
    add("--dino", type=number(float), default=0, metavar="WEIGHT", help="self-distillation")


def chosen_parts(args: argparse.Namespace) -> dict[str, Any]:
    """The parts that the flags ask for. A combination that would do nothing is refused."""
    parts = {f.name: getattr(args, f.name) for f in fields(Parts) if getattr(args, f.name)}
    needs_world_model = args.level2 or args.zeta or args.memory or args.detach
    faults = {
        "the research variants train from scratch, not with --model": args.model
        and (parts or args.preset or args.detach or args.afterwards),
        "--level2, --zeta, --memory and --detach need --wm above 0": needs_world_model
        and not args.wm,
        "--afterwards needs --wm 0": args.afterwards and args.wm,
        "--sigreg-s and --anchor need --level2 learned or scaled": (args.sigreg_s or args.anchor)
        and args.level2 in (None, "mean"),
        "--zeta-dropout needs --zeta": args.zeta_dropout and not args.zeta,
        f"--level2 needs a --context of {2 * CHUNK}": args.level2 and args.context < 2 * CHUNK,
    }
    for message in (message for message, found in faults.items() if found):
        raise InputError(message)
    return parts
