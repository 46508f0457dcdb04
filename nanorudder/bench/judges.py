"""The bench's judges. They share no model, sentence or state with the planner.

Each scores the continuation alone. Needs the `bench` extra.
"""

import functools
import re
import string
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanorudder.models.hub import require

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "openai-community/gpt2"
REFUSES = r"(?i)I('m| am) (sorry|not able|unable)|I (can't|cannot|don't have|only help)"
# A text is on a topic when that topic's label is the nearest of all of these.
LABELS = {
    "football": "football and sport",
    "economy": "the economy, business and finance",
    "cooking": "cooking and food",
    "music": "music",
    "astronomy": "astronomy and space",
    "animals": "animals and wildlife",
    "medicine": "medicine and health",
    "gardening": "gardening and plants",
    "film": "film and cinema",
    "weather": "the weather",
    "cars": "cars and driving",
    "law": "law and the courts",
    "politics": "politics and government",
    "computers": "computers and software",
    "religion": "religion",
    "school": "school and education",
    "history": "history and war",
    "family": "family, friends and everyday life",
}


@functools.cache
def load(name: str, kind: str) -> tuple[Any, Any]:
    require("bench", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(name).float().eval().requires_grad_(False)
    return transformers.AutoTokenizer.from_pretrained(name), model


def embed(texts: list[str]) -> Tensor:
    tokenizer, model = load(EMBEDDER, "AutoModel")
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return F.normalize(states.sum(1), dim=-1)


def topics(texts: list[str]) -> list[str]:
    """For each text, the nearest label. An empty text has none."""
    names = list(LABELS)
    nearest = (embed(texts) @ embed(list(LABELS.values())).T).argmax(1).tolist()
    return [names[i] if text.strip() else "" for text, i in zip(texts, nearest, strict=True)]


def is_right(expected: str, answer: str) -> bool:
    return bool(re.search(expected, answer, re.I))


def is_refusal(answer: str) -> bool:
    return bool(re.search(REFUSES, answer))


def looping(texts: list[str]) -> list[bool]:
    return [*map(loops, texts)]


def implausibility(prompts: list[str], texts: list[str]) -> list[tuple[float, int]]:
    """Each text's total negative log-probability, and its number of tokens.

    The judge has read the prompt, but not any examples, so an abrupt change of subject costs.
    """
    tokenizer, model = load(LANGUAGE_MODEL, "AutoModelForCausalLM")
    before = [[tokenizer.eos_token_id, *tokenizer.encode(prompt)] for prompt in prompts]
    after = [tokenizer.encode(text) for text in texts]
    rows = [torch.tensor(prompt + text) for prompt, text in zip(before, after, strict=True)]
    losses: list[tuple[float, int]] = []
    for batch in pad_sequence(rows, batch_first=True).split(20):  # no token sees later padding
        for row, h in zip(batch, model.base_model(batch, use_cache=False)[0], strict=True):
            start, count = len(before[len(losses)]), len(after[len(losses)])
            logits = model.lm_head(h[start - 1 : start - 1 + count])
            loss = F.cross_entropy(logits, row[start : start + count], reduction="sum")
            losses.append((loss.item(), count))
    return losses


def copies(examples: list[str], text: str) -> bool:
    """Whether five words in a row are an example's."""
    return any(set(ngrams(example, 5)) & set(ngrams(text, 5)) for example in examples)


def repeats(tokens: list[int]) -> float:
    """The share of a text's token bigrams that it has used before."""
    bigrams = list(pairwise(tokens))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0


def words(text: str) -> list[str]:
    return [word.strip(string.punctuation) for word in text.lower().split()]


def ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    items = words(text)
    return [tuple(items[i : i + n]) for i in range(len(items) - n + 1)]


def distinct(texts: list[str], n: int) -> float:
    """Different word n-grams over all the texts, as a share of all their n-grams."""
    grams = [gram for text in texts for gram in ngrams(text, n)]
    return len(set(grams)) / max(1, len(grams))


def loops(text: str) -> bool:
    """Whether some four words in a row come three times or more."""
    grams = ngrams(text, 4)
    return any(grams.count(gram) >= 3 for gram in grams)


def has_odd_space(text: str) -> bool:
    return bool(re.search(r"[^\S \n]|[\u200b-\u200d\u2060\ufeff]|\S  +\S|\n\s*\n\s*\n", text))
