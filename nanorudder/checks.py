"""The one place where settings are checked, whether they come from flags or from Python."""

import math
import re
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from nanorudder import chat, patterns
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
    "min_tokens": (Integral, 0, 10**6),
    "speculate": (Integral, 0, 64),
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


def check_settings(planner: Any) -> None:
    """Past the values that they are cut to here, float32 would lose the smaller of two terms."""
    vars(planner).update(check(**vars(planner)))
    planner.gamma = min(max(planner.gamma, 1e-5), 1e9)
    planner.temperature = min(planner.temperature, 1e6)
    planner.candidates = min(planner.candidates, planner.run.model.config.vocab)


def check_mode(planner: Any) -> None:
    if not planner.run.imagines and (planner.mode == "mpc" or not planner.real):
        raise InputError(f"mpc and --no-real need a predictor; {planner.run.folder} has none")
    if not planner.searches and any(cost.text for cost in planner.tasks + planner.guards):
        raise InputError("a cost on text ranks drafts, so it needs --mode energy and several")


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
        if name in NUMBERS and (name, value is None) != ("speculate", True):
            kind, low, high = NUMBERS[name]
            settings[name] = value = value.item() if getattr(value, "ndim", None) == 0 else value
            if not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
                noun = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{flag} must be {noun} from {low:g} to {high:g}")
    if settings.get("min_tokens", 0) > settings.get("tokens", math.inf):
        raise InputError("--min-tokens is more than --tokens")
    return settings


def check_closeness(name: str, closeness: Callable, z: Tensor) -> None:
    try:
        fits, reason = closeness(z).shape == z.shape[:-1], ""
    except Exception as error:  # such as a function of text, which has just been given a tensor
        fits, reason = False, f" ({type(error).__name__}: {str(error).strip()[:80]})"
    if not fits:
        raise InputError(
            f"the closeness of '{name}' must map states (..., C) to a tensor (...){reason}; "
            "give a function of texts as text="
        )


def several(items: Any) -> list:
    """One string, or any other single item, counts as a list of one."""
    items = items.tolist() if hasattr(items, "tolist") else items  # NumPy's and pandas' own
    single = isinstance(items, str | bytes | dict) or not isinstance(items, Iterable)
    return [] if items is None else [items] if single else list(items)


def strings(name: str, items: Any) -> tuple[str, ...]:
    found = several(items)
    if not all(isinstance(item, str) and item for item in found):
        raise InputError(f"{name} takes text that is not empty")
    return tuple(dict.fromkeys(map(tidy_prompt, found)))


def check_limits(stop: Any, ban: Any, otherwise: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Stop strings and bans, as tuples. A ban may be a compiled pattern."""
    bans = tuple(
        re.compile(strings("--ban", each.pattern)[0], each.flags)
        if isinstance(each, re.Pattern)
        else strings("--ban", [each])[0]
        for each in several(ban)
    )
    automaton = compiled(bans)
    if not isinstance(otherwise, str | None):
        raise InputError("--otherwise takes text")
    if otherwise and not automaton.after(automaton.begin("", 0), "", "", otherwise):
        raise InputError("a --ban rules out the text of --otherwise")
    return strings("--stop", stop), bans


def check_request(
    item: Any, limits: dict[str, Any], answer: bool, system: Any, otherwise: str | None
) -> dict[str, Any]:
    """A prompt with its own limits, which come on top of the `limits` for all prompts."""
    record = (
        item
        if isinstance(item, dict)
        else {"prompt" if isinstance(item, str) else "messages": item}
    )
    prompt, messages = record.get("prompt"), record.get("messages")
    if not isinstance(prompt, str) and not isinstance(messages, list | tuple):
        raise InputError("a prompt is a string, a list of messages, or an object with one of those")
    if messages is None and (answer or system is not None):
        messages = [{"role": "user", "content": prompt}]
    if messages is not None:
        messages = chat.checked(messages, system)
        prompt = messages[chat.asked(messages)[-1]]["content"]
    groups = []
    for group in several(limits["require"]) + several(record.get("require")) * (
        record.get("require") != ""
    ):
        words = strings("--require", several(group) or [""])
        groups.append(strings("--require", [word.strip() for word in words]))
    ending = record.get("end_with") or limits["end_with"]
    own = record if record.get("match") is not None or record.get("schema") is not None else limits
    match, schema = own.get("match"), own.get("schema")
    pattern = "" if match is None and schema is None else patterns.rule(match, schema)
    if pattern and (groups or ending):
        raise InputError("--match and --schema do not go with --require or --end-with")
    if otherwise is not None and (pattern or groups or ending):
        raise InputError("--otherwise does not go with requirements or patterns")
    return {
        "prompt": str(prompt).encode(errors="replace").decode(),  # no tokenizer takes a surrogate
        "messages": messages or [],
        "require": tuple(dict.fromkeys(groups)),
        "end_with": strings("--end-with", [ending])[0] if ending else "",
        "pattern": pattern,
    }
