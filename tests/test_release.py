"""Files of each stored format, which the code of its time makes here."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TOY, same_weights, save_random, save_tokenizer, trained
from torch.nn.utils import parameters_to_vector

import launch
import plan
import report
import runs
import train
from console import InputError
from nanorudder import learned, open_run
from nanorudder.files.old_formats import load_saved
from nanorudder.training import command
from nanorudder.training.first_use import make_run
from nanorudder.training.scratch import FullTraining
from nce_train import open_residual, token_features

pytestmark = pytest.mark.slow
HINDI = "कमी किताबें"
FORMATS = {"8acc4a3": 1, "1c1f834": 2, "70668f2": 3}
NAMES = """
import json, shutil, sys, nce_train, train  # in the second release, this sets up the old names
from continuation import generate
from costs import learned, open_head
from nce_train import save_file
from plan import Planner
from resampling import load_residual, residual_energy
from text import DATA
from train import open_run, train as make_run

energy_of = lambda run, text: residual_energy(run, load_residual(run), text)
"""
NAMES_IN_FORMAT_3 = """
import json, shutil, sys, nce_train
from costs import open_head
from nanorudder import Planner, generate, learned, open_run
from nanorudder.training.first_use import make_run
from nanorudder.writing.samples import residual_energy
from runs import DATA, save_file

