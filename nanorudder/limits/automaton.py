"""Following many regular expressions along a growing text, for bans.py.

`re` would search the whole text again for every token, and some patterns take it for ever. So the
patterns become one automaton (Thompson's construction), which reads each character once. `re` still
parses them and tests single characters. Only patterns with a look-around or a back-reference, which
an automaton cannot follow, are searched in the ordinary way, within limits.
"""

import re
import sys
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from console import InputError

if sys.version_info >= (3, 11):
    from re import _compiler as compiler  # type: ignore[attr-defined]
    from re import _parser as parser  # type: ignore[attr-defined]
else:
    import sre_compile as compiler
    import sre_parse as parser

MOST_NODES = 200_000  # about one for each character of the patterns, with counts written out
SEARCHED_CHARACTERS = 10_000  # of prompt and text, for a searched pattern of unbounded length
MOST_TRIES = 10**8  # in one search, by a cautious count: some tenths of a second at worst
MATCHED, START = 0, 1  # two nodes
REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")


class Place(NamedTuple):
    """All that the automaton remembers of a text."""

    nodes: frozenset[int]  # one for each match that has begun
    last: str  # character
    at_join: bool  # the prompt has just ended


def parts(value: Any) -> list[Any]:
    """The outermost sub-patterns in one item of a parsed pattern."""
    if isinstance(value, tuple | list):
        return [part for child in value for part in parts(child)]
    return [value] if isinstance(value, parser.SubPattern) else []


def items(tree: Any) -> list[tuple[str, Any]]:
    inner = [item for _, value in tree for part in parts(value) for item in items(part)]
    return [(str(kind), value) for kind, value in tree] + inner


def tries(tree: Any, then: int, text: str) -> int:
    """The most ways that `re` tries from one start in `text`, if what follows takes `then`."""
    for kind, value in reversed(list(tree)):
        if str(kind) in REPEATS and value[1] > 1:  # the rest is retried for each length of it
            (low, high, body), inside = value, {kind for kind, _ in items(value[2])}
            if inside & {"BRANCH", *REPEATS}:
                return MOST_TRIES + 1
            run = compiler.compile(parser.SubPattern(tree.state, [(kind, (1, high, body))]), re.S)
            runs = [text] if "GROUPREF" in inside else (match[0] for match in run.finditer(text))
            then *= 1 + min(high - low, 1 + max(map(len, runs), default=0))
        elif str(kind) == "GROUPREF":  # it compares for longer in a text that repeats itself
            then += len(text) // len(zlib.compress(ascii(text).encode())) // 3
        elif str(kind).startswith("ASSERT"):  # a look-around is never retried
            then += tries(value[1], 1, text)
        elif parts(value):  # a group, a choice, or a part that may be left out
            skipped = then if str(kind) in REPEATS else 0
            then = skipped + sum(tries(part, then, text) for part in parts(value))
    return then


@lru_cache(256)  # all the candidates for a token ask the same
def refuse_if_slow(pattern: re.Pattern, text: str, longest: int = 0) -> None:
    tree = parser.parse(pattern.pattern, pattern.flags)
    if longest > SEARCHED_CHARACTERS or (len(text) + 1) * tries(tree, 1, text) > MOST_TRIES:
        raise InputError(
            f"--ban: '{pattern.pattern}' could take for ever; with a look-around or a "
            "back-reference, it may have no choice or repeat inside a repeat, and may reach over "
            f"{SEARCHED_CHARACTERS:,} characters, or far fewer with several repeats such as .*"
        )


