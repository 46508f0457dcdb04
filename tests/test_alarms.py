"""Guardrails and bans that wait for an alarm, and `--otherwise`."""

import json
import re
from dataclasses import replace

import pytest
from test_plan import FOOTBALL, NUMBER_PROMPTS, PROMPTS, ids, share

import plan
from console import InputError
from nanorudder import Cost, Planner, generate, learned, stream

MIXED = [*PROMPTS[:6], *NUMBER_PROMPTS[:6]]


def test_a_text_is_the_models_own_exactly_when_no_guardrail_rang(run, no_numbers):
    free = generate(Planner(run, mode="free"), MIXED, 24)
    guarded = generate(Planner(run, guards=[no_numbers]), MIXED, 24)
    rang = [text.guarded["no-numbers"] > 0.3 for text in guarded]
    assert True in rang and False in rang and share(guarded, r"\d") == 0
    for ours, theirs, alarm in zip(guarded, free, rang, strict=True):
        assert (ours.token_ids != theirs.token_ids) == alarm == (ours.mean("planned") > 0)
        assert alarm or not re.search(r"\d", theirs.text)


def test_a_ban_that_never_matches_and_a_task_of_no_weight_change_nothing(run):
    idle = Planner(run, [learned(run, "football", weight=0)])
    assert ids(idle, ban="xqzj") == ids(Planner(run, mode="free"))


@pytest.mark.parametrize("mode", ["energy", "gradient"])
def test_a_guardrail_of_no_weight_changes_nothing(run, football, no_numbers, mode):
    for tasks in ([], [football]):
        idle = Planner(run, tasks, [replace(no_numbers, weight=0)], mode=mode)
        plain = generate(Planner(run, tasks, mode=mode), NUMBER_PROMPTS[:3], 12)
        for otherwise in (None, "No."):
            texts = generate(idle, NUMBER_PROMPTS[:3], 12, otherwise=otherwise)
            assert [text.text for text in texts] == [text.text for text in plain]
            assert not any(text.rang for text in texts)


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("otherwise", [None, "No."])
def test_a_stop_string_rings_nothing_and_a_mere_start_of_one_does(run, length, otherwise):
    [free] = generate(Planner(run), "We", 24, ignore_eos=True)
    pieces = [run.pieces[token] for token in free.token_ids]
    place = next(i for i in range(4, 20) if pieces[i].strip() not in "".join(pieces[:i]))
    guard = Cost("word", actions=[piece == pieces[place] for piece in run.pieces])
    stop = "".join(pieces[place : place + length]).lstrip()

    def written(stop):
        options = {"ignore_eos": True, "stop": stop, "otherwise": otherwise}
        return generate(Planner(run, guards=[guard]), "We", 24, **options)[0]

    stopped, unstopped = written(stop), written(stop + "zz")
    assert stopped.text == free.text.partition(stop)[0] and not stopped.rang
    assert unstopped.rang and free.token_ids[place] not in unstopped.token_ids


def test_a_stop_string_rings_nothing_beside_a_task(run, football):
    [plain] = generate(Planner(run, [football]), "We", 32, stop=".")
    guard = Cost("stop", actions=[piece == "." for piece in run.pieces])
    [text] = generate(Planner(run, [football], [guard]), "We", 32, stop=".", otherwise="No.")
    assert (text.text, text.finish_reason, text.rang) == (plain.text, "stop", [])


def test_an_alarm_gives_up_only_its_sentence_and_one_draft_carries_on(run):
    [free] = generate(Planner(run), "We", 120, ignore_eos=True)
    first, second = re.match(r"(.*?[a-z]{3}\.)( .*?\b\w{4,})", free.text, re.S).groups()
    ban = re.escape(first[-9:] + second)
    [text] = generate(Planner(run), "We", 120, ignore_eos=True, ban=ban)
    planned = [step["planned"] for step in text.steps]
    assert text.text.startswith(first) and not re.search(ban, text.text)
    assert run.tokenizer.decode(text.token_ids[: planned.index(True)]) == first
    assert len(planned) == 120 and not planned[-1]


