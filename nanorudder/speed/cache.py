"""wm.Prefixes with a KV cache, which holds several branches of a text in one row.

The D drafts of a prompt share its keys and values, and those of whatever else they have in common.
A step adds one slot for each draft, and a mask says which slots each draft sees. So to replace a
draft by another is only to copy a row of the mask. The K candidates for one token work alike.

Shapes: B prompts, D drafts of each, R = B * D rows, K candidates, T new tokens, C encoder width.
"""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanorudder.speed import graphs
from wm import Encoder, Prefixes

ROOM = 96  # slots that are filled between tidyings: fewer keep attention short
SHARED, PADDING = -1, -2  # owners of a slot, besides the drafts
# cuDNN is left out, since it builds a plan for each new number of keys.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(
    keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """One layer's attention: it stores the new keys and values, and reads what the mask allows."""
    keys.index_copy_(2, slots, k)
    values.index_copy_(2, slots, v)
    # Heads that share their keys line up as further queries, which every fast kernel accepts.
    lined_up = q.reshape(len(q), k.size(1), -1, q.size(3))
    span = mask.size(-1)
    y = F.scaled_dot_product_attention(lined_up, keys[:, :, :span], values[:, :, :span], mask)
    return y.reshape(q.shape)


def attend_packed(picks: Tensor, layer: partial, *qkv: Tensor) -> Tensor:
    """The same for the tokens `picks` of all B * T, which the encoder has read as one row."""
    keys, _, slots, _ = layer.args
    B, T = len(keys), len(slots)
    packed = torch.cat(qkv, dim=1)[0].transpose(0, 1)  # (picks, heads, head_width)
    spread = packed.new_zeros(B * T, *packed.shape[1:]).index_copy_(0, picks, packed)
    y = layer(*spread.unflatten(0, (B, T)).transpose(1, 2).split([x.size(1) for x in qkv], dim=1))
    return y.transpose(1, 2).flatten(0, 1)[picks].transpose(0, 1)[None]


