"""`generate` and `stream`: check a request, cut it into batches, and write them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nanorudder.checks import check, check_limits, check_request, several
from nanorudder.cli import progress, say
from nanorudder.continuation import Continuation
from nanorudder.drafts import write
from nanorudder.prompts import Opening, opening_of
from nanorudder.runs import Run
from nanorudder.step import Step
from nanorudder.text import InputError

BATCH = 64  # drafts written at once: more is faster, and takes more memory
BATCH_TOKENS = 20_000  # in their cache together
BATCH_STATES = 20_000  # that their candidates lead to together, real and imagined
APART = 64  # tokens of its own that a draft is expected to hold in the cache, at most
Prompts = str | dict[str, Any] | Sequence[str | dict[str, Any]]
Strings = str | Sequence[str]


def prepare(
    run: Run,
    prompts: Prompts,
    tokens: int = 48,
    stop: Strings = (),
    ban: Strings = (),
    require: Strings = (),
    end_with: str | None = None,
    chat: bool = False,
) -> list[Continuation]:
    """An empty text for each prompt. What cannot be done is refused here, before any work."""
    check(tokens=tokens)
    stops, bans = check_limits(stop, ban)
    if chat and not run.tokenizer.template:
        raise InputError(f"--chat: the model of {run.folder} has no chat template")
    texts, items = [], several(prompts)
    for number, item in enumerate(items, 1):
        try:
            request = check_request(item, require, end_with)
            request |= {"stops": stops, "bans": bans, "room": tokens, "answer": chat}
            texts.append(Continuation(tokenizer=run.tokenizer, **request))
            texts[-1].reserve()
        except InputError as error:
            raise InputError(f"prompt {number}: " * (len(items) > 1) + str(error)) from None
        texts[-1].done = not tokens
    return texts


def batches(planner: Any, texts: list[Continuation], openings: list[Opening]) -> Iterator[slice]:
    """Runs of prompts that are searched alike, each small enough for memory."""
    first, hinted = 0, bool(openings[0].hinted)
    for width, group in itertools.groupby(map(planner.width, texts)):
        end = first + len(list(group))
        longest = max(len(o.tokens) + len(o.hinted) for o in openings[first:end]) + texts[0].room
        config, branches = planner.run.model.config, (width - 1) * min(texts[0].room, APART)
        slots = (min(longest, config.context) + branches) * (1 + hinted)
        slots *= math.ceil(config.width / 1024) ** 2  # a wider model is also deeper
        states = planner.candidates * (planner.horizon + 1)
        size = max(1, min(BATCH // width, BATCH_TOKENS // slots, BATCH_STATES // states))
        yield from (slice(i, min(i + size, end)) for i in range(first, end, size))
        first = end


def steps(
    planner: Any,
    texts: list[Continuation],
    seed: int = 0,
    ignore_eos: bool = False,
    system: str | None = None,
    heal: bool = True,
    quiet: bool = True,
) -> Iterator[Step]:
    """Write prepared texts in place, and yield after each token."""
    check(seed=seed)
    if not texts or texts[0].done:
        return
    openings = [opening_of(planner.run, t, planner.hint, system, heal) for t in texts]
    parts = list(batches(planner, texts, openings))
    written = (write(planner, texts[p], openings[p], seed + p.start, ignore_eos) for p in parts)
    every = itertools.chain.from_iterable(written)
    yield from every if quiet else progress(every, len(parts) * texts[0].room, "writing")
    warn_of_failed_tasks(planner, texts)


def warn_of_failed_tasks(planner: Any, texts: list[Continuation]) -> None:
    run, judged = planner.run, [text for text in texts if len(text.token_ids) >= 16]
    for i, task in enumerate(planner.tasks if judged and planner.mode != "free" else ()):
        if task.weight and not task.reads_tokens:
            closeness = task.closeness(run.ordinary)
            passages = closeness[: len(closeness) // 16 * 16].view(-1, 16).mean(1)
            reached = sum(text.closeness[i] for text in judged) / len(judged)
            if reached <= (ordinary := passages.cpu().quantile(0.75).item()):
                say(
                    f"warning: the text is no closer to '{task.name}' than ordinary text is "
                    f"({reached:.2f} against {ordinary:.2f}); try a smaller --gamma, other "
                    "examples, or counter-examples"
                )


def generate(
    planner: Any,
    prompts: Prompts,
    tokens: int = 48,
    *,
    seed: int = 0,
    stop: Strings = (),
    ban: Strings = (),
    ignore_eos: bool = False,
    watch: Callable[[Step], None] | None = None,
    require: Strings = (),
    end_with: str | None = None,
    chat: bool = False,
    system: str | None = None,
    heal: bool = True,
) -> list[Continuation]:
    """A continuation of each prompt, the i-th with seed + i. `watch` sees every step.

    A prompt is a string, or a dict with `prompt` and its own `require` and `end_with`.
    """
    chat = chat or system is not None
    texts = prepare(planner.run, prompts, tokens, stop, ban, require, end_with, chat)
    for step in steps(planner, texts, seed, ignore_eos, system, heal, quiet=watch is not None):
        if watch:
            step.review()
            watch(step)
    return texts


def stream(
    planner: Any,
    prompt: str,
    tokens: int = 48,
    *,
    seed: int = 0,
    ignore_eos: bool = False,
    system: str | None = None,
    heal: bool = True,
    **limits: Any,
) -> Iterator[str]:
    """The text that `generate` would give, piece by piece, as soon as all drafts agree on it."""
    limits["chat"] = limits.get("chat") or system is not None
    texts = prepare(planner.run, prompt, tokens, **limits)
    if len(texts) != 1:
        raise InputError("stream takes one prompt")
    return pieces(texts[0], steps(planner, texts, seed, ignore_eos, system, heal))


def pieces(text: Continuation, writing: Iterator[Step]) -> Iterator[str]:
    given = 0
    for _ in writing:
        if piece := text.settled()[given:]:
            given += len(piece)
            yield piece
