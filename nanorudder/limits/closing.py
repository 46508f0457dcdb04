"""Closing a pattern by force, when the room has run out before the text matches.

The text gives up as few of its last tokens as it can, and a short way to a match takes their place.
That gives a valid text, whose last values are made up.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nanorudder.limits import grammars
from nanorudder.limits.automaton import REPEATS, compiler, parser
from nanorudder.limits.grammars import Grammar, uninterrupted
from nanorudder.limits.layer import Layer, after_all, find
from nanorudder.limits.patterns import CLOSING, Pattern
from nanorudder.limits.spelling import spelled

# In the order tried. 1 comes before 0, since no year is 0000. Times, emails and URIs need the rest.
CLOSERS = '"a}],.\n 10AbZ@SD:'
FILLER = 8  # characters at a time, where nothing is wanted but length
MOST_MOVES = 200
MOST_IDLE = 32  # moves that only add length


def example_of(tree: Any) -> str:
    """A short text that matches a pattern which `re` has parsed."""
    text = ""
    for kind, value in tree:
        if str(kind) == "LITERAL":
            text += chr(value)
        elif str(kind) == "BRANCH":
            text += min(map(example_of, value[1]), key=len)
        elif str(kind) == "SUBPATTERN":
            text += example_of(value[3])
        elif str(kind) in REPEATS:
            text += example_of(value[2]) * min(value[0], CLOSING)
        elif str(kind) != "AT":  # a class of characters
            members = value if isinstance(value, list) else []
            named = [chr(x) for k, x in members if str(k) == "LITERAL"]
            named += [chr(x[0]) for k, x in members if str(k) == "RANGE"]
            test = compiler.compile(parser.SubPattern(parser.State(), [(kind, value)]))
            text += next(filter(test.match, ["a", "1", " ", *named]), "")
    return text


def moves_of(grammar: Grammar) -> tuple[list[bytes], list[bytes]]:
    """Single steps that may bring a text nearer to a match, and endings that may finish one."""
    regexes = [grammar.regex, *grammars.values_under(grammar.schema, ("pattern",))]
    examples = []
    for regex in regexes:
        with suppress(re.error, TypeError, OverflowError):  # `re` lacks some of the dialect
            examples.append(example_of(parser.parse(regex)) + ('"' if grammar.schema else ""))
    steps = [*CLOSERS, *list(dict.fromkeys("".join(examples)))[:24], *examples]
    endings = [each[-size:] for each in examples for size in range(1, min(len(each), CLOSING) + 1)]
    return [step.encode() for step in dict.fromkeys(steps) if step], [*map(str.encode, endings)]


@uninterrupted()
def way_to_finish(pattern: Pattern, careful: bool = True) -> bytes | None:
    """A short text that completes the match. A `careful` one avoids bans and stop strings.

    The best move is one that matches. The next best leads where the way has not been, as told by
    the tokens that are allowed there. The worst leaves it where it is.
    """
    tokenizer = spelled(pattern).tokenizer
    tokenize = grammars.vocabulary(tokenizer).tokenize_bytes
    usual, endings = moves_of(pattern.grammar)
    state, way = pattern.state.deep_copy(), b""

    def valid(moves: list[bytes]) -> Iterator[tuple[bytes, Any]]:
        for move in moves:
            tokens = tokenize(move)
            if state.validate_tokens(tokens) < len(tokens):
                continue
            if not (careful and pattern.objection((way + move).decode(errors="ignore"))):
                later = state.deep_copy()
                later.consume_tokens(tokens)
                yield move, later

    def allowed() -> list[bytes]:
        pairs = zip(grammars.spellings(tokenizer), state.compute_logit_bias(), strict=False)
        return sorted((spelling for spelling, bias in pairs if bias and spelling), key=len)

    seen: list[bytes] = []
    idle = 0
    while not state.is_accepting():
        forced = state.compute_ff_bytes()
        options = list(valid([forced] if forced else usual)) or list(valid(allowed()[:8]))
        if not options or state.is_error() or len(seen) > MOST_MOVES or idle > MOST_IDLE:
            return None
        seen.append(state.compute_bitmask())
        matching = [each for each in (*options, *valid(endings)) if each[1].is_accepting()]
        ranks = {0: matching[0]} if matching else {}
        for option in options:
            if 0 not in ranks:
                mask = option[1].compute_bitmask()
                ranks.setdefault((mask in seen) + (mask == seen[-1]), option)
        move, later = ranks[min(ranks)]
        if min(ranks) == 2:
            if not idle:  # the way on may be a class of characters that it does not spell out
                usual += [spelling for spelling in allowed() if not spelling.isascii()][:2]
            idle += 1
            move, later = next(valid([move * FILLER, move]))
        state, way = later, way + move
    return way


def closing(start: Layer, tokens: list[int]) -> tuple[int, tuple[int, ...]] | None:
    """How many of a text's tokens to keep, and the tokens that then close it."""
    limits = [start]
    for token in tokens:
        later = limits[-1].after(token)
        if later is None:  # llguidance has failed, and the states of one pattern fail together
            return None
        limits.append(later)
    last = find(limits[-1], Pattern)
    if last and last.matches:  # the model finished it, so its values stay, even a wrong date
        return None
    earliest = min(len(tokens), max(0, start.room - CLOSING))
    kept = len(tokens)
    while True:
        limit, text = limits[kept], spelled(limits[kept])
        pattern = find(limit, Pattern)
        assert pattern is not None
        way = way_to_finish(pattern)
        back = kept  # if no way is found here, there is one more try: as early as can be
        if way is not None:
            healed = "" if kept else text.before[len(text.before) - text.shown :]
            ending = grammars.vocabulary(text.tokenizer).tokenize_bytes(healed.encode() + way)
            closed = after_all(limit, ending)
            if closed and closed.satisfied:
                return kept, tuple(ending)
            back = max(1, (len(ending) - limit.room) // 2)  # each token back may shorten the way
        if kept == earliest:
            return None
        kept = max(earliest, kept - back)


def why_unmatched(start: Layer, end: Layer) -> str:
    """The true reason for which a text does not match."""
    first, last = find(start, Pattern), find(end, Pattern)
    assert first is not None and last is not None
    if last.state.is_error():
        return f"llguidance gave up: {grammars.reason(last.state.get_error())}"
    if last.matches:
        return last.grammar.fault(last.text)
    for pattern in (last, first):
        way = way_to_finish(pattern, careful=False)
        if way is None:
            break
        objection = pattern.objection(way.decode(errors="ignore"))
        if objection and way_to_finish(pattern) is None:
            return f"{objection} rules out a match" + (
                "" if pattern is first else " after this text"
            )
    if way is None:
        return "the model did not finish a match in its --tokens, and none could be forced"
    return "the tokens ran out; try more --tokens"
