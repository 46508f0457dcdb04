"""Writing token by token over a KV cache, with several branches of a text in one row of it.

The D drafts of a prompt share its keys and values, and those of whatever else they have in common.
A step adds one slot for each draft, and a mask says which slots each draft sees. So to replace a
draft by another is only to copy a row of the mask. The K candidates for one token work alike.

Shapes: B prompts, D drafts of each, R = B * D rows, K candidates, C encoder width.
"""

import os
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from wm import Cache, Encoder, View, WorldModel

ROOM = 96  # empty slots in a new cache: fewer keep attention short, and need tidying more often
SHARED, PADDING = -1, -2  # owners of a slot, besides the drafts


def worth_computing(needed: Tensor) -> Tensor:
    """Flat indices of the needed items; on a GPU of all, since counting would make it wait."""
    if needed.is_cpu:
        return needed.flatten().nonzero()[:, 0]
    return torch.arange(needed.numel(), device=needed.device)


class Prefixes:
    """A batch of texts being extended. `h` (R, C) is the encoder's state after each."""

    h: Tensor
    h_before: Tensor  # (R, C) before each prompt's last token

    def __init__(
        self, encoder: Encoder, prompts: list[list[int]], steps: int, k: int = 1, drafts: int = 1
    ) -> None:
        """Expects `steps` more tokens, for each of `drafts` drafts or with up to `k` candidates."""
        self.encoder, self.drafts = encoder, drafts
        self.room = min(steps * drafts, max(ROOM, 4 * drafts)) + k
        self.device = encoder.embedding.device
        self.windows = [p[1 - encoder.config.context :] for p in prompts for _ in range(drafts)]
        self.tried: Tensor | None = None  # (B, K) the candidates of this step's peek, if any
        self.read()

    def lay_out(self, windows: list[list[int]]) -> list[tuple[int, int, int]]:
        """One prompt's slots, each a token, its position and its owner. What is shared is first."""
        shared = len(os.path.commonprefix(windows))  # type: ignore[arg-type]
        slots = [(token, i, SHARED) for i, token in enumerate(windows[0][:shared])]
        for draft, window in enumerate(windows):
            slots += [(token, i, draft) for i, token in enumerate(window[shared:], shared)]
        return slots

    def read(self) -> None:
        """Fill a new cache from the windows, padded on the left so that they all end together."""
        config, D = self.encoder.config, self.drafts
        groups = [self.windows[first : first + D] for first in range(0, len(self.windows), D)]
        # Equal rows are read once, which makes many samples of one prompt cheap.
        distinct: dict[tuple, int] = {}
        rows = [distinct.setdefault(tuple(self.lay_out(g)), len(distinct)) for g in groups]
        length = max(map(len, distinct))
        padded = [((0, 0, PADDING),) * (length - len(row)) + row for row in distinct]
        tokens, positions, owners = torch.tensor(padded, device=self.device).unbind(-1)  # (B, T)
        slots, mask = torch.arange(length, device=self.device), None
        if any(owner != SHARED for row in padded for _, _, owner in row):  # else it is only causal
            related = (owners[:, None] == SHARED) | (owners[:, None] == owners[:, :, None])
            mask = (related & (slots <= slots[:, None]))[:, None]
        shape = (config.layers, len(distinct), config.kv_heads, length + self.room)
        keys, values = self.encoder.embedding.new_zeros(2, *shape, config.head_width)
        view = View(positions, mask, Cache(keys, values), worth_computing(owners != PADDING))
        h = self.encoder(tokens, view)

        index = torch.tensor(rows, device=self.device)
        if len(distinct) < len(rows):
            keys, values = keys[:, index], values[:, index]
        self.cache = Cache(keys, values, length)
        owners, drafts = owners[index, None], torch.arange(D, device=self.device)[:, None]
        self.visible = (owners == SHARED) | (owners == drafts)  # (B, D, cache length)
        self.h = h[index[:, None], (self.visible * slots).amax(-1)].flatten(0, 1)
        self.h_before = h[index, max(0, length - 2)].repeat_interleave(D, 0)

    def make_room(self) -> None:
        """Drop the slots that no draft sees any more, and add empty ones."""
        seen = self.visible.any(1)  # (B, cache length)
        length = int(seen.sum(1).max())
        kept = seen.int().argsort(dim=1, stable=True)[:, -length:]
        self.visible = self.visible.take_along_dim(kept[:, None], 2)
        layers, B, heads, _, width = self.cache.keys.shape
        keys, values = self.cache.keys.new_zeros(2, layers, B, heads, length + self.room, width)
        for row, slots in enumerate(kept):
            keys[:, row, :, :length] = self.cache.keys[:, row].index_select(2, slots)
            values[:, row, :, :length] = self.cache.values[:, row].index_select(2, slots)
        self.cache = Cache(keys, values, length)

    def view(self, K: int, live: Tensor | None) -> View:
        """K tokens at each prompt's next position. Each sees its own text, and itself."""
        if self.cache.length + K > self.cache.keys.size(3):
            self.make_room()
        B = len(self.visible)
        itself = torch.eye(K, dtype=torch.bool, device=self.device)
        mask = torch.cat((self.visible.expand(B, K, -1), itself.expand(B, K, K)), dim=-1)
        indices = None if live is None else worth_computing(live)
        if indices is not None and len(indices) == B * K:
            indices = None
        return View(self.visible.sum(-1).expand(B, K), mask[:, None], self.cache, indices)

    @torch.inference_mode()  # which makes each of its many small operations cheaper
    def peek(self, candidates: Tensor, live: Tensor | None = None) -> Tensor:
        """The state (B, K, C) after each candidate (B, K). Only the `live` ones are computed."""
        self.tried = candidates if live is None else candidates.where(live, -1)
        self.seen_by_tried = self.view(candidates.size(1), live)
        self.peeked = self.encoder(candidates, self.seen_by_tried)
        return self.peeked

    def append(self, tokens: Tensor, live: Tensor | None = None) -> None:
        """Add a token (R,) to each text. Only the `live` texts are computed."""
        choice = None
        if self.tried is not None:  # if the last peek tried all these tokens, its work is reused
            tried = self.tried == tokens[:, None]
            found = tried.any(1) if live is None else tried.any(1) | ~live
            *added, reuse = torch.cat((tokens, found.all()[None])).tolist()
            choice = tried.int().argmax(1) if reuse else None
        else:
            added = tokens.tolist()
        if choice is None:
            self.advance(tokens.to(self.device), live)
        else:
            self.accept(choice)
        self.tried = None
        for window, token in zip(self.windows, added, strict=True):
            window.append(token)
        # A text that fills the context forgets its older half, whatever the others' lengths.
        context = self.encoder.config.context
        if any(len(window) >= context for window in self.windows):
            self.windows = [w[context // 2 :] if len(w) >= context else w for w in self.windows]
            self.read()

    def advance(self, tokens: Tensor, live: Tensor | None) -> None:
        D = self.drafts
        h = self.peek(tokens.view(-1, D), None if live is None else live.view(-1, D))
        assert self.seen_by_tried.mask is not None
        self.h, self.visible = h.flatten(0, 1).clone(), self.seen_by_tried.mask[:, 0]
        self.cache.length += D

    def accept(self, choice: Tensor) -> None:
        """The chosen candidates' (B,) keys and values stay, so nothing is computed twice."""
        rows = torch.arange(len(choice), device=self.device)
        with torch.inference_mode():
            for store in (self.cache.keys, self.cache.values):
                slots = store.transpose(2, 3)  # (layers, B, slots, kv_heads, head_width)
                slots[:, :, self.cache.length] = slots[:, rows, self.cache.length + choice]
        self.h, self.visible = self.peeked[rows, choice], F.pad(self.visible, (0, 1), value=True)
        self.cache.length += 1

    def keep(self, rows: list[int]) -> None:
        """Row i becomes a copy of rows[i], which is a draft of the same prompt."""
        index = torch.tensor(rows, device=self.device)
        self.h, self.windows = self.h[index], [list(self.windows[row]) for row in rows]
        self.copy_rows(index)

    def copy_rows(self, index: Tensor) -> None:
        self.visible = self.visible.flatten(0, 1)[index].view_as(self.visible)


Draft = Prefixes  # its name in the first release


def open_prefixes(
    encoder: Encoder, prompts: list[list[int]], steps: int, k: int = 1, drafts: int = 1
) -> Prefixes:
    """A model of transformers' brings a cache of its own."""
    return getattr(encoder, "prefixes", Prefixes)(encoder, prompts, steps, k, drafts)


def gumbel(generators: list[torch.Generator], size: int) -> Tensor:
    """Noise (B, size) for which argmax(logits + noise) is a sample from softmax(logits).

    Each text has its own generator, so it gets the same noise alone and in any batch.
    """
    uniform = torch.empty(len(generators), size)
    for row, generator in zip(uniform, generators, strict=True):
        row.uniform_(1e-20, 1, generator=generator)
    return uniform.log_().neg_().log_().neg_()  # -log(-log u), in place because it is large


@torch.no_grad()
def sample(
    model: WorldModel,
    prompts: list[list[int]],
    length: int,
    seed: int,
    temperature: float = 1.0,
    forbid: int | list[int] | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The model's own continuations: step by step, the tokens (B,) and the states after (B, C)."""
    prefixes = open_prefixes(model.encoder, prompts, length)
    generators = [torch.Generator().manual_seed(seed + row) for row in range(len(prompts))]
    for _ in range(length):
        logits = model.logits(prefixes.h)
        if forbid is not None:
            logits[:, forbid] = -torch.inf
        # One random number for each text, where Gumbel noise would take one for each token.
        cumulative = (logits / max(temperature, 1e-6)).softmax(-1).cumsum(-1)
        drawn = 1 - torch.stack([torch.rand(1, generator=g) for g in generators]).to(logits.device)
        tokens = torch.searchsorted(cumulative, drawn * cumulative[:, -1:])[:, 0]
        prefixes.append(tokens)
        yield tokens, prefixes.h


def collect(steps: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """All the tokens (B, T) and states (B, T, C) of a `sample`."""
    tokens, states = zip(*steps, strict=True)
    return torch.stack(tokens, dim=1), torch.stack(states, dim=1)
