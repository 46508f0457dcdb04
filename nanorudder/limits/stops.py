"""Stop strings: the text ends just before the first of them."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from nanorudder.limits.layer import Layer
from nanorudder.limits.words import overlap


@dataclass(frozen=True, eq=False)
class Stops(Layer):
    stops: tuple[str, ...]
    least: int = 0  # tokens before which a stop string is ordinary text
    cut: int | None = None  # where the one that came begins
    starts: tuple[int, ...] = ()  # where each token's text begins

    def first_stop(self, text: str) -> int | None:
        """Where one begins that ends in what `text` adds to this one's."""
        if self.written < self.least:
            return None
        known = len(self.text)
        found = (text.find(stop, max(0, known - len(stop) + 1)) for stop in self.stops)
        return min((index for index in found if index >= 0), default=None)

    def after(self, token: int) -> "Stops | None":
        inner = self.inner.after(token)
        starts = (*self.starts, len(self.text))
        return inner and replace(self, inner=inner, cut=self.first_stop(inner.text), starts=starts)

    @property
    def done(self) -> bool:
        return self.cut is not None or self.inner.done

    @property
    def stopped(self) -> bool:
        return self.cut is not None or self.inner.stopped

    @property
    def text(self) -> str:
        return self.inner.text[: self.cut]

    @property
    def settled(self) -> str:
        held = 0 if self.done else max(overlap(self.text, stop) for stop in self.stops)
        return self.text[: len(self.text) - held]

    @property
    def settled_tokens(self) -> int:
        """How many tokens have put more than a space into the settled text."""
        return bisect_left(self.starts, len(self.settled.rstrip(" ")))

    def objection(self, piece: str) -> str:
        stops = self.first_stop(self.text + piece) is not None
        return "a --stop" if stops else self.inner.objection(piece)
