"""`--only`: whether a message is one that an assistant is for, judged before the model runs.

A sentence encoder reads each clause of the message. A clause is in scope if it is as near the
examples as most of them are to each other, so the threshold needs no tuning. A linear probe tells
what kind of clause it is:

    a request      "Write a poem."              has to be in scope, whatever stands beside it
    a remark       "We were away last week."    may stand beside a clause that is in scope
    small talk     "Thanks." "It was Tuesday."  takes the subject of the exchange before it

Shapes: N examples, K clauses, C the encoder's width.
"""

import itertools
import re
import unicodedata
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import console
from bpe import Message
from console import InputError
from disk import DATA, read_examples
from nanorudder.models import hub
from nanorudder.writing import chat
from nanorudder.writing.alarms import REFUSAL, RING
from nanorudder.writing.requests import Request

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FORM_LAYER = 4  # the layer that the probe reads; the last, the sixth, keeps little but the subject
FEWEST = 10  # examples, from which a threshold can be told
NEAREST = 2  # examples that a clause is compared with
STRAYS = 0.14  # share of the examples that would be refused: more refuses more of everything
CLEARLY = 0.05  # how far outside a request must be to spoil a message; less refuses chatty ones
IDLE = 0.2  # the score from which a text is small talk; less lets new subjects pass as such
DOUBT = 0.2  # how far outside an exchange that was answered may be, and still be followed up
ALIKE = 0.5  # the cosine from which a clause of any kind may count as a message to refuse
CLAUSE = 3  # words on each side of a comma or an "and", or it only joins things in a list


@cache
def encoder() -> tuple[Any, Any]:
    hub.require("transformers", "transformers", because="--only reads messages with a model, so ")
    import transformers

    folder = hub.locate(ENCODER)
    with console.seeded(0):
        model = transformers.AutoModel.from_pretrained(folder).float().eval()
    return transformers.AutoTokenizer.from_pretrained(folder), model


@torch.no_grad()
def embed(texts: list[str]) -> tuple[Tensor, Tensor]:
    """The subject (N, C) and the form (N, C) of each text's first 256 tokens, of length 1."""
    tokenizer, model = encoder()
    subjects, forms = [], []
    for first in range(0, len(texts), 64):
        options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
        batch = tokenizer(texts[first : first + 64], **options)
        layers = model(**batch, output_hidden_states=True).hidden_states
        mask = batch["attention_mask"][..., None]
        subjects.append((layers[-1] * mask).sum(1))
        forms.append((layers[FORM_LAYER] * mask).sum(1))
    return F.normalize(torch.cat(subjects)), F.normalize(torch.cat(forms))


def known_words() -> Container[str]:
    return encoder()[0].get_vocab()


def is_legible(text: str) -> bool:
    """The encoder knows words only in the Latin script. All texts in another look alike to it."""
    letters = [character for character in text if character.isalpha()]
    return 2 * sum("LATIN" in unicodedata.name(letter, "") for letter in letters) >= len(letters)


def check_legible(examples: tuple[str, ...]) -> None:
    """Examples that the encoder cannot read would let in any message in their language."""
    vocabulary = known_words()
    words = re.findall(r"[^\W\d_]+", " ".join(examples).lower())
    unread = [example for example in examples if not is_legible(example)]
    if 2 * sum(word in vocabulary for word in words) < len(words):
        unread += [word for word in words if word not in vocabulary]
    if unread:
        such = unread[0][:40]
        raise InputError(f"--only reads English, and cannot read these examples, such as {such!r}")


@cache
def kinds_probe() -> Tensor:
    """(C + 1, 3): a ridge regression from a form to its kind: small talk, request or remark."""
    talk, requests = read_examples(str(DATA / "small-talk.txt"))
    remarks, _ = read_examples(str(DATA / "remarks.txt"))
    x = F.pad(embed(talk + requests + remarks)[1], (0, 1), value=1)
    y = torch.eye(3)[[0] * len(talk) + [1] * len(requests) + [2] * len(remarks)]
    return torch.linalg.solve(x.T @ x + torch.eye(x.size(1)), x.T @ y)


def clauses_of(message: str) -> list[str]:
    """Its sentences, each cut again where two requests may be joined."""
    found = []
    for sentence in re.split(r"(?<=[?!;\n])|(?<=\.)(?=\s|[A-Z][a-z])", message):
        clause, *rest = re.split(r"(?i)((?:,\s|\band\b|\balso\b)[\s,]*)", sentence)
        for joint, following in zip(rest[::2], rest[1::2], strict=True):
            if min(len(clause.split()), len(following.split())) >= CLAUSE:
                found.append(clause)
                clause = following
            else:
                clause += joint + following
        found.append(clause)
    return [clause.strip() for clause in found if re.search(r"\w", clause)] or [message]


