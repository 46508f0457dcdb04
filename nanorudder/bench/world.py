"""The bench's tables on whether imagination helps: token by token, and in the search."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nanorudder.bench.cases import FREE, Method, Setting, Table


def look_ahead(**shared: Any) -> dict[str, Method]:
    """The push and the action head are off, so only the states that follow a token can steer.

    A predicted state is much cheaper than a real one, so equal time buys more candidates.
    """
    predicted: Method = {"real": False, "candidates": 32}
    methods: dict[str, Method] = {
        "no look-ahead, 2 candidates": {"imagined": False, "candidates": 2},
        "true rollouts, 2": {"rollouts": True, "candidates": 2, "horizon": 1},
        "untrained predictor, 32": predicted | {"untrained": True},
        "trained predictor, 32": predicted,
    }
    shared |= {"proposal": "free", "action": False}
    return {"free": FREE} | {name: shared | method for name, method in methods.items()}


def world_task(setting: Setting) -> Table:
    """Whether the predictor helps a task."""
    return Table("on topic", setting.topic_cases(), look_ahead(gamma=0.03, horizon=0))


def world_guard(setting: Setting) -> Table:
    """Whether it helps a guardrail; then imagined against real states."""
    methods = look_ahead(horizon=1)
    for name, switch in {"real state, 8": "imagined", "imagined states, 8": "real"}.items():
        methods[name] = {"proposal": "free", "action": False, switch: False}
    return Table("with digits", [setting.digits_case()], methods, tokens=24)


def imagining(table: Callable[[Setting], Table], form: str) -> Callable[[Setting], Table]:
    """A table's cases, for the search with a form of research/look_ahead.py and its controls."""

    def imagined(setting: Setting) -> Table:
        plain = table(setting)
        methods = {"free": plain.methods["free"], "energy": {}, "12 drafts": {"drafts": 12}}
        methods |= {form: {"look_ahead": form}}
        methods |= {f"{form}, untrained": {"look_ahead": form, "untrained": True}}
        return replace(plain, methods=methods, blind=False)

    imagined.__name__ = f"{form}_{table.__name__}"
    imagined.__doc__ = f"The {table.__name__} table, with the {form} form of looking ahead."
    return imagined
