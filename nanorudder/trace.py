"""`plan.py --trace`: each decision's rivals, their energies, and what the world model foresaw."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nanorudder.cli import visible
from nanorudder.continuation import Continuation
from nanorudder.protocol import Planning
from nanorudder.rows import Rows, total
from nanorudder.writing import steps

AHEAD = 3  # imagined tokens that are shown
NOTE = "(what the world model imagines is shown in brackets; those words decide nothing)"


def quoted(rows: Rows, tokens: list[int]) -> str:
    return visible(repr("".join(rows.run.pieces[token] for token in tokens)))


@torch.no_grad()
def imagined(rows: Rows, tokens: Tensor) -> list[str]:
    """After some tokens (N,) in the place of the last: the likeliest next ones, all imagined."""
    if not rows.run.imagines:
        return [""] * len(tokens)
    model, predict, words = rows.run.model, rows.predictor(torch.zeros_like(tokens)), []
    z = rows.before.expand(len(tokens), -1)
    for _ in range(AHEAD):
        z = predict(z, model.action(tokens))
        tokens = model.logits(model.state.to_h(z)).argmax(-1)
        words.append(tokens)
    return [f"  (imagines {quoted(rows, row)})" for row in torch.stack(words, dim=1).tolist()]


def summed(terms: dict[str, Tensor], index: int) -> str:
    """A term that is zero for every rival is left out."""
    parts = (f"{name} {values[index]:+.2f}" for name, values in terms.items() if values.any())
    return f"E {sum(values[index] for values in terms.values()):.2f} = {'  '.join(parts)}"


def candidate_lines(rows: Rows) -> Iterator[str]:
    rows.record.review()
    chosen, figures = int(rows.tokens), rows.drafts[0].steps[-1]
    how = "planned" if figures["planned"] else "unplanned"
    yield f"{quoted(rows, [chosen])}: {how}, surprise {figures['surprise']:.2f}"
    terms = {name: values[0] for name, values in rows.trace.items()}
    if terms:
        tokens, live = terms.pop("token"), terms.pop("live")
        for k, future in enumerate(imagined(rows, tokens)):
            verdict, mark = summed(terms, k) if live[k] else "not tried", " >"[tokens[k] == chosen]
            yield f"  {mark} {quoted(rows, [int(tokens[k])]):16} {verdict}{future}"
    elif rows.guesser and rows.guesser.saved:
        yield "    guessed right, so the encoder has read it already"
    elif rows.guesser:
        yield f"    guesses: {', '.join(quoted(rows, path) for path in rows.guesser.paths)}"
    else:
        yield f"  {imagined(rows, rows.tokens)[0]}"


def draft_lines(rows: Rows) -> Iterator[str]:
    drafts, terms = rows.pruning["drafts"], rows.pruning["terms"]
    futures = imagined(rows, rows.tokens)
    yield f"after {max(len(draft.token_ids) for draft in drafts)} tokens (> is kept):"
    for row in total(terms).argsort(stable=True).tolist():
        mark = " >"[row in rows.pruning["kept"]]
        yield f"  {mark} {row + 1}. {quoted(rows, drafts[row].token_ids[-16:])}{futures[row]}"
        yield f"      {summed(terms, row)}"


def print_trace(planner: Planning, text: Continuation) -> None:
    """Decisions are printed at the end of each search, when it is known what came of them."""
    decisions: list[tuple[list[list[int]], list[str]]] = []  # each with its drafts' tokens
    print(f"{NOTE}\n" * planner.run.imagines, end="")
    for _, rows in steps(planner, [text]):
        if rows.pruning:
            drafts = [draft.token_ids[:] for draft in rows.pruning["drafts"]]
            decisions.append((drafts, list(draft_lines(rows))))
        elif rows.D == 1 and text.token_ids[-1:] == rows.tokens.tolist():
            print(*candidate_lines(rows), sep="\n")
        if rows.unfinished:
            continue
        for drafts, lines in decisions:
            print(*lines, sep="\n")
            for row, tokens in enumerate(drafts):
                if text.token_ids[: len(tokens)] == tokens:
                    came = quoted(rows, text.token_ids[len(tokens) :][:AHEAD])
                    print(f"    the text goes on from draft {row + 1}; then came {came}")
                    break
        decisions.clear()
        if text.alarm:
            print(visible(f"alarm: {text.alarm}; giving up {text.given_up!r}"))
            start = len(text.text) - len(text.given_up)
        elif text.danger and rows.D > 1:
            print(visible(f"the way round: {text.text[start:]!r}"))
    terms = {name: torch.tensor([value]) for name, value in text.energy.items()}
    print(f"{visible(repr(text.text))}\n      {summed(terms, 0)}", end="")
