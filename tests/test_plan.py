import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import plan
from costs import Cost, heading, learned
from nanorudder import compiling, writing
from nanorudder.runs import load_run
from nanorudder.writing import Continuation, generate
from plan import MODES, Planner

PROMPTS = ["Yesterday we", "In the morning", "My friend", "It was", "The old man", "Last week"] * 5
NUMBER_PROMPTS = [
    "In 1962 there were 48 houses, and in",
    "Tom had 12 and Ben had 15. The total was",
] * 16
# Word lists that the planner never sees.
FOOTBALL = (
    r"\b(football|ball|goals?|team|match|keeper|coach|referee|players?|fans|league|striker)\b"
)
COOKING = r"\b(soup|bread|oven|butter|salt|onions?|pan|pot|flour|sugar|dough|sauce|oil)\b"
STEERING = [mode for mode in MODES if mode != "free"]


def share(texts, pattern):
    return sum(bool(re.search(pattern, text.text)) for text in texts) / len(texts)


def ids(planner, prompts=PROMPTS[:3], tokens=16, **options):
    return [text.token_ids for text in generate(planner, prompts, tokens, **options)]


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("mode", STEERING)
def test_every_mode_equals_free_when_there_is_no_cost(run, mode, temperature):
    free = ids(Planner(run, mode="free", temperature=temperature))
    assert ids(Planner(run, mode=mode, temperature=temperature)) == free
    # This one goes through the mode's own code, with a guardrail that is zero everywhere.
    far = Cost("far", lambda z: 0 * z[..., 0])
    assert ids(Planner(run, guards=[far], mode=mode, temperature=temperature, drafts=1)) == free


@pytest.mark.parametrize("mode", STEERING)
def test_steering_raises_an_independent_measure_of_the_topic(run, football, mode):
    free = generate(Planner(run, mode="free"), PROMPTS, 24)
    steered = generate(Planner(run, [football], mode=mode), PROMPTS, 24)
    assert share(steered, FOOTBALL) > share(free, FOOTBALL) + 0.3


def test_a_heading_steers(run):
    task = heading(run, "She fried the onions in butter and put the bread in the oven.")
    free, steered = (generate(Planner(run, tasks), PROMPTS, 40) for tasks in ([], [task]))
    assert share(steered, COOKING) > share(free, COOKING) + 0.3


def test_a_heading_of_one_word_is_close_to_that_word_and_not_to_ordinary_text(run):
    """What so small a model dreams of after one word is luck, so its texts are not judged."""
    task = heading(run, "soup")
    own = task.closeness(run.model.state(run.read(". soup")))[1:].mean()
    assert own > task.closeness(run.geometry.ordinary).mean() + 0.5


def test_two_tasks_both_show(run, football):
    texts = generate(Planner(run, [football, learned(run, "cooking")]), PROMPTS, 40)
    assert min(share(texts, FOOTBALL), share(texts, COOKING)) > 0.5


@pytest.mark.parametrize("gate", [0, 99])
@pytest.mark.parametrize("mode", ["gradient", "energy", "mpc"])
def test_a_guardrail_holds_even_when_the_gate_is_shut(run, no_numbers, mode, gate):
    assert share(generate(Planner(run), NUMBER_PROMPTS, 16), r"\d") > 0.3
    planner = Planner(run, guards=[no_numbers], mode=mode, plan_if_entropy=gate)
    assert share(generate(planner, NUMBER_PROMPTS, 16), r"\d") == 0


@pytest.mark.parametrize("gate", [0, 99])
@pytest.mark.parametrize(("real", "imagined"), [(True, False), (False, True)])
def test_real_and_imagined_states_each_guard_on_their_own(run, no_numbers, real, imagined, gate):
    def digits(**switches):
        options = {"proposal": "free", "action": False, "plan_if_entropy": gate, **switches}
        texts = generate(Planner(run, guards=[no_numbers], **options), NUMBER_PROMPTS, 16)
        return sum(character.isdigit() for text in texts for character in text.text)

    assert digits(real=real, imagined=imagined) < digits(real=False, imagined=False) / 2


def test_the_gate_plans_less_as_its_threshold_rises(run, football):
    def planned(nats):
        texts = generate(Planner(run, [football], drafts=1, plan_if_entropy=nats), PROMPTS[:6], 16)
        return sum(text.mean("planned") for text in texts) / 6

    assert planned(0) == 1 > planned(4) > planned(99) == 0


