import json
import random
import re
from pathlib import Path

import pytest
import torch
from planted import V, evenly, planted, state_is, token

import plan
from nanorudder import Cost, Planner, generate, heading
from nanorudder.models.loading import load_run
from nanorudder.writing import generate as writing
from plan import MODES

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
def test_every_mode_equals_free_when_there_is_no_cost(run, mode, temperature, monkeypatch):
    free = ids(Planner(run, mode="free", temperature=temperature))
    assert ids(Planner(run, mode=mode, temperature=temperature)) == free
    # A task that is always met takes the search through the mode's own code. What else would
    # change a text is turned off: echo, the floor, the lower temperature and the other drafts.
    calls, propose = [], MODES[mode]
    monkeypatch.setitem(MODES, mode, lambda *given: calls.append(1) or propose(*given))
    monkeypatch.setattr(plan, "ECHO", 0)
    monkeypatch.setattr(plan, "CANDIDATES", len(run.pieces) if mode == "mpc" else 16)
    monkeypatch.setattr(plan, "ROUTES", len(run.pieces))
    met = Cost("met", lambda z: 1 + 0 * z[..., 0])
    plain = {"min_p": 0, "caution": 0, "drafts": 1, "horizon": 0, "temperature": temperature}
    assert ids(Planner(run, [met], mode=mode, **plain)) == free and len(calls) >= 16


@pytest.mark.parametrize("mode", STEERING)
def test_a_guardrail_that_is_never_touched_changes_nothing_in_the_script_alone(run, mode):
    guarded = Planner(run, guards=[Cost("far", lambda z: 0 * z[..., 0])], mode=mode)
    for seed, prompt in enumerate(PROMPTS[:3]):
        assert plan.write(guarded, prompt, 16, seed) == plan.write(Planner(run), prompt, 16, seed)


@pytest.mark.parametrize("mode", STEERING)
def test_steering_raises_an_independent_measure_of_the_topic(run, football, mode):
    free = generate(Planner(run, mode="free"), PROMPTS, 24)
    steered = generate(Planner(run, [football], mode=mode), PROMPTS, 24)
    assert share(steered, FOOTBALL) > share(free, FOOTBALL) + 0.3


def test_a_heading_steers():
    run = planted({"abcd.": evenly("abcd", 0.98) | {"x": 0.02}, "x": {"a": 0.5, "x": 0.5}})
    free, steered = (
        generate(Planner(run, tasks), [" a"] * 30, 8) for tasks in ([], [heading(run, "x x x x")])
    )
    assert share(steered, "x") > share(free, "x") + 0.5


def test_a_heading_of_one_word_is_close_to_that_word_and_not_to_ordinary_text(run):
    """What so small a model dreams of after one word is luck, so its texts are not judged."""
    task = heading(run, "soup")
    own = task.closeness(run.model.state(run.read(". soup")))[1:].mean()
    assert own > task.closeness(run.ordinary).mean() + 0.5


def test_two_tasks_both_show_though_one_is_easier():
    run = planted({"abc": {"a": 0.3, "b": 0.6, "c": 0.1}})
    planner = Planner(run, [state_is("b"), state_is("c")], discount=0)  # here no state lasts
    texts = generate(planner, [" a"] * 30, 12)
    assert min(share(texts, "b.*b.*b"), share(texts, "c.*c.*c")) > 0.9


def test_a_task_on_text_leaves_a_task_on_states_its_whole_weight():
    run = planted({"ab": {"a": 0.9, "b": 0.1}})
    met = Cost("met", text=lambda texts: [1.0] * len(texts))
    task = state_is("b", weight=0.1)
    [alone], [beside] = (
        generate(Planner(run, tasks, drafts=4), " a", 12) for tasks in ([task], [task, met])
    )
    assert beside.text == alone.text and beside.energy["task"] == alone.energy["task"] > 0


@pytest.mark.parametrize("gate", [0, 99])
@pytest.mark.parametrize("mode", ["gradient", "energy", "mpc"])
def test_a_guardrail_holds_even_when_the_gate_is_shut(run, no_numbers, mode, gate):
    assert share(generate(Planner(run), NUMBER_PROMPTS, 16), r"\d") > 0.3
    planner = Planner(run, guards=[no_numbers], mode=mode, plan_if_entropy=gate)
    assert share(generate(planner, NUMBER_PROMPTS, 16), r"\d") == 0


