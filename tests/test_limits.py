"""Hard limits: bans, required words and required endings."""

import json
import random
import re
import unicodedata
from pathlib import Path

import pytest
from planted import evenly, planted
from test_layers import limit
from test_plan import PROMPTS, share

import plan
from console import InputError
from nanorudder import Planner, generate, stream
from nanorudder.limits.automaton import Bans
from nanorudder.limits.completions import Requirements
from nanorudder.limits.layer import after_all
from plan import MODES


def random_pattern(rng, depth=2):
    atoms = ["a", "b", "ab", " ", ".", r"\w", "[^a]", r"\b", r"\B", "^", r"\Z", "(?i:A)"]
    if not depth:
        return rng.choice(atoms)
    forms = ["{}{}", "{}{}", "{}|{}", "(?:{})+{}", "{}(?:{})?", "(?:{}){{2,3}}{}", "{}(?:{})*?"]
    forms += ["{}(?!{})", "(?<=a){}{}"]
    return rng.choice(forms).format(random_pattern(rng, depth - 1), random_pattern(rng, depth - 1))


def breaks(ban, prompt, text):
    """The oracle: try every start and every end."""
    whole = prompt + text
    ends = [re.compile(rf"(?:{ban})(?=[\s\S]{{{n}}}\Z)") for n in range(len(text))]
    across = any(end.match(whole, start) for end in ends for start in range(len(whole) + 1))
    return across or bool(re.search(ban, text))


def test_a_ban_equals_a_brute_force_oracle():
    rng, verdicts = random.Random(0), []
    while len(verdicts) < 5000:
        patterns = [random_pattern(rng) for _ in range(rng.choice([1, 2]))]
        try:
            bans = Bans(patterns)
        except InputError:  # it matches the empty text, or could take for ever
            continue
        prompt, text = "".join(rng.choices("ab c", k=rng.randrange(6))), ""
        place = bans.begin(prompt, 8)
        for _ in range(8):
            piece = "".join(rng.choices("ab c", k=rng.choice([1, 2])))
            later = bans.after(place, prompt, text, piece)
            verdicts.append(any(breaks(ban, prompt, text + piece) for ban in patterns))
            assert (later is None) == verdicts[-1], (patterns, prompt, text, piece)
            if later:
                place, text = later, text + piece
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize("ban", ["x|xy", "x(?!z)|xy"])
def test_a_match_in_the_prompt_is_forgiven_and_hides_no_longer_one(ban):
    text = limit("a x", ban=ban)
    assert not text.after(ord("y")) and text.after(ord("c"))


def test_a_pattern_that_would_hang_is_followed_or_refused():
    bans = Bans(["(a+)+b", "(a|aa)*c", "(.*a){20}d"])
    place = bans.begin("a" * 5000, 1)
    assert bans.after(place, "", "", "a") and not bans.after(place, "", "", "b")
    for pattern, cause in {"(a+)+(?=b)": "for ever", "(a{999}){999}": "too long"}.items():
        with pytest.raises(InputError, match=cause):
            Bans([pattern])
    with pytest.raises(InputError, match="10,000 characters"):
        Bans([r"(\w+) \1"]).begin("", 5000)


@pytest.mark.parametrize("ban", [r"[a-z] [a-m]", r"[a-z]", r"(?i)\bthe\b|ball"])
@pytest.mark.parametrize("mode", ["free", "energy"])
def test_a_ban_holds_across_tokens_even_if_it_vetoes_every_candidate(run, football, mode, ban):
    planner = Planner(run, [football], mode=mode)
    assert share(generate(planner, PROMPTS[:3], 24), ban) > 0
    texts = generate(planner, PROMPTS[:3], 24, ban=[ban], ignore_eos=True)
    assert share(texts, ban) == 0
    assert all(len(text.token_ids) == 24 for text in texts)


def test_a_ban_on_everything_ends_the_text(run, football):
    [text] = generate(Planner(run, [football]), ["We"], 4, ban=[r"[\s\S]"], ignore_eos=True)
    assert text.text == ""


