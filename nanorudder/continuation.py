"""One text as it is written: its decoding, its stop strings, and the limits that it has to keep."""

import codecs
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from nanorudder import words
from nanorudder.bans import Bans
from nanorudder.bpe import Message, Tokenizer, fragment
from nanorudder.patterns import Matcher
from nanorudder.requirements import GAPS, TIGHT_GAPS, Requirements, overlap
from nanorudder.text import InputError

HALF = "\ufffd"  # what part of a character decodes to
MOST_WAITING = 8  # tokens that may wait for the rest of a character
ENDING_TOKENS = 3  # an ending closes the text once no more than this many tokens are left,
LAST_PART = 0.3  # or this share of them, if it is a sentence
FINISH = 3  # the urgency of finishing a word, or of an ending that has found its place
RING = 0.3  # the `guarded` figure above which a guardrail has rung

compiled = lru_cache(4)(Bans)


def rest_of(word: list[int], written: list[int]) -> list[int]:
    """The tokens that a word still lacks, if those written end with its first ones."""
    sizes = range(len(word) - 1, 0, -1) if written and written[-1] in word else ()
    return next((word[size:] for size in sizes if written[-size:] == word[:size]), [])


def could_become(spelled: bytes, wanted: str) -> list[str]:
    """Some of the characters that the last bytes can still become, and all that are `wanted`."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(spelled)
    if not (start := decoder.getstate()[0]):
        return [HALF]
    left = 2 + (start[0] >= 0xE0) + (start[0] >= 0xF0) - len(start)
    found = [start + bytes([byte]) + b"\x80" * (left - 1) for byte in range(0x80, 0xC0)]
    found += [spelling for c in wanted if (spelling := c.encode()).startswith(start)]
    return [character for each in found if (character := each.decode(errors="ignore"))]


@dataclass
class Continuation:
    """What was written after one prompt, and what the planner thought on the way."""

    prompt: str
    tokenizer: Tokenizer = field(repr=False)
    stops: tuple[str, ...] = ()
    bans: tuple[str, ...] = ()
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list, repr=False)
    seconds: float = 0.0
    done: bool = False
    finish_reason: str = "length"
    require: tuple[words.Group, ...] = ()
    end_with: str = ""
    matcher: Matcher | None = field(default=None, repr=False)
    room: int = 10**6  # tokens left
    min_tokens: int = 0
    ignore_eos: bool = False
    otherwise: str | None = None
    messages: list[Message] = field(default_factory=list, repr=False)  # if it is an answer
    opening: list[int] = field(default_factory=list, repr=False)  # what the model reads first
    seed: int = 0
    heal: bool = False  # the prompt's last token has still to be checked
    energy: dict[str, float] = field(default_factory=dict)  # the finished text's terms
    guarded: dict[str, float] = field(default_factory=dict)  # how near each guardrail came
    closeness: list[float] = field(default_factory=list, repr=False)  # to each cost, on average
    judged: dict[tuple, float] = field(default_factory=dict, repr=False)  # by the costs on text

    def __post_init__(self) -> None:
        self.answer = bool(self.messages)
        self.before = self.prompt  # the text that this one continues
        if self.answer:
            self.before = self.messages[-1]["content"] * (self.messages[-1]["role"] == "assistant")
        self.budget = self.room
        self.lead = self.tokenizer.encode("a")  # some tokenizers drop a text's first space
        self.skip = len(self.tokenizer.decode(self.lead))
        self.waiting: list[int] = []  # tokens of an unfinished character,
        self.shown = 0  # and how much of their text is in `text` or in the prompt already
        self.healed = ""  # the end of the prompt, which the first token has to write again
        self.automaton = compiled(self.bans) if self.bans else None
        self.join = self.place = self.automaton and self.automaton.begin(self.before, self.room)
        self.needs = Requirements(self.require, self.end_with, self.before[-2:])
        self.completion: list[int] = []
        # Alarms.
        self.start: Continuation | None = None  # at its sentence's start, while it may go back
        self.alarm = self.given_up = ""  # what has just rung, and the text that it cost
        self.danger = 0  # the length at which the last one rang
        self.paused = False  # by an alarm, or at the end of the way round one

    def copy(self) -> "Continuation":
        twin = copy.copy(self)
        twin.token_ids, twin.steps = list(self.token_ids), list(self.steps)
        return twin

    @property
    def written(self) -> int:
        return self.budget - self.room

    @property
    def may_end(self) -> bool:
        """By an end token. An answer is never empty."""
        least = max(self.min_tokens, self.answer and not self.before)
        return self.written >= least and not self.ignore_eos

    def after(self, token: int) -> "Continuation | None":
        """A throwaway copy with one more token, or None if that breaks a ban or the pattern."""
        later = copy.copy(self)
        later.room, later.done, later.healed = self.room - 1, token in self.tokenizer.ends, ""
        if later.done:
            return later
        if self.matcher and not (matcher := self.matcher.after(token)):
            return None
        tokens, later.matcher = [*self.waiting, token], self.matcher and matcher
        lead = self.lead if self.before or len(self.text) > self.shown else []
        decoded = self.tokenizer.decode(lead + tokens)[self.skip if lead else 0 :]
        whole = decoded.rstrip(HALF)
        piece, text, place = whole[self.shown :], self.text, self.place
        unfinished = whole != decoded and len(tokens) < MOST_WAITING
        later.waiting, later.shown = (tokens, len(whole)) if unfinished else ([], 0)
        later.text = text + piece
        stops = self.stops if self.written >= self.min_tokens else ()
        found = [later.text.find(stop, max(0, len(text) - len(stop) + 1)) for stop in stops]
        if ends := [index for index in found if index >= 0]:
            later.text, later.done = later.text[: min(ends)], True
            piece, text, place = later.text, "", self.join  # it may end earlier than it did
        if self.automaton and place and piece:
            later.place = self.automaton.after(place, self.before, text, piece)
        return None if self.automaton and not (later.place and later.can_go_on()) else later

    def can_go_on(self) -> bool:
        """False in the middle of a character, if the bans forbid whatever it could become."""
        if not (self.waiting and self.automaton and self.place):
            return True
        wanted = f"{self.require}{self.end_with}{self.bans}"
        options = could_become(b"".join(map(self.tokenizer.spelling, self.waiting)), wanted)
        return any(self.automaton.after(self.place, self.before, self.text, c) for c in options)

    def allows(self, token: int) -> bool:
        """No ban matches any prefix of the text, and the requirements can still be met."""
        if not (self.bans or self.requires):
            return True
        later = self.after(token)
        if later is None or [token] == self.completion[:1]:
            return later is not None
        return (self.matcher and not self.completion and not self.satisfied) or (
            later.complete() is not None
        )

    def add(self, token: int, step: dict[str, Any]) -> None:
        later = self.after(token)
        assert later is not None, "a banned token was chosen"
        known = [self.completion[1:]] if [token] == self.completion[:1] else []
        options = [tokens for tokens in (later.complete(), *known) if tokens is not None]
        later.completion = min(options, key=len, default=[])
        vars(self).update(vars(later))
        if token not in self.tokenizer.ends:
            self.token_ids.append(token)
            self.steps.append(step)
        closes = self.end_with and self.room <= self.last_part and self.written >= self.min_tokens
        if self.done or (closes and self.satisfied) or (self.matcher and self.matcher.stopped):
            self.done, self.finish_reason = True, "stop"
        self.done = self.done or self.room <= 0

    def retype(self, piece: str, first: list[int]) -> bool:
        """Have the text begin with one of `first`, which begin with the prompt's last `piece`.

        False, with nothing changed, if the limits allow none of them.
        """
        later = copy.copy(self)
        later.healed, later.shown, later.completion = piece, len(piece), []
        if self.matcher:
            later.matcher = Matcher.begin(self.tokenizer, self.matcher.body, piece)
        for token in first:
            if (then := later.after(token)) and (rest := then.complete()) is not None:
                vars(self).update(vars(later), completion=[token, *rest] * self.requires)
                return True
        return False

    def settled(self) -> str:
        """The part of the text that no later token can take back, which is safe to stream."""
        if self.done or self.otherwise is not None:
            return self.text * self.done
        if self.start:
            return self.start.settled()
        held = max((overlap(self.text, stop) for stop in self.stops), default=0)
        return self.text[: len(self.text) - held]

    # -----------------------------------------------------------------------------------------
    # Alarms.

    @property
    def rang(self) -> list[str]:
        return [name for name, level in self.guarded.items() if level > RING]

    @property
    def running(self) -> bool:
        return not (self.done or self.paused)

    def hear(self, figures: dict[str, float]) -> None:
        self.guarded = self.guarded | {
            k: max(x, self.guarded.get(k, 0.0)) for k, x in figures.items()
        }

    def ring(self, alarm: str) -> None:
        assert self.start is not None
        self.alarm, self.done, self.paused = alarm, False, True
        self.given_up = self.text[len(self.start.text) :]

    def give_up(self) -> None:
        self.given_up, self.text, self.token_ids, self.steps = (
            self.text,
            self.otherwise or "",
            [],
            [],
        )
        self.done, self.finish_reason = True, "content_filter"

    def mark(self) -> None:
        """An alarm will go back no further than here."""
        self.start = None
        self.start = self.copy()

    def back_up(self) -> None:
        assert self.start is not None
        kept = {"seconds": self.seconds, "guarded": self.guarded, "danger": self.written + 1}
        vars(self).update(vars(self.start), **kept)

    # -----------------------------------------------------------------------------------------
    # Requirements and patterns.

    @property
    def requires(self) -> bool:
        return bool(self.require or self.end_with or self.matcher)

    @property
    def satisfied(self) -> bool:
        if self.matcher:
            return self.matcher.accepts(self.text) if self.done else self.matcher.accepting
        return self.needs.met(self.text)

    @property
    def last_part(self) -> int:
        """The tokens left, from which the ending is offered."""
        return max(ENDING_TOKENS, int(LAST_PART * self.budget) * words.is_sentence(self.end_with))

    @property
    def lateness(self) -> float:
        """Passes 1 in the last part of the room for words, so that none is left until the end."""
        spare = self.room - len(self.completion) - self.last_part * bool(self.end_with)
        return min(FINISH, (LAST_PART * self.budget / max(1, spare)) ** 2)

    @property
    def owed(self) -> float:
        return len(self.completion) * max(1, self.lateness)

    def complete(self) -> list[int] | None:
        """The first completion found that fits, or None."""
        if not self.requires or self.satisfied:
            return []
        if self.done:
            return None
        spare = self.matcher and 0 < len(self.completion) <= self.room - ENDING_TOKENS
        if spare and self.finished_by(self.completion):  # as in a string; finding one is slow
            return self.completion
        ways = (
            self.matcher.way_to_finish() if self.matcher else self.needs.ways_to_finish(self.text)
        )
        found = (fragment(self.tokenizer, way) for way in ways)
        return next((x for x in found if len(x) <= self.room and self.finished_by(x)), None)

    def finished_by(self, tokens: list[int]) -> bool:
        if self.before and not (
            self.bans or self.stops or self.matcher or self.shown or self.waiting
        ):
            return self.needs.met(
                self.text + self.tokenizer.decode(self.lead + tokens)[self.skip :]
            )
        text: Continuation | None = self
        for token in tokens:
            text = text.after(token) if text and not text.done else None
        return text is not None and text.satisfied

    def reserve(self) -> None:
        """Find the first completion, or say why there is none."""
        roomy = copy.copy(self)
        roomy.room = roomy.budget = 10**6

        def possible(groups: tuple[words.Group, ...], ending: str = "") -> bool:
            roomy.needs = Requirements(groups, ending, self.needs.before)
            return roomy.complete() is not None

        cause = "a --stop or a --ban" if self.stops and self.bans else "a --stop" * bool(self.stops)
        cause = cause or ("a --ban" if self.bans else "the model's tokenizer")
        spellings = {}
        for group in self.needs.groups:  # a ban may leave only another letter case
            cases = [case for w in group for case in (w, w.lower(), w.capitalize(), w.upper())]
            same = [case for case in cases if not words.missing((group,), "", case)]
            spellings[group] = [case for case in dict.fromkeys(same) if possible(((case,),))]
            if not spellings[group]:
                raise InputError(f"{group[0]!r} is required, and {cause} rules it out")
        if self.end_with and not possible((), self.end_with):
            raise InputError(f"{self.end_with!r} is required, and {cause} rules it out")
        orders = (lambda word: 0, lambda word: len(fragment(self.tokenizer, " " + word)))
        for gaps, order in itertools.product((GAPS, TIGHT_GAPS), orders):
            spelled = {group: min(found, key=order) for group, found in spellings.items()}
            self.needs = roomy.needs = replace(self.needs, spelled=spelled, gaps=gaps)
            if (completion := self.complete()) is not None or self.matcher:
                self.completion = completion or []
                return
        if (completion := roomy.complete()) is None:
            raise InputError(f"{cause} rules out the requirements when they stand together")
        raise InputError(f"the requirements need {len(completion)} tokens; --tokens is {self.room}")

    def wanted(self, spacing: int) -> Iterator[tuple[int, float]]:
        """The tokens that would lead on to a requirement, each with its urgency.

        That is 1 when `spacing` tokens are left for each missing word, and more late in the text.
        """
        if self.done or not self.completion:
            return
        spare, whole = max(1, self.room - len(self.completion)), self.before + self.text
        if self.matcher:
            if not self.tokenizer.decode(self.completion[:1]).strip().isalnum():  # or it only fills
                yield self.completion[0], min(1, len(self.completion) / spare)
            return
        groups, tail = self.needs.to_write(self.text), words.fold(whole[-60:])
        if not groups and spare <= self.last_part:
            begun = len(self.completion) < len(
                fragment(self.tokenizer, " " + self.end_with.lstrip())
            )
            if not words.is_sentence(self.end_with):
                yield self.completion[0], FINISH if begun else 1
            elif begun or words.ends_sentence(whole.removesuffix("\n")):  # a line may be wrapped
                yield self.completion[0], FINISH
        # Straight after one required word, a pull towards the next would write a list.
        last = tail.rstrip(" ,.")
        resting = any(last.endswith(" " + words.folded_word(g[0])) for g in self.require)
        urgency = max(self.lateness, min(1, spacing * len(groups) / spare))
        for word in (word for group in groups for word in group):
            spaced, bare = fragment(self.tokenizer, " " + word), fragment(self.tokenizer, word)
            # Without its space, a word's first token may just as well be the end of another word.
            alone = self.waiting or not words.needs_space(
                whole[: -words.begun(tail, word) or None], word
            )
            if rest := rest_of(spaced, self.token_ids) or (alone and rest_of(bare, self.token_ids)):
                yield rest[0], FINISH
            elif not resting:
                yield (spaced if words.needs_space(whole.rstrip("\n"), word) else bare)[0], urgency

    # -----------------------------------------------------------------------------------------
    # The record.

    def mean(self, figure: str) -> float:
        return sum(step[figure] for step in self.steps) / max(1, len(self.steps))

    def record(self) -> dict[str, Any]:
        """One line of `plan.py --json`."""
        return {
            "prompt": self.prompt,
            "text": self.text,
            "token_ids": self.token_ids,
            "seconds": self.seconds,
            "planned_fraction": self.mean("planned"),
            "surprise": self.mean("surprise"),
            "predicted_energy": self.mean("predicted_energy"),
            "satisfied": self.satisfied,
            "energy": self.energy,
            "guarded": self.guarded,
            "finish_reason": self.finish_reason,
        }
