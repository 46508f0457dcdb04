"""A corpus is tokenised once into out/corpora/, and memory-mapped from then on.

So a training starts at once, and takes the same memory, on any size of corpus.
"""

import hashlib
import inspect
from pathlib import Path
from typing import Any

import bpe
import console
import corpus
import disk
from bpe import BPE, word_pattern
from console import say
from corpus import Corpus, corpus_files, read_corpus, tokenised
from nanorudder.files import tables
from runs import OUT


def open_corpus(path: Path, vocab: int, tokenizer: BPE | None = None) -> Corpus:
    """A resumed run gives its own tokenizer."""
    words = tokenizer.words.pattern if tokenizer else word_pattern()
    # An edit of the code that reads or tokenises a file may alter its tokens.
    code = [inspect.getsource(module) for module in (corpus, bpe, disk, tables)]
    contents = hashlib.sha256(repr((code, words)).encode())
    for file in corpus_files(path)[0]:
        contents.update(f"{file.suffix} {file.stat().st_size} ".encode() + file.read_bytes())
    cached = OUT / "corpora" / f"{contents.hexdigest()[:16]}-{vocab}.pt"
    # A run's own merges may not be those that these files give, so other runs must not find them.
    if tokenizer and not (cached.exists() and merges_in(cached) == tokenizer.merges):
        cached = cached.with_stem(f"{cached.stem}-{disk.digest(tokenizer.merges)}")
    report: list[str] = []

    def tell(line: str) -> None:
        report.append(line)
        say(line)

    def make() -> dict[str, Any]:
        made = tokenised(read_corpus(path, tell), vocab, tokenizer, tell)
        found = {"merges": made.tokenizer.merges, "stream": made.stream}
        return found | {"identity": made.identity, "report": report}

    saved = disk.cached_file(cached, "corpus", make, mmap=True)
    if saved["report"] != report:
        say("\n".join([f"{path} was read and tokenised earlier", *saved["report"]]))
    return Corpus(BPE(saved["merges"], words), saved["stream"], saved["identity"])


def merges_in(cached: Path) -> list | None:
    try:
        return disk.load_file(cached, "corpus", mmap=True)["merges"]
    except console.InputError:
        return None
