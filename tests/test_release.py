"""The two promises to users of each release, whose own code makes the fixtures here."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TOY, trained

import plan
from nanorudder import Planner, generate, learned, open_run

FORMATS = {"8acc4a3": 1, "1c1f834": 2}
MAKE = """
import json, shutil, sys, nce_train, train  # in the second release, this sets up the old names
from continuation import generate
from costs import learned, open_head
from plan import Planner
from resampling import load_residual, residual_energy
from text import DATA

flags = [*sys.argv[1:], "--context", "48", "--sigreg-z", "--data", "corpus", "--steps", "12"]
flags += ["--dtype", "float32"]
run = train.open_run(train.train([*flags, "--out", "run"]))
train.train([*flags, "--out", "variant", "--level2", "mean", "--zeta", "4", "--rudder"])
shutil.copy(open_head(run, "music")[1]["path"], "head.pt")
saved, _ = nce_train.train_real(run, DATA / "sample" / "code.jsonl", 20, steps=5)
nce_train.save_file(run.folder / "residual.pt", "residual energy", saved)
[text] = generate(Planner(run, mode="free"), ["We"], 12, ignore_eos=True)
closeness = learned(run, "head.pt").closeness(run.model.state(run.read("A song.")))
found = [text.token_ids, closeness.tolist(), residual_energy(run, load_residual(run), text)]
shutil.copytree("run", "longer")
train.train(["--resume", "--steps", "16", "--out", "longer"])
plain = [flag for flag in flags if flag != "--sigreg-z"]
train.train([*plain, "--out", "staged", "--wm", "0", "--afterwards"])
shutil.copytree("staged", "staged-longer")
train.train(["--resume", "--steps", "13", "--out", "staged-longer"])
print(json.dumps(found))
"""
PROGRAM = """
from pretrained import load_encoder
from continuation import generate
from costs import Cost, heading, learned
from plan import Planner
from train import open_run

run = open_run("run", None, "cpu", "float32")
mine = Cost("mine", lambda z: z[..., 0], None, 0.5, 0.3)
tasks = [learned(run, "cooking", 0, False), heading(run, "A storm."), mine]
planner = Planner(run, tasks, [], "energy", 0.1, 0.8, 2, 4, "gradient", True, True, True, 0, 0.7)
assert Planner(run).horizon + 1 == Planner.horizon + 1 == 4
seen = []
options = dict(seed=1, stop=["zz"], ban=["q"], ignore_eos=True, watch=seen.append)
[text] = generate(planner, ["We"], tokens=5, **options)
assert len(text.token_ids) == len(text.steps) == len(seen) == 5 and text.record()["surprise"] > 0
assert seen[0].texts[0].settled() == text.text and text.mean("planned") == 1
"""


SECOND_PROGRAM = """
from nanorudder import Cost, Planner, generate, heading, learned, open_run, stream
from nanorudder.text import InputError

run, seen = open_run("run"), []
long = Cost("long", actions=[len(piece) > 2 for piece in run.pieces])
tasks = [learned(run, ["We sang.", "A song."], weight=2), heading(run, "A storm.")]
planner = Planner(run, tasks, [long], drafts=3, residual="none")
options = dict(require="a", end_with=".", stop="zz", ban="q", heal=False, chat=False, system=None)
[text] = generate(planner, {"prompt": "We"}, 9, watch=lambda s: seen.append(s.texts[0]), **options)
assert seen[0] is text and text.satisfied and 0 <= text.guarded["long"] <= 1
assert "".join(stream(planner, "We", 9, **options)) == text.text
assert list(text.energy) == "task guardrail implausibility echo dead_end residual".split()
assert set(text.steps[0]) == {"planned", "cost", "surprise", "predicted_energy", "guarded long"}
assert Planner(run, horizon=3).drafts == 1 and issubclass(InputError, ValueError)
"""


@pytest.fixture(scope="module", params=FORMATS)
def made(request, tmp_path_factory):
    code, home = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], cwd=code, input=archive.stdout, check=True)
    (code / "make.py").write_text(MAKE)
    (home / "corpus/.hidden").mkdir(parents=True)  # each of these is read differently today
    prose = (ROOT / "data/sample/home.jsonl").read_text()[:9000].replace(". ", ".\n\n")
    for name in ("a.txt", ".hidden/b.txt", "c.json"):
        (home / "corpus" / name).write_text(prose)
    if FORMATS[request.param] > 1:
        (home / "corpus/c.json").unlink()
    done = subprocess.run([sys.executable, code / "make.py", *TOY], cwd=home, capture_output=True)
    assert done.returncode == 0, done.stderr
    return home, json.loads(done.stdout), FORMATS[request.param]


@pytest.fixture
def stored(made, tmp_path):
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    assert torch.load("run/run.pt")["format"] == made[2]
    return made[1]


def test_its_run_head_and_residual_energy_give_the_same_numbers(stored, call):
    from nanorudder.resampling import load_residual, residual_energy

    (tokens, closeness, energy), run = stored, open_run("run")
    [text] = generate(Planner(run, mode="free"), ["We"], 12, ignore_eos=True, heal=False)
    assert text.token_ids == tokens
    found = learned(run, "head.pt").closeness(run.model.state(run.read("A song.")))
    assert found.tolist() == pytest.approx(closeness, abs=1e-3)
    assert residual_energy(run, load_residual(run), text) == pytest.approx(energy, abs=1e-3)
    flags = ["--task", "head.pt", "--prompt", "We", "--tokens", 8, "--samples", 2, "--json"]
    assert json.loads(call(plan, "--run", "run", *flags))["energy"]["residual"] != 0


@pytest.mark.parametrize("cache", ["kept", "gone"])
def test_its_run_resumes_with_its_own_loss_and_corpus(stored, made, cache):
    if cache == "gone":
        shutil.rmtree("out/corpora")
    trained("--resume", "--steps", 14, "--out", "run")
    ours, theirs = trained("--resume", "--steps", 16, "--out", "run"), open_run("longer")
    for a, b in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        torch.testing.assert_close(a, b, atol=1e-4, rtol=0)
    assert torch.equal(ours.model.state.weight, torch.eye(32)) == (made[2] > 1)  # 1 learns the map


def test_its_second_stage_resumes_with_its_own_fit(stored):
    ours, theirs = trained("--resume", "--steps", 13, "--out", "staged"), open_run("staged-longer")
    for a, b in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        torch.testing.assert_close(a, b, atol=5e-3, rtol=0)


def test_its_variant_opens_plans_and_resumes(stored, call):
    assert call(plan, "--run", "variant", "--subgoal", "--rudder", "--prompt", "We", "--tokens", 2)
    assert trained("--resume", "--steps", 13, "--out", "variant").model.zeta


@pytest.mark.parametrize("program", [PROGRAM, SECOND_PROGRAM], ids=FORMATS)
def test_a_program_for_its_interface_runs(stored, program):
    Path("program.py").write_text(f"import sys; sys.path.insert(0, r'{ROOT}')\n{program}")
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_each_module_of_the_first_release_still_imports():
    listed = subprocess.run(
        ["git", "ls-tree", "--name-only", "8acc4a3"], cwd=ROOT, stdout=subprocess.PIPE
    )
    if listed.returncode:
        pytest.skip("needs the repository's history")
    names = {name[:-3] for name in listed.stdout.decode().split() if name.endswith(".py")}
    assert len(names) > 20
    for name in names - {"tables"}:  # which is PyTables' name
        assert Path(importlib.import_module(name).__file__).is_relative_to(ROOT), name
