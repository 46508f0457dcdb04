"""`generate` and `stream`: check what is asked, cut it into batches, and write them."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

import console
import plan
from console import InputError, say
from nanorudder.limits.bans import Ban
from nanorudder.limits.layer import find
from nanorudder.writing import chat, prompts
from nanorudder.writing.alarms import replies_for
from nanorudder.writing.healing import healed
from nanorudder.writing.hint import hint_for
from nanorudder.writing.jobs import Continuation, Job, Track, labelled
from nanorudder.writing.passes import Progress, Writer, first_settings, steering
from nanorudder.writing.planner import Planner, extended
from nanorudder.writing.requests import Prompts, Request, check_against, limit_of, requests_of
from nanorudder.writing.scope import scoped

BATCH = 64  # drafts written at once: more is faster, and takes more memory
BATCH_TOKENS = 20_000  # in their cache together
BATCH_STATES = 20_000  # that their candidates lead to together, real and imagined
APART = 64  # tokens of its own that a draft is expected to hold in the cache, at most


def prepare(
    planner: Planner, items: Prompts, tokens: int | None = None, only: Any = None, **options: Any
) -> list[Job]:
    """A job for each prompt. `requests_of` lists the options."""
    if only is not None:
        options["chat"] = True
    requests = requests_of(items, tokens, **options)
    check_against(planner.run, requests)
    return [job_for(planner, request) for request in scoped(requests, only)]


def job_for(planner: Planner, request: Request) -> Job:
    run = planner.run
    replies = replies_for(planner, request)
    if request.answer:
        messages = chat.without_refused(request.messages, set(replies.values()))
        request = replace(request, messages=messages)
    result = Continuation(request.prompt, guarded={guard.name: 0.0 for guard in planner.guards})
    result.energy = labelled(planner, [0.0] * (len(planner.terms) + len(planner.draft_terms)))
    if request.outside is not None:
        result.guarded["only"] = request.outside
    opening = prompts.opening(run, request)
    if len(opening) >= (context := run.model.config.context):
        say(f"a prompt has {len(opening)} tokens; the model reads its last {context - 1}")
    limit = limit_of(run, request)
    # In the free mode, only a guardrail that has a reply can ring.
    guards = [g for g in planner.guards if planner.mode != "free" or g.name in replies]
    guards = [guard for guard in guards if guard.weight]
    return Job(request, result, guards, replies, opening, "", limit, Track(limit))


def batches(planner: Planner, jobs: list[Job]) -> Iterator[list[Job]]:
    """Runs of prompts that are searched alike, each small enough for memory."""

    def kind(job: Job) -> tuple:
        settings = first_settings(planner, job.request, job.replies)
        return settings, job.request.answer, bool(job.request.require), job.replies

    config = planner.run.model.config
    for (settings, *_), alike in itertools.groupby(jobs, kind):
        group = list(alike)
        if planner.mode == "energy" and (planner.guards or group[0].request.bans):
            settings = plan.steering_settings(planner)  # they may all ring, and go round together
        hint = planner.run.tokenizer.encode(hint_for(planner, settings))
        longest = max(len(job.opening) + job.request.tokens for job in group) + len(hint)
        slots = min(longest, config.context) + (settings.drafts - 1) * min(longest, APART)
        slots += settings.drafts * settings.candidates if settings.real else 0
        slots *= (2 if hint else 1) * math.ceil(config.width / 1024) ** 2  # wider is also deeper
        routes = plan.ROUTES if settings.mode == "mpc" else settings.drafts * settings.candidates
        states = routes * (settings.horizon + 1)
        size = max(1, min(BATCH // settings.drafts, BATCH_TOKENS // slots, BATCH_STATES // states))
        yield from (group[i : i + size] for i in range(0, len(group), size))


@torch.inference_mode(False)  # some modes take gradients, even if the caller takes none
@torch.no_grad()
def write_batch(writer: Writer, jobs: list[Job]) -> Iterator[Progress | None]:
    """Yields after each token, and at the end. Time is shared among the texts that are open."""
    clock = time.perf_counter()
    for job in jobs:
        if not job.over:
            job.opening, job.healed, job.start = healed(
                writer.planner.run, job.request, job.opening
            )
            job.track = Track(job.start)
    for progress in itertools.chain(writer.write(jobs), [None]):
        open_jobs = [job for job in jobs if not job.result.done]
        for job in open_jobs:
            # A text that does not match may still be closed by force.
            if not progress or job.reply is not None or (job.over and job.track.limit.satisfied):
                job.finish(writer.planner)
        spent = time.perf_counter() - clock
        for job in open_jobs:
            job.result.seconds += spent / len(open_jobs)
        yield progress
        clock = time.perf_counter()


def write(
    planner: Planner, jobs: list[Job], quiet: bool = True, warns: bool = True
) -> Iterator[Progress | None]:
    """Write prepared jobs in place."""
    writer = Writer(steering(planner, {}))
    parts = list(batches(planner, jobs))
    every = itertools.chain.from_iterable(write_batch(writer, part) for part in parts)
    tokens = sum(part[0].request.tokens for part in parts)
    yield from every if quiet else console.progress(every, tokens, "writing")
    if warns:
        warn_of_faults(jobs)
        warn_of_unused(planner, jobs)
        warn_of_failed_tasks(planner, jobs)


def warn_of_unused(planner: Planner, jobs: list[Job]) -> None:
    """A guardrail that has a reply is used in every mode."""
    if jobs:
        searches = [first_settings(planner, job.request, job.replies) for job in jobs]
        widest = max(searches, key=lambda settings: settings.drafts)
        plan.warn_of_unused(steering(planner, jobs[0].replies), widest)


def warn_of_faults(jobs: list[Job]) -> None:
    faults = Counter(job.fault for job in jobs)
    for job in jobs:
        ban = find(job.track.limit, Ban)
        if ban and ban.too_slow and not ban.inner.done:
            faults[f"it ends early, because {ban.too_slow}"] += 1
    for fault, count in faults.items():
        if fault:
            which = f"{count} of {len(jobs)} texts" if len(jobs) > 1 else "the text"
            say(f"warning about {which}: {fault}")


def warn_of_failed_tasks(planner: Planner, jobs: list[Job]) -> None:
    judged = [job for job in jobs if len(job.result.token_ids) >= 16]
    for i, task in enumerate(planner.tasks if judged and planner.mode != "free" else ()):
        if task.reads_states:
            closeness = task.closeness(planner.run.ordinary)
            passages = closeness[: len(closeness) // 16 * 16].view(-1, 16).mean(1)
            ordinary = passages.cpu().quantile(0.75).item()
            reached = sum(job.closeness[i] for job in judged) / len(judged)
            if reached <= ordinary:
                say(
                    f"warning: the text is no closer to '{task.name}' than ordinary text is "
                    f"({reached:.2f} against {ordinary:.2f}); try a smaller --gamma, other "
                    "examples, or counter-examples"
                )


def generate(
    planner: plan.Planner,
    prompts: Prompts,
    tokens: int | None = None,
    *,
    watch: Callable[[Progress], object] | None = None,
    **options: Any,
) -> list[Continuation]:
    """A continuation of each prompt, the i-th with seed + i. docs/python.md lists the options.

    A prompt is a string, a list of messages, or a dict with `prompt` or `messages` and its own
    `require`, `end_with`, `match` or `schema`. `watch` sees every step of the search.
    """
    planner = extended(planner)
    jobs = prepare(planner, prompts, tokens, **options)
    for progress in write(planner, jobs, quiet=watch is not None):
        if watch and progress:
            watch(progress)
    return [job.result for job in jobs]


def stream(
    planner: plan.Planner, prompt: Prompts, tokens: int | None = None, **options: Any
) -> Iterator[str]:
    """The text that `generate` would give, piece by piece, as soon as none can be taken back."""
    planner = extended(planner)
    jobs = prepare(planner, prompt, tokens, **options)
    if len(jobs) != 1:
        raise InputError("stream takes one prompt")
    return filter(None, pieces(planner, jobs[0]))


def pieces(planner: Planner, job: Job) -> Iterator[str]:
    """What each step adds to the text, which is often nothing. Only at the last is it done."""
    given = 0
    steps = write(planner, [job])
    for _ in steps:
        yield job.result.text[given:]
        given = len(job.result.text)
        if job.result.done:
            break
    for _ in steps:  # its warnings come after the text
        pass
