"""Train a language model and its world model together, or fit a world model on a frozen one.

    loss = cross-entropy + wm * (prediction error + lambda * SIGReg(z))

The prediction error alone is smallest when every state is the same. SIGReg forbids that by keeping
z Gaussian; without it, the map to z is not learned and the target passes no gradient.

    python train.py --wm 1 --sigreg-z                     # from scratch, on the bundled sample
    python train.py --wm 1 --sigreg-z --data my_texts/
    python train.py --model HuggingFaceTB/SmolLM2-135M
    torchrun --nproc-per-node 2 train.py --wm 1 --sigreg-z
"""

import argparse
import copy
import itertools
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder import parallel, pretrained
from nanorudder.bpe import BPE, Tokenizer
from nanorudder.cache import collect, sample
from nanorudder.cli import (
    DTYPES,
    Parser,
    deferred_interrupts,
    guarded,
    has_bfloat16,
    number,
    progress,
    say,
)
from nanorudder.corpus import HELD_OUT, Corpus, open_corpus, split, spread_windows, token_stream
from nanorudder.muon import Muon
from nanorudder.report import BACKGROUND_STATES, describe, evaluate, take_background
from nanorudder.research.variants import PRESETS, add_variant_flags, build, chosen_parts
from nanorudder.runs import OUT, Run, latest_run, load_file, load_run, model_folder, save_run
from nanorudder.runs import open_run as open_run
from nanorudder.text import DATA, InputError, read_corpus
from wm import ROLLOUT, SIGREG_WEIGHT, Config, WorldModel, sigreg

STEPS = 500
WARMUP_STEPS = 30
FIRST_SAVE, SAVE_EVERY = 10, 200
# The learning rate never decays; the saved model is a moving average of the weights instead. No
# step then depends on --steps, so a finished run can be resumed and made longer.
AVERAGE_OVER = 0.1  # about this share of the steps so far
# The flags that define a training run, which --resume takes from the run itself.
RECIPE = ("wm", "sigreg_z", "detach", "afterwards", "parts", "data", "seed", "batch", "lr")
SIZES = ("layers", "width", "context", "vocab", "dtype")
FIT_STEPS = 250
WINDOW = 64  # tokens in each text that the encoder reads or writes
BATCH = 128
# AdamW moves every weight equally far, so a wider layer's output moves further, and can blow up.
RATE, RATE_WIDTH = 2e-3, 576  # the learning rate, and the width past which it shrinks


def joint_loss(model: WorldModel, windows: Tensor, eos: int, args: argparse.Namespace) -> Tensor:
    tokens, following = windows[:, :-1], windows[:, 1:]  # (B, T)
    halves = torch.autocast(windows.device.type, torch.bfloat16, args.dtype == "bfloat16")
    with halves:  # only the products are rounded; weights, states and losses stay in float32
        h = model.encoder(tokens)
        logits = model.logits(h)
    loss = F.cross_entropy(logits.flatten(0, 1), following.flatten())
    if args.wm:
        z = model.state(h.detach() if args.detach else h)
        target = z if args.sigreg_z else z.detach()
        with halves:
            world = model.prediction_error(z, target, tokens, eos, ROLLOUT)
        if args.sigreg_z:
            world = world + SIGREG_WEIGHT * sigreg(z)
        loss = loss + args.wm * world
    with halves:
        return loss + model.further_loss(tokens, h)


