"""`--match` and `--schema`: a mask, a forced close, and a true account of a text that fails."""

import json
import re
import signal
from pathlib import Path

import jsonschema
import pytest
from conftest import TINY_FIT, trained
from planted import evenly, planted
from test_families import save_chat_model
from test_plan import FOOTBALL, PROMPTS, share

import plan
from nanorudder import InputError, Planner, generate, stream
from nanorudder.limits import grammars, patterns
from nanorudder.limits.closing import closing
from nanorudder.limits.layer import after_all
from nanorudder.writing.generate import prepare
from plan import MODES

FIELDS = {"name": {"type": "string", "minLength": 3}, "age": {"type": "integer", "minimum": 10}}
FIELDS |= {"tags": {"type": "array", "items": {"type": "string"}, "minItems": 1}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}
RAMBLING = Planner(planted({'abcd"\n': evenly("abcd")}))


def reciting(text):
    """A model that writes this text after a line end. No character of it may come twice."""
    run = planted({})
    spelled = [*b"\n", *text.encode(), run.tokenizer.eos]
    for before, after in zip(spelled, spelled[1:], strict=False):  # noqa: RUF007
        run.model.encoder.unembedding[after, before] = 30
    return run


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"drafts": 1}])
def test_patterns_hold_in_every_mode_beside_tasks_guardrails_and_bans(
    run, football, no_numbers, settings
):
    planner = Planner(run, [football], [no_numbers], **settings)
    regexes = ["[0-9]{2}/[0-9]{2}", r"[A-Z][a-z ]+\.", "(yes|no|日本)", r"(- [a-z ]+\n){2}"]
    prompts = [{"prompt": "We saw the ", "match": each} for each in regexes] + ["", "We"]
    *texts, first, second = generate(planner, prompts, 56, schema=SCHEMA, ban="the")
    for regex, text in zip(regexes, texts, strict=True):
        assert re.fullmatch(regex, text.text) and text.satisfied and "the" not in text.text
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


@pytest.mark.parametrize("tokens", [None, 10])
def test_a_value_that_fits_is_not_cut_short_however_tight_the_room(tokens):
    planner = Planner(reciting("[1234567]"))
    schema = {"type": "array", "items": {"type": "integer"}}
    [text] = generate(planner, "\n", tokens, schema=schema, heal=False)
    assert (text.text, text.finish_reason, text.satisfied) == ("[1234567]", "stop", True)


def test_a_ban_or_a_guardrail_that_is_not_touched_changes_no_value(run, football):
    asked = {"tokens": 24, "match": r"( [0-9]{1,3}){4}\."}
    plain = [text.text for text in generate(Planner(run), PROMPTS[:6], **asked)]
    idle = Planner(run, guards=[football.__class__("far", lambda z: 0 * z[..., 0])])
    assert [text.text for text in generate(idle, PROMPTS[:6], ban="zebra", **asked)] == plain


def test_a_pattern_has_512_tokens_and_a_forced_close_says_length_and_streams(capsys):
    [text] = generate(RAMBLING, "\n", schema={"type": "string"})
    assert 500 < len(text.token_ids) <= 512 and len(json.loads(text.text)) > 900
    assert text.satisfied and text.finish_reason == "length"
    assert "closed by force" in capsys.readouterr().err
    pieces = list(stream(RAMBLING, "\n", schema={"type": "string"}))
    assert "".join(pieces) == text.text and len(pieces) > 512 - patterns.CLOSING - 9


@pytest.mark.parametrize(
    "asked",
    [
        {"match": ".*dog.*"},
        {"match": ".*dog.*cat.*"},
        {"match": r".* dog\."},
        {"match": r".*Answer: \d+"},
        {"match": r".+ because .+\."},
        {"schema": {"type": "string", "pattern": "^[ a-d]*the end$"}},
        {"match": "[ a-d]*[а-я]+"},  # noqa: RUF001
        {"match": r"[ a-d]*\p{Greek}{2}"},
        {"match": r"[ a-d.]+@[a-z]+\.(com|org)"},
        {"schema": {"type": "array", "prefixItems": [{"type": "string"}], "minItems": 1}},
        {"schema": {"type": "string", "minLength": 100}, "tokens": 110},
        {
            "schema": {
                "type": "object",
                "properties": {"a": {"type": "string"}, "b": {"enum": ["日本", "Δρόμος"]}},
                "required": ["a", "b"],
            }
        },
    ],
)
def test_a_pattern_closes_when_there_is_room(asked):
    [text] = generate(RAMBLING, "\n", **{"tokens": 40} | asked)
    assert text.satisfied and len(text.token_ids) <= asked.get("tokens", 40)
    if "schema" in asked:
        jsonschema.validate(json.loads(text.text), asked["schema"])
    else:
        assert re.fullmatch(asked["match"].replace(r"\p{Greek}", r"[^\0-~]"), text.text)


