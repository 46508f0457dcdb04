"""Train a language model and its world model together.

    loss = cross-entropy + wm * (squared error + KL + lambda * SIGReg(z), with --sigreg-z)

The predictor imagines the next state. The squared error asks it to be near the real one; the KL
asks it to say the same about the next token, which is what a planner needs. The error also pulls on
the real state, so the encoder keeps what lasts, such as the subject. It would be smallest if every
state were the same, so the encoder gets only a share of that pull, and SIGReg keeps z spread out.
The recipe follows Balestriero and LeCun's "LeJEPA" (2025); the optimiser is Jordan et al.'s Muon.

The file reads in the order it runs: the corpus, the loss, the loop, the report, the saved run.

    python train.py --wm 1 --sigreg-z                     # from scratch, on the bundled sample
    python train.py --wm 1 --sigreg-z --data my_texts/
    python train.py --model HuggingFaceTB/SmolLM2-135M    # only the predictor; needs the package
"""

import argparse
import copy
import hashlib
import itertools
import math
import os
import random
import re
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import console
import disk
import runs
from bpe import BPE, Tokenizer, learn_merges, word_pattern
from console import InputError, Parser, number, say
from disk import DATA
from runs import OUT, Run
from wm import Config, Encoder, WorldModel, effective_rank, sigreg, surprise

# Shapes: B or N windows, T tokens in each, C state width, V vocabulary.

STEPS = 500
ROLLOUT = 2  # steps that the predictor is trained to take without seeing a real state
SHARE = 0.3  # of the world model's gradient that reaches the encoder: all of it empties the states
SIGREG_WEIGHT = 10.0  # lambda: more makes z more Gaussian, and raises perplexity
SPARSE = 4  # the KL and SIGReg are slow, so they see one position in so many
WARMUP_STEPS = 30
# The learning rate never decays; the saved model is a moving average of the weights instead. No
# step then depends on --steps, so a finished run can be resumed and made longer.
AVERAGE_OVER = 0.1  # about this share of the steps so far
PRINT_EVERY, FIRST_SAVE, SAVE_EVERY = 25, 10, 100
Losses = dict[str, Tensor]  # the parts of the loss, each with its weight in it


# ---------------------------------------------------------------------------------------------
# The corpus: files, then documents, then one stream of tokens.

CORPUS_LIMIT = 2_000_000_000  # bytes
BPE_BYTES = 5_000_000  # the merges are learned on this much of the corpus
HELD_OUT = 0.05  # share of the tokens
END_MARKER = "<|endoftext|>"  # which some corpora have between their documents


@dataclass
class Corpus:
    tokenizer: BPE
    stream: Tensor  # (tokens,) each document follows an end token
    identity: str  # a digest of the tokens: the same however the files were saved


