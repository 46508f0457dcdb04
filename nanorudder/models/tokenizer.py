"""A pretrained model's tokenizer, and its chat template. What a user types is always only text."""

import json
import re
import uuid
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from bpe import Message
from console import InputError, say
from disk import read_text
from nanorudder.models.hub import read_json, require

DEFAULT_END = {"llama": 2, "mistral": 2, "gpt2": 50256}  # for a config that leaves it out
# A byte-level tokenizer names each byte by a printable character, and most bytes by their own.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTES = {chr(byte): byte for byte in PRINTABLE}
BYTES |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*PRINTABLE}))}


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
        # A base model may ship a template too. But it is not told to stop where an answer ends.
        self.chats = False
        with suppress(InputError):
            turn = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "\1"}]
            closing = self.render(turn, False).partition("\1")[2] if template else ""
            self.chats = any(
                self.special.get(name) in self.ends for name in self.special if name in closing
            )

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

    def spelling(self, token: int) -> bytes:
        """The bytes of a token, which may be part of a character."""
        name = self.inner.id_to_token(token) or ""
        if re.fullmatch("<0x..>", name):
            return bytes.fromhex(name[3:5])
        return bytes(BYTES.get(character, 0) for character in name)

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

    def render(self, messages: list[Message], prompt: bool) -> str:
        """As transformers does it, but with no thinking, which would use the tokens up."""
        options = {"add_generation_prompt": prompt, "tools": None, "documents": None}
        try:
            return self.compiled_template.render(
                messages=messages, enable_thinking=False, **options, **self.names
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the model's chat template refuses this: {error}") from None

    @cached_property
    def has_system_role(self) -> bool:
        """Also the first look at the template, and so the place for a warning about it."""
        messages = [{"role": "system", "content": "\1"}, {"role": "user", "content": "a"}]
        if self.render(messages[1:], True).rstrip().endswith("<think>"):
            say("warning: this model's template opens a thought, which will use up --tokens")
        with suppress(InputError):
            return "\1" in self.render(messages, True)
        return False

    def chat(self, messages: list[Message]) -> list[int]:
        """The tokens of a conversation, up to where the assistant starts or goes on."""
        # Markup in a message is cut in two, so that it cannot become a special token.
        cut, end = uuid.uuid4().hex, uuid.uuid4().hex
        markup = re.compile(f"(?={'|'.join(map(re.escape, self.added)) or '(?!)'})(.)", re.S)
        messages = [m | {"content": markup.sub(rf"\g<1>{cut}", m["content"])} for m in messages]
        if not self.has_system_role and messages[0]["role"] == "system":
            system, *messages = messages
            messages[0]["content"] = f"{system['content']}\n\n{messages[0]['content']}"
        if goes_on := messages[-1]["role"] == "assistant":
            messages[-1]["content"] += f"{end} "
        text, _, after = self.render(messages, not goes_on).partition(end)
        if goes_on and not after.startswith(" "):  # the template trims its messages
            text = text.rstrip()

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
        self.settings, self.template, self.chats = tokenizer.special_tokens_map, None, False
        self.end_with(
            [tokenizer.eos_token_id, model.generation_config.eos_token_id], None, "the model"
        )