def whole_words(text):
    """The oracle's own reading of a text: runs of letters, marks and digits, with apostrophes."""
    kinds = "".join(
        "'" if c in "'\u2019" else "w" if unicodedata.category(c)[0] in "LMN" or c == "_" else " "
        for c in (" " if "\u3040" <= c <= "\u9fff" else c for c in text)
    )
    runs = (text[m.start() : m.end()] for m in re.finditer(r"w+(?:'w+)*", kinds))
    return {re.sub("['\u2019]s$", "", run.casefold()) for run in runs}


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"drafts": 1}])
def test_random_requests_in_several_scripts_are_met_or_refused(run, football, no_numbers, settings):
    rng, met = random.Random(str(settings)), 0
    planners = [
        Planner(run, *costs, **{"drafts": 3} | settings)
        for costs in (([football], [no_numbers]), ([], [no_numbers]), ([], []))
    ]
    words = [
        "bread",
        "Zebra",
        "42",
        "a",
        "café",
        "日本",
        "won",
        "कम",
        "कमी",
        "İstanbul",
        "Δρόμος",
        "the",
    ]
    for seed in range(36):
        groups = [rng.sample(words, rng.choice([1, 1, 2])) for _ in range(rng.randrange(4))]
        ending = rng.choice(["", ".", "the end", " 😀", "_", "!\n", "We won't.", "कमी", "。"])
        ban, stop = (
            rng.choice([None, "e ", r"\bb\w+l", "[A-Z]", r"\s"]),
            rng.choice([None, ",", "é"]),
        )
        prompt = rng.choice(["", "We ", "foot", "The kitchen t", 'He said "', "I don'", "東京"])
        tokens, least = rng.choice([4, 20, 40]), rng.choice([0, 0, 3])
        options = {"require": groups, "end_with": ending, "ban": ban, "stop": stop, "seed": seed}
        try:
            [text] = generate(rng.choice(planners), prompt, tokens, min_tokens=least, **options)
        except InputError:
            assert groups or ending, options
            continue
        met += 1
        assert text.satisfied and text.text.endswith(ending), (options, text)
        assert least <= len(text.token_ids) <= tokens, (options, text)
        assert not (ban and text.text and breaks(ban, prompt, text.text)), (options, text)
        assert least or not stop or stop not in text.text, (options, text)
        found = whole_words(prompt + text.text) & whole_words(text.text)
        for group in groups:
            assert any(w in text.text if w == "日本" else w.casefold() in found for w in group), (
                text
            )
    assert met >= 15


@pytest.mark.parametrize(
    ("word", "text", "met"),
    [
        ("dog", " the dog's bowl", True),
        ("dog", " 'Dog', he said", True),
        ("won", " it won't", False),
        ("won", " it won\u2019t", False),
        ("don't", " I don\u2019t", True),
        ("कम", " कमी", False),
        ("कम", " कम है", True),
        ("İstanbul", " Istanbul", False),
        ("İstanbul", " İSTANBUL", True),
        ("Straße", " STRASSE", True),
        ("300", " 1,300", False),
        ("日本", "私は日本語", True),
        ("dog", "我喜欢dog。", True),
        ("ball", "ball", False),  # it would be part of the prompt's last word
    ],
)
def test_a_whole_word_is_the_same_thing_in_every_script(word, text, met):
    assert Requirements(((word,),), before="foot").met(text) == met


@pytest.mark.parametrize(
    ("prompt", "options", "written"),
    [
        ("We", {"require": ["New York", "York"]}, " New York"),
        ("We", {"require": ["Dog", "dog"]}, " dog"),
        ("We", {"require": ["old man", "man said"]}, " old man said"),
        ("We", {"require": "Bread", "ban": "[A-Z]"}, " bread"),
        ('{"animal": "', {"require": "dog", "ban": r"\s"}, "dog"),
        ("我在", {"require": "日本"}, "日本"),
        ("We", {"require": [["xylophone", "bread"]]}, " bread"),
    ],
)
def test_a_request_that_only_just_fits_is_met(run, prompt, options, written):
    tokens = len(run.tokenizer.encode(written))
    assert generate(Planner(run), prompt, tokens, **options)[0].text.lower() == written.lower()


def test_a_word_of_several_bytes_is_written_without_stray_ones(run):
    texts = generate(Planner(run), PROMPTS[:3], 24, require="日本", ignore_eos=True)
    assert share(texts, "日本") == 1 and share(texts, "\ufffd") == 0


def test_a_ban_and_a_stop_are_normalised_as_requirements_are(run):
    for name in ("ban", "stop"):
        with pytest.raises(InputError, match=f"--{name}"):
            generate(Planner(run), "We", end_with="cafe\u0301", **{name: "e\u0301"})


