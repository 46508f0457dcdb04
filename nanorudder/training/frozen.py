"""`train.py --model`: fit a world model on a frozen encoder, such as a pretrained one.

Only the predictor learns. Nothing can collapse, so the states are simply whitened.

Shapes: N windows, T tokens in each, C state width.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import console
import corpus
import report
import runs
import train
from bpe import Tokenizer
from console import say
from nanorudder.models import hub, pretrained
from nanorudder.models.loading import prefixes_for
from nanorudder.models.tokenizer import PretrainedTokenizer
from runs import Run
from wm import State, WorldModel, sample, whitener

STATES = 40960  # half as many in float32 on a CPU, where each takes twice as long
STATES_TIMES_SIZE = 16e12  # on a CPU, a larger model gets fewer, so that it is ready in minutes
FEWEST_STATES = 4096
WIDEST = 1152  # hidden units, up to which the predictor gets twice the width: states are too few
MOST_HELD_OUT = 48  # windows: the report reads each through the whole token head
WINDOW = 64  # tokens in each text that the encoder reads or writes

STATES_A_STEP = 96  # --steps follows the number of states: more steps learn them by heart
PAIRS = 432  # of a state and the next, in a step
RIDGE = 0.02  # holds back the least-squares start, in directions that few states use
SCARCE = 18  # states for each input; with fewer, the ridge stays as if there were so many
KL_WEIGHT = 0.15  # beside the squared error, which learns more from few states
KL_TOKENS = 2048  # the commonest, which the KL reads: more are truer, and slower
# AdamW moves every weight equally far, so a wider layer's output moves further, and can blow up.
RATE, RATE_WIDTH = 1e-3, 576  # the learning rate, and the width past which it shrinks


@torch.no_grad()
def whiten(state: State, h: Tensor) -> None:
    """Make z the whitened h (N, C). On a frozen encoder, this does SIGReg's job in closed form."""
    state.weight.copy_(whitener(h))
    state.bias.copy_(-h.mean(0) @ state.weight)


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
    model: WorldModel, tokens: Tensor, h: Tensor, eos: int, steps: int | None = None
) -> report.Log:
    """On windows (N, T) and their states (N, T, C)."""
    whiten(model.state.requires_grad_(False), h.flatten(0, 1))
    model.state.fit_inverse(h.flatten(0, 1))
    z = model.state(h)
    fit_linear_part(model, tokens, z)

    length = h.size(1) - 1
    order = torch.randperm(len(z) * length)  # each pair is seen once before any is seen again
    order_there = order.to(z.device)
    known = tokens.cpu()  # the KL's tokens are chosen here, so that no step waits for a GPU
    common = torch.bincount(known.flatten()).argsort(descending=True, stable=True)[:KL_TOKENS]

    def pairs_at(step: int, order: Tensor) -> tuple[Tensor, Tensor]:
        """The row (PAIRS, 1) and the two positions (PAIRS, 2) of each pair."""
        places = step * PAIRS + torch.arange(PAIRS, device=order.device)[:, None]
        pairs = order[places % len(order)]
        return pairs // length, pairs % length + torch.arange(2, device=order.device)

    def loss_at(step: int) -> train.Losses:
        read = torch.cat((common, known[pairs_at(step, order)].flatten())).unique()
        token_head = model.encoder.token_head[console.sent_to(read, z.device)]
        at = pairs_at(step, order_there)
        with torch.autocast(z.device.type, torch.bfloat16, token_head.dtype == torch.bfloat16):
            error, kl = train.prediction_loss(model, z[at], tokens[at], eos, token_head)
        return {"error": error, "kl": KL_WEIGHT * kl}

    weights = list(model.predictor.requires_grad_().parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in weights if p.dim() == 2], "pace": 1},
        {"params": [p for p in weights if p.dim() != 2], "pace": 10},  # gains have further to go
    ]
    rate = RATE * min(1, RATE_WIDTH / z.size(-1))
    optimizer = torch.optim.AdamW(groups, rate, (0.9, 0.95), weight_decay=0.3, fused=True)
    steps = steps or max(1, tokens.numel() // STATES_A_STEP)
    log = report.Log()
    with console.tf32(), torch.enable_grad():
        for step in console.progress(range(steps), steps, "fitting"):
            losses = loss_at(step)
            loss = losses["error"] + losses["kl"]
            optimizer.zero_grad()
            loss.backward()
            for group in optimizer.param_groups:  # a warmup, and a linear decay
                group["lr"] = rate * group["pace"] * min((step + 1) / 10, 1 - step / steps)
            optimizer.step()
            log.add(step + 1, {"loss": loss, **losses})
    log.fetch()
    return log


def affordable_states(model: WorldModel, args: argparse.Namespace) -> int:
    if args.device != "cpu":
        return STATES
    size = sum(weight.numel() for weight in model.encoder.parameters())
    slowness = 2 if console.number_format(args.dtype, args.device) == torch.float32 else 1
    affordable = max(FEWEST_STATES, int(STATES_TIMES_SIZE / size) // slowness)
    return min(STATES // slowness, affordable)


@torch.no_grad()
def gather_states(
    model: WorldModel, tokenizer: Tokenizer, starts: list[list[int]], args: argparse.Namespace
) -> tuple[Tensor, Tensor]:
    """Windows (N, T) and their states (N, T, C), in random order. Each follows one of `starts`.

    A head learns whatever sets its examples apart from these, so they must be broad. Without
    --data, two thirds are the model's own samples, and the rest is the bundled everyday prose.
    """
    window = min(WINDOW, model.config.context - max(map(len, starts)))
    count = max(3, args.states // window)
    console.check_memory(
        12 * args.states * model.config.width, f"--states {args.states}", args.device
    )
    path = corpus.corpus_path(args.data)
    documents = corpus.without_copies(corpus.read_corpus(path, say), say)
    stream = corpus.token_stream(documents, tokenizer)
    corpus.split(stream, window, path)  # refuses a corpus that is too small
    read = corpus.spread_windows(stream, window, count if args.data else count // 3).to(args.device)
    chunks = torch.cat((read.new_tensor(starts[:1]).expand(len(read), -1), read), 1).split(16)
    tokens = [read]
    h = [model.encoder(c)[:, -window:] for c in console.progress(chunks, len(chunks), "reading")]

    batch = max(8, 2**16 // model.config.width)  # a wide model's cache is large
    firsts = range(len(read), 0 if args.data else count, batch)
    for first in console.progress(firsts, len(firsts), "sampling"):
        prompts = [starts[i % len(starts)] for i in range(first, min(first + batch, count))]
        written, states = sample(prefixes_for(model)(model, prompts), window, args.seed + first)
        tokens.append(written)
        h.append(states)
    order = torch.randperm(sum(map(len, tokens)))
    return torch.cat(tokens)[order], torch.cat(h)[order]


def fit_pretrained(args: argparse.Namespace, folder: Path) -> tuple[Run, report.Log]:
    source = hub.locate(args.model)
    tokenizer = PretrainedTokenizer(source)
    dtype = console.number_format(args.dtype, args.device)
    with console.seeded(args.seed):
        encoder = pretrained.open_encoder(source, dtype, args.device)
    say(f"{folder}: fitting a world model on {args.model}, on {args.device}")
    with console.seeded(args.seed, args.device):
        width = encoder.config.width
        model = WorldModel(encoder, max(width, min(2 * width, WIDEST))).to(args.device)
        args.states = args.states or affordable_states(model, args)
        pretrained.speed_up(encoder)
        starts = hub.starts(tokenizer, model.config.context)
        tokens, h = gather_states(model, tokenizer, starts, args)
        cut = len(h) - min(math.ceil(corpus.HELD_OUT * len(h)), MOST_HELD_OUT)
        log = fit_world_model(model, tokens[:cut], h[:cut], tokenizer.eos, args.steps)
        model.predictor.half().float()  # weights that fit in 16 bits are read twice as fast
        background, frequency = train.take_background(model, h[:cut].flatten(0, 1))
        figures = report.evaluate(model, tokenizer, tokens[cut:], h[cut:])
    vocab = model.config.vocab
    figures["bigram_perplexity"] = report.bigram_perplexity(tokens[:cut], tokens[cut:], vocab)
    if not figures["prediction_cosine"] > figures["copy_cosine"]:
        say("warning: the predictor does not beat copying; fit more --states, or plan with --real")
    origin = hub.origin(args.model, source, starts)
    run = Run(folder, model, tokenizer, origin, background, frequency, figures)
    runs.save_run(run)
    log.add_figures(figures)
    log.write(folder)
    return run, log