class Training:
    """A model being trained from scratch, and everything else that a checkpoint must hold."""

    def __init__(self, args: argparse.Namespace, corpus: Corpus) -> None:
        self.args, self.corpus, self.step = args, corpus, 0
        self.tokenizer = BPE(corpus.merges)
        self.train, self.held_out = split(corpus.stream, args.context + 1, args.data or DATA)
        torch.manual_seed(args.seed)
        heads, vocab = args.width // 32, len(self.tokenizer.pieces)
        shape = (vocab, args.width, args.layers, heads, heads, 32, 2 * args.width, args.context)
        self.model = build(Config(*shape, dropout=0.1), args.parts).to(args.device)
        self.model.state.requires_grad_(args.sigreg_z and args.wm > 0)
        self.model.predictor.requires_grad_(args.wm > 0)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()
        matrices = {p: None for p in self.model.encoder.blocks.parameters() if p.dim() == 2}
        others = [p for p in self.model.parameters() if p not in matrices]
        self.optimizers = [
            Muon(list(matrices), lr=args.lr, weight_decay=0.1),
            torch.optim.AdamW(others, lr=args.lr / 4, betas=(0.9, 0.95), weight_decay=0.1),
        ]
        self.loss = parallel.synchronised(self.model, joint_loss)

    def next_windows(self) -> Tensor:
        """This process's share of the batch. Seeded by the step, so a resumed run gets the same."""
        args, seed = self.args, self.args.seed * 1_000_003 + self.step
        torch.manual_seed(seed)
        starts = torch.randint(len(self.train) - args.context, (args.batch, 1))
        starts = starts[parallel.rank() :: parallel.processes()]
        torch.manual_seed(int(torch.randint(2**31, ())) + parallel.rank())  # for dropout
        return self.train[starts + torch.arange(args.context + 1)].long().to(args.device)

    def take_step(self) -> None:
        self.step += 1
        loss = self.loss(self.next_windows(), self.tokenizer.eos, self.args)
        self.model.zero_grad()
        loss.backward()
        # Each part is clipped alone, so that a detached one has no effect on the encoder.
        norms = [torch.nn.utils.clip_grad_norm_(p.parameters(), 1.0) for p in self.model.children()]
        if not sum(norms, loss).isfinite():
            raise InputError(f"the loss is not finite at step {self.step}; try a lower --lr")
        for optimizer in self.optimizers:
            warmth = min(1, self.step / WARMUP_STEPS)
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * warmth
            optimizer.step()
        for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(weight.detach(), min(1, 1 / (AVERAGE_OVER * self.step)))

    def checkpoint(self, folder: Path) -> Run:
        args, eos, model = self.args, self.tokenizer.eos, copy.deepcopy(self.average)
        seen = spread_windows(self.train, args.context, 2 * BACKGROUND_STATES // args.context + 1)
        seen, unseen = seen.to(args.device), spread_windows(self.held_out, args.context, 256)
        h, unseen = model.encoder(seen), unseen.to(args.device)
        if not h.isfinite().all():
            raise InputError(f"training diverged by step {self.step}; try a lower --lr")
        second_stage = args.afterwards and self.step == args.steps
        if second_stage:
            fit_world_model(model, seen, h, eos, FIT_STEPS)
        stored = take_background(model, h.flatten(0, 1))
        report = evaluate(model, unseen, model.encoder(unseen), eos)
        imagines = bool(args.wm or second_stage)
        origin = {"merges": self.corpus.merges, "parts": args.parts, "imagines": imagines}
        run = Run(folder, model, self.tokenizer, origin, *stored, report)
        save_run(run, self.state())
        return run

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "steps": self.args.steps,
            "recipe": {flag: getattr(self.args, flag) for flag in RECIPE + SIZES},
            "corpus": self.corpus.identity,
            "weights": self.model.state_dict(),
            "average": self.average.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["corpus"] != self.corpus.identity:
            raise InputError(f"--resume: {self.args.data} has changed since the run was trained")
        self.step = state["step"]
        self.model.load_state_dict(state["weights"])
        self.average.load_state_dict(state["average"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def start_or_resume(args: argparse.Namespace, folder: Path) -> Training:
    state = load_file(folder / "run.pt", "run")["training"] if args.resume else None
    if args.resume and not state:
        raise InputError(f"--resume: {folder} was fitted on a frozen model, in one go")
    vars(args).update(state["recipe"] if state else {})
    args.steps = args.steps or (state["steps"] if state else STEPS)
    if args.batch % parallel.processes() or args.batch < 2 * parallel.processes():
        raise InputError("--batch must give every process the same number of windows, 2 or more")
    with parallel.first_process_first():  # so that only one tokenises
        corpus = open_corpus(Path(args.data or DATA / "sample"), args.vocab)
    training = Training(args, corpus)
    if state:
        training.restore(state)
    return training


def train_from_scratch(args: argparse.Namespace, folder: Path) -> None:
    training = start_or_resume(args, folder)
    size = sum(p.numel() for p in training.model.parameters() if p.requires_grad)
    say(f"{folder}: {size / 1e6:.1f}M parameters, {len(training.train):,} tokens, on {args.device}")
    steps, seconds = range(training.step + 1, args.steps + 1), 0.0
    if not steps:
        say(f"{folder} has had {training.step} steps already; a higher --steps trains it further")
    with deferred_interrupts() as interrupted:  # Ctrl-C waits for the step, and for a checkpoint
        for done, step in enumerate(progress(steps, len(steps), "training"), 1):
            clock = time.perf_counter()
            training.take_step()
            seconds += time.perf_counter() - clock
            stop = parallel.in_any(interrupted(), args.device)
            due = stop or step in (FIRST_SAVE, args.steps) or step % SAVE_EVERY == 0
            if due and parallel.rank() == 0:
                speed = done * args.batch * args.context / seconds
                say(f"step {step}, {speed:,.0f} tokens/s: {describe(training.checkpoint(folder))}")
            if stop:
                say(f"to go on: train.py --resume --out {folder}")
                raise KeyboardInterrupt


@torch.no_grad()
def gather_states(
    model: WorldModel, tokenizer: Tokenizer, args: argparse.Namespace
) -> tuple[Tensor, Tensor]:
    """Windows (N, T) and their states (N, T, C), in random order.

    A head learns whatever sets its examples apart from these, so they must be broad. Without
    --data, two thirds are the model's own samples, and the rest is the bundled everyday prose.
    """
    window = min(WINDOW, model.config.context - 1)
    count = max(3, args.states // window)
    start = tokenizer.start or [tokenizer.eos]
    corpus = Path(args.data or DATA / "sample")
    stream = token_stream(read_corpus(corpus), tokenizer)
    split(stream, window, corpus)  # refuses a corpus that is too small
    tokens = spread_windows(stream, window, count if args.data else count // 3).to(args.device)
    chunks = F.pad(tokens, (1, 0), value=start[0]).split(16)
    h = torch.cat([model.encoder(c)[:, 1:] for c in progress(chunks, len(chunks), "reading")])
    for first in range(len(tokens), 0 if args.data else count, BATCH):
        steps = sample(model, [start] * min(BATCH, count - first), window, args.seed + first)
        written, states = collect(progress(steps, window, f"sampling from text {first} of {count}"))
        tokens, h = torch.cat((tokens, written)), torch.cat((h, states))
    order = torch.randperm(len(tokens))
    return tokens[order], h[order]


def fit_world_model(model: WorldModel, tokens: Tensor, h: Tensor, eos: int, steps: int) -> None:
    """On windows (N, T) and their states (N, T, C)."""
    model.state.requires_grad_(False).whiten(h.flatten(0, 1))
    z, span = model.state(h), min(16, h.size(1))
    predictor = model.predictor.requires_grad_()
    optimizer = torch.optim.AdamW(predictor.parameters(), weight_decay=0.1)
    rate = RATE * min(1, RATE_WIDTH / z.size(-1))
    for step in progress(range(steps), steps, "fitting the predictor"):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        rows = torch.randint(len(z), (32, 1))
        columns = torch.randint(z.size(1) - span + 1, (32, 1)) + torch.arange(span)
        states = z[rows, columns]
        optimizer.zero_grad()
        model.prediction_error(states, states, tokens[rows, columns], eos, ROLLOUT).backward()
        optimizer.step()


def fit_pretrained(args: argparse.Namespace, folder: Path) -> None:
    source = pretrained.locate(args.model)
    encoder = pretrained.load_encoder(source)
    tokenizer = pretrained.PretrainedTokenizer(source)
    say(f"{folder}: fitting a world model on {args.model}, on {args.device}")
    torch.manual_seed(args.seed)
    model = WorldModel(encoder).to(args.device)
    model.pack_encoder()
    tokens, h = gather_states(model, tokenizer, args)
    cut = len(h) - math.ceil(HELD_OUT * len(h))
    fit_world_model(model, tokens[:cut], h[:cut], tokenizer.eos, args.steps or FIT_STEPS)
    stored = take_background(model, h[:cut].flatten(0, 1))
    report = evaluate(model, tokens[cut:], h[cut:], tokenizer.eos)
    if not report["prediction_cosine"] > report["copy_cosine"]:
        say("warning: the predictor does not beat copying; fit more --states, or use --no-imagined")
    origin = {"name": args.model, "folder": str(source)}
    save_run(Run(folder, model, tokenizer, origin, *stored, report))


def choose_folder(args: argparse.Namespace) -> Path:
    """Never one that holds a run already, except to resume it."""
    if args.resume:
        folder = Path(args.out) if args.out else latest_run()
        if args.model or folder is None or not (folder / "run.pt").exists():
            raise InputError(f"--resume: no run trained from scratch in {args.out or OUT}")
        return folder
    if args.out:
        if (Path(args.out) / "run.pt").exists():
            raise InputError(f"{args.out} holds a run; add --resume, or choose another --out")
        Path(args.out).mkdir(parents=True, exist_ok=True)  # fail now, not after the training
        return Path(args.out)
    name = args.preset or f"wm{args.wm:g}" + "-sz1" * args.sigreg_z
    first = model_folder(args.model) if args.model else OUT / name
    folders = (Path(f"{first}-{n}") if n > 1 else first for n in itertools.count(1))
    return next(folder for folder in folders if not (folder / "run.pt").exists())


def train(argv: list[str]) -> Path:
    """Do what `python train.py` does with these arguments. Returns the run's folder."""
    args = parse(argv)
    with parallel.group(args.device):
        if args.model and parallel.processes() > 1:
            raise InputError("--model fits in a single process; run it without torchrun")
        folder = choose_folder(args)
        (fit_pretrained if args.model else train_from_scratch)(args, folder)
    return folder


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--wm", type=number(float), default=1.0, help="weight of the world model's loss; 0: none")
    add("--sigreg-z", action="store_true", help="learn the map to z, and keep z Gaussian")
    add("--data", help="a text file, JSON Lines with a text field, or a folder of them")
    add("--model", metavar="NAME", help="freeze this pretrained model: hub name or folder")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under out/)")
    defaults = f"(default: {STEPS}; {FIT_STEPS} with --model)"
    add("--steps", type=number(int, 1), help=f"updates, in all {defaults}")
    add("--resume", action="store_true", help="continue --out, or the latest run")
    add("--states", type=number(int, 1, 1e7), default=24576, help="with --model: tokens to fit on")
    add("--layers", type=number(int, 1, 256), default=3, help="transformer blocks")
    add("--width", type=number(int, 32, 8192), default=128, help="width of the states")
    add("--context", type=number(int, 8, 65536), default=64, help="tokens that the encoder sees")
    add("--vocab", type=number(int, 257, 1e6), default=3072, help="most tokens for the BPE")
    add("--batch", type=number(int, 2, 65536), default=32, help="windows in a step")
    add("--lr", type=number(float, 1e-12), default=0.02, help="Muon's rate; AdamW gets a quarter")
    products = "of the products from scratch; auto is bfloat16 on hardware that has it"
    add("--dtype", choices=DTYPES, default="auto", help=products)
    add_variant_flags(parser)
    preset = parser.parse_args(argv).preset
    args = parser.parse_args([*PRESETS.get(preset, "").split(), *argv])  # later flags win
    args.parts = chosen_parts(args)
    if args.dtype == "auto":
        args.dtype = "bfloat16" if has_bfloat16(torch.device(args.device)) else "float32"
    args.data = args.data and str(Path(args.data).resolve())
    return args


@guarded
def main() -> None:
    folder = train(sys.argv[1:])
    if parallel.rank() == 0:
        print(f"{folder}: {describe(load_run(folder))}")


if __name__ == "__main__":
    main()
