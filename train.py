"""Train a language model and its world model together, or fit a world model on a frozen one.

    loss = cross-entropy + wm * (prediction error + lambda * SIGReg(z))

The prediction error alone is smallest when every state is the same. SIGReg forbids that by keeping
z Gaussian; without it, the map to z is not learned and the target passes no gradient. A frozen
encoder cannot collapse: its states are whitened, and only the predictor learns.

    python train.py --wm 1 --sigreg-z                     # from scratch, on the bundled sample
    python train.py --wm 1 --sigreg-z --data my_texts/
    python train.py --model HuggingFaceTB/SmolLM2-135M
"""

import argparse
import copy
import itertools
import math
import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pretrained
from bpe import BPE, Tokenizer, learn_merges
from console import Parser, guarded, number, progress, say
from decode import collect, sample
from muon import Muon
from runs import OUT, Run, digest, latest_run, load_file, load_run, save_run
from text import DATA, InputError, read_corpus
from wm import Config, Encoder, WorldModel, effective_rank, sigreg, surprise

SIGREG_WEIGHT = 0.09  # lambda, as in LeWorldModel
ROLLOUT = 3  # steps that the predictor is trained to take without seeing a real state
HELD_OUT = 0.05  # share of the text
BACKGROUND_STATES = 8192  # more make better heads, and slower ones
BPE_CHARACTERS = 5_000_000  # the merges are learned on this much of the corpus
WARMUP_STEPS = 30
SAVE_EVERY = 200
# The learning rate never decays; the saved model is a moving average of the weights instead. No
# step then depends on --steps, so a finished run can be resumed and made longer.
AVERAGE_OVER = 0.1  # about this share of the steps so far
FROZEN_WINDOW = 64  # tokens in each text that a frozen encoder reads or writes
FROZEN_BATCH = 128
# The flags that define a training run, which --resume takes from the run itself.
RECIPE = ("wm", "sigreg_z", "data", "seed", "layers", "width", "context", "vocab", "batch", "lr")


# ---------------------------------------------------------------------------------------------
# Data, and what every run reports and stores.


def token_stream(documents: list[str], tokenizer: Tokenizer) -> Tensor:
    """All documents in a fixed random order, since corpora often come sorted by subject."""
    shuffled = random.Random(0).sample(documents, len(documents))
    pieces = [torch.tensor([tokenizer.eos, *tokenizer.encode(document)]) for document in shuffled]
    return torch.cat(pieces)


def split(stream: Tensor, window: int, name: object) -> tuple[Tensor, Tensor]:
    held_out = max(int(HELD_OUT * len(stream)), window)
    if len(stream) < held_out + window:
        raise InputError(f"{name} is too small: {len(stream)} tokens, and {2 * window} are needed")
    return stream[:-held_out], stream[-held_out:]


def spread_windows(stream: Tensor, window: int, most: int) -> Tensor:
    """Up to `most` windows (N, window) that do not overlap, from all over the stream."""
    windows = stream.unfold(0, window, window)
    return windows[torch.linspace(0, len(windows) - 1, min(most, len(windows))).long()]


@torch.no_grad()
def evaluate(model: WorldModel, tokens: Tensor, h: Tensor, eos: int) -> dict[str, float]:
    """Figures on held-out windows (N, T) and their states (N, T, C)."""
    pairs = zip(h, tokens, strict=True)
    losses = [F.cross_entropy(model.logits(states[:-1]), row[1:]) for states, row in pairs]
    z = model.state(h)
    predicted = model.predictor(z[:, :-1], model.action(tokens[:, 1:]))
    same_document = tokens[:, 1:] != eos
    return {
        "perplexity": torch.stack(losses).mean().exp().item(),
        "prediction_cosine": 1 - surprise(predicted, z[:, 1:])[same_document].mean().item(),
        "copy_cosine": 1 - surprise(z[:, :-1], z[:, 1:])[same_document].mean().item(),
        "state_variance": z.flatten(0, 1).var(0).mean().item(),
        "effective_rank": effective_rank(z.flatten(0, 1)),
    }


