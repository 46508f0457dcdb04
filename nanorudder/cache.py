"""Writing token by token over a key-value cache, with several candidates tried at once.

The K candidates for a text's next token share one forward pass: they stand at the same position,
see the text so far, and are masked from each other. The winner's keys and values stay in the
cache, so nothing is computed twice.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from wm import Cache, Encoder, View, WorldModel


def worth_computing(needed: Tensor) -> Tensor:
    """Flat indices of the needed items; on a GPU of all, since counting would make it wait."""
    if needed.is_cpu:
        return needed.flatten().nonzero()[:, 0]
    return torch.arange(needed.numel(), device=needed.device)


class Prefixes:
    """A batch of texts being written. `h` (B, C) is the encoder's state after each."""

    def __init__(self, encoder: Encoder, prompts: list[list[int]], steps: int, k: int = 1) -> None:
        """Leaves room for `steps` more tokens, with up to `k` candidates for each."""
        self.encoder = encoder
        self.room = min(steps, encoder.config.context) + k
        self.device = encoder.embedding.device
        self.windows = [prompt[1 - encoder.config.context :] for prompt in prompts]
        self.tried: Tensor | None = None  # (B, K) the candidates of this step's peek, if any
        self.read()

    def read(self) -> None:
        """Fill a new cache from the windows, padded on the left so that they all end together."""
        config = self.encoder.config
        # Equal windows are read once, which makes many samples of one prompt cheap.
        distinct = list(dict.fromkeys(map(tuple, self.windows)))
        rows = [distinct.index(tuple(window)) for window in self.windows]
        length = max(map(len, distinct))
        tokens = torch.tensor([(0,) * (length - len(w)) + w for w in distinct], device=self.device)
        padding = torch.tensor([length - len(w) for w in distinct], device=self.device)
        slots = torch.arange(length, device=self.device)
        real = slots >= padding[:, None]  # (B, T)
        mask = None  # without padding the causal rule is enough, and needs no T x T mask
        if any(len(window) < length for window in distinct):
            # Padding attends to itself, since a query with nothing to attend to would give NaN.
            mask = (real[:, None] & (slots <= slots[:, None])) | (slots == slots[:, None])
            mask = mask[:, None]
        size = length + self.room
        shape = (config.layers, len(distinct), config.kv_heads, size, config.head_width)
        keys, values = self.encoder.embedding.new_zeros(2, *shape)
        cache = Cache(keys, values)
        view = View(slots - padding[:, None], mask, cache, real.flatten().nonzero()[:, 0])
        self.h = self.encoder(tokens, view)[rows, -1]
        if len(distinct) < len(rows):
            keys, values = keys[:, rows], values[:, rows]
        self.cache = Cache(keys, values, length)
        self.padding = padding[rows]

    def view(self, K: int, live: Tensor | None) -> View:
        """K candidates for each text's next position. Each sees the text, and itself."""
        B, length = len(self.padding), self.cache.length
        past = torch.arange(length, device=self.device) >= self.padding[:, None]  # (B, length)
        itself = torch.eye(K, dtype=torch.bool, device=self.device)
        mask = torch.cat((past[:, None].expand(B, K, length), itself.expand(B, K, K)), dim=-1)
        positions = (length - self.padding)[:, None].expand(B, K)
        indices = None if live is None else worth_computing(live)
        if indices is not None and len(indices) == B * K:
            indices = None
        return View(positions, mask[:, None], self.cache, indices)

    @torch.inference_mode()  # which makes each of its many small operations cheaper
    def peek(self, candidates: Tensor, live: Tensor | None = None) -> Tensor:
        """The state (B, K, C) after each candidate (B, K). Only the `live` ones are computed."""
        self.tried = candidates if live is None else candidates.where(live, -1)
        self.peeked = self.encoder(candidates, self.view(candidates.size(1), live))
        return self.peeked

    def append(self, tokens: Tensor, live: Tensor | None = None) -> None:
        """Add a token (B,) to each text. If the last peek tried them all, its work is reused."""
        needed = slice(None) if live is None else live
        if self.tried is None or not (self.tried == tokens[:, None]).any(1)[needed].all():
            self.peek(tokens[:, None], None if live is None else live[:, None])
        assert self.tried is not None
        choice = (self.tried == tokens[:, None]).int().argmax(1)
        rows = torch.arange(len(choice), device=self.device)
        for store in (self.cache.keys, self.cache.values) if self.tried.size(1) > 1 else ():
            slots = store.transpose(2, 3)  # (layers, B, slots, kv_heads, head_width)
            slots[:, :, self.cache.length] = slots[:, rows, self.cache.length + choice]
        self.cache.length += 1
        self.h, self.tried = self.peeked[rows, choice], None
        for window, token in zip(self.windows, tokens.tolist(), strict=True):
            window.append(token)
        # A text that fills the context forgets its older half, whatever the others' lengths.
        context = self.encoder.config.context
        if any(len(window) >= context for window in self.windows):
            self.windows = [w[context // 2 :] if len(w) >= context else w for w in self.windows]
            self.read()


def gumbel(generators: list[torch.Generator], vocab: int) -> Tensor:
    """Noise (B, V) for which argmax(logits + noise) is a sample from softmax(logits).

    Each text has its own generator, so it gets the same noise alone and in any batch.
    """
    uniform = torch.empty(len(generators), vocab)
    for row, generator in zip(uniform, generators, strict=True):
        row.uniform_(1e-20, 1, generator=generator)
    return uniform.log_().neg_().log_().neg_()  # -log(-log u), in place because V is large


@torch.no_grad()
def sample(
    model: WorldModel,
    prompts: list[list[int]],
    length: int,
    seed: int,
    temperature: float = 1.0,
    forbid: int | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The model's own continuations: step by step, the tokens (B,) and the states after (B, C)."""
    prefixes = Prefixes(model.encoder, prompts, length)
    generators = [torch.Generator().manual_seed(seed + row) for row in range(len(prompts))]
    for _ in range(length):
        logits = model.logits(prefixes.h)
        if forbid is not None:
            logits[:, forbid] = -torch.inf
        noise = gumbel(generators, model.config.vocab).to(logits.device)
        tokens = logits.add_(noise, alpha=temperature).argmax(-1)
        prefixes.append(tokens)
        yield tokens, prefixes.h


def collect(steps: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """All the tokens (B, T) and states (B, T, C) of a `sample`."""
    tokens, states = zip(*steps, strict=True)
    return torch.stack(tokens, dim=1), torch.stack(states, dim=1)