@pytest.mark.parametrize(
    "form",
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"],
)
def test_a_string_of_any_format_can_be_closed_by_force(form):
    grammar = prepare(RAMBLING, "\n", schema={"type": "string", "format": form})[0].start
    _, tokens = closing(grammar, ())
    assert after_all(grammar, tokens).satisfied


def test_on_a_base_model_one_space_may_join_the_prompt_and_the_match():
    run = planted({"a": {"c": 0.9, "B": 0.1}})
    [joined], [after_space] = (
        generate(Planner(run, temperature=0), prompt, match="B|c", heal=False)
        for prompt in (" a", " a ")
    )
    assert joined.text == " c" and joined.satisfied and " " not in after_space.text


@pytest.mark.parametrize("regex", [" [A-Z]", "( [A-Z]){2}", r"\s[A-Z]", " ?[A-Z]"])
def test_a_pattern_that_begins_with_a_space_gets_no_second_one(regex):
    fond_of_spaces = planted({"a B": {" ": 0.9, "B": 0.1}})
    [text] = generate(Planner(fond_of_spaces, temperature=0), " a", match=regex, heal=False)
    assert re.fullmatch(regex, text.text) and text.text.startswith(" B") and text.satisfied


@pytest.mark.parametrize("regex", ["[a-z]+ [0-9]!", " a", "a t"])
def test_an_answers_first_token_is_matched_as_it_is_decoded(regex):
    save_chat_model()
    run = trained(*TINY_FIT)
    [spaced] = run.tokenizer.encode("a")  # which has a space in front, except at the start
    logits = run.model.encoder.logits
    run.model.encoder.logits = lambda h: logits(h).index_fill(-1, h.new_tensor(spaced).long(), 99)
    [text] = generate(Planner(run), "hi", 12, chat=True, match=regex)
    assert re.fullmatch(regex, text.text) and text.satisfied
    assert (text.token_ids[0] == spaced) == (regex != " a")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"tokens": 3}, "more --tokens"), ({"stop": "7"}, "a --stop"), ({"ban": "7"}, "a --ban")],
)
def test_a_text_that_cannot_match_says_why(run, capsys, options, cause):
    [text] = generate(Planner(run), "We", match="[0-6]{4}78", **options)
    said = capsys.readouterr().err
    assert not text.satisfied and cause in said and ("--tokens" in said) == ("tokens" in options)


def test_a_failure_of_llguidances_is_a_match_or_one_line_without_its_options(run, capsys):
    try:
        [text] = generate(Planner(run), "Yesterday we ", 40, match=r"(\w{1,20} ?){5,50}\.")
        said = capsys.readouterr().err
        assert text.satisfied or "llguidance gave up" in said
    except InputError as error:
        said = str(error)
    assert said.count("\n") <= 1 and not re.search("limits|_", said)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: {"name": "n", "strict": True, "schema": inner},
        lambda inner: {"type": "json_schema", "json_schema": {"name": "n", "schema": inner}},
        lambda inner: {"name": "n", "description": "d", "parameters": inner},
    ],
)
def test_a_wrapped_schema_is_met(wrap):
    assert generate(RAMBLING, "\n", 20, schema=wrap({"const": "Z"}))[0].text == '"Z"'


def test_satisfied_is_never_wrongly_true():
    large = 2**60 + 1
    [text] = generate(RAMBLING, "\n", 30, schema={"const": large})
    assert text.satisfied == (json.loads(text.text) == large)
    for date, real in (("2023-02-29", False), ("2024-02-29", True)):
        schema = {"type": "string", "format": "date", "pattern": f"^{date}$"}
        schema["$schema"] = "http://json-schema.org/draft-04/schema#"  # which has no such format
        assert generate(RAMBLING, "\n", 30, schema=schema)[0].satisfied == real
    with pytest.raises(InputError, match="'city'"):
        generate(RAMBLING, "\n", schema={"city": "string"})


def draft(number):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#"}


CENTS = {"type": "number", "multipleOf": 0.01, "minimum": 0, "maximum": 100}
LETTERS = {"type": "string", "pattern": r"^\p{L}+$"}
DATE = {"type": "string", "format": "date"}


