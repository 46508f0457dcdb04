"""A run's log.csv as a picture, if matplotlib is installed."""

import csv
from pathlib import Path

import console
import disk
from train import LOGGED

PANELS = {
    "training loss, and its parts": LOGGED,
    "validation perplexity": ("perplexity", "imagined_perplexity"),
}


def draw(folder: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        console.say(f"the losses are in {folder / 'log.csv'}; with matplotlib they are drawn too")
        return

    with (folder / "log.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    figure = Figure(figsize=(10, 3.8), dpi=100, layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for name in names:
            points = [(int(row["step"]), float(row[name])) for row in rows if row.get(name)]
            if points:
                axes.plot(*zip(*points, strict=True), "-" if len(points) > 20 else "o-", label=name)
        axes.set(title=title, xlabel="step", yscale="log")
        axes.grid(alpha=0.3)
        axes.legend()
    with disk.replacing(folder / "curves.png") as picture:
        figure.savefig(picture)
    console.say(f"the losses are in {folder / 'log.csv'}, and drawn in {folder / 'curves.png'}")
