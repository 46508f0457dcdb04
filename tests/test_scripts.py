"""The scripts as users run them: from a clone, and installed."""

import json
import os
import re
import shutil
import subprocess
import sys

from conftest import ROOT, script


def test_plan_uses_the_latest_run_and_shows_free_beside_steered_text(home):
    done = script("plan.py", "--mode", "energy", "--gamma", 0.1, cwd=home)
    assert "wm1-sz1" in done.stderr and "football" in done.stderr
    free, steered = (re.findall(f"^{x}: +(.*)", done.stdout, re.M) for x in ("free", "steered"))
    assert len(free) == len(steered) == 3 and free != steered


def test_costs_judges_the_json_of_plan(home, tmp_path):
    written = script("plan.py", "--prompt", "We", "--json", cwd=home).stdout
    contract = "prompt text token_ids seconds planned_fraction surprise predicted_energy"
    assert list(json.loads(written)) == contract.split()
    (tmp_path / "texts.jsonl").write_text(written)
    flags = ["--task", "football", "--score-file", tmp_path / "texts.jsonl", "--json"]
    [score] = json.loads(script("costs.py", *flags, cwd=home).stdout)["scores"]
    assert score["mean_probability"] > 0.5


def test_the_readmes_python_example_runs(run, monkeypatch, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    monkeypatch.chdir(run.folder.parent.parent)
    exec(example, {})
    assert len(capsys.readouterr().out.split()) > 3


def test_the_wheel_works_from_any_directory_and_installs_no_data_package(run, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    skip = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "bbc.jsonl")
    shutil.copytree(ROOT, source, ignore=skip)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, source]
    subprocess.run(pip, check=True)
    assert {path.name for path in site.glob("*.py")} == {path.name for path in ROOT.glob("*.py")}
    assert not (site / "data").exists() and not (site / "tests").exists()
    data = [path.relative_to(source / "data") for path in (source / "data").rglob("*.[tj][xs]*")]
    assert all((site / "nanorudder_data" / path).exists() for path in data)
    command = [site / "bin" / "rudder-plan", "--run", run.folder, "--prompt", "We"]
    env = os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.run(command, env=env, check=True, capture_output=True).stdout[:2] == b"We"
