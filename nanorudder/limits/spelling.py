"""The innermost layer: it turns tokens into text, a whole character at a time."""

from dataclasses import dataclass, replace
from functools import lru_cache

from torch import Tensor

from bpe import Tokenizer, fits, rest_of_character, spellings
from nanorudder.limits.layer import Layer

HALF = "\ufffd"  # what part of a character decodes to
MOST_WAITING = 8  # tokens that may wait for the rest of a character
TAIL = 64  # last tokens that are remembered


@lru_cache(2**14)
def fragment(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """Tokens for the middle of a text. Some tokenizers put a space before a text's first word."""
    lead = tokenizer.encode("\0")
    tokens = tokenizer.encode("\0" + text)
    return tuple(tokens[len(lead) :] if tokens[: len(lead)] == lead else tokenizer.encode(text))


@lru_cache(4)
def lead_of(tokenizer: Tokenizer) -> tuple[list[int], int]:
    """Some tokens, and the length of their text."""
    lead = tokenizer.encode("a")
    return lead, len(tokenizer.decode(lead))


@lru_cache(4)
def single_bytes(tokenizer: Tokenizer) -> dict[int, int]:
    """The token of each byte."""
    return {each[0]: token for token, each in enumerate(spellings(tokenizer)) if len(each) == 1}


def in_the_middle(tokenizer: Tokenizer, tokens: tuple[int, ...]) -> str:
    """Their text after other text. Some tokenizers drop a text's first space."""
    lead, length = lead_of(tokenizer)
    return tokenizer.decode([*lead, *tokens])[length:]


@dataclass(frozen=True, eq=False)
class Spelled(Layer):
    """Wraps a runs.Limit."""

    tokenizer: Tokenizer
    before: str  # the text that this one continues
    least: float = 0  # tokens that have to come before an end token
    barred: Tensor | None = None  # (V,) true for tokens that may never come
    text: str = ""
    written: int = 0
    tail: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()  # the tokens of an unfinished character
    shown: int = 0  # how much of their text, and the next token's, is in `text` or `before` already

    @property
    def mask(self) -> Tensor:
        mask = replace(self.inner, may_end=self.written >= self.least).mask
        return mask if self.barred is None else mask & ~self.barred

    def wanted(self) -> dict[int, float]:
        return {}

    def ended(self) -> "Spelled":
        return replace(self, inner=replace(self.inner, over=True))

    def rest_of_character(self) -> tuple[int, ...]:
        """Some tokens that would finish the last character, if it is not whole."""
        rest = rest_of_character(self.inner.begun) or b""
        return tuple(single_bytes(self.tokenizer)[byte] for byte in rest)

    def after(self, token: int) -> "Spelled | None":
        if not fits(self.inner.begun, spellings(self.tokenizer)[token], self.room):
            return None
        inner = self.inner.after(token)
        if inner.over:
            return replace(self, inner=inner)
        tokens = (*self.waiting, token)
        if self.before or self.written > len(self.waiting):
            decoded = in_the_middle(self.tokenizer, tokens)
        else:
            decoded = self.tokenizer.decode(list(tokens))
        whole = decoded.rstrip(HALF)
        unfinished = whole != decoded and len(tokens) < MOST_WAITING
        return replace(
            self,
            inner=inner,
            text=self.text + whole[self.shown :],
            written=self.written + 1,
            tail=(*self.tail[-TAIL:], token),
            waiting=tokens if unfinished else (),
            shown=len(whole) if unfinished else 0,
        )

    @property
    def settled(self) -> str:
        return self.text

    @property
    def stopped(self) -> bool:
        return self.inner.over

    @property
    def satisfied(self) -> bool:
        return True

    @property
    def owed(self) -> float:
        return 0

    def objection(self, piece: str) -> str:
        return ""

    def roomy(self) -> "Spelled":
        return replace(self, inner=replace(self.inner, room=10**6))

    def healing(self, length: int) -> "Spelled":
        return replace(self, shown=length)


def spelled(limit: Layer) -> Spelled:
    return limit if isinstance(limit, Spelled) else spelled(limit.inner)
