"""Hard limits: bans, required words and required endings."""

import json
import random
import re
from pathlib import Path

import pytest
from test_plan import PROMPTS, share

import plan
from nanorudder import Planner, generate
from nanorudder.bans import Bans
from nanorudder.continuation import Continuation
from nanorudder.text import InputError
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
def test_a_match_in_the_prompt_is_forgiven_and_hides_no_longer_one(run, ban):
    text = Continuation("a x", run.tokenizer, bans=(ban,))
    assert not text.allows(ord("y")) and text.allows(ord("c"))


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


def test_with_only_a_ban_the_search_turns_off_before_a_dead_end(run):
    prompts = ["We stood at the end", "He sat in the middle", "She went out"] * 8

    def cornered(mode):
        return share(generate(Planner(run, mode=mode), prompts, 8, ban="of the"), "^ of")

    assert cornered("energy") < cornered("free") / 2


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"drafts": 1}])
def test_requirements_are_always_met(run, football, no_numbers, settings):
    rng, met = random.Random(0), 0
    planner = Planner(run, [football], [no_numbers], **{"drafts": 3} | settings)
    words = ["bread", "Zebra", "42", "a", "café", "日本", "ice cream", "C++", "the"]
    for seed in range(30):
        asked = {"require": rng.sample(words, rng.randrange(4))}
        asked["end_with"] = rng.choice(["", ".", "the end", " 😀", "_", "!\n"])
        options = {"ban": rng.choice([[], ["e "], [r"\bb\w+l"]]), "stop": rng.choice([[], ","])}
        prompt, tokens = rng.choice(["", "We ", "foot", "The kitchen t"]), rng.choice([4, 9, 20])
        try:
            [text] = generate(planner, prompt, tokens, seed=seed, **asked, **options)
        except InputError:
            continue
        met += 1
        assert text.satisfied and text.text.endswith(asked["end_with"]), (asked, text)
        assert (
            len(text.token_ids) <= tokens and share([text], "|".join(options["ban"]) or "(?!)") == 0
        )
        for word in asked["require"]:
            assert re.search(rf"(?i)(?<!\w){re.escape(word)}(?!\w)", text.text), (word, text)
    assert met >= 15


def test_exactly_enough_tokens_are_enough(run):
    needed = len(run.tokenizer.encode(" xylophone bread."))
    asked = {"require": ["xylophone", "bread"], "end_with": "."}
    assert generate(Planner(run), "We", needed, **asked)[0].text == " xylophone bread."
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
    flags = ["--run", run.folder, "--task", "none", "--json", "--tokens", 12]
    first, second, third = map(json.loads, call(plan, *flags, "--prompts", "p.jsonl").splitlines())
    assert first["prompt"] == "We\nsaw" and "dog" in first["text"] and third["text"].endswith("?")
    alone = call(plan, *flags, "--prompt", "I", "--seed", 1, "--mode", "free")
    assert second["text"] == json.loads(alone)["text"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--require", "dog", "--ban", "og"], "'dog' is required, and a --ban"),
        (["--end-with", "it.", "--stop", "."], "'it.' is required, and a --stop"),
        (["--require", "one", "two", "--tokens", 1], "tokens"),
        (["--require", " "], "--require"),
    ],
)
def test_what_cannot_be_met_is_refused_before_any_work(run, refusal, monkeypatch, flags, cause):
    monkeypatch.setattr("nanorudder.command.learned", None)
    assert cause in refusal(plan, "--run", run.folder, "--task", "music", "--prompt", "We", *flags)
