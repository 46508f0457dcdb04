"""Refusals in a chat, on a tiny random model."""

import sys

import pytest
import torch
from conftest import TINY_FIT, trained
from test_families import said, save_chat_model

from nanorudder import Cost, InputError, Planner, generate, stream
from nanorudder.writing.alarms import REFUSAL
from nanorudder.writing.generate import prepare

ALWAYS = Cost("always", lambda z: 1 + 0 * z[..., 0])
NEVER = Cost("never", lambda z: 0 * z[..., 0])


@pytest.fixture
def chat():
    save_chat_model()
    return trained(*TINY_FIT)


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
    planner = Planner(chat, guards=[ALWAYS])
    others = [{"require": "a"}, {"match": "[a-z]{6,}"}, {"chat": False}, {"ban": "help"}]
    texts = [answer(planner, **more) for more in others] + [
        answer(Planner(chat, [NEVER], [ALWAYS]))
    ]
    assert all(text.rang and text.token_ids and text.satisfied for text in texts)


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
