"""`--only`: whether a message is one that an assistant is for, judged before the model runs.

A sentence encoder reads the message. It is in scope if it is as near the examples as most of
them are to each other, so the threshold needs no tuning. Greetings, thanks and follow-ups have no
subject, and a probe that is fitted on data/small-talk.txt lets those through too.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import console
from console import InputError
from disk import DATA, read_examples
from nanorudder.models import hub
from nanorudder.writing.alarms import RING
from nanorudder.writing.requests import Request

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FEWEST = 10  # examples, from which a threshold can be told
NEAREST = 2  # examples that a message is compared with
STRAYS = 0.15  # share of the examples that would be refused: more refuses more of everything
SHORT = 32  # characters; a longer message is no small talk
RIDGE = 3.0  # of the probe for small talk


@cache
def encoder() -> tuple[Any, Any]:
    hub.require("transformers", "transformers", because="--only reads messages with a model, so ")
    import transformers

    folder = hub.locate(ENCODER)
    with console.seeded(0):
        model = transformers.AutoModel.from_pretrained(folder).float().eval()
    return transformers.AutoTokenizer.from_pretrained(folder), model


@torch.no_grad()
def embed(messages: list[str]) -> Tensor:
    """(N, C), each of length 1. Only the first 256 tokens of a message are read."""
    tokenizer, model = encoder()
    found = []
    for first in range(0, len(messages), 64):
        options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
        batch = tokenizer(messages[first : first + 64], **options)
        found.append((model(**batch)[0] * batch["attention_mask"][..., None]).sum(1))
    return F.normalize(torch.cat(found))


@cache
def small_talk_probe() -> Tensor:
    """(C + 1,): a ridge regression that gives 1 for small talk, and -1 for a request."""
    talk, requests = read_examples(str(DATA / "small-talk.txt"))
    x = F.pad(embed(talk + requests), (0, 1), value=1)
    y = torch.tensor([1.0] * len(talk) + [-1.0] * len(requests))
    return torch.linalg.solve(x.T @ x + RIDGE * torch.eye(x.size(1)), x.T @ y)


def read(messages: list[str]) -> tuple[Tensor, Tensor]:
    """Their embeddings (N, C), and scores (N,) that are above 0 for small talk."""
    vectors = embed(messages)
    talk = F.pad(vectors, (0, 1), value=1) @ small_talk_probe()
    short = torch.tensor([len(message) <= SHORT for message in messages])
    return vectors, talk.where(short, -1)


def nearness(cosines: Tensor) -> Tensor:
    return cosines.topk(NEAREST).values.mean(1)


@dataclass(frozen=True)
class Scope:
    examples: Tensor  # (N, C)
    refused: Tensor  # (M, C) messages that are given as outside it

    def figures(self, messages: Tensor, talk: Tensor) -> Tensor:
        """For what `read` gives: from 0 to 1, and above RING exactly for messages outside."""
        among_themselves = (self.examples @ self.examples.T).fill_diagonal_(-1)
        cosines = messages @ self.examples.T
        margin = nearness(cosines) - nearness(among_themselves).quantile(STRAYS)
        margin = margin.maximum(talk)
        known = cosines.amax(1)
        margin = margin.where(known < 0.999, RING)  # an example itself is never a stray
        if len(self.refused):
            # A message to refuse counts where it is nearer than any example, and near at all.
            lead = (messages @ self.refused.T).amax(1) - known.clamp(min=0.5 * (talk > 0))
            margin = margin.minimum(-lead)
        return (RING - margin.double()).clamp(0, 1)


@lru_cache(8)
def scope_of(examples: tuple[str, ...], refused: tuple[str, ...]) -> Scope:
    found = embed([*examples, *refused])
    return Scope(found[: len(examples)], found[len(examples) :])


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
    figures = open_scope(only).figures(*read([request.prompt for request in requests])).tolist()
    return [replace(r, outside=figure) for r, figure in zip(requests, figures, strict=True)]