@pytest.mark.parametrize("tasks", [[], [state_is("a")]], ids=["alone", "beside a task"])
@pytest.mark.parametrize("mode", STEERING)
def test_a_ban_does_not_drive_a_text_to_what_a_guardrail_forbids(mode, tasks):
    """There are more banned words than candidates, and the next likeliest word is forbidden."""
    banned = "abcdefghijklmnopqrst"
    run = planted({banned + "xy": evenly(banned, 0.999) | {"x": 9e-4, "y": 1e-4}})
    no_x = Cost("x", actions=torch.eye(V)[token("x")])
    texts = generate(Planner(run, tasks, [no_x], mode=mode), [" a"] * 4, 3, ban="[a-t]")
    assert [text.text for text in texts] == [" y y y"] * 4


def test_the_gate_plans_less_as_its_threshold_rises(run, football):
    def planned(nats):
        texts = generate(Planner(run, [football], drafts=1, plan_if_entropy=nats), PROMPTS[:6], 16)
        return sum(text.mean("planned") for text in texts) / 6

    assert planned(0) == 1 > planned(4) > planned(99) == 0


@pytest.mark.parametrize(("mode", "gate"), [*((mode, 2) for mode in MODES), ("energy", 0)])
def test_a_prompt_gives_the_same_text_alone_and_in_a_batch(run, football, no_numbers, mode, gate):
    prompts = ["", "It was a very long day for all of us. " * 9, "1910", "a=b é 😀 日本"]
    planner = Planner(run, [football], [no_numbers], mode=mode, plan_if_entropy=gate)
    alone = [ids(planner, [prompt], 30, seed=5 + i)[0] for i, prompt in enumerate(prompts)]
    assert ids(planner, prompts, 30, seed=5) == alone


def test_long_prompts_go_in_smaller_batches_and_give_the_same_texts(run, football, monkeypatch):
    planner, sizes = Planner(run, [football], drafts=1), set()
    together = ids(planner, PROMPTS[:5])
    monkeypatch.setattr(writing, "BATCH_TOKENS", 62)
    assert ids(planner, PROMPTS[:5], watch=lambda step: sizes.add(len(step.jobs))) == together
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

    def watch(progress):
        drafts = progress.drafts
        seen.update(x.dtype for x in (drafts.z, drafts.log_p, progress.step.costs))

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
        "real": [True, False, None],
        "drafts": [None, 1, 3],
        "proposal": plan.PROPOSALS,
        "imagined": [True, False],
        "plan_if_entropy": [0, 4],
    }
    for _ in range(90):
        settings = {name: rng.choice(values) for name, values in choices.items()}
        settings["imagined"] |= settings["mode"] == "mpc"
        planner = Planner(run, [football], rng.choice([[], [no_numbers]]), **settings)
        [text] = generate(planner, ["We"], 5, ignore_eos=True)
        json.dumps(text.record(), allow_nan=False)
        assert len(text.token_ids) == 5, settings


def test_streamed_text_equals_the_json_and_line_i_has_seed_plus_i(run, call):
    Path("prompts.txt").write_text("One day\nThe dog\n")
    flags = ["--run", run.folder, "--stop", "."]
    lines = call(plan, *flags, "--prompts", "prompts.txt", "--seed", 3, "--json").splitlines()
    second = json.loads(lines[1])
    assert second["text"] and "." not in second["text"]
    assert call(plan, *flags, "--prompt", "The dog", "--seed", 4) == f"The dog{second['text']}\n"


def test_the_plainest_recipe_is_an_argmin_that_ignores_the_seed(run, call):
    recipe = ["--literal", "--proposal", "free", "--temperature", 0, "--no-imagined"]
    flags = ["--run", run.folder, "--task", "football", "--prompt", "We", *recipe]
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
        (["--tokens", "9" * 5000], "--tokens"),
        (["--stop", ""], "--stop"),
        (["--task", "music:-2"], "weight"),
        (["--run", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_gets_one_line(refusal, flags, cause):
    assert cause in refusal(plan, "--task", "economy", *flags)


@pytest.mark.parametrize("gate", [0, 99])
@pytest.mark.parametrize("real", [True, False])
def test_real_and_imagined_states_each_guard_on_their_own(run, no_numbers, real, gate):
    def digits(**switches):
        planner = Planner(run, guards=[no_numbers], action=False, plan_if_entropy=gate, **switches)
        texts = [plan.write(planner, NUMBER_PROMPTS[seed], 16, seed) for seed in range(12)]
        return sum(character.isdigit() for character in "".join(texts))

    blind = digits(real=False, imagined=False, drafts=1)
    assert digits(real=real, imagined=not real, drafts=1) < blind / 2