def corpus_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, and those to skip: hidden, empty, or of another type."""
    files = [path] if os.path.exists(path) else []
    skipped: list[Path] = []
    if os.path.isdir(path):
        files = []
        for file in filter(Path.is_file, sorted(path.rglob("*"))):
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            known = file.suffix.lower() in (".txt", ".md", *disk.READERS)
            (files if known and not hidden and file.stat().st_size else skipped).append(file)
    if not files:
        raise InputError(f"found no text at {path} (.txt, .md, {', '.join(disk.READERS)})")
    disk.check_size(path, sum(file.stat().st_size for file in files), CORPUS_LIMIT)
    return files, skipped


def read_corpus(
    path: Path,
    tell: Callable[[str], object] = lambda message: None,
    marker: str | None = END_MARKER,
) -> list[str]:
    """Documents: a text file is one, so is each record, and a folder holds such files."""
    files, skipped = corpus_files(path)
    texts: list[str] = []
    for file in list(files):
        try:
            if file.suffix.lower() in disk.READERS:
                texts += disk.read_texts(file, CORPUS_LIMIT)
            else:
                texts.append(disk.tidy(disk.read_text(file, CORPUS_LIMIT)))
        except disk.OtherContents as error:
            blank = str(error).endswith(" is empty")
            if file == path or (file.suffix.lower() == ".jsonl" and not blank):
                raise
            tell(f"skipping {error}")  # such as a blank file, or a folder's metadata.json
            files.remove(file)
            skipped.append(file)
    empty = texts.count("")
    if marker:
        between = re.compile(rf" ?{re.escape(marker)} ?")
        texts = [part.strip("\n") for text in texts for part in between.split(text)]
    documents = [text for text in texts if text]
    some = ", ".join(str(file.relative_to(path)) for file in skipped[:3])
    tell(
        f"{path}: read {len(documents):,} documents from {len(files):,} files; skipped "
        f"{empty:,} empty documents and {len(skipped):,} files"
        + (f" (such as {some})" if skipped else "")
    )
    return documents


def shuffled(documents: list[str]) -> list[str]:
    """A fixed random order, since corpora often come sorted by subject."""
    return random.Random(0).sample(documents, len(documents))


def token_stream(documents: list[str], tokenizer: Tokenizer) -> Tensor:
    tokens = array("i", [] if documents else [tokenizer.eos])
    for document in console.progress(shuffled(documents), len(documents), "tokenising"):
        tokens.append(tokenizer.eos)
        tokens.extend(tokenizer.encode(document))
    return torch.frombuffer(tokens, dtype=torch.int32)


def tokenised(documents: list[str], vocab: int, tokenizer: BPE | None) -> Corpus:
    """With a resumed run's tokenizer, or else with one that is learned here."""
    if tokenizer is None:
        start = "\n".join(shuffled(documents))[:BPE_BYTES].encode()[:BPE_BYTES]
        merges = learn_merges(start.decode(errors="ignore"), vocab, word_pattern())
        tokenizer = BPE(merges, word_pattern())
    stream = token_stream(documents, tokenizer)
    identity = hashlib.sha256(stream.numpy().tobytes() + repr(tokenizer.merges).encode())
    return Corpus(tokenizer, stream, identity.hexdigest())


def split(stream: Tensor, window: int, name: object) -> tuple[Tensor, Tensor]:
    """The tokens to train on, and those held out."""
    held_out = max(int(HELD_OUT * len(stream)), window)
    if len(stream) < held_out + window:
        raise InputError(f"{name} is too small: {len(stream)} tokens, and {2 * window} are needed")
    return stream[:-held_out], stream[-held_out:]


def spread_windows(stream: Tensor, window: int, most: int) -> Tensor:
    """Up to `most` windows (N, window) that do not overlap, from all over the stream."""
    windows = stream.unfold(0, window, window)
    return windows[torch.linspace(0, len(windows) - 1, min(most, len(windows))).long()].long()


# ---------------------------------------------------------------------------------------------
# The loss.


def prediction_loss(
    model: WorldModel, z: Tensor, tokens: Tensor, eos: int, token_head: Tensor, every: int
) -> tuple[Tensor, Tensor]:
    """How far the imagined states are from the real ones (B, T, C), and from what those say."""

    def log_p(states: Tensor) -> Tensor:
        return F.linear(model.state.to_h(states[:, ::every]), token_head).float().log_softmax(-1)

    def mean(x: Tensor, inside: Tensor) -> Tensor:
        return (x * inside).sum() / inside.sum().clamp(min=1)

    steps = min(ROLLOUT, z.size(1) - 1)
    rollouts = list(model.rollouts(z, tokens, eos, steps))
    error = z.new_zeros(())
    for step, (imagined, inside) in enumerate(rollouts, 1):
        error = error + mean((imagined - z[:, step:]).square().mean(-1), inside) / steps
    imagined, inside = rollouts[0]
    kl = F.kl_div(log_p(imagined), log_p(z[:, 1:].detach()), reduction="none", log_target=True)
    return error, mean(kl.sum(-1), inside[:, ::every])


