"""What is read from a folder, and which of it is held out."""

import shutil
from pathlib import Path

import pytest
import torch

from corpus import read_corpus, tokenised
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
