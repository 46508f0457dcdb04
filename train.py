"""Train a language model and its world model together, or fit a world model on a frozen one.

    loss = cross-entropy + wm * (squared error + KL + lambda * SIGReg(z))

The predictor imagines the next state. The squared error asks it to be near the real one; the KL
asks it to say the same about the next token, which is what a planner needs. The error also pulls on
the real state, so the encoder keeps what lasts, such as the subject. It would be smallest if every
state were the same, so the encoder gets only a share of that pull, and SIGReg keeps z spread out.

    python train.py --wm 1 --sigreg-z                     # from scratch, on the bundled sample
    python train.py --wm 1 --sigreg-z --data my_texts/
    python train.py --model HuggingFaceTB/SmolLM2-135M
    torchrun --nproc-per-node 2 train.py --wm 1 --sigreg-z
"""

import argparse
import copy
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder import checkpoints, folders, format1, parallel, pretrained
from nanorudder.bpe import BPE, Tokenizer
from nanorudder.cache import collect, sample
from nanorudder.cli import (
    DTYPES,
    Bar,
    Parser,
    check_memory,
    deferred_interrupts,
    guarded,
    number,
    number_format,
    progress,
    say,
)
from nanorudder.corpus import HELD_OUT, Corpus, split, spread_windows, token_stream
from nanorudder.muon import Muon
from nanorudder.report import bigram_perplexity, describe, evaluate, explain, take_background
from nanorudder.research import training as research
from nanorudder.research.variants import build
from nanorudder.runs import Run, load_run, save_run
from nanorudder.runs import open_run as open_run
from nanorudder.text import DATA, InputError, read_corpus
from wm import Config, WorldModel

# From scratch.
STEPS = 500
ROLLOUT = 2  # steps that the predictor is trained to take without seeing a real state
SHARE = 0.3  # of the world model's gradient that reaches the encoder: all of it empties the states
SIGREG_WEIGHT = 0.02  # lambda: more makes z more Gaussian, and raises perplexity
SPARSE = 4  # the KL and SIGReg are dear, so they see one position in so many
WARMUP_STEPS = 30
FIRST_SAVE, SAVE_EVERY = 10, 200
# The learning rate never decays; the saved model is a moving average of the weights instead. No
# step then depends on --steps, so a finished run can be resumed and made longer.
AVERAGE_OVER = 0.1  # about this share of the steps so far
# On a frozen encoder.
STATES = 40960  # half as many in float32 on a CPU, where each takes twice as long
STATES_TIMES_SIZE = 16e12  # on a CPU, a larger model gets fewer, so that it is ready in minutes
FEWEST_STATES = 4096
STATES_A_STEP = 96  # --steps follows --states: more steps learn them by heart
PAIRS = 432  # of a state and the next, in a step
WIDEST = 1152  # hidden units, up to which the predictor gets twice the width: states are too few
RIDGE = 0.02  # holds back the least-squares start, in directions that few states use
SCARCE = 18  # states for each input; with fewer, the ridge stays as if there were so many
KL_WEIGHT = 0.15  # beside the squared error, which learns more from few states
KL_TOKENS = 2048  # the commonest, which the KL reads: more are truer, and slower
MOST_HELD_OUT = 48  # windows: the report reads each through the whole token head
READING, FITTING = 0.7, 0.2  # shares of a fit's time, for its progress bar
WINDOW = 64  # tokens in each text that the encoder reads or writes
# AdamW moves every weight equally far, so a wider layer's output moves further, and can blow up.
RATE, RATE_WIDTH = 1e-3, 576  # the learning rate, and the width past which it shrinks


def prediction_loss(
    model: WorldModel, z: Tensor, tokens: Tensor, eos: int, token_head: Tensor, every: int
) -> tuple[Tensor, Tensor]:
    """How far the imagined states are from the real ones (B, T, C), and from what those say."""

    def log_p(states: Tensor) -> Tensor:
        return F.linear(model.state.to_h(states[:, ::every]), token_head).float().log_softmax(-1)

    def mean(x: Tensor, inside: Tensor) -> Tensor:
        return (x * inside).sum() / inside.sum().clamp(min=1)

    steps = min(ROLLOUT, z.size(1) - 1)
    rollouts, error = list(model.rollouts(z, tokens, eos, steps)), z.new_zeros(())
    for step, (imagined, inside) in enumerate(rollouts, 1):
        error = error + mean((imagined - z[:, step:]).square().mean(-1), inside) / steps
    imagined, inside = rollouts[0]
    kl = F.kl_div(log_p(imagined), log_p(z[:, 1:].detach()), reduction="none", log_target=True)
    return error, mean(kl.sum(-1), inside[:, ::every])


