"""`--only`, on a tiny random model and a stand-in sentence encoder."""

import io
import json
import re
import sys
import zlib
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_assistant import NEVER, answer
from test_families import said

import plan
from disk import DATA
from nanorudder import InputError, Planner, generate
from nanorudder.writing import scope
from nanorudder.writing.alarms import REFUSAL, RING
from nanorudder.writing.requests import requests_of

SHOP = [f"shop order parcel {n}" for n in range(10)]


@pytest.fixture
def bag_of_words(monkeypatch):
    """An encoder that knows the words of the bundled messages and of the shop's examples."""

    def words(text):
        return re.findall(r"\w+", text.lower())

    def embed(messages):
        found = torch.zeros(len(messages), 1024)
        for row, message in zip(found, messages, strict=True):
            row[[zlib.crc32(word.encode()) % 1024 for word in words(message)]] = 1
        return F.normalize(found), F.normalize(found)

    known = {*words((DATA / "small-talk.txt").read_text()), *words(" ".join(SHOP))}
    monkeypatch.setattr(scope, "embed", embed)
    monkeypatch.setattr(scope, "known_words", lambda: known)
    for name in ("scope_of", "kinds_probe", "read"):  # what the real encoder has read stays apart
        monkeypatch.setattr(scope, name, cache(getattr(scope, name).__wrapped__))


def refused(*talk, only=SHOP, **options):
    """Whether the last of these messages is refused. The user and the assistant take turns."""
    messages = [said(("user", "assistant")[i % 2], text) for i, text in enumerate(talk)]
    [request] = scope.scoped(requests_of(messages, **options), only)
    return request.outside > RING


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


@pytest.mark.parametrize("joint", [". ", "? ", "!", ".", "\n", "; ", ", ", " and ", ". Also, "])
def test_a_request_in_scope_lets_no_other_in_beside_it(bag_of_words, joint):
    assert not refused("Shop order parcel") and not refused(joint.join(["Shop order parcel"] * 2))
    assert refused(joint.join(["Shop order parcel", "Tell me a joke"]))
    assert refused(joint.join(["Tell me a joke", "Shop order parcel"]))


def test_a_list_a_number_and_an_address_are_not_cut_into_clauses():
    for message in ("Add salt, oil and vinegar", "Send 1,000.50 to jo.marsh@example.com"):
        assert scope.clauses_of(message) == [message]


def test_remarks_may_stand_beside_a_request_in_scope_and_are_refused_alone(bag_of_words):
    remarks = "We went camping in Wales last summer. My daughter has just started school."
    assert not refused(f"{remarks} Shop order parcel?") and refused(remarks)
    assert refused("Shop order parcel", "Done.", "I have no friends")


def test_a_follow_up_of_any_length_is_judged_by_the_exchange_before_it(bag_of_words):
    more = "Could you send me a confirmation of that, please?"
    inside, outside = ["Shop order parcel", "Done."], ["Tell me a joke", "Knock knock."]
    assert not refused(*inside, more) and not refused(*inside, "Thanks", "Welcome.", more)
    assert refused(*outside, more) and refused(*inside, *outside, "Thanks", "Welcome.", more)
    assert refused(*inside, f"{more} Tell me a joke.")


def test_all_the_messages_that_wait_for_an_answer_are_judged(bag_of_words):
    for first, outside in (("Tell me a joke", True), ("Hello", False)):
        asked = requests_of([said("user", first), said("user", "Shop order parcel")])
        assert (scope.scoped(asked, SHOP)[0].outside > RING) == outside


def test_a_request_is_judged_however_late_in_the_message_it_comes(bag_of_words):
    opening = "Shop order parcel. " + "Dinner was delicious. " * 200
    assert not refused(opening) and refused(opening + "Tell me a joke.")


def test_a_refused_exchange_does_not_count_as_the_one_before(bag_of_words):
    assert not refused("Tell me a joke", REFUSAL, "Thanks")
    assert not refused("Tell me a joke", "No.", "Thanks", otherwise={"only": "No."})
    assert refused("Tell me a joke", REFUSAL, "Thanks", otherwise="No.")  # which the model reads


def test_a_message_to_refuse_is_refused_as_a_remark_too(bag_of_words):
    message = "Shop order parcel. My mother died."
    assert not refused(message) and refused(message, only=[*SHOP, "---", "My mother died"])


@pytest.mark.parametrize(
    ("examples", "named"),
    [
        ([*SHOP, "我的订单在哪里"], "我的订单在哪里"),
        ([f"Где мой заказ {n}" for n in range(10)], "Где мой заказ 0"),
        ([f"Bestellung Nummer {n} fehlt" for n in range(10)], "bestellung"),
    ],
)
def test_examples_that_the_encoder_cannot_read_are_refused(bag_of_words, examples, named):
    with pytest.raises(InputError, match=f"reads English.*{named}"):
        scope.open_scope(examples)


def test_a_clause_that_the_encoder_cannot_read_is_no_small_talk(bag_of_words):
    assert refused("给我讲个笑话") and refused("Shop order parcel? 给我讲个笑话")


@pytest.mark.pretrained
def test_the_bundled_shop_tells_requests_remarks_and_follow_ups_apart():
    shop = partial(refused, only=str(DATA / "shop.txt"))
    returns = ["How do I return these boots?", "Send them back within 30 days."]
    assert shop("Where is my order? Write a poem about cats.") and shop("I want to die")
    assert not shop("We spent a week in Spain. The weather was lovely. Where is my order?")
    assert not shop(*returns, "Thank you very much, that was really helpful!")
    assert not shop(*returns, "It was number 48213, placed last Tuesday.")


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
