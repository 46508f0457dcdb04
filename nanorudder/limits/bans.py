"""Bans: no prefix of the text may match a regular expression, alone or across its prompt."""

import codecs
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from nanorudder.limits.automaton import Bans, Place
from nanorudder.limits.layer import Layer
from nanorudder.limits.spelling import HALF, spelled

compiled = lru_cache(4)(Bans)


def could_become(spelling: bytes, wanted: str) -> list[str]:
    """Some of the characters that the last bytes can still become, and all that are `wanted`."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(spelling)
    start = decoder.getstate()[0]
    if not start:
        return [HALF]
    left = 2 + (start[0] >= 0xE0) + (start[0] >= 0xF0) - len(start)
    found = [start + bytes([byte]) + b"\x80" * (left - 1) for byte in range(0x80, 0xC0)]
    found += [character.encode() for character in wanted if character.encode().startswith(start)]
    return [character for each in found if (character := each.decode(errors="ignore"))]


@dataclass(frozen=True, eq=False)
class Ban(Layer):
    automaton: Bans
    before: str  # the prompt
    join: Place  # where the automaton is after the prompt,
    place: Place  # and after the text
    characters: str  # that the bans or the requirements name, and so may be the only way on

    @classmethod
    def begin(cls, inner: Layer, bans: tuple, required: str = "") -> "Ban":
        automaton = compiled(bans)
        before = spelled(inner).before
        join = automaton.begin(before, inner.room)
        return cls(inner, automaton, before, join, join, f"{required}{bans}")

    def after(self, token: int) -> "Ban | None":
        inner = self.inner.after(token)
        if inner is None:
            return None
        place: Place | None = self.place
        if inner.stopped and inner.text:  # a stop string may have ended it earlier than it did
            place = self.automaton.after(self.join, self.before, "", inner.text)
        elif piece := inner.text[len(self.text) :]:
            place = self.automaton.after(self.place, self.before, self.text, piece)
        later = place and replace(self, inner=inner, place=place)
        return later if later and (later.stopped or later.can_go_on()) else None

    def can_go_on(self) -> bool:
        """False in the middle of a character, if the bans forbid whatever it could become."""
        text = spelled(self)
        if not text.waiting:
            return True
        spelling = b"".join(map(text.tokenizer.spelling, text.waiting))
        return any(map(self.allows, could_become(spelling, self.characters)))

    def allows(self, piece: str) -> bool:
        return self.automaton.after(self.place, self.before, self.text, piece) is not None

    def objection(self, piece: str) -> str:
        return self.inner.objection(piece) if self.allows(piece) else "a --ban"

    @cached_property
    def too_slow(self) -> str:
        """Why the next token could not be checked in time, if so. The text then ends here."""
        return self.automaton.too_slow(self.before + self.text) if self.automaton.searched else ""

    @property
    def done(self) -> bool:
        return self.inner.done or bool(self.too_slow)
