"""How a training is going: figures on held-out text, what they mean, and the log.

`evaluate` says how a world model is judged. The rest is plumbing, and is not needed to follow the
five scripts.

Shapes: N windows, T tokens in each, C state width, V vocabulary.
"""

import csv
import io
import json
import math
import shlex
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import disk
from bpe import Tokenizer
from console import InputError, say
from runs import Limit, Run
from wm import Prefixes, WorldModel, gumbel, sigreg, surprise

Figures = dict[str, float]

# ---------------------------------------------------------------------------------------------
# The figures.

AHEAD = 4  # steps that the predictor is asked to imagine
SAMPLE_TOKENS = 24


def effective_rank(z: Tensor) -> float:
    """How many directions the states (N, C) really use: near 1 when they have collapsed."""
    variances = torch.linalg.eigvalsh(z.cpu().T.cov()).clamp(min=0)
    return torch.special.entr(variances / variances.sum().clamp(min=1e-30)).sum().exp().item()


@torch.no_grad()
def evaluate(model: WorldModel, tokenizer: Tokenizer, tokens: Tensor, h: Tensor) -> Figures:
    """Figures on held-out windows (N, T) and their states (N, T, C)."""
    z = model.state(h)
    rollouts = list(model.rollouts(z, tokens, tokenizer.eos, AHEAD))

    # Does the token head read the same from an imagined state as from the real one?
    found: dict[str, list[Tensor]] = defaultdict(list)
    for row, window in enumerate(tokens):  # one at a time, since the logits are large
        real = model.logits(h[row]).log_softmax(-1)  # (T, V)
        found["real"].append(F.nll_loss(real[:-1], window[1:]))
        p, likeliest = real.exp(), real.max(-1).indices
        steps = AHEAD if row % 8 == 0 else 1  # the later steps in every window would be slow
        for step, (imagined, _) in enumerate(rollouts[:steps], 1):
            read = model.logits(model.state.to_h(imagined[row])).log_softmax(-1)  # (T - step, V)
            if step == 1:
                found["imagined"].append(F.nll_loss(read[:-1], window[2:]))
            agree = read.max(-1).indices == likeliest[step:]
            found[f"agreement_{step}"].append(agree.float().mean())
            found[f"kl_{step}"].append((p[step:] * (real[step:] - read)).sum(-1).mean())
    figures = {name: torch.stack(values).mean().item() for name, values in found.items()}
    nats = figures.pop("real")
    figures["perplexity"] = math.exp(min(nats, 700))
    figures["imagined_perplexity"] = math.exp(min(figures.pop("imagined"), 700))
    figures["nats_per_byte"] = nats / bytes_per_token(tokenizer, tokens[:, 1:])

    # Is an imagined state near the real one? "Nothing changes", or copying, is the baseline.
    for step, (imagined, same_document) in enumerate(rollouts, 1):
        figures[f"cosine_{step}"] = 1 - surprise(imagined, z[:, step:])[same_document].mean().item()
    figures["prediction_cosine"] = figures["cosine_1"]
    figures["copy_cosine"] = 1 - surprise(z[:, :-1], z[:, 1:])[rollouts[0][1]].mean().item()

    # Have the states collapsed? That would make them easy to predict, and useless.
    states = z.flatten(0, 1)
    some = (states - states.mean(0))[:: math.ceil(len(states) / 2048)]
    return figures | {
        "state_variance": states.var(0).mean().item(),
        "effective_rank": effective_rank(states),
        "sigreg": len(some) * sigreg(some, 256).item(),  # about 1 for Gaussian states
    }


def bytes_per_token(tokenizer: Tokenizer, tokens: Tensor) -> float:
    """The end of a document counts as one byte, as a line break would."""
    lengths = [len(tokenizer.spelling(token)) or 1 for token in tokens.flatten().tolist()]
    return sum(lengths) / len(lengths)