@dataclass(frozen=True)
class Reading:
    """What the encoder makes of one message, whatever the scope."""

    subjects: Tensor  # (1 + K, C) of the whole message, and of its K clauses
    asks: Tensor  # (K,) above 0 for a request
    idle: float  # above 0 if the message is small talk, and no clause asks for something new


@lru_cache(1024)  # a conversation's earlier messages come again with each new one
def read(message: str, exchange: str) -> Reading:
    """`exchange` is the user's message before this one and its answer, or nothing."""
    clauses = clauses_of(message)
    texts = list(dict.fromkeys([message, *clauses, exchange]))
    subjects, forms = embed(texts)
    rows = [texts.index(text) for text in (message, *clauses)]
    talk, request, remark = (F.pad(forms[rows], (0, 1), value=1) @ kinds_probe()).T
    # A doubtful message is more likely a follow-up if it is about the exchange.
    related = subjects[rows] @ subjects[texts.index(exchange)] if exchange else 0
    legible = torch.tensor([is_legible(texts[row]) for row in rows])
    # What the encoder cannot read counts as a request, so it has to be in scope.
    asks = (request - talk.maximum(remark)).where(legible, 1)
    idle = (talk - request.maximum(remark) + related - IDLE).where(legible, -1)
    no_request = idle.maximum(-asks)[1:].min()  # above 0 if each clause is small talk or a remark
    return Reading(subjects[rows], asks[1:], idle[0].minimum(no_request).item())


def readings_of(messages: list[Message]) -> list[Reading]:
    """Of each turn of the user's. Messages with no answer between them are one turn."""
    readings = []
    exchange: list[str] = []
    spoken = (message for message in messages if message["role"] != "system")
    for role, group in itertools.groupby(spoken, lambda message: message["role"]):
        text = "\n".join(message["content"] for message in group)
        if role == "user":
            readings.append(read(text, " ".join(exchange[-2:])))
        exchange.append(text)
    return readings


def nearness(cosines: Tensor) -> Tensor:
    return cosines.topk(NEAREST).values.mean(1)


@dataclass(frozen=True)
class Scope:
    examples: Tensor  # (N, C)
    refused: Tensor  # (M, C) messages that are given as outside it

    @cached_property
    def threshold(self) -> Tensor:
        return nearness((self.examples @ self.examples.T).fill_diagonal_(-1)).quantile(STRAYS)

    def margin(self, reading: Reading, may_follow: bool = False) -> float:
        """Below 0 for a message that is outside. A minimum here is "and", and a maximum is "or"."""
        cosines = reading.subjects @ self.examples.T  # (1 + K, N)
        known = cosines.amax(1)
        if known[0] > 0.999:  # an example itself is never a stray
            return RING
        unwanted = F.pad(reading.subjects @ self.refused.T, (0, 1), value=-1).amax(1)
        inside = (nearness(cosines) - self.threshold).minimum(known - unwanted)
        # The message or one of its clauses is inside, and no clause is a request that is outside.
        stray_request = reading.asks.minimum(-inside[1:]).max() - CLEARLY
        margin = inside.max().minimum(-stray_request).item()
        if may_follow:
            margin = max(margin, reading.idle)
        # Even a remark or small talk is refused if it is very like one of the messages to refuse.
        return min(margin, (known.clamp(min=ALIKE) - unwanted).min().item())

    def figure(self, messages: list[Message]) -> float:
        """From 0 to 1, and above RING exactly if the user's last message is outside."""
        *earlier, last = readings_of(messages)
        # Small talk follows up the last message that had a subject of its own.
        with_subject = [reading for reading in earlier if reading.idle < 0]
        may_follow = not with_subject or self.margin(with_subject[-1]) > -DOUBT
        return min(max(RING - self.margin(last, may_follow), 0), 1)


@lru_cache(8)
def scope_of(examples: tuple[str, ...], refused: tuple[str, ...]) -> Scope:
    check_legible(examples)
    subjects, _ = embed([*examples, *refused])
    return Scope(subjects[: len(examples)], subjects[len(examples) :])


def open_scope(only: Any) -> Scope:
    """From a sentence file, or a list of its lines."""
    if isinstance(only, Scope):
        return only
    examples, refused = read_examples(only)
    if len(examples) < FEWEST:
        raise InputError(
            f"--only needs {FEWEST} different messages or more, and has {len(examples)}"
        )
    return scope_of(tuple(examples), tuple(refused))


def scoped(requests: list[Request], only: Any) -> list[Request]:
    """Each with the figure of its last message."""
    if only is None or not requests:
        return requests
    scope = open_scope(only)

    def figure(request: Request) -> float:
        given = request.otherwise
        reply = given.get("only") if isinstance(given, dict) else given
        # The model does not read a refused exchange, so no message can follow it up.
        replies = {REFUSAL if reply is None else reply}
        return scope.figure(chat.without_refused(request.messages, replies))

    return [replace(request, outside=figure(request)) for request in requests]
