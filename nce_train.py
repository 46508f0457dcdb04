"""A residual energy that judges whole continuations, trained by noise-contrastive estimation (NCE).

    P(y | x) is proportional to P_LM(y | x) * exp(-E(x, y))
    loss = softplus(E(x, the data's y)) + softplus(-E(x, the language model's y))

x is a prefix, and y is its continuation. The loss is that of logistic regression: the energy E
learns to tell the data's continuations, the positives, from the language model's own samples for
the same prefix, the negatives. So it learns what the language model gets wrong, and that model
stays frozen. This is Deng, Bakhtin, Ott, Szlam and Ranzato's "Residual Energy-Based Models for Text
Generation" (2020), but with an E that is linear in a few features.

There are two versions here. The reduced one is a toy that shows the loss at work: it reads both
kinds of text from a small model-written file, and its features only count words. The real one
samples the negatives from a trained model, and also uses that model's states.

    python nce_train.py --demo                     # reduced
    python nce_train.py --records my_records.jsonl # reduced, on your own records
    python nce_train.py --data data/sample         # real; plan.py then uses it to rank drafts

Shapes: B or N texts, T tokens, C state width, V vocabulary, F features.
"""

import argparse
import json
import random
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import console
import disk
import runs
from console import InputError, number, say
from corpus import corpus_files, read_corpus, spread_windows, token_stream
from disk import DATA
from runs import Run
from wm import sample

FEATURES = ("on_prefix", "variety", "ends_sentence", "repeats", "repeated_pairs", "incoherence")
SHORT_WORD = 3  # letters; words this short, such as "the", are taken to have no content
PREFIX, CONTINUATION = 16, 32  # tokens of each example in real training
SURPRISES = 3  # a token's features are its state, and this many numbers on how likely it was
LEXICON_CHARACTERS = 5_000_000  # of the corpus are read to collect its words and word pairs
PENALTIES = (0.003, 0.03, 0.3, 3.0)  # L2 penalties on the state's weights; validation picks one


# ---------------------------------------------------------------------------------------------
# The energy and its loss.


def lexical_features(prefix: str, text: str) -> list[float]:
    """The FEATURES, each from 0 to 1: three signs of a good text, then three of a bad one.

    A good sign counts each word only once, so repeating good words earns nothing.
    """
    words = re.findall(r"\w+", text.lower())
    pairs = list(pairwise(words))
    content = {word for word in words if len(word) > SHORT_WORD}
    on_prefix = content & set(re.findall(r"\w+", prefix.lower()))
    # A crude sign of word salad: a word twice in a row, or two short words with no content.
    stumbles = [a == b or max(len(a), len(b)) <= SHORT_WORD for a, b in pairs]
    return [
        len(on_prefix) / max(1, len(words)),
        len(content) / max(1, len(words)),
        float(text.rstrip().endswith((".", "!", "?"))),
        (len(words) - len(set(words))) / max(1, len(words)),
        (len(pairs) - len(set(pairs))) / max(1, len(pairs)),
        sum(stumbles) / max(1, len(pairs)),
    ]


def energy(parameters: Tensor, features: Tensor) -> Tensor:
    """Linear in the features (..., F). The last parameter is the bias."""
    return features @ parameters[:-1] + parameters[-1]


