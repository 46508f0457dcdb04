"""The model: a language model, and a world model that lives in its states.

    h  = encoder(tokens)      a causal transformer, as in nanoGPT; the token head reads h
    z  = state(h)             the state; it is simply h, unless the encoder is a pretrained one
    z' = predictor(z, a)      the state that the next token, the action a, would lead to

The predictor is a small fraction of the encoder's size, so a planner can afford to imagine where
each of many tokens would lead. The critic turns a state into another vector, the average of the
states that are likely to follow. A cost head turns a state into a number. This is the world model
of LeCun's "A Path Towards Autonomous Machine Intelligence" (2022), with tokens for actions. SIGReg
is from Balestriero and LeCun's "LeJEPA" (2025).

Shapes: B texts, T positions, C encoder width (z has the same), V vocabulary.
Train one with `python train.py --wm 1 --sigreg-z`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # attention, given queries, keys and values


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
    # Only CUDA does this in half precision. A CPU's gradient is far faster in float32, and on
    # Apple's GPUs half precision is reported to read later tokens (PyTorch issue 195910).
    with torch.autocast("mps" if q.is_mps else "cpu", enabled=False):
        q, k, v = (x if q.is_cuda else x.float() for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        qkv_width = (config.heads + 2 * config.kv_heads) * config.head_width
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.qkv = nn.Linear(config.width, qkv_width, bias=config.qkv_bias)
        self.out = nn.Linear(config.heads * config.head_width, config.width, bias=False)
        self.mlp_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.gate_up = nn.Linear(config.width, 2 * config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """The heads (B, T, heads, head_width) of the queries and keys together, and the values'."""
        qkv = self.qkv(x).unflatten(2, (-1, self.config.head_width))
        return qkv.split([self.config.heads + self.config.kv_heads, self.config.kv_heads], dim=2)

    def mix(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        qk, v = self.project(x)
        q, k = rotate(qk, cos, sin).transpose(1, 2).tensor_split([self.config.heads], dim=1)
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

    @property
    def token_head(self) -> Tensor:
        """(V, C): logits are h @ token_head.T."""
        return self.embedding if self.config.tied else self.unembedding

    def logits(self, h: Tensor) -> Tensor:
        return F.linear(h.to(self.token_head.dtype), self.token_head).float()

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, cached: Sequence[Attend] = ()
    ) -> Tensor:
        """h after each token (B, T). Only a KV cache gives `positions` and `cached`."""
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


def whitener(x: Tensor, damping: float = 3.0) -> Tensor:
    """ZCA whitening: a matrix that evens out the variance of states (N, C) in different directions.

    A cost head learns better from such states. But the weakest directions hold mostly noise, so
    `damping` times the median variance is added to each variance before it is divided out.
    """
    variances, axes = torch.linalg.eigh(x.cpu().T.cov().double())
    damped = variances + damping * variances.median() + 1e-4 * variances.mean()
    scales = (damped * (variances / damped).mean()).rsqrt()
    return (axes * scales @ axes.T).to(x)


class State(nn.Module):
    """The affine map from h to z, and back. In a model trained from scratch it is the identity."""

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
    def fit_inverse(self, h: Tensor) -> None:
        """Least squares from z to h, so that the token head can read a z that was imagined."""
        z = self(h)  # (N, C)
        self.h_mean = h.mean(0)
        self.z_mean = z.mean(0)
        z = z - self.z_mean
        h = h - self.h_mean
        solved = torch.linalg.pinv((z.T @ z).cpu(), hermitian=True) @ (z.T @ h).cpu()
        self.inverse = solved.to(h)


class Predictor(nn.Module):
    """z' = P(z, a): a linear map plus a SwiGLU layer. It starts as z' = z, the baseline to beat."""

    def __init__(self, width: int, hidden: int = 0) -> None:
        super().__init__()
        inputs = 2 * width
        hidden = hidden or width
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
        """The predictor sees a token as its embedding."""
        return F.embedding(tokens, self.encoder.embedding).float()

    def imagine(self, z: Tensor, tokens: Tensor) -> Tensor:
        """The states (..., C) that some tokens (...) would lead to from the states z."""
        return self.predictor(z.expand(*tokens.shape, -1), self.action(tokens))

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
    """How wrong an imagined state was: the cosine distance to the real one."""
    return 1 - F.cosine_similarity(predicted, real, dim=-1)


