"""A corpus as one stream of tokens, and windows cut from it.

For training from scratch, a corpus is tokenised once into out/corpora/ and memory-mapped from then
on, so a step costs the same on any size of corpus.
"""

import hashlib
import random
from array import array
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nanorudder import format1
from nanorudder.bpe import BPE, Pair, Tokenizer, learn_merges
from nanorudder.cli import progress, say
from nanorudder.files import OUT, check_writable, load_file, save_file
from nanorudder.text import InputError, corpus_files, read_corpus

HELD_OUT = 0.05  # share of the text
BPE_BYTES = 5_000_000  # the merges are learned on this much of the corpus


@dataclass
class Corpus:
    merges: list[Pair]
    stream: Tensor  # (N,) int32
    identity: str  # a digest of the tokens: the same however the files were saved


def shuffled(documents: list[str]) -> list[str]:
    """A fixed random order, since corpora often come sorted by subject."""
    return random.Random(0).sample(documents, len(documents))


def token_stream(documents: list[str], tokenizer: Tokenizer) -> Tensor:
    tokens = array("i", [] if documents else [tokenizer.eos])
    for document in progress(shuffled(documents), len(documents), "tokenising"):
        tokens.append(tokenizer.eos)
        tokens.extend(tokenizer.encode(document))
    return torch.frombuffer(tokens, dtype=torch.int32)


def open_corpus(
    path: Path, vocab: int, merges: list[Pair] | None = None, version: int = 2
) -> Corpus:
    """The corpus at `path`, with a tokenizer of at most `vocab` tokens learned on it.

    A resumed run gives its own merges, and the format in which it first read the corpus.
    """
    contents = hashlib.sha256(b"" if version == 1 else b"with paragraphs")
    for file in format1.corpus_files(path) if version == 1 else corpus_files(path)[0]:
        contents.update(f"{file.suffix} {file.stat().st_size} ".encode() + file.read_bytes())
    cached = OUT / "corpora" / f"{contents.hexdigest()[:16]}-{vocab}.pt"
    saved = load_file(cached, "corpus", mmap=True) if cached.exists() else {}
    # Tokens without a report are from a reader that misread some tables: they only serve to resume.
    if "report" in saved or (saved and merges is not None):
        say("\n".join([f"{path} was read and tokenised earlier", *saved.get("report", [])]))
        return Corpus(saved["merges"], saved["stream"], saved["identity"])
    check_writable(cached)
    report: list[str] = []
    texts = format1.read_corpus(path) if version == 1 else read_corpus(path, report.append)
    say("\n".join([*report, f"{path}: tokenising"]))
    start = "\n".join(shuffled(texts))[:BPE_BYTES].encode()[:BPE_BYTES].decode(errors="ignore")
    learned = learn_merges(start, vocab) if merges is None else merges
    stream = token_stream(texts, BPE(learned))
    identity = hashlib.sha256(stream.numpy().tobytes() + repr(learned).encode()).hexdigest()
    corpus = Corpus(learned, stream, identity)
    if merges is not None:  # they may not suit these files, so other runs must not find them
        return corpus
    save_file(cached, "corpus", vars(corpus) | {"report": report})
    return Corpus(learned, load_file(cached, "corpus", mmap=True)["stream"], identity)


def split(stream: Tensor, window: int, name: object) -> tuple[Tensor, Tensor]:
    """The tokens to train on, and those held out."""
    held_out = max(int(HELD_OUT * len(stream)), window)
    if len(stream) < held_out + window:
        raise InputError(f"{name} is too small: {len(stream)} tokens, and {2 * window} are needed")
    return stream[:-held_out], stream[-held_out:]


def spread_windows(stream: Tensor, window: int, most: int) -> Tensor:
    """Up to `most` windows (N, window) that do not overlap, from all over the stream."""
    windows = stream.unfold(0, window, window)
    return windows[torch.linspace(0, len(windows) - 1, min(most, len(windows))).long()].long()
