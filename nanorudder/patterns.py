"""`--match` and `--schema`: text that has to match. llguidance says which tokens may come next."""

import json
import string
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from nanorudder.bpe import Tokenizer, fragment, pieces_of
from nanorudder.hub import require
from nanorudder.text import InputError, tidy_prompt

# One space after a comma or a colon, and no other, so that white space cannot use the tokens up.
LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
CLOSERS = dict.fromkeys('"a}],.\n ' + string.printable)  # in the order tried
LONGEST = 100  # steps of a way to finish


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


class Described:
    """A tokenizer as llguidance wants it: each token's bytes, and a way to encode."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, tokenizer.eos, None
        self.special_token_ids = tokenizer.ends + tokenizer.markup
        self.tokens = [
            tokenizer.spelling(token) if "\ufffd" in piece else piece.encode()
            for token, piece in enumerate(pieces_of(tokenizer))
        ]

    def __call__(self, spelled: bytes) -> list[int]:
        return fragment(self.tokenizer, spelled.decode())


@lru_cache(4)
def vocabulary(tokenizer: Tokenizer) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(Described(tokenizer)), eos_token=tokenizer.ends)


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

    def way_to_finish(self) -> list[str]:
        """A short text that completes the match, if one is found: forced text, and closers.

        The best character leads where the way has not been, as told by the tokens allowed there.
        The worst leaves it where it is.
        """
        tokenize = vocabulary(self.tokenizer).tokenize_bytes
        state, way, seen = self.state, b"", []
        while not state.is_accepting():
            seen.append(state.compute_bitmask())
            forced = state.compute_ff_bytes()
            options: dict[int, tuple[Any, bytes]] = {}
            for more in [forced] if forced else map(str.encode, CLOSERS):
                if 0 not in options and state.validate_tokens(x := tokenize(more)) == len(x):
                    (trial := state.deep_copy()).consume_tokens(x)
                    mask = trial.compute_bitmask()
                    options.setdefault((mask in seen) + (mask == seen[-1]), (trial, way + more))
            if not options or len(seen) > LONGEST:
                return []
            state, way = options[min(options)]
        return [way.decode(errors="ignore")]
