"""A byte-level byte-pair encoding, for models trained from scratch.

Start from the 256 bytes and keep merging the commonest adjacent pair into a new token. Merges
stay inside a word, and each digit is a token of its own. Any text can be encoded. The method
is from Sennrich, Haddow and Birch (2016).
"""

import heapq
import re
import sys
import unicodedata
from array import array
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Protocol

import torch

END_OF_TEXT = 256
GAP = -1  # between words
UNMERGED = 2**31  # the token of a pair that has none
Pair = tuple[int, int]
Message = dict[str, str]  # of a conversation: its role and its content


class Tokenizer(Protocol):
    """What the rest of the project needs from a tokenizer, ours or a pretrained model's."""

    eos: int  # ends a document
    ends: list[int]  # each token that ends a text, `eos` among them
    size: int  # ids from here on stand for nothing
    markup: list[int]  # special tokens that do not end a text
    template: str | None  # for chat
    chats: bool  # the model was trained on that template
    start: list[int]  # what the model expects before a text, if anything

    def encode(self, text: str) -> list[int]: ...
    def decode(self, tokens: list[int]) -> str: ...
    def spelling(self, token: int) -> bytes: ...
    def chat(self, messages: list[Message]) -> list[int]: ...
    def __hash__(self) -> int: ...


@lru_cache(4)
def pieces_of(tokenizer: Tokenizer) -> list[str]:
    """The text of each token, in the middle of a text."""
    lead = tokenizer.encode("a")
    skip = len(tokenizer.decode(lead))
    return [tokenizer.decode([*lead, token])[skip:] for token in range(tokenizer.size)]


@lru_cache(4)
def spellings(tokenizer: Tokenizer) -> list[bytes]:
    """The bytes of each token, which may be only a part of a character."""
    pieces = enumerate(pieces_of(tokenizer))
    return [tokenizer.spelling(t) if "\ufffd" in piece else piece.encode() for t, piece in pieces]


def rest_of_character(spelling: bytes) -> bytes | None:
    """The fewest bytes after which these are valid UTF-8, or None if they never can be."""
    for ending in (b"", b"\x80", b"\x80" * 2, b"\xbf" * 2, b"\x80" * 3, b"\xbf" * 3):
        try:
            (spelling + ending).decode()
        except UnicodeDecodeError:
            continue
        return ending
    return None


def fits(begun: bytes, spelling: bytes, room: int) -> bool:
    """Whether a token may follow the bytes of an unfinished character, with `room` tokens left."""
    if begun and not b"\x80" <= spelling < b"\xc0":  # only such a byte continues a character
        return False
    rest = rest_of_character(begun + spelling)
    return rest is not None and len(rest) < room


@lru_cache(128)
def fitting_tokens(
    tokenizer: Tokenizer, begun: bytes, room: int, may_end: bool, vocab: int, device: torch.device
) -> torch.Tensor:
    """(V,) true for each token that `fits`. An end token may only follow a whole character."""
    allowed = [fits(begun, spelling, room) for spelling in spellings(tokenizer)]
    for token in tokenizer.ends:
        allowed[token] = may_end and not begun
    return torch.tensor((allowed + [False] * vocab)[:vocab], device=device)


@lru_cache(1)
def word_pattern() -> str:
    """What counts as a word. A run records it, since its merges make sense with no other.

    `re` has no class for combining marks, such as Hindi's vowel signs, so they are listed.
    """
    marks = ""
    codes = range(sys.maxunicode + 1)
    for is_mark, group in groupby(codes, lambda code: unicodedata.category(chr(code))[0] == "M"):
        if is_mark:
            stretch = list(group)
            marks += f"{chr(stretch[0])}-{chr(stretch[-1])}"
    letter = rf"(?:[^\W\d]|[{marks}\u200c\u200d])"  # the last two join letters, as in Persian
    return rf" ?[^\W\d]{letter}{{0,39}}|\d| ?[^\s\w]{{1,40}}|\n {{0,40}}|\s"


def learn_merges(text: str, vocab: int, words: str) -> list[Pair]:
    """Merges for at most `vocab` tokens. A pair that occurs once is not worth a token.

    The different words lie in one linked list, so that a merge visits only its own places.
    """
    symbols = array("i", [GAP])
    weights = array("i", [0])  # how often each symbol's word occurs
    for word, count in Counter(re.findall(words, text)).items():
        symbols.extend([*word.encode(), GAP])
        weights.extend([count] * (len(symbols) - len(weights)))
    left = array("i", range(-1, len(symbols)))
    right = array("i", range(1, len(symbols) + 1))
    counts: dict[Pair, int] = defaultdict(int)
    places: dict[Pair, array] = defaultdict(lambda: array("i"))
    changed: set[Pair] = set()

    def tally(place: int, sign: int) -> None:
        if GAP not in (pair := (symbols[place], symbols[right[place]])):
            counts[pair] += sign * weights[place]
            changed.add(pair)
            if sign > 0:
                places[pair].append(place)

    for place in range(len(symbols) - 1):
        tally(place, +1)
    queue: list[tuple[int, Pair]] = []
    merges: list[Pair] = []
    while END_OF_TEXT + 1 + len(merges) < vocab and (queue or changed):
        while changed:
            pair = changed.pop()
            heapq.heappush(queue, (-counts[pair], pair))
        priority, best = heapq.heappop(queue)
        if counts[best] != -priority or counts[best] < 2:
            continue  # a stale entry: the pair was queued again when its count changed
        merges.append(best)
        for place in sorted(places.pop(best)):
            if (symbols[place], symbols[second := right[place]]) == best:
                for neighbour in (left[place], place, second):
                    tally(neighbour, -1)
                symbols[place], symbols[second] = END_OF_TEXT + len(merges), GAP
                right[place] = right[second]
                left[right[place]] = place
                for neighbour in (left[place], place):
                    tally(neighbour, +1)
    return merges


class BPE:
    def __init__(self, merges: list[Pair], words: str) -> None:
        self.merges = merges
        self.words = re.compile(words)
        self.eos = END_OF_TEXT
        self.start = [END_OF_TEXT]  # in training, every document follows the end of another
        self.merged = {pair: END_OF_TEXT + 1 + rank for rank, pair in enumerate(merges)}
        self.pieces = [bytes([byte]) for byte in range(256)] + [b""]
        for left, right in merges:
            self.pieces.append(self.pieces[left] + self.pieces[right])
        self.ends = [END_OF_TEXT]
        self.size = len(self.pieces)
        self.markup: list[int] = []
        self.template: str | None = None
        self.chats = False
        self.known = lru_cache(2**18)(self.encode_word)

    def encode_word(self, word: str) -> list[int]:
        """Apply the earliest merge that fits, again and again. Only its neighbours change."""
        tokens = list(word.encode())
        merged = [self.merged.get(pair, UNMERGED) for pair in pairwise(tokens)]
        while (earliest := min(merged, default=UNMERGED)) != UNMERGED:
            i = merged.index(earliest)
            tokens[i : i + 2] = [earliest]
            del merged[i]
            for j in range(max(0, i - 1), min(i + 1, len(merged))):
                merged[j] = self.merged.get((tokens[j], tokens[j + 1]), UNMERGED)
        return tokens

    def encode(self, text: str) -> list[int]:
        return [token for word in self.words.finditer(text) for token in self.known(word[0])]

    def decode(self, tokens: list[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def spelling(self, token: int) -> bytes:
        return self.pieces[token]

    def chat(self, messages: list[Message]) -> list[int]:
        raise NotImplementedError("a model from scratch has no chat template")
