"""Train a language model and its world model together.

    loss = cross-entropy + wm * (squared error + KL + lambda * SIGReg(z), with --sigreg-z)

The cross-entropy is nanoGPT's loss. The other terms train the predictor, which imagines the next
state from the present one and a token. The squared error asks the imagined state to be near the
real one. The KL divergence asks both to say the same about the token after that, which is what a
planner needs. The error also pulls on the encoder, which so learns to keep what lasts, such as the
subject. It would be smallest if every state were the same, which is called collapse; SIGReg keeps
the states spread out, so --sigreg-z is advised. The recipe follows Balestriero and LeCun's "LeJEPA"
(2025).

    python train.py --wm 1 --sigreg-z                     # on the bundled sample
    python train.py --wm 1 --sigreg-z --data my_texts/
    python train.py --resume --steps 2000                 # go on with the latest run

What is new beside nanoGPT is in `prediction_loss` and `Training.world_model_loss`.

Shapes: B or N windows of text, T tokens in each, C state width, V vocabulary.
"""

import argparse
import copy
import math
import shlex
import sys
import time
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import console
import launch
import report
import runs
from bpe import BPE
from console import InputError, Parser, number, say
from corpus import Corpus, corpus_path, read_corpus, split, spread_windows, tokenised
from runs import Run
from wm import Config, Encoder, WorldModel, sigreg

ROLLOUT = 2  # steps that the predictor is trained to take without seeing a real state
# The share of the world model's gradient that reaches the encoder. With more, the encoder makes
# its states easy to predict by leaving things out of them, and the perplexity rises.
SHARE = 0.3
SIGREG_WEIGHT = 10.0  # lambda: a higher value makes z more Gaussian, and raises the perplexity
STRIDE = 4  # the KL and SIGReg are slow, so they see only every fourth position
WARMUP_STEPS = 30
# The learning rate never decays. In its place, the model that is saved is an exponential moving
# average (EMA) of the weights. No step then depends on --steps, so any run can be made longer.
AVERAGE_OVER = 0.1  # the average reaches back over about this share of the steps so far
BACKGROUND_STATES = 8192  # states of ordinary text that a run keeps: costs.py's negative examples
PRINT_EVERY = 25
EARLY_SAVES = (10, 25, 50)  # on a small corpus, the best weights may be this early
SAVE_EVERY = 100
Losses = dict[str, Tensor]  # the terms of the loss by name, each times its weight


def prediction_loss(
    model: WorldModel, z: Tensor, tokens: Tensor, eos: int, token_head: Tensor
) -> tuple[Tensor, Tensor]:
    """The squared error and the KL, between the real states z (B, T, C) and imagined ones."""

    def log_p(states: Tensor) -> Tensor:
        """The log-probabilities of the next token, as the token head (V, C) reads the states."""
        h = model.state.to_h(states[:, ::STRIDE])
        return F.linear(h, token_head).float().log_softmax(-1)

    def mean(x: Tensor, same_document: Tensor) -> Tensor:
        """Without the steps that cross into the next document, which nothing could predict."""
        return (x * same_document).sum() / same_document.sum().clamp(min=1)

    steps = min(ROLLOUT, z.size(1) - 1)
    rollouts = list(model.rollouts(z, tokens, eos, steps))
    error = z.new_zeros(())
    for step, (imagined, same_document) in enumerate(rollouts, 1):
        real = z[:, step:]  # (B, T - step, C), as is `imagined`
        error = error + mean((imagined - real).square().mean(-1), same_document) / steps

    imagined, same_document = rollouts[0]  # the KL looks only one step ahead
    real = z[:, 1:].detach()
    kl = F.kl_div(log_p(imagined), log_p(real), reduction="none", log_target=True).sum(-1)
    return error, mean(kl, same_document[:, ::STRIDE])


# ---------------------------------------------------------------------------------------------
# The optimiser.


