"""A byte-level byte-pair encoding, for models trained from scratch.

Start from the 256 bytes and keep merging the commonest adjacent pair into a new token. Merges
stay inside a word, and each digit is a token of its own. Any text can be encoded.
"""

import heapq
import re
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Protocol

WORD = re.compile(r" ?[^\W\d]{1,40}|\d| ?[^\s\w]{1,40}|\n {0,40}|\s")
END_OF_TEXT = 256
Pair = tuple[int, int]


class Tokenizer(Protocol):
    """What the rest of the project needs from a tokenizer, ours or a pretrained model's."""

    eos: int  # ends a document
    start: list[int]  # what the model expects before a text, if anything

    def encode(self, text: str) -> list[int]: ...
    def decode(self, tokens: list[int]) -> str: ...


def merge(word: list[int], pair: Pair, token: int) -> list[int]:
    """The word with every occurrence of the pair replaced by one token."""
    merged: list[int] = []
    for symbol in word:
        if merged and (merged[-1], symbol) == pair:
            merged[-1] = token
        else:
            merged.append(symbol)
    return merged


def learn_merges(text: str, vocab: int) -> list[Pair]:
    """Merges for at most `vocab` tokens. A pair that occurs once is not worth a token."""
    frequency = Counter(WORD.findall(text))
    words = {word: list(word.encode()) for word in frequency}
    counts: Counter[Pair] = Counter()
    holders: dict[Pair, set[str]] = defaultdict(set)  # so that a merge visits only its own words

    def tally(word: str, sign: int) -> None:
        for pair in pairwise(words[word]):
            counts[pair] += sign * frequency[word]
            holders[pair].add(word)

    for word in words:
        tally(word, +1)
    queue = sorted((-count, pair) for pair, count in counts.items())
    merges: list[Pair] = []
    while queue and END_OF_TEXT + 1 + len(merges) < vocab:
        priority, best = heapq.heappop(queue)
        if counts[best] != -priority or counts[best] < 2:
            continue  # a stale entry: the pair was queued again when its count changed
        merges.append(best)
        changed: set[Pair] = set()
        for word in list(holders[best]):
            changed.update(pairwise(words[word]))
            tally(word, -1)
            words[word] = merge(words[word], best, END_OF_TEXT + len(merges))
            tally(word, +1)
            changed.update(pairwise(words[word]))
        for pair in changed:
            heapq.heappush(queue, (-counts[pair], pair))
    return merges


class BPE:
    def __init__(self, merges: list[Pair]) -> None:
        self.eos = END_OF_TEXT
        self.start = [END_OF_TEXT]  # in training, every document follows the end of another
        self.merged = {pair: END_OF_TEXT + 1 + rank for rank, pair in enumerate(merges)}
        self.pieces = [bytes([byte]) for byte in range(256)] + [b""]
        for left, right in merges:
            self.pieces.append(self.pieces[left] + self.pieces[right])
        self.known: dict[str, list[int]] = {}

    def encode_word(self, word: str) -> list[int]:
        if word not in self.known:
            tokens = list(word.encode())
            while pairs := [pair for pair in pairwise(tokens) if pair in self.merged]:
                earliest = min(pairs, key=self.merged.__getitem__)
                tokens = merge(tokens, earliest, self.merged[earliest])
            self.known[word] = tokens
        return self.known[word]

    def encode(self, text: str) -> list[int]:
        return [token for word in WORD.finditer(text) for token in self.encode_word(word[0])]

    def decode(self, tokens: list[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")
