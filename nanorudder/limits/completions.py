"""Texts that would give a text its missing words and its ending, for requirements.py to try."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nanorudder.limits.words import (
    Group,
    begun,
    ends_sentence,
    fold,
    is_sentence,
    missing,
    needs_space,
    overlap,
)

GAPS = (" ", ", ", "\n")  # between a completion's words; a ban may rule some out
TIGHT_GAPS = (*GAPS, ",", "")  # for a request that cannot be met with those


@dataclass
class Requirements:
    groups: tuple[Group, ...] = ()
    ending: str = ""
    before: str = ""  # the end of the prompt, which may make the text's first word a longer one
    spelled: dict[Group, str] = field(default_factory=dict)  # the word that a completion uses
    gaps: tuple[str, ...] = TIGHT_GAPS

    def __post_init__(self) -> None:
        # "New York" brings "York" with it, and "Dog" brings "dog".
        for group in self.groups:
            others = tuple(other for other in self.groups if other is not group)
            if any(not any(missing((group,), "", word) for word in other) for other in others):
                self.groups = others
        self.spelled = self.spelled or {group: group[0] for group in self.groups}

    def met(self, text: str) -> bool:
        return text.endswith(self.ending) and not missing(self.groups, self.before, text)

    def to_write(self, text: str) -> list[Group]:
        """The requirements that neither the text nor its ending meets."""
        return list(missing(missing(self.groups, self.before, text), "", self.ending))

    def ways_to_finish(self, text: str) -> Iterator[str]:
        """Each goes on with a word or an ending that the text has begun, or starts afresh."""
        words, whole = [self.spelled[group] for group in self.to_write(text)], self.before + text
        tail = fold(whole[-60:])
        for gap in self.gaps:
            end = gap * self.ending[:1].isalnum() + self.ending
            if not words and (size := overlap(text, end)) > len(gap):
                yield end[size:]
            if is_sentence(self.ending) and whole and (words or not ends_sentence(whole)):
                ends = ["." + end, end]  # a sentence of its own, if there is room for that
            else:
                ends = [end, gap + self.ending]  # an ending such as "_" would join the last word
            for end in ends:
                for i, word in enumerate(words):
                    if (size := begun(tail, gap + word)) > len(gap):
                        rest = words[:i] + words[i + 1 :]
                        yield gap.join([(gap + word)[size:], *rest]) + end
                way = "".join(gap + word for word in words) + end
                ways = [way, way.removeprefix(gap)]
                yield from ways if needs_space(whole, ways[1] or " ") else ways[::-1]
            if not words and (size := overlap(text, self.ending)):
                yield self.ending[size:]
        for order in (words, words[::-1]):  # such as "New York" and "York City"
            way = ""
            for word in [*order, self.ending.lstrip()] if self.ending else order:
                way += f" {word}"[begun(fold(way), f" {word}") :]
            yield way
