"""A corpus: files, then documents, then one stream of tokens, of which a part is held out.

This is plumbing, which nanoGPT has in its prepare.py scripts. None of it is needed to follow the
five scripts.
"""

import hashlib
import os
import random
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import console
import disk
from bpe import BPE, Tokenizer, learn_merges, word_pattern
from console import InputError

Tell = Callable[[str], object]  # gets each line that the user should see

# ---------------------------------------------------------------------------------------------
# From files to documents.

CORPUS_LIMIT = 2_000_000_000  # bytes
END_MARKER = re.compile(r" ?<\|endoftext\|> ?")  # which some corpora have between their documents
PROSE = {".txt", ".md", ".rst", ".tex"}
CODE = {".c", ".cc", ".cpp", ".cs", ".css", ".cu", ".go", ".h", ".hpp", ".hs", ".java", ".jl"}
CODE |= {".js", ".jsx", ".kt", ".lua", ".ml", ".php", ".pl", ".py", ".r", ".rb", ".rs", ".scala"}
CODE |= {".sh", ".sql", ".swift", ".ts", ".tsx", ".zig"}
SHORT_LINE, PASSAGE = 30, 100  # characters: see `repeated_share`
INSTALLED = {"node_modules", "site-packages"}  # folders that hold other people's code


def corpus_path(name: str | None) -> Path:
    return Path(name or disk.DATA / "sample")


def corpus_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, and those to skip: hidden, installed, empty, logs, and other types."""
    files = [path] if os.path.exists(path) else []
    skipped: list[Path] = []
    if os.path.isdir(path):
        files = []
        for file in filter(Path.is_file, sorted(path.rglob("*"))):
            names = file.relative_to(path).parts
            hidden = any(name.startswith(".") or name in INSTALLED for name in names)
            known = file.suffix.lower() in (*PROSE, *CODE, *disk.READERS)
            is_log = file.match("log*.csv") and file.with_name("run.pt").exists()
            is_text = known and not (hidden or is_log) and file.stat().st_size > 0
            (files if is_text else skipped).append(file)
    if not files:
        kinds = f".txt, .md, {', '.join(disk.READERS)} or source code"
        raise InputError(f"found no text at {path} ({kinds})")
    disk.check_size(path, sum(file.stat().st_size for file in files), CORPUS_LIMIT)
    return files, skipped


def texts_in(file: Path) -> Sequence[str]:
    if file.suffix.lower() in disk.READERS:
        return disk.read_texts(file, CORPUS_LIMIT)
    return [disk.tidy(disk.read_text(file, CORPUS_LIMIT))]


def may_skip(file: Path, error: InputError, code_size: int) -> bool:
    """Whether a file that cannot be read was probably never meant as part of its folder's text."""
    if file.stat().st_size <= code_size:  # a program comes with settings and data of all kinds
        return True
    if file.suffix.lower() == ".jsonl":
        return isinstance(error, disk.EmptyFile)
    return isinstance(error, disk.OtherContents)


def read_corpus(path: Path, tell: Tell = lambda line: None) -> list[str]:
    """Documents: a text file is one, so is each record, and a folder holds such files."""
    files, skipped = corpus_files(path)
    code_size = sum(file.stat().st_size for file in files if file.suffix.lower() in CODE)
    texts: list[str] = []
    for file in list(files):
        try:
            texts += texts_in(file)
        except InputError as error:
            if file == path or not may_skip(file, error, code_size):
                raise
            tell(f"skipping {error}")
            files.remove(file)
            skipped.append(file)
    parts = (part.strip("\n") for text in texts for part in END_MARKER.split(text))
    documents = [part for part in parts if part]
    some = ", ".join(str(file.relative_to(path)) for file in skipped[:3])
    tell(
        f"{path}: read {len(documents):,} documents from {len(files):,} files; skipped "
        f"{texts.count(''):,} empty documents and {len(skipped):,} files"
        + (f" (such as {some})" if skipped else "")
    )
    return documents