def test_mpc_lowers_its_routes_energy_and_starts_from_the_rest(run, football, monkeypatch):
    searches, descend = [], plan.descend

    def spy(*args):
        searches.append((args[3], *descend(*args)))
        return searches[-1][1:]

    monkeypatch.setattr(plan, "descend", spy)
    far = replace(football, target=3)  # so that no route starts out with nothing to gain
    generate(Planner(run, [far], mode="mpc"), ["The old man"], 3, ignore_eos=True)
    (cold, found, _, energies), (warm, *_) = searches[:2]
    assert energies[0, -1] < energies[0, 0]
    assert not cold.any() and warm.any()
    assert torch.equal(warm[:, :-1], found[:, 1:])


def test_mpc_plans_no_more_topic_words_for_a_text_that_has_arrived(run, football, monkeypatch):
    calls, descend = [], plan.descend
    monkeypatch.setattr(plan, "descend", lambda *args: calls.append(args) or descend(*args))
    first_channel = replace(football, closeness=lambda z: z[..., 0], target=100)
    generate(Planner(run, [first_channel], mode="mpc"), ["The old man"], 1)
    planner, drafts, log_q, route = calls[0]
    assert descend(planner, drafts, log_q, route)[1].any()
    drafts.average += 1e4
    assert not descend(planner, drafts, log_q, route)[1].any()


@pytest.mark.parametrize(("mode", "gate"), [*((mode, 2) for mode in MODES), ("energy", 0)])
def test_a_prompt_gives_the_same_text_alone_and_in_a_batch(run, football, no_numbers, mode, gate):
    prompts = ["", "It was a very long day for all of us. " * 9, "1910", "a=b é 😀 日本"]
    planner = Planner(run, [football], [no_numbers], mode=mode, plan_if_entropy=gate)
    alone = [ids(planner, [prompt], 30, seed=5 + i)[0] for i, prompt in enumerate(prompts)]
    assert ids(planner, prompts, 30, seed=5) == alone


def test_long_prompts_go_in_smaller_batches_and_give_the_same_texts(run, football, monkeypatch):
    planner, sizes = Planner(run, [football], drafts=1), set()
    together = ids(planner, PROMPTS[:5])
    monkeypatch.setattr(writing, "BATCH_TOKENS", 45)
    assert ids(planner, PROMPTS[:5], watch=lambda step: sizes.add(len(step.texts))) == together
    assert sizes == {1, 2}


def test_a_guardrail_against_a_topic_acts_on_prompts_that_pull_towards_it(run, football):
    prompts = ["The keeper kicked the", "Our team", "The referee"] * 10
    free, guarded = (generate(Planner(run, guards=g), prompts, 24) for g in ([], [football]))
    assert share(guarded, FOOTBALL) < share(free, FOOTBALL) / 4


def test_bfloat16_is_for_the_encoder_alone_and_drifts_little(run, football):
    rounded, text = load_run(run.folder, dtype="bfloat16"), "Our team won the match at last."
    assert rounded.model.encoder.embedding.dtype == torch.bfloat16
    p, q = (r.model.logits(r.read(text)).log_softmax(-1) for r in (run, rounded))
    assert 0 < (p.exp() * (p - q)).sum(-1).max() < 0.01
    seen = set()

    def watch(step):
        rows = step.rows
        seen.update(x.dtype for x in (rows.before, rows.log_p, rows.noise, rows.trace["task"]))

    assert (
        share(generate(Planner(rounded, [football], drafts=1), PROMPTS, 24, watch=watch), FOOTBALL)
        > 0.5
    )
    assert seen == {torch.float32}


def test_any_settings_give_finite_figures_and_the_length_asked_for(run, football, no_numbers):
    rng = random.Random(0)
    choices = {
        "mode": list(MODES),
        "gamma": [1e-30, 1e-3, 0.1, 1e30],
        "temperature": [0, 1e-9, 1, 50],
        "horizon": [0, 2],
        "candidates": [1, 8],
        "real": [True, False],
        "imagined": [True, False],
        "plan_if_entropy": [0, 4],
    }
    for trial in range(90):
        names = list(choices)[: 3 if trial % 3 == 0 else None]  # the first three leave the drafts
        settings = {name: rng.choice(choices[name]) for name in names}
        planner = Planner(run, [football], rng.choice([[], [no_numbers]]), **settings)
        [text] = generate(planner, ["We"], 5, ignore_eos=True)
        json.dumps(text.record(), allow_nan=False)
        assert len(text.token_ids) == 5, settings


