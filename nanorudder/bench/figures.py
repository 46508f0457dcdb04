"""From the bench's records to figures with intervals, Markdown tables and the gamma curve."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from costs import open_head, probabilities
from nanorudder.bench import judges
from nanorudder.bench.cases import Table
from nanorudder.files import check_writable, digest, replacing
from nanorudder.hub import require
from nanorudder.runs import Run
from nanorudder.text import DATA, HERE, read_corpus

Record = dict[str, Any]
OPTIONAL = ("copies", "lists", "proxy", "stopped", "empty", "markup", "falsely satisfied")


def code_digest() -> str:
    """A kept result is used again only while the code that writes and judges stays the same."""
    scripts = [HERE / f"{name}.py" for name in ("wm", "costs", "plan", "nce_train")]
    return digest([path.read_bytes() for path in scripts + sorted(HERE.glob("nanorudder/**/*.py"))])


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    """A measurement, made only if its file is not there yet."""
    if not path.exists():
        check_writable(path)
        result = json.dumps(measure()).encode()
        with replacing(path) as file:
            file.write(result)
    return json.loads(path.read_text())


def affinities(judge: Run, sentences: Path, texts: list[str]) -> list[float]:
    """Each text's mean probability by a head on some run's encoder."""
    head, _ = open_head(judge, str(sentences))
    return [probabilities(judge, head, text).mean().nan_to_num().item() for text in texts]


def wilson(rate: float, n: int) -> list[float]:
    """The 95% interval of a proportion, which is sound at 0 and 1 too."""
    z2 = 1.96**2
    half = math.sqrt(z2 * (rate * (1 - rate) / n + z2 / (4 * n * n)))
    return [(rate + z2 / (2 * n) + sign * half) / (1 + z2 / n) for sign in (-1, 1)]


def summarise(records: list[Record], baseline: list[Record]) -> Record:
    """Intervals are Wilson's for rates, and otherwise from resampling the prompts."""

    def column(key: str, rows: list[Record] = records) -> np.ndarray:
        return np.array([row[key] for row in rows])

    def perplexity(rows: list[Record], picks: np.ndarray) -> np.ndarray:
        loss, count = (column(key, rows)[picks].sum(-1) for key in ("loss", "loss_tokens"))
        return np.exp(loss / count.clip(min=1))

    n, scores, cases = len(records), column("score"), column("case")
    everything, draws = np.arange(n), np.random.default_rng(0).integers(n, size=(2000, n))
    ratios = perplexity(records, draws) / perplexity(baseline, draws)
    texts, lengths = [r["text"] for r in records], [len(r["token_ids"]) for r in records]
    resampled = np.percentile(scores[draws].mean(1), [2.5, 97.5]).tolist()
    return {
        "texts": n,
        "score": scores.mean(),
        "score_interval": wilson(scores.mean(), n) if scores.dtype == bool else resampled,
        "by_case": {case: scores[cases == case].mean() for case in dict.fromkeys(cases.tolist())},
        "perplexity": perplexity(records, everything),
        "ratio": perplexity(records, everything) / perplexity(baseline, everything),
        "ratio_interval": np.percentile(ratios, [2.5, 97.5]).tolist(),
        "repeats": np.mean([judges.repeats(r["token_ids"]) for r in records]),
        "distinct-2": judges.distinct(texts, 2),
        "loops": np.mean([judges.loops(text) for text in texts]),
        "odd spaces": np.mean([judges.has_odd_space(text) for text in texts]),
        "tokens": np.mean(lengths),
        "median tokens": np.median(lengths),
        "planned": column("planned_fraction").mean(),
        "surprise": column("surprise").mean(),
        "predicted energy": column("predicted_energy").mean(),
        **{name: column(name).mean() for name in OPTIONAL if name in records[0]},
        "ms/token": 1000 * column("seconds").sum() / max(1, sum(lengths)),
    }


def against_sample(texts: list[str]) -> Record:
    """How much a model trained on the bundled sample merely recites it."""
    corpus = "\n".join(read_corpus(DATA / "sample"))

    def share_known(n: int) -> float:
        known = set(judges.ngrams(corpus, n))
        grams = [gram for text in texts for gram in judges.ngrams(text, n)]
        return sum(gram in known for gram in grams) / max(1, len(grams))

    return {"known words": share_known(1), "copied 8-grams": share_known(8)}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def layout(table: Table, rows: dict[str, Record]) -> str:
    lines = []
    for name, row in rows.items():
        worst = min(row["by_case"], key=row["by_case"].get)
        cells = {
            "method": name,
            table.score: "{:.2f} ({:.2f}-{:.2f})".format(row["score"], *row["score_interval"]),
            **(
                {"worst": f"{row['by_case'][worst]:.2f} {worst}"} if len(row["by_case"]) > 1 else {}
            ),
            "perplexity": f"{row['perplexity']:.1f}",
            "x free": "{:.2f} ({:.2f}-{:.2f})".format(row["ratio"], *row["ratio_interval"]),
        }
        cells |= {
            key: f"{row[key]:.3f}"
            for key in ("repeats", "distinct-2", *table.columns)
            if key in row
        }
        cells["ms/token"] = f"{row['ms/token']:.0f}"
        lines.append(list(cells.values()))
    return markdown(list(cells), lines)


def plot(rows: dict[str, Record], path: Path) -> None:
    require("bench", "matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for mode in dict.fromkeys(name.partition(",")[0] for name in rows):
        points = {name: row for name, row in rows.items() if name.partition(",")[0] == mode}
        x, y = ([row[key] for row in points.values()] for key in ("ratio", "score"))
        (line,) = axes.plot(x, y, "-" if len(x) > 1 else "*", markersize=14, label=mode)
        axes.scatter(x, y, 12 * 2.5 ** np.arange(len(x)), color=line.get_color())
    for row in rows.values():
        if row["repeats"] > 0.2:  # which is no way to a low perplexity
            axes.text(row["ratio"], row["score"] - 0.07, "loops", ha="center")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="perplexity / free generation's", ylabel="on topic")
    axes.grid(alpha=0.3)
    axes.legend(title="larger dots: smaller gamma")
    figure.savefig(path)
