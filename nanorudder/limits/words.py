"""What counts as a word, a letter case and a sentence's end, in any script."""

import re
import unicodedata
from functools import cache, lru_cache

Group = tuple[str, ...]  # a requirement, which any one of its words meets
# How the Unicode names begin, of the scripts that put no spaces between words.
UNSPACED = (
    "CJK",
    "IDEOGRAPHIC",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBET",
)
# Not after "Mr", an initial or a number, where a full stop may be no end.
SENTENCE_END = re.compile(
    r"""(?:(?<![A-Z\d])(?<![A-Z][a-z])(?<!Mrs)\.|[!?\u3002\uff01\uff1f\u0964\n])["'\u201d)*]*\s*\Z"""
)


def ends_sentence(text: str) -> bool:
    return bool(SENTENCE_END.search(text, max(0, len(text) - 8)))


def is_sentence(text: str) -> bool:
    return text.lstrip()[:1].isupper() and ends_sentence(text)


def overlap(text: str, following: str) -> int:
    """The length of the longest start of `following`, short of all of it, that ends the text."""
    sizes = range(min(len(text), len(following) - 1), 0, -1)
    return next((size for size in sizes if text.endswith(following[:size])), 0)


def fold(text: str) -> str:
    """The same for texts that differ only in letter case, or in the kind of apostrophe."""
    return unicodedata.normalize("NFC", text.casefold()).replace("\u2019", "'")


@cache
def unspaced(character: str) -> bool:
    return unicodedata.name(character, "").removeprefix("HALFWIDTH ").startswith(UNSPACED)


@cache
def joins(character: str) -> bool:
    """Whether it is part of a word, in a script with spaces: a letter, a mark or a digit."""
    if not character or unspaced(character):
        return False
    return unicodedata.category(character)[0] in "LMN" or character in "_\u200c\u200d"


def stands_clear(edge: str, beyond: str) -> bool:
    """Whether a word ends at its character `edge`. `beyond` reads outwards from there."""
    if unspaced(edge):
        return True
    bridged = beyond[:1] == "'" and joins(beyond[1:2])  # as in "won't"
    decimal = edge.isdigit() and beyond[:1] in ".," and beyond[1:2].isdigit()
    return not (joins(beyond[:1]) or bridged or decimal)


def has_word(text: str, word: str, start: int = 0) -> bool:
    """Whether a folded text has a folded word, whole, from `start` on. "dog's" has "dog"."""
    while (start := text.find(word, start)) >= 0:
        before, after = text[max(0, start - 2) : start], text[start + len(word) :][:4]
        if stands_clear(word[0], before[::-1]) and stands_clear(word[-1], after.removeprefix("'s")):
            return True
        start += 1
    return False


folded_word = lru_cache(2**12)(fold)


@lru_cache(256)
def missing(groups: tuple[Group, ...], before: str, text: str) -> tuple[Group, ...]:
    """The requirements that a text does not meet. It follows the characters `before`."""
    whole, start = fold(before + text), len(fold(before))
    return tuple(g for g in groups if not any(has_word(whole, folded_word(w), start) for w in g))


@lru_cache(2**12)
def starts(word: str) -> tuple[str, ...]:
    return tuple(fold(word[:size]) for size in range(1, len(word)))


def begun(folded: str, word: str) -> int:
    """How many of a word's characters, short of all, a folded text ends with."""
    if not folded.endswith(starts(word)):
        return 0
    return max(size for size, start in enumerate(starts(word), 1) if folded.endswith(start))


def needs_space(text: str, word: str) -> bool:
    """Not at the start, after a space or an opening mark, or in a script without spaces."""
    opened = re.search(r"""(?:\A|[\s(\[\u201c\u2018\u300c]|(?:\A|[\s(\[{:])["'])\Z""", text[-3:])
    return not (opened or unspaced(word[0]))
