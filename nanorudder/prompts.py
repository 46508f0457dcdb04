"""From a prompt to the tokens that the model reads: chat templates, hints, and token healing."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import torch
from torch import Tensor

from nanorudder.cache import Prefixes, open_prefixes
from nanorudder.cli import say
from nanorudder.continuation import Continuation
from nanorudder.runs import Run

HINTED_TOKENS = 32  # of the prompt that follow a hint; from further away, a hint does nothing
HINT_SHARE = 0.125  # of the model's context that a hint may take
UNFINISHED = 0.3  # the probability that a prompt's last word goes on, from which it is healed
CUT_SHORT = 0.02  # the share of a last mark, such as ":", among all tokens that begin with it


@dataclass
class Opening:
    """What the model reads before it writes."""

    tokens: list[int]
    hinted: list[int]  # the same after the planner's hint; empty if there is none
    heal: bool
    first: Tensor | None = None  # (V,) the tokens that may come first, after healing


def opening_of(run: Run, text: Continuation, hint: str, system: str | None, heal: bool) -> Opening:
    context = run.model.config.context
    if context * HINT_SHARE < 32:  # a model this small cannot take a hint
        hint = ""
    hint_tokens = run.encode(hint)[: min(256, int(context * HINT_SHARE))]
    if text.answer:
        tokens, heal = run.tokenizer.chat(text.prompt, system), False
        told = "\n\n".join(filter(None, (system, run.tokenizer.decode(hint_tokens))))
        hinted = run.tokenizer.chat(text.prompt, told)
    else:
        tokens, gap = run.encode(text.prompt), " " if text.prompt else ""
        hinted = hint_tokens + run.tokenizer.encode(gap + text.prompt)[-HINTED_TOKENS:]
        heal = heal and (not hint or hinted[-1] == tokens[-1])
    if len(tokens) >= context:
        say(f"a prompt has {len(tokens)} tokens; the model reads its last {context - 1}")
    return Opening(tokens, hinted if hint else [], heal and len(tokens) > 1)


def read_openings(
    run: Run, texts: list[Continuation], openings: list[Opening], k: int, drafts: int
) -> Prefixes:
    """The cache of a batch's prompts, then of their hinted forms."""

    def read() -> Prefixes:
        rows = [o.tokens for o in openings] + [o.hinted for o in openings if o.hinted]
        return open_prefixes(run.model.encoder, rows, texts[0].room, k, drafts)

    prefixes = read()
    rows = slice(0, len(texts) * drafts, drafts)
    before, after = run.model.logits(torch.stack((prefixes.h_before[rows], prefixes.h[rows])))
    healed = [heal(run, *each) for each in zip(texts, openings, before, after, strict=True)]
    return read() if any(healed) else prefixes


def beginning_with(run: Run, piece: str) -> Tensor:
    """(V,): true for the tokens whose text begins with `piece`."""
    order, start = run.alphabetical, lambda token: run.pieces[token][: len(piece)]
    tokens = order[bisect_left(order, piece, key=start) : bisect_right(order, piece, key=start)]
    return torch.zeros_like(run.content).index_fill(0, torch.tensor(tokens, device=run.device), 1)


def heal(run: Run, text: Continuation, opening: Opening, before: Tensor, after: Tensor) -> bool:
    """Back up over a last token that was cut short, so that the first new one can complete it.

    The model has hardly ever seen "the " or " ti" end a token. A whole word is left alone, or
    "Yesterday we" would become "Yesterday went". `before` and `after` are the logits around it.
    """
    last = opening.tokens[-1]
    if not opening.heal or (text.requires and len(text.completion) >= text.room):
        return False
    if not (piece := run.pieces[last]) or "\ufffd" in piece:
        return False
    if piece[-1].isalnum() and after.softmax(-1) @ run.letters < UNFINISHED:
        return False
    first = beginning_with(run, piece)
    share = before.masked_fill(~first, -torch.inf).softmax(-1)[last]
    if share >= (0.5 if piece[-1].isalnum() else CUT_SHORT) and not piece.endswith(" "):
        return False
    opening.tokens, opening.hinted, opening.first = opening.tokens[:-1], opening.hinted[:-1], first
    text.shown = len(piece)
    text.completion = [last, *text.completion] if text.completion else []
    return True
