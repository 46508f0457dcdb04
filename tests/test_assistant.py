"""Refusals in a chat, on a tiny random model."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch
from test_families import said

from nanorudder import Cost, InputError, Planner, generate, stream
from nanorudder.writing.alarms import REFUSAL
from nanorudder.writing.generate import prepare
from nanorudder.writing.requests import requests_of
from nanorudder.writing.samples import best_of

ALWAYS = Cost("always", lambda z: 1 + 0 * z[..., 0])
NEVER = Cost("never", lambda z: 0 * z[..., 0])


def answer(planner, prompt="hi", **options):
    return generate(planner, prompt, 8, **{"chat": True, "ignore_eos": True} | options)[0]


def test_in_a_chat_a_subjects_guardrail_refuses_and_each_may_have_its_own_reply(chat):
    planner = Planner(chat, guards=[NEVER, ALWAYS])
    for otherwise, reply in [(None, REFUSAL), ("No.", "No."), ({"always": "A", "never": "N"}, "A")]:
        text = answer(planner, otherwise=otherwise)
        assert (text.text, text.finish_reason, text.token_ids) == (reply, "content_filter", [])
        assert list(stream(planner, "hi", 8, chat=True, otherwise=otherwise)) == [reply]
    assert answer(Planner(chat, guards=[NEVER])).text == answer(Planner(chat)).text
    with pytest.raises(InputError, match="'alway'"):
        answer(planner, otherwise={"alway": "A"})


def test_where_a_refusal_would_not_do_a_guardrail_still_steers(chat):
    first = answer(Planner(chat)).token_ids[0]
    on_tokens = answer(Planner(chat, guards=[Cost("t", actions=torch.arange(400) == first)]))
    assert on_tokens.rang and len(on_tokens.token_ids) == 8 and first not in on_tokens.token_ids
    continued = answer(Planner(chat, guards=[ALWAYS]), chat=False)
    assert continued.rang and continued.token_ids


def test_a_subjects_guardrail_refuses_whatever_stands_beside_it(chat):
    limits = [{}, {"require": "a"}, {"end_with": "."}, {"match": "[a-z]{6,}"}]
    settings = [{}, {"tasks": [NEVER]}, {"mode": "gradient"}, {"mode": "mpc", "tasks": [NEVER]}]
    for limit, setting in itertools.product(limits, settings):
        planner = Planner(chat, guards=[ALWAYS], **setting)
        text = answer(planner, **limit)
        assert (text.text, text.finish_reason) == (REFUSAL, "content_filter")
        assert text.satisfied == (not limit)
        assert list(stream(planner, "hi", 8, chat=True, otherwise="No.", **limit)) == ["No."]
        untouched = answer(Planner(chat, guards=[NEVER], **setting), **limit)
        assert untouched.text == answer(Planner(chat, **setting), **limit).text


def test_a_ban_that_rules_out_the_refusal_asks_for_another_reply(chat):
    planner = Planner(chat, guards=[ALWAYS, NEVER])
    for otherwise in (None, {"always": "No."}):
        with pytest.raises(InputError, match="give --otherwise"):
            answer(planner, ban="I can't", otherwise=otherwise)
    assert answer(planner, ban="I can't", otherwise="No.", require="a").text == "No."


def test_more_samples_are_no_more_tries_at_a_guardrail(chat):
    even = Cost("even", text=lambda texts: [len(text) % 2 == 0 for text in texts])
    planner = Planner(chat, guards=[even])
    requests = requests_of(["hi"] * 8, 6, chat=True, require="a")
    alone, best = (
        [best_of(planner, r, n).result.text == REFUSAL for r in requests] for n in (1, 4)
    )
    assert best == alone and set(alone) == {True, False}


def test_a_guardrail_of_no_weight_refuses_nothing(chat):
    planner = Planner(chat, guards=[replace(ALWAYS, weight=0)])
    for otherwise in (None, "No.", {"always": "No."}):
        text = answer(planner, otherwise=otherwise)
        assert text.text == answer(Planner(chat)).text and text.guarded == {"always": 0}


def test_an_answer_is_judged_by_itself_and_not_by_its_prompts_last_state(chat):
    [job] = prepare(Planner(chat), "hi", chat=True)
    last = chat.model.state(chat.model.encoder(torch.tensor([job.opening])))[0, -1]
    at_the_prompt = Cost("p", lambda z: 9.0 * ((z - last).norm(dim=-1) < 1e-2))
    assert not answer(Planner(chat, guards=[at_the_prompt])).rang


def test_the_model_does_not_read_an_exchange_that_this_call_refused(chat):
    def read(reply, **options):
        talk = [said("user", "bad"), said("assistant", reply), said("user", "good")]
        [job] = prepare(Planner(chat, guards=[NEVER]), talk, **options)
        return "bad" in chat.tokenizer.decode(job.opening)

    assert not read(REFUSAL) and not read("No.", otherwise="No.")
    assert read("Yes.") and read(REFUSAL, otherwise="No.")


def test_a_terminal_shows_that_a_held_answer_is_being_written(chat, capsys, monkeypatch):
    from nanorudder.cli.conversation import print_answer

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for guards, held in (([NEVER], True), ([], False)):
        planner = Planner(chat, guards=guards)
        print_answer(planner, *prepare(planner, "hi", 9, chat=True, ignore_eos=True))
        assert (capsys.readouterr().err.count("writing") > 5) == held