class Bans:
    def __init__(self, patterns: Iterable[str]) -> None:
        # A node is a test, whether passing it uses up a character, and the nodes that follow.
        self.nodes: list[tuple[re.Pattern | None, bool, list[int]]] = [(None, False, [])]
        self.node([])
        self.searched: list[tuple[re.Pattern, int]] = []  # each with the length it can depend on
        self.step = lru_cache(2**16)(self.follow)
        for pattern in patterns:
            try:
                self.include(re.compile(pattern))
            except (re.error, RecursionError, OverflowError) as error:
                raise InputError(f"--ban: '{pattern}' is no regular expression: {error}") from None

    def include(self, pattern: re.Pattern) -> None:
        tree = parser.parse(pattern.pattern, pattern.flags)
        plain = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "BRANCH", "SUBPATTERN", *REPEATS[:2])
        if all(kind in plain for kind, _ in items(tree)):
            self.nodes[START][2].append(self.build(tree, MATCHED, pattern.flags))
        else:
            refuse_if_slow(pattern, "")
            widths = [part.getwidth()[1] for part in parts([tree, items(tree)])]
            self.searched.append((pattern, sum(widths) + 1))
        if pattern.search(""):
            raise InputError(f"--ban: '{pattern.pattern}' matches the empty text")

    def node(self, following: list[int], test: re.Pattern | None = None, uses: bool = False) -> int:
        if len(self.nodes) > MOST_NODES:
            raise InputError(f"--ban: the patterns are too long; the limit is {MOST_NODES:,} parts")
        self.nodes.append((test, uses, following))
        return len(self.nodes) - 1

    def build(self, tree: Any, then: int, flags: int) -> int:
        """The node from which a match of `tree` leads on to the node `then`."""
        for kind, value in reversed(list(tree)):
            if str(kind) == "BRANCH":
                then = self.node([self.build(choice, then, flags) for choice in value[1]])
            elif str(kind) == "SUBPATTERN":
                then = self.build(value[3], then, compiler._combine_flags(flags, *value[1:3]))
            elif str(kind) in REPEATS:
                (low, high, body), end = value, then
                if high == parser.MAXREPEAT:
                    then = self.node([end])
                    self.nodes[then][2].append(self.build(body, then, flags))
                for _ in range(0 if high == parser.MAXREPEAT else high - low):
                    then = self.node([self.build(body, then, flags), end])
                for _ in range(low):
                    then = self.node([self.build(body, then, flags)])
            else:
                test = compiler.compile(parser.SubPattern(parser.State(), [(kind, value)]), flags)
                then = self.node([then], test, uses=str(kind) != "AT")
        return then

    def follow(self, nodes: frozenset[int], last: str, next_: str) -> tuple[frozenset[int], bool]:
        """The nodes after the next character ("" at the end), and whether a match ends here."""
        waiting, reached, after = list(nodes), set(nodes), set()
        while waiting:
            test, uses, following = self.nodes[waiting.pop()]
            if test is None or test.match(last + next_, len(last)):
                if uses:
                    after.update(following)
                else:
                    waiting += [node for node in following if node not in reached]
                    reached.update(following)
        return frozenset(after), MATCHED in reached

    def read(self, place: Place, characters: Iterable[str]) -> tuple[Place, bool]:
        """The place after some characters, and whether a match has ended among them."""
        (nodes, last, at_join), matched, start = place, False, frozenset([START])
        for character in characters:
            going_on, ended = self.step(nodes, last, character)
            begun, empty = self.step(start, last, character)
            nodes, ended = going_on | begun, ended or empty
            if at_join:  # the prompt may say what it likes, and the text also counts on its own
                alone, ended = self.step(start, "", character)
                nodes |= alone
            last, at_join, matched = character, False, matched or ended
        return Place(nodes, last, at_join), matched

    def begin(self, prompt: str, tokens: int) -> Place:
        for pattern, reach in self.searched:
            refuse_if_slow(pattern, prompt[-reach:], min(reach, len(prompt) + 4 * tokens))
        return self.read(Place(frozenset(), "", False), prompt)[0]._replace(at_join=True)

    def too_slow(self, text: str) -> str:
        """Why a search of this text, with its prompt, could take for ever; or nothing."""
        try:
            for pattern, reach in self.searched:
                refuse_if_slow(pattern, text[-reach:])
        except InputError as error:
            return str(error)
        return ""

    def after(self, place: Place, prompt: str, text: str, piece: str) -> Place | None:
        """The place after one more piece of text, or None if that breaks a ban."""
        place, matched = self.read(place, piece)
        if matched or self.read(place, [""])[1]:
            return None
        for pattern, reach in self.searched:
            if found(pattern, prompt[-2 * reach :], (text + piece), reach + len(piece)):
                return None
        return place


def found(pattern: re.Pattern, prompt: str, text: str, reach: int) -> bool:
    """Whether a match that starts in the last `reach` characters ends inside the text."""
    whole = prompt + text
    first = max(0, len(whole) - reach)
    if pattern.search(text, max(0, len(text) - reach)):
        return True
    if not (text and pattern.search(whole, first)):
        return False
    # That match may lie in the prompt and hide a longer one, so ask for one that ends later.
    tree = parser.parse(pattern.pattern, pattern.flags)
    tree.data += parser.parse(rf"(?![\s\S]{{{len(text)}}})").data
    return bool(compiler.compile(tree, pattern.flags).search(whole, first))
