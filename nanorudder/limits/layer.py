"""What the package's limits have in common: each wraps another, and adds one job to it.

    Required or Pattern (Ban (Stops (Spelled (runs.Limit))))

A token is allowed if every layer allows it. Whatever a layer does not define is its inner one's.
"""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

Kind = TypeVar("Kind", bound="Layer")


@dataclass(frozen=True, eq=False)
class Layer:
    inner: Any

    # What the search reads.

    @property
    def done(self) -> bool:
        return self.inner.done

    @property
    def mask(self) -> Tensor:
        return self.inner.mask

    def wanted(self) -> dict[int, float]:
        """Tokens that it needs, each with a bonus for its log-probability."""
        return self.inner.wanted()

    def after(self, token: int) -> "Layer | None":
        """The limit after one more token, or None if that token would break it."""
        inner = self.inner.after(token)
        return inner and replace(self, inner=inner)

    def ended(self) -> "Layer":
        """The limit of a text that goes no further."""
        return replace(self, inner=self.inner.ended())

    # What the package reads besides.

    @property
    def room(self) -> int:
        """The tokens that are left."""
        return self.inner.room

    @property
    def written(self) -> int:
        """The tokens that have come."""
        return self.inner.written

    @property
    def text(self) -> str:
        return self.inner.text

    @property
    def settled(self) -> str:
        """The part of the text that no later token can take back, which is safe to stream."""
        return self.inner.settled

    @property
    def stopped(self) -> bool:
        """Whether the text has come to an end, as opposed to running out of room."""
        return self.inner.stopped

    @property
    def satisfied(self) -> bool:
        return self.inner.satisfied

    @property
    def owed(self) -> float:
        """How many tokens it still needs to be satisfied; more, if they are overdue."""
        return self.inner.owed

    def objection(self, piece: str) -> str:
        """What would rule out this much more text, such as "a --ban"; or nothing."""
        return self.inner.objection(piece)

    def roomy(self) -> "Layer":
        """The same with no shortage of tokens."""
        return replace(self, inner=self.inner.roomy())

    def healing(self, length: int) -> "Layer":
        """The same, if the first token writes so many of the prompt's last characters again."""
        return replace(self, inner=self.inner.healing(length))


def find(limit: Any, kind: type[Kind]) -> Kind | None:
    """The layer of this kind, if the limit has one."""
    while isinstance(limit, Layer) and not isinstance(limit, kind):
        limit = limit.inner
    return limit if isinstance(limit, kind) else None


def after_all(limit: Layer, tokens: tuple[int, ...] | list[int]) -> Layer | None:
    """The limit after several tokens, or None if they break it or do not fit."""
    later: Layer | None = limit
    for token in tokens:
        later = later.after(token) if later and not later.done else None
    return later
