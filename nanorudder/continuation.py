"""One text as it is written: its decoding, its stop strings, and the limits that it has to keep.

Requirements are met by always holding a completion: some tokens that would finish the text with
every missing word and the ending, within the tokens left, and with no ban broken. A token is
allowed only if a completion exists after it. When the room runs out, only the completion is left.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from nanorudder.bans import Bans
from nanorudder.bpe import Tokenizer
from nanorudder.text import InputError

HALF = "\ufffd"  # what part of a character decodes to
MOST_WAITING = 8  # tokens that may wait for the rest of a character
SEPARATORS = (" ", ", ", "\n")  # between a completion's words; a ban may rule some out
ENDING_TOKENS = 3  # an ending closes the text once no more than this many tokens are left

compiled = lru_cache(4)(Bans)


@lru_cache(2**14)
def fragment(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokens for the middle of a text. Some tokenizers put a space before a text's first word."""
    lead, tokens = tokenizer.encode("\0"), tokenizer.encode("\0" + text)
    return tokens[len(lead) :] if tokens[: len(lead)] == lead else tokenizer.encode(text)


def overlap(text: str, following: str) -> int:
    """The length of the longest start of `following`, short of all of it, that ends the text."""
    sizes = range(min(len(text), len(following) - 1), 0, -1)
    return next((size for size in sizes if text.endswith(following[:size])), 0)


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
    require: tuple[str, ...] = ()
    end_with: str = ""
    room: int = 10**6  # tokens left
    answer: bool = False  # the text answers the prompt, and does not continue it
    energy: dict[str, float] = field(default_factory=dict)  # the finished text's terms
    guarded: dict[str, float] = field(default_factory=dict)  # how strongly each guardrail acted
    closeness: list[float] = field(default_factory=list, repr=False)  # to each cost, on average
    opening: list[int] = field(default_factory=list, repr=False)  # what the model reads first
    system: str | None = None
    seed: int = 0
    least: int = 0  # tokens before the text may end
    heal: bool = False  # the prompt's last token has still to be checked
    healed: str = ""  # the end of the prompt, which the first token has to write again

    def __post_init__(self) -> None:
        self.before = "" if self.answer else self.prompt
        self.lead = self.tokenizer.encode("a")  # some tokenizers drop a text's first space
        self.skip = len(self.tokenizer.decode(self.lead))
        self.waiting: list[int] = []  # tokens of an unfinished character,
        self.shown = 0  # and how much of their text is in `text` or in the prompt already
        self.automaton = compiled(self.bans) if self.bans else None
        self.join = self.place = self.automaton and self.automaton.begin(self.before, self.room)
        self.completion: list[int] = []

    def copy(self) -> "Continuation":
        twin = copy.copy(self)
        twin.token_ids, twin.steps = list(self.token_ids), list(self.steps)
        return twin

    def after_hint(self, hint: list[int], most: int) -> list[int]:
        """The opening for a reader of the hint: the hint, and the prompt's last `most` tokens."""
        if hint and self.answer:
            told = "\n\n".join(filter(None, (self.system, self.tokenizer.decode(hint))))
            return self.tokenizer.chat(self.prompt, told)
        return hint and hint + self.tokenizer.encode(" " * bool(self.prompt) + self.prompt)[-most:]

    def after(self, token: int) -> "Continuation | None":
        """A throwaway copy whose text has one more token, or None if that breaks a ban."""
        later = copy.copy(self)
        later.room, later.done, later.healed = self.room - 1, token in self.tokenizer.ends, ""
        if later.done:
            return later
        tokens = [*self.waiting, token]
        lead = self.lead if self.before or len(self.text) > self.shown else []
        decoded = self.tokenizer.decode(lead + tokens)[self.skip if lead else 0 :]
        whole = decoded.rstrip(HALF)
        piece, text, place = whole[self.shown :], self.text, self.place
        unfinished = whole != decoded and len(tokens) < MOST_WAITING
        later.waiting, later.shown = (tokens, len(whole)) if unfinished else ([], 0)
        later.text = text + piece
        found = [later.text.find(stop, max(0, len(text) - len(stop))) for stop in self.stops]
        if ends := [index for index in found if index >= 0]:
            later.text, later.done = later.text[: min(ends)], True
            piece, text, place = later.text, "", self.join  # it may end earlier than it did
        if self.automaton and place and piece:
            later.place = self.automaton.after(place, self.before, text, piece)
            return later if later.place else None
        return later

    def allows(self, token: int) -> bool:
        """No ban matches any prefix of the text, and the requirements can still be met."""
        if not (self.bans or self.requires):
            return True
        later = self.after(token)
        return later is not None and (
            [token] == self.completion[:1] or later.complete() is not None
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
        closing = self.end_with and self.room <= ENDING_TOKENS and self.satisfied
        self.done = bool(self.done or closing or self.room <= 0)

    def settled(self) -> str:
        """The part of the text that no later token can take back, which is safe to stream."""
        held = max((overlap(self.text, stop) for stop in self.stops), default=0)
        return self.text if self.done else self.text[: len(self.text) - held]

    # -----------------------------------------------------------------------------------------
    # Requirements.

    @property
    def requires(self) -> bool:
        return bool(self.require or self.end_with)

    @property
    def satisfied(self) -> bool:
        return not self.missing() and self.text.endswith(self.end_with)

    def missing(self, further: str = "") -> list[str]:
        """The required words that are not in the text, as whole words in any letter case."""
        join = self.before[-1:]
        text = join + self.text + further
        patterns = {w: re.compile(rf"(?<!\w){re.escape(w)}(?!\w)", re.I) for w in self.require}
        return [word for word, pattern in patterns.items() if not pattern.search(text, len(join))]

    def ways_to_finish(self, gap: str) -> Iterator[str]:
        """Each goes on with a word or an ending that the text has begun, or starts afresh."""
        end = (gap if self.end_with[:1].isalnum() else "") + self.end_with
        words = [gap + word for word in self.missing(" " + end)]
        for i, word in enumerate(words):
            if begun := overlap(self.text[-len(word) :].lower(), word.lower()):
                yield word[begun:] + "".join(words[:i] + words[i + 1 :]) + end
        if not words and (begun := overlap(self.text, end)):
            yield end[begun:]
        if not (self.before + self.text)[-1:].strip():  # at the start, or after a space
            yield ("".join(words) + end).removeprefix(gap)
        yield "".join(words) + end
        yield "".join(words) + gap + self.end_with  # an ending such as "_" would join the last word

    def complete(self) -> list[int] | None:
        """The first completion found that fits, or None."""
        if not self.requires or self.satisfied:
            return []
        for gap in () if self.done else SEPARATORS:
            for way in self.ways_to_finish(gap):
                tokens = fragment(self.tokenizer, way)
                if len(tokens) <= self.room and self.finished_by(tokens):
                    return tokens
        return None

    def finished_by(self, tokens: list[int]) -> bool:
        text: Continuation | None = self
        for token in tokens:
            text = text.after(token) if text and not text.done else None
        return text is not None and text.satisfied

    def reserve(self) -> None:
        """Find the first completion, or say why there is none."""
        if (completion := self.complete()) is not None:
            self.completion = completion
            return
        roomy = copy.copy(self)
        roomy.room = 10**6
        if (completion := roomy.complete()) is not None:
            raise InputError(
                f"the requirements need {len(completion)} tokens; --tokens is {self.room}"
            )
        for word, ending in [*((word, "") for word in self.require), ("", self.end_with)]:
            roomy.require, roomy.end_with = (word,) if word else (), ending
            if roomy.complete() is None:
                cause = (
                    "a --stop" if any(s in f" {word}{ending}" for s in self.stops) else "a --ban"
                )
                cause = cause if self.stops or self.bans else "the model's tokenizer"
                raise InputError(f"{word or ending!r} is required, and {cause} rules it out")
        raise InputError("a --ban or a --stop rules out the requirements when they stand together")

    def wanted(self) -> Iterator[tuple[int, bool]]:
        """The tokens that would lead on to a requirement, and whether each continues one."""
        if self.done or not self.completion:
            return
        words = [" " + word for word in self.missing(" " + self.end_with)]
        if not words and self.room - len(self.completion) <= ENDING_TOKENS:
            yield self.completion[0], overlap(self.text.rstrip(), self.end_with) > 0
        # Straight after one required word, a pull towards the next would write a list.
        last = re.findall(r"\w+", self.text[-40:].lower())[-1:]
        resting = any([word.lower()] == last for word in self.require)
        for word in words:
            begun = overlap(self.text[-len(word) :].lower(), word.lower())
            tokens = fragment(self.tokenizer, word)
            if begun and self.token_ids[-1] in tokens[:-1]:
                yield fragment(self.tokenizer, word[begun:])[0], True
            elif not resting:
                yield tokens[0], False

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
        }
