"""Fitting a world model on an encoder that stays as it is: `train.py --model NAME`.

A frozen encoder cannot collapse. Its states are whitened, which does SIGReg's job in closed form,
and only the predictor learns.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import pretrained
from bpe import Tokenizer
from console import progress, say
from corpus import HELD_OUT, split, spread_windows, token_stream
from decode import collect, sample
from runs import Run, save_run
from survey import evaluate, take_background
from text import DATA, read_corpus
from wm import ROLLOUT, WorldModel

STEPS = 250
WINDOW = 64  # tokens in each text that the encoder reads or writes
BATCH = 128
# AdamW moves every weight equally far, so a wider layer's output moves further, and can blow up.
RATE, RATE_WIDTH = 2e-3, 576  # the learning rate, and the width past which it shrinks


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
    fit_world_model(model, tokens[:cut], h[:cut], tokenizer.eos, args.steps or STEPS)
    stored = take_background(model, h[:cut].flatten(0, 1))
    report = evaluate(model, tokens[cut:], h[cut:], tokenizer.eos)
    if not report["prediction_cosine"] > report["copy_cosine"]:
        say("warning: the predictor does not beat copying; fit more --states, or use --no-imagined")
    origin = {"name": args.model, "folder": str(source)}
    save_run(Run(folder, model, tokenizer, origin, *stored, report))
