"""`generate` and `stream`: check a request, cut it into batches, and write them."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nanorudder.checks import check, check_limits, check_request, several
from nanorudder.cli import progress, say
from nanorudder.continuation import Continuation
from nanorudder.patterns import Matcher
from nanorudder.prompts import read
from nanorudder.protocol import Planning
from nanorudder.rows import Rows
from nanorudder.runs import Run
from nanorudder.text import InputError, is_chat

BATCH = 64  # drafts written at once: more is faster, and takes more memory
BATCH_TOKENS = 20_000  # in their cache together
BATCH_STATES = 20_000  # that their candidates lead to together, real and imagined
APART = 64  # tokens of its own that a draft is expected to hold in the cache, at most
Prompts = str | dict[str, Any] | Sequence[Any]
Strings = str | Sequence[str]


class Step(NamedTuple):
    """What `watch` sees after each token."""

    texts: list[Continuation]  # of the batch
    rows: Rows  # the drafts of those that are being worked on


def prepare(
    run: Run,
    prompts: Prompts,
    tokens: int = 48,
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
    otherwise: str | None = None,
    chat: bool = False,
    system: str | None = None,
    heal: bool = True,
) -> list[Continuation]:
    """An empty text for each prompt. What cannot be done is refused here, before any work."""
    tokens, seed, min_tokens = check(tokens=tokens, seed=seed, min_tokens=min_tokens).values()
    stops, bans = check_limits(stop, ban, otherwise)
    shared: dict[str, Any] = {"room": tokens, "min_tokens": min_tokens, "ignore_eos": ignore_eos}
    shared |= {"stops": stops, "bans": bans, "otherwise": otherwise, "judged": {}}
    limits = {"require": several(require), "end_with": end_with, "match": match, "schema": schema}
    texts, items = [], several(prompts)
    items = [items] if is_chat(items, "prompt") else items
    keys = {key for item in items if isinstance(item, dict) for key in item}
    if unused := sorted(map(repr, keys - {"prompt", "messages", *limits})):
        say(f"warning: a prompt's keys are not used: {', '.join(unused)}")
    for i, item in enumerate(items):
        try:
            request = check_request(item, limits, chat, system, otherwise)
            texts.append(opened(run, request | shared | {"seed": seed + i}, heal))
        except InputError as error:
            raise InputError(f"prompt {i + 1}: " * (len(items) > 1) + str(error)) from None
    return texts


def opened(run: Run, request: dict[str, Any], heal: bool) -> Continuation:
    tokenizer = run.tokenizer
    if request["messages"]:
        if not tokenizer.template:
            raise InputError(f"--chat: the model of {run.folder} has no chat template")
        tokenizer.chat(request["messages"])  # which may refuse them
    body = request.pop("pattern")
    matcher = Matcher.begin(tokenizer, body) if body else None
    text = Continuation(tokenizer=tokenizer, matcher=matcher, **request)
    text.heal, text.done = heal and not text.answer, not text.room
    text.reserve()
    return text


def batches(planner: Planning, texts: list[Continuation]) -> Iterator[list[Continuation]]:
    """Runs of prompts that are searched alike, each small enough for memory."""

    def kind(text: Continuation) -> tuple:
        how = (planner.listens(text), text.answer, text.requires)
        return planner.width(text), bool(planner.hinted(text)), *how

    for (width, hinted, *_), alike in itertools.groupby(texts, kind):
        group = list(alike)
        longest = max(len(text.opening) + len(planner.hinted(text)) + text.budget for text in group)
        config, branches = planner.run.model.config, (width - 1) * min(texts[0].budget, APART)
        slots = (min(longest, config.context) + branches) * (1 + hinted)
        slots *= math.ceil(config.width / 1024) ** 2  # a wider model is also deeper
        states = planner.candidates * (planner.horizon + 1)
        size = max(1, min(BATCH // width, BATCH_TOKENS // slots, BATCH_STATES // states))
        yield from (group[i : i + size] for i in range(0, len(group), size))


@torch.inference_mode(False)  # steering takes gradients, even if the caller takes none
@torch.no_grad()
def timed(planner: Planning, texts: list[Continuation]) -> Iterator[Step]:
    """The planner's steps. Each one's time is shared among the texts that it worked on."""
    clock, going = time.perf_counter(), set(map(id, texts))
    for rows in planner.write(texts):
        worked = [text for text in rows.texts if id(text) in going]
        for text in worked:
            text.seconds += (time.perf_counter() - clock) / len(worked)
        going = {id(text) for text in texts if not text.done}
        yield Step(texts, rows)
        clock = time.perf_counter()


def steps(planner: Planning, texts: list[Continuation], quiet: bool = True) -> Iterator[Step]:
    """Write prepared texts in place, and yield after each token."""
    if not texts or texts[0].done:
        return
    for text in texts:
        text.opening = read(planner.run, text, told=planner.searches)
        if len(text.opening) >= (context := planner.run.model.config.context):
            say(f"a prompt has {len(text.opening)} tokens; the model reads its last {context - 1}")
    parts = list(batches(planner, texts))
    every = itertools.chain.from_iterable(timed(planner, part) for part in parts)
    yield from every if quiet else progress(every, len(parts) * texts[0].room, "writing")
    warn_of_failed_tasks(planner, texts)
    if failed := sum(not text.satisfied for text in texts if text.matcher):
        say(f"warning: {failed} of {len(texts)} texts do not match; try more --tokens")


def warn_of_failed_tasks(planner: Planning, texts: list[Continuation]) -> None:
    run, judged = planner.run, [text for text in texts if len(text.token_ids) >= 16]
    for i, task in enumerate(planner.tasks if judged and planner.mode != "free" else ()):
        if not task.reads_tokens:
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
    watch: Callable[[Step], None] | None = None,
    **options: Any,
) -> list[Continuation]:
    """A continuation of each prompt, the i-th with seed + i. `prepare` lists the options.

    A prompt is a string, a list of messages, or a dict with `prompt` or `messages` and its own
    `require`, `end_with`, `match` or `schema`. `watch` sees every step.
    """
    texts = prepare(planner.run, prompts, tokens, **options)
    for step in steps(planner, texts, quiet=watch is not None):
        if watch:
            step.rows.record.review()
            watch(step)
    return texts


def stream(planner: Planning, prompt: Prompts, tokens: int = 48, **options: Any) -> Iterator[str]:
    """The text that `generate` would give, piece by piece, as soon as none can be taken back."""
    texts = prepare(planner.run, prompt, tokens, **options)
    if len(texts) != 1:
        raise InputError("stream takes one prompt")
    return pieces(planner, texts[0])


def pieces(planner: Planning, text: Continuation) -> Iterator[str]:
    given = 0
    for _ in steps(planner, [text]):
        if piece := text.settled()[given:]:
            given += len(piece)
            yield piece
