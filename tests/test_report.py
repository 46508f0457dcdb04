"""What a training says of itself."""

import ast
import json
import math
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import toy

import plan
import report
import train
from bpe import BPE, word_pattern
from wm import Config, Encoder, Prefixes, WorldModel, sample

SOUND = {"perplexity": 50, "imagined_perplexity": 55, "bigram_perplexity": 90}
SOUND |= {"prediction_cosine": 0.9, "copy_cosine": 0.4, "effective_rank": 20, "state_variance": 1}


def test_nats_a_byte_are_the_nats_of_the_tokens_over_their_bytes():
    tokenizer = BPE([(97, 98), (257, 257)], word_pattern())
    model = WorldModel(Encoder(Config(tokenizer.size, 32, 1, 1, 1, 32, 32, 8)))
    model.encoder.embedding.data.zero_()  # so that every token is as likely as any other
    tokens = torch.tensor([[97, 258, 257, 98, 258, 257, 98]])  # after the first: 14 bytes
    figures = report.evaluate(model, tokenizer, tokens, torch.randn(1, 7, 32))
    assert figures["perplexity"] == pytest.approx(259)
    assert figures["nats_per_byte"] == pytest.approx(6 * math.log(259) / 14)


def test_training_prints_its_passes_the_time_left_a_sample_and_what_to_do_next(
    corpus, capsys, call
):
    toy(corpus, "--steps", 12, "--batch", 32)
    said = capsys.readouterr().err
    tokens = int(re.search(r"([\d,]+) tokens,", said)[1].replace(",", ""))
    assert re.search(
        rf"step 12 of 12: .*\({12 * 32 * 16 / tokens:.1f} passes, .* 0:00:00 left", said
    )
    assert said.count("it writes") == 2
    out = call(train, "--resume", "--steps", 30)
    assert "nats a byte" in out and "4 steps ahead" in out and "best weights" not in out
    assert out.endswith("train.py --resume --out out/wm1 --steps 60\n")


def test_a_figure_that_fails_its_check_says_what_that_means(corpus):
    run = toy(corpus, "--steps", 1)
    sound = run.report | SOUND
    lines = len(report.explain(replace(run, report=sound)).splitlines())
    for change, meaning in [
        ({"imagined_perplexity": 80}, "lacks much"),
        ({"bigram_perplexity": 54}, "the last token says more"),
        ({"copy_cosine": 0.95}, "--real"),
        ({"effective_rank": 1.2}, "have collapsed"),
        ({"state_variance": 0.01}, "have collapsed"),
    ]:
        told = report.explain(replace(run, report=sound | change))
        assert meaning in told and len(told.splitlines()) == lines + 1


def test_documents_that_are_too_short_for_a_figure_are_named_as_the_cause():
    Path("short.jsonl").write_text(
        "".join(f'"{a}{b}"\n' for a in "abcdefghij" for b in "klmnopqrst")
    )
    assert "no held-out document" in report.explain(toy("short.jsonl", "--steps", 1))


def test_the_advice_follows_the_validation_curve(corpus):
    run = toy(corpus, "--steps", 1)
    for curve, change, advice in [
        ([80, 60, 50], {}, "train longer"),
        ([80, 50, 60], {}, "get more text"),
        ([80, 50.5, 50], {}, "steer"),
        ([80, 50, 50.5], {}, "steer"),
        ([80, 50.5, 50], {"bigram_perplexity": 54}, "get more text"),
        ([80, 50.5, 50], {"effective_rank": 1}, "train again"),
    ]:
        rows = [{"step": 100 * n, "perplexity": value} for n, value in enumerate(curve, 1)]
        found = report.next_step(replace(run, report=SOUND | change), report.Log(json.dumps(rows)))
        assert found.startswith(advice)


def test_a_corpus_of_rare_characters_gives_valid_text_in_training_and_afterwards(call):
    rng = random.Random(0)
    lines = ("".join(chr(rng.randrange(0x4E00, 0x9FA5)) for _ in range(20)) for _ in range(100))
    Path("rare.txt").write_text("。\n".join(lines), encoding="utf-8")
    run = toy("rare.txt", "--steps", 30)
    unchecked, _ = sample(Prefixes(run.model, [run.tokenizer.start]), 24, seed=0)
    assert "\ufffd" in run.tokenizer.decode(unchecked[0].tolist())

    Path("prompts.txt").write_text("\n".join(map(chr, range(0x4E00, 0x4E0A))), encoding="utf-8")
    written = call(plan, "--mode", "free", "--prompts", "prompts.txt", "--tokens", 23, "--json")
    texts = [json.loads(line)["text"] for line in written.splitlines()]
    texts += [ast.literal_eval(report.short_sample(run, seed)) for seed in range(10)]
    assert len(texts) == 20 and "\ufffd" not in "".join(texts)
    assert len(re.findall("[\u4e00-\u9fff]", "".join(texts[10:]))) > 40
