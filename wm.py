"""The model: a language model, and a world model that lives in its states.

    h  = encoder(tokens)      a causal transformer; the token head reads h
    z  = state(h)             an affine map into a space where all directions count alike
    z' = predictor(z, a)      where the next token, the action a, would lead

The predictor is a small fraction of the encoder's size, so a planner can afford to imagine several
steps for every token that it considers. A cost head reads z, real or imagined.

Shapes: B texts, T positions, C encoder width (z has the same), V vocabulary.
Train one with `python train.py --wm 1 --sigreg-z`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Full whitening would blow up the weakest directions, which hold mostly noise. Damping them, by
# this many median variances, makes a head from three sentences generalise much better.
DAMPING = 3.0
DEPTH = 2  # tokens ahead that speculation guesses
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from queries, keys and values


@dataclass(frozen=True)
class Config:
    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int  # fewer than `heads` is grouped-query attention
    head_width: int
    hidden: int  # of the feed-forward layers
    context: int
    rope_theta: float = 10000.0
    norm_eps: float = 1e-5
    qkv_bias: bool = False
    tied: bool = True  # the token head is the embedding table
    dropout: float = 0.0


# ---------------------------------------------------------------------------------------------
# Encoder. Llama-shaped, so that one class trains from scratch and holds pretrained weights.


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: channels i and i + half turn by an angle that grows with the position."""
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each token (B, heads, T, head_width) sees itself and those before it."""
    with torch.autocast("cpu", enabled=False):  # there the gradient is far faster in float32
        q, k, v = (x.float() if q.is_cpu else x for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        qkv_width = (config.heads + 2 * config.kv_heads) * config.head_width
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.qkv = nn.Linear(config.width, qkv_width, bias=config.qkv_bias)
        self.qk_norm: nn.Module = nn.Identity()  # a few pretrained families have one
        self.out = nn.Linear(config.heads * config.head_width, config.width, bias=False)
        self.mlp_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.gate_up = nn.Linear(config.width, 2 * config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def mix(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        heads, kv_heads = self.config.heads, self.config.kv_heads
        qkv = self.qkv(x).unflatten(2, (-1, self.config.head_width))  # (B, T, heads, head_width)
        qk, v = qkv.split([heads + kv_heads, kv_heads], dim=2)
        q, k = rotate(self.qk_norm(qk), cos, sin).transpose(1, 2).split([heads, kv_heads], dim=1)
        y = attend(q, k, v.transpose(1, 2)).to(x.dtype)
        return self.out(y.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.dropout(self.mix(self.attention_norm(x), cos, sin, attend))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.dropout(self.down(F.silu(gate) * up))


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(0.05 * torch.randn(config.vocab, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        if not config.tied:
            self.unembedding = nn.Parameter(torch.empty(config.vocab, config.width))
        channels = torch.arange(0, config.head_width, 2, device="cpu")
        # Not a buffer, which a cast to bfloat16 would round.
        self.frequencies = 1.0 / config.rope_theta ** (channels / config.head_width)
        self.fast_head: Callable[[Tensor], Tensor] | None = None  # see nanorudder/fast.py

    @property
    def token_head(self) -> Tensor:
        """(V, C): logits are h @ token_head.T."""
        return self.embedding if self.config.tied else self.unembedding

    def logits(self, h: Tensor) -> Tensor:
        h = h.to(self.token_head.dtype)
        return (self.fast_head(h) if self.fast_head else F.linear(h, self.token_head)).float()

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, cached: Sequence[Attend] = ()
    ) -> Tensor:
        """To write token by token, nanorudder/cache.py gives each layer a `cached` attention."""
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        self.frequencies = self.frequencies.to(tokens.device)
        angles = positions[:, :, None, None] * self.frequencies
        angles = torch.cat((-angles, angles), dim=-1)
        x = F.embedding(tokens, self.embedding)
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        for layer, block in enumerate(self.blocks):
            x = block(x, cos, sin, cached[layer] if cached else attention)
        return self.norm(x).float()  # (B, T, C); only the encoder may be bfloat16


# ---------------------------------------------------------------------------------------------
# World model.


def whitener(x: Tensor, damping: float = DAMPING) -> Tensor:
    """A matrix W for which (x - mean) @ W has about the same variance in all directions."""
    variances, axes = torch.linalg.eigh(x.cpu().T.cov().double())
    damped = variances + damping * variances.median() + 1e-4 * variances.mean()
    scales = (damped * (variances / damped).mean()).rsqrt()
    return (axes * scales @ axes.T).to(x)


class State(nn.Module):
    """The affine map from h to z, and its inverse. It starts as the identity."""

    inverse: Tensor
    h_mean: Tensor
    z_mean: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("inverse", torch.eye(width))
        self.register_buffer("h_mean", torch.zeros(width))
        self.register_buffer("z_mean", torch.zeros(width))

    def forward(self, h: Tensor) -> Tensor:
        return h @ self.weight + self.bias

    def to_h(self, z: Tensor) -> Tensor:
        return (z - self.z_mean) @ self.inverse + self.h_mean

    @torch.no_grad()
    def whiten(self, h: Tensor) -> None:
        """On a frozen encoder, this does SIGReg's job in closed form."""
        self.weight.copy_(whitener(h))
        self.bias.copy_(-h.mean(0) @ self.weight)

    @torch.no_grad()
    def fit_inverse(self, h: Tensor) -> None:
        """Least squares from z to h, so that the token head can read imagined and moved states."""
        z = self(h)  # (N, C)
        self.h_mean, self.z_mean = h.mean(0), z.mean(0)
        z, h = z - self.z_mean, h - self.h_mean
        solved = torch.linalg.pinv((z.T @ z).cpu(), hermitian=True) @ (z.T @ h).cpu()
        self.inverse = solved.to(h)


