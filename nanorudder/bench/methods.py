"""Writing a row's texts: the planner with some settings, or one of the baselines."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

from costs import TARGET, learned
from nanorudder.bench.cases import Case, Method, Table
from nanorudder.writing.generate import generate
from nanorudder.writing.jobs import Continuation
from nanorudder.writing.planner import Planner
from runs import Run


def write_cases(run: Run, table: Table, method: Method, seed: int) -> list[list[Continuation]]:
    """The texts of each case. Neighbours that need the same planner are written together."""
    written: list[list[Continuation]] = []
    alike = itertools.groupby(table.cases, lambda c: (c.tasks, c.guards, c.limits.get("ban")))
    for index, (_, group) in enumerate(alike):
        cases = list(group)
        settings = dict(method)
        with ExitStack() as patches:  # an ablation changes a constant, such as "plan.ECHO"
            for name in [name for name in settings if "." in name]:
                patches.enter_context(patch(name, settings.pop(name)))
            texts = iter(write_group(run, cases, settings, table.tokens, seed + 1000 * index))
        written += [[next(texts) for _ in case.prompts] for case in cases]
    return written


def write_group(
    run: Run, cases: list[Case], settings: Method, tokens: int, seed: int
) -> list[Continuation]:
    """`limits`, `prompting` and `target` are the bench's own settings; the rest are Planner's."""
    limited = settings.pop("limits", True)
    prompting = settings.pop("prompting", False)
    target = settings.pop("target", TARGET)
    prompts = [
        {"prompt": case.prompting(prompt) if prompting else prompt}
        | {key: value for key, value in case.limits.items() if limited and key != "ban"}
        for case in cases
        for prompt in case.prompts
    ]
    ban = cases[0].limits.get("ban", ()) if limited else ()
    tasks = [replace(learned(run, name), target=target) for name in cases[0].tasks]
    guards = [learned(run, name) for name in cases[0].guards if limited]
    settings.setdefault("residual", "none")
    planner = Planner(run, tasks, guards, **settings)
    return generate(planner, prompts, tokens, seed=seed, ban=ban)
