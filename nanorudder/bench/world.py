"""The bench's tables on whether imagination helps: token by token, and in the search."""

from dataclasses import replace
from typing import Any

from nanorudder.bench.cases import FREE, Method, Setting, Table
from nanorudder.bench.limits import words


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


def world_words(setting: Setting) -> Table:
    """Whether it helps the search to place required words. Needs --commongen FILE."""
    plain: Method = {"imagines": False}
    methods: dict[str, Method] = {"no imagination": plain, "energy": {}}
    methods |= {"real look-ahead": {"true_leads": True}, "untrained": {"untrained": True}}
    return replace(words(setting), methods=methods)
