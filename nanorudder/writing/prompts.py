"""From a request to the tokens that the model reads: its template, a note, and the hint."""

from dataclasses import replace

from nanorudder.writing.chat import fitted, with_note, without_healed
from nanorudder.writing.hint import after_hint
from nanorudder.writing.requests import Request
from runs import Run

NOTE = "\n\nUse these words in your answer: {}."
NOTE_CONTEXT = 256  # a model with a shorter context has no room for the note


def opening(run: Run, request: Request, hint: str = "") -> list[int]:
    """A chat model is told of the required words, and reads a hint in the last message."""
    if not request.answer:
        return run.encode(request.prompt)
    context = run.model.config.context
    words = ", ".join(group[0] for group in request.require)
    note = NOTE.format(words) if words and context >= NOTE_CONTEXT else ""
    messages = with_note(request.messages, f"{hint}\n\n" if hint else "", note)
    room = min(request.tokens, context // 2)
    return run.tokenizer.chat(fitted(run.tokenizer, messages, context - 1 - room))


def hinted(run: Run, request: Request, hint: str, healed: str = "") -> list[int]:
    """The same after the hint."""
    if request.answer:
        messages = without_healed(request.messages, healed)
        return opening(run, replace(request, messages=messages), hint)
    return after_hint(run, hint, request.prompt.removesuffix(healed))
