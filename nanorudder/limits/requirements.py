"""Required words and a required ending, which are met by always holding a completion.

A completion is some tokens that would finish the text with every missing word and the ending,
within the tokens left, and with no ban broken. A token is allowed only if a completion exists after
it. When the room runs out, only the completion is left. Long before that, the missing words are
wanted: they get a bonus that grows as the room shrinks. A chat model is told of the words, and so
brings them in by itself. It is hurried only when it is late, or it would recite them as a list.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from console import InputError
from nanorudder.limits import words
from nanorudder.limits.completions import GAPS, TIGHT_GAPS, Requirements
from nanorudder.limits.layer import Layer, after_all
from nanorudder.limits.spelling import Spelled, fragment, in_the_middle, spelled

ENDING_TOKENS = 3  # an ending closes the text once no more than this many tokens are left,
LAST_PART = 0.3  # or this share of them, if it is a sentence
SPACING = 10  # spare tokens for each missing word, from which it is wanted with an urgency of 1
FINISH = 3  # the urgency of finishing a word, or of an ending that has found its place
Tokens = tuple[int, ...]


def rest_of(word: Tokens, written: Tokens) -> Tokens:
    """The tokens that a word still lacks, if those written end with its first ones."""
    sizes = range(len(word) - 1, 0, -1) if written and written[-1] in word else ()
    return next((word[size:] for size in sizes if written[-size:] == word[:size]), ())


@dataclass(frozen=True, eq=False)
class Required(Layer):
    needs: Requirements
    frequency: Tensor  # (V,) a rare token needs a larger bonus
    least: int = 0  # tokens before which the ending does not close the text
    told: bool = False  # whether the model has read which words are required
    completion: Tokens = ()

    @classmethod
    def begin(
        cls,
        inner: Layer,
        groups: tuple[words.Group, ...],
        ending: str,
        frequency: Tensor,
        least: int,
        told: bool,
    ) -> "Required":
        """With its first completion. If there is none, the error says why."""
        text = spelled(inner)

        def completion(needs: Requirements, limit: Layer) -> Tokens | None:
            return cls(limit, needs, frequency).complete()

        def possible(groups: tuple[words.Group, ...], ending: str = "") -> bool:
            needs = Requirements(groups, ending, text.before[-2:])
            return completion(needs, inner.roomy()) is not None

        def cause(piece: str) -> str:
            return inner.objection(piece) or "the model's tokenizer"

        needs = Requirements(groups, ending, text.before[-2:])
        spellings = {}
        for group in needs.groups:  # a ban may leave only another letter case
            cases = [case for w in group for case in (w, w.lower(), w.capitalize(), w.upper())]
            same = [case for case in cases if not words.missing((group,), "", case)]
            spellings[group] = [case for case in dict.fromkeys(same) if possible(((case,),))]
            if not spellings[group]:
                reason = cause(" " + group[0])
                raise InputError(f"{group[0]!r} is required, and {reason} rules it out")
        if ending and not possible((), ending):
            raise InputError(f"{ending!r} is required, and {cause(' ' + ending)} rules it out")

        orders = (lambda word: 0, lambda word: len(fragment(text.tokenizer, " " + word)))
        for gaps, order in itertools.product((GAPS, TIGHT_GAPS), orders):
            chosen = {group: min(found, key=order) for group, found in spellings.items()}
            needs = replace(needs, spelled=chosen, gaps=gaps)
            if (tokens := completion(needs, inner)) is not None:
                return cls(inner, needs, frequency, least, told, tokens)
        if (tokens := completion(needs, inner.roomy())) is None:
            reason = cause(next(needs.ways_to_finish("")))
            raise InputError(f"{reason} rules out the requirements when they stand together")
        raise InputError(f"the requirements need {len(tokens)} tokens; --tokens is {inner.room}")

    def after(self, token: int) -> "Required | None":
        inner = self.inner.after(token)
        if inner is None:
            return None
        later = replace(self, inner=inner)
        # A word that has come stays a word. Or "Vitrel" would grow into "Vitrelle", and come again.
        undoes = len(self.needs.to_write(inner.text)) > len(self.needs.to_write(self.text))
        options = [None if undoes else later.complete()]
        if (token,) == self.completion[:1]:
            options.append(self.completion[1:])
        found = [tokens for tokens in options if tokens is not None]
        return replace(later, completion=min(found, key=len)) if found else None

    def healing(self, length: int) -> "Required":
        """The first token is then one of a few, and the completion is found after it."""
        return replace(self, inner=self.inner.healing(length), completion=())

    def complete(self) -> Tokens | None:
        """The first completion found that fits, or None."""
        if rest := spelled(self).rest_of_character():
            inner = after_all(self.inner, rest)
            more = replace(self, inner=inner).complete() if inner else None
            return None if more is None else rest + more
        if self.satisfied:
            return ()
        if self.inner.done:
            return None
        tokenizer = spelled(self).tokenizer
        found = (fragment(tokenizer, way) for way in self.needs.ways_to_finish(self.text))
        return next((x for x in found if len(x) <= self.room and self.finished_by(x)), None)

    def finished_by(self, tokens: Tokens) -> bool:
        text = self.inner
        if isinstance(text, Spelled) and text.before and not (text.shown or text.waiting):
            # Nothing can object, so the tokens need not be tried one by one.
            return self.needs.met(text.text + in_the_middle(text.tokenizer, tokens))
        later = after_all(self.inner, tokens)
        return later is not None and self.needs.met(later.text)

    @cached_property
    def satisfied(self) -> bool:
        return self.needs.met(self.text)

    @property
    def last_part(self) -> int:
        """The tokens left, from which the ending is offered."""
        if not words.is_sentence(self.needs.ending):
            return ENDING_TOKENS
        return max(ENDING_TOKENS, int(LAST_PART * (self.written + self.room)))

    @cached_property
    def closed(self) -> bool:
        """Whether the ending has come, in its place."""
        in_place = self.room <= self.last_part and self.written >= max(1, self.least)
        return bool(self.needs.ending) and in_place and self.satisfied

    @property
    def done(self) -> bool:
        return self.inner.done or self.closed

    @property
    def stopped(self) -> bool:
        return self.inner.stopped or self.closed

    @property
    def lateness(self) -> float:
        """Passes 1 in the last part of the room for words, so that none is left until the end."""
        spare = self.room - len(self.completion) - (self.last_part if self.needs.ending else 0)
        return min(FINISH, (LAST_PART * (self.written + self.room) / max(1, spare)) ** 2)

    @property
    def owed(self) -> float:
        early = 0 if self.told else 1
        return len(self.completion) * max(self.lateness, early)

    def wanted(self) -> dict[int, float]:
        return self.bonuses

    @cached_property
    def bonuses(self) -> dict[int, float]:
        if self.done or not self.completion:
            return {}
        found = {self.completion[0]: 0.0}
        for token, urgency in self.urgent():
            rarity = -math.log(self.frequency[token] + 1e-7)
            found[token] = max(found.get(token, 0), urgency * rarity)
        return found

    def urgent(self) -> Iterator[tuple[int, float]]:
        """The tokens that would lead on to a requirement, each with its urgency."""
        text = spelled(self)
        whole = text.before + text.text
        ending = self.needs.ending
        spare = max(1, self.room - len(self.completion))
        groups = self.needs.to_write(text.text)
        if not groups and spare <= self.last_part:
            shorter = len(self.completion) < len(fragment(text.tokenizer, " " + ending.lstrip()))
            begun = shorter and words.overlap(text.text, ending.lstrip())
            if not words.is_sentence(ending):
                yield self.completion[0], FINISH if begun else 1
            elif begun or words.ends_sentence(whole.removesuffix("\n")):  # a line may be wrapped
                yield self.completion[0], FINISH

        # Straight after one required word, a bonus for the next would write a list.
        tail = words.fold(whole[-60:])
        last = tail.rstrip(" ,.")
        resting = any(last.endswith(" " + words.folded_word(g[0])) for g in self.needs.groups)
        early = 0 if self.told else min(1, SPACING * len(groups) / spare)
        urgency = max(self.lateness, early)
        for word in (word for group in groups for word in group):
            spaced = fragment(text.tokenizer, " " + word)
            bare = fragment(text.tokenizer, word)
            rest = rest_of(spaced, text.tail)
            # Without its space, a word's first token may just as well be the end of another word.
            before_it = whole[: -words.begun(tail, word) or None]
            if not rest and (text.waiting or not words.needs_space(before_it, word)):
                rest = rest_of(bare, text.tail)
            if rest:
                yield rest[0], FINISH
            elif not resting:
                yield (spaced if words.needs_space(whole.rstrip("\n"), word) else bare)[0], urgency
