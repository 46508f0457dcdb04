"""Other people's weights: finding them, and loading them into wm.py's own encoder.

Llama, Mistral, Qwen2 and Qwen3 need only the `hf` extra. Every other causal model, and any setting
that the encoder does not implement, goes to transformers through adapter.py.
"""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from console import InputError, check_memory
from nanorudder.models.adapter import Adapter, load_adapter
from nanorudder.models.hub import read_json, require, weight_files
from nanorudder.speed import packing
from wm import Block, Config, Encoder

# What transformers takes for a key that config.json leaves out.
LLAMA = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "rms_norm_eps": 1e-6}
LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048}
QWEN = LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
QWEN |= {"max_position_embeddings": 32768}
MISTRAL = LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096}
MISTRAL |= {"max_position_embeddings": 131072}
DEFAULTS = {"llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN, "qwen3": QWEN | {"head_dim": 128}}
# For each setting that would change the computation, the values that the encoder implements.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": tuple(DEFAULTS),
    "hidden_act": ("silu", None),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "rope_type": ("default", "llama3", None),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1.0, None),
    "use_sliding_window": (False, None),
    "quantization_config": (None,),
}
# Each of a block's parameters, and the checkpoint's tensors that are stacked to make it.
BLOCK_PARTS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "qk_norm": ["self_attn.q_norm", "self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
OTHER_PARTS = {
    "embedding": "model.embed_tokens.weight",
    "unembedding": "lm_head.weight",
    "norm.weight": "model.norm.weight",
}


class NotImplementedHere(InputError):
    """A setting that wm.py's encoder lacks."""


class QueryKeyNorm(nn.Module):
    """Qwen3 normalises each head's query and key, with one gain for each kind."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.weight = config, nn.Parameter(torch.empty(2 * config.head_width))

    def forward(self, qk: Tensor) -> Tensor:
        q, k = self.weight.view(2, -1)
        gains = torch.cat((q.expand(self.config.heads, -1), k.expand(self.config.kv_heads, -1)))
        return F.rms_norm(qk, qk.shape[-1:], eps=self.config.norm_eps) * gains


class Qwen3Block(Block):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qk_norm = QueryKeyNorm(config)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        qk, v = super().project(x)
        return self.qk_norm(qk), v


def read_settings(folder: Path) -> dict[str, Any]:
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds a LoRA adapter; merge it first: PEFT's merge_and_unload")
    settings = read_json(folder / "config.json")
    settings = DEFAULTS.get(str(settings.get("model_type")), {}) | settings
    # Rotary settings have been stored under three sets of names.
    rope = {**(settings.get("rope_parameters") or {}), **(settings.get("rope_scaling") or {})}
    settings = {**settings, **rope, "rope_type": rope.get("type") or rope.get("rope_type")}
    for key, allowed in IMPLEMENTED.items():
        if settings.get(key) not in allowed:
            name = "rope_scaling: rope_type" if key == "rope_type" else key
            raise NotImplementedHere(f"{folder}: {name} = {settings.get(key)!r} is not implemented")
    if settings["model_type"] == "mistral" and (window := settings["sliding_window"]):
        # While a text is shorter than the window, the window changes nothing.
        if window < min(2048, settings["max_position_embeddings"]):
            raise NotImplementedHere(f"{folder}: sliding_window = {window} is not implemented")
        settings["max_position_embeddings"] = min(window, settings["max_position_embeddings"])
    return settings


def read_config(folder: Path) -> Config:
    settings = read_settings(folder)
    heads = settings["num_attention_heads"]
    return Config(
        vocab=settings["vocab_size"],
        width=settings["hidden_size"],
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_width=settings.get("head_dim") or settings["hidden_size"] // heads,
        hidden=settings["intermediate_size"],
        context=settings["max_position_embeddings"],
        rope_theta=settings.get("rope_theta", 10000.0),
        norm_eps=settings["rms_norm_eps"],
        qkv_bias=settings["model_type"] == "qwen2",
        tied=settings.get("tie_word_embeddings", False),
    )


def stretched(frequencies: Tensor, settings: dict[str, Any]) -> Tensor:
    """Llama 3 slows the rotary channels that turned only a few times in its first context."""
    first = settings.get("original_max_position_embeddings", settings["max_position_embeddings"])
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = ((first * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    return (frequencies / settings["factor"]).lerp(frequencies, kept)


def load_encoder(
    folder: str | Path, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> Encoder:
    """Tensor by tensor, each cast before it is moved, so that no second copy is ever held."""
    folder = Path(folder)
    settings, config = read_settings(folder), read_config(folder)
    with torch.device("meta"):  # no time or memory goes into weights that are about to be replaced
        encoder = Encoder(config)
        if settings["model_type"] == "qwen3":
            encoder.blocks = nn.ModuleList(Qwen3Block(config) for _ in encoder.blocks)
    if settings["rope_type"] == "llama3":
        encoder.frequencies = stretched(encoder.frequencies, settings)
    size = sum(weight.numel() for weight in encoder.parameters())
    check_memory(size * dtype.itemsize, str(folder), device)
    files, weights = weight_files(folder), {}
    prefix = "model." if "norm.weight" in files else ""  # which a save without the head leaves out
    for name, expected in encoder.state_dict().items():
        if name in OTHER_PARTS:
            sources = [OTHER_PARTS[name]]
        else:
            _, layer, part, kind = name.split(".")
            sources = [f"model.layers.{layer}.{source}.{kind}" for source in BLOCK_PARTS[part]]
        sources = [source.removeprefix(prefix) for source in sources]
        if name == "embedding" and config.tied and sources[0] not in files:
            sources = ["lm_head.weight"]  # tied weights are stored once, under either name
        if missing := [source for source in sources if source not in files]:
            raise InputError(f"{folder}: the weights lack {missing[0]}")
        parts = [files.pop(source).get_tensor(source) for source in sources]
        same_width = all(part.shape[1:] == expected.shape[1:] for part in parts)
        if not same_width or sum(map(len, parts)) != len(expected):
            raise InputError(f"{folder}: {sources[0]} has another shape than config.json says")
        weights[name] = torch.cat(parts).to(dtype).to(device)
    for name, file in files.items():
        spare = name == "lm_head.weight" and file.get_tensor(name).to(dtype).equal(
            weights["embedding"].cpu()
        )
        if not spare and not name.endswith("inv_freq"):
            raise InputError(f"{folder}: the encoder has no place for {name}")
    encoder.load_state_dict(weights, assign=True)
    return encoder.requires_grad_(False).eval()


def open_encoder(folder: Path, dtype: torch.dtype, device: str) -> Any:
    """Our own encoder where it can hold the model, and otherwise transformers' in an adapter."""
    try:
        return load_encoder(folder, dtype, device)
    except NotImplementedHere as reason:
        require("transformers", "transformers", because=f"{reason} here, so ")
        return load_adapter(folder, dtype, device)


def speed_up(encoder: Any) -> None:
    if not isinstance(encoder, Adapter):
        packing.pack_encoder(encoder)
