"""Stored files under contention, and the names and devices that Python callers get wrong."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import corpus
from bpe import BPE
from console import InputError
from corpus import read_corpus
from disk import load_file, read_examples, replacing, save_file
from nanorudder import open_run
from nanorudder.files.corpora import open_corpus
from nanorudder.files.old_formats import WORDS
from nanorudder.files.prompts import read_prompts
from nanorudder.training.first_use import make_run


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


def test_a_cached_corpus_is_only_for_its_own_words_and_merges_and_may_be_damaged():
    path = Path("a.txt")
    path.write_text("कमी कमी<|endoftext|>कमी कमी", encoding="utf-8")
    first = open_corpus(path, 300)
    [cached] = Path("out/corpora").iterdir()
    merges, words = first.tokenizer.merges, first.tokenizer.words.pattern
    others = [BPE(merges, WORDS), BPE(merges[:1], words)]
    identities = {open_corpus(path, 300, other).identity for other in others}
    assert len(identities - {first.identity}) == 2
    cached.unlink()
    cached.write_text("damaged")
    assert open_corpus(path, 300).identity == first.identity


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
        lambda name: make_run(["--out", name]),
        lambda name: make_run(["--resume", "--out", name]),
    ],
)
def test_a_name_that_is_too_long_is_an_input_error(use):
    Path("out").mkdir()
    with pytest.raises(InputError):
        use("long" * 100)


def test_a_corpus_is_tokenised_again_after_an_edit_of_corpus_py(monkeypatch):
    Path("a.txt").write_text("One Two")
    first = open_corpus(Path("a.txt"), 257)
    source = Path(corpus.__file__).read_text()
    Path("edited.py").write_text(source.replace("encode(document)", "encode(document.lower())"))
    edited = runpy.run_path("edited.py")
    monkeypatch.setattr(corpus, "token_stream", edited["token_stream"])
    monkeypatch.setattr(corpus, "__file__", str(Path("edited.py").resolve()))
    second = open_corpus(Path("a.txt"), 257)
    texts = [found.tokenizer.decode(found.stream.tolist()) for found in (first, second)]
    assert texts == ["One Two", "one two"]
