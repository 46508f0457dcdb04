"""What is asked for one prompt. All that cannot be done is refused here, before any work."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

import plan
from bpe import Message
from console import InputError, checked, say, several
from disk import composed, is_chat
from nanorudder.files.prompts import LIMITS
from nanorudder.limits.bans import Ban, compiled
from nanorudder.limits.grammars import Grammar, grammar_of
from nanorudder.limits.layer import Layer
from nanorudder.limits.patterns import Pattern
from nanorudder.limits.requirements import Required
from nanorudder.limits.spelling import Spelled
from nanorudder.limits.stops import Stops
from nanorudder.limits.words import Group
from nanorudder.writing import chat as chats
from runs import Limit, Run

PATTERN_TOKENS = 512  # by default; a match ends by itself
Prompts = str | dict[str, Any] | Sequence[Any]
Strings = str | Sequence[str]
Otherwise = str | dict[str, str] | None


@dataclass(frozen=True)
class Request:
    prompt: str  # of a conversation, the user's last message
    messages: list[Message]  # empty, unless the text is an answer
    tokens: int
    require: tuple[Group, ...] = ()
    end_with: str = ""
    grammar: Grammar | None = None
    seed: int = 0
    stops: tuple[str, ...] = ()
    bans: tuple[Any, ...] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    otherwise: Otherwise = None
    heal: bool = True
    outside: float | None = None  # the `guarded` figure of --only

    @property
    def answer(self) -> bool:
        return bool(self.messages)

    @property
    def before(self) -> str:
        """The text that is continued. An answer has none, unless the assistant has begun it."""
        if not self.answer:
            return self.prompt
        return self.messages[-1]["content"] if self.messages[-1]["role"] == "assistant" else ""

    @property
    def requires(self) -> bool:
        return bool(self.require or self.end_with)

    def is_banned(self, text: str) -> bool:
        automaton = compiled(self.bans)
        return bool(text) and not automaton.after(automaton.begin("", 0), "", "", text)


def strings(name: str, items: Any) -> tuple[str, ...]:
    found = several(items)
    if not all(isinstance(item, str) and item for item in found):
        raise InputError(f"{name} takes text that is not empty")
    return tuple(dict.fromkeys(map(composed, found)))


def checked_bans(ban: Any) -> tuple[Any, ...]:
    """Each is a string or a compiled pattern."""
    bans = tuple(
        re.compile(strings("--ban", each.pattern)[0], each.flags)
        if isinstance(each, re.Pattern)
        else strings("--ban", [each])[0]
        for each in several(ban)
    )
    compiled(bans)
    return bans


def request_of(
    item: Any, shared: dict[str, Any], tokens: int | None, answer: bool, system: str | None
) -> Request:
    """A prompt with its own limits, which come on top of the `shared` ones."""
    record = item
    if not isinstance(item, dict):
        record = {"prompt" if isinstance(item, str) else "messages": item}
    prompt, messages = record.get("prompt"), record.get("messages")
    if not isinstance(prompt, str) and not isinstance(messages, list | tuple):
        raise InputError("a prompt is a string, a list of messages, or an object with one of those")
    if messages is None and (answer or system is not None):
        messages = [{"role": "user", "content": prompt}]
    if messages is not None:
        messages = chats.checked(messages, system)
        prompt = messages[chats.asked(messages)[-1]]["content"]

    groups = []
    for group in shared["require"] + several(record.get("require") or None):
        words = strings("--require", several(group) or [""])
        groups.append(strings("--require", [word.strip() for word in words]))
    ending = record.get("end_with") or shared["end_with"]
    has_own = record.get("match") is not None or record.get("schema") is not None
    match, schema = ((record if has_own else shared).get(key) for key in ("match", "schema"))
    grammar = None if match is None and schema is None else grammar_of(match, schema)
    if grammar and (groups or ending):
        raise InputError("--match and --schema do not go with --require or --end-with")
    if tokens is None:
        tokens = PATTERN_TOKENS if grammar else plan.TOKENS
    return Request(
        prompt=str(prompt).encode(errors="replace").decode(),  # no tokenizer takes a surrogate
        messages=messages or [],
        tokens=tokens,
        require=tuple(dict.fromkeys(groups)),
        end_with=strings("--end-with", [ending])[0] if ending else "",
        grammar=grammar,
    )


def check_otherwise(request: Request) -> None:
    given = request.otherwise
    if given is None:
        return
    replies = given if isinstance(given, dict) else {"": given}
    if not all(isinstance(reply, str) for reply in replies.values()):
        raise InputError("--otherwise takes text, or a dict from a guardrail's name to its text")
    if any(map(request.is_banned, replies.values())):
        raise InputError("a --ban rules out the text of --otherwise")
    if (request.requires or request.grammar) and not request.answer:
        raise InputError("outside a chat, --otherwise does not go with requirements or patterns")


def requests_of(
    prompts: Prompts,
    tokens: int | None = None,
    *,
    seed: int = 0,
    stop: Strings = (),
    ban: Strings = (),
    require: str | Sequence[Strings] = (),
    end_with: str | None = None,
    match: str | None = None,
    schema: dict[str, Any] | None = None,
    min_tokens: int = 0,
    ignore_eos: bool = False,
    otherwise: Otherwise = None,
    chat: bool = False,
    system: str | None = None,
    heal: bool = True,
) -> list[Request]:
    """A request for each prompt, as far as it can be checked without a model."""
    tokens = None if tokens is None else checked("tokens", tokens)
    seed = checked("seed", seed)
    common: dict[str, Any] = {
        "stops": strings("--stop", stop),
        "bans": checked_bans(ban),
        "min_tokens": checked("min_tokens", min_tokens),
        "ignore_eos": ignore_eos,
        "otherwise": otherwise,
        "heal": heal,
    }
    shared = {"require": several(require), "end_with": end_with, "match": match, "schema": schema}
    items = several(prompts)
    items = [items] if is_chat(items, "prompt") else items
    keys = {key for item in items if isinstance(item, dict) for key in item}
    if unused := sorted(map(repr, keys - {"prompt", "messages", *LIMITS})):
        say(f"warning: a prompt's keys are not used: {', '.join(unused)}")

    requests = []
    for i, item in enumerate(items):
        with numbered(i, len(items)):
            request = request_of(item, shared, tokens, chat, system)
            request = replace(request, seed=seed + i, **common)
            if request.min_tokens > request.tokens:
                raise InputError("--min-tokens is more than --tokens")
            check_otherwise(request)
        requests.append(request)
    return requests


@contextmanager
def numbered(i: int, count: int) -> Iterator[None]:
    """Say which of several prompts a fault is in."""
    try:
        yield
    except InputError as error:
        raise InputError(f"prompt {i + 1}: {error}" if count > 1 else str(error)) from None


def limit_of(run: Run, request: Request, healed: str = "") -> Layer:
    """All of a request's limits. `healed` is the end of the prompt, which is written again."""
    tokenizer = run.tokenizer
    least: float = math.inf if request.ignore_eos else request.min_tokens
    if request.answer and not request.before:
        least = max(least, 1)  # an answer is never empty
    markup = None
    if request.answer:
        tokens = torch.arange(run.model.config.vocab)
        markup = torch.isin(tokens, torch.tensor(tokenizer.markup)).to(run.device)

    limit: Layer = Spelled(Limit(run, request.tokens), tokenizer, request.before, least, markup)
    if request.stops:
        limit = Stops(limit, request.stops, request.min_tokens)
    if request.bans:
        limit = Ban.begin(limit, request.bans, f"{request.require}{request.end_with}")
    if request.requires:
        frequency = run.frequency.cpu()
        limit = Required.begin(
            limit, request.require, request.end_with, frequency, request.min_tokens, request.answer
        )
    if healed:
        limit = limit.healing(len(healed))
    if request.grammar:
        joins = not request.answer and bool(request.before[-1:].strip())
        limit = Pattern.begin(limit, request.grammar, joins, healed)
    return limit


def check_against(run: Run, requests: list[Request]) -> None:
    """Refuse what this model cannot do, such as requirements that its tokens cannot meet."""
    for i, request in enumerate(requests):
        with numbered(i, len(requests)):
            if request.answer and not run.tokenizer.template:
                raise InputError(f"--chat: the model of {run.folder} has no chat template")
            if request.answer:
                run.tokenizer.chat(request.messages)  # which may refuse them
            limit_of(run, request)
