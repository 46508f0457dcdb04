"""A pretrained model's tokenizer, and its chat template. What a user types is always only text."""

import json
import re
import uuid
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from nanorudder.hub import read_json, require
from nanorudder.text import InputError, read_text

DEFAULT_END = {"llama": 2, "mistral": 2, "gpt2": 50256}  # for a config that leaves it out


class PretrainedTokenizer:
    def __init__(self, folder: Path) -> None:
        self.load(read_json(folder / "tokenizer.json"), folder / "tokenizer.json")
        config = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json", optional=True)
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        template = self.settings.get("chat_template")
        if (folder / "chat_template.jinja").exists():
            template = read_text(folder / "chat_template.jinja")
        if isinstance(template, list):  # several, by name
            template = {each["name"]: each["template"] for each in template}.get("default")
        self.template: str | None = template
        named = self.special.get(self.names.get("eos_token", ""))
        default = (
            None if "eos_token_id" in config else DEFAULT_END.get(config.get("model_type", ""))
        )
        ends = [config.get("eos_token_id", default), generation.get("eos_token_id")]
        self.end_with([*ends, named] if template else ends, named, folder)

    def load(self, settings: dict[str, Any], name: object) -> None:
        require("hf", "tokenizers")
        from tokenizers import Tokenizer

        source = json.dumps(settings | {"padding": None, "truncation": None})
        try:
            self.inner: Any = Tokenizer.from_str(source)
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{name} is no tokenizer: {error}") from None
        # Two ways to encode: "<|endoftext|>" is markup in a template, and text anywhere else.
        if hasattr(self.inner, "compile"):  # tokenizers 1.0
            self.inner = self.inner.compile()
            self.literal = partial(self.inner.encode, encode_special_tokens=True)
        else:
            literal = Tokenizer.from_str(source)
            literal.encode_special_tokens = True
            self.literal = partial(literal.encode)
        added = settings.get("added_tokens") or []
        self.added = [token["content"] for token in added if token["content"].strip()]
        self.special = {token["content"]: token["id"] for token in added if token["special"]}
        self.size: int = max(self.inner.get_vocab().values()) + 1
        bare, framed = self.encode("a"), self.inner.encode("a").ids
        self.start: list[int] = framed[: framed.index(bare[0])]

    def end_with(self, ends: list[Any], otherwise: int | None, name: object) -> None:
        """Each item is a token, a list of them, or None."""
        tokens = [token for end in ends for token in (end if isinstance(end, list) else [end])]
        known = [token for token in dict.fromkeys(tokens) if token in range(self.size)]
        self.ends: list[int] = known or ([] if otherwise is None else [otherwise])
        if not self.ends:
            raise InputError(f"{name}: no 'eos_token_id' says what ends a text")
        self.eos = self.ends[0]
        self.markup = [token for token in self.special.values() if token not in self.ends]

    def encode(self, text: str) -> list[int]:
        return self.literal(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens)

    @cached_property
    def names(self) -> dict[str, str]:
        """bos_token, eos_token and their kin, which templates refer to."""
        named = {k: v for k, v in self.settings.items() if k.endswith("_token")}
        named = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
        return {name: token for name, token in named.items() if isinstance(token, str)}

    @cached_property
    def compiled_template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # which comes with torch

        def refuse(message: str) -> NoReturn:
            raise InputError(message)

        options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True}
        sandbox = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"], **options)
        sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        # transformers' own tag, which only marks the answers for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation", r"\1with", self.template or "")
        return sandbox.from_string(source)

    def chat(self, message: str, system: str | None) -> list[int]:
        """The tokens of a user's message, up to where the answer starts."""
        # Markup that the user typed is cut in two, so that it cannot become a special token.
        cut, markup = uuid.uuid4().hex, "|".join(map(re.escape, self.added)) or "(?!)"
        messages = [
            {"role": role, "content": re.sub(f"(?={markup})(.)", rf"\g<1>{cut}", text, flags=re.S)}
            for role, text in (("system", system), ("user", message))
            if text is not None
        ]
        try:
            text = self.compiled_template.render(
                messages=messages, add_generation_prompt=True, **self.names
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the model's chat template refuses this: {error}") from None

        def encode(part: str) -> list[int]:  # the template writes the start token itself
            return self.inner.encode(part, add_special_tokens=False).ids

        first, *rest = text.split(cut)
        skip = len(encode("\0"))  # some tokenizers put a space before a text's first word
        return encode(first) + [token for part in rest for token in encode("\0" + part)[skip:]]


class BorrowedTokenizer(PretrainedTokenizer):
    """From a tokenizer and a model that the caller has loaded in transformers."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("the tokenizer must be a fast one, with a tokenizer.json")
        self.load(json.loads(tokenizer.backend_tokenizer.to_str()), "the tokenizer")
        self.settings, self.template = tokenizer.special_tokens_map, None
        self.end_with(
            [tokenizer.eos_token_id, model.generation_config.eos_token_id], None, "the model"
        )