def sigreg(z: Tensor, directions: int = 32) -> Tensor:
    """How far N states (N, ..., C) are from a standard Gaussian: SIGReg, a regulariser.

    A predictor's error is smallest when all states are the same; this term forbids that. Along
    random directions, it compares the states' characteristic function, the mean of exp(i t z), with
    the Gaussian's (the Epps-Pulley test). All-zero states score 0.40, and Gaussian ones about 1 /
    N. The paper multiplies this by N, which would make its weight in the loss grow with the batch.
    """
    axes = F.normalize(torch.randn(z.size(-1), directions, device=z.device), dim=0)
    t = torch.linspace(0, 3, 17, device=z.device)
    gaussian = torch.exp(-t.square() / 2)
    angles = (z @ axes)[..., None] * t  # (N, ..., directions, knots)
    gap = (angles.cos().mean(0) - gaussian).square() + angles.sin().mean(0).square()
    return 2 * torch.trapezoid(gap * gaussian, t).mean()  # doubled for negative t


# ---------------------------------------------------------------------------------------------
# The critic: where a state is heading, if the model goes on writing.


@torch.no_grad()
def fit_transition(model: WorldModel, h: Tensor) -> Tensor:
    """The matrix A (C, C) for which z @ A is the expected next state, with both of them centred.

    It is a ridge regression from the states of ordinary text (N, C) to those that the predictor
    imagines after them. The tokens that lead there are sampled from the model, four for each state.
    """
    z = model.state(h)
    following = []
    for some_h, some_z in zip(h.split(512), z.split(512), strict=True):
        tokens = model.logits(some_h).softmax(-1).multinomial(4, replacement=True)
        following.append(model.imagine(some_z[:, None], tokens).mean(1))
    x, y = ((each - each.mean(0)).cpu().double() for each in (z, torch.cat(following)))
    ridge = (1e-3 * x.square().sum(0).mean() + 1e-9) * torch.eye(x.size(1))
    return torch.linalg.solve(x.T @ x + ridge, x.T @ y).float()


class Critic:
    """The discounted mean of a state and of all the states to come, in closed form.

        critic(z) = (1 - d) * (z + d * z A + d^2 * z A^2 + ...) = z (1 - d) (I - d A)^-1

    What lasts, such as a text's subject, stays in that mean, and the grammar of the moment averages
    out. With a discount d of 0, it is the present state. Reinforcement learning calls such a mean
    successor features (Barreto et al., 2017), and least-squares temporal-difference learning (LSTD)
    finds this closed form.
    """

    def __init__(self, transition: Tensor, mean: Tensor, discount: float) -> None:
        series = torch.linalg.inv(torch.eye(len(transition)) - discount * transition)
        self.matrix = ((1 - discount) * series).to(mean.device)
        self.mean = mean

    def __call__(self, z: Tensor) -> Tensor:
        return (z - self.mean) @ self.matrix + self.mean


# ---------------------------------------------------------------------------------------------
# Writing token by token.


