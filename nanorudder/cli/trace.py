"""`plan.py --trace`: each candidate, what the predictor imagined for it, and what decided."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from console import visible
from nanorudder.speed.speculation import GuessingPrefixes
from nanorudder.writing.generate import write
from nanorudder.writing.jobs import Job, labelled
from nanorudder.writing.passes import Progress
from nanorudder.writing.planner import Planner
from runs import Run

AHEAD = 3  # imagined tokens that are shown
KEY = """\
Each token of the text, with the candidates that it was chosen from; > marks it. A candidate's terms
are those of the state after it. The noise and the hint only help to choose, and are no part of the
text's energy. A candidate below the floor has an infinite one.
In brackets are the likeliest next tokens, as the predictor imagines them.
"""


def quoted(run: Run, tokens: list[int]) -> str:
    return visible(repr("".join(run.pieces[token] for token in tokens)))


@torch.no_grad()
def imagined(planner: Planner, z: Tensor, tokens: Tensor) -> list[str]:
    """From the state z (C,), after each of some tokens (K,): the likeliest ones to follow."""
    model = planner.run.model
    if not (planner.run.imagines and planner.imagined):
        return [""] * len(tokens)
    z = z.expand(len(tokens), -1)
    words = []
    for _ in range(AHEAD):
        z = model.imagine(z, tokens)
        tokens = model.logits(model.state.to_h(z)).argmax(-1)
        words.append(tokens)
    return [f"  (imagines {quoted(planner.run, row)})" for row in torch.stack(words, 1).tolist()]


def summed(rivals: list[dict[str, float]], index: int) -> str:
    """One rival's terms. A term that is zero for every rival is left out."""
    shown = [name for name in rivals[index] if any(rival.get(name) for rival in rivals)]
    parts = (f"{name} {rivals[index][name]:+.2f}" for name in shown)
    return f"E {sum(rivals[index].values()):.2f} = {'  '.join(parts)}"


def candidates_terms(planner: Planner, costs: Tensor, ranks: Tensor) -> list[dict[str, float]]:
    """For each candidate, its terms (terms, K), and the rest of what it was ranked by (K,)."""
    rivals = [labelled(planner, column) for column in costs.T.tolist()]
    for rival, rest in zip(rivals, (ranks - costs.sum(0)).tolist(), strict=True):
        rival["noise and hint" if math.isfinite(rest) else "floor"] = rest
    return rivals


def decider(rivals: list[dict[str, float]], chosen: int) -> str:
    """Why the chosen candidate (of K, in the order drawn) beat the one that was drawn first."""
    totals = [sum(rival.values()) for rival in rivals]
    if chosen != totals.index(min(totals)):
        return "a limit decided"
    if chosen == 0:
        return "the first drawn, and the lowest energy"
    name = max(rivals[0], key=lambda name: rivals[0][name] - rivals[chosen].get(name, 0))
    return f"{name} decided"


def token_lines(progress: Progress, row: int) -> Iterator[str]:
    planner, drafts, step = progress.planner, progress.drafts, progress.step
    run, token = planner.run, drafts.tokens[row][-1]
    name = quoted(run, [token])
    prefixes = drafts.prefixes
    if step.costs is not None and step.totals is not None and step.planned[row]:
        candidates = step.candidates[row].tolist()
        terms = candidates_terms(planner, step.costs[:, row], step.totals[row])
        chosen = candidates.index(token) if token in candidates else -1
        yield f"{name}: {decider(terms, chosen)}"
        futures = imagined(planner, drafts.before.z[row], step.candidates[row])
        for k, candidate in enumerate(candidates):
            mark = ">" if k == chosen else " "
            yield f"  {mark} {quoted(run, [candidate]):16} {summed(terms, k)}{futures[k]}"
    elif isinstance(prefixes, GuessingPrefixes) and prefixes.saved:
        yield f"{name}: guessed right, so the encoder has read it already"
    elif isinstance(prefixes, GuessingPrefixes):
        yield f"{name}: guesses: {', '.join(quoted(run, path) for path in prefixes.paths)}"
    else:
        [future] = imagined(planner, drafts.before.z[row], drafts.recent[row, -1:])
        yield f"{name}: {'sampled from the proposal' if step.planned[row] else 'unplanned'}{future}"


def pruning_lines(progress: Progress) -> Iterator[str]:
    planner, step = progress.planner, progress.step
    if step.compared is None:
        return
    rivals = [labelled(planner, column) for column in step.compared.T.tolist()]
    yield "the drafts are compared; > marks those that go on:"
    for row in step.compared.sum(0).argsort(stable=True).tolist():
        mark = ">" if row in step.kept else " "
        text = quoted(planner.run, progress.tracks[row].tokens[-16:])
        yield f"  {mark} {text}  {summed(rivals, row)}"


def print_trace(planner: Planner, job: Job) -> None:
    """A pass is printed when it ends, and it is known which draft became the text."""
    print(KEY)
    stories: list[list[str]] = []  # each draft's lines
    for progress in filter(None, write(planner, [job])):
        step = progress.step
        stories = stories or [[] for _ in step.kept]
        compared = list(pruning_lines(progress))
        for row, limit in enumerate(progress.drafts.before.limits):
            own = [] if limit.done else list(token_lines(progress, row))
            stories[row] = stories[row] + own + compared
        if not all(progress.drafts.limits[row].done for row in step.kept):
            stories = [stories[row] for row in step.kept]
            continue
        tokens = [track.tokens for track in progress.tracks]
        print(*stories[tokens.index(job.track.tokens) if len(tokens) > 1 else 0], sep="\n")
        stories = []
        if job.alarm and job.given_up is progress.tracks[0]:
            lost = job.given_up.limit.text[0 if job.reply else len(job.track.limit.text) :]
            print(visible(f"alarm: {job.alarm}; giving up {lost!r}"))
        elif job.alarm:
            print(visible(f"the way round: {job.track.limit.text!r}"))
    print(visible(repr(job.result.text)))
    print(f"      {summed([job.result.energy], 0)}")