def bigram_perplexity(known: Tensor, held_out: Tensor, vocab: int) -> float:
    """Of a Kneser-Ney table from rows of tokens, on the tokens of `imagined_perplexity`."""
    discount = 0.75  # taken from each count, for the pairs that the table has not seen
    known = known[..., :500_000].cpu().long()
    first = held_out[:, 1:-1].flatten().cpu()
    second = held_out[:, 2:].flatten().cpu()
    pairs, counts = (known[..., :-1] * vocab + known[..., 1:]).unique(return_counts=True)
    place = torch.searchsorted(pairs, first * vocab + second).clamp(max=len(pairs) - 1)
    seen = (counts[place] - discount) * (pairs[place] == first * vocab + second)
    contexts = torch.bincount(pairs % vocab, minlength=vocab) + 0.1  # that each token has followed
    spare = discount * torch.bincount(pairs // vocab, minlength=vocab)[first] + 1e-6
    uses = torch.bincount(known[..., :-1].flatten(), minlength=vocab)[first] + 1e-6
    p = (seen + spare * contexts[second] / contexts.sum()) / uses
    return (-p.log().mean()).exp().item()


def short_sample(run: Run, seed: int) -> str:
    """What the model writes by itself, on one line. No byte that breaks a character is drawn."""
    tokenizer = run.tokenizer
    prefixes = Prefixes(run.model, [tokenizer.start])
    limit = Limit(run, SAMPLE_TOKENS)
    text = b""
    while limit.room:
        scores = prefixes.logits + gumbel([(seed, limit.room)], tokenizer.size, run.device)
        token = int(scores.where(limit.mask, -math.inf).argmax())
        prefixes.append([token])
        limit = limit.after(token)
        text += tokenizer.spelling(token) or b"\n"  # the end of a document has no bytes
    return repr(text.decode())


# ---------------------------------------------------------------------------------------------
# The log.

LOGGED = ["perplexity", "nats_per_byte", "imagined_perplexity"]  # of the figures
LOGGED += ["prediction_cosine", "effective_rank", "state_variance"]


class Log:
    """A row for each step: its losses, and at a checkpoint the main figures too.

    The rows are stored in run.pt. log.csv is written from them and never read, so a spreadsheet
    may do with it what it likes.
    """

    def __init__(self, stored: str = "[]") -> None:
        self.rows: list[Figures] = json.loads(stored)
        self.on_device: dict[int, dict[str, Tensor]] = {}

    def add(self, step: int, losses: dict[str, Tensor]) -> None:
        """Reading a loss would make the CPU wait for the GPU, so that is left for `fetch`."""
        self.on_device[step] = {name: loss.detach() for name, loss in losses.items()}

    def fetch(self) -> Figures:
        """Read all the new losses in one go. Gives those of the last step."""
        tensors = [loss for losses in self.on_device.values() for loss in losses.values()]
        values = iter(torch.stack(tensors).tolist())
        for step, names in self.on_device.items():
            losses = {name: next(values) for name in names}
            if not math.isfinite(sum(losses.values())):
                raise InputError(f"the loss is not finite at step {step}; try a lower --lr")
            self.rows.append({"step": step, **losses})
        self.on_device.clear()
        return losses

    def add_figures(self, figures: Figures) -> None:
        self.rows[-1] |= {name: figures[name] for name in LOGGED}

    def stored(self) -> str:
        return json.dumps(self.rows)

    def write(self, folder: Path) -> None:
        table = io.StringIO()
        columns = dict.fromkeys(name for row in self.rows for name in row)
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        for row in self.rows:
            writer.writerow({name: f"{x:.5g}" for name, x in row.items()} | {"step": row["step"]})
        try:
            with disk.replacing(folder / "log.csv") as file:
                file.write(table.getvalue().encode())
        except InputError as error:  # on Windows, while a spreadsheet has it open
            say(f"warning: {error}; run.pt keeps its rows for the next checkpoint")


def keep_old_log(folder: Path, step: int) -> None:
    """A run of an older format has its rows only in log.csv, which is about to begin anew."""
    with suppress(OSError):  # it may be gone, or be locked by a spreadsheet
        shutil.copyfile(folder / "log.csv", folder / f"log-to-step-{step}.csv")


# ---------------------------------------------------------------------------------------------
# What the figures mean.

COLLAPSED_RANK, COLLAPSED_VARIANCE = 3, 0.1
LAGGING = 1.5  # times the real perplexity
CLEAR_CHANGE = 1.03  # a smaller ratio of two perplexities is not worth acting on


def collapsed(figures: Figures) -> bool:
    few_directions = figures["effective_rank"] < COLLAPSED_RANK
    return few_directions or figures["state_variance"] < COLLAPSED_VARIANCE


def explain(run: Run) -> str:
    """Each figure with what it should be. One that is not says what that means."""
    figures = run.report
    lines = [
        "validation perplexity {perplexity:.1f}: lower is better",
        "that is {nats_per_byte:.3f} nats a byte, which does not depend on the tokenizer",
    ]
    if run.imagines:
        lines.append("imagined perplexity {imagined_perplexity:.1f}: it should come near that")
        if figures["imagined_perplexity"] > LAGGING * figures["perplexity"]:
            lines.append("  it does not: an imagined state lacks much that the real one knows")
        lines.append("a bigram table's {bigram_perplexity:.1f}: the imagined one should beat it")
        if figures["imagined_perplexity"] >= figures["bigram_perplexity"]:
            lines.append("  it does not: so far the last token says more than an imagined state")
        lines.append(
            "next-state cosine {prediction_cosine:.3f}: it should beat copying's {copy_cosine:.3f}"
        )
        if not figures["prediction_cosine"] > figures["copy_cosine"]:
            lines.append("  it does not: the predictor is no help to a plan, so plan with --real")
        lines.append(
            "1, 2 and 4 steps ahead: cosine {cosine_1:.2f}, {cosine_2:.2f}, {cosine_4:.2f}; the "
            "same likeliest token {agreement_1:.0%}, {agreement_2:.0%}, {agreement_4:.0%}"
        )
        if math.isnan(figures["cosine_4"]):
            lines.append("  nan: no held-out document has that many tokens")
    lines.append("effective rank {effective_rank:.0f} of {width}: near 1 would be a collapse")
    lines.append("variance {state_variance:.2f}: it should stay well above 0")
    if collapsed(figures):
        lines.append("  the states have collapsed: a head cannot tell one text from another")
    text = "\n  ".join(lines).format(**figures, width=run.model.config.width)
    return f"{run.folder}:\n  {text}"


def steering_command(run: Run) -> str:
    folder = shlex.quote(run.folder.as_posix())
    return f"steer it with three sentences of your own: plan.py --run {folder} --task FILE"


def next_step(run: Run, log: Log) -> str:
    """The one thing to do after a training from scratch."""
    curve = {int(row["step"]): row["perplexity"] for row in log.rows if "perplexity" in row}
    last = max(curve)
    earlier = [perplexity for step, perplexity in curve.items() if step <= 0.8 * last]
    improving = not earlier or min(earlier) > CLEAR_CHANGE * curve[last]
    overfits = curve[last] > CLEAR_CHANGE * run.report["perplexity"]
    behind = run.imagines and run.report["imagined_perplexity"] >= run.report["bigram_perplexity"]
    if overfits:
        return "get more text, since the model has begun to learn this corpus by heart"
    if improving:
        flags = f"--resume --out {shlex.quote(run.folder.as_posix())} --steps {2 * last}"
        return f"train longer, since it is still improving: train.py {flags}"
    if collapsed(run.report):
        return "train again, with --sigreg-z and a lower --wm"
    if behind:
        return "get more text, since more steps no longer help"
    return steering_command(run)


def conclusion(run: Run, log: Log) -> str:
    """Which weights the run writes with, if not its last, and what to do next."""
    advice = f"next: {next_step(run, log)}"
    if log.rows[0]["step"] > 1:  # it began in an earlier release, so its curve is no guide
        advice = "next: for true figures, train a new run; this one has seen its held-out text"
    last = log.rows[-1]
    if run.report["step"] == last["step"]:
        return advice
    return (
        f"the run writes with its best weights, of step {run.report['step']}; by step "
        f"{last['step']} the validation perplexity had risen to {last['perplexity']:.1f}\n{advice}"
    )