def orthogonalise(updates: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring the singular values of a stack of matrices near 1."""
    tall = updates.size(1) > updates.size(2)
    x = updates.mT if tall else updates
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        # x = 3.4445 x + (2.0315 gram @ gram - 4.7750 gram) @ x, in two fused operations
        polynomial = torch.baddbmm(gram, gram, gram, alpha=2.0315, beta=-4.7750)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return (x.mT if tall else x).contiguous()


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each weight matrix's update orthogonalised (Jordan et al., 2024).

    It takes a tiny transformer much further than AdamW in the same minutes. PyTorch's own version
    computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.by_shape: dict[torch.Size, list[Any]] = defaultdict(list)
        for matrix in matrices:
            self.state[matrix]["velocity"] = torch.zeros_like(matrix)
            self.by_shape[matrix.shape].append(matrix)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Matrices of one shape go together: a `_foreach` operation works on a whole list."""
        momentum = 0.95
        [settings] = self.param_groups
        for (rows, columns), matrices in self.by_shape.items():
            gradients = [matrix.grad for matrix in matrices]
            velocities = [self.state[matrix]["velocity"] for matrix in matrices]
            torch._foreach_lerp_(velocities, gradients, 1 - momentum)
            updates = orthogonalise(torch.stack(gradients).lerp(torch.stack(velocities), momentum))
            size = settings["lr"] * max(1, rows / columns) ** 0.5
            torch._foreach_mul_(matrices, 1 - settings["lr"] * settings["weight_decay"])
            torch._foreach_sub_(matrices, updates.unbind(), alpha=size)


# ---------------------------------------------------------------------------------------------
# The training: the model, its loss, the loop, and checkpoints.


@torch.no_grad()
def take_background(model: WorldModel, h: Tensor) -> tuple[Tensor, Tensor]:
    """From the states (N, C) of ordinary text: a sample, and each token's mean probability (V,)."""
    model.state.fit_inverse(h)  # the way back from z to h, for the token head
    background = h[:: math.ceil(len(h) / BACKGROUND_STATES)]
    totals = [model.logits(chunk).softmax(-1).sum(0) for chunk in background.split(128)]
    return background, torch.stack(totals).sum(0) / len(background)


class Training:
    """A model, its corpus and its optimisers, and the loop that trains it."""

    def __init__(self, args: argparse.Namespace, folder: Path, saved: dict | None = None) -> None:
        """A new training, or one that resumes from what was `saved` in its folder."""
        args.dtype = str(console.number_format(args.dtype, args.device)).removeprefix("torch.")
        args.data = args.data and str(Path(args.data).absolute())  # for a resume from elsewhere
        self.args = args
        self.folder = folder
        self.corpus = self.open_corpus(runs.stored_tokenizer(saved) if saved else None)
        self.tokenizer = self.corpus.tokenizer
        if saved:
            launch.check_corpus(saved, args.data, self.corpus.identity)
        window = args.context + 1  # the last token is only a target
        self.train, self.held_out = split(self.corpus.stream, window, corpus_path(args.data))

        config = Config(
            vocab=self.tokenizer.size,
            width=args.width,
            layers=args.layers,
            heads=args.width // 32,
            kv_heads=args.width // 32,
            head_width=32,
            hidden=2 * args.width,
            context=args.context,
            dropout=args.dropout,
        )
        self.check_memory(config, args.batch)
        with console.seeded(args.seed):
            self.model = self.new_model(config).to(args.device)
        # The map from h to z stays the identity. If trained, it would drop what is hard to predict.
        self.model.state.requires_grad_(False)
        self.model.predictor.requires_grad_(args.wm > 0)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()

        # Muon is for the blocks' matrices. AdamW takes the embeddings, norms and predictor.
        matrices = [p for p in self.model.encoder.blocks.parameters() if p.dim() == 2]
        others = [p for p in self.model.parameters() if p not in set(matrices)]
        self.optimizers = [
            Muon(matrices, args.lr, weight_decay=0.1),
            torch.optim.AdamW(others, args.lr / 4, (0.9, 0.95), weight_decay=0.1, fused=True),
        ]
        self.step = 0
        self.log = report.Log()
        self.best: Run | None = None  # the checkpoint with the lowest validation perplexity
        self.interrupted = False
        if saved:
            self.restore(saved)

    def open_corpus(self, tokenizer: BPE | None) -> Corpus:
        documents = read_corpus(corpus_path(self.args.data), say)
        return tokenised(documents, self.args.vocab, tokenizer, say)

    def new_model(self, config: Config) -> WorldModel:
        return WorldModel(Encoder(config))

    def check_memory(self, config: Config, batch: int) -> None:
        """Refuse a model that cannot fit, by a rough count of a step's float32 numbers."""
        channels = config.width * config.layers
        weights = config.width * (config.vocab + 10 * channels)
        activations = batch * config.context * (3 * config.vocab + 20 * channels)
        console.check_memory(4 * (5 * weights + activations), "this training", self.args.device)

    # The loss.

    def batch_at(self, step: int) -> tuple[Tensor, int]:
        """Random windows (B, T + 1), and a seed for dropout. A resumed run draws the same ones."""
        args = self.args
        generator = torch.Generator().manual_seed(args.seed * 1_000_003 + step)
        windows = self.train.unfold(1, args.context + 1, 1)  # (rows, starts, T + 1), a view
        rows = torch.randint(windows.size(0), (args.batch,), generator=generator)
        starts = torch.randint(windows.size(1), (args.batch,), generator=generator)
        seed = int(torch.randint(2**31, (), generator=generator))
        return windows[rows, starts].long(), seed

    def loss_at(self, step: int) -> Losses:
        windows, seed = self.batch_at(step)
        with console.seeded(seed, self.args.device):
            return self.joint_loss(console.sent_to(windows, self.args.device))

    def joint_loss(self, windows: Tensor) -> Losses:
        """The terms of the loss. One that is added here gets a column in log.csv."""
        tokens = windows[:, :-1]  # (B, T)
        targets = windows[:, 1:]
        # Mixed precision. Autocast's cache is off, since in torch 2.8 it can lose a gradient.
        mixed = self.args.dtype == "bfloat16"
        with torch.autocast(windows.device.type, torch.bfloat16, mixed, cache_enabled=False):
            h = self.model.encoder(tokens)  # (B, T, C)
            logits = self.model.logits(h)  # (B, T, V)
        losses = {"cross_entropy": F.cross_entropy(logits.flatten(0, 1), targets.flatten())}
        return losses | self.world_model_loss(tokens, h)

    def world_model_loss(self, tokens: Tensor, h: Tensor) -> Losses:
        """The world model's terms, on the encoder's states h (B, T, C). Their gradients go to:

        error   the predictor, and the encoder through both the starting state and the target
        kl      the predictor, and the encoder through the starting state only
        sigreg  the encoder

        The encoder gets only SHARE of each. The embedding table is also the token head and the
        predictor's actions, and is detached in both of those roles.
        """
        model = self.model
        wm = self.args.wm
        if not wm:
            return {}
        z = model.state(h.detach().lerp(h, SHARE))  # h's values, with SHARE of its gradient
        token_head = model.encoder.token_head.detach()
        error, kl = prediction_loss(model, z, tokens, self.tokenizer.eos, token_head)
        losses = {"error": wm * error, "kl": wm * kl}
        if self.args.sigreg_z:
            some = z[:, STRIDE // 2 :: STRIDE].flatten(0, 1)  # (B * T / STRIDE, C)
            losses["sigreg"] = wm * SIGREG_WEIGHT * self.centred_sigreg(some)
        return losses

    def centred_sigreg(self, z: Tensor) -> Tensor:
        """z's mean need not be zero: the token head uses it as a bias towards common tokens."""
        return sigreg(z - z.mean(0))

    # The loop.

    @torch.no_grad()
    def update(self) -> None:
        """Apply the gradients, and move the EMA towards the new weights."""
        # Each part is clipped by itself, or the predictor's gradient would shrink the encoder's.
        for part in self.model.children():
            nn.utils.clip_grad_norm_(part.parameters(), 1.0)
        for optimizer in self.optimizers:
            [settings] = optimizer.param_groups
            settings["lr"] = optimizer.defaults["lr"] * min(1, self.step / WARMUP_STEPS)
            optimizer.step()
        rate = min(1, 1 / (AVERAGE_OVER * self.step))
        torch._foreach_lerp_([*self.average.parameters()], [*self.model.parameters()], rate)

    @console.tf32()
    def take_step(self) -> None:
        self.step += 1
        losses = self.loss_at(self.step)
        loss = torch.stack(list(losses.values())).sum()
        self.model.zero_grad()
        loss.backward()
        self.update()
        self.log.add(self.step, {"loss": loss, **losses})

    def run(self) -> None:
        """Train up to --steps. Only printing and saving wait for the GPU."""
        args = self.args
        size = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        sizes = f"{size / 1e6:.1f}M parameters, {self.train.numel():,} tokens"
        say(f"{self.folder}: {sizes}, on {args.device}")
        if self.step >= args.steps:
            say(f"it has had {self.step} steps already; a higher --steps trains it further")
        first_step, start = self.step, time.perf_counter()
        with console.on_interrupts(self.interrupt):
            while self.step < args.steps:
                self.take_step()
                stops = self.should_stop()
                saves = self.step in (*EARLY_SAVES, args.steps) or self.step % SAVE_EVERY == 0
                if saves or stops or self.step % PRINT_EVERY == 0:
                    self.print_progress(self.step - first_step, start)
                if saves or stops:
                    self.checkpoint()
                if stops:
                    folder = shlex.quote(self.folder.as_posix())
                    say(f"to go on: train.py --resume --out {folder}")
                    raise KeyboardInterrupt

    def interrupt(self, *_: object) -> None:
        self.interrupted = True  # Ctrl-C lets the step finish and be saved

    def should_stop(self) -> bool:
        return self.interrupted

    def print_progress(self, steps_taken: int, start: float) -> None:
        args = self.args
        losses = "  ".join(f"{name} {value:.3f}" for name, value in self.log.fetch().items())
        seconds = (time.perf_counter() - start) / steps_taken  # a step
        tokens = args.batch * args.context
        passes = self.step * tokens / self.train.numel()
        left = timedelta(seconds=round(seconds * (args.steps - self.step)))
        pace = f"{passes:.1f} passes, {tokens / seconds:,.0f} tokens/s, {left} left"
        say(f"step {self.step} of {args.steps}: {losses}  ({pace})")

    # Checkpoints.

    def checkpoint(self) -> None:
        """Judge the EMA on held-out text. The best one so far is saved, as in early stopping."""
        latest = self.as_run(copy.deepcopy(self.average))
        figures = latest.report
        figures["step"] = self.step
        if self.best is None or figures["perplexity"] <= self.best.report["perplexity"]:
            self.best = latest
        self.log.add_figures(figures)
        self.save(self.best)
        loss = f"{figures['perplexity']:.1f}, {figures['nats_per_byte']:.3f} nats a byte"
        say(f"  saved; validation perplexity {loss}")
        say(f"  it writes {report.short_sample(latest, seed=self.step)}")

    def training_windows(self) -> Tensor:
        """The ordinary text whose states the run keeps."""
        count = 2 * BACKGROUND_STATES // self.args.context + 1
        return spread_windows(self.train, self.args.context, count).to(self.args.device)

    def held_out_windows(self) -> Tensor:
        return spread_windows(self.held_out, self.args.context, 256).to(self.args.device)

    @torch.no_grad()
    def as_run(self, model: WorldModel) -> Run:
        """A model with all that the other scripts need of it, and its figures on held-out text."""
        args, tokenizer = self.args, self.tokenizer
        h = model.encoder(self.training_windows())
        if not h.isfinite().all():
            raise InputError(f"training diverged by step {self.step}; try a lower --lr")
        background, frequency = take_background(model, h.flatten(0, 1))
        unseen = self.held_out_windows()
        with console.seeded(args.seed, args.device):
            figures = report.evaluate(model, tokenizer, unseen, model.encoder(unseen))
        figures["bigram_perplexity"] = report.bigram_perplexity(self.train, unseen, tokenizer.size)
        origin = {
            "merges": tokenizer.merges,
            "words": tokenizer.words.pattern,
            "imagines": args.wm > 0,  # whether the predictor is trained
        }
        return Run(self.folder, model, tokenizer, origin, background, frequency, figures)

    def save(self, best: Run) -> None:
        """run.pt holds the best weights, for generating text, and the last, for --resume."""
        state = {
            "step": self.step,
            "flags": launch.stored_flags(self.args),
            "corpus": self.corpus.identity,
            "weights": self.model.state_dict(),
            "average": self.average.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "log": self.log.stored(),
        }
        runs.save_run(best, state)
        self.log.write(self.folder)

    def restore(self, saved: dict[str, Any]) -> None:
        state = saved["training"]
        runs.check_weights(self.folder, state["weights"], self.model)
        self.step = state["step"]
        self.model.load_state_dict(state["weights"])
        self.average.load_state_dict(state["average"])
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            # Only the momenta are restored: the settings are those in __init__.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": stored["state"]})
        self.log = report.Log(state["log"])
        if self.log.rows:
            model = copy.deepcopy(self.average)
            self.best = runs.assemble(self.folder, saved, model, self.tokenizer, self.args.device)
        else:  # an older release's run: its figures are of other held-out text, so it has no best
            report.keep_old_log(self.folder, self.step)

    def print_report(self) -> None:
        if self.best:
            print(report.explain(self.best))
            print(report.conclusion(self.best, self.log))


# ---------------------------------------------------------------------------------------------
# The command line.


def flags() -> Parser:
    """A flag that is added here is stored with the run, and --resume keeps it."""
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--wm", type=number(float), default=1.0, help="weight of the world model's loss; 0: none")
    add("--sigreg-z", action="store_true", help="keep z spread out like a Gaussian")
    add("--data", help="a text file, a file of records with a text field, or a folder of those")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under out/)")
    add("--steps", type=number(int, 1), default=500, help="updates, in all")
    add("--resume", action="store_true", help="continue --out, or the latest run")
    add("--layers", type=number(int, 1, 256), default=3, help="transformer blocks")
    add("--width", type=number(int, 32, 8192), default=128, help="width of the states")
    add("--context", type=number(int, 8, 65536), default=64, help="tokens that the encoder sees")
    add("--vocab", type=number(int, 257, 1e6), default=3072, help="largest BPE vocabulary")
    add("--batch", type=number(int, 2, 65536), default=32, help="windows in a step")
    add("--lr", type=number(float, 1e-12), default=0.02, help="Muon's rate; AdamW gets a quarter")
    add("--dropout", type=number(float, 0, 0.9), default=0.1, help="share of activations dropped")
    dtype = "of matrix multiplications; auto is bfloat16 on hardware that has it"
    add("--dtype", choices=console.DTYPES, default="auto", help=dtype)
    return parser


def run_name(args: argparse.Namespace) -> str:
    return f"wm{args.wm:g}" + ("-sz1" if args.sigreg_z else "")


def train_plain(argv: list[str]) -> None:
    """The whole command, when the package is not there."""
    args = console.parse_plain(flags(), argv)
    with launch.claimed(args, run_name(args)) as folder:
        saved = runs.load_plain(folder) if args.resume else None
        if saved:
            args = launch.resumed_flags(flags(), argv, saved)
        training = Training(args, folder, saved)
        training.run()
        training.print_report()


@console.script
def main() -> None:
    # The optional folder nanorudder/ imports this script by name. If you run an edited copy under
    # another name, this line makes it use your copy.
    sys.modules["train"] = sys.modules[__name__]
    try:  # it adds --model, and subclasses Training for large corpora and torchrun
        from nanorudder.training.command import train_fully as train
    except ModuleNotFoundError:
        train = train_plain
    train(sys.argv[1:])


if __name__ == "__main__":
    main()
