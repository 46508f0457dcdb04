"""Conversations and other people's chat templates, on tiny random models."""

import io
import json
from pathlib import Path

import pytest
from conftest import TINY_FIT, trained
from test_families import TEMPLATE, said, save_chat_model

import plan
from console import InputError
from nanorudder import Planner, generate, learned
from nanorudder.cli import conversation
from nanorudder.limits.layer import after_all
from nanorudder.models.tokenizer import PretrainedTokenizer
from nanorudder.writing import prompts
from nanorudder.writing.generate import prepare, write
from nanorudder.writing.hint import hint_for

TALK = [said("system", "be brief"), said("user", "hello"), said("assistant", "hi there ")]
TALK += [said("user", "a question")]
NO_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
)
TRIMMING = TEMPLATE.replace("m.content", "m.content | trim")
NEEDS_NONE = (
    "{% if tools is not none or documents is not none %}{{ tools | length / 0 }}{% endif %}"
)


@pytest.mark.parametrize("template", [TEMPLATE, TRIMMING, NEEDS_NONE + TEMPLATE])
@pytest.mark.parametrize("length", [3, 4])
def test_a_conversation_has_transformers_tokens_and_an_answer_is_continued(template, length):
    theirs, messages, goes_on = save_chat_model(template), TALK[:length], length == 3
    options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
    expected = theirs.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
    run = trained(*TINY_FIT)
    for prompt in (messages, {"messages": messages}, [messages]):
        [job] = prepare(Planner(run), prompt, 2)
        assert job.opening == expected and job.result.prompt == messages[-1 - goes_on]["content"]


@pytest.mark.parametrize("template", [TEMPLATE, TRIMMING])
def test_a_begun_answer_that_ends_in_a_space_is_healed_with_a_hint_too(template):
    save_chat_model(template)
    run = trained(*TINY_FIT)
    planner = Planner(run, [learned(run, ["we sang", "a song"])])
    [job], [bare] = (prepare(planner, [TALK[1], said("assistant", a)], 3) for a in ("hi ", "hi"))
    list(write(planner, [job]))
    assert job.opening == bare.opening
    hinted = prompts.hinted(run, job.request, "a song", job.healed)
    assert hinted == prompts.hinted(run, bare.request, "a song")
    whole = run.tokenizer.decode(job.opening + job.result.token_ids)
    assert whole.rstrip("\ufffd").endswith("\nhi " + job.result.text)


def test_hints_and_system_messages_work_without_a_system_role():
    save_chat_model(NO_SYSTEM + TEMPLATE)
    run = trained(*TINY_FIT)
    planner = Planner(run, [learned(run, ["we sang", "a song"])], drafts=2)
    [text] = generate(planner, TALK, 3, require="a")
    [job] = prepare(planner, TALK, 3, require="a")
    hint = hint_for(planner, plan.choose_settings(planner))
    plain, hinted = map(run.tokenizer.decode, (job.opening, prompts.hinted(run, job.request, hint)))
    assert "be brief\n\nhello" in plain and "we sang" not in plain
    assert "we sang a song\n\na question" in hinted and text.satisfied


def test_only_the_energy_mode_reads_the_proposal():
    save_chat_model()
    run = trained(*TINY_FIT)
    for mode, hint in (("energy", ""), ("mpc", "we sang")):
        planner = Planner(run, [learned(run, ["we sang"])], mode=mode, proposal="free")
        assert hint_for(planner, plan.choose_settings(planner)) == hint


@pytest.mark.parametrize("mode", ["energy", "free"])
def test_an_answer_is_told_of_its_required_words_and_hurried_only_when_it_is_late(mode):
    save_chat_model()
    run = trained(*TINY_FIT)
    planner = Planner(run, mode=mode)
    [answer], [plain] = (prepare(planner, "hi", 20, require="door", chat=c) for c in (True, False))
    assert "words in your answer: door" in run.tokenizer.decode(answer.opening)
    late = after_all(answer.start, run.tokenizer.encode(" a") * 14)
    bonus = [max(limit.wanted().values()) for limit in (answer.start, plain.start, late)]
    assert 3 * bonus[0] < bonus[1] < bonus[2] and 3 * answer.start.owed < plain.start.owed


def test_a_long_conversation_loses_its_oldest_turns_and_keeps_its_system_message():
    save_chat_model(max_position_embeddings=200)
    run = trained(*TINY_FIT)
    turns = [said(role, f"{role} {n}") for n in range(30) for role in ("user", "assistant")]
    [text] = prepare(Planner(run), [TALK[0], *turns[:-1]], 10)
    read = run.tokenizer.decode(text.opening)
    assert read.startswith("system\nbe brief\nuser\n") and "user 20" not in read
    assert "user 28" in read and 140 < len(text.opening) < 190


def test_thinking_is_turned_off_and_a_template_that_thinks_anyway_gets_a_warning(capsys):
    for switch, warned in (("enable_thinking is not false", False), ("true", True)):
        save_chat_model(TEMPLATE + "{% if " + switch + " %}<think>\n{% endif %}")
        PretrainedTokenizer(Path("model")).chat(TALK)
        assert ("opens a thought" in capsys.readouterr().err) == warned


def test_a_base_model_that_ships_a_template_is_fitted_on_plain_text():
    save_chat_model(ends=[0])
    run = trained(*TINY_FIT)
    assert run.frame == run.tokenizer.start and generate(Planner(run), "hi", 1, chat=True)


@pytest.mark.parametrize("messages", [[], [said("tool", "a")], [said("user", 3)], TALK[:1], "a"])
def test_bad_messages_are_refused(run, messages):
    with pytest.raises(InputError, match="message"):
        generate(Planner(run), {"messages": messages})


def test_a_file_of_conversations_and_a_terminal_that_survives_ctrl_c(call, monkeypatch):
    save_chat_model()
    trained(*TINY_FIT)
    Path("talk.json").write_text(json.dumps(TALK))
    [line] = call(plan, "--prompts", "talk.json", "--tokens", 2, "--json").splitlines()
    assert json.loads(line)["prompt"] == "a question"
    seen = []

    def pieces(planner, text):
        seen.append([message["content"] for message in text.request.messages])
        yield "half"
        if len(seen) == 1:
            raise KeyboardInterrupt
        yield " and more"

    monkeypatch.setattr(conversation, "pieces", pieces)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    assert call(plan, "--interactive", "--system", "s") == "half\nhalf and more\n"
    assert seen == [["s", "one"], ["s", "one", "half", "two"]]


def test_messages_in_openais_form_are_read_and_tool_calls_are_refused_by_name():
    save_chat_model()
    planner = Planner(trained(*TINY_FIT))
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    theirs = [said("developer", "be brief"), said("user", parts) | {"tool_calls": None}]
    ours = [said("system", "be brief"), said("user", "one\ntwo")]
    assert prepare(planner, theirs, system="other")[0].opening == prepare(planner, ours)[0].opening
    for cause, message in {
        "tool_calls": said("assistant", "") | {"tool_calls": [{"id": "1"}]},
        "image_url": said("user", [{"type": "image_url", "image_url": {}}]),
        "'tool'": said("tool", "a"),
    }.items():
        with pytest.raises(InputError, match=cause):
            generate(planner, [*ours, message])