# ---------------------------------------------------------------------------------------------
# From scratch. Here z is h itself: a learned map would drop whatever is hard to predict.


def share_of(args: argparse.Namespace) -> float:
    return 0 if args.detach else 1 if args.began_in_format == 1 else SHARE


def world_loss(
    model: WorldModel, h: Tensor, tokens: Tensor, eos: int, args: argparse.Namespace
) -> Tensor:
    z = h.detach().lerp(h, share_of(args))  # the same numbers, with a share of the gradient
    error, kl = prediction_loss(model, z, tokens, eos, model.encoder.token_head.detach(), SPARSE)
    loss = error + kl
    if args.sigreg_z:  # the mean is left free: through it the token head knows the common tokens
        some = z[:, SPARSE // 2 :: SPARSE].flatten(0, 1)
        centred = some - parallel.mean_across(some.mean(0))
        loss = loss + SIGREG_WEIGHT * parallel.shared_sigreg(centred)
    return loss


def joint_loss(model: WorldModel, windows: Tensor, eos: int, args: argparse.Namespace) -> Tensor:
    tokens, following = windows[:, :-1], windows[:, 1:]  # (B, T)
    # Only the products are rounded; weights, states and losses stay in float32.
    rounded = args.dtype == "bfloat16"  # torch 2.8 can cache a weight's cast without its gradient
    with torch.autocast(windows.device.type, torch.bfloat16, rounded, cache_enabled=False):
        h = model.encoder(tokens)
        logits = model.logits(h)
    loss = F.cross_entropy(logits.flatten(0, 1), following.flatten())
    world = format1.world_loss if args.began_in_format == 1 else world_loss
    return loss + args.wm * world(model, h, tokens, eos, args) if args.wm else loss


class Training:
    """A model being trained from scratch, and everything else that a checkpoint must hold."""

    def __init__(self, args: argparse.Namespace, corpus: Corpus) -> None:
        self.args, self.corpus, self.step = args, corpus, 0
        self.tokenizer = BPE(corpus.merges)
        self.train, self.held_out = split(corpus.stream, args.context + 1, args.data or DATA)
        torch.manual_seed(args.seed)
        heads, vocab = args.width // 32, len(self.tokenizer.pieces)
        shape = (vocab, args.width, args.layers, heads, heads, 32, 2 * args.width, args.context)
        size = args.width * (vocab + 10 * args.width * args.layers)
        kept = args.batch * args.context * (3 * vocab + 20 * args.width * args.layers)
        check_memory(4 * (5 * size + kept / parallel.processes()), "this training", args.device)
        self.model = build(Config(*shape, dropout=0.1), args.parts).to(args.device)
        self.model.state.requires_grad_(args.began_in_format == 1 and args.sigreg_z and args.wm > 0)
        self.model.predictor.requires_grad_(args.wm > 0)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()
        matrices = {p: None for p in self.model.encoder.blocks.parameters() if p.dim() == 2}
        others = [p for p in self.model.parameters() if p not in matrices]
        self.optimizers = [
            Muon(list(matrices), lr=args.lr, weight_decay=0.1),
            torch.optim.AdamW(others, lr=args.lr / 4, betas=(0.9, 0.95), weight_decay=0.1),
        ]
        self.loss = parallel.synchronised(
            self.model, research.with_parts(joint_loss, share_of(args))
        )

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


def start_or_resume(args: argparse.Namespace, folder: Path) -> Training:
    corpus, state = checkpoints.settle(args, folder)
    args.steps = args.steps or STEPS
    training = Training(args, corpus)
    if state:
        checkpoints.restore(training, state)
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
                run = checkpoints.save(training, folder, fit_world_model)
                say(f"step {step}, {speed:,.0f} tokens/s: {describe(run)}")
            if stop:
                say(f"to go on: train.py --resume --out {folder}")
                raise KeyboardInterrupt


# ---------------------------------------------------------------------------------------------
# On a frozen encoder. It cannot collapse: its states are whitened, and only the predictor learns.


@torch.no_grad()
def gather_states(
    model: WorldModel,
    tokenizer: Tokenizer,
    starts: list[list[int]],
    args: argparse.Namespace,
    bar: Bar,
) -> tuple[Tensor, Tensor]:
    """Windows (N, T) and their states (N, T, C), in random order. Each follows one of `starts`.

    A head learns whatever sets its examples apart from these, so they must be broad. Without
    --data, two thirds are the model's own samples, and the rest is the bundled everyday prose.
    """
    window = min(WINDOW, model.config.context - max(map(len, starts)))
    count, corpus = max(3, args.states // window), Path(args.data or DATA / "sample")
    check_memory(12 * args.states * model.config.width, f"--states {args.states}", args.device)
    stream = token_stream(read_corpus(corpus, say), tokenizer)
    split(stream, window, corpus)  # refuses a corpus that is too small
    tokens = spread_windows(stream, window, count if args.data else count // 3).to(args.device)
    chunks = torch.cat((tokens.new_tensor(starts[:1]).expand(len(tokens), -1), tokens), 1).split(16)
    reading = bar.part(chunks, len(chunks), READING if args.data else READING / 3)
    h = torch.cat([model.encoder(chunk)[:, -window:] for chunk in reading])
    batch = max(8, 2**16 // model.config.width)  # a wide model's cache is large
    for first in range(len(tokens), 0 if args.data else count, batch):
        prompts = [starts[i % len(starts)] for i in range(first, min(first + batch, count))]
        steps = sample(model, prompts, window, args.seed + first)
        written, states = collect(bar.part(steps, window, READING * len(prompts) / count))
        tokens, h = torch.cat((tokens, written)), torch.cat((h, states))
    order = torch.randperm(len(tokens))
    return tokens[order], h[order]


@torch.no_grad()
def fit_linear_part(model: WorldModel, tokens: Tensor, z: Tensor) -> None:
    """Least squares gives it at once, which leaves the gradient steps for the rest."""
    predictor, xx, xy = model.predictor, z.new_zeros(()), z.new_zeros(())
    for actions, states in zip(tokens[:, 1:].split(64), z.split(64), strict=True):
        x = predictor.inputs(states[:, :-1], model.action(actions)).flatten(0, 1)
        xx, xy = xx + x.T @ x, xy + x.T @ states[:, 1:].flatten(0, 1)
    ridge = RIDGE * max(tokens.numel(), SCARCE * len(xx)) * torch.eye(len(xx))
    predictor.direct.weight.copy_(torch.linalg.solve(xx.cpu() + ridge, xy.cpu()).T)
    predictor.keep.zero_()
    predictor.gate_up.weight.mul_(0.4)  # the rest starts small, or its first steps undo this fit


def fit_world_model(
    model: WorldModel, tokens: Tensor, h: Tensor, eos: int, steps: int = 0, bar: Bar | None = None
) -> None:
    """On windows (N, T) and their states (N, T, C)."""
    model.state.requires_grad_(False).whiten(h.flatten(0, 1))
    model.state.fit_inverse(h.flatten(0, 1))
    z, length = model.state(h), h.size(1) - 1
    fit_linear_part(model, tokens, z)
    order = torch.randperm(len(z) * length)  # each pair is seen once before any is seen again
    steps = steps or max(1, tokens.numel() // STATES_A_STEP)
    common = torch.bincount(tokens.flatten()).argsort(descending=True, stable=True)[:KL_TOKENS]
    matrices = [p for p in model.predictor.requires_grad_().parameters() if p.dim() == 2]
    gains = [p for p in model.predictor.parameters() if p.dim() != 2]  # they have further to go
    groups = [{"params": matrices, "pace": 1}, {"params": gains, "pace": 10}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.3, fused=z.is_cpu)
    rate, dtype = RATE * min(1, RATE_WIDTH / z.size(-1)), model.encoder.token_head.dtype
    for step in (bar or Bar("fitting")).part(range(steps), steps, FITTING if bar else 1):
        for group in optimizer.param_groups:
            group["lr"] = rate * group["pace"] * min((step + 1) / 10, 1 - step / steps)
        pairs = order[(step * PAIRS + torch.arange(PAIRS)[:, None]) % len(order)]
        at = pairs // length, pairs % length + torch.arange(2)
        token_head = model.encoder.token_head[torch.cat((common, tokens[at].flatten())).unique()]
        with torch.autocast(z.device.type, torch.bfloat16, dtype == torch.bfloat16):
            error, kl = prediction_loss(model, z[at], tokens[at], eos, token_head, 1)
        optimizer.zero_grad()
        (error + KL_WEIGHT * kl).backward()
        optimizer.step()


def fit_pretrained(args: argparse.Namespace, folder: Path) -> None:
    source = pretrained.locate(args.model)
    tokenizer = pretrained.PretrainedTokenizer(source)
    encoder = pretrained.open_encoder(source, number_format(args.dtype, args.device), args.device)
    if "states" not in args.given and args.device == "cpu":
        size, slow = sum(weight.numel() for weight in encoder.parameters()), args.dtype == "float32"
        affordable = max(FEWEST_STATES, int(STATES_TIMES_SIZE / size) // (1 + slow))
        args.states = min(args.states // (1 + slow), affordable)
    say(f"{folder}: fitting a world model on {args.model}, on {args.device}")
    torch.manual_seed(args.seed)
    width = encoder.config.width
    model = WorldModel(encoder, max(width, min(2 * width, WIDEST))).to(args.device)
    pretrained.speed_up(encoder)
    starts = pretrained.starts(tokenizer, model.config.context)
    bar = Bar("fitting")
    tokens, h = gather_states(model, tokenizer, starts, args, bar)
    cut = len(h) - min(math.ceil(HELD_OUT * len(h)), MOST_HELD_OUT)
    fit_world_model(model, tokens[:cut], h[:cut], tokenizer.eos, args.steps, bar)
    model.predictor.half().float()  # weights that fit in 16 bits are read twice as fast
    stored = take_background(model, h[:cut].flatten(0, 1))
    report = evaluate(model, tokens[cut:], h[cut:], tokenizer.eos, steps=4)
    known, vocab = tokens[:cut].flatten(), model.config.vocab
    report["bigram_perplexity"] = bigram_perplexity(known, tokens[cut:], vocab)
    if not report["prediction_cosine"] > report["copy_cosine"]:
        say("warning: the predictor does not beat copying; fit more --states, or use --no-imagined")
    origin = pretrained.origin(args.model, source, starts)
    save_run(Run(folder, model, tokenizer, origin, *stored, report))


@torch.inference_mode(False)
def train(argv: list[str]) -> Path:
    """Do what `python train.py` does with these arguments. Returns the run's folder."""
    args = parse(argv)
    with parallel.group(args.device), folders.claimed(args) as folder:
        if args.model and parallel.processes() > 1:
            raise InputError("--model fits in a single process; run it without torchrun")
        (fit_pretrained if args.model else train_from_scratch)(args, folder)
    return folder


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--wm", type=number(float), default=1.0, help="weight of the world model's loss; 0: none")
    add("--sigreg-z", action="store_true", help="keep z spread out like a Gaussian")
    add("--data", help="a text file; JSON, JSON Lines, CSV or TSV with a text field; or a folder")
    add("--model", metavar="NAME", help="freeze this pretrained model: hub name or folder")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under out/)")
    defaults = f"(default: {STEPS}; with --model, one for {STATES_A_STEP} states)"
    add("--steps", type=number(int, 1), help=f"updates, in all {defaults}")
    add("--resume", action="store_true", help="continue --out, or the latest run")
    add("--states", type=number(int, 1, 1e7), default=STATES, help="with --model: tokens to fit on")
    add("--layers", type=number(int, 1, 256), default=3, help="transformer blocks")
    add("--width", type=number(int, 32, 8192), default=128, help="width of the states")
    add("--context", type=number(int, 8, 65536), default=64, help="tokens that the encoder sees")
    add("--vocab", type=number(int, 257, 1e6), default=3072, help="most tokens for the BPE")
    add("--batch", type=number(int, 2, 65536), default=32, help="windows in a step")
    add("--lr", type=number(float, 1e-12), default=0.02, help="Muon's rate; AdamW gets a quarter")
    products = "of the products; auto is bfloat16 on hardware that has it"
    add("--dtype", choices=DTYPES, default="auto", help=products)
    args = research.parse(parser, argv)
    args.given = parser.given(argv)
    from_scratch = ("wm", "sigreg_z", "layers", "width", "context", "vocab", "batch", "lr")
    unused, why = (from_scratch, "with") if args.model else (("states",), "without")
    parser.name_unused(unused, f"{why} --model", argv)
    args.dtype = str(number_format(args.dtype, args.device)).removeprefix("torch.")
    args.data = args.data and str(Path(args.data).resolve())
    return args


@guarded
def main() -> None:
    folder = train(sys.argv[1:])
    if parallel.rank() == 0:
        print(f"{folder}:\n{explain(load_run(folder))}")


if __name__ == "__main__":
    main()
