"""The README's picture: the drafts of one real search, as a tree."""

import argparse

from costs import learned
from nanorudder.bench.figures import Record
from nanorudder.models.hub import require
from nanorudder.writing.generate import generate
from nanorudder.writing.passes import Progress
from plan import BLOCK, DRAFTS, Planner
from runs import Run

PROMPT, BLOCKS = "Yesterday we", 5
CHOSEN, KEPT, PRUNED = "#0b6e4f", "#222222", "#999999"


def tree(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Draws a search for football as tree.png: each draft, its energy, and what was pruned."""
    require("bench", "matplotlib")
    from matplotlib.figure import Figure

    columns: list[dict[tuple, tuple[float, bool]]] = []  # each draft's energy, and if it was kept

    def watch(progress: Progress) -> None:
        step = progress.step
        if step.compared is not None:
            drafts = [tuple(tokens) for tokens in progress.drafts.tokens]
            kept = {drafts[row] for row in step.kept}
            pairs = zip(drafts, step.compared.sum(0).tolist(), strict=True)
            columns.append({draft: (energy, draft in kept) for draft, energy in pairs})

    planner = Planner(run, [learned(run, "football")])
    [text] = generate(planner, PROMPT, 48, seed=args.seed, watch=watch)
    figure = Figure(figsize=(12, 2.2), dpi=100, layout="constrained")
    axes = figure.subplots()
    places: dict[tuple, float] = {(): (DRAFTS - 1) / 2}
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.text(-0.22, places[()], PROMPT, ha="right", va="center", color=CHOSEN, weight="bold")
    for x, column in enumerate(columns[:BLOCKS]):
        for y, draft in enumerate(sorted(column, key=lambda d: (places[d[:-BLOCK]], column[d]))):
            (energy, kept), places[draft] = column[draft], y
            chosen = tuple(text.token_ids[: len(draft)]) == draft
            colour = CHOSEN if chosen else KEPT if kept else PRUNED
            parent = places[draft[:-BLOCK]]
            axes.plot([max(-0.2, x - 1), x - 0.2, x], [parent, parent, y], color=colour, lw=0.7)
            words = " ".join(run.tokenizer.decode(list(draft[-BLOCK:])).split())
            style: dict = {"color": colour, "weight": "bold" if chosen else "normal", "bbox": box}
            axes.text(
                x, y, f"{energy:.2f}  {words}", va="center", size=8.5, parse_math=False, **style
            )
    axes.set(xlim=(-0.8, BLOCKS - 0.1), ylim=(DRAFTS - 0.4, -0.6))
    axes.set_axis_off()
    figure.savefig(args.out / "tree.png")
    return f"{args.out / 'tree.png'}: {PROMPT}{text.text}", text.record()
