"""The loops round plan.search. A text is written in one or more passes, each a search of its own.

    steer    the planner's search, from the prompt to the end
    listen   one unsteered draft, until a guardrail or a ban rings
    go round the planner's search, from the start of the sentence that rang to the end of one
    close    the tokens that finish a pattern whose room has run out

With something to reach there is one `steer`. With only something to keep away from, `listen` and
`go round` take turns, so a guardrail that is never touched changes nothing.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

import plan
from nanorudder.limits.bans import Ban
from nanorudder.limits.closing import closing, why_unmatched
from nanorudder.limits.layer import after_all, find
from nanorudder.limits.spans import Forced, UntilSentenceEnd
from nanorudder.limits.spelling import spelled
from nanorudder.limits.words import ends_sentence
from nanorudder.speed.speculation import guessing
from nanorudder.writing import alarms, prompts
from nanorudder.writing.alarms import RING
from nanorudder.writing.drafts import Drafts
from nanorudder.writing.hint import Hinted, hint_for
from nanorudder.writing.jobs import Job, Moment, Track, labelled
from nanorudder.writing.planner import Cost, Planner
from nanorudder.writing.requests import Request
from nanorudder.writing.terms import Doomed, TextCosts, blocked, with_terms
from plan import Settings, Step
from wm import Prefixes

ROUND = 7_919_001  # between the seeds of a text's passes, for each token written before


class Progress(NamedTuple):
    """One token of one pass."""

    planner: Planner  # with the terms of this pass
    drafts: Drafts  # which change at the next token
    step: Step
    tracks: list[Track]  # of each draft
    jobs: list[Job]


def steering(planner: Planner, replies: dict[str, str]) -> Planner:
    """Without the guardrails that only wait for their alarm, and those of no weight."""
    guards = [guard for guard in planner.guards if guard.weight and guard.name not in replies]
    return planner if len(guards) == len(planner.guards) else replace(planner, guards=guards)


def first_settings(planner: Planner, request: Request, replies: dict[str, str]) -> Settings:
    """Those of a text's first pass. They are `free` if it listens."""
    if planner.mode != "energy":
        return plan.choose_settings(steering(planner, replies))
    if planner.has_aim or request.requires:
        return plan.steering_settings(planner)
    return Settings("free", planner.temperature)


def doomed_by(sentence: tuple[Moment, ...], chance: float) -> Doomed:
    """For each token of a sentence that rang, the chance of going on to a forbidden last one."""
    doomed: Doomed = {}
    for moment in reversed(sentence[:-1]):
        doomed.setdefault(moment.token, chance)
        chance *= moment.log_p.exp().item()
    return doomed


