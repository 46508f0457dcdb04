import shutil
from pathlib import Path

import pytest
import torch
from conftest import TOY

import runs
import train
from text import InputError


def toy(corpus, *args):
    return train.train([*TOY, "--data", str(corpus), *map(str, args)])


def same_weights(a, b):
    theirs = b.model.state_dict()
    return all(torch.equal(value, theirs[name]) for name, value in a.model.state_dict().items())


def test_the_predictor_beats_copying_on_held_out_text(run):
    assert run.report["prediction_cosine"] > run.report["copy_cosine"] + 0.1


def test_the_model_learns_and_its_states_do_not_collapse(run):
    assert run.report["perplexity"] < run.model.config.vocab / 10
    assert run.report["effective_rank"] > 8
    assert 0.3 < run.report["state_variance"] < 3


def test_ten_steps_and_ten_more_equal_twenty(corpus):
    whole = toy(corpus, "--sigreg-z", "--steps", 20, "--out", "whole")
    half = toy(corpus, "--sigreg-z", "--steps", 10, "--out", "parts")
    assert not same_weights(whole, half)
    assert same_weights(whole, train.train(["--resume", "--steps", "20", "--out", "parts"]))


def test_only_sigreg_learns_the_map_to_z(corpus):
    assert torch.equal(toy(corpus, "--steps", 3).model.state.weight, torch.eye(32))
    assert not torch.equal(
        toy(corpus, "--steps", 3, "--sigreg-z").model.state.weight, torch.eye(32)
    )


def test_a_finished_run_is_never_overwritten(corpus):
    first, second = toy(corpus, "--steps", 1), toy(corpus, "--steps", 2)
    assert first.folder != second.folder
    assert train.open_run().identity == second.identity
    with pytest.raises(InputError, match="holds a run"):
        toy(corpus, "--out", first.folder)


def test_with_no_run_the_default_one_is_trained_first(corpus, monkeypatch, capsys):
    parse = train.parse
    small = [*TOY, "--data", str(corpus), "--steps", "2"]
    monkeypatch.setattr(train, "parse", lambda argv: parse(argv + small))
    assert train.open_run().folder == Path("out/wm1-sz1")
    assert "training the default one first" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(corpus, monkeypatch):
    good = toy(corpus, "--steps", 2)
    loss = train.joint_loss
    monkeypatch.setattr(train, "joint_loss", lambda *args: loss(*args) * torch.nan)
    with pytest.raises(InputError, match="not finite"):
        train.train(["--resume", "--steps", "4"])
    assert same_weights(good, runs.load_run(good.folder))


def test_an_interrupted_save_leaves_the_old_file(corpus, monkeypatch):
    good = toy(corpus, "--steps", 1)

    def interrupted(contents, file):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        runs.save_run(good)
    assert same_weights(good, runs.load_run(good.folder))


def test_a_damaged_or_newer_checkpoint_is_refused(run):
    path = Path(shutil.copy(run.folder / "run.pt", "run.pt"))
    torch.save(torch.load(path, weights_only=True) | {"format": runs.FORMAT + 1}, path)
    with pytest.raises(InputError, match="newer"):
        runs.load_run(".")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"run\.pt is damaged"):
        runs.load_run(".")


def test_bad_input_gets_one_line(refusal):
    Path("short.txt").write_text("Too short.")
    assert "short.txt is too small" in refusal(train, "--data", "short.txt")
    assert "absent.txt" in refusal(train, "--data", "absent.txt")
    assert "--wm" in refusal(train, "--wm", "nan")
    assert "--device" in refusal(train, "--device", "abacus")
    assert "--resume" in refusal(train, "--resume")