def describe(run: Run) -> str:
    return (
        "validation perplexity {perplexity:.1f} | "
        "next-state cosine {prediction_cosine:.3f} (copy baseline {copy_cosine:.3f}) | "
        "collapse check: variance {state_variance:.2f}, effective rank {effective_rank:.0f} of {0}"
    ).format(run.model.config.width, **run.report)


@torch.no_grad()
def take_background(model: WorldModel, h: Tensor) -> tuple[Tensor, Tensor]:
    """From the states (N, C) of ordinary text: the way back from z, and what heads compare with."""
    model.state.fit_way_back(h)
    background = h[:: math.ceil(len(h) / BACKGROUND_STATES)]
    totals = [model.logits(chunk).softmax(-1).sum(0) for chunk in background.split(128)]
    return background, torch.stack(totals).sum(0) / len(background)


# ---------------------------------------------------------------------------------------------
# From scratch.


def new_model(args: argparse.Namespace, vocab: int) -> WorldModel:
    heads = args.width // 32
    shape = (vocab, args.width, args.layers, heads, heads, 32, 2 * args.width, args.context)
    model = WorldModel(Encoder(Config(*shape, dropout=0.1)))
    torch.nn.init.normal_(model.encoder.embedding, std=0.05)
    model.state.requires_grad_(args.sigreg_z)
    return model.to(args.device)


def joint_loss(model: WorldModel, windows: Tensor, eos: int, args: argparse.Namespace) -> Tensor:
    tokens, following = windows[:, :-1], windows[:, 1:]  # (B, T)
    h = model.encoder(tokens)
    cross_entropy = F.cross_entropy(model.logits(h).flatten(0, 1), following.flatten())
    # At --wm 0 the world model still learns, but as an onlooker that leaves the encoder alone.
    z = model.state(h if args.wm else h.detach())
    world = model.prediction_error(z, z if args.sigreg_z else z.detach(), tokens, eos, ROLLOUT)
    if args.sigreg_z:
        world = world + SIGREG_WEIGHT * sigreg(z)
    return cross_entropy + (args.wm or 1) * world


def new_optimizers(model: WorldModel, lr: float) -> list[torch.optim.Optimizer]:
    matrices = {p: None for p in model.encoder.blocks.parameters() if p.dim() == 2}
    others = [p for p in model.parameters() if p not in matrices]
    return [
        Muon(list(matrices), lr=lr, weight_decay=0.1),
        torch.optim.AdamW(others, lr=lr / 4, betas=(0.9, 0.95), weight_decay=0.1),
    ]


