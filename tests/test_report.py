"""What a training says of itself."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
from conftest import toy

import report
import train
from bpe import BPE, word_pattern
from wm import Config, Encoder, WorldModel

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
