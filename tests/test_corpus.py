"""What is read from a folder, and which of it is held out."""

import random
import shutil
import string
from pathlib import Path

import pytest
import torch

from console import InputError
from corpus import read_corpus, split, spread_windows, tokenised
from disk import DATA


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder)


def tokens_of(folder):
    said = []
    return tokenised(read_corpus(folder), 300, None, said.append).stream, said


@pytest.fixture
def notes():
    texts = read_corpus(DATA / "sample" / "home.jsonl")[:10]
    return write("notes", {f"{n}.txt": text.replace(". ", ".\n") for n, text in enumerate(texts)})


def test_a_backup_of_the_files_changes_no_token_and_is_counted(notes):
    expected, said = tokens_of(notes)
    assert not said
    shutil.copytree(notes, "copy")
    Path("copy").rename(notes / "backup")
    stream, said = tokens_of(notes)
    assert torch.equal(stream, expected)
    assert said == ["left out 10 documents that are copies of others"]


def test_edited_copies_get_a_warning(notes):
    write(notes / "old", {file.name: file.read_text() + " Draft." for file in notes.iterdir()})
    [line] = tokens_of(notes)[1]
    assert "repeats earlier lines" in line and "flatter" in line


def test_an_edited_copy_of_short_lines_gets_the_warning_and_chance_repeats_do_not():
    names = random.Random(0).choices(["Ann", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus"], k=500)
    for documents, warnings in (([names], 0), ([names, names[:-1]], 1)):
        said = []
        tokenised(["\n".join(lines) for lines in documents], 300, None, said.append)
        assert sum("repeats earlier lines" in line for line in said) == warnings


def test_a_sorted_copy_of_a_list_of_sentences_gets_the_warning():
    lines = [f"This is sentence number {n} of the list." for n in range(200, 0, -1)]
    said = []
    tokenised(["\n".join(lines), "\n".join(sorted(lines))], 300, None, said.append)
    assert "repeats earlier lines" in said[0]


def test_each_letter_of_a_sorted_list_of_names_is_mostly_trained_on():
    rng = random.Random(0)
    names = sorted("".join(rng.choices(string.ascii_lowercase, k=6)).title() for _ in range(3000))
    corpus = tokenised(["\n".join(names)], 300, None, print)
    train, held_out = (
        corpus.tokenizer.decode(rows.flatten().tolist()) for rows in split(corpus.stream, 65, "")
    )
    assert len(set(held_out) & set(string.ascii_uppercase)) > 10
    for letter in string.ascii_uppercase:
        assert train.count(letter) > 0.8 * sum(name[0] == letter for name in names)


@pytest.mark.parametrize("length", [34, 35, 700, 6801, 13_000, 100_003])
def test_no_token_is_on_both_sides_and_no_window_crosses_a_gap(length):
    train, held_out = split(torch.arange(length), 17, "")
    assert not torch.isin(train, held_out).any()
    assert train.numel() + held_out.numel() > length - 20
    assert length < 700 or 0.025 < held_out.numel() / length <= 0.05
    for rows in (train, held_out):
        assert (spread_windows(rows, 17, 50).diff() == 1).all()


def test_a_folder_of_source_code_is_a_corpus():
    code = {"main.py": "if x:\n\tgo()\n", "src/lib.rs": "fn main() {}"}
    others = {
        "tsconfig.json": "{ // a comment\n}",
        "tests/cases.jsonl": '{"input": 1}',
        "tests/prices.csv": "# in euros\n1,2",
        "old.c": "/* café */".encode("latin-1"),
        "node_modules/left/pad.js": "pad()",
        "main.pyc": b"\0",
    }
    said = []
    assert read_corpus(write("code", code | others), said.append) == [
        "if x:\n\tgo()",
        "fn main() {}",
    ]
    assert "old.c is not UTF-8" in said[0] and "and 6 files" in said[-1]


@pytest.mark.parametrize("name", ["b.txt", "b.json", "b.jsonl", "b.csv"])
def test_a_corpus_that_cannot_be_read_is_refused_even_beside_the_script_that_made_it(name):
    files = {"a.txt": "one", "fetch.py": "fetch()", name: 10 * "café".encode("latin-1")}
    with pytest.raises(InputError, match=f"{name} is not UTF-8"):
        read_corpus(write("texts", files))


def test_a_text_that_is_null_is_named_as_that():
    with pytest.raises(InputError, match='line 2: its "text" field is None'):
        read_corpus(write("texts", {"a.jsonl": '{"text": "one"}\n{"text": null}'}))
