"""Costs on text, and text that has to match."""

import json
import re
from pathlib import Path
from statistics import fmean

import jsonschema
import pytest
from conftest import TINY_FIT, trained
from test_families import save_chat_model
from test_plan import FOOTBALL, PROMPTS, share

import plan
from nanorudder import Cost, Planner, generate, stream
from nanorudder.text import InputError
from plan import MODES

FIELDS = {"name": {"type": "string", "minLength": 3}, "age": {"type": "integer", "minimum": 10}}
FIELDS |= {"tags": {"type": "array", "items": {"type": "string"}, "minItems": 1}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}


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


def test_a_subclasss_term_counts_without_a_task(run):
    class Mine(Planner):
        def energy(self, drafts):
            lack = [1 - value for value in commas(text.text for text in drafts.rows)]
            return super().energy(drafts) | {"mine": drafts.z.new_tensor(lack)}

    assert share(generate(Mine(run), PROMPTS[:4], 24, ban="zzz"), ",.*,") >= 0.75


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"drafts": 1}])
def test_patterns_hold_in_every_mode_beside_tasks_guardrails_and_bans(
    run, football, no_numbers, settings
):
    planner = Planner(run, [football], [no_numbers], **settings)
    patterns = ["[0-9]{2}/[0-9]{2}", r"[A-Z][a-z ]+\.", "(yes|no|日本)", r"(- [a-z ]+\n){2}"]
    prompts = [{"prompt": "We saw the ", "match": each} for each in patterns] + ["", "We"]
    *texts, first, second = generate(planner, prompts, 56, schema=SCHEMA, ban="the")
    for pattern, text in zip(patterns, texts, strict=True):
        assert re.fullmatch(pattern, text.text) and text.satisfied and "the" not in text.text
    assert texts[0].finish_reason == "stop"
    for text in (first, second):
        jsonschema.validate(json.loads(text.text), SCHEMA)
    assert "".join(stream(planner, "We", 56, schema=SCHEMA, ban="the", seed=5)) == second.text


def test_a_task_steers_inside_a_pattern(run, football):
    masked, steered = (
        generate(Planner(run, tasks), PROMPTS[:18], 24, match=r"( [a-z]+){12}\.")
        for tasks in ([], [football])
    )
    assert share(steered, FOOTBALL) > share(masked, FOOTBALL) + 0.2


def test_a_pattern_holds_in_chat():
    save_chat_model()
    [text] = generate(Planner(trained(*TINY_FIT)), "hi", 12, chat=True, match="[a-z]+ [0-9]!")
    assert re.fullmatch("[a-z]+ [0-9]!", text.text) and text.satisfied


@pytest.mark.parametrize("options", [{"tokens": 3}, {"stop": "7"}, {"ban": "7"}])
def test_a_text_that_cannot_match_says_so(run, capsys, options):
    [text] = generate(Planner(run), "We", match="[0-6]{4}78", **options)
    assert not text.satisfied and "do not match" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--match", r"(a)\1"], "--match"),
        (["--match", "("], "--match"),
        (["--match", "a", "--require", "a"], "do not go with"),
        (["--match", "a", "--schema", "good.json"], "either"),
        (["--schema", "bad.json"], "--schema"),
        (["--schema", "absent.json"], "absent.json"),
    ],
)
def test_a_pattern_that_cannot_be_followed_is_refused_before_any_work(refusal, flags, cause):
    Path("good.json").write_text(json.dumps(SCHEMA))
    Path("bad.json").write_text(json.dumps({"type": "array", "uniqueItems": True}))
    assert cause in refusal(plan, "--run", "nowhere", *flags)
