"""Writing token by token over a KV cache, with several branches of a text in one row of it.

The D drafts of a prompt share its keys and values, and those of whatever else they have in common.
A step adds one slot for each draft, and a mask says which slots each draft sees. So to replace a
draft by another is only to copy a row of the mask. The K candidates for one token work alike.

Shapes: B prompts, D drafts of each, R = B * D rows, K candidates, C encoder width.
"""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from wm import Encoder, WorldModel

ROOM = 96  # slots that are filled between tidyings: fewer keep attention short
GROWTH = 256  # slots that a cache gains when it has to be made anew
LAST = 4  # states that are kept from the end of each prompt, for healing
SHARED, PADDING = -1, -2  # owners of a slot, besides the drafts
# cuDNN is left out, since it builds a plan for each new number of keys.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fixed_shapes(device: torch.device) -> bool:
    """A CPU skips what is not needed. A GPU computes it all, since counting would make it wait."""
    return device.type != "cpu"


def worth_computing(needed: Tensor) -> Tensor:
    """Flat indices of the items to compute."""
    if fixed_shapes(needed.device):
        return torch.arange(needed.numel(), device=needed.device)
    return needed.flatten().nonzero()[:, 0]


def attend(
    keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """One layer's attention: it stores the new keys and values, and reads what the mask allows."""
    keys.index_copy_(2, slots, k)
    values.index_copy_(2, slots, v)
    # Heads that share their keys line up as further queries, which every fast kernel accepts.
    lined_up, span = q.reshape(len(q), k.size(1), -1, q.size(3)), mask.size(-1)
    y = F.scaled_dot_product_attention(lined_up, keys[:, :, :span], values[:, :, :span], mask)
    return y.reshape(q.shape)


def attend_packed(picks: Tensor, layer: partial, *qkv: Tensor) -> Tensor:
    """The same for the tokens `picks` of all B * T, which the encoder has read as one row."""
    B, T = len(layer.args[0]), len(layer.args[2])
    packed = torch.cat(qkv, dim=1)[0].transpose(0, 1)  # (picks, heads, head_width)
    spread = packed.new_zeros(B * T, *packed.shape[1:]).index_copy_(0, picks, packed)
    y = layer(*spread.unflatten(0, (B, T)).transpose(1, 2).split([x.size(1) for x in qkv], dim=1))
    return y.transpose(1, 2).flatten(0, 1)[picks].transpose(0, 1)[None]


class Prefixes:
    """A batch of texts being extended. `h` (R, C) and `logits` (R, V) are those after each.

    `advance` and `keep` change tensors in place, so a GPU can replay them. `note` does the rest,
    and changes `version` when it has to replace a tensor.
    """

    h: Tensor
    logits: Tensor
    fresh: bool  # the slots of the last `look` have not been moved since
    store: Tensor  # (layers, 2, B, kv_heads, slots, head_width) the keys and the values
    last: Tensor  # (R, LAST, C) the states after each prompt's last tokens

    def __init__(
        self, encoder: Encoder, prompts: list[list[int]], steps: int, k: int = 1, drafts: int = 1
    ) -> None:
        """Expects `steps` more tokens, for each of `drafts` drafts or with up to `k` candidates."""
        self.encoder, self.drafts, self.version = encoder, drafts, 0
        self.device, self.widest = encoder.embedding.device, max(k, drafts)
        self.room = min(steps * self.widest, max(ROOM, 4 * drafts)) + self.widest
        self.growth = min(steps, GROWTH) + (self.room if fixed_shapes(self.device) else 0)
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
        D = self.drafts
        groups = [self.windows[first : first + D] for first in range(0, len(self.windows), D)]
        # Equal rows are read once, which makes many samples of one prompt cheap.
        distinct: dict[tuple, int] = {}
        rows = [distinct.setdefault(tuple(self.lay_out(g)), len(distinct)) for g in groups]
        length = max(map(len, distinct))
        padded = [((0, 0, PADDING),) * (length - len(row)) + row for row in distinct]
        tokens, positions, owners = torch.tensor(padded, device=self.device).unbind(-1)  # (B, T)
        slots = torch.arange(length, device=self.device)
        related = (owners[:, None] == SHARED) | (owners[:, None] == owners[:, :, None])
        self.allocate(len(distinct), length)
        live = owners != PADDING
        h = self.encode(tokens, positions, related & (slots <= slots[:, None]), slots, live)

        index = torch.tensor(rows, device=self.device)
        if len(distinct) < len(rows):
            self.store = self.store[:, :, index]
        owners, drafts = owners[index, None], torch.arange(D, device=self.device)[:, None]
        visible = (owners == SHARED) | (owners == drafts)
        self.visible = F.pad(visible, (0, self.store.size(4) - length))  # (B, D, slots)
        self.h = h[index[:, None], (visible * slots).amax(-1)].flatten(0, 1)
        self.last = h[index, -LAST:].repeat_interleave(D, 0)
        self.logits = self.encoder.logits(self.h)

    def allocate(self, rows: int, length: int) -> None:
        """An empty `store` of keys and values, whose first `length` slots are about to be used."""
        config, slots = self.encoder.config, -(-(length + self.room + self.growth) // 16) * 16
        shape = (config.layers, 2, rows, config.kv_heads, slots, config.head_width)
        self.store, self.version = self.encoder.embedding.new_zeros(shape), self.version + 1
        self.length, self.limit, self.fresh = length, length + self.room, False
        self.slots = torch.arange(length, length + self.widest, device=self.device)  # the next ones

    def tidy(self) -> None:
        """Drop the slots that no draft sees any more, and make the store larger if need be."""
        store, seen = self.store, self.visible.any(1)  # (B, slots)
        length = int(seen.sum(1).max())
        kept = seen.int().argsort(dim=1, stable=True)[:, -length:]
        visible = self.visible.take_along_dim(kept[:, None], 2)
        if length + self.room > store.size(4):
            self.allocate(len(seen), length)
            self.visible = visible.new_zeros(*visible.shape[:2], self.store.size(4))
        for row, slots in enumerate(kept):
            self.store[:, :, row, :, :length] = store[:, :, row].index_select(3, slots)
        self.visible.zero_()[..., :length] = visible
        self.length, self.limit, self.fresh = length, length + self.room, False

    @torch.inference_mode()  # which makes each of its many small operations cheaper
    def encode(
        self, tokens: Tensor, positions: Tensor, sees: Tensor, slots: Tensor, live: Tensor | None
    ) -> Tensor:
        """The states after tokens (B, T), which go into `slots` (T,). `sees` is (B, T, slots)."""
        config = self.encoder.config
        sees = sees[:, None].repeat(1, 1, config.heads // config.kv_heads, 1)
        mask = torch.where(sees, 0.0, -torch.inf).to(self.store.dtype)
        layers = [partial(attend, keys, values, slots, mask) for keys, values in self.store]
        picks = None if live is None else worth_computing(live)
        if picks is None or len(picks) == tokens.numel():
            with nullcontext() if tokens.is_cpu else sdpa_kernel(BACKENDS):
                return self.encoder(tokens, positions, layers)
        layers = [partial(attend_packed, picks, layer) for layer in layers]
        h = self.encoder(tokens.flatten()[None, picks], positions.flatten()[None, picks], layers)[0]
        spread = h.new_zeros(tokens.numel(), h.size(1)).index_copy_(0, picks, h)
        return spread.unflatten(0, tokens.shape)

    def look(
        self, tokens: Tensor, live: Tensor | None = None, tree: Tensor | None = None
    ) -> Tensor:
        """The states after K more tokens (B, K). Each sees its text, and its row of `tree` (K, K).

        By default that is only itself.
        """
        B, K = tokens.shape
        tree = torch.eye(K, dtype=torch.bool, device=self.device) if tree is None else tree
        slots, self.used, self.fresh = self.slots[:K], K, True
        self.seen = self.visible.expand(B, K, -1).index_copy(2, slots, tree.expand(B, K, K))
        span = None if fixed_shapes(self.device) else self.length + K
        return self.encode(tokens, self.seen.sum(-1) - 1, self.seen[..., :span], slots, live)

    def peek(self, candidates: Tensor, live: Tensor | None = None) -> Tensor:
        """The state (B, K, C) after each candidate (B, K). Only the `live` ones are computed."""
        self.tried = candidates if live is None else candidates.where(live, -1)
        self.peeked = self.look(candidates, live)
        return self.peeked

    def advance(self, tokens: Tensor, live: Tensor | None = None) -> None:
        """Add a token (R,) to each text. Only the `live` texts are computed."""
        tried, self.tried = None if self.tried is None else self.tried == tokens[:, None], None
        if tried is not None and (tried.any(1) if live is None else tried.any(1) | ~live).all():
            self.h.copy_(self.accept(tried.int().argmax(1)))  # the last peek has done the work
        else:
            self.h.copy_(self.add(tokens, live))
        self.logits.copy_(self.encoder.logits(self.h))

    def add(self, tokens: Tensor, live: Tensor | None) -> Tensor:
        D = self.drafts
        h = self.look(tokens.view(-1, D), None if live is None else live.view(-1, D))
        self.visible.copy_(self.seen)
        return h.flatten(0, 1)

    def accept(self, choice: Tensor) -> Tensor:
        """Of each text's candidates, the chosen one (B,) stays, in the first one's slot."""
        rows, self.used = torch.arange(len(choice), device=self.device), 1
        slots = self.store.transpose(3, 4)  # (layers, 2, B, slots, kv_heads, head_width)
        slots[:, :, :, self.length] = slots[:, :, rows, self.length + choice]
        self.visible.copy_(self.seen[:, :1])
        return self.peeked[rows, choice]

    def follow(self, node: int, h: Tensor, logits: Tensor, again: bool) -> None:
        """Go on from a node of the last tree that was looked at. Its slots are used only once."""
        self.visible.copy_(self.seen[:, node, None])
        self.h, self.logits, self.used = h, logits, 0 if again else self.used

    def note(self, tokens: list[int]) -> None:
        """After `advance`, with the same tokens: get ready for the next."""
        for window, token in zip(self.windows, tokens, strict=True):
            window.append(token)
        # A text that fills the context forgets its older half, whatever the others' lengths.
        context = self.encoder.config.context
        if any(len(window) >= context for window in self.windows):
            self.windows = [w[context // 2 :] if len(w) >= context else w for w in self.windows]
            self.read()
        else:
            self.move_on()

    def move_on(self) -> None:
        self.length += self.used
        if self.length + self.widest > self.limit:
            self.tidy()
        torch.arange(self.length, self.length + self.widest, out=self.slots)

    def append(self, tokens: Tensor) -> None:
        self.advance(tokens)
        self.note(tokens.tolist())

    def keep(self, index: Tensor, rows: list[int]) -> None:
        """Row i becomes a copy of rows[i], a draft of the same prompt. `index` is the same list."""
        self.windows = [list(self.windows[row]) for row in rows]
        self.h.copy_(self.h[index])
        self.logits.copy_(self.logits[index])
        self.copy_rows(index)

    def copy_rows(self, index: Tensor) -> None:
        self.visible.copy_(self.visible.flatten(0, 1)[index].view_as(self.visible))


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
        logits = prefixes.logits
        if forbid is not None:
            logits[:, forbid] = -torch.inf
        # One random number for each text, where Gumbel noise would take one for each token.
        cumulative = (logits / max(temperature, 1e-6)).softmax(-1).cumsum(-1)
        drawn = 1 - torch.stack([torch.rand(1, generator=g) for g in generators]).to(logits.device)
        tokens = torch.searchsorted(cumulative, drawn * cumulative[:, -1:])[:, 0]
        prefixes.append(tokens)
        yield tokens, prefixes.h.clone()


def collect(steps: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """All the tokens (B, T) and states (B, T, C) of a `sample`."""
    tokens, states = zip(*steps, strict=True)
    return torch.stack(tokens, dim=1), torch.stack(states, dim=1)
