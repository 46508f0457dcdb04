"""From the bench's records to figures with intervals, and to Markdown tables."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import console
import disk
from disk import DATA, HERE
from nanorudder.bench import judges
from nanorudder.bench.cases import Table
from runs import Run

Record = dict[str, Any]


def kept_row(run: Run, args: argparse.Namespace, name: str, measure: Callable[[], Any]) -> Any:
    """A measurement. It is made again only if its code, its data, its run or its flags change."""
    scripts = [HERE / f"{script}.py" for script in ("wm", "runs", "costs", "plan", "nce_train")]
    files = [*scripts, *HERE.glob("nanorudder/**/*.py"), *DATA.glob("[bc]*/**/*.*")]
    files += [DATA / "small-talk.txt", *run.folder.glob("residual.pt")]
    inputs = [file.read_bytes() for file in sorted(files)]
    flags = args.tune, args.times, args.most, args.seed, args.data
    key = disk.digest((inputs, run.identity, run.model.encoder.embedding.dtype, name, flags))
    path = args.out / "rows" / f"{key}.json"
    if not path.exists():
        console.say(name)
        disk.check_writable(path)
        result = json.dumps(measure()).encode()
        with disk.replacing(path) as file:
            file.write(result)
    return json.loads(path.read_text())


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

    n = len(records)
    scores = column("score")
    cases = column("case")
    everything = np.arange(n)
    draws = np.random.default_rng(0).integers(n, size=(2000, n))
    ratios = perplexity(records, draws) / perplexity(baseline, draws)
    texts = [r["text"] for r in records]
    lengths = [len(r["token_ids"]) for r in records]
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
        "copies": column("copies").mean(),
        "ms/token": 1000 * column("seconds").sum() / max(1, sum(lengths)),
    }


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
            "x the first row's": "{:.2f} ({:.2f}-{:.2f})".format(
                row["ratio"], *row["ratio_interval"]
            ),
        }
        cells |= {
            key: f"{row[key]:.3f}"
            for key in ("repeats", "distinct-2", *table.columns)
            if key in row
        }
        cells["ms/token"] = f"{row['ms/token']:.0f}"
        lines.append(list(cells.values()))
    return markdown(list(cells), lines)
