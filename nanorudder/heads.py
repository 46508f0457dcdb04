"""Heads on disk, their names on the command line, and costs.py's scores."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from nanorudder.checks import check, several
from nanorudder.cli import Parser, say, visible
from nanorudder.continuation import Continuation
from nanorudder.files import check_writable, digest, load_file, save_file
from nanorudder.runs import Run, open_run
from nanorudder.text import InputError, divide, read_examples, read_texts, tidy
from wm import Head


def weighted(name: str) -> tuple[str, float]:
    """NAME:2 is a name and a weight, unless a file is really called so."""
    stem, _, suffix = name.rpartition(":")
    try:
        weight = float(suffix)
    except ValueError:
        return name, 1.0
    if not stem or os.path.isfile(name):
        return name, 1.0
    check(weight=weight)
    return stem, weight


def check_names(names: list[str]) -> None:
    """Refuse a sentence file that is missing or empty."""
    for name in names:
        if Path(name).suffix != ".pt":
            read_examples(name)


def method_of(fit: Callable) -> str:
    """Changes whenever the fitting does: the file that holds it, and its constants as they are."""
    module: Any = inspect.getmodule(fit)
    numbers = {k: v for k, v in vars(module).items() if k.isupper() and isinstance(v, int | float)}
    return digest((inspect.getsource(module), numbers))


def kept_head(
    run: Run, name: str | Sequence[str], fit: Callable[..., dict[str, Any]], *settings: Any
) -> dict[str, Any]:
    """What `fit` gives for some sentences, from the run's folder if it is there already."""
    if isinstance(name, str | os.PathLike):
        label, path = os.fspath(name), Path(name)
        sentences = None if path.suffix == ".pt" else read_examples(label)
    else:
        lines = several(name)
        if not all(isinstance(line, str) for line in lines):
            raise InputError("a cost is learned from a name, or from a list of strings")
        sentences = divide([(f"sentence {n}", line) for n, line in enumerate(lines, 1)], "the list")
        label, path = sentences[0][0], Path("sentences")
    if sentences and run.folder is None:  # a run that lives only in memory
        return fit(run, *sentences, *settings) | {"name": label}
    if sentences:
        key = digest((sentences, settings, run.identity, method_of(fit)))
        path = run.folder / "heads" / f"{path.stem[:40]}-{key}.pt"
        if not path.exists():
            check_writable(path)
            say(f"fitting the head '{label}'")
            save_file(path, "head", fit(run, *sentences, *settings))
    saved = load_file(path, "head")
    if saved["run"] != run.identity:
        raise InputError(f"{path} was fitted on another run than {run.folder}")
    return saved | {"path": path, "name": label}


def restore(run: Run, weights: dict[str, Tensor], hidden: int) -> Head:
    head = Head(run.model.config.width, hidden)
    head.load_state_dict(weights)
    return head.requires_grad_(False).to(run.device)


def painted(run: Run, text: str, chances: Tensor) -> str:
    """The text on one line; on a terminal, the tokens above 0.5 are green."""
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    decoded, parts = Continuation("", run.tokenizer), []
    for token, chance in zip(run.tokenizer.encode(text), chances.tolist(), strict=True):
        done = len(decoded.text)
        decoded.add(token, {})
        piece = visible(json.dumps(decoded.text[done:], ensure_ascii=False)[1:-1])
        parts.append(f"\033[32m{piece}\033[0m" if colour and chance > 0.5 else piece)
    return "".join(parts)


def score(description: str | None, open_head: Callable, probabilities: Callable) -> None:
    """costs.py's command line."""
    parser = Parser(description)
    parser.add_run_flags()
    add = parser.add_argument
    add("--task", "--guard", required=True, metavar="NAME_OR_FILE", help="the example sentences")
    add("--hidden", type=int, default=0, help="hidden units; 0 is a linear head")
    add("--score", nargs="+", action="extend", default=[], metavar="TEXT", help="texts to judge")
    add("--score-file", type=Path, metavar="FILE", help="judge the output of plan.py --json")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    texts = [tidy(text) for text in args.score]
    texts += read_texts(args.score_file) if args.score_file else []

    check(hidden=args.hidden)
    check_names([args.task])
    run = open_run(args.run, args.model, args.device, args.dtype)
    head, saved = open_head(run, args.task, args.hidden, seed=args.seed)
    top = [run.tokenizer.decode([token]) for token in saved["actions"].topk(15).indices.tolist()]
    report = {"head": str(saved["path"]), "accuracy": saved["accuracy"], "top_tokens": top}
    if not args.json:
        print(f"{saved['path']}: accuracy {saved['accuracy']:.2f} on held-out states")
        print("top tokens:", *map(repr, top))
    scores = []
    for text in texts:
        chances = probabilities(run, head, text)
        mean = chances.mean().nan_to_num().item()
        share = (chances > 0.5).float().mean().nan_to_num().item()
        scores.append({"text": text, "mean_probability": mean, "share_above_half": share})
        if not args.json:
            print(f"{mean:.3f}  {share:4.0%} of tokens above 0.5  {painted(run, text, chances)}")
    if args.json:
        print(json.dumps(report | {"scores": scores}))