@pytest.mark.parametrize(
    ("ban", "start", "allowed"),
    [
        (r"[^\x00-\x7f]", "日", False),
        (r"[^\x00-\x7f]", "😀", False),
        (r"[\u4e00-\u9fff]", "日", False),
        (r"[\u4e00-\u9fff]", "é", True),
        (r"[^\x00-\x7f日]", "日", True),
    ],
)
def test_no_character_is_begun_that_a_ban_would_not_let_finish(ban, start, allowed):
    assert bool(limit(ban=ban).after(start.encode()[0])) == allowed


@pytest.mark.parametrize(
    ("prompt", "offered"),
    [("It was.", True), ("It was.\n", True), ("A title\n\n", True), ("It was the\n", False)],
)
def test_an_ending_is_not_offered_where_a_line_is_only_wrapped(prompt, offered):
    text = after_all(limit(tokens=200, end_with="Z!"), b" " * (150 - len(prompt)) + prompt.encode())
    assert any(text.wanted().values()) == offered


def test_nothing_ends_a_text_before_min_tokens(run):
    short, long = (generate(Planner(run), "We", 30, stop=" ", min_tokens=n)[0] for n in (0, 9))
    assert len(short.token_ids) < 9 < len(long.token_ids) < 30
    assert short.finish_reason == long.finish_reason == "stop"
    assert generate(Planner(run), "We", 3, min_tokens=3)[0].finish_reason == "length"
    with pytest.raises(InputError, match="--min-tokens"):
        generate(Planner(run), "We", 3, min_tokens=4)


def test_a_stop_typed_as_backslash_n_gets_a_hint(run, monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.argv", ["plan.py", "--run", str(run.folder), "--tokens=1", r"--stop=\n"]
    )
    plan.main()
    assert "backslash" in capsys.readouterr().err


def test_exactly_enough_tokens_are_enough(run):
    needed = len(run.tokenizer.encode(" xylophone bread."))
    asked = {"require": ["xylophone", "bread"], "end_with": "."}
    [text] = generate(Planner(run), "We", needed, **asked)
    assert whole_words(text.text) == {"xylophone", "bread"} and text.text.endswith(".")
    with pytest.raises(InputError, match=f"need {needed} tokens"):
        generate(Planner(run), "We", needed - 1, **asked)


def test_required_words_come_before_they_are_forced(run):
    texts = generate(Planner(run), PROMPTS[:6], 32, require=["window", "bread"], ignore_eos=True)
    assert share(texts, r"(?i)(window|bread)$") < 0.5


def test_each_prompt_may_have_its_own_requirements(run, call):
    records = [
        {"prompt": "We\nsaw", "require": ["dog"]},
        {"prompt": "I"},
        {"prompt": "", "end_with": "?"},
    ]
    Path("p.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    flags = ["--run", run.folder, "--json", "--tokens", 12]  # they turn the default task off
    first, second, third = map(json.loads, call(plan, *flags, "--prompts", "p.jsonl").splitlines())
    assert first["prompt"] == "We\nsaw" and "dog" in first["text"] and third["text"].endswith("?")
    alone = call(plan, *flags, "--prompt", "I", "--seed", 1, "--mode", "free", "--task", "none")
    assert second["text"] == json.loads(alone)["text"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--require", "dog", "--ban", "(?i)og"], "'dog' is required, and a --ban"),
        (["--end-with", "it.", "--stop", "."], "'it.' is required, and a --stop"),
        (["--require", "one", "two", "--tokens", 1], "tokens"),
        (["--require", " "], "--require"),
    ],
)
def test_what_cannot_be_met_is_refused_before_any_work(run, refusal, monkeypatch, flags, cause):
    monkeypatch.setattr("plan.learned", None)
    assert cause in refusal(plan, "--run", run.folder, "--task", "music", "--prompt", "We", *flags)


def test_a_ban_that_becomes_too_slow_gives_back_what_was_written(capsys):
    planner = Planner(planted({"abcd": evenly("abcd")}))
    [text] = generate(planner, " a", 400, ban="(?=.*.*.*#)")
    assert 10 < len(text.token_ids) < 400 and text.finish_reason == "length"
    assert "ends early, because --ban" in capsys.readouterr().err
    assert "".join(stream(planner, " a", 400, ban="(?=.*.*.*#)")) == text.text