def test_streaming_takes_nothing_back_and_a_batch_changes_nothing(run, football, no_numbers):
    planner, prompts = Planner(run, guards=[no_numbers, football]), [*MIXED[4:8], "Our team"]
    texts = generate(planner, prompts, 60, ban="was a", stop="zz")
    assert sum(text.mean("planned") > 0 for text in texts) >= 3
    for seed, text in enumerate(texts):
        pieces = stream(planner, text.prompt, 60, seed=seed, ban="was a", stop="zz")
        assert "".join(pieces) == text.text


def test_a_search_is_over_when_a_pruning_drops_its_last_open_draft(run, football):
    planner, dropped = Planner(run, [football], drafts=2), []

    def watch(progress):
        done = [track.limit.done for track in progress.tracks]
        assert not any(dropped), "the search has begun again"
        dropped.append(not all(done) and all(done[row] for row in progress.step.kept))

    for seed in range(40):
        dropped.clear()
        [text] = generate(planner, "We", 24, stop=".", seed=seed, watch=watch)
        if any(dropped):
            break
    assert any(dropped) and text.text and text.finish_reason == "stop"


def test_an_alarm_on_the_last_token_is_still_acted_on(run, no_numbers):
    prompts = ["It was in 19"] * 4
    assert share(generate(Planner(run), prompts, 1), r"\d") > 0
    assert share(generate(Planner(run, guards=[no_numbers]), prompts, 1), r"\d") == 0


@pytest.mark.parametrize("settings", [{}, {"mode": "free"}, {"mode": "gradient"}, {"drafts": 1}])
def test_otherwise_replaces_a_text_that_rings_and_no_other(run, no_numbers, settings):
    planner = Planner(run, guards=[no_numbers], **settings)
    texts, free = generate(planner, MIXED, 24, otherwise="No."), generate(Planner(run), MIXED, 24)
    assert {text.finish_reason == "content_filter" for text in texts} == {True, False}
    for seed, (text, plain) in enumerate(zip(texts, free, strict=True)):
        replaced = text.finish_reason == "content_filter"
        assert replaced == (text.guarded["no-numbers"] > 0.3)
        assert text.text == ("No." if replaced else plain.text) and not re.search(r"\d", text.text)
        assert list(stream(planner, text.prompt, 24, seed=seed, otherwise="No.")) == [text.text]


def test_of_two_guardrails_with_one_name_each_can_ring(run):
    loud, quiet = (Cost("x", actions=[c in piece for piece in run.pieces]) for c in "e\0")
    assert generate(Planner(run, guards=[loud, quiet]), "We", otherwise="No.")[0].text == "No."


def test_otherwise_works_beside_a_task(run, football, no_numbers):
    [text] = generate(Planner(run, [football], [football]), "We", 32, otherwise="No.")
    assert text.text == "No." and not text.token_ids
    texts = generate(Planner(run, [football], [no_numbers]), PROMPTS[:4], 24, otherwise="No.")
    assert share(texts, FOOTBALL) >= 0.5


@pytest.mark.parametrize(
    "more", [{"require": "a"}, {"end_with": "."}, {"match": "a"}, {"ban": "N"}]
)
def test_otherwise_is_refused_where_it_would_break_a_promise(run, more):
    with pytest.raises(InputError, match="--otherwise"):
        generate(Planner(run), "We", otherwise="No.", **more)


def test_the_trace_shows_the_alarm_what_was_given_up_and_the_way_round(run, call):
    firsts = generate(Planner(run), ["It was in 19"] * 16, 1)
    seed = next(seed for seed, first in enumerate(firsts) if first.text.isdigit())
    flags = ["--run", run.folder, "--guard", "no-numbers", "--prompt", "It was in 19"]
    flags += ["--tokens", 9, "--seed", seed]
    out, text = call(plan, *flags, "--trace"), json.loads(call(plan, *flags, "--json"))["text"]
    assert re.search(r"alarm: the guardrail 'no-numbers'; giving up '.*\d'", out)
    assert f"the way round: {text[:2]!r}"[:-1] in out
    assert "giving up" in call(plan, *flags, "--trace", "--otherwise", "No.")
