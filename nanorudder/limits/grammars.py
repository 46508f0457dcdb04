"""`--match` and `--schema` as grammars of llguidance's."""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import console
import disk
from bpe import Tokenizer, spellings
from console import InputError
from nanorudder.limits import schemas
from nanorudder.limits.spelling import fragment
from nanorudder.models.hub import require

# One space after a comma or a colon, and no other, so that white space cannot use the tokens up.
LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
WRAPPERS = ("json_schema", "schema", "function", "parameters", "input_schema")  # of chat APIs
NOTES = {"title", "description", "$schema", "$id", "$comment", "default", "examples"}


@dataclass(frozen=True, eq=False)
class Grammar:
    regex: str | None = None
    schema: dict[str, Any] | None = None

    def lark(self, space: bool = False, start: str = "") -> str:
        """After the text `start`, and then after one space if that is allowed."""
        import llguidance

        lead = json.dumps(start) if start else ""
        if self.regex is not None:
            body = f"/{llguidance.regex_to_lark(self.regex, use_ascii='')}/"
            return f"start: {lead} BODY\nBODY: {'/ ?/ ' if space else ''}{body}"
        body = json.dumps((self.schema or {}) | {"x-guidance": LAYOUT}, allow_nan=False)
        return f'start: {lead} {"SPACE?" if space else ""} body\nSPACE: " "\nbody: %json {body}'

    @cached_property
    def validator(self) -> Any:
        return schemas.validator_of(self.schema or {})

    def fault(self, text: str) -> str:
        """Why a text that the grammar accepts is wrong all the same, as a date may be."""
        return "" if self.schema is None else schemas.fault_in(text, self.validator)


def values_under(value: Any, keys: tuple[str, ...], inside: bool = False) -> Iterator[Any]:
    """The strings and numbers that stand anywhere below one of these keys."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from values_under(child, keys, inside or key in keys)
    elif isinstance(value, list):
        for child in value:
            yield from values_under(child, keys, inside)
    elif inside:
        yield value


def unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema itself. Unknown keys mean nothing, so a wrapper would let any JSON through."""
    from jsonschema import Draft202012Validator

    keywords = schema.keys() & Draft202012Validator.VALIDATORS.keys()
    if schema.get("type") in ("json_schema", "function"):
        keywords.remove("type")
    if keywords or schema.keys() <= NOTES:
        return schema
    for key in WRAPPERS:
        if isinstance(schema.get(key), dict):
            return unwrapped(schema[key])
    keys = ", ".join(map(repr, list(schema)[:8]))
    raise InputError(f"--schema would allow any JSON: none of its keys is a keyword ({keys})")


def reason(fault: str) -> str:
    """llguidance's message on one line, less its listings and its advice on its own options."""
    lines = [line for line in fault.split("<state>")[0].split("\n") if " | " not in line]
    text = " ".join(" ".join(lines).split())
    advice = r"[;,.]? ?\(?\b(?:set|use|try|consider|enable|avoid)\b[^;]*?(?:_|guidance|[Ll]imits).*"
    return re.sub(advice, "", text)[:300]


def grammar_of(match: Any, schema: Any) -> Grammar:
    require("match", "llguidance", "jsonschema")
    import llguidance

    if isinstance(match, str) and schema is None:
        grammar = Grammar(regex=disk.composed(match))
    elif isinstance(schema, dict) and match is None:
        grammar = Grammar(schema=unwrapped(schema))
    else:
        raise InputError("give either --match, a string, or --schema, a JSON object")
    try:
        source = grammar.lark()
    except (TypeError, ValueError) as error:
        raise InputError(f"--schema is not JSON: {error}") from None
    _, faults = llguidance.LLMatcher.validate_grammar_with_warnings(source)
    if faults:  # a warning means that it would pass over a part of the schema
        raise InputError(f"--{'schema' if match is None else 'match'}: {reason(faults[0])}")
    schemas.check_dialect(grammar.schema or {})
    return grammar


class Described:
    """A tokenizer as llguidance wants it: each token's bytes, and a way to encode."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.eos_token_id = tokenizer.eos
        self.bos_token_id = None
        self.special_token_ids = tokenizer.ends + tokenizer.markup
        self.tokens = spellings(tokenizer)

    def __call__(self, spelling: bytes) -> list[int]:
        return list(fragment(self.tokenizer, spelling.decode()))


@lru_cache(4)
def vocabulary(tokenizer: Tokenizer) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(Described(tokenizer)), eos_token=tokenizer.ends)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits. llguidance calls back into Python, and panics on an exception there."""
    noted: list[int] = []
    with console.on_interrupts(lambda kind, _: noted.append(kind)):
        yield
    if noted:
        signal.raise_signal(noted[0])


@uninterrupted()
def matcher(tokenizer: Tokenizer, source: str) -> Any:
    from llguidance import LLMatcher

    state = LLMatcher(vocabulary(tokenizer), source, log_level=0)
    state.compute_bitmask()  # some faults show only now
    if state.is_error():
        raise InputError(f"the pattern cannot be followed: {reason(state.get_error())}")
    return state