@torch.inference_mode()  # which makes each of its many small operations cheaper
def encode(
    encoder: Encoder,
    store: Tensor,
    tokens: Tensor,
    positions: Tensor,
    sees: Tensor,
    slots: Tensor,
    live: Tensor | None = None,
) -> Tensor:
    """The states after tokens (B, T), which go into `slots` (T,). `sees` is (B, T, slots).

    A CPU computes only the `live` tokens (B, T).
    """
    config = encoder.config
    sees = sees[:, None].repeat(1, 1, config.heads // config.kv_heads, 1)
    mask = torch.where(sees, 0.0, -torch.inf).to(store.dtype)
    layers = [partial(attend, keys, values, slots, mask) for keys, values in store]
    if live is None or not tokens.is_cpu or live.all():
        with nullcontext() if tokens.is_cpu else sdpa_kernel(BACKENDS):
            return encoder(tokens, positions, layers)
    picks = live.flatten().nonzero()[:, 0]
    layers = [partial(attend_packed, picks, layer) for layer in layers]
    h = encoder(tokens.flatten()[None, picks], positions.flatten()[None, picks], layers)[0]
    spread = h.new_zeros(tokens.numel(), h.size(1)).index_copy_(0, picks, h)
    return spread.unflatten(0, tokens.shape)


def lay_out(windows: list[list[int]]) -> tuple[tuple[int, int, int], ...]:
    """One prompt's slots, each a token, its position and its owner. What is shared is first."""
    shared = len(os.path.commonprefix(windows))  # type: ignore[arg-type]
    slots = [(token, i, SHARED) for i, token in enumerate(windows[0][:shared])]
    for draft, window in enumerate(windows):
        slots += [(token, i, draft) for i, token in enumerate(window[shared:], shared)]
    return tuple(slots)


class CachedPrefixes(Prefixes):
    store: graphs.Store  # the keys and values
    visible: Tensor  # (B, D, slots) what each draft sees of them
    length: int  # slots in use
    limit: int  # up to which slots are used before the next tidying

    def store_shape(self, rows: int, slots: int) -> tuple[int, ...]:
        config = self.model.config
        return config.layers, 2, rows, config.kv_heads, slots, config.head_width

    def read(self) -> None:
        """Fill a new cache from the windows, padded on the left so that they all end together."""
        D = self.drafts
        groups = [self.windows[first : first + D] for first in range(0, len(self.windows), D)]
        # Equal rows are read once, which makes many samples of one prompt cheap.
        distinct: dict[tuple, int] = {}
        rows = [distinct.setdefault(lay_out(group), len(distinct)) for group in groups]
        length = max(map(len, distinct))
        padded = [((0, 0, PADDING),) * (length - len(row)) + row for row in distinct]
        tokens, positions, owners = torch.tensor(padded, device=self.device).unbind(-1)  # (B, T)
        slots = torch.arange(length, device=self.device)
        related = (owners[:, None] == SHARED) | (owners[:, None] == owners[:, :, None])
        sees = related & (slots <= slots[:, None])
        store = self.model.encoder.embedding.new_zeros(self.store_shape(len(distinct), length))
        h = encode(self.model.encoder, store, tokens, positions, sees, slots, owners != PADDING)

        index = torch.tensor(rows, device=self.device)
        owners = owners[index, None]
        visible = (owners == SHARED) | (owners == torch.arange(D, device=self.device)[:, None])
        self.h = h[index[:, None], (visible * slots).amax(-1)].flatten(0, 1)
        self.logits = self.model.logits(self.h)
        self.move_to([store[:, :, row] for row in rows], visible, D)

    def move_to(self, rows: Sequence[Tensor], visible: Tensor, coming: int) -> None:
        """Put each prompt's slots at the start of a store with room for more."""
        self.length = visible.size(2)
        self.limit = self.length + coming + max(ROOM, 4 * self.drafts)
        shape = self.store_shape(len(rows), graphs.capacity(self.limit, self.device))
        if hasattr(self, "store"):
            del self.store  # first, so that a GPU can use it again, with its graphs
        self.store = graphs.Store(self.model.encoder, shape)
        for i, row in enumerate(rows):
            self.store.tensor[:, :, i, :, : self.length] = row
        self.visible = F.pad(visible, (0, shape[4] - self.length))

    def tidy(self, coming: int) -> None:
        """Drop the slots that no draft sees any more."""
        seen = self.visible.any(1)  # (B, slots)
        kept = seen.int().argsort(dim=1, stable=True)[:, -int(seen.sum(1).max()) :]
        rows = [self.store.tensor[:, :, i].index_select(3, slots) for i, slots in enumerate(kept)]
        self.move_to(rows, self.visible.take_along_dim(kept[:, None], 2), coming)

    def look(
        self, tokens: Tensor, live: Tensor | None = None, tree: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The states after more tokens (B, T), T / D for each draft, and the slots that each saw.

        A token sees its draft, and among the new tokens its row of `tree`: by default, itself.
        """
        T = tokens.size(1)
        if self.length + T > self.limit:
            self.tidy(T)
        end = self.length + T
        slots = torch.arange(self.length, end, device=self.device)
        sees = self.visible.repeat_interleave(T // self.drafts, dim=1)
        itself = slots == slots[:, None]
        sees[:, :, self.length : end] = itself if tree is None else tree
        positions = sees.sum(-1) - 1
        step = partial(encode, self.model.encoder, self.store.tensor)
        if graphs.has_graphs(self.device):
            return self.store.replay(step, tokens, positions, sees, slots), sees
        return step(tokens, positions, sees[..., :end], slots, live), sees

    def peek(self, candidates: Tensor) -> Tensor:
        """The candidates may be those of only the first rows."""
        rows, K = candidates.shape
        tokens = F.pad(candidates, (0, 0, 0, len(self.windows) - rows))
        live = torch.arange(tokens.numel(), device=self.device) < rows * K
        B = len(self.visible)
        h, _ = self.look(tokens.reshape(B, -1), live.view(B, -1))
        return h.reshape(*tokens.shape, -1)[:rows]

    def append(self, tokens: Sequence[int | None]) -> None:
        if self.lengthen(tokens):
            self.read()
        elif any(token is not None for token in tokens):
            self.advance(tokens)

    def advance(self, tokens: Sequence[int | None]) -> None:
        """Drafts often agree for a while. Of equal ones only the first is read, and then copied."""
        first: dict[tuple, int] = {}
        twins = [
            first.setdefault((row // self.drafts, token, *window), row)
            for row, (token, window) in enumerate(zip(tokens, self.windows, strict=True))
        ]
        new = [
            -1 if token is None or twins[row] != row else token for row, token in enumerate(tokens)
        ]
        distinct, places = torch.tensor(twins).unique(return_inverse=True)
        read, index = torch.tensor([new, twins], device=self.device)
        live = read >= 0
        self.h = self.add(read.clamp(min=0), live).where(live[:, None], self.h)[index]
        self.logits = self.model.logits(self.h[distinct])[places]
        if len(distinct) < len(twins):
            self.copy_rows(index)

    def add(self, tokens: Tensor, live: Tensor) -> Tensor:
        """The states (R, C) after one more token (R,) for each live row."""
        live = live.view(-1, self.drafts)
        h, sees = self.look(tokens.view_as(live), live)
        self.visible = sees.where(live[..., None], self.visible)
        self.length += self.drafts
        return h.flatten(0, 1)

    def keep(self, rows: list[int]) -> None:
        super().keep(rows)
        self.copy_rows(torch.tensor(rows, device=self.device))

    def copy_rows(self, index: Tensor) -> None:
        self.visible = self.visible.flatten(0, 1)[index].view_as(self.visible)
