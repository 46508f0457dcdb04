"""Conversations: checking their messages, and fitting them into a model's context."""

from bisect import bisect_left
from typing import Any

from bpe import Message, Tokenizer
from console import InputError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def checked_message(message: Any) -> Message:
    """One in OpenAI's form, as its role and its text alone."""
    fields = message if isinstance(message, dict) else {}
    for name in ("tool_calls", "function_call", "tool_call_id"):
        if fields.get(name):
            raise InputError(f"a message has `{name}`, and tools are not supported")
    role, content = fields.get("role"), fields.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for part in content:
            if not isinstance(part.get("text"), str):
                raise InputError(f"a message has a part of type {part.get('type')!r}, and no text")
        content = "\n".join(part["text"] for part in content)
    if not (isinstance(role, str) and role in ROLES and isinstance(content, str)):
        raise InputError(
            f"a message has a `role` ({', '.join(ROLES)}) and text `content`; this one's role is "
            f"{role!r}"
        )
    return {"role": ROLES[role], "content": content.encode(errors="replace").decode()}


def checked(messages: Any, system: str | None) -> list[Message]:
    """`system` is for a conversation that has no system message."""
    found = [*map(checked_message, messages if isinstance(messages, list | tuple) else ())]
    if not asked(found):
        raise InputError("`messages` is a list that has a message of the user's")
    if system is not None and not any(message["role"] == "system" for message in found):
        found.insert(0, checked_message({"role": "system", "content": system}))
    return found


def without_refused(messages: list[Message], replies: set[str]) -> list[Message]:
    """Less each exchange that ended in one of these replies, which a model would go on copying."""
    refusals = {reply.strip() for reply in replies}
    kept: list[Message] = []
    for message in messages[: asked(messages)[-1]]:
        if message["role"] == "assistant" and message["content"].strip() in refusals:
            while kept and kept[-1]["role"] == "user":
                kept.pop()
        else:
            kept.append(message)
    return kept + messages[asked(messages)[-1] :]


def asked(messages: list[Message]) -> list[int]:
    """Where the user's messages are."""
    return [i for i, message in enumerate(messages) if message["role"] == "user"]


def with_note(messages: list[Message], before: str, after: str) -> list[Message]:
    """Notes go round the user's last message, which is near the answer in any template."""
    last = asked(messages)[-1]
    noted = {"role": "user", "content": before + messages[last]["content"] + after}
    return [*messages[:last], noted, *messages[last + 1 :]]


def without_healed(messages: list[Message], healed: str) -> list[Message]:
    """Less the end of a begun answer, which its first new token writes again."""
    last = messages[-1]
    return [*messages[:-1], last | {"content": last["content"].removesuffix(healed)}]


def fitted(tokenizer: Tokenizer, messages: list[Message], most: int) -> list[Message]:
    """Less the oldest turns, if it has more than `most` tokens. A system message stays."""
    if len(tokenizer.chat(messages)) <= most:
        return messages
    system = messages[:1] if messages[0]["role"] == "system" else []

    def fits(first: int) -> bool:
        return len(tokenizer.chat(system + messages[first:])) <= most

    turns = asked(messages)
    return system + messages[turns[bisect_left(turns[:-1], True, key=fits)] :]
