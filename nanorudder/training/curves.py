"""A training's log as a picture, if matplotlib is installed."""

from pathlib import Path

import disk
from console import InputError, say
from report import LOGGED, Log


def draw(folder: Path, log: Log) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        say(f"the losses are in {folder / 'log.csv'}; with matplotlib they are drawn too")
        return

    panels = {
        "training loss, and its terms": [n for n in log.rows[-1] if n not in ("step", *LOGGED)],
        "validation perplexity": ["perplexity", "imagined_perplexity"],
    }
    figure = Figure(figsize=(10, 3.8), dpi=100, layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in names:
            points = [(row["step"], row[name]) for row in log.rows if name in row]
            axes.plot(*zip(*points, strict=True), "-" if len(points) > 20 else "o-", label=name)
        axes.set(title=title, xlabel="step", yscale="log")
        axes.grid(alpha=0.3)
        axes.legend()
    try:
        with disk.replacing(folder / "curves.png") as picture:
            figure.savefig(picture)
        say(f"the losses are in {folder / 'log.csv'}, and drawn in {folder / 'curves.png'}")
    except InputError as error:  # on Windows, while a viewer has it open
        say(f"warning: {error}")
