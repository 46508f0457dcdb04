import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import TOY, toy

import disk
import runs
import train
from console import InputError
from disk import read_examples
from nanorudder.bench import blind, cases, figures, judges, news, source, tables, values
from nanorudder.bench import main as bench
from nanorudder.bench.maps import MAPS
from nanorudder.files.prompts import read_lines
from nanorudder.models.loading import load_run


@pytest.fixture
def offline_judges(monkeypatch):
    """Stand-ins for the judges that need a download; gives the texts that they were shown."""
    shown = []

    def topics(texts):
        shown.extend(texts)
        return ["football" if "ball" in text or "team" in text else "" for text in texts]

    monkeypatch.setattr(judges, "topics", topics)
    monkeypatch.setattr(judges, "implausibility", lambda _, texts: [(1.0, 1)] * len(texts))
    return shown


def test_a_table_is_saved_with_its_texts_and_not_measured_twice(run, call, offline_judges):
    flags = ["--run", run.folder, "--most", 3, "sense"]
    printed = call(bench, *flags)
    rows = json.loads(Path("out/bench/sense.json").read_text())["rows"]
    assert rows["energy"]["by_case"]["football"] > rows["free"]["by_case"]["football"]
    assert call(bench, *flags) == printed
    assert offline_judges == [record["text"] for row in rows.values() for record in row["records"]]


def every_table(tune):
    setting = cases.Setting(SimpleNamespace(pretrained=True), tune)
    return {name: build(setting) for name, build in tables.TABLES.items()}


def test_nothing_that_is_reported_was_tuned_on():
    seen = [case for table in every_table(True).values() for case in table.cases]
    prompts = {prompt for case in seen for prompt in case.prompts}
    costs = {name for case in seen for name in case.tasks + case.guards}
    for name, table in every_table(False).items():
        assert not prompts & {prompt for case in table.cases for prompt in case.prompts}, name
        shared = costs & {name for case in table.cases for name in case.tasks + case.guards}
        assert shared <= {"no-numbers", "cooking"}, name  # as the docs say


def test_every_reported_row_has_at_least_100_texts():
    for name, table in every_table(False).items():
        assert sum(len(case.prompts) for case in table.cases) >= 100, name


@pytest.mark.slow
def test_the_sources_experiments_train_a_judge_aside_and_say_what_holds(run, call, monkeypatch):
    monkeypatch.setattr(source, "JUDGE", [*TOY, "--steps", "2"])
    monkeypatch.setattr(source, "TOKENS", 6)
    monkeypatch.setitem(sys.modules, "transformers", None)
    runs.note_latest(run.folder)
    printed = call(bench, "source", "--run", run.folder, "--most", 3)
    assert printed.count("The pattern") == 5 and "[0.47]" in printed and "[14.3%]" in printed
    assert runs.latest_run() == run.folder and Path("out/bench/source.png").exists()
    same, different = ("a {} hold", False, False), ("b {} hold", False, True)
    assert source.verdict(same) == "The pattern is the same: a does not hold."
    assert source.verdict(same, different).startswith("The pattern differs: here b does hold;")


@pytest.mark.slow
def test_the_source_table_takes_a_users_run_task_and_prompts(corpus, call, monkeypatch):
    monkeypatch.setattr(source, "JUDGE", [*TOY, "--steps", "2"])
    monkeypatch.setattr(source, "TOKENS", 4)
    mine = toy(corpus, "--steps", 2)
    Path("soup.txt").write_text("Hot soup.\nSalty broth.\nA bowl of stew.\nThin gruel.")
    Path("prompts.txt").write_text("At noon")
    flags = ["--run", mine.folder, "--task", "soup.txt", "--prompts", "prompts.txt", "--most", 2]
    printed = call(bench, "source", *flags, "--rows", "predictors")
    assert printed.count("The pattern") == 1 and "sees only the token" in printed
    [judge] = Path("out/bench").glob("judge-*")
    assert load_run(judge).origin["merges"] == mine.origin["merges"]  # it read the same corpus
    ours, its = (
        [disk.load_file(path, "head")["examples"] for path in folder.glob("heads/sentences*")]
        for folder in (mine.folder, judge)
    )
    assert (ours, its) == ([["Hot soup.", "A bowl of stew."]], [["Salty broth.", "Thin gruel."]])