energy_of = lambda run, text: residual_energy(nce_train.open_residual(run), text)
"""
MAKE = """
flags = [*sys.argv[1:], "--context", "48", "--sigreg-z", "--data", "corpus", "--steps", "12"]
flags += ["--dtype", "float32"]
run = open_run(make_run([*flags, "--out", "run"]))
make_run([*flags, "--out", "variant", "--level2", "mean", "--zeta", "4", "--rudder"])
shutil.copy(open_head(run, "music")[1]["path"], "head.pt")
saved, _ = nce_train.train_real(run, DATA / "sample" / "code.jsonl", 20, steps=5)
save_file(run.folder / "residual.pt", "residual energy", saved)
[text] = generate(Planner(run, mode="free"), ["We"], 12, ignore_eos=True)
closeness = learned(run, "head.pt").closeness(run.model.state(run.read("A song.")))
found = [text.token_ids, closeness.tolist(), energy_of(run, text)]
shutil.copytree("run", "longer")
make_run(["--resume", "--steps", "16", "--out", "longer"])
plain = [flag for flag in flags if flag != "--sigreg-z"]
make_run([*plain, "--out", "staged", "--wm", "0", "--afterwards"])
shutil.copytree("staged", "staged-longer")
make_run(["--resume", "--steps", "13", "--out", "staged-longer"])
found.append(run.tokenizer.encode("कमी किताबें"))
variant = open_run("variant")
found.append(variant.model.logits(variant.read("A song.")).flatten().tolist())
found.append(run.model.logits(run.read("A song.")).flatten().tolist())
flags = ["--model", "model", "--states", "1000", "--steps", "2", "--dtype", "float32"]
fitted = open_run(make_run([*flags, "--out", "fitted"]), dtype="float32")
z = fitted.model.state(fitted.read("A song."))
found.append(fitted.model.predictor(z, z.flip(0)).flatten().tolist())
print(json.dumps(found))
"""


@pytest.fixture(scope="module", params=FORMATS)
def made(request, tmp_path_factory):
    code, home = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], cwd=code, input=archive.stdout, check=True)
    names = NAMES if FORMATS[request.param] < 3 else NAMES_IN_FORMAT_3
    (code / "make.py").write_text(names + MAKE, encoding="utf-8")
    (home / "corpus/.hidden").mkdir(parents=True)  # each of these is read differently today
    prose = (ROOT / "data/sample/home.jsonl").read_text()[:9000].replace(". ", ".\n\n")
    prose += f"<|endoftext|>{HINDI} " * 30
    for name in ("a.txt", ".hidden/b.txt"):
        (home / "corpus" / name).write_text(prose, encoding="utf-8")
    (home / "corpus/c.json").write_text(json.dumps([prose[:500]]))
    (home / "corpus/d.csv").write_text("id;text\n1;Skipped.")
    if FORMATS[request.param] > 1:
        (home / "corpus/c.json").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        save_random()
        save_tokenizer()
    done = subprocess.run([sys.executable, code / "make.py", *TOY], cwd=home, capture_output=True)
    assert done.returncode == 0, done.stderr
    return home, json.loads(done.stdout), FORMATS[request.param]


@pytest.fixture
def stored(made, tmp_path):
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    assert torch.load("run/run.pt")["format"] == made[2]
    return made[1]


def test_its_run_head_and_residual_energy_give_the_same_numbers(stored, call):
    (tokens, closeness, energy, *_), run = stored, open_run("run")
    logits = run.model.logits(run.read("A song.")).flatten()
    assert logits.tolist() == pytest.approx(stored[5], abs=1e-4)
    found = learned(run, "head.pt").closeness(run.model.state(run.read("A song.")))
    assert found.tolist() == pytest.approx(closeness, abs=1e-3)

    prompt = run.encode("We")  # the release's own text is judged, since a seed now gives another
    h = run.model.encoder(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 :]
    log_p = run.model.logits(h[:-1]).log_softmax(-1)
    found = token_features(run.model.state(h[1:]), log_p, torch.tensor(tokens))
    assert open_residual(run)(prompt, tokens, found).item() == pytest.approx(energy, abs=1e-3)
    flags = ["--task", "head.pt", "--prompt", "We", "--tokens", 8, "--samples", 2, "--json"]
    assert json.loads(call(plan, "--run", "run", *flags))["energy"]["residual"] != 0


@pytest.mark.parametrize("cache", ["kept", "gone"])
def test_its_run_resumes_on_todays_reading_and_says_so_once(stored, cache, capsys):
    if cache == "gone":
        shutil.rmtree("out/corpora")
    before = open_run("run")
    trained("--resume", "--steps", 14, "--out", "run")
    ours, theirs = trained("--resume", "--steps", 16, "--out", "run"), open_run("longer")
    assert capsys.readouterr().err.count("will flatter it") == 1
    assert ours.tokenizer.encode(HINDI) == before.tokenizer.encode(HINDI) == stored[3]
    assert distance(ours.model.encoder, theirs.model.encoder) < distance(
        before.model.encoder, theirs.model.encoder
    )


def distance(a, b):
    return (parameters_to_vector(a.parameters()) - parameters_to_vector(b.parameters())).norm()


def test_its_weights_average_and_optimisers_are_restored_whole(stored):
    old = torch.load("run/run.pt")["training"]
    saved = load_saved(Path("run"))
    training = FullTraining(launch.resumed_flags(command.flags(), [], saved), Path("run"), saved)
    assert (training.step, training.args.steps, training.args.sigreg_z) == (12, 12, True)
    for model, weights in ((training.model, old["weights"]), (training.average, old["average"])):
        assert all(torch.equal(weights[name], w) for name, w in model.named_parameters())
    for optimizer, kept in zip(training.optimizers, old["optimizers"], strict=True):
        torch.testing.assert_close(optimizer.state_dict()["state"], kept["state"], atol=0, rtol=0)


def test_its_curve_gives_no_advice_however_often_it_is_resumed(stored):
    for steps in (14, 16):
        folder = make_run(["--resume", "--steps", str(steps), "--out", "run"])
        log = report.Log(load_saved(folder)["training"]["log"])
        assert "has seen its held-out text" in report.conclusion(open_run("run"), log)


def test_its_corpus_may_have_changed(stored, capsys):
    Path("corpus/new.txt").write_text("One more document.")
    trained("--resume", "--steps", 13, "--out", "run")
    assert "will flatter it" in capsys.readouterr().err


def test_the_scripts_alone_open_and_resume_format_3_and_keep_its_log(stored, made):
    args = argparse.Namespace(run="run", model=None, device="cpu", dtype="auto")
    if made[2] < 3:
        with pytest.raises(InputError, match="needs the nanorudder package"):
            runs.open_plain_run(args)
        return
    assert same_weights(runs.open_plain_run(args).model, open_run("run").model)
    log = Path("run/log.csv").read_text()
    train.train_plain(["--resume", "--steps", "13", "--out", "run"])
    assert runs.open_plain_run(args).report["step"] == 13
    assert Path("run/log-to-step-12.csv").read_text() == log


def test_its_predictor_is_still_right_after_a_resume_whatever_map_to_z_it_learned(stored, made):
    if made[2] == 1:  # twelve steps leave the map near the identity, so move it far from there
        saved = torch.load("run/run.pt")
        for weights in (saved["training"]["weights"], saved["training"]["average"]):
            weights["state.weight"] = weights["state.weight"].roll(1, 1)
        torch.save(saved, "run/run.pt")
    run = trained("--resume", "--steps", 150, "--out", "run")
    h, report = run.read("A song."), run.report
    torch.testing.assert_close(run.model.state.to_h(run.model.state(h)), h, atol=1e-2, rtol=0)
    assert 1 - report["prediction_cosine"] < 0.7 * (1 - report["copy_cosine"])
    assert report["agreement_1"] > 0.5  # the token head reads an imagined state as the real one


def test_its_second_stage_resumes(stored):
    before = open_run("staged")
    ours, theirs = trained("--resume", "--steps", 13, "--out", "staged"), open_run("staged-longer")
    moved = distance(before.model.encoder, theirs.model.encoder)
    assert distance(ours.model.encoder, theirs.model.encoder) < moved
    assert ours.imagines and ours.report["prediction_cosine"] > ours.report["copy_cosine"]


def test_its_variant_has_every_weight_and_plans_and_resumes(stored, call):
    run, saved = open_run("variant"), torch.load("variant/run.pt")["weights"]
    ours = run.model.state_dict()
    assert len(ours) == len(saved) and any(name.startswith("zeta") for name in saved)
    assert all(torch.equal(ours[n.replace(".back", ".inverse")], w) for n, w in saved.items())
    logits = run.model.logits(run.read("A song.")).flatten()
    assert logits.tolist() == pytest.approx(stored[4], abs=1e-4)
    flags = ["--run", "variant", "--task", "head", "--subgoal", "--rudder", "--json", "--tokens", 2]
    Path("head").write_text("A song.")
    assert json.loads(call(plan, *flags))["energy"]["subgoal"] > 0
    resumed = trained("--resume", "--steps", 13, "--out", "variant").model
    for part in ("zeta", "level2"):
        pairs = zip(*(getattr(m, part).parameters() for m in (resumed, run.model)), strict=True)
        assert 0 < max((a - b).abs().max() for a, b in pairs) < 0.02


def test_its_fit_on_a_pretrained_model_imagines_the_same(stored):
    run = open_run("fitted", dtype="float32")
    z = run.model.state(run.read("A song."))
    imagined = run.model.predictor(z, z.flip(0)).flatten()
    assert imagined.tolist() == pytest.approx(stored[6], abs=1e-2)