def nce_loss(parameters: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    low, high = energy(parameters, positive), energy(parameters, negative)
    return F.softplus(low).mean() + F.softplus(-high).mean()


def minimise(
    start: Tensor,
    positive: Tensor,
    negative: Tensor,
    steps: int,
    lr: float,
    penalty: Tensor | float,
) -> tuple[Tensor, dict[str, Any]]:
    """The trained parameters, and the optimiser's state."""
    parameters = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([parameters], lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nce_loss(parameters, positive, negative) + (penalty * parameters.square()).sum()
        loss.backward()
        optimizer.step()
    if not nce_loss(parameters, positive, negative).isfinite():
        raise InputError("the loss is not finite; try a lower --lr, or smaller --init weights")
    state = {name: value.tolist() for name, value in optimizer.state[parameters].items()}
    return parameters.detach(), {"name": "Adam", "lr": lr, "state": state}


# ---------------------------------------------------------------------------------------------
# Reduced training: records written out in a file, and lexical features alone.


@dataclass
class Record:
    prefix: str
    positives: list[str]
    negatives: list[str]


def adversaries(positive: str) -> list[str]:
    """Bad texts made of a positive's own words, to test the energy. Training never sees them."""
    words = positive.split()
    longest = sorted(words, key=len, reverse=True)[:3]
    return [" ".join(longest * 4) + ".", " ".join(words * 3), " ".join(sorted(words * 2)) + "."]


def train_reduced(
    records: list[Record], steps: int = 200, lr: float = 0.1, initial: list[float] | None = None
) -> dict[str, Any]:
    """Train, and return the losses, weights and mean energies from before and after."""
    positive, negative, adversarial = (
        torch.tensor([lexical_features(r.prefix, text) for r in records for text in texts(r)])
        for texts in (
            lambda r: r.positives,
            lambda r: r.negatives,
            lambda r: [cheat for text in r.positives for cheat in adversaries(text)],
        )
    )
    before = torch.tensor(initial or [0.0] * (len(FEATURES) + 1))
    after, optimizer = minimise(before, positive, negative, steps, lr, penalty=0)
    low, high, cheat = (energy(after, x).mean().item() for x in (positive, negative, adversarial))
    return {
        "loss_before": nce_loss(before, positive, negative).item(),
        "loss_after": nce_loss(after, positive, negative).item(),
        "features": [*FEATURES, "bias"],
        "params_before": before.tolist(),
        "params_after": after.tolist(),
        "energy_positive": low,
        "energy_negative": high,
        "energy_adversarial": cheat,
        "energy_gap": high - low,
        "optimizer": optimizer,
        "steps": steps,
        "reduced": True,
    }


def failed_checks(trace: dict[str, Any]) -> list[str]:
    checks = {
        "the loss falls": trace["loss_after"] < trace["loss_before"],
        "the parameters change": trace["params_after"] != trace["params_before"],
        "positives end below negatives": trace["energy_gap"] > 0,
        "the adversary loses": trace["energy_adversarial"] > trace["energy_positive"],
    }
    return [claim for claim, holds in checks.items() if not holds]


def print_trace(trace: dict[str, Any], record: Record) -> None:
    print("Reduced training: a linear energy on lexical features; no language model is trained.")
    print("loss {loss_before:.4f} -> {loss_after:.4f} in {steps} steps".format(**trace))
    rows = zip(trace["features"], trace["params_before"], trace["params_after"], strict=True)
    for name, before, after in rows:
        print(f"  {name:15} {before:+.3f} -> {after:+.3f}")
    print(
        "mean energy: positives {energy_positive:+.3f}, negatives {energy_negative:+.3f} "
        "(gap {energy_gap:.3f}), adversaries {energy_adversarial:+.3f}".format(**trace)
    )
    print(f"One record, with each text's energy before and after. Prefix: {record.prefix!r}")
    weights = trace["params_before"], trace["params_after"]
    positive = record.positives[0]
    texts = {
        "positive": positive,
        "negative": record.negatives[0],
        "cheat": adversaries(positive)[0],
    }
    for name, text in texts.items():
        features = torch.tensor(lexical_features(record.prefix, text))
        before, after = (energy(torch.tensor(each), features) for each in weights)
        print(f"  {name:8}  {before:+.2f} -> {after:+.2f}  {text!r}")


# ---------------------------------------------------------------------------------------------
# Real training: continuations from a corpus, against the frozen model's samples.


def phrases(text: str) -> list[list[int]]:
    """A text's words, and its pairs of words, each as a hash. A lexicon is a set of these."""
    words = re.findall(r"\w+", text.lower())
    pairs = [" ".join(pair) for pair in pairwise(words)]
    return [[zlib.crc32(phrase.encode()) for phrase in kind] for kind in (words, pairs)]


def token_features(z: Tensor, log_p: Tensor, tokens: Tensor) -> Tensor:
    """What the language model knows of each of some tokens (N,), as (N, C + 3) numbers.

    They are the state z (N, C) after the token, its log-probability by log p (N, V), and how much
    more surprising it was than the model expected, with and without the sign.
    """
    chosen = log_p.gather(1, tokens[:, None])[:, 0]
    # On the model's own samples, -log p averages out to the entropy. On the data it need not.
    excess = -chosen - torch.special.entr(log_p.exp()).sum(-1)
    return torch.cat((z, torch.stack((chosen, excess, excess.abs()), dim=1)), dim=1)


def continuation_features(
    run: Run, prefix: Tensor, before: Tensor, tokens: Tensor, per_token: Tensor, lexicon: set[int]
) -> Tensor:
    """Features (F,) of a continuation, after a prefix whose states are `before`.

    They are the mean of its tokens' features, and some that are about the text as a whole.
    """
    before = before.mean(0) - run.model.state.z_mean
    after = per_token[:, :-SURPRISES].mean(0) - run.model.state.z_mean
    surprises = per_token[:, -SURPRISES:].mean(0)
    # Whether it keeps to the prefix's subject: by its states, and by rare tokens that it shares.
    seen = torch.isin(tokens, prefix) * -(run.frequency[tokens] + 1e-9).log()
    subject = torch.stack((F.cosine_similarity(before, after, dim=0), after.norm(), seen.mean()))
    start, text = (run.tokenizer.decode(part.tolist()) for part in (prefix, tokens))
    # The shares of its words and word pairs that the corpus has. A model may invent a word.
    known = [sum(p in lexicon for p in kind) / max(1, len(kind)) for kind in phrases(text)]
    lexical = after.new_tensor(lexical_features(start, text) + known)
    return torch.cat((after, surprises, subject, lexical))


@torch.no_grad()
def text_features(
    run: Run, tokens: Tensor, prefix: int, lexicon: set[int]
) -> tuple[Tensor, Tensor]:
    """Features (B, F) and log-probability (B,) of what follows the first `prefix` tokens (B, T)."""
    rows = []
    totals = []
    for row, h in zip(tokens, run.model.encoder(tokens), strict=True):
        z = run.model.state(h)
        log_p = run.model.logits(h[prefix - 1 : -1]).log_softmax(-1)
        per_token = token_features(z[prefix:], log_p, row[prefix:])
        parts = (row[:prefix], z[:prefix], row[prefix:], per_token)
        rows.append(continuation_features(run, *parts, lexicon))
        totals.append(per_token[:, -SURPRISES].sum())
    return torch.stack(rows), torch.stack(totals)


def resampled(run: Run, data: Tensor, seed: int) -> Tensor:
    """The negatives: the same prefixes, continued by the model at temperature 1, with no top-k."""
    tokens, _ = sample(run.prefixes(run.model, data[:, :PREFIX].tolist()), CONTINUATION, seed)
    return torch.cat((data[:, :PREFIX], tokens), dim=1)


def split_examples(run: Run, corpus: Path, count: int) -> tuple[set[int], list[Tensor]]:
    """A lexicon, and windows (N, T) for training, validation and test. No document is in two."""
    documents = list(dict.fromkeys(read_corpus(corpus, say)))
    size = PREFIX + CONTINUATION
    if run.model.config.context < size:
        raise InputError(f"{run.folder} has a context of fewer than {size} tokens")
    if len(documents) < 10:
        raise InputError(f"{corpus} has too few documents to split: 10 files or records are needed")
    random.Random(0).shuffle(documents)
    # The lexicon takes 4 tenths of the documents. The rest are split 3:1:2, and give windows 7:1:2.
    splits = []
    for (low, high), tenths in zip(pairwise((4, 7, 8, 10)), (7, 1, 2), strict=True):
        part = documents[len(documents) * low // 10 : len(documents) * high // 10]
        stream = token_stream(part, run.tokenizer)
        if len(stream) < size:
            raise InputError(f"{corpus} is too small: a tenth of it must hold {size} tokens")
        splits.append(spread_windows(stream, size, count * tenths // 10).to(run.device))
    words, pairs = phrases(" ".join(documents[: len(documents) * 4 // 10])[:LEXICON_CHARACTERS])
    return {*words, *pairs}, splits


def auc(low: Tensor, high: Tensor) -> float:
    """The area under the ROC curve: the chance that a score of `low` is below one of `high`."""
    return ((high[:, None] - low).sign().mean().item() + 1) / 2


def train_real(
    run: Run,
    corpus: Path,
    count: int,
    steps: int = 200,
    lr: float = 0.1,
    seed: int = 0,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Uses `count` pairs of a positive and a negative. Returns what to save, and a report."""
    lexicon, splits = split_examples(run, corpus, count)
    data = torch.cat(splits)
    batches = []
    firsts = range(0, len(data), 64)
    for first in console.progress(firsts, len(firsts), "sampling and reading"):
        real = data[first : first + 64]
        drawn = resampled(run, real, seed + first)
        pair = [text_features(run, tokens, PREFIX, lexicon) for tokens in (real, drawn)]
        batches.append([torch.stack(both).cpu() for both in zip(*pair, strict=True)])
    # Each is (2, N, ...): the data's continuations, then the model's.
    features, log_p = (torch.cat(parts, dim=1) for parts in zip(*batches, strict=True))

    # Standardise the features, fit once for each penalty, and keep the fit that validates best.
    sizes = [len(split) for split in splits]
    known = features[:, : sizes[0]].flatten(0, 1)
    mean = known.mean(0)
    scale = known.std(0).clamp(min=1e-6)
    train, validation, test = ((features - mean) / scale).split(sizes, dim=1)
    start = torch.zeros(len(mean) + 1)
    fits = []
    for strength in PENALTIES:
        penalty = torch.full_like(start, PENALTIES[0])
        penalty[: run.model.config.width] = strength
        fits.append(minimise(start, train[0], train[1], steps, lr / 10, penalty)[0])
    best = min(fits, key=lambda parameters: nce_loss(parameters, *validation).item())

    # Report on the test pairs. The baseline tells them apart by log-probability alone.
    low, high = energy(best, test)
    by_log_p = auc(*log_p.split(sizes, dim=1)[2])
    report = {
        "loss_before": nce_loss(start, *test).item(),
        "loss_after": nce_loss(best, *test).item(),
        "energy_positive": low.mean().item(),
        "energy_negative": high.mean().item(),
        "energy_gap": (high - low).mean().item(),
        "auc": auc(low, high),
        "auc_log_probability": max(by_log_p, 1 - by_log_p),  # high or low, whichever is better
        "test_pairs": sizes[2],
        "steps": steps,
        "reduced": False,
    }
    weights = best[:-1] / scale  # the scaling is folded in, so the saved energy reads raw features
    parameters = torch.cat((weights, best[-1:] - weights @ mean))
    saved = {"parameters": parameters, "lexicon": torch.tensor(sorted(lexicon))}
    return saved | {"test": splits[2].cpu(), "run": run.identity}, report


# ---------------------------------------------------------------------------------------------
# Using it: plan.py's `residual` term.


class Residual:
    """A trained energy. It reuses the states that the search has computed anyway."""

    def __init__(self, run: Run, path: Path, saved: dict[str, Any]) -> None:
        self.run = run
        self.path = path
        self.saved = saved
        self.parameters = saved["parameters"].to(run.device)
        self.states = lru_cache(256)(self.read)  # all the drafts of a prompt need the same ones

    @cached_property
    def lexicon(self) -> set[int]:
        say(f"using the residual energy {self.path}; --residual none leaves it out")
        return set(self.saved["lexicon"].tolist())

    def read(self, prefix: tuple[int, ...]) -> Tensor:
        """The state z (T, C) after each token of a prefix."""
        h = self.run.model.encoder(torch.tensor([prefix], device=self.run.device))[0]
        return self.run.model.state(h)

    def __call__(self, prompt: list[int], text: list[int], per_token: Tensor) -> Tensor:
        """E(prompt, text), given the `token_features` (T, C + 3) of each of its tokens.

        A text that is longer than training's is judged in pieces, and gets their mean.
        """
        prefix = prompt[-PREFIX:]
        tokens = torch.tensor(prefix + text, device=per_token.device)
        z = torch.cat((self.states(tuple(prefix)), per_token[:, :-SURPRISES]))
        total = z.new_zeros(())
        for first in range(0, len(text), CONTINUATION):
            piece = per_token[first : min(first + CONTINUATION, len(text))]
            start = len(prefix) + first
            before = slice(max(0, start - PREFIX), start)
            parts = tokens[before], z[before], tokens[start : start + len(piece)], piece
            features = continuation_features(self.run, *parts, self.lexicon)
            total = total + energy(self.parameters, features) * len(piece) / len(text)
        return total


def open_residual(run: Run, name: str | Path | None = None) -> Residual | None:
    """The energy in the file `name`. By default it is the run's own, if the run has one."""
    found = runs.load_residual(run, name)
    return Residual(run, *found) if found else None


# ---------------------------------------------------------------------------------------------
# The command line.


def make_parser() -> console.Parser:
    parser = console.Parser(__doc__)
    parser.add_run_flags()
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--demo", action="store_true", help="reduced training on the bundled records")
    source("--records", type=Path, metavar="FILE", help="JSON Lines: prefix, positives, negatives")
    source("--data", type=Path, help="real training on this corpus, against a run's model")
    add = parser.add_argument
    add("--steps", type=number(int), default=200, help="updates")
    add("--lr", type=number(float), default=0.1, help="Adam's rate; real training takes a tenth")
    first = f"reduced training's first weights: {', '.join(FEATURES)}, bias (default: zeros)"
    add("--init", type=number(float, -1e12), nargs=len(FEATURES) + 1, metavar="W", help=first)
    add("--examples", type=number(int, 10), help="with --data (default: 8000; 1000 if pretrained)")
    add("--out", type=Path, metavar="FILE", help="with --data (default: the run's residual.pt)")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def reduced_command(args: argparse.Namespace) -> None:
    console.name_unused(args, {"run", "model", "examples", "out", "dtype"}, "without --data")
    path = args.records or DATA / "nce_demo.jsonl"
    records = [Record(*fields) for fields in disk.read_contrasts(path)]
    trace = train_reduced(records, args.steps, args.lr, args.init)
    if args.json:
        print(json.dumps(trace))
    else:
        print_trace(trace, records[0])
    if failed := failed_checks(trace):
        raise InputError(f"these checks failed: {'; '.join(failed)}")


def real_command(args: argparse.Namespace, open_run: Callable[..., Run]) -> None:
    console.name_unused(args, {"init"}, "with --data")
    corpus_files(args.data)  # these faults are found before the slow work
    if args.out:
        disk.check_writable(args.out)
    run = open_run(args)
    path, replaces = runs.place_for_residual(run, args.out)
    count = args.examples or (1000 if run.pretrained else 8000)
    saved, report = train_real(run, args.data, count, args.steps, args.lr, args.seed)
    disk.save_file(path, "residual energy", saved, overwrite=replaces)
    summary = (
        "{0}: on {test_pairs} held-out pairs, loss {loss_before:.3f} -> {loss_after:.3f}, "
        "AUC {auc:.3f} (the model's own log-probability: {auc_log_probability:.3f})"
    )
    print(json.dumps(report) if args.json else summary.format(path, **report))


@console.script
def main() -> None:
    try:  # the folder nanorudder/ adds pretrained models, and a KV cache for sampling
        from nanorudder.cli.common import open_run, parse
    except ModuleNotFoundError:
        open_run, parse = runs.open_plain_run, console.parse_plain
    args = parse(make_parser())
    if args.data:
        real_command(args, open_run)
    else:
        reduced_command(args)


if __name__ == "__main__":
    main()
