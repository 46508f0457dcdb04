"""`plan.py --trace`: each decision's rivals, their energies, and what the world model foresaw."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nanorudder.cli import visible
from nanorudder.continuation import Continuation
from nanorudder.rows import Rows
from nanorudder.runs import Run

AHEAD = 3  # imagined tokens that are shown


def quoted(run: Run, tokens: list[int]) -> str:
    return visible(repr("".join(run.pieces[token] for token in tokens)))


@torch.no_grad()
def imagined(run: Run, step: Rows, z: Tensor, tokens: Tensor) -> list[str]:
    """After some tokens (N,) from states z (N, C): the likeliest next ones, all imagined."""
    if not run.imagines:
        return [""] * len(tokens)
    model, predict, words = run.model, step.predictor(torch.zeros_like(tokens)), []
    for _ in range(AHEAD):
        z = predict(z, model.action(tokens))
        tokens = model.logits(model.state.to_h(z)).argmax(-1)
        words.append(tokens)
    return [f"  imagines {quoted(run, row)}" for row in torch.stack(words, dim=1).tolist()]


def terms_of(terms: dict[str, Tensor], index: int) -> str:
    return "  ".join(f"{name} {values[index]:+.2f}" for name, values in terms.items())


def candidate_lines(run: Run, step: Rows) -> Iterator[str]:
    step.record.review()
    chosen, figures = step.drafts[0].token_ids[-1], step.drafts[0].steps[-1]
    yield (
        f"{quoted(run, [chosen])}: {'planned' if figures['planned'] else 'unplanned'}, "
        f"predicted energy {figures['predicted_energy']:.2f}, surprise {figures['surprise']:.2f}"
    )
    terms = {name: values[0] for name, values in step.trace.items()}
    tokens, live = terms.pop("token", step.tokens), terms.pop("live", [True])
    futures = imagined(run, step, step.before.expand(len(tokens), -1), tokens)
    for k, token in enumerate(tokens.tolist()):
        mark, verdict = (
            ">" if token == chosen else " ",
            terms_of(terms, k) if live[k] else "not tried",
        )
        yield f"  {mark} {quoted(run, [token]):16} {verdict}{futures[k]}"


def draft_lines(run: Run, step: Rows) -> Iterator[str]:
    drafts, terms = step.pruning["drafts"], step.pruning["terms"]
    totals = torch.stack(list(terms.values())).sum(0)
    futures = imagined(run, step, step.before, step.tokens)
    yield f"after {max(len(draft.token_ids) for draft in drafts)} tokens (> is kept):"
    for row in totals.argsort(stable=True).tolist():
        mark = ">" if row in step.pruning["kept"] else " "
        yield f"  {mark} {quoted(run, drafts[row].token_ids[-16:])}{futures[row]}"
        yield f"      E {totals[row]:.2f} = {terms_of(terms, row)}"


def print_trace(run: Run, text: Continuation, steps: Iterator[Rows]) -> None:
    """A decision is printed once it is known what came after it."""
    decisions: list[tuple[int, list[str]]] = []

    def flush(known: list[int]) -> None:
        while decisions and (text.done or decisions[0][0] + AHEAD <= len(known)):
            position, lines = decisions.pop(0)
            print(*lines, f"    then came {quoted(run, known[position:][:AHEAD])}", sep="\n")

    for count, step in enumerate(steps, 1):
        if step.pruning:
            decisions.append((count, list(draft_lines(run, step))))
        elif len(step.drafts) == 1 and len(text.token_ids) == count:
            decisions.append((count, list(candidate_lines(run, step))))
        flush(text.token_ids)
    terms = "  ".join(f"{name} {value:+.2f}" for name, value in text.energy.items())
    print(f"{visible(repr(text.text))}\n      E {sum(text.energy.values()):.2f} = {terms}", end="")
