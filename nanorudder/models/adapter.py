"""Any causal model that transformers can run, in the place of wm.py's encoder.

Its cache is transformers' own, in which every draft and every candidate has a whole row.
"""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from console import InputError, check_memory, seeded
from nanorudder.speed.cache import CachedPrefixes
from wm import Config, WorldModel


class BorrowedPrefixes(CachedPrefixes):
    """`visible` (R, T) is the attention mask, and `past` the cache."""

    def forward(self, tokens: Tensor, mask: Tensor, past: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.size(1) :]
        adapter: Any = self.model.encoder
        positions = positions.clamp(max=adapter.config.context - 1)  # a text that is done runs on
        options = {"attention_mask": mask, "position_ids": positions, adapter.cache_name: past}
        output = adapter.model.base_model(tokens, use_cache=True, **options)
        return output[0].float(), output[adapter.cache_name]

    def read(self) -> None:
        distinct: dict[tuple, int] = {}
        rows = [distinct.setdefault(tuple(window), len(distinct)) for window in self.windows]
        length = max(map(len, distinct))
        padded = [(-1,) * (length - len(window)) + window for window in distinct]
        tokens = torch.tensor(padded, device=self.device)
        index = torch.tensor(rows, device=self.device)
        self.visible = (tokens >= 0).long()
        h, self.past = self.forward(tokens.clamp(min=0), self.visible, None)
        self.h = h[index, -1]
        self.logits = self.model.logits(self.h)
        self.copy_rows(index)

    def peek(self, candidates: Tensor) -> Tensor:
        index = torch.arange(candidates.numel(), device=self.device) // candidates.size(1)
        past = copy.deepcopy(self.past)
        past.reorder_cache(index)
        mask = F.pad(self.visible[index], (0, 1), value=1)
        h, _ = self.forward(candidates.reshape(-1, 1), mask, past)
        return h.view(*candidates.shape, -1)

    def add(self, tokens: Tensor, live: Tensor) -> Tensor:
        self.visible = F.pad(self.visible, (0, 1), value=1)
        h, self.past = self.forward(tokens[:, None], self.visible, self.past)
        return h[:, 0]

    def copy_rows(self, index: Tensor) -> None:
        self.past.reorder_cache(index)
        self.visible = self.visible[index]


class Adapter(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, settings = model, model.config.get_text_config()
        vocab, width = self.token_head.shape
        if self.embedding.is_meta or self.token_head.is_meta:
            raise InputError("device_map has offloaded the model's embeddings or its token head")
        if self.embedding.size(1) != width:
            raise InputError("the model's embeddings and its token head differ in width")
        context = getattr(settings, "max_position_embeddings", None) or 2048
        if "longrope" in str(getattr(settings, "rope_parameters", "")):  # its cache goes stale
            context = settings.rope_parameters["original_max_position_embeddings"]
        self.config = Config(vocab, width, 0, 0, 0, 0, 0, context)  # the blocks are transformers'
        arguments = inspect.signature(model.base_model.forward).parameters
        self.cache_name = "cache" if "cache" in arguments else "past_key_values"  # it was renamed
        # What the families do to their logits, after the token head.
        self.cap = getattr(settings, "final_logit_softcapping", None)
        scales = [getattr(settings, name, None) or 1 for name in ("logit_scale", "logits_scaling")]
        self.scale = scales[0] / scales[1]

    @property
    def embedding(self) -> Tensor:
        return self.model.get_input_embeddings().weight.detach()

    @property
    def token_head(self) -> Tensor:
        return self.model.get_output_embeddings().weight.detach()

    def logits(self, h: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        logits = head(h.to(self.token_head.dtype)).float() * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def forward(self, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(tokens)
        return self.model.base_model(tokens, attention_mask=mask, use_cache=False)[0].float()

    @torch.no_grad()
    def check(self) -> None:
        """Refuse a model that would silently write something else here than in transformers."""
        name = type(self.model).__name__
        with seeded(0):
            model = WorldModel(self, hidden=1)  # type: ignore[arg-type]
        tokens = torch.arange(8, 16, device=self.embedding.device).view(4, 2)
        try:  # two drafts of two prompts, which are padded, extended and reordered as in a search
            steps = BorrowedPrefixes(model, [[1, 2, 3, 4, 5], [6, 7]], drafts=2)
            steps.append(tokens[:, 0].tolist())
            steps.keep([1, 0, 3, 3])
            steps.peek(tokens)
            steps.append(tokens[:, 1].tolist())
            full = torch.cat([self.model(tokens.new([w])).logits[:, -1] for w in steps.windows])
        except Exception as error:  # of many kinds
            raise InputError(f"{name} is not supported: it fails with {error!r:.100}") from error
        share = 0.01 if self.token_head.itemsize >= 4 else 0.3  # of how much the four texts differ
        if not (steps.logits - full).std(-1).mean() <= share * full.std(0).mean():
            raise InputError(f"{name} is not supported: its steps differ from a full pass")


def load_adapter(folder: Path, dtype: torch.dtype, device: str) -> Adapter:
    import transformers

    stored = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    check_memory(stored, str(folder), device)
    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # of many kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers cannot load {folder} as a causal model: {reason}") from None
    if found["missing_keys"]:
        raise InputError(f"{folder}: the weights lack {min(found['missing_keys'])}")
    adapter = Adapter(model.to(device)).requires_grad_(False).eval()
    adapter.check()
    return adapter
