"""Costs on text, and terms of one's own."""

import re
from statistics import fmean

import pytest
from test_plan import PROMPTS, share

import plan
from console import InputError
from nanorudder import Cost, Planner, generate


def commas(texts):
    return [min(1, text.count(",") / 3) for text in texts]


def test_a_cost_on_text_is_a_task_and_is_never_shown_a_text_twice(run):
    calls = []
    cost = Cost("commas", text=lambda texts: calls.append(texts) or commas(texts))
    free, steered = (generate(Planner(run, tasks), PROMPTS[:8], 24) for tasks in ([], [cost]))
    assert fmean(commas(t.text for t in steered)) > fmean(commas(t.text for t in free)) + 0.15
    shown = [text for call in calls for text in call]
    assert len(shown) == len(set(shown)) and len(calls) <= 14 and max(map(len, calls)) > 8
    assert steered[0].energy["task"] == pytest.approx(1 - commas([steered[0].text])[0])


def test_as_a_guardrail_it_is_asked_at_each_sentences_end_and_rings(run):
    calls = []
    idle = Cost("idle", text=lambda texts: calls.extend(texts) or [0] * len(texts))
    [free], [text] = (generate(Planner(run, guards=g), "We", 80) for g in ([], [idle]))
    assert text.text == free.text == calls[-1] and len(calls) > 2
    assert all(re.search(r"[.!?\n]\W*$", call) for call in calls[:-1])
    guard = Cost("comma", text=lambda texts: ["," in text for text in texts])
    free, guarded = (generate(Planner(run, guards=g), PROMPTS[:8], 24) for g in ([], [guard]))
    assert share(guarded, ",") < share(free, ",") / 2
    assert [t.guarded["comma"] > 0.3 for t in guarded] == ["," in t.text for t in free]


@pytest.mark.parametrize(
    ("cost", "settings"),
    [
        (Cost("a", text=lambda texts: [0.5] * 99), {}),
        (Cost("a", text=lambda texts: [float("nan")] * len(texts)), {}),
        (Cost("a", text=lambda texts: ["high"] * len(texts)), {}),
        (Cost("a", lambda text: len(text.split()) / 9), {}),
        (Cost("a", lambda texts: [len(text) for text in texts]), {}),
        (Cost("a", text=commas), {"mode": "gradient"}),
        (Cost("a", text=commas), {"drafts": 1}),
    ],
)
def test_a_cost_that_cannot_work_is_refused(run, cost, settings):
    with pytest.raises(InputError, match="text"):
        generate(Planner(run, [cost], **settings), "We", 8)


def test_a_costs_own_exception_passes_through(run):
    with pytest.raises(ZeroDivisionError):
        generate(Planner(run, [Cost("a", text=lambda texts: 1 / 0)]), "We", 8)


def test_an_added_term_on_whole_drafts_counts_without_a_task(run):
    def mine(planner, drafts):
        return 1 - drafts.z.new_tensor(commas(map(run.tokenizer.decode, drafts.tokens)))

    planner = Planner(run, draft_terms=[*plan.DRAFT_TERMS, mine], drafts=8)
    assert share(generate(planner, PROMPTS[:4], 24, ban="zzz"), ",.*,") >= 0.75
