"""`generate` and `stream`: check a request, cut it into batches, and write them."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from nanorudder.checks import check, check_limits, check_request, several
from nanorudder.cli import progress, say
from nanorudder.continuation import Continuation
from nanorudder.protocol import Planning
from nanorudder.rows import Rows
from nanorudder.runs import Run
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


def batches(planner: Planning, texts: list[Continuation]) -> Iterator[list[Continuation]]:
    """Runs of prompts that are searched alike, each small enough for memory."""
    for (width, hinted), alike in itertools.groupby(
        texts, lambda text: (planner.width(text), bool(planner.hinted(text)))
    ):
        group = list(alike)
        longest = max(len(text.opening) + len(planner.hinted(text)) + text.room for text in group)
        config, branches = planner.run.model.config, (width - 1) * min(texts[0].room, APART)
        slots = (min(longest, config.context) + branches) * (1 + hinted)
        slots *= math.ceil(config.width / 1024) ** 2  # a wider model is also deeper
        states = planner.candidates * (planner.horizon + 1)
        size = max(1, min(BATCH // width, BATCH_TOKENS // slots, BATCH_STATES // states))
        yield from (group[i : i + size] for i in range(0, len(group), size))


@torch.inference_mode(False)  # steering takes gradients, even if the caller takes none
@torch.no_grad()
def timed(planner: Planning, texts: list[Continuation]) -> Iterator[Rows]:
    """The planner's steps. Each one's time is shared among the texts that it worked on."""
    clock, unfinished = time.perf_counter(), texts
    for rows in planner.write(texts):
        for text in unfinished:
            text.seconds += (time.perf_counter() - clock) / len(unfinished)
        unfinished = [text for text in unfinished if not text.done]
        yield rows
        clock = time.perf_counter()


def steps(
    planner: Planning,
    texts: list[Continuation],
    seed: int = 0,
    ignore_eos: bool = False,
    system: str | None = None,
    heal: bool = True,
    quiet: bool = True,
) -> Iterator[Rows]:
    """Write prepared texts in place, and yield after each token."""
    seed, run = check(seed=seed)["seed"], planner.run
    if not texts or texts[0].done:
        return
    for i, text in enumerate(texts):
        text.seed, text.system, text.heal = seed + i, system, heal and not text.answer
        text.least = text.room if ignore_eos else int(text.answer)  # an answer is never empty
        chat = text.answer and run.tokenizer.chat(text.prompt, system)
        text.opening = chat or run.encode(text.prompt)
        if len(text.opening) >= (context := run.model.config.context):
            say(f"a prompt has {len(text.opening)} tokens; the model reads its last {context - 1}")
    parts = list(batches(planner, texts))
    every = itertools.chain.from_iterable(timed(planner, part) for part in parts)
    yield from every if quiet else progress(every, len(parts) * texts[0].room, "writing")
    warn_of_failed_tasks(planner, texts)


def warn_of_failed_tasks(planner: Planning, texts: list[Continuation]) -> None:
    run, judged = planner.run, [text for text in texts if len(text.token_ids) >= 16]
    for i, task in enumerate(planner.tasks if judged and planner.mode != "free" else ()):
        if task.weight and not task.reads_tokens:
            closeness = task.closeness(run.geometry.ordinary)
            passages = closeness[: len(closeness) // 16 * 16].view(-1, 16).mean(1)
            reached = sum(text.closeness[i] for text in judged) / len(judged)
            if reached <= (ordinary := passages.cpu().quantile(0.75).item()):
                say(
                    f"warning: the text is no closer to '{task.name}' than ordinary text is "
                    f"({reached:.2f} against {ordinary:.2f}); try a smaller --gamma, other "
                    "examples, or counter-examples"
                )


def generate(
    planner: Planning,
    prompts: Prompts,
    tokens: int = 48,
    *,
    seed: int = 0,
    stop: Strings = (),
    ban: Strings = (),
    ignore_eos: bool = False,
    watch: Callable[[Rows], None] | None = None,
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
            step.record.review()
            watch(step)
    return texts


def stream(
    planner: Planning,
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


def pieces(text: Continuation, writing: Iterator[Rows]) -> Iterator[str]:
    given = 0
    for _ in writing:
        if piece := text.settled()[given:]:
            given += len(piece)
            yield piece