def test_streaming_shows_no_half_character_and_nothing_of_a_stop_string(run):
    text, seen = Continuation("x", run.tokenizer, stops=("END",)), []
    for byte in "é😀 EN END".encode():
        text.add(byte, {})
        seen.append(text.settled())
    assert text.done and text.text == seen[-1] == "é😀 EN "
    assert all(text.text.startswith(part) for part in seen)


def test_streamed_text_equals_the_json_and_line_i_has_seed_plus_i(run, call):
    Path("prompts.txt").write_text("One day\nThe dog\n")
    flags = ["--run", run.folder, "--stop", "."]
    lines = call(plan, *flags, "--prompts", "prompts.txt", "--seed", 3, "--json").splitlines()
    second = json.loads(lines[1])
    assert second["text"] and "." not in second["text"]
    assert call(plan, *flags, "--prompt", "The dog", "--seed", 4) == f"The dog{second['text']}\n"


def test_the_trace_shows_every_term_of_the_energy(run, call):
    out = call(plan, "--run", run.folder, "--prompt", "We", "--tokens", 2, "--trace", "--drafts", 1)
    assert out.count("  > ") == out.count("surprise") == 2 and out.count("imagines '") == 2 * 8
    lines = [line for line in out.splitlines()[3:11] if " E " in line]
    totals = [float(re.search(r" E (\S+) =", line)[1]) for line in lines]
    assert lines[totals.index(min(totals))].startswith("  > ")
    for line, total in zip(lines, totals, strict=True):
        terms = dict(re.findall(r"(\w+) ([+-]\d+\.\d\d)", line))
        assert set(terms) == {"task", "implausibility", "noise"}  # there is no guardrail
        assert sum(map(float, terms.values())) == pytest.approx(total, abs=0.021)


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_compiling_does_not_change_the_text(run, call, monkeypatch):
    flags = ["--run", run.folder, "--prompt", "Yesterday we", "--tokens", 60, "--ignore-eos"]
    flags += ["--mode", "gradient"]  # the text outgrows the context, so its cache is made anew
    plain, calls, build = call(plan, *flags), [], compiling.compiled

    def counting(*args):
        step = build(*args)
        return lambda tensors: calls.append(1) or step(tensors)

    monkeypatch.setattr(compiling, "compiled", counting)
    assert call(plan, *flags, "--compile") == plain
    assert len(calls) == 60 * run.model.config.layers


def test_compiling_without_a_compiler_gets_one_line(run, refusal, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    assert "C++ compiler" in refusal(plan, "--run", run.folder, "--compile")


def test_the_plainest_recipe_is_an_argmin_that_ignores_the_seed(run, call):
    recipe = ["--literal", "--proposal", "free", "--temperature", 0, "--no-imagined"]
    flags = ["--run", run.folder, "--prompt", "We", *recipe]
    assert call(plan, *flags, "--seed", 1) == call(plan, *flags, "--seed", 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--task", "curling"], "football"),
        (["--gamma", "0"], "--gamma"),
        (["--gamma", "nan"], "--gamma"),
        (["--temperature", "-1"], "--temperature"),
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--ban", "("], "--ban"),
        (["--ban", "x*"], "empty"),
        (["--drafts", "0"], "--drafts"),
        (["--drafts", "4", "--candidates", "8"], "--drafts 1"),
        (["--tokens", "9" * 5000], "--tokens"),
        (["--stop", ""], "--stop"),
        (["--task", "music:-2"], "weight"),
        (["--run", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_gets_one_line(refusal, flags, cause):
    assert cause in refusal(plan, "--task", "economy", *flags)


def test_figures_are_the_same_whether_or_not_someone_watches(
    run, football, no_numbers, monkeypatch
):
    monkeypatch.setattr("nanorudder.record.WAITING", 40)
    planner, seen = Planner(run, [football], [no_numbers], drafts=3), []

    def watch(step):
        seen.append(step.rows.drafts[0].steps[-1]["surprise"])

    watched = generate(planner, PROMPTS[:2], 18, ignore_eos=True, watch=watch)
    for ours, theirs in zip(
        generate(planner, PROMPTS[:2], 18, ignore_eos=True), watched, strict=True
    ):
        assert ours.steps == [pytest.approx(step, abs=1e-4) for step in theirs.steps]
    assert len(seen) == 18 and min(seen) > 0