@dataclass
class Writer:
    planner: Planner
    texts: TextCosts = field(default_factory=TextCosts)

    def write(self, jobs: list[Job]) -> Iterator[Progress]:
        """Write a batch of jobs that are searched alike."""
        settings = first_settings(self.planner, jobs[0].request, jobs[0].replies)
        while going := [job for job in jobs if not job.over]:
            if settings.mode != "free":
                yield from self.steer(going, settings)
                continue
            yield from self.listen(going, settings)
            if rung := [job for job in going if not job.over]:
                yield from self.go_round(rung)
        for job in jobs:
            if job.request.grammar and job.reply is None and not job.track.limit.satisfied:
                yield from self.close(job)

    def follow(self, planner: Planner, settings: Settings, jobs: list[Job]) -> Iterator[Progress]:
        """Run plan.search on from where the jobs are, and keep a track of each draft."""
        run, first = planner.run, jobs[0]
        starts = []
        for job in jobs:
            limit: Any = job.track.limit
            seed = job.request.seed + ROUND * len(job.track.moments)
            starts.append(plan.Prompt(job.opening + job.track.tokens, limit, seed))
        encode: Callable[..., Prefixes] = run.prefixes
        if hint := hint_for(planner, settings):
            hinted = [prompts.hinted(run, j.request, hint, j.healed) + j.track.tokens for j in jobs]
            encode = partial(Hinted, encode, hinted)
        elif settings.mode == "free" and len(jobs) == 1 and planner.imagined:
            encode = (
                guessing(run, planner.speculate, settings.temperature, starts[0].seed) or encode
            )
        prefixes = encode(run.model, [start.tokens for start in starts], settings.drafts)
        drafts = Drafts(planner, settings, starts, prefixes)

        guards, answer = first.guards, first.request.answer
        tracks = [job.track for job in jobs for _ in range(settings.drafts)]
        for row, track in enumerate(tracks):
            if guards and track.near is None:
                near = alarms.first_nearness(guards, drafts.z[row], answer)
                tracks[row] = track._replace(near=near)
        steered = {guard.name for guard in planner.guards if settings.mode != "free"}
        for step in plan.search(planner, drafts):
            tracks = self.extended(tracks, drafts, step.planned, guards, answer, steered)
            yield Progress(planner, drafts, step, tracks, jobs)
            tracks = [tracks[row] for row in step.kept]

    def extended(
        self,
        tracks: list[Track],
        drafts: Drafts,
        planned: list[bool],
        guards: list[Cost],
        answer: bool,
        steered: set[str],
    ) -> list[Track]:
        """The figures stay on the device, so that the search does not have to wait for them."""
        log_p = drafts.log_p.gather(1, drafts.recent[:, -1:])[:, 0]
        near = levels = log_p.new_zeros(len(tracks), 0)
        if guards:
            before: Any = [track.near for track in tracks]
            near, levels = alarms.listen(guards, torch.stack(before), drafts, answer, steered)
        later = []
        for row, limit in enumerate(drafts.limits):
            if drafts.before.limits[row].done or spelled(limit).stopped:  # no token has come
                later.append(tracks[row]._replace(limit=limit))
                continue
            states = drafts.before.z[row], drafts.z[row]
            found = levels[row], drafts.features[row, -1:].clone()
            moment = Moment(drafts.tokens[row][-1], planned[row], log_p[row], *states, *found)
            later.append(Track(limit, (*tracks[row].moments, moment), near[row]))
        return later

    def steer(
        self, jobs: list[Job], settings: Settings, doomed: list[Doomed] | None = None
    ) -> Iterator[Progress]:
        """Until each job's drafts are all done. Its track is then that of the lowest energy."""
        planner = steering(self.planner, jobs[0].replies)
        planner = with_terms(planner, settings, [job.request for job in jobs], self.texts, doomed)
        going = dict(enumerate(jobs))
        D = settings.drafts
        for progress in self.follow(planner, settings, jobs):
            for i, job in list(going.items()):
                rows = progress.step.kept[i * D : (i + 1) * D]  # pruning may drop the last open one
                tracks = [progress.tracks[row] for row in rows]
                if not all(track.limit.done for track in tracks):
                    job.settle(os.path.commonprefix([track.limit.settled for track in tracks]))
                    continue
                best = self.note_energy(planner, progress.drafts, job, rows)
                job.track = progress.tracks[best]
                for figures in job.track.figures(job.guards):
                    job.hear(figures)
                job.hear(alarms.verdicts(job.guards, self.texts, job.track.limit.text))
                del going[i]
            yield progress

    def note_energy(self, planner: Planner, drafts: Drafts, job: Job, rows: list[int]) -> int:
        """Of these rows, the one of lowest energy. Its terms become the result's."""
        terms = plan.draft_energy(planner, drafts)
        best = rows[int(terms.sum(0)[rows].argmin())]
        job.result.energy = labelled(planner, terms[:, best].tolist())
        return best

    def listen(self, jobs: list[Job], settings: Settings) -> Iterator[Progress]:
        """Until each job is done or has an alarm. Its track only moves on by whole sentences."""
        requests = [job.request for job in jobs]
        planner = with_terms(self.planner, settings, requests, self.texts)
        going = dict(enumerate(jobs))
        for job in jobs:
            job.alarm = ""
        for progress in self.follow(planner, settings, jobs):
            drafts = progress.drafts
            for row, job in list(going.items()):
                track = progress.tracks[row]
                at_an_end = ends_sentence(track.limit.text) and track.heard == len(track.moments)
                resting = track.limit.done or at_an_end
                job.alarm = self.alarm(job, progress, row, resting)
                if job.alarm:
                    job.given_up = track
                    chance = blocked(planner, drafts.before)[row].item()
                    job.doomed = doomed_by(track.moments[len(job.track.moments) :], chance)
                    drafts.limits[row] = track.limit.ended()  # so the search leaves it
                elif resting or not (job.guards or job.request.bans):
                    job.track = track
                    job.settle(track.limit.settled)
                if job.alarm or track.limit.done:
                    self.note_energy(planner, drafts, job, [row])
                    del going[row]
            yield progress

    def alarm(self, job: Job, progress: Progress, row: int, resting: bool) -> str:
        """What rings at this token, if anything does."""
        step, track = progress.step, progress.tracks[row]
        before = progress.drafts.before.limits[row]
        ban = find(before, Ban)
        if ban and self.planner.mode == "energy" and not ban.after(int(step.candidates[row, 0])):
            return "a ban"
        found = track.figures(job.guards, first=job.track.heard)
        if resting:
            found.append(alarms.verdicts(job.guards, self.texts, track.limit.text))
        for figures in found:
            job.hear(figures)
        rang = [name for figures in found for name, figure in figures.items() if figure > RING]
        return f"the guardrail '{rang[0]}'" if rang else ""

    def go_round(self, jobs: list[Job]) -> Iterator[Progress]:
        for job in jobs:
            assert job.given_up is not None
            danger = max(job.given_up.limit.written, job.track.limit.written + 1)
            job.track = job.track._replace(limit=UntilSentenceEnd(job.track.limit, danger))
        settings = plan.steering_settings(self.planner)
        for progress in self.steer(jobs, settings, [job.doomed for job in jobs]):
            for job in jobs:
                if isinstance(limit := job.track.limit, UntilSentenceEnd) and limit.done:
                    job.track = job.track._replace(limit=limit.inner)
            yield progress

    def close(self, job: Job) -> Iterator[Progress]:
        found = closing(job.start, job.track.tokens)
        if found is None:
            job.fault = f"it does not match: {why_unmatched(job.start, job.track.limit)}"
            return
        kept, tokens = found
        advice = (
            "a --ban or a --stop was in its way" if job.track.limit.room else "try more --tokens"
        )
        limit = after_all(job.start, job.track.tokens[:kept])
        job.track = Track(Forced(limit, tokens), job.track.moments[:kept])
        job.fault = f"it was closed by force, so its last values are made up; {advice}"
        if tokens:
            energy = job.result.energy  # that of what the search chose
            yield from self.steer([job], Settings("free", 0))
            job.result.energy = energy
