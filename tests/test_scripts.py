"""The scripts as users run them: from a clone, and installed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TOY, script

SCRIPTS = {"wm", "train", "costs", "plan", "nce_train", "bpe", "bench"}
SCRIPTS |= {"console", "disk", "corpus", "runs", "launch", "report"}
FOLDERS = {"nanorudder", "bin", "__pycache__"}


@pytest.mark.slow
def test_plan_uses_the_latest_run_and_shows_free_beside_steered_text(home):
    done = script("plan.py", "--mode", "energy", "--gamma", 0.1, cwd=home)
    assert "wm1-sz1" in done.stderr and "football" in done.stderr
    free, steered = (re.findall(f"^{x}: +(.*)", done.stdout, re.M) for x in ("free", "steered"))
    assert len(free) == len(steered) == 3 and free != steered


@pytest.mark.slow
def test_costs_judges_the_json_of_plan(home, tmp_path):
    written = script("plan.py", "--task", "football", "--prompt", "We", "--json", cwd=home).stdout
    contract = "prompt text token_ids seconds planned_fraction surprise predicted_energy"
    contract += " satisfied energy guarded finish_reason"
    assert list(json.loads(written)) == contract.split()
    (tmp_path / "texts.jsonl").write_text(written)
    flags = ["--task", "football", "--score-file", tmp_path / "texts.jsonl", "--json"]
    [score] = json.loads(script("costs.py", *flags, cwd=home).stdout)["scores"]
    assert score["mean_probability"] > 0.5


def test_the_readmes_python_example_runs(run, monkeypatch, capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    [example] = [each for each in examples if "Instruct" not in each]
    monkeypatch.chdir(run.folder.parent.parent)
    exec(example, {})
    assert len(capsys.readouterr().out.split()) > 3


def test_the_readmes_offline_commands_need_only_torch_and_numpy(tmp_path):
    section = (ROOT / "README.md").read_text("utf-8").partition("## From scratch, offline")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.S)[1].splitlines()
    assert len(commands) == 3
    for extra in ("transformers", "tokenizers", "safetensors", "huggingface_hub", "matplotlib"):
        (tmp_path / f"{extra}.py").write_text("raise ImportError")
    for command in commands:
        _, name, *flags = shlex.split(command, comments=True)
        flags += [*TOY, "--steps", "12"] * (name == "train.py")
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([sys.executable, ROOT / name, *flags], env=env, capture_output=True)
        assert done.returncode == 0 and done.stdout, done.stderr


@pytest.mark.parametrize("name", ["train", "costs", "plan", "nce_train", "bench"])
def test_each_help_gives_defaults_and_an_example(name, call, capsys):
    with pytest.raises(SystemExit):
        call(__import__(name), "--help")
    shown = capsys.readouterr().out
    assert f"python {name}.py --" in shown and "(default: 0)" in shown


@pytest.mark.slow
def test_the_wheel_works_from_any_directory_and_installs_no_data_package(run, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    downloaded = "bbc.jsonl", "shakespeare.txt"
    skip = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", *downloaded)
    shutil.copytree(ROOT, source, ignore=skip)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, source]
    subprocess.run(pip, check=True)
    assert {path.stem for path in site.glob("*.py")} == SCRIPTS
    assert {path.name for path in site.iterdir() if "." not in path.name} <= FOLDERS
    data = [path.relative_to(source / "data") for path in (source / "data").rglob("*.[tj][xs]*")]
    assert len(data) > 50 and all((site / "nanorudder/data" / path).exists() for path in data)
    shutil.rmtree(source)

    command = [site / "bin" / "rudder-plan", "--run", run.folder, "--prompt", "We"]
    command += ["--task", "cooking", "--ban", "z"]
    env = os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.run(command, env=env, check=True, capture_output=True).stdout[:2] == b"We"
