"""Conversations: checking their messages, and fitting them into a model's context."""

from bisect import bisect_left
from typing import Any

from nanorudder.bpe import Message, Tokenizer
from nanorudder.text import InputError


def checked(messages: Any, system: str | None) -> list[Message]:
    """A copy with the roles and contents alone. `system` is for one that has no system message."""
    found, given = [], list(messages) if isinstance(messages, list | tuple) else []
    if system is not None and not any(
        isinstance(m, dict) and m.get("role") == "system" for m in given
    ):
        given.insert(0, {"role": "system", "content": system})
    for message in given:
        role, content = (isinstance(message, dict) and message.get(k) for k in ("role", "content"))
        if role not in ("system", "user", "assistant") or not isinstance(content, str):
            raise InputError(
                "a message has a `role` (system, user or assistant) and text `content`"
            )
        found.append({"role": str(role), "content": content.encode(errors="replace").decode()})
    if not any(message["role"] == "user" for message in found):
        raise InputError("`messages` is a list that has a message of the user's")
    return found


def asked(messages: list[Message]) -> list[int]:
    """Where the user's messages are."""
    return [i for i, message in enumerate(messages) if message["role"] == "user"]


def with_note(messages: list[Message], before: str, after: str) -> list[Message]:
    """Notes go round the user's last message, which is near the answer in any template."""
    last = asked(messages)[-1]
    noted = {"role": "user", "content": before + messages[last]["content"] + after}
    return [*messages[:last], noted, *messages[last + 1 :]]


def fitted(tokenizer: Tokenizer, messages: list[Message], most: int) -> list[Message]:
    """Less the oldest turns, if it has more than `most` tokens. A system message stays."""
    if len(tokenizer.chat(messages)) <= most:
        return messages
    system = messages[:1] if messages[0]["role"] == "system" else []

    def fits(first: int) -> bool:
        return len(tokenizer.chat(system + messages[first:])) <= most

    turns = asked(messages)
    return system + messages[turns[bisect_left(turns[:-1], True, key=fits)] :]