def without_copies(documents: list[str], tell: Tell) -> list[str]:
    """Deduplication. A model would know by heart a held-out copy of a training document."""
    distinct = list(dict.fromkeys(documents))
    if copies := len(documents) - len(distinct):
        tell(f"left out {copies:,} documents that are copies of others")
    if (share := repeated_share(distinct)) > 0.1:
        tell(
            f"warning: {share:.0%} of the text repeats earlier lines, as an edited copy of a file "
            "would; the validation figures will flatter the run"
        )
    return distinct


def repeated_share(documents: list[str]) -> float:
    """How much of the text is in lines that came before.

    A short line may recur by chance, so it is taken together with the passage that leads up to it.
    """
    seen: set[int] = set()
    repeated = 0
    for document in documents:
        passage = ""
        for line in filter(None, map(str.strip, document.split("\n"))):
            passage = f"{passage}\n{line}"[-PASSAGE:]
            key = hash(passage if len(line) < SHORT_LINE else line)
            repeated += len(line) * (key in seen)
            seen.add(key)
    return repeated / max(1, sum(map(len, documents)))


# ---------------------------------------------------------------------------------------------
# From documents to tokens.

BPE_BYTES = 5_000_000  # the merges are learned on this much of the corpus


@dataclass
class Corpus:
    tokenizer: BPE
    stream: Tensor  # (tokens,) each document follows an end token
    identity: str  # a digest of the tokens: the same however the files were saved


def shuffled(documents: list[str]) -> list[str]:
    """A fixed random order, since corpora often come sorted by subject."""
    return random.Random(0).sample(documents, len(documents))


def token_stream(documents: list[str], tokenizer: Tokenizer) -> Tensor:
    tokens = array("i", [] if documents else [tokenizer.eos])
    for document in console.progress(shuffled(documents), len(documents), "tokenising"):
        tokens.append(tokenizer.eos)
        tokens.extend(tokenizer.encode(document))
    return torch.frombuffer(tokens, dtype=torch.int32)


def tokenised(documents: list[str], vocab: int, tokenizer: BPE | None, tell: Tell) -> Corpus:
    """With a resumed run's tokenizer, or else with one that is learned here."""
    documents = without_copies(documents, tell)
    if tokenizer is None:
        start = "\n".join(shuffled(documents))[:BPE_BYTES].encode()[:BPE_BYTES]
        merges = learn_merges(start.decode(errors="ignore"), vocab, word_pattern())
        tokenizer = BPE(merges, word_pattern())
    stream = token_stream(documents, tokenizer)
    identity = hashlib.sha256(stream.numpy().tobytes() + repr(tokenizer.merges).encode())
    return Corpus(tokenizer, stream, identity.hexdigest())


# ---------------------------------------------------------------------------------------------
# From tokens to windows.

HELD_OUT = 0.05  # share of the tokens
PARTS = 20  # more spread the held-out text more evenly, but cut more documents in two


def split(stream: Tensor, window: int, name: object) -> tuple[Tensor, Tensor]:
    """Rows of tokens (parts, length) to train on, and rows that are held out for validation.

    The stream is cut into equal parts, and the end of each is held out. So the held-out text comes
    from all over the corpus, even if that is one long sorted file. A window stays inside one row.
    """
    if len(stream) < 2 * window:
        raise InputError(f"{name} is too small: {len(stream)} tokens, and {2 * window} are needed")
    windows = max(1, int(HELD_OUT * len(stream)) // window)
    count = min(PARTS, windows)
    parts = stream[: len(stream) // count * count].view(count, -1)
    held_out = windows // count * window
    return parts[:, :-held_out], parts[:, -held_out:]


def spread_windows(tokens: Tensor, window: int, most: int) -> Tensor:
    """Up to `most` windows (N, window) that do not overlap, from all over a stream or its rows."""
    windows = torch.atleast_2d(tokens).unfold(1, window, window)
    rows, in_a_row, _ = windows.shape
    places = torch.linspace(0, rows * in_a_row - 1, min(most, rows * in_a_row), dtype=torch.float64)
    return windows[places.long() // in_a_row, places.long() % in_a_row].long()
