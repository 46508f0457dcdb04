"""The energy of whole texts, the search over drafts, and the Python interface around them."""

import io
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from conftest import ROOT
from test_plan import COOKING, FOOTBALL, PROMPTS, ids, share

import plan
from costs import COMMON
from nanorudder import Cost, Planner, generate, learned, open_run, stream, writing
from nanorudder.bench import methods
from nanorudder.prompts import subject
from nanorudder.text import InputError


def mean_energy(texts):
    return fmean(sum(text.energy.values()) for text in texts)


def test_the_reported_energy_is_the_formula_on_a_fresh_reading(run, football):
    task = replace(football, target=9, weight=2)
    actions = [0.3 + 0.07 * piece.startswith(" t") for piece in run.pieces]
    guard = Cost("near", lambda z: football.closeness(z).abs() + 1, actions, weight=0.1)
    [text] = generate(Planner(run, [task], [guard], gamma=0.2), "We went", 30, ignore_eos=True)
    h = run.model.encoder(torch.tensor([run.encode("We went") + text.token_ids]))[0]
    logits, vetoes = run.model.logits(h[-31:]), (torch.tensor(actions) - 0.3) / 0.7
    blocked = logits[1:-1].softmax(-1) @ vetoes
    logits[:, run.tokenizer.eos] = -1e9
    z, log_p = run.model.state(h[-30:]), logits.log_softmax(-1)
    words = run.vocabulary.stems(plan.STEM, COMMON)[text.token_ids].tolist()
    breach = 0.1 * (guard.closeness(z) - 0.4) / 0.6 + vetoes[text.token_ids]
    expected = {
        "task": 2 * (plan.ENOUGH - task.closeness(z).mean() / 9),
        "guardrail": breach.max() + 0.1 * plan.NEAR * guard.closeness(z).mean(),
        "implausibility": -0.2 * log_p[range(30), text.token_ids].mean(),
        "echo": plan.ECHO * fmean(word >= 0 and word in words[:i] for i, word in enumerate(words)),
        "dead_end": blocked.square().sum(),
    }
    assert expected["dead_end"] > 1e-3
    for name, value in expected.items():
        assert text.energy[name] == pytest.approx(float(value), rel=1e-3), name


def test_a_word_of_the_prompt_is_no_echo_and_a_word_of_the_text_is(run):
    def echo(ending):
        tokens = len(run.tokenizer.encode(ending))
        return generate(Planner(run), "The zebra", tokens, end_with=ending)[0].energy["echo"]

    assert echo(" zebra") == 0 < echo(" zebra zebra")


@pytest.fixture
def as_if_large(monkeypatch):
    """The test model's context is too short for it to count as one that continues a subject."""
    monkeypatch.setattr("nanorudder.prompts.SMALLEST", 0)


def test_a_steered_text_keeps_to_its_prompts_subject(run, as_if_large, monkeypatch):
    def words(pattern, prompt):
        texts = generate(Planner(run), [prompt] * 12, 40, end_with=".", min_tokens=30)
        return sum(len(re.findall(pattern, text.text)) for text in texts)

    soup = "She fried the onions in butter, and put the bread in the oven."
    kept = words(COOKING, soup)
    monkeypatch.setattr(plan, "SUBJECT", 0)
    assert kept > 1.2 * words(COOKING, soup)


def test_a_prompts_subject_leaves_out_the_words_of_a_guardrail(run, football):
    [text] = writing.prepare(run, "The striker scored a goal in the match.")
    whole, guarded = (subject(run, text, guards) for guards in ([], [football]))
    favourites = football.usual_gains(run)[0].topk(20).indices
    assert whole[favourites].any() and not guarded[favourites].any() and guarded.any()


def test_a_phrase_of_a_continued_prompt_is_an_echo_and_its_words_are_not(run, as_if_large):
    def echo(ending):
        tokens = len(run.tokenizer.encode(ending))
        [text] = generate(
            Planner(run), "It was late. We saw a ball in the", tokens, end_with=ending, heal=False
        )
        return text.energy["echo"]

    assert echo(" ball") == 0 < echo(" ball in the")


@pytest.mark.parametrize("prompt", ["", " ", "My friend", "A dog" + "\n" * 200])
def test_a_prompt_without_a_subject_owes_none(run, as_if_large, prompt):
    assert generate(Planner(run), prompt, 8, require="the")[0].energy["task"] == 0


def test_prompts_with_and_without_a_subject_share_a_batch(run, football, as_if_large):
    planner, prompts = Planner(run, [football]), ["My friend", "The soup was hot.", "It was"]
    alone = [ids(planner, [prompt], seed=i)[0] for i, prompt in enumerate(prompts)]
    assert ids(planner, prompts) == alone


