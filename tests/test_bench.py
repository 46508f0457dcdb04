import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import TOY

import train
from nanorudder.bench import blind, cases, figures, judges, methods, scaling, tables
from nanorudder.bench import main as bench
from nanorudder.bench.maps import MAPS
from nanorudder.cache import Prefixes
from nanorudder.text import InputError, read_examples, read_lines


@pytest.fixture
def offline_judges(monkeypatch):
    """Stand-ins for the judges that need a download; gives the texts that they were shown."""
    shown = []

    def topics(texts, best=1, judge=None):
        shown.extend(texts)
        return [["football"] if "ball" in text or "team" in text else [] for text in texts]

    monkeypatch.setattr(judges, "topics", topics)
    monkeypatch.setattr(judges, "implausibility", lambda _, texts, *judge: [(1.0, 1)] * len(texts))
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


def every_table(run, tune):
    setting = cases.Setting(run, tune, None)
    bundled = {
        name: build
        for name, build in tables.TABLES.items()
        if name not in ("fudge", "words", "world-words", "records")  # which has one fixed request
    }
    return {name: build(setting) for name, build in bundled.items()}


def test_nothing_that_is_reported_was_tuned_on(run):
    tuned, reported = (every_table(run, tune) for tune in (True, False))
    seen = [case for table in tuned.values() for case in table.cases]
    prompts = {prompt for case in seen for prompt in case.prompts}
    costs = {name for case in seen for name in case.tasks + case.guards}
    for name, table in reported.items():
        assert not prompts & {prompt for case in table.cases for prompt in case.prompts}, name
        shared = costs & {name for case in table.cases for name in case.tasks + case.guards}
        assert shared <= {"positive", "negative", "no-numbers", "football", "cooking"}, (
            name
        )  # as the docs say


def test_every_reported_row_has_at_least_100_texts(run):
    for name, table in every_table(run, tune=False).items():
        assert sum(len(case.prompts) for case in table.cases) >= 100, name


def test_a_blind_sheet_hides_the_methods_and_its_marks_find_them_again(
    run, call, refusal, offline_judges
):
    flags = ["--run", run.folder, "--quick", "sense", "--rows", "energy"]
    call(bench, *flags)
    sheet = Path("out/bench/sense-sheet.txt").read_text().removeprefix(blind.rubric(()))
    lines = [line.split("\t") for line in sheet.splitlines()]
    rows = json.loads(Path("out/bench/sense-quick.json").read_text())["rows"]
    steered = [record["shown"] for record in rows["energy"]["records"]]
    own = [json.loads(text) in steered for _, _, text in lines]
    assert len(lines) == 20 and own != sorted(own) and "energy" not in sheet
    Path("kind").write_text("".join(f"{n} 4 {int(x)}\n" for n, x in enumerate(own, 1)))
    Path("harsh").write_text("".join(f"{n} 3 {int(x)}\n" for n, x in enumerate(own, 1)))
    printed = call(bench, *flags, "--marks", "kind", "harsh")
    assert "| energy | 50% | 100% | 50% | (" in printed and "| free | 50% | 0% | 0% | (" in printed
    assert "agree on sense for 0%" in printed
    assert "not the sheet" in refusal(bench, *flags, "--seed", 1, "--marks", "kind")
    with pytest.raises(InputError, match="21 lines"):
        blind.read_marks(Path("kind"), 21)


def test_true_rollouts_equal_separate_greedy_passes(run):
    model, prompt, candidates = run.model, run.encode("We went"), torch.tensor([[300, 400]])
    drafts = SimpleNamespace(rows=SimpleNamespace(prefixes=Prefixes(model.encoder, [prompt], 1, 2)))
    found = methods.TrueRollouts(run, drafts=1).futures(drafts, candidates, candidates > 0)[0]
    assert found.shape[:2] == (2, 4) and drafts.rows.prefixes.length == len(prompt)
    for token, states in zip(candidates[0].tolist(), found, strict=True):
        tokens = [*prompt, token]
        for state in states:
            h = model.encoder(torch.tensor([tokens]))[0, -1]
            torch.testing.assert_close(state, model.state(h), atol=1e-4, rtol=0)
            tokens.append(int(model.logits(h).argmax()))


def test_the_maps_table_trains_each_preset_once(corpus, call, monkeypatch, offline_judges):
    flags = ["maps", "--quick", "--data", corpus, "--rows", "wm0.1n2-sz1-lat1o", "--language", "pt"]
    flags += ["--train", " ".join([*TOY, "--context", "48", "--steps", "3"])]
    printed = call(bench, *flags)
    assert "+0.0%" in printed and "[.37 .42]" in printed and "long: free, + subgoal" in printed
    stamps = {path: path.stat().st_mtime_ns for path in Path("out/bench").glob("maps-*/*/*.*")}
    assert len(stamps) == 9  # a run, its three sentences and its figures, with control and judge
    monkeypatch.setattr(train.Training, "take_step", None)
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
    assert judges.lists(["a", "b", "c"], "x a, b and c") and not judges.lists("abc", "a b x c")
    assert judges.copies(["a b c d e f"], "x B c d e f.") and not judges.copies(
        ["a b c d e"], "b c d e"
    )


def test_the_first_word_is_the_first_print_after_the_prompt_that_is_not_blank(monkeypatch):
    printed, pieces = scaling.Timed(), [scaling.PROMPT, "", "\n", " went", " home"]
    for now, piece in enumerate(pieces):
        monkeypatch.setattr(scaling, "time", SimpleNamespace(time=lambda now=now: now))
        print(piece, end="", file=printed)
    assert (printed.prompt, printed.word) == (0, 3)
