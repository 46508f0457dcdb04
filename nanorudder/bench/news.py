"""The bench's table of steering on real news, judged by the corpus's own topic labels.

python data/prepare.py bbc && python train.py --wm 1 --sigreg-z --data data/bbc.jsonl
python bench.py news --data data/bbc.jsonl
"""

import argparse
import re
from collections import Counter
from statistics import fmean
from typing import Any

import torch

import disk
from console import InputError
from costs import learned
from nanorudder.bench import judges
from nanorudder.bench.cases import BENCH
from nanorudder.bench.controls import copying, token_only
from nanorudder.bench.figures import Record, markdown
from nanorudder.bench.judge_run import perplexity
from nanorudder.files.prompts import read_lines
from nanorudder.writing.generate import generate
from nanorudder.writing.planner import Planner
from runs import Run

TEXTS = 20  # for each topic
TOKENS = 32
SURE = 0.9  # the judge's probability from which a text is on a topic


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d]+", text.lower())


class NaiveBayes:
    """Counts each topic's words, with add-one smoothing. It shares nothing with the planner."""

    def __init__(self, articles: list[Record]) -> None:
        counts: dict[str, Counter[str]] = {}
        for article in articles:
            counts.setdefault(article["topic"], Counter()).update(words(article["text"]))
        self.topics = list(counts)
        self.numbers = {word: i for i, word in enumerate(sum(counts.values(), Counter()))}
        table = 1 + torch.tensor(
            [[each[word] for word in self.numbers] for each in counts.values()]
        )
        self.log_p = (table / table.sum(1, keepdim=True)).log()

    def is_on(self, topic: str, text: str) -> bool:
        known = [self.numbers[word] for word in words(text) if word in self.numbers]
        return self.log_p[:, known].sum(1).softmax(0)[self.topics.index(topic)].item() > SURE


def news(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Five topics on a run of the BBC set, judged by the labels in --data."""
    articles = [record for _, record in disk.read_records(args.data)] if args.data else []
    examples: dict[str, list[str]] = {}
    for _, row in disk.read_records(BENCH / f"news-{'tune' if args.tune else 'test'}.tsv"):
        examples.setdefault(row["topic"], []).append(row["text"])
    if {article.get("topic") for article in articles} != examples.keys():
        raise InputError("the news table needs --data FILE, as `data/prepare.py bbc` writes it")
    judge = NaiveBayes(articles)
    methods: dict[str, tuple[Run, dict[str, Any]]] = {
        "free": (run, {"mode": "free"}),
        "energy": (run, {}),
        "energy, --discount 0": (run, {"discount": 0}),
        "energy, --min-p 0": (run, {"min_p": 0}),
        "energy, a predictor that copies the state": (copying(run), {}),
        "energy, a predictor that sees only the token": (token_only(run), {}),
        "the same, --discount 0": (token_only(run), {"discount": 0}),
        "mpc": (run, {"mode": "mpc"}),
    }
    openings = read_lines(BENCH / "prompts" / ("story-tune.txt" if args.tune else "test.txt"))
    prompts = (openings * TEXTS)[: args.most or TEXTS]
    found: Record = {}
    lines = []
    for name, (steered, settings) in methods.items():
        on_topic, texts = [], []
        for i, (topic, sentences) in enumerate(examples.items()):
            planner = Planner(steered, [learned(run, sentences)], residual="none", **settings)
            seed = args.seed + 1000 * i
            for text in generate(planner, prompts, TOKENS, seed=seed, ignore_eos=True):
                on_topic.append(judge.is_on(topic, text.text))
                texts.append(text.text)
        found[name] = texts
        figures = f"{fmean(on_topic):.0%}", f"{perplexity(run, texts):.1f}"
        lines.append([name, *figures, f"{judges.distinct(texts, 2):.2f}"])
    table = markdown(["method", "on topic", "the run's own perplexity", "distinct-2"], lines)
    return f"{len(texts)} texts a row, of {TOKENS} tokens\n\n{table}", found