def train_from_scratch(args: argparse.Namespace, folder: Path) -> Run:
    resumed = load_file(folder / "run.pt", "run") if args.resume else None
    if resumed:
        if not resumed["training"]:
            raise InputError(f"--resume: {folder} was fitted on a frozen model, in one go")
        vars(args).update(resumed["training"]["recipe"])
    corpus = Path(args.data or DATA / "sample")
    documents = read_corpus(corpus)
    if resumed and resumed["training"]["corpus"] != digest(documents):
        raise InputError(f"--resume: {corpus} has changed since {folder} was trained")
    shuffled = "\n".join(random.Random(0).sample(documents, len(documents)))
    merges = learn_merges(shuffled[:BPE_CHARACTERS], args.vocab)
    tokenizer = BPE(merges)
    train, held_out = split(token_stream(documents, tokenizer), args.context + 1, corpus)

    torch.manual_seed(args.seed)
    model = new_model(args, len(tokenizer.pieces))
    average = copy.deepcopy(model).requires_grad_(False).eval()
    optimizers = new_optimizers(model, args.lr)
    rates = [optimizer.defaults["lr"] for optimizer in optimizers]
    done = 0
    if resumed:
        done = resumed["training"]["step"]
        average.load_state_dict(resumed["weights"])
        model.load_state_dict(resumed["training"]["weights"])
        for optimizer, state in zip(optimizers, resumed["training"]["optimizers"], strict=True):
            optimizer.load_state_dict(state)
    size = sum(p.numel() for p in model.parameters())
    say(f"{folder}: {size / 1e6:.1f}M parameters, {len(train):,} tokens, on {args.device}")

    def checkpoint(step: int) -> None:
        seen = spread_windows(train, args.context, 2 * BACKGROUND_STATES // args.context)
        unseen = spread_windows(held_out, args.context, 256).to(args.device)
        stored = take_background(average, average.encoder(seen.to(args.device)).flatten(0, 1))
        report = evaluate(average, unseen, average.encoder(unseen), tokenizer.eos)
        if not math.isfinite(report["perplexity"]):
            raise InputError(f"training diverged by step {step}; try a lower --lr")
        run = Run(folder, average, tokenizer, {"merges": merges}, *stored, report)
        training: dict[str, Any] = {
            "step": step,
            "recipe": {flag: getattr(args, flag) for flag in RECIPE},
            "corpus": digest(documents),
            "weights": model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        }
        save_run(run, training)
        say(f"step {step}: {describe(run)}")

    steps = range(done + 1, args.steps + 1)
    for step in progress(steps, len(steps), "training"):
        torch.manual_seed(args.seed * 1_000_003 + step)  # a resumed run draws the same numbers
        starts = torch.randint(len(train) - args.context, (args.batch, 1))
        windows = train[starts + torch.arange(args.context + 1)].to(args.device)
        loss = joint_loss(model, windows, tokenizer.eos, args)
        model.zero_grad()
        loss.backward()
        if not (loss + torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)).isfinite():
            raise InputError(f"the loss is not finite at step {step}; try a lower --lr")
        for optimizer, rate in zip(optimizers, rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate * min(1, step / WARMUP_STEPS)
            optimizer.step()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.detach(), min(1, 1 / (AVERAGE_OVER * step)))
        if step % SAVE_EVERY == 0 or step == args.steps:
            checkpoint(step)
    return load_run(folder, args.device)


# ---------------------------------------------------------------------------------------------
# On a frozen encoder.


