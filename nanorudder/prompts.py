"""Reading a batch's prompts into the cache, and healing those whose last token was cut short."""

import torch
from torch import Tensor

from nanorudder.cache import Prefixes, open_prefixes
from nanorudder.continuation import Continuation
from nanorudder.runs import Run

UNFINISHED = 0.3  # the probability that a prompt's last word goes on, from which it is healed
CUT_SHORT = 0.02  # the share of a last mark, such as ":", among all tokens that begin with it


def read_openings(
    run: Run, texts: list[Continuation], hinted: list[list[int]], k: int, drafts: int
) -> Prefixes:
    """The cache of the prompts, then of their hinted forms if they have any."""

    def read() -> Prefixes:
        rows = [text.opening + text.token_ids for text in texts] + [row for row in hinted if row]
        return open_prefixes(run.model.encoder, rows, max(t.room for t in texts), k, drafts)

    prefixes, healed = read(), False
    for i, (text, row) in enumerate(zip(texts, hinted, strict=True)):
        if text.heal and len(text.opening) > 1 and row[-1:] in ([], text.opening[-1:]):
            count = heal(run, text, run.model.logits(prefixes.last[i * drafts]))
            hinted[i], healed = row[: len(row) - count], healed or count > 0
        text.heal = False
    return read() if healed else prefixes


def heal(run: Run, text: Continuation, logits: Tensor) -> int:
    """Back up over a last token that was cut short, so that the first new one can complete it.

    The model has hardly ever seen "the " or " ti" end a token. A whole word is left alone, or
    "Yesterday we" would become "Yesterday went". `logits` follow the prompt's last tokens.
    """
    last = text.opening[-1]
    if text.requires and len(text.completion) >= text.room:
        return 0
    if not (piece := run.pieces[last]) or "\ufffd" in piece:
        return 0
    if piece[-1].isalnum() and logits[-1].softmax(-1) @ run.vocabulary.letters < UNFINISHED:
        return 0
    first = run.vocabulary.mask(run.vocabulary.beginning_with(piece))
    share = logits[-2].masked_fill(~first, -torch.inf).softmax(-1)[last]
    if share >= (0.5 if piece[-1].isalnum() else CUT_SHORT) and not piece.endswith(" "):
        return 0
    text.opening, text.healed, text.shown = text.opening[:-1], piece, len(piece)
    text.completion = [last, *text.completion] if text.completion else []
    return 1