def test_pruning_lowers_the_energy_and_so_do_more_drafts(run, football):
    class Unpruned(Planner):
        def prune(self, drafts):
            pass

    few, unpruned, many = (
        mean_energy(generate(kind(run, [football], drafts=n), PROMPTS[:12], 32))
        for kind, n in ((Planner, 2), (Unpruned, 8), (Planner, 8))
    )
    assert many < min(few, unpruned) - 0.01


def test_a_weight_tips_two_tasks(run, football):
    def words(pattern, weights):
        tasks = [replace(t, weight=w) for t, w in zip(both, weights, strict=True)]
        texts = generate(Planner(run, tasks), PROMPTS[:24], 24)
        return sum(len(re.findall(pattern, text.text)) for text in texts)

    both = [football, learned(run, "cooking")]
    assert words(FOOTBALL, (3, 0.3)) > 1.5 * words(FOOTBALL, (0.3, 3))
    assert words(COOKING, (0.3, 3)) > 1.5 * words(COOKING, (3, 0.3))


@pytest.mark.parametrize(
    "setting",
    [{"candidates": 2}, {"horizon": 1}, {"proposal": "free"}, {"real": False}, {"imagined": False}],
)
def test_a_setting_for_single_tokens_implies_one_draft_and_keeps_its_effect(run, football, setting):
    costs = [football], [learned(run, "cooking")]
    planner = Planner(run, *costs, **setting)
    assert planner.drafts == 1
    assert ids(planner, PROMPTS[:6]) != ids(Planner(run, *costs, drafts=1), PROMPTS[:6])
    with pytest.raises(InputError, match="--drafts 1"):
        Planner(run, [football], drafts=4, **setting)


def test_drafts_that_a_setting_overrules_get_a_warning(run, capsys):
    assert Planner(run, horizon=3).drafts == 1 and replace(Planner(run), gamma=1).drafts == 8
    assert not capsys.readouterr().err
    assert Planner(run, drafts=8, horizon=3).drafts == 1
    assert "drafts=8 is not used" in capsys.readouterr().err


def test_one_draft_imagines_for_a_task_only_with_a_horizon(run, football):
    runs = run, methods.with_untrained_predictor(run)
    plain = [ids(replace(Planner(each, [football]), drafts=1)) for each in runs]
    ahead = [ids(Planner(each, [football], horizon=3), PROMPTS[:6]) for each in runs]
    assert plain[0] == plain[1] and ahead[0] != ahead[1]


def test_the_push_imagines_only_with_a_horizon(run, football):
    untrained = methods.with_untrained_predictor(run)
    opaque = replace(football, closeness=lambda z: football.closeness(z))  # not known to be linear
    plain = ids(Planner(run, [football], mode="gradient"))
    assert ids(Planner(untrained, [football], mode="gradient")) == plain
    assert ids(Planner(run, [opaque], mode="gradient")) == plain
    ahead = [Planner(each, [football], mode="gradient", horizon=3) for each in (run, untrained)]
    assert ids(ahead[0], PROMPTS, 32) != ids(ahead[1], PROMPTS, 32)


def test_a_search_for_required_words_depends_on_the_predictor(run, football):
    trained, untrained = (
        generate(Planner(each, [football]), PROMPTS[:4], 16, require="river")
        for each in (run, methods.with_untrained_predictor(run))
    )
    assert all(text.satisfied for text in trained)
    assert [text.text for text in trained] != [text.text for text in untrained]


def test_the_twist_favours_the_tokens_that_really_lead_up_to_a_missing_word(run, monkeypatch):
    calls, twist, [word] = [], Planner.twist, run.tokenizer.encode(" ball")
    monkeypatch.setattr(Planner, "twist", lambda *a: calls.append((a[2], twist(*a))) or a[2])
    generate(Planner(run), "He kicked", 8, require="ball")
    log_p, twisted = calls[0]
    tokens = [t for t in log_p[0].topk(12).indices.tolist() if t != word]
    h = run.model.encoder(torch.tensor([[*run.encode("He kicked"), t] for t in tokens]))[:, -1]
    real = run.model.logits(h).log_softmax(-1)[:, word]
    gains = (twisted - log_p)[0, tokens]
    assert torch.stack((real, gains)).corrcoef()[0, 1] > 0.5


def test_an_ending_alone_is_reached_without_imagination_even_beside_required_words(run):
    untrained = Planner(methods.with_untrained_predictor(run))
    endings = [{"prompt": prompt, "end_with": "the ball."} for prompt in PROMPTS[:3]]
    beside = ids(Planner(run), [*endings, {"prompt": "We", "require": ["ball"]}], 12)
    assert beside[:3] == ids(untrained, endings, 12)