def joint_loss(
    model: WorldModel, windows: Tensor, eos: int, args: argparse.Namespace, setup: "Setup"
) -> Losses:
    tokens = windows[:, :-1]  # (B, T)
    following = windows[:, 1:]
    # Only the products are rounded; weights, states and losses stay in float32.
    rounded = args.dtype == "bfloat16"  # torch 2.8 can cache a weight's cast without its gradient
    with torch.autocast(windows.device.type, torch.bfloat16, rounded, cache_enabled=False):
        h = model.encoder(tokens)
        logits = model.logits(h)
    losses = {"cross_entropy": F.cross_entropy(logits.flatten(0, 1), following.flatten())}
    if args.wm:
        # The same numbers as h, with a share of the gradient. The map to z is not trained: it
        # would learn to drop whatever is hard to predict.
        z = model.state(h.detach().lerp(h, args.share))
        token_head = model.encoder.token_head.detach()
        error, kl = prediction_loss(model, z, tokens, eos, token_head, SPARSE)
        losses["error"] = args.wm * error
        losses["kl"] = args.wm * kl
    if args.wm and args.sigreg_z:
        some = setup.gathered(z[:, SPARSE // 2 :: SPARSE].flatten(0, 1))
        # The mean is left free: through it the token head knows the common tokens.
        losses["sigreg"] = args.wm * SIGREG_WEIGHT * sigreg(some - some.mean(0))
    return losses | setup.added_loss(model, tokens, h, args)


# ---------------------------------------------------------------------------------------------
# The loop.


class Muon(torch.optim.Optimizer):
    """Momentum, then orthogonalise each weight matrix's update (Jordan et al., 2024).

    It takes a tiny transformer much further than AdamW in the same minutes. PyTorch's own version
    iterates in bfloat16, which is slow on CPUs without hardware for it.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @staticmethod
    def orthogonalise(update: Tensor) -> Tensor:
        """Newton-Schulz steps that bring every singular value near 1."""
        tall = update.size(0) > update.size(1)
        x = update.T if tall else update
        x = x / (x.norm() + 1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
        return x.T if tall else x

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        momentum = 0.95
        for group in self.param_groups:
            for matrix in group["params"]:
                velocity = self.state[matrix].setdefault("velocity", torch.zeros_like(matrix))
                velocity.lerp_(matrix.grad, 1 - momentum)
                update = self.orthogonalise(matrix.grad.lerp(velocity, momentum))  # Nesterov
                scale = max(1, matrix.size(0) / matrix.size(1)) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * scale)


def optimise(
    parts: list[nn.Module],
    optimizers: list[torch.optim.Optimizer],
    steps: range,
    loss_at: Callable[[int], Losses],
    rate_at: Callable[[int], float],
    clip: float = 1.0,
    share_gradients: Callable[[list[nn.Module]], object] = lambda parts: None,
) -> Iterator[tuple[int, Losses]]:
    """The training loop, for a whole model or for a predictor alone. Yields after each step."""
    for step in steps:
        losses = loss_at(step)
        loss = torch.stack(list(losses.values())).sum()
        for part in parts:
            part.zero_grad()
        loss.backward()
        share_gradients(parts)
        # Each part is clipped alone, so that the predictor's gradient never shrinks the encoder's.
        norms = [nn.utils.clip_grad_norm_(part.parameters(), clip) for part in parts]
        if not sum(norms, loss).isfinite():
            raise InputError(f"the loss is not finite at step {step}; try a lower --lr")
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * group.get("pace", 1) * rate_at(step)
            optimizer.step()
        yield step, {"loss": loss, **losses}


class Training:
    """A model that is trained from scratch, and everything else that a checkpoint must hold."""

    def __init__(self, args: argparse.Namespace, corpus: Corpus, setup: "Setup") -> None:
        self.args = args
        self.corpus = corpus
        self.setup = setup
        self.step = 0
        self.train, self.held_out = split(corpus.stream, args.context + 1, corpus_path(args))
        config = Config(
            vocab=corpus.tokenizer.size,
            width=args.width,
            layers=args.layers,
            heads=args.width // 32,
            kv_heads=args.width // 32,
            head_width=32,
            hidden=2 * args.width,
            context=args.context,
            dropout=0.1,
        )
        weights = args.width * (config.vocab + 10 * args.width * args.layers)
        activations = args.batch * args.context * (3 * config.vocab + 20 * args.width * args.layers)
        needed = 4 * (5 * weights + activations / setup.processes)
        console.check_memory(needed, "this training", args.device)

        with console.seeded(args.seed):
            self.model = setup.model(config, args).to(args.device)
        self.model.state.requires_grad_(False)
        self.model.predictor.requires_grad_(args.wm > 0)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()
        matrices = {p: None for p in self.model.encoder.blocks.parameters() if p.dim() == 2}
        others = [p for p in self.model.parameters() if p not in matrices]
        self.optimizers = [
            Muon(list(matrices), lr=args.lr, weight_decay=0.1),
            torch.optim.AdamW(others, lr=args.lr / 4, betas=(0.9, 0.95), weight_decay=0.1),
        ]

    def batch_at(self, step: int) -> tuple[Tensor, int]:
        """Random windows (B, T + 1), and a seed for dropout. A resumed run gets the same."""
        args = self.args
        generator = torch.Generator().manual_seed(args.seed * 1_000_003 + step)
        starts = torch.randint(len(self.train) - args.context, (args.batch, 1), generator=generator)
        starts = starts[self.setup.rank :: self.setup.processes]
        windows = self.train[starts + torch.arange(args.context + 1)].long().to(args.device)
        return windows, int(torch.randint(2**31, (), generator=generator)) + self.setup.rank

    def loss_at(self, step: int) -> Losses:
        windows, seed = self.batch_at(step)
        with console.seeded(seed, self.args.device):
            return joint_loss(self.model, windows, self.corpus.tokenizer.eos, self.args, self.setup)

    def steps(self) -> Iterator[Losses]:
        """Train up to --steps, and keep the moving average of the weights."""
        for step, losses in optimise(
            parts=list(self.model.children()),
            optimizers=self.optimizers,
            steps=range(self.step + 1, self.args.steps + 1),
            loss_at=self.loss_at,
            rate_at=lambda step: min(1, step / WARMUP_STEPS),
            share_gradients=self.setup.share_gradients,
        ):
            self.step = step
            pairs = zip(self.average.parameters(), self.model.parameters(), strict=True)
            for mean, weight in pairs:
                mean.lerp_(weight.detach(), min(1, 1 / (AVERAGE_OVER * self.step)))
            yield losses


def train_from_scratch(args: argparse.Namespace, folder: Path, setup: "Setup") -> Run | None:
    """From the corpus to the saved run, which is returned if any step was left to take."""
    training = start_or_resume(args, folder, setup)
    size = sum(p.numel() for p in training.model.parameters() if p.requires_grad)
    say(f"{folder}: {size / 1e6:.1f}M parameters, {len(training.train):,} tokens, on {args.device}")
    if training.step >= args.steps:
        say(f"{folder} has had {training.step} steps already; a higher --steps trains it further")
    log = Log(folder, training.step) if setup.rank == 0 else None
    interrupts: list[int] = []
    start = time.perf_counter()
    run = None
    with console.on_interrupts(lambda kind, _: interrupts.append(kind)):  # Ctrl-C waits for a save
        for done, losses in enumerate(training.steps(), 1):
            step = training.step
            stop = bool(setup.pool(torch.tensor(float(len(interrupts)), device=args.device)))
            saves = stop or step in (FIRST_SAVE, args.steps) or step % SAVE_EVERY == 0
            figures = {name: loss.item() for name, loss in losses.items()}
            if saves or step % PRINT_EVERY == 0:
                speed = done * args.batch * args.context / (time.perf_counter() - start)
                parts = "  ".join(f"{name} {value:.3f}" for name, value in figures.items())
                say(f"step {step} of {args.steps}: {parts}  ({speed:,.0f} tokens/s)")
            if log and saves:
                run = save(training, folder)
                figures |= {name: run.report[name] for name in LOGGED_AT_SAVES}
                say(f"  saved; validation perplexity {run.report['perplexity']:.1f}")
            if log:
                log.add(step, figures)
            if stop:
                say(f"to go on: train.py --resume --out {folder}")
                raise KeyboardInterrupt
    return run


# ---------------------------------------------------------------------------------------------
# The report: figures on held-out text, and the log.

FIGURES = (
    "validation perplexity {perplexity:.1f}: lower is better",
    "imagined perplexity {imagined_perplexity:.1f}: it should come near that",
    "a bigram table's {bigram_perplexity:.1f}: the imagined one should beat it",
    "next-state cosine {prediction_cosine:.3f}: it should beat copying's {copy_cosine:.3f}",
    "effective rank {effective_rank:.0f} of {width}: near 1, the states would have collapsed",
    "variance {state_variance:.2f}: it should stay well above 0",
)
LOGGED = ("loss", "cross_entropy", "error", "kl", "sigreg")  # at every step
LOGGED_AT_SAVES = ("perplexity", "imagined_perplexity", "prediction_cosine", "effective_rank")


class Log:
    """out/NAME/log.csv: a row for each step. A resumed run keeps the rows up to its checkpoint."""

    def __init__(self, folder: Path, step: int = 0) -> None:
        self.path = folder / "log.csv"
        lines = self.path.read_text(errors="replace").splitlines() if self.path.exists() else []
        kept = [line for line in lines if (n := re.match(r"\d+", line)) and int(n[0]) <= step]
        header = ",".join(("step", *LOGGED, *LOGGED_AT_SAVES))
        with disk.replacing(self.path) as file:
            file.write("".join(f"{line}\n" for line in [header, *kept]).encode())

    def add(self, step: int, figures: dict[str, float]) -> None:
        names = (*LOGGED, *LOGGED_AT_SAVES)
        cells = [f"{figures[name]:.5g}" if name in figures else "" for name in names]
        with disk.writing_to(self.path), self.path.open("a", newline="") as file:
            file.write(",".join([str(step), *cells]) + "\n")


@torch.no_grad()
def evaluate(
    model: WorldModel, tokens: Tensor, h: Tensor, eos: int, steps: int = 1
) -> dict[str, float]:
    """Figures on held-out windows (N, T) and their states (N, T, C), up to `steps` ahead."""
    z = model.state(h)
    rollouts = list(model.rollouts(z, tokens, eos, steps))
    found: dict[str, list[Tensor]] = {}
    for row, following in enumerate(tokens):  # one at a time, since the logits are large
        real = model.logits(h[row]).log_softmax(-1)
        figures = {"perplexity": F.nll_loss(real[:-1], following[1:])}
        for step, (imagined, _) in enumerate(rollouts, 1):
            read = model.logits(model.state.to_h(imagined[row])).log_softmax(-1)
            if step == 1:
                figures["imagined_perplexity"] = F.nll_loss(read[:-1], following[2:])
            agree = real[step:].argmax(-1) == read.argmax(-1)
            figures[f"kl_{step}"] = (real[step:].exp() * (real[step:] - read)).sum(-1).mean()
            figures[f"agreement_{step}"] = agree.float().mean()
        for name, value in figures.items():
            found.setdefault(name, []).append(value)
    report = {name: torch.stack(values).mean().item() for name, values in found.items()}
    for name in ("perplexity", "imagined_perplexity"):
        report[name] = math.exp(min(report[name], 700))

    predicted, same_document = rollouts[0]
    states = z.flatten(0, 1)
    some = (states - states.mean(0))[:: math.ceil(len(states) / 2048)]
    return report | {
        "prediction_cosine": 1 - surprise(predicted, z[:, 1:])[same_document].mean().item(),
        "copy_cosine": 1 - surprise(z[:, :-1], z[:, 1:])[same_document].mean().item(),
        "state_variance": states.var(0).mean().item(),
        "effective_rank": effective_rank(states),
        "encoder_rank": effective_rank(h.flatten(0, 1)),
        "sigreg": len(some) * sigreg(some, 256).item(),
    }


def bigram_perplexity(known: Tensor, held_out: Tensor, vocab: int) -> float:
    """Of a Kneser-Ney table from some tokens, on the tokens that `imagined_perplexity` scores."""
    discount = 0.75  # taken from each count, for the pairs that the table has not seen
    known = known[: 10**7].cpu().long()
    first = held_out[:, 1:-1].flatten().cpu()
    second = held_out[:, 2:].flatten().cpu()
    pairs, counts = (known[:-1] * vocab + known[1:]).unique(return_counts=True)
    place = torch.searchsorted(pairs, first * vocab + second).clamp(max=len(pairs) - 1)
    seen = (counts[place] - discount) * (pairs[place] == first * vocab + second)
    contexts = torch.bincount(pairs % vocab, minlength=vocab) + 0.1  # that each token has followed
    spare = discount * torch.bincount(pairs // vocab, minlength=vocab)[first] + 1e-6
    uses = torch.bincount(known[:-1], minlength=vocab)[first] + 1e-6
    p = (seen + spare * contexts[second] / contexts.sum()) / uses
    return (-p.log().mean()).exp().item()


def explain(run: Run) -> str:
    """Each figure on a line, with what it should be."""
    shown = [line for line in FIGURES if run.imagines or not re.search("imagined|cosine", line)]
    return "\n".join(f"  {line}" for line in shown).format(
        **run.report, width=run.model.config.width
    )


# ---------------------------------------------------------------------------------------------
# The saved run, and resuming it.

BACKGROUND_STATES = 8192  # of ordinary text, that a run keeps: more make better heads, and slower


@torch.no_grad()
def take_background(model: WorldModel, h: Tensor) -> tuple[Tensor, Tensor]:
    """From the states (N, C) of ordinary text: some for heads, and each token's frequency."""
    model.state.fit_inverse(h)
    background = h[:: math.ceil(len(h) / BACKGROUND_STATES)]
    totals = [model.logits(chunk).softmax(-1).sum(0) for chunk in background.split(128)]
    return background, torch.stack(totals).sum(0) / len(background)


def save(training: Training, folder: Path) -> Run:
    """Write run.pt: the averaged weights, their report, and all that --resume needs."""
    args = training.args
    tokenizer = training.corpus.tokenizer
    model = copy.deepcopy(training.average)
    count = 2 * BACKGROUND_STATES // args.context + 1
    seen = spread_windows(training.train, args.context, count).to(args.device)
    unseen = spread_windows(training.held_out, args.context, 256).to(args.device)
    h = model.encoder(seen)
    if not h.isfinite().all():
        raise InputError(f"training diverged by step {training.step}; try a lower --lr")
    with console.seeded(args.seed, args.device):
        imagines = training.setup.second_stage(training, model, seen, h) or args.wm > 0
        background, frequency = take_background(model, h.flatten(0, 1))
        unseen_h = model.encoder(unseen)
        report = evaluate(model, unseen, unseen_h, tokenizer.eos)
        report["bigram_perplexity"] = bigram_perplexity(training.train, unseen, tokenizer.size)
        report |= training.setup.added_figures(model, unseen, unseen_h)
    origin = {
        "merges": tokenizer.merges,
        "words": tokenizer.words.pattern,
        "parts": args.parts,
        "imagines": imagines,
    }
    run = Run(folder, model, tokenizer, origin, background, frequency, report)
    state = {
        "step": training.step,
        "steps": args.steps,
        "recipe": {name: getattr(args, name) for name in RECIPE},
        "corpus": training.corpus.identity,
        "weights": training.model.state_dict(),
        "average": training.average.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in training.optimizers],
    }
    runs.save_run(run, state)
    return run


def start_or_resume(args: argparse.Namespace, folder: Path, setup: "Setup") -> Training:
    if not args.resume:
        args.steps = args.steps or STEPS
        return Training(args, setup.corpus(args, None), setup)

    saved = setup.load(folder)
    state = saved["training"]
    if not state:
        raise InputError(f"--resume: {folder} was fitted on a frozen model, in one go")
    recipe = state["recipe"] | {"data": args.data or state["recipe"]["data"]}  # it may have moved
    known = recipe | recipe["parts"]
    for name in sorted(args.given - {"resume", "out", "steps", "device"}):
        if getattr(args, name) != known.get(name):
            kept = f"; the run has {known[name]}" if name in known else ""
            say(f"warning: --resume does not use --{name.replace('_', '-')}{kept}")
    for name in RECIPE:
        setattr(args, name, recipe[name])
    args.steps = args.steps or state["steps"]
    if args.data and not os.path.exists(args.data):
        raise InputError(f"--resume: {args.data} is gone; if it has moved, give --data")
    corpus = setup.corpus(args, BPE(saved["origin"]["merges"], saved["origin"]["words"]))
    if corpus.identity != state["corpus"]:
        raise InputError(f"--resume: {corpus_path(args)} has changed since the run was trained")

    training = Training(args, corpus, setup)
    training.step = state["step"]
    training.model.load_state_dict(state["weights"])
    training.average.load_state_dict(state["average"])
    for optimizer, kept_state in zip(training.optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(kept_state)
    return training


# ---------------------------------------------------------------------------------------------
# On a frozen encoder, such as a pretrained one, only the predictor learns. Nothing can collapse:
# the states are simply whitened. The package's --model gathers the states, and then calls this.

STATES_A_STEP = 96  # --steps follows the number of states: more steps learn them by heart
PAIRS = 432  # of a state and the next, in a step
RIDGE = 0.02  # holds back the least-squares start, in directions that few states use
SCARCE = 18  # states for each input; with fewer, the ridge stays as if there were so many
KL_WEIGHT = 0.15  # beside the squared error, which learns more from few states
KL_TOKENS = 2048  # the commonest, which the KL reads: more are truer, and slower
# AdamW moves every weight equally far, so a wider layer's output moves further, and can blow up.
RATE, RATE_WIDTH = 1e-3, 576  # the learning rate, and the width past which it shrinks


@torch.no_grad()
def fit_linear_part(model: WorldModel, tokens: Tensor, z: Tensor) -> None:
    """Least squares gives it at once, which leaves the gradient steps for the rest."""
    predictor = model.predictor
    xx = xy = z.new_zeros(())
    for actions, states in zip(tokens[:, 1:].split(64), z.split(64), strict=True):
        x = predictor.inputs(states[:, :-1], model.action(actions)).flatten(0, 1)
        xx = xx + x.T @ x
        xy = xy + x.T @ states[:, 1:].flatten(0, 1)
    ridge = RIDGE * max(tokens.numel(), SCARCE * len(xx)) * torch.eye(len(xx))
    predictor.direct.weight.copy_(torch.linalg.solve(xx.cpu() + ridge, xy.cpu()).T)
    predictor.keep.zero_()
    predictor.gate_up.weight.mul_(0.4)  # the rest starts small, or its first steps undo this fit


def fit_world_model(
    model: WorldModel, tokens: Tensor, h: Tensor, eos: int, steps: int = 0
) -> list[dict[str, float]]:
    """On windows (N, T) and their states (N, T, C). Gives each step's losses."""
    model.state.requires_grad_(False).whiten(h.flatten(0, 1))
    model.state.fit_inverse(h.flatten(0, 1))
    z = model.state(h)
    fit_linear_part(model, tokens, z)

    length = h.size(1) - 1
    order = torch.randperm(len(z) * length)  # each pair is seen once before any is seen again
    common = torch.bincount(tokens.flatten()).argsort(descending=True, stable=True)[:KL_TOKENS]

    def loss_at(step: int) -> Losses:
        pairs = order[(step * PAIRS + torch.arange(PAIRS)[:, None]) % len(order)]
        at = pairs // length, pairs % length + torch.arange(2)
        token_head = model.encoder.token_head[torch.cat((common, tokens[at].flatten())).unique()]
        with torch.autocast(z.device.type, torch.bfloat16, token_head.dtype == torch.bfloat16):
            error, kl = prediction_loss(model, z[at], tokens[at], eos, token_head, 1)
        return {"error": error, "kl": KL_WEIGHT * kl}

    def rate_at(step: int) -> float:
        return min((step + 1) / 10, 1 - step / steps)

    weights = list(model.predictor.requires_grad_().parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in weights if p.dim() == 2]},
        {"params": [p for p in weights if p.dim() != 2], "pace": 10},  # gains have further to go
    ]
    rate = RATE * min(1, RATE_WIDTH / z.size(-1))
    optimizer = torch.optim.AdamW(groups, rate, (0.9, 0.95), weight_decay=0.3, fused=z.is_cpu)
    steps = steps or max(1, tokens.numel() // STATES_A_STEP)
    loop = optimise([model.predictor], [optimizer], range(steps), loss_at, rate_at, clip=math.inf)
    return [
        {name: loss.item() for name, loss in losses.items()}
        for _, losses in console.progress(loop, steps, "fitting")
    ]


# ---------------------------------------------------------------------------------------------
# The command line.

# The settings that define a training, which --resume takes from the run itself.
RECIPE = ["wm", "sigreg_z", "data", "seed", "batch", "lr", "layers", "width", "context", "vocab"]
RECIPE += ["dtype", "share", "reader", "parts", "afterwards"]


def corpus_path(args: argparse.Namespace) -> Path:
    return Path(args.data or DATA / "sample")


def folders_for(args: argparse.Namespace) -> Iterator[Path]:
    """Where the run may go. Never to a folder that holds a run already, except to resume it."""
    if args.resume:
        folder = Path(args.out) if args.out else runs.latest_run(certain=True)
        if args.model or folder is None or not os.path.exists(folder / "run.pt"):
            raise InputError(f"--resume: no run trained from scratch in {args.out or OUT}")
        yield folder
    elif args.out:
        if os.path.exists(Path(args.out) / "run.pt"):
            raise InputError(f"{args.out} holds a run; add --resume, or choose another --out")
        yield Path(args.out)
    else:
        name = args.name or f"wm{args.wm:g}" + ("-sz1" if args.sigreg_z else "")
        folders = (OUT / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        yield from (folder for folder in folders if not os.path.exists(folder / "run.pt"))


class Setup:
    """Each place where the package adds to a training, with what happens there without it."""

    rank = 0  # under torchrun: this process's number,
    processes = 1  # and how many share each batch

    def parse(self, parser: Parser, argv: list[str]) -> argparse.Namespace:
        return console.parse_plain(parser, argv)

    @contextmanager
    def folder(self, args: argparse.Namespace) -> Iterator[Path]:
        folder = next(folders_for(args))
        disk.check_writable(folder / "run.pt")
        yield folder

    def load(self, folder: Path) -> dict[str, Any]:
        return runs.load_plain(folder)

    def corpus(self, args: argparse.Namespace, tokenizer: BPE | None) -> Corpus:
        if args.reader != disk.FORMAT or args.afterwards:
            console.needs_package("resuming this run")
        return tokenised(read_corpus(corpus_path(args), tell=say), args.vocab, tokenizer)

    def model(self, config: Config, args: argparse.Namespace) -> WorldModel:
        return WorldModel(Encoder(config))

    def added_loss(self, model: Any, tokens: Tensor, h: Tensor, args: argparse.Namespace) -> Losses:
        return {}

    def added_figures(self, model: Any, tokens: Tensor, h: Tensor) -> dict[str, float]:
        return {}

    def pool(self, x: Tensor) -> Tensor:
        """The mean over the processes."""
        return x

    def gathered(self, x: Tensor) -> Tensor:
        """The rows of all the processes."""
        return x

    def share_gradients(self, parts: list[nn.Module]) -> None:
        """Average them over the processes."""

    def second_stage(self, training: Training, model: Any, tokens: Tensor, h: Tensor) -> bool:
        """Says whether it has fitted a predictor on the finished encoder."""
        return False

    def fit_pretrained(self, args: argparse.Namespace, folder: Path) -> Run:
        console.needs_package("--model")

    def show(self, run: Run) -> None:
        print(f"{run.folder}:\n{explain(run)}")


def parse(argv: list[str], setup: Setup) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--wm", type=number(float), default=1.0, help="weight of the world model's loss; 0: none")
    add("--sigreg-z", action="store_true", help="keep z spread out like a Gaussian")
    add("--data", help="a text file, a file of records with a text field, or a folder of those")
    add("--model", metavar="NAME", help="freeze this pretrained model: hub name or folder")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under out/)")
    defaults = f"(default: {STEPS}; with --model, one for {STATES_A_STEP} states)"
    add("--steps", type=number(int, 1), help=f"updates, in all {defaults}")
    add("--resume", action="store_true", help="continue --out, or the latest run")
    add("--layers", type=number(int, 1, 256), default=3, help="transformer blocks")
    add("--width", type=number(int, 32, 8192), default=128, help="width of the states")
    add("--context", type=number(int, 8, 65536), default=64, help="tokens that the encoder sees")
    add("--vocab", type=number(int, 257, 1e6), default=3072, help="most tokens for the BPE")
    add("--batch", type=number(int, 2, 65536), default=32, help="windows in a step")
    add("--lr", type=number(float, 1e-12), default=0.02, help="Muon's rate; AdamW gets a quarter")
    products = "of the products; auto is bfloat16 on hardware that has it"
    add("--dtype", choices=console.DTYPES, default="auto", help=products)
    # Only the package changes these: for a research variant, or for a run of an older format.
    parser.set_defaults(share=SHARE, reader=disk.FORMAT, parts={}, afterwards=False, name=None)
    args = setup.parse(parser, argv)
    args.dtype = str(console.number_format(args.dtype, args.device)).removeprefix("torch.")
    args.data = args.data and str(Path(args.data).resolve())
    return args


@torch.inference_mode(False)
def train(argv: list[str], setup: Setup) -> tuple[Path, Run | None]:
    """Do what `python train.py` does with these arguments. Gives the folder, and what it saved."""
    args = parse(argv, setup)
    with setup.folder(args) as folder:
        if args.model:
            return folder, setup.fit_pretrained(args, folder)
        return folder, train_from_scratch(args, folder, setup)


@console.script
def main() -> None:
    try:  # pretrained models, tables, large corpora, torchrun and the research variants
        from nanorudder.training.setup import FullSetup

        setup: Setup = FullSetup()  # type: ignore[assignment]
    except ModuleNotFoundError:
        setup = Setup()
    _, run = train(sys.argv[1:], setup)
    if run:
        setup.show(run)


if __name__ == "__main__":
    main()
