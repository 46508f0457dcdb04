"""The search on a trained model, and the Python interface round it."""

import io
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, toy
from test_plan import COOKING, FOOTBALL, PROMPTS, ids, share

import nanorudder.writing.generate as writing
import plan
from console import InputError
from nanorudder import Cost, Planner, generate, heading, learned, open_run, stream
from nanorudder.writing.passes import Writer


@pytest.fixture
def as_if_large(run, monkeypatch):
    """Only a pretrained model gets a hint, and keeps to its prompt's subject."""
    assert run.whitening is not None  # which is worked out first, as for a run from scratch
    monkeypatch.setitem(run.origin, "name", "pretrained")


@pytest.mark.parametrize("prompt", ["", " ", "My friend", "A dog" + "\n" * 200])
def test_a_prompt_without_a_subject_owes_none(run, football, as_if_large, prompt):
    assert "subject" not in generate(Planner(run, [football]), prompt, 8)[0].energy


def test_prompts_with_and_without_a_subject_share_a_batch(run, football, as_if_large):
    planner, prompts = Planner(run, [football]), ["My friend", "The soup was hot.", "It was"]
    alone = [ids(planner, [prompt], seed=i)[0] for i, prompt in enumerate(prompts)]
    assert ids(planner, prompts) == alone


def test_a_weight_tips_two_tasks(run, football):
    def words(pattern, weights):
        tasks = [replace(t, weight=w) for t, w in zip(both, weights, strict=True)]
        texts = generate(Planner(run, tasks), PROMPTS[:24], 24)
        return sum(len(re.findall(pattern, text.text)) for text in texts)

    both = [football, learned(run, "cooking")]
    assert words(FOOTBALL, (3, 0.3)) > 1.5 * words(FOOTBALL, (0.3, 3))
    assert words(COOKING, (0.3, 3)) > 1.5 * words(COOKING, (3, 0.3))


def test_a_stream_gives_the_text_in_pieces_before_it_is_finished(run, football):
    planner = Planner(run, [football])
    pieces = list(stream(planner, "We", 200, seed=2, ignore_eos=True, stop="zz"))
    [text] = generate(planner, "We", 200, seed=2, ignore_eos=True, stop="zz")
    assert len(pieces) > 2 and "".join(pieces) == text.text


def test_samples_keeps_the_search_of_lowest_energy(run, call):
    flags = ["--run", run.folder, "--prompts", "prompts.txt", "--tokens", 12, "--json"]
    flags += ["--task", "football"]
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
    write = Writer.write

    def interrupted(planner, texts, *rest):
        if texts[0].request.prompt == "Third":
            raise KeyboardInterrupt
        return write(planner, texts, *rest)

    monkeypatch.setattr(writing, "BATCH", 1)
    monkeypatch.setattr(Writer, "write", interrupted)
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
    flags = ["--run", str(run.folder), "--tokens", "1", "--drafts", "2"]
    for mode in ("energy", "gradient"):
        monkeypatch.setattr(sys, "argv", ["plan.py", *flags, "--mode", mode])
        plan.main()
        named = re.findall("not used .*: (--.*)", capsys.readouterr().err)
        assert named == (["--drafts"] if mode == "gradient" else [])


def test_a_guardrail_that_the_free_mode_does_not_use_is_named(run, no_numbers, capsys):
    planner = Planner(run, guards=[no_numbers], mode="free")
    generate(planner, "We", 2)
    assert "not used by --mode free: --guard" in capsys.readouterr().err
    generate(planner, "We", 2, otherwise="No.")
    assert not capsys.readouterr().err


def test_an_unused_guardrail_is_named_with_samples_too(run, monkeypatch, capsys):
    flags = ["--run", str(run.folder), "--guard", "no-numbers", "--mode", "free", "--samples", "2"]
    monkeypatch.setattr(sys, "argv", ["plan.py", *flags, "--prompt", "We", "--tokens", "2"])
    plan.main()
    assert capsys.readouterr().err.count("not used by --mode free: --guard") == 1