def test_a_stream_gives_the_text_in_pieces_before_it_is_finished(run, football):
    planner = Planner(run, [football])
    pieces = list(stream(planner, "We", 200, seed=2, ignore_eos=True, stop="zz"))
    [text] = generate(planner, "We", 200, seed=2, ignore_eos=True, stop="zz")
    assert len(pieces) > 2 and "".join(pieces) == text.text


def test_the_trace_shows_the_drafts_their_terms_and_what_was_imagined(run, call):
    out = call(
        plan, "--run", run.folder, "--prompt", "We", "--tokens", 8, "--ignore-eos", "--trace"
    )
    assert out.count("  > ") == 4 and out.count("imagines '") == 8 and out.count("then came") == 1
    assert out.count("implausibility +") == 9 and "residual" not in out and "guardrail" not in out
    number = re.search(r"goes on from draft (\d)", out)[1]
    draft = re.search(rf"> {number}\. '(.*?)'  \(", out)[1]
    assert out.splitlines()[-2][1:].startswith(draft) and "decide nothing" in out


def test_samples_keeps_the_search_of_lowest_energy(run, call):
    flags = ["--run", run.folder, "--prompts", "prompts.txt", "--tokens", 12, "--json"]
    Path("prompts.txt").write_text("We\n" * 4)
    one, three = (
        [
            sum(json.loads(line)["energy"].values())
            for line in call(plan, *flags, "--samples", n).splitlines()
        ]
        for n in (1, 3)
    )
    assert all(b <= a for a, b in zip(one, three, strict=True)) and three != one


def test_a_task_that_cannot_be_reached_gets_a_warning(run, football, capsys):
    generate(Planner(run, [football]), PROMPTS[:3], 24)
    assert "no closer" not in capsys.readouterr().err
    generate(Planner(run, [Cost("flat", lambda z: 0 * z.sum(-1))]), PROMPTS[:3], 24)
    assert "no closer to 'flat'" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["additive", "gradient", "energy", "mpc"])
def test_a_cost_may_read_tokens_alone(run, mode):
    cost = Cost("b", actions=[piece.startswith(" b") for piece in run.pieces])
    less, free, more = (
        sum(text.text.count(" b") for text in generate(planner, PROMPTS[:12], 24))
        for planner in (
            Planner(run, [], [cost], mode),
            Planner(run),
            Planner(run, [cost], [], mode),
        )
    )
    assert less < free / 4 and more > 2 * free


def test_healing_completes_a_cut_token_and_leaves_a_whole_word_alone(run):
    def greedy(prompt, **options):
        return generate(Planner(run, temperature=0), prompt, 6, **options)[0]

    assert "We walked to the " + greedy("We walked to the ").text == (
        "We walked to the" + greedy("We walked to the").text
    )
    assert greedy("We walked to the ", heal=False).text[0].isdigit()
    assert greedy("In the morning we").text == greedy("In the morning we", heal=False).text
    cut = greedy("We sat at th")
    written = run.tokenizer.decode(run.encode(cut.prompt)[:-1] + cut.token_ids)
    assert cut.text.startswith("e ") and cut.prompt + cut.text == written


@pytest.mark.parametrize(
    "settings",
    [
        {"gamma": -1},
        {"gamma": float("nan")},
        {"temperature": -0.1},
        {"mode": "best"},
        {"proposal": "x"},
        {"drafts": 2.5},
        {"tasks": "football"},
        {"horizon": "3"},
    ],
)
def test_python_arguments_are_checked_as_flags_are(run, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Planner(run, **settings)


def test_a_string_counts_as_one_item(run):
    planner = Planner(run, mode="free")
    assert ids(planner, "We went", stop="the ", ban="and") == ids(
        planner, ["We went"], stop=["the "], ban=["and"]
    )
    for options in (
        {"stop": [""]},
        {"ban": "("},
        {"tokens": -1},
        {"require": [3]},
        {"seed": 10**30},
    ):
        with pytest.raises(InputError):
            generate(planner, "We", **options)


def test_finished_texts_are_printed_before_an_interrupt(run, call, capsys, monkeypatch):
    write = Planner.write

    def interrupted(planner, texts, *rest):
        if texts[0].prompt == "Third":
            raise KeyboardInterrupt
        return write(planner, texts, *rest)

    monkeypatch.setattr(writing, "BATCH", 1)
    monkeypatch.setattr(Planner, "write", interrupted)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"First\r\nSecond\nThird\n")))
    with pytest.raises(SystemExit):
        call(plan, "--run", run.folder, "--prompts", "-", "--tokens", 2, "--json")
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["First", "Second"]


