import hashlib
import importlib.util
import json
import random
import unicodedata
import zipfile

import pytest
from conftest import ROOT

from nanorudder.bpe import BPE, learn_merges
from nanorudder.text import DATA, InputError, read_corpus, read_examples

CLEAN = "The café is open.\nA second line.\n---\nNot this one.\n"
SAVED_AS = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "trailing spaces": CLEAN.replace("\n", " \t\n"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    path = tmp_path / "a.txt"
    path.write_bytes(SAVED_AS[form].encode())
    assert read_examples(str(path)) == (["The café is open.", "A second line."], ["Not this one."])
    assert read_corpus(path) == [CLEAN.strip()]


def test_a_folder_holds_text_files_and_json_lines(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    (tmp_path / "b.jsonl").write_text('{"text": "two"}\n\n{"text": "three", "id": 3}\n')
    (tmp_path / "c.png").write_bytes(b"\x89PNG")
    assert read_corpus(tmp_path) == ["one", "two", "three"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("latin-1"), "not UTF-8"),
        (b" \n", "is empty"),
        (b'{"text": "a"}\n\n{"body": "b"}', "line 3"),
        (b'{"text": "a"', "line 1: not JSON"),
    ],
)
def test_a_bad_corpus_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jsonl.*{message}"):
        read_corpus(tmp_path)


def test_the_tokenizer_round_trips_any_text():
    tokenizer = BPE(learn_merges("the cat sat on the mat, café 日本語 " * 3, 400))
    rng = random.Random(0)
    for _ in range(300):
        pieces = [*"the cat_\n\t\r\x00 09é\u0301日本😀²\u00a0", chr(rng.randrange(0xD800))]
        text = "".join(rng.choices(pieces, k=rng.randrange(60)))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_tokenizer_merges_words_but_not_digits():
    tokenizer = BPE(learn_merges("in summer 1910 " * 5, 400))
    pieces = [tokenizer.decode([token]) for token in tokenizer.encode("in summer 1910")]
    assert pieces == ["in", " summer", " ", "1", "9", "1", "0"]


def test_the_sample_is_large_and_repeats_no_passage():
    documents = read_corpus(DATA / "sample")
    assert sum(map(len, documents)) > 400_000
    assert len({document[:80] for document in documents}) == len(documents)


def test_prepare_checks_the_hash_and_drops_duplicates(tmp_path, monkeypatch, call, refusal):
    spec = importlib.util.spec_from_file_location("prepare", ROOT / "data" / "prepare.py")
    prepare = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(prepare)
    archive, out = tmp_path / "bbc.zip", tmp_path / "bbc.jsonl"
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("bbc-fulltext/bbc/README.TXT", "not an article")
        members.writestr("bbc-fulltext/bbc/sport/001.txt", b"Title\n\nA \xa3 prize.\n")
        members.writestr("bbc-fulltext/bbc/sport/002.txt", b"Title\n\nA \xa3 prize.\n")
    monkeypatch.setattr(prepare, "URL", archive.as_uri())
    assert "SHA-256" in refusal(prepare, "--out", out)
    assert not out.exists()
    monkeypatch.setattr(prepare, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    call(prepare, "--out", out)
    assert json.loads(out.read_text()) == {"topic": "sport", "text": "Title\nA \ufffd prize."}
