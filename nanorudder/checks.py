"""The one place where settings are checked, whether they come from flags or from Python."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from nanorudder.cli import say
from nanorudder.continuation import compiled
from nanorudder.text import InputError, tidy_prompt

NUMBERS = {  # each setting's kind, and its least and greatest value
    "gamma": (Real, 0, math.inf),
    "temperature": (Real, 0, 1e12),
    "plan_if_entropy": (Real, 0, math.inf),
    "caution": (Real, 0, 100),
    "weight": (Real, 0, 1000),
    "horizon": (Integral, 0, 64),
    "candidates": (Integral, 1, 4096),
    "drafts": (Integral, 1, 256),
    "hidden": (Integral, 0, 4096),
    "tokens": (Integral, 0, 10**6),
    "seed": (Integral, -(10**18), 10**18),
}
CHOICES = {
    "mode": ("free", "additive", "gradient", "energy", "mpc"),
    "proposal": ("gradient", "free"),
}
BY_TOKEN = ("candidates", "horizon", "proposal", "real", "imagined", "plan_if_entropy")


class Default(int):
    """A default that reads as a number, and can be told from the same number given by a user."""


def asks_by_token(planner: Any) -> bool:
    """Whether a setting is about single tokens. That does not go with several drafts."""
    given = [name for name in BY_TOKEN if getattr(planner, name) != getattr(type(planner), name)]
    given += [] if isinstance(planner.horizon, Default) else ["horizon"]
    if given and planner.drafts != 1 and not isinstance(planner.drafts, Default):
        if planner.drafts != type(planner).drafts:
            raise InputError(f"'{given[0]}' has a meaning only with --drafts 1")
        say(f"warning: '{given[0]}' asks for one draft, so drafts={planner.drafts} is not used")
    return bool(given)


def check(**settings: Any) -> dict[str, Any]:
    """Gives the numbers as Python's own, and the costs as lists. Other names are passed over."""
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-") if name != "weight" else "a task's weight"
        if name in CHOICES and value not in CHOICES[name]:
            raise InputError(f"{flag} must be one of {', '.join(CHOICES[name])}, not {value!r}")
        if name in ("tasks", "guards"):
            settings[name] = several(value)
            if not all(hasattr(cost, "actions") for cost in settings[name]):
                raise InputError(f"{name} must be costs, such as learned(run, sentences)")
        if name in NUMBERS:
            kind, low, high = NUMBERS[name]
            settings[name] = value = value.item() if getattr(value, "ndim", None) == 0 else value
            if not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
                noun = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{flag} must be {noun} from {low:g} to {high:g}")
    return settings


def several(items: Any) -> list:
    """One string, or any other single item, counts as a list of one."""
    single = isinstance(items, str | bytes | dict) or not isinstance(items, Iterable)
    return [] if items is None else [items] if single else list(items)


def strings(name: str, items: Any) -> tuple[str, ...]:
    found = several(items)
    if not all(isinstance(item, str) and item for item in found):
        raise InputError(f"{name} takes text that is not empty")
    return tuple(dict.fromkeys(found))


def check_limits(stop: Any, ban: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Stop strings and bans, as tuples. A ban may be a compiled pattern."""
    bans = tuple(several(ban))
    strings("--ban", [getattr(each, "pattern", each) for each in bans])
    compiled(bans)
    return strings("--stop", stop), bans


def check_request(item: Any, require: Any, end_with: Any) -> dict[str, Any]:
    """A prompt with its own requirements, which come on top of those for all prompts."""
    record = item if isinstance(item, dict) else {"prompt": item}
    if not isinstance(record.get("prompt"), str):
        raise InputError("a prompt is a string, or an object with a string as its `prompt`")
    words = strings("--require", several(require) + several(record.get("require") or None))
    words = strings("--require", [tidy_prompt(word).strip() for word in words])
    endings = strings("--end-with", [record.get("end_with") or end_with or "."])
    ending = tidy_prompt(endings[0]) if record.get("end_with") or end_with else ""
    prompt = record["prompt"].encode(errors="replace").decode()  # no tokenizer takes a surrogate
    return {"prompt": prompt, "require": words, "end_with": ending}
