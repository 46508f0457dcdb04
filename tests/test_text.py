import csv
import hashlib
import http.client
import importlib.util
import json
import random
import re
import unicodedata
import zipfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from conftest import ROOT

from bpe import BPE, learn_merges, word_pattern
from console import InputError
from corpus import read_corpus
from disk import DATA, read_examples
from nanorudder.files.prompts import read_prompts

WORDS = word_pattern()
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
    assert read_corpus(path) == [
        CLEAN.strip().replace("\n", "\n\n" if form == "blank lines" else "\n")
    ]


def test_a_folder_holds_text_files_and_json_lines(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    (tmp_path / "b.jsonl").write_text('{"text": "two"}\n\n{"text": "three", "id": 3}\n')
    (tmp_path / "c.png").write_bytes(b"\x89PNG")
    assert read_corpus(tmp_path) == ["one", "two", "three"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("latin-1"), "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "not UTF-8"),
        (b"\x1f\x00\x08", "not UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b'{"text": ' + b"9" * 5000 + b"}", "line 1", id="huge"),
        (b" \n", "is empty"),
        (b'{"text": "a"}\n\n{"body": "b"}', "line 3"),
        (b'{"text": "a"', "line 1: not JSON"),
    ],
)
def test_a_bad_corpus_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jsonl.*{message}"):
        read_corpus(tmp_path if content.strip() else tmp_path / "bad.jsonl")


def test_the_tokenizer_round_trips_any_text():
    tokenizer = BPE(learn_merges("the cat sat on the mat, café 日本語 " * 3, 400, WORDS), WORDS)
    rng = random.Random(0)
    for _ in range(300):
        pieces = [*"the cat_\n\t\r\x00 09é\u0301日本😀²\u00a0", chr(rng.randrange(0xD800))]
        text = "".join(rng.choices(pieces, k=rng.randrange(60)))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_tokenizer_merges_words_but_not_digits():
    tokenizer = BPE(learn_merges("in summer 1910 " * 5, 400, WORDS), WORDS)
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
    local = {name: c._replace(url=archive.as_uri()) for name, c in prepare.CORPORA.items()}
    monkeypatch.setattr(prepare, "CORPORA", local)
    assert "SHA-256" in refusal(prepare, "--out", out)
    assert not out.exists()
    for name in local:
        local[name] = local[name]._replace(sha256=hashlib.sha256(archive.read_bytes()).hexdigest())
    call(prepare, "shakespeare", "--out", out)
    assert out.read_bytes() == archive.read_bytes()
    call(prepare, "--out", out)
    assert json.loads(out.read_text()) == {"topic": "sport", "text": "Title\nA \ufffd prize."}

    def cut_off(*_, **__):
        raise http.client.IncompleteRead(b"half", 4)

    monkeypatch.setattr(prepare, "urlopen", cut_off)
    assert "cannot read" in refusal(prepare, "--out", out)


DOCUMENTS = ['One, "two".\n\nThree\tfour.', "Café."]


@pytest.mark.parametrize("suffix", [".json", ".JSON", ".jsonl", ".ndjson", ".csv", ".tsv"])
def test_each_format_gives_the_same_documents_and_prompts(tmp_path, suffix):
    path, records = tmp_path / f"a{suffix}", [{"text": d, "prompt": d} for d in DOCUMENTS]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        if suffix in (".csv", ".tsv"):
            writer = csv.writer(file, "excel" if suffix == ".csv" else "excel-tab")
            writer.writerows([["Text", " prompt"], *([d, d] for d in DOCUMENTS), ["", ""]])
        elif suffix.lower() == ".json":
            json.dump(records, file, indent=1)
        else:
            file.writelines(json.dumps(record) + "\r\n" for record in records)
    assert read_corpus(path) == [record["prompt"] for record in read_prompts(path)] == DOCUMENTS


def test_a_table_that_does_not_parse_is_refused_and_a_bare_quote_in_tsv_is_text(tmp_path):
    for content, message in {
        "id,body\n1,a": 'needs a "text" field',
        "text,Text\na,b": 'more than one "text" column',
        "id,text\n1,a, b": "line 2: more cells",
        'text\n"never closed\nb': "line 2",
    }.items():
        (tmp_path / "a.csv").write_text(content)
        with pytest.raises(InputError, match=message):
            read_corpus(tmp_path / "a.csv")
    (tmp_path / "a.tsv").write_text('text\n"Go," she said.\nNo.\n')
    assert read_corpus(tmp_path / "a.tsv") == ['"Go," she said.', "No."]


@pytest.mark.parametrize("mark", ["\t", ",", ";", ", "])
@pytest.mark.parametrize(
    "rows",
    [
        'prompt|require\n"Get out|dog\nYesterday we|river\nHe was 6 feet 2"|bread',
        'id|prompt\n1|"Get out\n\n2|He was 6 feet 2"\n3|We',
        'prompt|require\n"Get out\nYesterday we|river\nHe was 6 feet 2"',
    ],
)
def test_stray_quotation_marks_that_would_swallow_rows_are_refused_by_their_line(rows, mark):
    with pytest.raises(InputError, match=r"line 2: a quotation mark .* line 4"):
        read_prompts(written("a.csv", rows.replace("|", mark)))


