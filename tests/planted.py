"""A planted model, whose right answers are known: a bigram table with an exact predictor.

Its words are " a" to " z", each one token. Its state is a one-hot vector of the last token.
"""

import string

import torch

from bpe import BPE, word_pattern
from nanorudder import Cost
from runs import Run
from wm import Config, Encoder, WorldModel

TOKENIZER = BPE([(ord(" "), ord(letter)) for letter in string.ascii_lowercase], word_pattern())
V = TOKENIZER.size


def token(word):
    """A letter stands for its word, "$" for the end, and anything else for itself."""
    if word == "$":
        return TOKENIZER.eos
    [found] = TOKENIZER.encode(f" {word}" if word.islower() else word)
    return found


def planted(table, content="", context=64):
    """`table` maps each word to its followers' probabilities. `content` are the rare words."""
    config = Config(V, V, 0, 1, 1, 2, 2, context, tied=False)
    model = WorldModel(Encoder(config)).requires_grad_(False).eval()
    model.encoder.embedding.copy_(torch.eye(V))
    model.encoder.norm.weight.fill_((1 / V + config.norm_eps) ** 0.5)
    p = torch.full((V, V), 1e-12)
    for words, followers in table.items():
        for word in words:
            for follower, chance in followers.items():
                p[token(word), token(follower)] = chance
    model.encoder.unembedding.copy_((p / p.sum(1, keepdim=True)).log().T)
    model.predictor.keep.zero_()
    model.predictor.direct.weight[:, V:] = torch.eye(V) / V**0.5
    background = torch.eye(V)[[token(word) for words in table for word in words] * 16]
    model.state.h_mean = model.state.z_mean = background.mean(0)
    frequency = torch.full((V,), 1 / V)
    frequency[[token(word) for word in content]] = 1e-4
    return Run(None, model, TOKENIZER, {"parts": {}}, background, frequency, {})


def state_is(word, **settings):
    """A cost that reads states alone, so only real or imagined ones can tell of it."""
    return Cost(word, lambda z: z[..., token(word)], **settings)


def evenly(words, total=1.0):
    return dict.fromkeys(words, total / len(words))