class Predictor(nn.Module):
    """z' = P(z, a). It starts as "nothing changes", the baseline that it has to beat."""

    def __init__(self, width: int, action_width: int = 0, hidden: int = 0) -> None:
        super().__init__()
        inputs, hidden = width + (action_width or width), hidden or width
        self.keep = nn.Parameter(torch.ones(width))
        self.direct = nn.Linear(inputs, width)
        self.gate_up = nn.Linear(inputs, 2 * hidden)
        self.down = nn.Linear(hidden, width, bias=False)
        for parameter in (self.direct.weight, self.direct.bias, self.down.weight):
            nn.init.zeros_(parameter)

    def inputs(self, z: Tensor, action: Tensor) -> Tensor:
        return torch.cat((z, F.rms_norm(action, action.shape[-1:])), dim=-1)

    def forward(self, z: Tensor, action: Tensor) -> Tensor:
        x = self.inputs(z, action)
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.keep * z + self.direct(x) + self.down(F.silu(gate) * up)


class WorldModel(nn.Module):
    def __init__(self, encoder: Encoder, hidden: int = 0) -> None:
        super().__init__()
        self.config = encoder.config
        self.encoder = encoder
        self.state = State(encoder.config.width)
        self.predictor = Predictor(encoder.config.width, hidden=hidden)

    def logits(self, h: Tensor) -> Tensor:
        return self.encoder.logits(h)

    def action(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.encoder.embedding).float()

    def rollouts(
        self, z: Tensor, tokens: Tensor, eos: int, steps: int, actions: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """From every state of a text (B, T, C), imagine the next ones, given the real tokens.

        Yields the states 1, 2, ... steps ahead, and whether each is still in the same document.
        """
        actions = self.action(tokens).detach() if actions is None else actions
        same_document = torch.ones_like(tokens, dtype=torch.bool)
        for step in range(1, steps + 1):
            z = self.predictor(z[:, :-1], actions[:, step:])  # (B, T - step, C)
            same_document = same_document[:, :-1] & (tokens[:, step:] != eos)
            yield z, same_document


def surprise(predicted: Tensor, real: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(predicted, real, dim=-1)


def sigreg(
    z: Tensor, directions: int = 32, pool: Callable[[Tensor], Tensor] = torch.clone
) -> Tensor:
    """How far N states (N, ..., C) are from a standard Gaussian (Balestriero and LeCun).

    A predictor's error is smallest when all states are the same; this term forbids that. Along
    random directions, it compares the states' characteristic function with the Gaussian's.
    Gaussian states score about 1.05, and all-zero ones about 0.40 N. Several processes count as
    one batch if `pool` averages over them.
    """
    axes = F.normalize(pool(torch.randn(z.size(-1), directions, device=z.device)), dim=0)
    t = torch.linspace(0, 3, 17, device=z.device)
    gaussian = torch.exp(-t.square() / 2)
    angles = (z @ axes)[..., None] * t  # (N, ..., directions, knots)
    real, imaginary = pool(angles.cos().mean(0)), pool(angles.sin().mean(0))
    gap = (real - gaussian).square() + imaginary.square()
    integral = 2 * torch.trapezoid(gap * gaussian, t)  # doubled for negative t
    return len(z) * integral.mean()


def effective_rank(z: Tensor) -> float:
    """How many directions the states (N, C) really use: near 1 when they have collapsed."""
    variances = torch.linalg.eigvalsh(z.cpu().T.cov()).clamp(min=0)
    return torch.special.entr(variances / variances.sum().clamp(min=1e-30)).sum().exp().item()


# ---------------------------------------------------------------------------------------------
# Speculation. A pass over a few tokens takes little longer than a pass over one, since its time
# goes into reading the weights. So the encoder reads each token together with the world model's
# guesses at the next. When one of them comes true, its state is there already.


class Guesser:
    """Reads one text into a cache (nanorudder/cache.py), with the same result as without it."""

    def __init__(
        self, model: WorldModel, cache: Any, common: Tensor, head: Callable, count: int
    ) -> None:
        """It makes `count` guesses among the `common` tokens, whose logits `head` gives."""
        self.model, self.cache, self.common, self.head = model, cache, common, head
        self.count = count
        self.paths: list[list[int]] = []  # the last pass read these: a token, and guesses after it
        self.path: list[int] = []  # the one that the text has followed so far
        self.saved = False  # whether the last token needed no pass

    def guess(self, token: int, z: Tensor, noise: list[Tensor]) -> list[list[int]]:
        """The likeliest paths that begin with `token`, from the state z (1, C) before it.

        A token is sampled as argmax(logits + noise). The noise (V,) of the next steps is drawn
        already, so only their logits have to be imagined.
        """
        found, best, chance = [(1.0, [token])], [token], 1.0
        for step in range(DEPTH):
            z = self.model.predictor(z, self.model.action(self.common.new_tensor(best[-1:])))
            scores = self.head(self.model.state.to_h(z))[0] + noise[step][self.common]
            top = scores.softmax(-1).topk(self.count)
            guesses = zip(top.values.tolist(), self.common[top.indices].tolist(), strict=True)
            longer = [(chance * share, [*best, guess]) for share, guess in guesses]
            found += longer
            chance, best = longer[0]  # only the best guess is followed further
        return [path for _, path in sorted(found, key=lambda pair: -pair[0])[: 1 + self.count]]

    def read(self, token: int, z: Tensor, noise: list[Tensor]) -> None:
        self.path = [*self.path, token]
        self.saved = self.path in self.paths and self.cache.fresh
        if not self.saved:
            self.path, self.paths = [token], self.guess(token, z, noise)
            # The paths form a tree, in which each token sees only those that lead to it.
            tree = [[path[: len(other)] == other for other in self.paths] for path in self.paths]
            tokens = self.common.new_tensor([[path[-1] for path in self.paths]])
            self.h = self.cache.look(tokens, None, tokens.new_tensor(tree).bool())  # (1, K, C)
            self.logits = self.model.logits(self.h)
        node = self.paths.index(self.path)
        self.cache.follow(node, self.h[:, node], self.logits[:, node], self.saved)


# ---------------------------------------------------------------------------------------------
# Cost head.


class Head(nn.Module):
    """How close a state is to some examples: 0 on ordinary text and 1 on the examples.

    The calibration gives gamma the same meaning on every head and every model.
    """

    low: Tensor
    high: Tensor

    def __init__(self, width: int, hidden: int = 0) -> None:
        super().__init__()
        layers = [nn.Linear(width, hidden), nn.GELU()] if hidden else []
        self.net = nn.Sequential(*layers, nn.Linear(hidden or width, 1))
        self.register_buffer("low", torch.tensor(0.0))  # the background's mean logit
        self.register_buffer("high", torch.tensor(1.0))  # the examples' mean logit

    def logit(self, z: Tensor) -> Tensor:
        return self.net(z).squeeze(-1)

    def forward(self, z: Tensor) -> Tensor:
        return (self.logit(z) - self.low) / (self.high - self.low)