@pytest.mark.parametrize("more", [[], ["--trace"], ["--samples", 2]])
def test_no_escape_code_reaches_the_terminal(run, call, more):
    flags = ["--prompt", "a\x1b[2J", "--end-with", "\x9b\x07", "--tokens", 6, *more]
    out = call(plan, "--run", run.folder, *flags)
    assert not re.search("[\x1b\x9b\x07]", out) and r"a\x1b[2J" in out and r"\x9b\x07" in out


def test_the_manuals_python_examples_run(run, monkeypatch, capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    monkeypatch.chdir(run.folder.parent.parent)
    names = {}
    for example in (
        each for each in examples if "transformers" not in each and "chat=" not in each
    ):
        exec(example, names)
        assert capsys.readouterr().out.strip(), example
    assert share(names["texts"], r"(?i)\bbread\b") == 1


def test_a_flag_that_the_mode_does_not_use_is_named(run, monkeypatch, capsys):
    flags = ["--run", str(run.folder), "--tokens", "1", "--drafts", "2", "--residual", "none"]
    for mode in ("energy", "gradient"):
        monkeypatch.setattr(sys, "argv", ["plan.py", *flags, "--mode", mode])
        plan.main()
        named = "not used by --mode gradient: --drafts, --residual" in capsys.readouterr().err
        assert named == (mode == "gradient")


@pytest.mark.parametrize("guesses", [1, 3, 7])
def test_speculation_saves_passes_and_changes_no_token(run, no_numbers, monkeypatch, guesses):
    def written(speculate, **settings):
        planner = Planner(run, guards=[no_numbers], speculate=speculate, **settings)
        options = {"ban": "was a", "stop": "zz", "ignore_eos": True}
        return [ids(planner, prompt, 120, **options) for prompt in ("We", "In 1962")]

    assert written(guesses) == written(0) and written(guesses, mode="free") == written(
        0, mode="free"
    )
    passes = []
    with run.model.encoder.register_forward_hook(lambda *_: passes.append(1)):
        generate(Planner(run, speculate=guesses), "We", 40, ignore_eos=True)
    assert len(passes) < 32


def test_the_trace_shows_the_guesses_and_which_were_right(run, call):
    flags = ["--task", "none", "--prompt", "We", "--tokens", 20, "--ignore-eos", "--speculate", 3]
    out = call(plan, "--run", run.folder, *flags, "--trace")
    assert out.count("guessed right") > 2 and out.count("guesses: ") + out.count("guessed r") == 20


def test_generators_and_numpys_values_are_ordinary_arguments(run, football, no_numbers):
    planner = Planner(run, iter([football]), map(lambda c: c, [no_numbers]), drafts=np.int64(2))
    assert len(planner.tasks) == len(planner.guards) == 1
    options = {"require": (word for word in ["dog"]), "seed": np.int64(3), "stop": np.array(["zz"])}
    texts = generate(planner, np.array(["We", "I"]), np.int32(6), **options)
    assert share(texts, "(?i)dog") == 1 and json.dumps(texts[0].record())


def test_an_overlong_name_is_an_input_error(run):
    for opening in (open_run, lambda name: learned(run, name + ".pt")):
        with pytest.raises(InputError):
            opening("x" * 5000)


@pytest.mark.parametrize("limit", [{}, {"require": "dog"}, {"end_with": "."}, {"match": "[a-z ]+"}])
def test_healing_backs_up_over_several_tokens(run, monkeypatch, limit):
    monkeypatch.setattr("nanorudder.prompts.UNFINISHED", 0)
    [text] = generate(Planner(run, temperature=0), "The keeper kicked the footba", 24, **limit)
    assert len(run.tokenizer.encode(" footba")) > 1 and text.text.startswith("ll")
    assert run.pieces[text.token_ids[0]] == " football" and text.satisfied


def test_a_prompt_is_not_healed_into_a_banned_word(run, monkeypatch):
    monkeypatch.setattr("nanorudder.prompts.UNFINISHED", 0)
    [text] = generate(Planner(run, temperature=0), "We played footba", 4, ban="football")
    assert run.tokenizer.decode(text.opening + text.token_ids) == text.prompt + text.text


def test_a_neighbours_requirement_changes_no_text_and_an_unused_key_is_named(run, football, capsys):
    planner, neighbour = (
        Planner(run, [football]),
        {"prompt": "Then", "end_with": ".", "endwith": "!"},
    )
    assert ids(planner, ["Yesterday we", neighbour])[0] == ids(planner, "Yesterday we")[0]
    assert "not used: 'endwith'" in capsys.readouterr().err
