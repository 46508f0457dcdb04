import json
from pathlib import Path

import pytest
import torch
from conftest import TOY

from nanorudder.bench import figures, judges, tables
from nanorudder.bench import main as bench
from nanorudder.bench.maps import MAPS
from nanorudder.cache import Prefixes
from nanorudder.text import read_examples, read_lines
from nanorudder.writing import Step


@pytest.fixture
def offline_judges(monkeypatch):
    """Stand-ins for the judges that need a download; gives the texts that they were shown."""
    shown = []

    def topics(texts, best):
        shown.extend(texts)
        return [["football"] if "ball" in text or "team" in text else [] for text in texts]

    monkeypatch.setattr(judges, "topics", topics)
    monkeypatch.setattr(judges, "implausibility", lambda _, texts: [(1.0, 1)] * len(texts))
    monkeypatch.setattr(bench, "require", lambda *modules: None)
    return shown


def test_a_table_is_saved_with_its_texts_and_not_measured_twice(run, call, offline_judges):
    flags = ["--run", run.folder, "--judge-run", run.folder, "--quick", "modes"]
    printed = call(bench, *flags)
    rows = json.loads(Path("out/bench/modes-quick.json").read_text())["rows"]
    assert rows["energy"]["affinity"] > rows["free"]["affinity"]
    assert offline_judges == [record["text"] for row in rows.values() for record in row["records"]]
    assert call(bench, *flags) == printed
    assert len(offline_judges) == 5 * bench.QUICK_PROMPTS


def test_nothing_that_is_reported_was_tuned_on(run):
    tune, test = (tables.Setting(run, flag, None) for flag in (True, False))
    assert not set(tables.TUNING_TOPICS) & set(tables.TEST_TOPICS)
    for kind in ("", "numbers-"):
        assert not set(tune.prompts(kind)) & set(test.prompts(kind))


def test_every_reported_row_has_at_least_100_texts(run):
    for name, build in tables.TABLES.items():
        if name != "fudge":  # whose prompts are not bundled
            cases = build(tables.Setting(run, False, None)).cases
            assert sum(len(case.prompts) for case in cases) >= 100, name


def test_true_rollouts_equal_separate_greedy_passes(run):
    model, prompt, candidates = run.model, run.encode("We went"), torch.tensor([[300, 400]])
    step = Step(Prefixes(model.encoder, [prompt], 1, 8), *[None] * 8)
    found = bench.TrueRollouts(run).futures(step, candidates, candidates > 0)[0]
    for token, states in zip(candidates[0].tolist(), found, strict=True):
        tokens = [*prompt, token]
        for state in states:
            h = model.encoder(torch.tensor([tokens]))[0, -1]
            torch.testing.assert_close(state, model.state(h), atol=1e-4, rtol=0)
            tokens.append(int(model.logits(h).argmax()))


def test_the_maps_table_trains_each_preset_once(corpus, call, capsys):
    flags = ["maps", "--quick", "--data", corpus, "--rows", "wm0.1n2-sz1-lat1o", "--language", "pt"]
    flags += ["--train", " ".join([*TOY, "--context", "48", "--steps", "3"])]
    printed = call(bench, *flags)
    assert "+0.0%" in printed and "[.37 .42]" in printed and "long: free, + subgoal" in printed
    stamps = {path: path.stat().st_mtime_ns for path in Path("out/bench").glob("maps-*/*/*.*")}
    assert len(stamps) == 9  # a run, its three sentences and its figures, with control and judge
    assert call(bench, *flags) == printed
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items())


def test_no_judge_has_a_sentence_that_a_planner_has():
    for language in ("en", "pt"):
        files = [MAPS / language / name for name in ("ten.txt", "judge.txt", "football.txt")]
        lines = [line for file in files for line in read_lines(file)] + read_examples("football")[0]
        assert len(set(lines)) == len(lines)


def test_the_measures_of_text():
    assert figures.wilson(0, 100) == pytest.approx([0, 0.037], abs=1e-3)
    assert judges.repeats([1, 2, 1, 2, 3]) == 0.25
    assert judges.distinct(["a b c", "A b."], 2) == pytest.approx(2 / 3)
    assert judges.loops("on and on and " * 3) and not judges.loops("on and on and on")
    assert judges.has_odd_space("a\u00a0b") and not judges.has_odd_space("a b\n\nc")