class Prefixes:
    """R texts that are being extended, with `h` (R, C) and the `logits` (R, V) after each.

    There is no KV cache: as in nanoGPT, the encoder reads each text again for every token.
    nanorudder/speed/cache.py has a subclass with a cache, which gives the same numbers.
    """

    def __init__(self, model: WorldModel, prompts: list[list[int]], drafts: int = 1) -> None:
        """Each prompt is copied into `drafts` rows, one after another."""
        self.model = model
        self.drafts = drafts
        self.device = model.encoder.embedding.device
        longest = model.config.context - 1  # which leaves room for one more token
        self.windows = [prompt[-longest:] for prompt in prompts for _ in range(drafts)]
        self.read()

    def last_states(self, windows: list[list[int]]) -> Tensor:
        length = max(map(len, windows))
        padded = [window + [0] * (length - len(window)) for window in windows]
        h = self.model.encoder(torch.tensor(padded, device=self.device))  # (N, T, C)
        return torch.stack([h[i, len(window) - 1] for i, window in enumerate(windows)])

    def read(self) -> None:
        self.h = self.last_states(self.windows)
        self.logits = self.model.logits(self.h)

    def lengthen(self, tokens: Sequence[int | None]) -> bool:
        """Append the tokens. A text that fills the context drops its older half; say if one did."""
        context = self.model.config.context
        dropped = False
        for window, token in zip(self.windows, tokens, strict=True):
            if token is not None:
                window.append(token)
            if len(window) == context:
                del window[: context // 2]
                dropped = True
        return dropped

    def append(self, tokens: Sequence[int | None]) -> None:
        """Add a token to each text. A text whose token is None stays as it is."""
        self.lengthen(tokens)
        self.read()

    def keep(self, rows: list[int]) -> None:
        """Row i becomes a copy of rows[i], which has the same prompt."""
        self.windows = [list(self.windows[row]) for row in rows]
        index = torch.tensor(rows, device=self.device)
        self.h = self.h[index]
        self.logits = self.logits[index]

    def peek(self, candidates: Tensor) -> Tensor:
        """h (R, K, C) after each of K possible next tokens (R, K). No text changes."""
        pairs = zip(self.windows, candidates.tolist(), strict=False)
        windows = [[*window, token] for window, tokens in pairs for token in tokens]
        return self.last_states(windows).unflatten(0, candidates.shape)


def gumbel(seeds: Sequence[tuple[int, ...]], size: int, device: torch.device) -> Tensor:
    """Noise (seeds, size) for the Gumbel-max trick, which is how all text is sampled here.

    argmax(logits + temperature * noise) is a sample from softmax(logits / temperature), and the K
    highest are K different samples. Each row of noise depends only on its own seed.
    """
    uniform = torch.empty(len(seeds), size, device=device)
    for row, seed in zip(uniform, seeds, strict=True):
        row.uniform_(1e-20, 1, generator=torch.Generator(device).manual_seed(hash(seed)))
    return uniform.log_().neg_().log_().neg_()  # -log(-log u), in place because it is large


@torch.no_grad()
def sample(
    prefixes: Prefixes, length: int, seed: int, temperature: float = 1.0, barred: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """The model's own continuations: their tokens (R, T), and the state h (R, T, C) after each."""
    written, states = [], []
    for step in range(length):
        logits = prefixes.logits
        noise = gumbel([(seed, step)], logits.numel(), logits.device).view_as(logits)
        scores = logits + temperature * noise
        scores[:, list(barred)] = -torch.inf
        tokens = scores.argmax(-1)
        prefixes.append(tokens.tolist())
        written.append(tokens)
        states.append(prefixes.h)
    return torch.stack(written, dim=1), torch.stack(states, dim=1)


# ---------------------------------------------------------------------------------------------
# Cost head.


class Head(nn.Module):
    """How close a state is to some examples: 0 on the negative examples, and 1 on these.

    It is a classifier's logit, rescaled so that every head has the same scale.
    """

    low: Tensor
    high: Tensor

    def __init__(self, width: int, hidden: int = 0) -> None:
        super().__init__()
        layers = [nn.Linear(width, hidden), nn.GELU()] if hidden else []
        self.net = nn.Sequential(*layers, nn.Linear(hidden or width, 1))
        self.register_buffer("low", torch.tensor(0.0))  # the mean logit of the negative examples
        self.register_buffer("high", torch.tensor(1.0))  # the examples' mean logit

    def logit(self, z: Tensor) -> Tensor:
        return self.net(z).squeeze(-1)

    def forward(self, z: Tensor) -> Tensor:
        return (self.logit(z) - self.low) / (self.high - self.low)