def test_a_price_under_any_of_is_written_as_the_model_gave_it(capsys):
    schema = {"type": "array", "items": {"anyOf": [CENTS, {"type": "null"}]}}
    [text] = generate(Planner(reciting("[35.48]")), "\n", schema=schema, heal=False)
    assert (text.text, text.finish_reason, text.satisfied) == ("[35.48]", "stop", True)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"oneOf": [CENTS, {"type": "null"}]}, 35.48, 35.485),
        (draft(7) | {"anyOf": [CENTS, {"type": "array", "items": {"$ref": "#"}}]}, [0.07], [0.075]),
        ({"items": draft(7) | LETTERS}, ["Zoë"], ["Z0"]),
        ({"anyOf": [LETTERS, {"type": "null"}]}, "日本", "-"),
        ({"pattern": "^[[:alpha:]]+$"}, "abc", "a]"),
        ({"pattern": r"(?<quote>\W)\n"}, 'a"\nb', "a\nb"),
        ({"patternProperties": {r"^\p{Lu}": DATE}}, {"É": "2024-02-29"}, {"É": "2023-02-29"}),
        ({"patternProperties": {r"\p{L}": {}}, "additionalProperties": False}, {"a": 1}, {"1": 1}),
        (draft(7) | {"items": [CENTS, LETTERS]}, [0.07, "a"], ["a", 0.07]),
        (draft(4) | {"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        (
            {"properties": {"items": {"const": {"items": []}}}},
            {"items": {"items": []}},
            {"items": 1},
        ),
    ],
)
def test_the_second_check_passes_a_valid_value_and_no_other(schema, right, wrong):
    grammar = grammars.grammar_of(None, schema)
    assert grammar.fault(json.dumps(right)) == ""
    assert grammar.fault(json.dumps(wrong)) and "checked" not in grammar.fault(json.dumps(wrong))


def test_a_finished_text_that_fails_the_second_check_is_reported_and_not_rewritten(capsys):
    planner = Planner(planted({"2": {"9": 1}}), temperature=0)
    [text] = generate(planner, "\n", schema=DATE | {"pattern": "^2023-02-2.$"}, heal=False)
    assert (text.text, text.satisfied) == ('"2023-02-29"', False)
    assert "is not a 'date'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"items": [{}]}}}, "#/properties/a: a list under `items`"),
        ({"anyOf": [{"minimum": 0, "exclusiveMinimum": True}]}, "#/anyOf/0: `exclusiveMinimum`"),
        ({"$ref": "#/parts/a", "parts": {"a": {"exclusiveMaximum": False}}}, "`exclusiveMaximum`"),
        (draft(4) | {"type": "number", "exclusiveMinimum": 5}, "`exclusiveMinimum`"),
        (draft(7) | {"type": "array", "prefixItems": [{}], "items": False}, "`prefixItems`"),
        (draft(4) | {"type": "integer", "const": 5}, "`const`"),
        (draft(7) | {"$ref": "#/a", "a": {}, "minimum": 1}, "`minimum` does not count"),
        (draft(3) | {"type": "integer", "divisibleBy": 2}, "`$schema`"),
        ({"$schema": 7, "type": "integer"}, "`$schema`"),
        ({"items": {"$schema": None}}, "#/items: `$schema`"),
    ],
)
def test_a_schema_that_the_two_libraries_read_differently_is_refused_by_name(schema, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        generate(RAMBLING, "\n", schema=schema)


def test_ctrl_c_inside_llguidances_callback_is_an_interrupt(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    generate(RAMBLING, "\n", 2, match="ab")
    fragment = grammars.fragment

    def interrupted(tokenizer, text):
        if "zebra" in text:
            signal.raise_signal(signal.SIGINT)
        return fragment(tokenizer, text)

    monkeypatch.setattr(grammars, "fragment", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(RAMBLING, "\n", 20, match="a zebra")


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
    message = refusal(plan, "--run", "nowhere", *flags)
    assert cause in message and "lenient" not in message


def test_a_failure_of_llguidances_in_mid_text_keeps_the_text_and_gives_its_reason(
    monkeypatch, capsys
):
    import llguidance

    def limited(*args, matcher=llguidance.LLMatcher, **options):
        return matcher(*args, limits=llguidance.LLParserLimits(max_lexer_states=60), **options)

    limited.validate_grammar_with_warnings = llguidance.LLMatcher.validate_grammar_with_warnings
    monkeypatch.setattr(llguidance, "LLMatcher", limited)
    [text] = generate(RAMBLING, "\n", match="( [a-d]){200}")
    assert text.text and not text.satisfied and "llguidance gave up" in capsys.readouterr().err