@pytest.mark.parametrize("mark", ["\t", ","])
@pytest.mark.parametrize(
    "cells", [["Dear Tom,\nWell, yes"], ["def f():\n\treturn"], ["1,000\tor\nso", "One.\nTwo."]]
)
def test_a_spreadsheets_cell_of_several_lines_is_one_prompt(cells, mark):
    path = written("a.csv", f"prompt{mark}require\n" + "".join(f'"{c}"{mark}a\n' for c in cells))
    assert [record["prompt"] for record in read_prompts(path)] == cells


@pytest.mark.parametrize(
    "rows",
    [
        'prompt\n"Get out\nYesterday we\nHe was 6 feet 2"',
        'prompt,require\n"Get out,\nYesterday we,\nHe was 6 feet 2",bread',
        'prompt,require\n"Get out,dog\nYesterday we,river\nHe was 6 feet 2",bread\n"A\nb",cat',
    ],
)
def test_rows_that_might_be_one_cell_are_never_joined_in_silence(rows, capsys):
    read_prompts(written("a.csv", rows))
    assert "a.csv, line 4: a quoted cell of several lines" in capsys.readouterr().err


def written(name, content):
    Path(name).write_text(content, encoding="utf-8")
    return Path(name)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_whatever_the_csv_module_writes_is_read_back(delimiter, name):
    rng, path = random.Random(0), Path(name)
    pieces = ["a", "b c", '"', '\n"', '"\nd', '\t"', ",", ";"]
    for _ in range(200):
        documents = ["".join(["x", *rng.choices(pieces, k=4)]) for _ in range(3)]
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *enumerate(documents)])
        assert read_corpus(path) == documents


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "Autumn list\n\nprompt,require\nWe,cat", "title"),
        ("a.csv", "Autumn list,\nprompt,require\nWe,cat", "title"),
        ("a.tsv", "Autumn list\nprompt\nWe", "title"),
        ("a.csv", "prompt,require,require\nWe,cat,hat", 'more than one "require"'),
        ("a.csv", "prompt,require\nWe,[cat hat]", r"line 2, require '\[cat hat\]'"),
        ("a.csv", "prompt,require\nWe,['cat' 'hat']", "line 2, require"),
        ("a.csv", "prompt,require\nWe,cat|hat", "line 2, require"),
        ("a.csv", 'prompt,require\nWe,cat "top hat"', "line 2, require"),
        ("a.csv", "prompt,schema\nWe,{'type': 'object'}", "line 2, schema: not JSON"),
        ("a.csv", ",\n,", "holds no prompt"),
        ("a.jsonl", '["We", "It"]', "not a JSON object"),
    ],
)
def test_the_refusal_of_a_prompts_file_names_its_cause(name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_prompts(written(name, content))


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("cat hat", ["cat", "hat"]),
        ("cat; hat;", ["cat", "hat"]),
        (' "cat, hat"', ["cat", "hat"]),
        ('"1,000 cats,2,500,000, 7"', ["1,000", "cats", "2,500,000", "7"]),
        ("猫、帽子", ["猫", "帽子"]),
        ("won't cats'", ["won't", "cats'"]),
        ("\"['cat', 'top hat']\"", ["cat", "top hat"]),
        ('"[[""cat"", ""dog""], ""\\ud83c\\udfa9""]"', [["cat", "dog"], "🎩"]),
        ("[]", []),
    ],
)
def test_a_cell_holds_words_or_a_list(cell, words):
    path = written("a.csv", f"prompt,require\nWe,{cell}  \n")
    assert read_prompts(path) == [{"prompt": "We", "require": words}]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_spaces_round_a_cell_are_dropped_and_an_empty_cell_is_absent(suffix):
    rows = 'prompt | end_with | match | schema |\n It | again. | | |\nWe|| \\d+ | "{""a"": 1}"'
    said, path = [], written(f"a{suffix}", rows.replace("|", "," if suffix == ".csv" else "\t"))
    assert read_prompts(path, said.append) == [
        {"prompt": "It", "end_with": "again."},
        {"prompt": "We", "match": r"\d+", "schema": {"a": 1}},
    ]
    assert not said


def test_every_field_that_is_not_used_is_named_once():
    files = {
        "a.csv": "prompt,requires,ending\nWe,cat,\nIt,hat,",
        "a.jsonl": '{"prompt": "We", "requires": ["cat"]}\n{"prompt": "It", "ending": "so."}',
    }
    for name, content in files.items():
        said = []
        prompts = read_prompts(written(name, content), said.append)
        assert prompts == [{"prompt": "We"}, {"prompt": "It"}]
        assert len(said) == 1 and "not used: 'ending', 'requires';" in said[0]


