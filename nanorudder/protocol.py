"""What the package asks of plan.py's planner, which it cannot import."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from costs import Cost
from nanorudder.continuation import Continuation
from nanorudder.runs import Run


class Planning(Protocol):
    run: Run
    tasks: list[Cost]
    guards: list[Cost]
    mode: str
    searches: bool
    gamma: float
    horizon: int
    candidates: int
    temperature: float
    speculate: int | None

    def width(self, text: Continuation) -> int: ...
    def listens(self, text: Continuation) -> bool: ...
    def hinted(self, text: Continuation) -> list[int]: ...
    def cost(self, states: Tensor) -> Tensor: ...
    def write(self, texts: list[Continuation]) -> Iterator[Any]: ...  # yields rows.Rows
