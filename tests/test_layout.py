"""The scripts stand alone, and imports point one way."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from conftest import ROOT, TOY, same_weights, trained
from test_plan import FOOTBALL

import costs
import plan
from nanorudder.models.loading import load_run

# Each may import only those before it.
FLAT = ["wm", "bpe", "console", "disk", "corpus", "runs", "launch", "report"]
FLAT += ["train", "costs", "nce_train", "plan"]
ROOMS = ["files", "speed", "research", "models", "limits", "training", "writing", "cli", "bench"]
# Runs each script's `main` in one process, where the package is hidden even if it is installed.
DRIVER = """
import contextlib, io, json, runpy, sys
sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in repr(f).lower()]
try:
    import nanorudder
    sys.exit("the package can be imported here")
except ModuleNotFoundError:
    pass
found = []
for sys.argv in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as stop:
            print(stop.code)
    found.append(out.getvalue())
print(json.dumps(found))
"""


def imports(path):
    """Each module that a file imports, with the function that does so, if any."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for top in tree.body:
        for node in ast.walk(top):
            if isinstance(node, ast.Import):
                yield from ((alias.name, getattr(top, "name", "")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level
                yield node.module, getattr(top, "name", "")


def test_the_flat_files_import_only_torch_those_before_them_and_the_package_once_in_main():
    assert {path.stem for path in ROOT.glob("*.py")} == {*FLAT, "bench"}
    for place, name in enumerate(FLAT):
        found = list(imports(ROOT / f"{name}.py"))
        package = [function for module, function in found if module.startswith("nanorudder")]
        assert package == ([] if name in FLAT[: FLAT.index("train")] else ["main"]), name
        others = {module.split(".")[0] for module, _ in found} - sys.stdlib_module_names
        # filelock is installed with torch.
        assert others <= {"torch", "filelock", "numpy", "nanorudder", *FLAT[:place]}, name


def test_each_room_imports_only_those_before_it_and_no_module_imports_itself_in_a_circle():
    package, graph = ROOT / "nanorudder", {}
    assert [path.name for path in package.glob("*.py")] == ["__init__.py"]
    assert {path.parent.name for path in package.glob("*/*.py")} == set(ROOMS)
    for path in package.glob("*/*.py"):
        room = path.parent.name
        used = {module for module, _ in imports(path) if module.startswith("nanorudder")}
        allowed = {f"nanorudder.{name}" for name in ROOMS[: ROOMS.index(room) + 1]}
        assert {".".join(module.split(".")[:2]) for module in used} <= allowed, path
        names = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        used |= {f"{node.module}.{alias.name}" for node in names for alias in node.names}
        graph[f"nanorudder.{room}.{path.stem}"] = used
    TopologicalSorter(graph).prepare()  # raises on a circle


@pytest.fixture
def alone(tmp_path):
    """Run some commands in a folder that has only the flat files and data/."""
    folder = tmp_path / "alone"
    shutil.copytree(ROOT / "data", folder / "data")
    for name in FLAT:
        shutil.copy(ROOT / f"{name}.py", folder)
    (folder / "driver.py").write_text(DRIVER)

    def alone(*commands):
        listed = json.dumps([[*map(str, command)] for command in commands])
        command = [sys.executable, "-E", "driver.py", listed]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return alone


@pytest.mark.slow
def test_alone_the_scripts_train_resume_and_say_what_needs_the_package(alone, corpus, call):
    Path("a.csv").write_text("text\nA sentence.")
    toy, code = ["train.py", *TOY, "--context", 48, "--steps", 2], "data/sample/code.jsonl"
    working = [
        [*toy, "--data", corpus],
        [*toy, "--data", code],
        [*toy, "--wm", 1, "--sigreg-z", "--out", "sample"],
        ["train.py", "--resume", "--steps", 3],
        ["nce_train.py", "--demo"],
        ["nce_train.py", "--data", code, "--examples", 10],
        ["plan.py", "--prompt", "We", "--task", "music", "--tokens", 5],
    ]
    refused = [
        ["plan.py", "--ban", "a"],
        ["plan.py", "--model", "some/model"],
        ["train.py", "--preset", "reg1"],
        ["train.py", "--model", "some/model"],
        ["costs.py", "--task", Path("a.csv").resolve()],
    ]
    first, *found = alone(["plan.py"], *working, *refused)
    assert "python train.py" in first
    for out, expected in zip(found, [*["perplexity"] * 4, "positive", "AUC", "We"], strict=False):
        assert expected in out and "error" not in out
    for out in found[len(working) :]:
        assert out.count("\n") == 1 and "needs the nanorudder package" in out
    assert "residual" in call(plan, "--run", "alone/sample", "--task", "music", "--json")


@pytest.mark.slow
def test_alone_the_scripts_write_what_the_whole_checkout_writes(alone, run, call):
    shutil.copytree(run.folder, "alone/run", ignore=shutil.ignore_patterns("heads"))
    asked = ["--prompt", "Yesterday we", "--tokens", run.model.config.context + 12, "--ignore-eos"]
    jobs = [["--task", "football", "--mode", mode] for mode in plan.MODES]
    jobs += [["--task", "football", "--drafts", 1, "--plan-if-entropy", 3]]
    jobs += [["--heading", "We ate soup.", "--horizon", 1]]
    guard = ["--guard", "no-numbers", "--prompt", "In 1962 there were 48 houses, and in"]
    jobs += [["--mode", "gradient", *guard], ["--task", "music", "--mode", "mpc", *guard]]
    score = ["--task", "football", "--score", "A goal.", "Some soup."]
    guarded = ["plan.py", "--run", "run", "--guard", "no-numbers", "--prompt", "It was in 19"]
    *texts, scores, digits = alone(
        *(["plan.py", "--run", "run", *asked, *job] for job in jobs),
        ["costs.py", "--run", "run", *score],
        guarded,
    )
    assert texts == [call(plan, "--run", run.folder, *asked, *job) for job in jobs]
    assert len(set(texts)) == len(texts)
    assert scores.split("\n")[1:] == call(costs, "--run", run.folder, *score).split("\n")[1:]
    assert not any(character.isdigit() for character in digits.removeprefix("It was in 19"))


@pytest.mark.slow
def test_the_readmes_exercises_do_what_it_says(alone, run, call, corpus):
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    for n, diff in enumerate(diffs):
        old, new = ("".join(re.findall(rf"(?m)^[{sign}](.*\n)", diff)) for sign in "-+")
        source = (ROOT / ("plan.py" if n < 3 else "train.py")).read_text()
        assert source.count(old) == 1
        Path(f"alone/exercise{n}.py").write_text(source.replace(old, new))
    job = ["--run", run.folder]
    contrary = [*job, "--mode", "contrary", "--temperature", 0, "--prompt", "We", "--tokens", 1]
    commands = [["exercise0.py", *job], ["exercise1.py", *job], ["exercise2.py", *contrary]]
    toy = [*TOY, "--data", corpus, "--steps", 3, "--sigreg-z"]
    blind, lipogram, second, _ = alone(*commands, ["exercise3.py", *toy, "--out", "changed"])
    # Beside the package, too, a copy of a script runs its own code.
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    for (name, *flags), expected in zip(commands[1:], (lipogram, second), strict=True):
        command = [sys.executable, shutil.copy(f"alone/{name}", "."), *map(str, flags)]
        assert (
            subprocess.check_output([*command, "--speculate", "0"], env=env, text=True) == expected
        )
    assert not same_weights(load_run("alone/changed").model, trained(*toy).model)
    usual = call(plan, *job)
    assert len(re.findall(FOOTBALL, blind)) < len(re.findall(FOOTBALL, usual)) / 2

    def letters(out):
        return "".join(re.findall("(?m)^steered: (.*)", out)).count("e")

    assert letters(lipogram) < letters(usual) / 3
    logits = run.model.logits(run.read("We"))[-1]
    assert second == f"We{run.pieces[logits.topk(2).indices[1]]}\n"
