"""Pretrained Llama and Qwen2 weights, loaded into wm.py's own encoder. Needs the `hf` extra.

A configuration that the encoder does not implement is refused by the name of its setting.
"""

import importlib.util
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanorudder.text import InputError
from wm import Config, Encoder

# For each setting that would change the computation, the values that the encoder implements.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama", "qwen2"),
    "hidden_act": ("silu", None),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "rope_type": ("default", None),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1.0, None),
    "use_sliding_window": (False, None),
    "quantization_config": (None,),
}
# Each of a block's parameters, and the checkpoint's tensors that are stacked to make it.
BLOCK_PARTS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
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


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f'{module} is missing; in the repository: pip install ".[{extra}]"')


def locate(name: str, revision: str | None = None) -> Path:
    """The folder that holds a model: `name` itself, or a download from the Hugging Face Hub."""
    if Path(name).is_dir():
        return Path(name).resolve()
    require("hf", "huggingface_hub")
    from huggingface_hub import snapshot_download

    try:
        # The configuration comes first, so that a refusal does not cost gigabytes.
        folder = snapshot_download(name, revision=revision, allow_patterns="config.json")
        read_config(Path(folder))
        files = ["tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except InputError:
        raise
    except Exception as error:  # the hub's client has no common base class for its errors
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"model '{name}' is no folder and cannot be fetched: {reason}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        raise InputError(f"{path} is not JSON") from None


def read_config(folder: Path) -> Config:
    settings = read_json(folder / "config.json")
    # Rotary settings have been stored under three sets of names.
    rope = {**(settings.get("rope_parameters") or {}), **(settings.get("rope_scaling") or {})}
    settings = {**settings, **rope, "rope_type": rope.get("type") or rope.get("rope_type")}
    for key, allowed in IMPLEMENTED.items():
        if settings.get(key) not in allowed:
            name = "rope_scaling: rope_type" if key == "rope_type" else key
            raise InputError(f"{folder}: {name} = {settings.get(key)!r} is not implemented")
    try:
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
    except KeyError as key:
        raise InputError(f"{folder / 'config.json'} lacks {key}") from None


def read_tensors(folder: Path) -> dict[str, Tensor]:
    require("hf", "safetensors")
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    index = folder / "model.safetensors.index.json"
    files = (
        set(read_json(index)["weight_map"].values()) if index.exists() else {"model.safetensors"}
    )
    try:
        return {name: t for file in files for name, t in load_file(folder / file).items()}
    except SafetensorError as error:
        raise InputError(f"{folder}: damaged weights ({error})") from None


def load_encoder(folder: Path) -> Encoder:
    with torch.device("meta"):  # no time or memory goes into weights that are about to be replaced
        encoder = Encoder(read_config(folder))
    tensors = read_tensors(folder)
    weights = {}
    for name, expected in encoder.state_dict().items():
        if name in OTHER_PARTS:
            sources = [OTHER_PARTS[name]]
        else:
            _, layer, part, kind = name.split(".")
            sources = [f"model.layers.{layer}.{source}.{kind}" for source in BLOCK_PARTS[part]]
        if missing := [source for source in sources if source not in tensors]:
            raise InputError(f"{folder}: the weights lack {missing[0]}")
        weights[name] = torch.cat([tensors.pop(source) for source in sources]).float()
        if weights[name].shape != expected.shape:
            raise InputError(f"{folder}: {sources[0]} has another shape than config.json says")
    for name, tensor in tensors.items():
        spare_copy = name == "lm_head.weight" and torch.equal(tensor.float(), weights["embedding"])
        if not spare_copy and not name.endswith("inv_freq"):
            raise InputError(f"{folder}: the encoder has no place for {name}")
    encoder.load_state_dict(weights, assign=True)
    return encoder.requires_grad_(False).eval()


class PretrainedTokenizer:
    def __init__(self, folder: Path) -> None:
        require("hf", "tokenizers")
        from tokenizers import Tokenizer

        settings = read_json(folder / "tokenizer.json") | {"padding": None, "truncation": None}
        self.inner: Any = Tokenizer.from_str(json.dumps(settings))
        # "<|endoftext|>" in a user's text is only text. tokenizers 1.0 has a new way to say so.
        if hasattr(self.inner, "compile"):
            self.inner = self.inner.compile()
            self.literal = partial(self.inner.encode, encode_special_tokens=True)
        else:
            self.inner.encode_special_tokens = True
            self.literal = partial(self.inner.encode)
        eos = read_json(folder / "config.json").get("eos_token_id")
        if eos is None:
            raise InputError(f"{folder / 'config.json'} lacks 'eos_token_id'")
        self.eos: int = eos[0] if isinstance(eos, list) else eos
        self.start: list[int] = self.inner.encode("").ids[:1]

    def encode(self, text: str) -> list[int]:
        return self.literal(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens)
