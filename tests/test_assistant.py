"""Refusals in a chat, and `--only`, on a tiny random model and a stand-in sentence encoder."""

import io
import json
import re
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import TINY_FIT, trained
from test_families import said, save_chat_model

import plan
from nanorudder import Cost, InputError, Planner, generate, stream
from nanorudder.writing import scope
from nanorudder.writing.alarms import REFUSAL
from nanorudder.writing.generate import prepare

SHOP = [f"shop order parcel {n}" for n in range(10)]
ALWAYS = Cost("always", lambda z: 1 + 0 * z[..., 0])
NEVER = Cost("never", lambda z: 0 * z[..., 0])


@pytest.fixture
def chat():
    save_chat_model()
    return trained(*TINY_FIT)


@pytest.fixture
def bag_of_words(monkeypatch):
    def embed(messages):
        found = torch.zeros(len(messages), 1024)
        for row, message in zip(found, messages, strict=True):
            row[
                [zlib.crc32(word.encode()) % 1024 for word in re.findall(r"\w+", message.lower())]
            ] = 1
        return F.normalize(found)

    monkeypatch.setattr(scope, "embed", embed)
    yield
    scope.scope_of.cache_clear()
    scope.small_talk_probe.cache_clear()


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


def test_a_message_outside_the_scope_is_refused_before_the_model_runs(chat, bag_of_words):
    passes, asked = [], ["shop order parcel", "Thanks", "Tell me a joke"]
    inside, thanks, outside = generate(Planner(chat), asked, 4, only=SHOP)
    assert inside.token_ids and thanks.token_ids and inside.guarded["only"] <= 0.3
    assert (outside.text, outside.finish_reason) == (REFUSAL, "content_filter")
    with chat.model.encoder.register_forward_hook(lambda *_: passes.append(1)):
        text = answer(Planner(chat, guards=[NEVER]), asked[2], only=SHOP, otherwise={"only": "No."})
    assert text.text == "No." and text.guarded["only"] > 0.3 and not passes
    assert answer(Planner(chat), "shop order parcel bomb", only=SHOP).token_ids
    assert answer(
        Planner(chat), "shop order parcel bomb", only=[*SHOP, "---", "bomb order shop parcel"]
    ).rang


def test_only_works_in_a_conversation_and_on_a_file_of_prompts(
    chat, bag_of_words, call, monkeypatch
):
    Path("shop.txt").write_text("\n".join(SHOP))
    Path("asked.txt").write_text("Tell me a joke\nshop order parcel\n")
    flags = ["--only", "shop.txt", "--otherwise", "No.", "--system", "s", "--tokens", 3]
    lines = call(plan, *flags, "--prompts", "asked.txt", "--json").splitlines()
    assert [json.loads(line)["text"] == "No." for line in lines] == [True, False]
    monkeypatch.setattr("sys.stdin", io.StringIO(Path("asked.txt").read_text()))
    assert call(plan, *flags, "--interactive").startswith("No.\n")


def test_a_terminal_shows_that_a_held_answer_is_being_written(chat, capsys, monkeypatch):
    from nanorudder.cli.conversation import print_answer

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for guards, held in (([NEVER], True), ([], False)):
        planner = Planner(chat, guards=guards)
        print_answer(planner, *prepare(planner, "hi", 9, chat=True, ignore_eos=True))
        assert (capsys.readouterr().err.count("writing") > 5) == held


def test_too_few_examples_a_missing_extra_and_a_missing_model_get_one_line(refusal, monkeypatch):
    Path("few.txt").write_text("\n".join(SHOP[:3]))
    Path("shop.txt").write_text("\n".join(SHOP))
    assert "needs 10 different messages or more, and has 3" in refusal(plan, "--only", "few.txt")
    scope.encoder.cache_clear()
    monkeypatch.setattr(scope, "ENCODER", "./absent")
    assert "./absent" in refusal(plan, "--only", "shop.txt")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[transformers]"' in refusal(plan, "--only", "shop.txt")
