"""Exact bans: no prefix of a text may match a regular expression, alone or across its prompt.

`re` would search the whole text again for every token, and some patterns take it for ever. So the
patterns become one automaton (Thompson's construction), which reads each character once. `re` still
parses them and tests single characters. Only patterns with a look-around or a back-reference, which
an automaton cannot follow, are searched in the ordinary way, within limits.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from nanorudder.text import InputError

if sys.version_info >= (3, 11):
    from re import _compiler as compiler  # type: ignore[attr-defined]
    from re import _parser as parser  # type: ignore[attr-defined]
else:
    import sre_compile as compiler
    import sre_parse as parser

MOST_NODES = 200_000  # about one for each character of the patterns, with counts written out
SEARCHED_CHARACTERS = 10_000  # of prompt and text, for a searched pattern of unbounded length
MATCHED, START = 0, 1  # two nodes
REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")


class Place(NamedTuple):
    """All that the automaton remembers of a text."""

    nodes: frozenset[int]  # one for each match that has begun
    last: str  # character
    at_join: bool  # the prompt has just ended


def parts(tree: Any) -> Iterator[Any]:
    """Every sub-pattern of a parsed pattern, itself included."""
    if isinstance(tree, parser.SubPattern):
        yield tree
    for child in tree if isinstance(tree, parser.SubPattern | tuple | list) else ():
        yield from parts(child)


def items(tree: Any) -> list[tuple[str, Any]]:
    return [(str(kind), value) for part in parts(tree) for kind, value in part]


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
            # A choice inside a repeat, or many repeats, can be retried in ever more ways.
            loops = [value for kind, value in items(tree) if kind in REPEATS and value[1] > 1]
            inside = [kind for *_, body in loops for kind, _ in items(body)]
            if sum(high - low > 8 for low, high, _ in loops) > 3 or {"BRANCH", *REPEATS} & {
                *inside
            }:
                raise InputError(
                    f"--ban: '{pattern.pattern}' could take for ever; with a look-around or a "
                    "back-reference, it may have three repeats, and no choice or repeat in them"
                )
            self.searched.append((pattern, sum(part.getwidth()[1] for part in parts(tree)) + 1))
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
            if min(reach, len(prompt) + 4 * tokens) > SEARCHED_CHARACTERS:
                raise InputError(
                    f"--ban: '{pattern.pattern}' has a look-around or a back-reference and no "
                    f"longest match, so the prompt and text may have {SEARCHED_CHARACTERS:,} "
                    "characters, at 4 a token"
                )
        prompt_read, _ = self.read(Place(frozenset(), "", False), prompt)
        return prompt_read._replace(at_join=True)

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
