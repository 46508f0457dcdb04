"""`train.py --model`: gather a pretrained model's states, for train.fit_world_model to learn."""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor

import console
import runs
import train
from bpe import Tokenizer
from console import say
from nanorudder.models import hub, pretrained
from nanorudder.models.loading import prefixes_for
from nanorudder.models.tokenizer import PretrainedTokenizer
from runs import Run
from wm import WorldModel, sample

STATES = 40960  # half as many in float32 on a CPU, where each takes twice as long
STATES_TIMES_SIZE = 16e12  # on a CPU, a larger model gets fewer, so that it is ready in minutes
FEWEST_STATES = 4096
WIDEST = 1152  # hidden units, up to which the predictor gets twice the width: states are too few
MOST_HELD_OUT = 48  # windows: the report reads each through the whole token head
WINDOW = 64  # tokens in each text that the encoder reads or writes


def affordable_states(model: WorldModel, args: argparse.Namespace) -> int:
    if "states" in args.given or args.device != "cpu":
        return args.states
    size = sum(weight.numel() for weight in model.encoder.parameters())
    slowness = 2 if args.dtype == "float32" else 1
    affordable = max(FEWEST_STATES, int(STATES_TIMES_SIZE / size) // slowness)
    return min(args.states // slowness, affordable)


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
    corpus = train.corpus_path(args)
    stream = train.token_stream(train.read_corpus(corpus, say), tokenizer)
    train.split(stream, window, corpus)  # refuses a corpus that is too small
    read = train.spread_windows(stream, window, count if args.data else count // 3).to(args.device)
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


def fit_pretrained(args: argparse.Namespace, folder: Path) -> Run:
    source = hub.locate(args.model)
    tokenizer = PretrainedTokenizer(source)
    dtype = console.number_format(args.dtype, args.device)
    with console.seeded(args.seed):
        encoder = pretrained.open_encoder(source, dtype, args.device)
    say(f"{folder}: fitting a world model on {args.model}, on {args.device}")
    with console.seeded(args.seed, args.device):
        width = encoder.config.width
        model = WorldModel(encoder, max(width, min(2 * width, WIDEST))).to(args.device)
        args.states = affordable_states(model, args)
        pretrained.speed_up(encoder)
        starts = hub.starts(tokenizer, model.config.context)
        tokens, h = gather_states(model, tokenizer, starts, args)
        cut = len(h) - min(math.ceil(train.HELD_OUT * len(h)), MOST_HELD_OUT)
        losses = train.fit_world_model(model, tokens[:cut], h[:cut], tokenizer.eos, args.steps)
        model.predictor.half().float()  # weights that fit in 16 bits are read twice as fast
        background, frequency = train.take_background(model, h[:cut].flatten(0, 1))
        report = train.evaluate(model, tokens[cut:], h[cut:], tokenizer.eos, steps=4)
    known = tokens[:cut].flatten()
    report["bigram_perplexity"] = train.bigram_perplexity(known, tokens[cut:], model.config.vocab)
    if not report["prediction_cosine"] > report["copy_cosine"]:
        say("warning: the predictor does not beat copying; fit more --states, or plan with --real")
    origin = hub.origin(args.model, source, starts)
    run = Run(folder, model, tokenizer, origin, background, frequency, report)
    runs.save_run(run)
    log = train.Log(folder)
    for step, figures in enumerate(losses, 1):
        validation = {name: report[name] for name in train.LOGGED_AT_SAVES if step == len(losses)}
        log.add(step, figures | validation)
    return run
