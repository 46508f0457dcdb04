"""`--match` and `--schema`: text that has to match. llguidance says which tokens may come next."""

import json
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nanorudder.bpe import BPE, Tokenizer
from nanorudder.hub import require
from nanorudder.text import InputError, tidy_prompt

# One space after a comma or a colon, and no other, so that white space cannot use the tokens up.
LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
CLOSERS = dict.fromkeys('"}],.\n' + string.punctuation + string.printable)  # in the order tried
LONGEST = 400  # characters of a way to finish


def rule(match: Any, schema: Any) -> str:
    """A regular expression or a JSON schema as a rule of llguidance's grammars, once checked."""
    require("match", "llguidance")
    import llguidance

    if isinstance(match, str) and schema is None:
        body = f"/{llguidance.regex_to_lark(tidy_prompt(match), use_ascii='')}/"
    elif isinstance(schema, dict) and match is None:
        try:
            body = "%json " + json.dumps(schema | {"x-guidance": LAYOUT}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"--schema is not JSON: {error}") from None
    else:
        raise InputError("give either --match, a string, or --schema, a JSON object")
    _, faults = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {body}")
    if faults:  # a warning means that it would pass over a part of the schema
        reason = " ".join(line for line in faults[0].split("\n") if " | " not in line)
        raise InputError(f"--{'schema' if match is None else 'match'}: {' '.join(reason.split())}")
    return body


@lru_cache(4)
def vocabulary(tokenizer: Any) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    if not isinstance(tokenizer, BPE):
        return LLTokenizer(tokenizer.source, eos_token=tokenizer.ends)
    parts: dict[str, Any] = {"tokens": tokenizer.pieces, "special_token_ids": tokenizer.ends}
    described = type("Described", (SimpleNamespace,), {"__call__": staticmethod(tokenizer.encode)})
    return LLTokenizer(
        TokenizerWrapper(described(eos_token_id=tokenizer.eos, bos_token_id=None, **parts))
    )


@dataclass(frozen=True)
class Matcher:
    """How far a text has come in its pattern."""

    tokenizer: Tokenizer
    body: str
    state: Any

    @classmethod
    def begin(cls, tokenizer: Tokenizer, body: str, healed: str = "") -> "Matcher":
        """`healed` is the end of the prompt, which the first token writes again."""
        from llguidance import LLMatcher

        grammar = f"start: {json.dumps(healed) * bool(healed)} body\nbody: {body}"
        state = LLMatcher(vocabulary(tokenizer), grammar, log_level=0)
        state.compute_bitmask()  # some faults show only now
        if state.is_error():
            raise InputError(f"the pattern cannot be followed: {state.get_error().splitlines()[0]}")
        return cls(tokenizer, body, state)

    @property
    def accepting(self) -> bool:
        return self.state.is_accepting()

    @property
    def stopped(self) -> bool:
        return self.state.is_stopped()

    def accepts(self, text: str) -> bool:
        """Whether a whole text matches, whatever tokens it was written in."""
        state = self.begin(self.tokenizer, self.body).state
        tokens = vocabulary(self.tokenizer).tokenize_str(text)
        return state.consume_tokens(tokens) and state.is_accepting()

    def mask(self) -> Tensor:
        """True for each token that may come next."""
        return torch.frombuffer(bytearray(self.state.compute_logit_bias()), dtype=torch.uint8) > 0

    def after(self, token: int) -> "Matcher | None":
        state = self.state.deep_copy()
        return replace(self, state=state) if state.consume_token(token) else None

    def ways_to_finish(self) -> Iterator[str]:
        """Close whatever can be closed. If that goes in circles, take the least used character."""
        tokenize = vocabulary(self.tokenizer).tokenize_bytes
        for boredom in (0, 1):
            state, way, used = self.state.deep_copy(), b"", Counter[str]()
            while not state.is_accepting() and len(way) < LONGEST and not state.is_error():
                if not (more := state.compute_ff_bytes()):
                    order = sorted(CLOSERS, key=used.__getitem__) if used else CLOSERS
                    fits = (c for c in order if state.validate_tokens(tokenize(c.encode())))
                    if not (character := next(fits, "")):
                        break
                    more, used[character] = character.encode(), used[character] + boredom
                state.consume_tokens(tokenize(more))
                way += more
            if state.is_accepting():
                yield way.decode(errors="ignore")