@torch.no_grad()
def frozen_states(
    model: WorldModel, tokenizer: Tokenizer, args: argparse.Namespace
) -> tuple[Tensor, Tensor]:
    """Windows (N, T) and their states (N, T, C), in random order.

    A head learns whatever sets its examples apart from these, so they must be broad. Without
    --data, two thirds are the model's own samples, and the rest is the bundled everyday prose.
    """
    window = min(FROZEN_WINDOW, model.config.context - 1)
    count = max(3, args.states // window)
    start = tokenizer.start or [tokenizer.eos]
    corpus = Path(args.data or DATA / "sample")
    stream = token_stream(read_corpus(corpus), tokenizer)
    split(stream, window, corpus)  # refuses a corpus that is too small
    tokens = spread_windows(stream, window, count if args.data else count // 3).to(args.device)
    chunks = F.pad(tokens, (1, 0), value=start[0]).split(16)
    h = torch.cat([model.encoder(c)[:, 1:] for c in progress(chunks, len(chunks), "reading")])
    for first in range(len(tokens), 0 if args.data else count, FROZEN_BATCH):
        steps = sample(model, [start] * min(FROZEN_BATCH, count - first), window, args.seed + first)
        written, states = collect(progress(steps, window, f"sampling from text {first} of {count}"))
        tokens, h = torch.cat((tokens, written)), torch.cat((h, states))
    order = torch.randperm(len(tokens))
    return tokens[order], h[order]


def fit_predictor(model: WorldModel, tokens: Tensor, z: Tensor, eos: int, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.predictor.parameters(), weight_decay=0.1)
    for step in progress(range(steps), steps, "fitting the predictor"):
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - step / steps)
        rows = torch.randint(len(z), (32, 1))
        span = min(16, z.size(1))
        columns = torch.randint(z.size(1) - span + 1, (32, 1)) + torch.arange(span)
        states = z[rows, columns]
        optimizer.zero_grad()
        model.prediction_error(states, states, tokens[rows, columns], eos, ROLLOUT).backward()
        optimizer.step()


def fit_frozen(args: argparse.Namespace, folder: Path) -> Run:
    source = pretrained.locate(args.model)
    encoder = pretrained.load_encoder(source)
    tokenizer = pretrained.PretrainedTokenizer(source)
    say(f"{folder}: fitting a world model on {args.model}, on {args.device}")
    torch.manual_seed(args.seed)
    model = WorldModel(encoder).to(args.device)
    model.state.requires_grad_(False)
    tokens, h = frozen_states(model, tokenizer, args)
    cut = len(h) - math.ceil(HELD_OUT * len(h))
    model.state.whiten(h[:cut].flatten(0, 1))
    fit_predictor(model, tokens[:cut], model.state(h[:cut]), tokenizer.eos, args.steps)
    stored = take_background(model, h[:cut].flatten(0, 1))
    report = evaluate(model, tokens[cut:], h[cut:], tokenizer.eos)
    origin = {"name": args.model, "folder": str(source)}
    save_run(Run(folder, model, tokenizer, origin, *stored, report))
    return load_run(folder, args.device)


# ---------------------------------------------------------------------------------------------
# Where runs go, and how the other scripts come by one.


def model_folder(name: str) -> Path:
    if Path(name).is_dir():  # two local models may share a name, and one may be saved again
        files = sorted(Path(name).resolve().glob("*.safetensors"))
        stamp = digest([(str(file), file.stat().st_mtime_ns) for file in files])
        return OUT / f"{Path(name).resolve().name}-{stamp}"
    return OUT / name.replace("/", "--")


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
    name = f"wm{args.wm:g}" + "-sz1" * args.sigreg_z
    first = model_folder(args.model) if args.model else OUT / name
    folders = (Path(f"{first}-{n}") if n > 1 else first for n in itertools.count(1))
    return next(folder for folder in folders if not (folder / "run.pt").exists())


def train(argv: list[str] | None = None) -> Run:
    """Do what `python train.py` does with these arguments."""
    args = parse(argv)
    return (fit_frozen if args.model else train_from_scratch)(args, choose_folder(args))


def open_run(run: str | None = None, model: str | None = None, device: str = "cpu") -> Run:
    """The run in folder `run`, or of pretrained `model`, or the latest; made first if need be."""
    if run:
        return load_run(run, device)
    if model:
        if (model_folder(model) / "run.pt").exists():
            return load_run(model_folder(model), device)
        say(f"first use of {model}: this takes a few minutes, once")
        return train(["--model", model, "--device", device])
    if folder := latest_run():
        say(f"using the latest run, {folder}")
        return load_run(folder, device)
    say("no run yet: training the default one first (train.py --wm 1 --sigreg-z)")
    return train(["--wm", "1", "--sigreg-z", "--device", device])


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--wm", type=number(float), default=1.0, help="weight of the world model's loss")
    add("--sigreg-z", action="store_true", help="learn the map to z, and keep z Gaussian")
    add("--data", help="a text file, JSON Lines with a text field, or a folder of them")
    add("--model", metavar="NAME", help="freeze this pretrained model: hub name or folder")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under out/)")
    add("--steps", type=number(int, 1), help="updates, in all (default: 500; 250 with --model)")
    add("--resume", action="store_true", help="continue --out, or the latest run, up to --steps")
    add("--states", type=number(int, 1), default=24576, help="with --model: tokens to fit on")
    add("--layers", type=number(int, 1), default=3, help="transformer blocks")
    add("--width", type=number(int, 32), default=128, help="width of the states")
    add("--context", type=number(int, 8), default=64, help="tokens that the encoder sees")
    add("--vocab", type=number(int, 257), default=3072, help="most tokens that the BPE learns")
    add("--batch", type=number(int, 2), default=32, help="windows in a step")
    add("--lr", type=number(float, 1e-12), default=0.02, help="Muon's rate; AdamW gets a quarter")
    args = parser.parse_args(argv)
    args.steps = args.steps or (250 if args.model else 500)
    args.data = args.data and str(Path(args.data).resolve())
    return args


@guarded
def main() -> None:
    run = train()
    print(f"{run.folder}: {describe(run)}")


if __name__ == "__main__":
    main()
