"""Stored files under contention, and the names and devices that Python callers get wrong."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import train
from nanorudder import open_run
from nanorudder.corpus import open_corpus
from nanorudder.files import load_file, replacing, save_file
from nanorudder.text import InputError, read_corpus, read_examples, read_prompts


def test_a_cached_corpus_names_the_files_that_it_skipped(capsys):
    Path("texts").mkdir()
    for name, content in {"a.txt": "one two", "b.json": '{"version": 1}', "c.png": "x"}.items():
        Path("texts", name).write_text(content)
    open_corpus(Path("texts"), 260)
    assert "from 1 files; skipped 0 empty documents and 2 files" in capsys.readouterr().err
    open_corpus(Path("texts"), 260)
    said = capsys.readouterr().err
    assert "tokenised earlier" in said and "b.json" in said
    assert "from 1 files; skipped 0 empty documents and 2 files" in said


def test_tokens_from_an_earlier_reader_serve_only_to_resume():
    Path("a.tsv").write_text("text\none two")
    right = open_corpus(Path("a.tsv"), 260).identity
    [cached] = Path("out/corpora").iterdir()
    earlier = load_file(cached, "corpus") | {"identity": "misread"}
    del earlier["report"]
    save_file(cached, "corpus", earlier)
    assert open_corpus(Path("a.tsv"), 260, earlier["merges"]).identity == "misread"
    assert open_corpus(Path("a.tsv"), 260).identity == right


def test_threads_that_write_one_file_leave_one_of_their_versions_whole():
    path, halfway = Path("folder/file"), Barrier(4, timeout=10)

    def write(letter):
        with replacing(path) as file:
            file.write(letter * 10_000)
            halfway.wait()
            file.write(letter * 10_000)

    letters = [b"a", b"b", b"c", b"d"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, letters))
    assert path.read_bytes() in [letter * 20_000 for letter in letters]
    assert list(path.parent.iterdir()) == [path]


def test_of_writers_that_must_not_overwrite_one_wins_and_the_others_keep_their_work():
    path = Path("residual.pt")

    def place_of(number):
        try:
            save_file(path, "test", {"number": number}, overwrite=False)
        except InputError as error:
            return Path(str(error).partition("is kept as ")[2])
        return path

    with ThreadPoolExecutor(4) as pool:
        places = list(pool.map(place_of, range(4)))
    assert [load_file(place, "test")["number"] for place in places] == [0, 1, 2, 3]
    assert path in places and sorted(Path().iterdir()) == sorted(places)


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_missing_device_is_an_input_error(device):
    with pytest.raises(InputError, match=f"'{device}' is not available"):
        open_run(device=device)


@pytest.mark.parametrize(
    "use",
    [
        read_examples,
        lambda name: read_prompts(Path(name)),
        lambda name: read_corpus(Path(name)),
        lambda name: open_run(model=name),
        lambda name: train.train(["--out", name]),
        lambda name: train.train(["--resume", "--out", name]),
    ],
)
def test_a_name_that_is_too_long_is_an_input_error(use):
    Path("out").mkdir()
    with pytest.raises(InputError):
        use("long" * 100)
