"""The bench's table of how time grows with the size of an input: `python bench.py growth`."""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial

import torch

from bpe import BPE, learn_merges, word_pattern
from corpus import read_corpus
from costs import painted
from disk import DATA
from nanorudder.bench.figures import Record, markdown
from nanorudder.writing.generate import generate
from nanorudder.writing.planner import Planner
from runs import Run


def growth(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Processor seconds at a usual size and at ten times that: bans, colour, and the BPE."""
    prose, rng = " ".join(read_corpus(DATA / "sample")), random.Random(0)
    words = sorted({word for word in prose.split() if word.isalpha() and len(word) > 5})
    hanzi, zipf = [*map(chr, range(0x4E00, 0x5A00))], [1 / rank for rank in range(1, 3073)]

    def write(bans: list[str], tokens: int, prompt: str = "We") -> None:
        free = Planner(run, mode="free")
        generate(free, prompt, tokens, ban=bans, ignore_eos=True, watch=lambda step: None)

    def require(count: int) -> None:
        asked, planner = random.Random(0).sample(words, count), Planner(run, residual="none")
        options: dict = {"require": asked, "ignore_eos": True, "watch": lambda step: None}
        for seed in range(3):
            generate(planner, "We", 12 * count, seed=seed, **options)

    def paint(characters: int) -> None:
        text = prose[:characters]
        painted(run, text, torch.ones(len(run.tokenizer.encode(text))))

    def tokenise(characters: int) -> None:
        text = "".join(rng.choices(hanzi, zipf, k=characters))
        BPE(learn_merges(text, 3072, word_pattern()), word_pattern()).encode(text)

    jobs: dict[str, tuple[int, Callable[..., None]]] = {
        "tokens, with no ban": (200, partial(write, [])),
        "tokens, with one ban": (200, partial(write, ["ball"])),
        "tokens, with 600 bans": (200, partial(write, [rf"\b{w}\b" for w in words[:600]])),
        "letters a in the prompt, with (a+)+b banned": (
            1000,
            lambda n: write(["(a+)+b"], 8, "a" * n),
        ),
        "required words, with 12 tokens for each, three times": (4, require),
        "characters of coloured output": (20_000, paint),
        "characters of Chinese, learned and tokenised": (50_000, tokenise),
    }
    require(1)
    write([], 8)  # what is worked out only once is not timed
    seconds: Record = {}
    for name, (size, job) in jobs.items():
        for times in (1, 10):
            clock = time.process_time()
            job(size * times)
            seconds.setdefault(f"{size:,} {name}", []).append(time.process_time() - clock)
    rows = [[name, *(f"{each:.2f}" for each in both)] for name, both in seconds.items()]
    return markdown(["work", "seconds", "at ten times the size"], rows), seconds