def test_a_list_of_messages_is_one_prompt():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    record = {"messages": chat, "require": [["cat", "dog"], "hat"], "match": ".+", "schema": {}}
    assert read_prompts(written("a.json", json.dumps(chat, indent=1))) == [{"messages": chat}]
    items, expected = [chat, record, "We"], [{"messages": chat}, record, {"prompt": "We"}]
    lines = "\n".join(map(json.dumps, items))
    for name, content in (("a.json", json.dumps(items)), ("a.jsonl", lines), ("a.json", lines)):
        assert read_prompts(written(name, content), pytest.fail) == expected
    said, others = [], [{"role": "cook", "prompt": "We"}, {"prompt": "It", "messages": chat}]
    path = written("a.json", json.dumps(others))
    assert read_prompts(path, said.append) == [{"prompt": "We"}, {"prompt": "It"}]
    assert "'messages', 'role'" in said[0]


def test_a_folder_says_what_it_read_and_skipped(tmp_path):
    (tmp_path / ".git").mkdir()
    files = {"a.txt": "one", ".git/b.txt": "x", "c.pdf": "x", "d.json": '{"version": 1}'}
    for name, content in (files | {"e.jsonl": '{"text": ""}\n"two"'}).items():
        (tmp_path / name).write_text(content)
    said = []
    assert read_corpus(tmp_path, tell=said.append) == ["one", "two"]
    assert "2 documents from 2 files; skipped 1 empty documents and 3 files" in said[-1]
    assert read_corpus(tmp_path / "c.pdf") == ["x"]  # named directly, it is plain text


@pytest.mark.parametrize("line", ["----", "--", "\u2014", "***", "* * *", "___", "===", " --- "])
def test_any_dividing_line_divides(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"Yes.\n- Also, yes.\n{line}\nNo.\n", encoding="utf-8")
    assert read_examples(str(tmp_path / "a.txt")) == (["Yes.", "- Also, yes."], ["No."])


@pytest.mark.parametrize("line", ["--- negatives", "=== not these ===", "---No."])
def test_a_dividing_line_with_words_on_it_is_refused(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"Yes.\n\n{line}\nNo.\n")
    with pytest.raises(InputError, match="line 3"):
        read_examples(str(tmp_path / "a.txt"))


def test_the_tokenizer_equals_the_textbooks_slow_one():
    rng = random.Random(0)
    text = "".join(rng.choices("aaab 日本語\n", k=3000))
    words, merges = [list(word.encode()) for word in re.findall(WORDS, text)], []
    for token in range(257, 340):
        counts = Counter(pair for word in words for pair in pairwise(word))
        merges.append(min(counts, key=lambda pair: (-counts[pair], pair)))
        for word in words:
            for i in range(len(word)):
                if tuple(word[i : i + 2]) == merges[-1]:
                    word[i : i + 2] = [token]
    assert learn_merges(text, 340, WORDS) == merges
    assert BPE(merges, WORDS).encode(text) == [token for word in words for token in word]


def test_one_column_that_was_saved_with_semicolons_keeps_its_commas():
    assert read_corpus(written("a.csv", 'text\nWell, yes.\n"No; never."')) == [
        "Well, yes.",
        "No; never.",
    ]


def test_an_underlined_title_is_no_example_and_no_divider():
    lines = ["Sea sentences", "=====", "One.", "Two.", "===", "Not this."]
    assert read_examples(lines) == (["One.", "Two."], ["Not this."])
    assert read_examples(str(written("a.txt", "\n".join(lines)))) == read_examples(lines)
    assert read_examples(["One.", "---", "Not this."]) == (["One."], ["Not this."])


@pytest.mark.parametrize("rule", ["----", "-------------", "___", "- - -", "\u2014"])
def test_another_rule_under_the_first_line_is_refused_as_ambiguous(rule):
    with pytest.raises(InputError, match=r"sentence 2: .* title"):
        read_examples(["Sea sentences", rule, "One.", "Two."])


def test_a_column_that_may_be_a_label_is_refused_by_name():
    for name, content in {
        "a.csv": "text;Label\nOne.;1\nTwo.;0",
        "a.jsonl": '{"text": "One.", "label": true}\n{"text": "Two."}',
    }.items():
        with pytest.raises(InputError, match='"label"'):
            read_examples(str(written(name, content)))
    harmless = written("a.csv", "id,text,topic\n1,One.,sea\n2,Two.,sea")
    assert read_examples(str(harmless)) == (["One.", "Two."], [])


def test_a_blank_file_in_a_folder_is_skipped_and_counted(tmp_path):
    for name, content in {"a.txt": "one", "b.txt": "\n", "c.jsonl": "\ufeff \n"}.items():
        written(name, content)
    said = []
    assert read_corpus(tmp_path, tell=said.append) == ["one"] and "and 2 files" in said[-1]


def test_an_end_of_text_marker_ends_a_document():
    path = written("a.txt", "one\n<|endoftext|>\n\ntwo <|endoftext|> three\n<|endoftext|>\n")
    assert read_corpus(path) == ["one", "two", "three"]


@pytest.mark.parametrize("word", ["किताबें", "மொழி", "مُحَمَّد", "น้ำ", "می\u200cروم"])
def test_a_combining_mark_belongs_to_its_word(word):
    tokenizer = BPE(learn_merges(f" {word}" * 3, 400, WORDS), WORDS)
    assert len(tokenizer.encode(f" {word}")) == 1