@pytest.mark.parametrize("proposal", ["hint", "gradient"])
def test_one_candidate_is_warned_of_unless_the_proposal_steers(run, no_numbers, capsys, proposal):
    generate(Planner(run, guards=[no_numbers], candidates=1, proposal=proposal), "We", 2)
    assert ("no choice of tokens" in capsys.readouterr().err) == (proposal != "gradient")


def test_a_term_on_whole_drafts_is_named_if_there_is_only_one_draft(run, capsys):
    generate(Planner(run, draft_terms=[lambda _, drafts: drafts.z[:, 0]], drafts=1), "We", 2)
    assert "a term on whole drafts" in capsys.readouterr().err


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
    assert (
        out.count("guessed right") > 2 and out.count(": guesses: ") + out.count("guessed r") == 20
    )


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
    monkeypatch.setattr("nanorudder.writing.healing.UNFINISHED", 0)
    [text] = generate(Planner(run, temperature=0), "The keeper kicked the footba", 24, **limit)
    assert len(run.tokenizer.encode(" footba")) > 1 and text.text.startswith("ll")
    assert run.pieces[text.token_ids[0]] == " football" and text.satisfied


def test_a_prompt_is_not_healed_into_a_banned_word(run, monkeypatch):
    monkeypatch.setattr("nanorudder.writing.healing.UNFINISHED", 0)
    [text] = generate(Planner(run, temperature=0), "We played footba", 4, ban="football")
    assert run.tokenizer.decode(text.token_ids).endswith(text.text) and text.text[:2] != "ll"


def test_a_neighbours_requirement_changes_no_text_and_an_unused_key_is_named(run, football, capsys):
    planner, neighbour = (
        Planner(run, [football]),
        {"prompt": "Then", "end_with": ".", "endwith": "!"},
    )
    assert ids(planner, ["Yesterday we", neighbour])[0] == ids(planner, "Yesterday we")[0]
    assert "not used: 'endwith'" in capsys.readouterr().err


def test_the_trace_shows_each_candidate_its_future_and_what_decided(run, call):
    flags = ["--run", run.folder, "--task", "football", "--prompt", "We", "--tokens", 8]
    out = call(plan, *flags, "--ignore-eos", "--trace")
    decisions = re.findall(r"(?m)^('.*'|\".*\"): (.*)\n((?:  . .*imagines.*\n)+)", out)
    assert "We" + "".join(eval(word) for word, *_ in decisions) + "\n" == call(
        plan, *flags, "--ignore-eos"
    )
    assert out.count("drafts are compared") == 2 and "task decided" in out
    for _, verdict, block in decisions:
        lines = block.splitlines()
        totals = [float(re.search(r" E (\S+) =", line)[1]) for line in lines]
        chosen = [line.startswith("  > ") for line in lines].index(True)
        assert len(lines) == plan.CANDIDATES and totals[chosen] == min(totals)
        assert verdict.endswith("decided") == (chosen > 0)
        for line, total in zip(lines, totals, strict=True):
            terms = re.findall(r"\w+ ([+-](?:\d+\.\d\d|inf))", line)
            assert sum(map(float, terms)) == pytest.approx(total, abs=0.026)


def test_a_users_own_prompt_is_never_steered_to_football(run, call):
    Path("prompts.txt").write_text("We")
    for asked in (["--prompt", "We"], ["--prompts", "prompts.txt"]):
        flags = ["--run", run.folder, *asked]
        assert call(plan, *flags) == call(plan, *flags, "--mode", "free")


def test_nothing_changes_the_callers_random_numbers(run, corpus):
    before = torch.get_rng_state()
    toy(corpus, "--steps", 2, "--zeta", 2)
    for opened in (open_run(), open_run(run.folder)):
        tasks = [learned(opened, ["We sang.", "A song."], hidden=4), heading(opened, "A storm.")]
        generate(Planner(opened, tasks), "We", 5)
    assert torch.equal(torch.get_rng_state(), before)