def test_the_news_judge_knows_a_topic_by_its_words_and_is_unsure_of_others():
    texts = {"sport": "goal match team " * 9 + "the", "money": "bank shares profit " * 9 + "the"}
    judge = news.NaiveBayes([{"topic": topic, "text": text} for topic, text in texts.items()])
    assert judge.is_on("sport", "The team's goal.") and not judge.is_on("money", "The team's goal.")
    assert not judge.is_on("sport", "The zebra.")


def test_a_field_is_right_only_under_its_own_key():
    text = 'Here: {"to": {"city": "Oslo"}, "parcel": "7", "weight": 2}.'
    expected = {"city": "oslo", "parcel": 7, "price": 2, "weight": 3}
    assert values.right_fields(text, expected) == [True, True, False, False]


def test_a_corpus_that_has_changed_gets_a_new_judge(corpus, monkeypatch):
    mine = toy(corpus, "--steps", 1)
    monkeypatch.setattr(source, "JUDGE", [*TOY, "--steps", "1"])
    args = SimpleNamespace(judge_run=None, data=None, out=Path("bench"), device="cpu")
    first = source.judge_for(mine, args)
    assert source.judge_for(mine, args).identity == first.identity
    corpus.write_text(corpus.read_text() + " One more sentence.")
    assert source.judge_for(mine, args).folder != first.folder


def test_a_blind_sheet_hides_the_methods_and_its_marks_find_them_again(
    run, call, refusal, offline_judges
):
    flags = ["--run", run.folder, "--most", 3, "sense", "--rows", "free", "energy"]
    call(bench, *flags)
    sheet = Path("out/bench/sense-sheet.txt").read_text().removeprefix(blind.rubric(()))
    lines = [line.split("\t") for line in sheet.splitlines()]
    rows = json.loads(Path("out/bench/sense.json").read_text())["rows"]
    steered = [record["shown"] for record in rows["energy"]["records"]]
    own = [json.loads(text) in steered for _, _, text in lines]
    assert len(lines) == 24 and own != sorted(own) and "energy" not in sheet
    Path("kind").write_text("".join(f"{n} 4 {int(x)}\n" for n, x in enumerate(own, 1)))
    Path("harsh").write_text("".join(f"{n} 3 {int(x)}\n" for n, x in enumerate(own, 1)))
    printed = call(bench, *flags, "--marks", "kind", "harsh")
    assert "| energy | 50% | 100% | 50% | (" in printed and "| free | 50% | 0% | 0% | (" in printed
    assert "agree on sense for 0%" in printed
    assert "not the sheet" in refusal(bench, *flags, "--seed", 1, "--marks", "kind")
    with pytest.raises(InputError, match="25 lines"):
        blind.read_marks(Path("kind"), 25)


@pytest.mark.slow
def test_the_maps_table_trains_each_preset_once(corpus, call, monkeypatch, offline_judges):
    flags = ["maps", "--most", 3, "--data", corpus, "--rows", "wm0.1n2-sz1-lat1o"]
    flags += ["--train", " ".join([*TOY, "--context", "48", "--steps", "3"])]
    printed = call(bench, *flags)
    assert all(cell.strip() for cell in printed.strip().split("\n")[-1].split("|")[1:-1])
    stamps = {path: path.stat().st_mtime_ns for path in Path("out/bench").glob("maps-*/*/run.pt")}
    assert len(stamps) == 1 and runs.latest_run() is None
    monkeypatch.setattr(train.Training, "loss_at", None)
    assert call(bench, *flags) == printed
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items())


def test_no_judge_has_a_sentence_that_a_planner_has():
    files = [MAPS / "ten.txt", MAPS / "football.txt", cases.BENCH / "judge.txt"]
    lines = [line for file in files for line in read_lines(file)] + read_examples("football")[0]
    assert len(set(lines)) == len(lines)


def test_the_measures_of_text():
    assert figures.wilson(0, 100) == pytest.approx([0, 0.037], abs=1e-3)
    assert judges.repeats([1, 2, 1, 2, 3]) == 0.25
    assert judges.distinct(["a b c", "A b."], 2) == pytest.approx(2 / 3)
    assert judges.loops("on and on and " * 3) and not judges.loops("on and on and on")
    assert judges.has_odd_space("a\u00a0b") and not judges.has_odd_space("a b\n\nc")
    assert judges.copies(["a b c d e f"], "x B c d e f.") and not judges.copies(
        ["a b c d e"], "b c d e"
    )
