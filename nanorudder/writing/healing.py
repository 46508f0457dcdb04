"""Token healing: back up over a prompt's last tokens if they were cut short.

The model has hardly ever seen "the " or " ti" end a token. So those are taken off the prompt, and
the first new token has to begin with their text. A whole word is left alone, or "Yesterday we"
would become "Yesterday went". An answer that the assistant has begun is healed like a prompt.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from bpe import Tokenizer, pieces_of
from nanorudder.limits.layer import Layer
from nanorudder.limits.spans import FirstToken
from nanorudder.limits.spelling import fragment
from nanorudder.writing.requests import Request, limit_of
from runs import Run

UNFINISHED = 0.3  # the probability that a prompt's last word goes on, from which it is healed
CUT_SHORT = 0.02  # the share of a last mark, such as ":", among all tokens that begin with it
MOST = 3  # tokens that are taken back
READ = 48  # last tokens of the prompt, by which that is judged


@lru_cache(4)
def spelling_tables(tokenizer: Tokenizer) -> tuple[list[int], Tensor]:
    """The tokens in alphabetical order, and those that carry on a word."""
    pieces = pieces_of(tokenizer)
    letters = [token for token, piece in enumerate(pieces) if piece[:1].isalnum()]
    return sorted(range(len(pieces)), key=pieces.__getitem__), torch.tensor(letters)


def beginning_with(run: Run, piece: str) -> list[int]:
    pieces = pieces_of(run.tokenizer)

    def start(token: int) -> str:
        return pieces[token][: len(piece)]

    order, _ = spelling_tables(run.tokenizer)
    found = order[bisect_left(order, piece, key=start) : bisect_right(order, piece, key=start)]
    return [token for token in found if token < run.model.config.vocab]


def cut_short(run: Run, opening: list[int]) -> Iterator[tuple[int, str]]:
    """Each number of last tokens that may have been cut short, largest first, and their text."""
    window = opening[-min(READ, run.model.config.context - 1) :]
    h = run.model.encoder(torch.tensor([window], device=run.device))[0, -1 - MOST :]
    log_p = run.model.logits(h).log_softmax(-1).cpu()  # after each of the last tokens
    in_word = run.pieces[opening[-1]][-1:].isalnum()
    _, letters = spelling_tables(run.tokenizer)
    if in_word and log_p[-1, letters[letters < log_p.size(1)]].exp().sum() < UNFINISHED:
        return
    for count in range(len(log_p) - 1 if in_word else 1, 0, -1):
        typed = opening[-count:]
        piece = "".join(run.pieces[token] for token in typed)
        if not piece or "\ufffd" in piece or (count > 1 and not piece[1:].isalnum()):
            continue
        # How likely the tokens as typed are, beside the single tokens that begin with their text.
        rivals = [token for token in beginning_with(run, piece) if [token] != typed]
        as_typed = log_p[-1 - count : -1][range(count), typed].sum()
        share = (as_typed - log_p[-1 - count, rivals].logsumexp(0)).sigmoid()
        if share < (0.5 if in_word else CUT_SHORT) or piece.endswith(" "):
            yield count, piece


def healed(run: Run, request: Request, opening: list[int]) -> tuple[list[int], str, Layer]:
    """The tokens to read, the text that was taken off them, and the limit to write under."""
    if request.heal and request.before and len(opening) > 1:
        if request.answer:  # a chat template may have trimmed what the assistant had begun
            space = request.before[len(request.before.rstrip()) :]
            if not run.tokenizer.decode(opening[-READ:]).endswith(space):
                opening = [*opening, *fragment(run.tokenizer, space)]
        for count, piece in cut_short(run, opening):
            if request.answer and not request.before.endswith(piece):
                continue  # it reaches back into the template
            limit = limit_of(run, request, piece)
            first = beginning_with(run, piece)
            if any(limit.mask[token] and limit.after(token) for token in first):
                return opening[:-count], piece, FirstToken(limit, first)
    return opening, "", limit_of(run, request)
