"""The bench's table of time for each token: `python bench.py --model NAME speed`.

The methods run in turn, several times over, and the median counts, so that a busy machine slows
them all alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import console
from console import InputError
from costs import learned
from nanorudder.bench.cases import BENCH
from nanorudder.bench.figures import Record, markdown
from nanorudder.files.prompts import read_lines
from nanorudder.writing.generate import generate
from nanorudder.writing.planner import Planner
from runs import Run

ROUNDS = 5  # fewer are quicker, but leave the ratios too noisy to compare
TOKENS = 64
METHODS: dict[str, dict[str, Any]] = {
    "free --speculate 0": {"mode": "free", "speculate": 0},
    "free": {"mode": "free"},
    "gradient": {"mode": "gradient"},
    "mpc": {"mode": "mpc"},
    "energy": {},
    "energy --drafts 2": {"drafts": 2},
}
Timer = Callable[[str, int], object]  # writes so many tokens after a prompt


def peer(run: Run, dtype: torch.dtype) -> Timer:
    """`transformers.generate` on the same weights, sampling from the whole vocabulary as we do."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(run.origin["folder"], dtype=dtype).to(run.device)
    options = {"do_sample": True, "top_k": 0, "temperature": Planner.temperature, "pad_token_id": 0}

    def write(prompt: str, tokens: int) -> list:
        ids = torch.tensor([run.encode(prompt)], device=run.device)
        length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options | length).tolist()

    return write


def speed(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Milliseconds a token for one prompt, beside transformers.generate in both number formats."""
    if not run.pretrained:
        raise InputError("the speed table needs a pretrained model: --model NAME")
    peers = {
        f"transformers, {name}": peer(run, getattr(torch, name)) for name in console.DTYPES[1:]
    }
    timers = dict(peers)
    for name, settings in METHODS.items():
        planner = Planner(run, [learned(run, "football")], residual="none", **settings)
        timers[name] = partial(generate, planner, ignore_eos=True, watch=len)

    prompts = read_lines(BENCH / "prompts" / "test.txt")[: args.most or ROUNDS]
    times: dict[str, list[float]] = {name: [] for name in timers}
    for write in timers.values():
        write(prompts[0], 4)  # what is worked out only once is not timed
    for prompt in console.progress(prompts, len(prompts), "timing"):
        for name, write in timers.items():
            clock = time.perf_counter()
            write(prompt, TOKENS)
            times[name].append(1000 * (time.perf_counter() - clock) / TOKENS)
    fastest = min(statistics.median(times[name]) for name in peers)
    rows = []
    for name, each in times.items():
        median = statistics.median(each)
        spread = f"{median:.1f} ({min(each):.1f}-{max(each):.1f})"
        rows.append([name, spread, f"{median / fastest:.2f}"])
    return markdown(["method", "ms a token (range)", "x the faster peer"], rows), times
