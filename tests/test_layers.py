"""Each limit by itself, on a tokenizer of bytes and one-letter words."""

import pytest
import torch
from planted import TOKENIZER, planted, token

from nanorudder.limits.layer import after_all
from nanorudder.limits.spans import FirstToken, Forced, UntilSentenceEnd
from nanorudder.writing.requests import limit_of, requests_of

RUN = planted({"a": {"a": 1}})


def limit(prompt="x", tokens=50, run=RUN, **options):
    return limit_of(run, *requests_of(prompt, tokens, **options))


def after(start, text):
    return after_all(start, TOKENIZER.encode(text))


def test_a_length_bars_the_end_until_its_least_and_is_done_with_its_room():
    first = limit(tokens=2, min_tokens=1)
    second = first.after(token("a"))
    assert (first.mask[token("$")], second.mask[token("$")]) == (False, True)
    assert not second.done and second.after(token("a")).done and second.after(token("$")).done


@pytest.mark.parametrize(
    "options", [{}, {"stop": "b c"}, {"ban": "b c"}, {"require": "b"}, {"match": "( [a-z])+"}]
)
def test_no_limit_is_changed_by_what_comes_after_it(options):
    first = after(limit(**options), " a")
    before = first.text, first.room, first.satisfied, first.mask.clone(), first.wanted()
    assert after(first, " b").text == " a b" and after(first, " d").text == " a d"
    assert (first.text, first.room, first.satisfied) == before[:3]
    assert torch.equal(first.mask, before[3]) and first.wanted() == before[4]
    with pytest.raises(AttributeError):
        first.inner = None


def test_no_half_character_and_nothing_of_a_stop_string_is_settled():
    text, seen = limit(stop="END"), []
    for byte in "é😀 EN END".encode():
        text = text.after(byte)
        seen.append(text.settled)
    assert text.done and text.stopped and text.text == seen[-1] == "é😀 EN "
    assert all(text.text.startswith(part) for part in seen)


def test_a_stop_string_is_ordinary_text_before_the_least_tokens():
    assert after(limit(stop="b", min_tokens=2), " b a b").text == " b a "


def test_a_ban_holds_across_tokens_and_where_a_stop_string_cuts_the_text():
    assert after(limit(ban="a b"), " a c") and not after(limit(ban="a b"), " a b")
    assert not after(limit(ban=r"A\Z", stop="B"), "AB")


def test_a_requirement_allows_only_what_leaves_room_for_it():
    start = limit(tokens=2, require="b")
    assert start.owed and token("b") in start.wanted() and not start.after(token("$"))
    assert not after(start, " a a") and after(start, " a b").satisfied
    assert not after(start, " b").wanted() and not after(start, " b").owed


def test_a_pattern_is_only_a_mask_and_wants_nothing_however_late():
    start = limit("x ", tokens=2, match="[AB]{2}")
    assert start.mask.nonzero()[:, 0].tolist() == [ord("A"), ord("B")] and not start.wanted()
    assert not after(start, "C") and after(start, "AB").satisfied


def test_the_limits_of_a_part_of_a_text():
    first = FirstToken(limit(), [token("b")])
    assert first.mask.sum() == 1 and not after(first, " a") and after(first, " b").mask.sum() > 9
    until = UntilSentenceEnd(limit(), 3)
    assert not after(until, " a.").done and after(until, " a. b.").done
    forced = Forced(limit(), (token("b"), token("c")))
    assert forced.mask.sum() == 1 and not after(forced, " c") and after(forced, " b c").done
