import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import costs
from console import InputError, weighted
from costs import learned, painted
from disk import DATA

FOOTBALL = "The keeper kicked the ball and our team scored a goal in the match."
OTHER = "She put the soup on the table and cut the bread."


@pytest.mark.parametrize("hidden", [0, 32])
def test_a_head_separates_sentences_it_has_not_seen(run, call, hidden):
    flags = ["--run", run.folder, "--task", "football", "--hidden", hidden, "--json"]
    report = json.loads(call(costs, *flags, "--score", FOOTBALL, OTHER))
    near, far = report["scores"]
    assert report["accuracy"] > 0.7
    assert near["mean_probability"] > 0.5 > far["mean_probability"]
    assert near["share_above_half"] > far["share_above_half"] + 0.3


def test_a_guardrail_is_scored_by_the_head_that_it_uses(run, no_numbers, call):
    def score(role):
        flags = ["--run", run.folder, role, "no-numbers", "--json", "--score", OTHER]
        return json.loads(call(costs, *flags))["scores"][0]["mean_probability"]

    expected = costs.probabilities(run, no_numbers.narrow, OTHER).mean().item()
    assert score("--guard") == pytest.approx(expected) != score("--task")


def test_closeness_is_zero_on_the_background(run, football):
    closeness = football.closeness(run.model.state(run.background))
    assert closeness.mean().item() == pytest.approx(0, abs=1e-3)


def test_a_task_is_zero_when_done_and_a_guardrail_zero_when_far():
    cost, z = costs.Cost("first", lambda z: z[..., 0]), torch.tensor([[0.0], [1.0]])
    assert cost.task(z).tolist() == [1, 0]
    assert cost.guardrail(z).tolist() == pytest.approx([0, 1])


def test_the_action_head_learns_digits_and_the_space_before_them(run, no_numbers):
    tokens = [run.tokenizer.encode(text)[0] for text in (*"0123456789 ", " the", " was")]
    assert (no_numbers.actions[tokens] > costs.KEYWORD).tolist() == [True] * 11 + [False] * 2


def test_a_head_that_cannot_separate_has_the_accuracy_of_chance(run):
    assert costs.open_head(run, [OTHER, "---", OTHER])[1]["accuracy"] < 0.6


@pytest.mark.parametrize("lines", ["football", "a", "Goal!\nGoal!", "O goleiro não viu. 足球 ⚽"])
def test_a_head_can_come_from_very_little(run, lines):
    Path("little.txt").write_text(lines, encoding="utf-8")
    cost = costs.learned(run, "little.txt")
    assert cost.actions.isfinite().all()
    assert cost.closeness(run.model.state(run.background)).isfinite().all()


def test_a_head_is_refitted_only_when_its_sentences_or_its_run_change(run, capsys):
    def fits(run, sentence):
        Path("mine.txt").write_text(sentence)
        costs.open_head(run, "mine.txt")
        return "fitting" in capsys.readouterr().err

    assert [fits(run, text) for text in (FOOTBALL, FOOTBALL, OTHER)] == [True, False, True]
    assert fits(replace(run, identity="retrained"), OTHER)


def test_a_head_from_another_run_is_refused(run):
    _, saved = costs.open_head(run, "football")
    with pytest.raises(InputError, match="another run"):
        costs.open_head(replace(run, identity="other"), str(saved["path"]))


def test_colour_is_for_terminals_and_respects_no_color(run, monkeypatch):
    text = "goal é"
    chances = torch.ones(len(run.tokenizer.encode(text)))
    assert painted(run, text, chances) == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\033[32m" in painted(run, text, chances)
    monkeypatch.setenv("NO_COLOR", "1")
    assert painted(run, text, chances) == text


def test_a_head_is_refitted_when_the_fitting_method_changes(run, monkeypatch):
    first = costs.open_head(run, "music")[1]["path"]
    assert costs.open_head(run, "music")[1]["path"] == first
    with monkeypatch.context() as patch:
        patch.setattr(costs, "DREAM_TOKENS", 8)
        assert costs.open_head(run, "music")[1]["path"] != first
    read, paths = Path.read_bytes, {first}
    for name in ("costs", "wm", "runs"):
        monkeypatch.setattr(Path, "read_bytes", lambda p, n=name: read(p) + b"#" * (p.stem == n))
        paths.add(costs.open_head(run, "music")[1]["path"])
    assert len(paths) == 4


def test_a_damaged_head_in_the_cache_is_fitted_again(run):
    head, saved = costs.open_head(run, "music")
    saved["path"].write_bytes(saved["path"].read_bytes()[:99])
    with pytest.raises(InputError, match="damaged"):
        learned(run, str(saved["path"]))
    assert costs.open_head(run, "music")[0].high == head.high


def test_a_list_of_sentences_gives_the_head_of_their_file(run, no_numbers):
    lines = (DATA / "costs" / "no-numbers.txt").read_text().splitlines()
    assert torch.equal(costs.learned(run, lines).actions, no_numbers.actions)
    for bad in ([], [3], [" "]):
        with pytest.raises(InputError):
            costs.learned(run, bad)


def test_a_weight_follows_a_colon_unless_a_file_has_that_name():
    Path("notes:3").write_text("A sentence.")
    names = ["music:2", "music", "notes:3", "notes:3:0.5", "C:notes"]
    expected = [("music", 2), ("music", 1), ("notes:3", 1), ("notes:3", 0.5), ("C:notes", 1)]
    assert [weighted(name) for name in names] == expected
    for name in ("music:-1", "music:nan"):
        with pytest.raises(InputError, match="weight"):
            weighted(name)


def test_the_scored_text_cannot_command_the_terminal(run):
    text = "a\x1b[2J\x9b"
    chances = torch.zeros(len(run.tokenizer.encode(text)))
    assert painted(run, text, chances) == r"a\u001b[2J\x9b"


def test_only_counter_examples_that_are_twins_say_which_tokens_are_meant(run):
    examples = [
        "Your team scored a goal.",
        "Your keeper saved the ball.",
        "Your coach won the match.",
    ]
    subject = learned(run, [*examples, "---", "Rain fell all night.", "Prices rose again."])
    [stop], [goal] = run.tokenizer.encode("."), run.tokenizer.encode(" goal")
    assert subject.narrow is None and subject.actions[stop] < costs.KEYWORD < subject.actions[goal]
    assert learned(run, "no-numbers").narrow is not None
