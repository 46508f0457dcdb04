"""`--match` and `--schema`: a mask of the tokens that can go on to a match, and nothing else.

Nothing hurries the text. If its room runs out, closing.py finds a way to finish it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder.limits import grammars
from nanorudder.limits.grammars import Grammar, uninterrupted
from nanorudder.limits.layer import Layer
from nanorudder.limits.spelling import spelled

CLOSING = 128  # last tokens of the room, which a forced close may take back


@dataclass(frozen=True, eq=False)
class Pattern(Layer):
    grammar: Grammar
    start: Any  # llguidance's state before the text,
    state: Any  # and after it; never advanced in place
    first: Any = None  # the state for the first token's mask, if it may begin with more than text
    safe: int = 0  # characters that a forced close will not take back

    @classmethod
    @uninterrupted()
    def begin(cls, inner: Layer, grammar: Grammar, joins: bool, healed: str = "") -> "Pattern":
        """If it `joins` a prompt, a space may come first. `healed` is written again before that."""
        text = spelled(inner)
        if joins and grammar.regex is not None:  # which may begin with a space of its own
            space = grammars.vocabulary(text.tokenizer).tokenize_bytes(b" ")
            joins = not grammars.matcher(text.tokenizer, grammar.lark()).validate_tokens(space)
        start = grammars.matcher(text.tokenizer, grammar.lark(joins))
        # At the very start of a text, some tokenizers drop a token's space.
        spaced = list(grammars.fragment(text.tokenizer, " a"))
        drops_space = not text.before and text.tokenizer.decode(spaced) == "a"
        first = None
        if healed or drops_space:
            first = grammars.matcher(text.tokenizer, grammar.lark(joins or drops_space, healed))
        return cls(inner, grammar, start, start, first)

    @cached_property
    @uninterrupted()
    def mask(self) -> Tensor:
        """All false once llguidance has failed, which ends the text."""
        state = self.first or self.state
        allowed = torch.frombuffer(bytearray(state.compute_logit_bias()), dtype=torch.uint8) > 0
        allowed = F.pad(allowed, (0, len(self.inner.mask) - len(allowed)))
        return self.inner.mask & allowed.to(self.inner.mask.device) & (not state.is_error())

    @uninterrupted()
    def after(self, token: int) -> "Pattern | None":
        inner = self.inner.after(token)
        text = spelled(self)
        if inner is None or token in text.tokenizer.ends:
            return inner and replace(self, inner=inner)
        tokens = [token]
        if self.first:  # only what it adds to the text counts
            spelling = grammars.spellings(text.tokenizer)[token]
            added = spelling[len(text.before[len(text.before) - text.shown :].encode()) :]
            added = added if text.before else added.removeprefix(b" ")
            tokens = grammars.vocabulary(text.tokenizer).tokenize_bytes(added)
        state = self.state.deep_copy()
        if state.validate_tokens(tokens) < len(tokens) and not state.is_error():
            return None
        state.consume_tokens(tokens)
        safe = len(inner.settled) if inner.room >= CLOSING else self.safe
        later = Pattern(inner, self.grammar, self.start, state, None, safe)
        return None if inner.stopped and not later.satisfied else later

    @property
    def done(self) -> bool:
        return self.inner.done or self.state.is_stopped()

    @property
    def stopped(self) -> bool:
        return self.inner.stopped or self.state.is_stopped()

    @property
    def settled(self) -> str:
        return self.text[: self.safe]

    @cached_property
    @uninterrupted()
    def matches(self) -> bool:
        """Whether the whole text matches, whatever tokens it was written in."""
        state = self.start.deep_copy()
        tokens = grammars.vocabulary(spelled(self).tokenizer).tokenize_str(self.text)
        return state.try_consume_tokens(tokens) == len(tokens) and state.is_accepting()

    @cached_property
    def satisfied(self) -> bool:
        return self.matches and not self.grammar.fault(self.text)

    @property
    def owed(self) -> float:
        """Only a draft that has ended without a match owes anything."""
        return self.written if self.done and not self.satisfied else 0
