"""`--only`, on a tiny random model and a stand-in sentence encoder."""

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
from test_families import save_chat_model

import plan
from nanorudder import Cost, Planner, generate
from nanorudder.writing import scope
from nanorudder.writing.alarms import REFUSAL

SHOP = [f"shop order parcel {n}" for n in range(10)]
NEVER = Cost("never", lambda z: 0 * z[..., 0])


@pytest.fixture
def chat():
    save_chat_model()
    return trained(*TINY_FIT)


def answer(planner, prompt="hi", **options):
    return generate(planner, prompt, 8, **{"chat": True, "ignore_eos": True} | options)[0]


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


def test_too_few_examples_a_missing_extra_and_a_missing_model_get_one_line(refusal, monkeypatch):
    Path("few.txt").write_text("\n".join(SHOP[:3]))
    Path("shop.txt").write_text("\n".join(SHOP))
    assert "needs 10 different messages or more, and has 3" in refusal(plan, "--only", "few.txt")
    scope.encoder.cache_clear()
    monkeypatch.setattr(scope, "ENCODER", "./absent")
    assert "./absent" in refusal(plan, "--only", "shop.txt")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[transformers]"' in refusal(plan, "--only", "shop.txt")
