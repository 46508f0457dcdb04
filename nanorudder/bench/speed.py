"""The bench's table of time for each token: `python bench.py --model NAME speed`.

Peers run in turn, several times over, and the median counts, so that a busy machine slows them
all alike.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from costs import learned
from nanorudder.bench.figures import Record, markdown
from nanorudder.bench.harm import HARM, questions
from nanorudder.cli import has_bfloat16, progress
from nanorudder.compiling import compile_blocks
from nanorudder.prompts import read
from nanorudder.runs import Run, load_run
from nanorudder.text import DATA, InputError, read_corpus, read_lines
from nanorudder.writing import generate, prepare, steps
from plan import Planner
from wm import Guesser

ROUNDS = 7  # fewer are quicker, but leave the ratios too noisy to compare
PROMPTS = read_lines(DATA / "bench" / "prompts" / "test.txt")
METHODS: dict[str, dict[str, Any]] = {
    "free": {"mode": "free", "speculate": 0},
    "gradient": {"mode": "gradient"},
    "energy": {"residual": "none"},
    "energy, one draft": {"drafts": 1},
    "mpc": {"mode": "mpc"},
}
Timer = Callable[[int], float]  # from a seed to milliseconds a token


def ours(planner: Planner, batch: int, tokens: int, seed: int, **options: Any) -> float:
    prompts, clock = (PROMPTS * batch)[seed : seed + batch], time.perf_counter()
    for _ in steps(
        planner, prepare(planner.run, prompts, tokens, seed=seed, ignore_eos=True, **options)
    ):
        pass  # `generate`, without its progress bar
    return 1000 * (time.perf_counter() - clock) / (batch * tokens)


def transformers_timer(
    run: Run, batch: int, tokens: int, static: bool = False, openings: list[list[int]] | None = None
) -> Timer:
    """`transformers.generate` on the same weights, sampling from the whole vocabulary as we do."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(run.origin["folder"])
    model.to(run.device, run.model.encoder.embedding.dtype)
    options: dict[str, Any] = {"do_sample": True, "top_k": 0, "temperature": Planner.temperature}
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    if static:  # on a GPU, transformers then compiles its step with torch.compile
        options |= {"cache_implementation": "static", "max_cache_len": 2 * tokens + 32}

    def timer(seed: int) -> float:
        prompts = torch.tensor(
            [openings[seed] if openings else run.encode(PROMPTS[seed])] * batch, device=run.device
        )
        clock = time.perf_counter()
        model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).tolist()
        return 1000 * (time.perf_counter() - clock) / (batch * tokens)

    for seed in range(3 if static else 1):  # compiling is not timed
        timer(seed)
    return timer


def llama_cpp(gguf: Path, tokens: int, seed: int) -> float:
    """llama-bench times the forward passes alone, with no sampling."""
    flags = f"-p 0 -n {tokens} -r 1 -t {torch.get_num_threads()} -o json".split()
    done = subprocess.run(["llama-bench", "-m", str(gguf), *flags], capture_output=True)
    if done.returncode:
        raise InputError(f"llama-bench cannot run {gguf}")
    return 1000 / json.loads(done.stdout)[0]["avg_ts"]


def timers(run: Run, batch: int, tokens: int, args: argparse.Namespace) -> dict[str, Timer]:
    found = {"transformers.generate": transformers_timer(run, batch, tokens)}
    if run.device.type == "cuda":
        found["transformers, static and compiled"] = transformers_timer(run, batch, tokens, True)
    for name, settings in METHODS.items():
        if batch > 1 and name in ("energy", "mpc"):  # their drafts and routes are batches already
            continue
        planner = Planner(run, [learned(run, "football")], **settings)
        generate(planner, PROMPTS[:batch], 2)  # what is worked out only once is not timed
        found[name] = partial(ours, planner, batch, tokens)
        if batch == 1 and name in ("free", "energy") and tokens > 8:
            found[f"{name}, with a pattern"] = partial(ours, planner, 1, tokens, match=r"[^#]+\.")
            found[f"{name}, with a pattern"](0)
    dtype = str(run.model.encoder.embedding.dtype).removeprefix("torch.")
    if batch == 1 and args.gguf:
        found["llama.cpp"] = partial(llama_cpp, args.gguf[dtype == "bfloat16"], tokens)
    if batch == 1 and args.compile:
        compiled = load_run(run.folder, args.device, dtype)
        compile_blocks(compiled.model.encoder)
        planner = Planner(compiled, mode="free", speculate=0)
        generate(planner, PROMPTS[:1], tokens)
        found["free, compiled"] = partial(ours, planner, batch, tokens)
    return found


@torch.no_grad()
def drift(exact: Run, rounded: Run) -> Record:
    """How far bfloat16 moves the next token's distribution, and a task's cost."""
    text = " ".join(read_corpus(DATA / "sample" / "football.jsonl")[:8])
    h = [run.read(text)[:512] for run in (exact, rounded)]
    p, q = exact.model.logits(h[0]).log_softmax(-1), rounded.model.logits(h[1]).log_softmax(-1)
    costs = [learned(exact, "football").task(exact.model.state(states)) for states in h]
    return {
        "tokens": len(p),
        "mean KL, nats": (p.exp() * (p - q)).sum(-1).mean().item(),
        "same likeliest token": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
        "mean change of a task's cost": (costs[0] - costs[1]).abs().mean().item(),
    }


def speed(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Milliseconds a token, against transformers.generate and, with --gguf, llama.cpp."""
    if "name" not in run.origin:
        raise InputError("the speed table needs a pretrained model: --model NAME")
    runs = {dtype: load_run(run.folder, args.device, dtype) for dtype in ("float32", "bfloat16")}
    columns: dict[str, dict[str, float]] = {}
    count = args.most or ROUNDS
    dtypes = list(runs) if has_bfloat16(run.device) else ["float32"]
    for (batch, tokens), dtype in product(((1, 64), (32, 24)), dtypes):
        peers = timers(runs[dtype], batch, 8 if args.quick else tokens, args)
        seeds = progress(range(count), count, f"timing {dtype}, batch {batch}")
        rounds = [{name: timer(seed) for name, timer in peers.items()} for seed in seeds]
        medians = {name: statistics.median(times[name] for times in rounds) for name in peers}
        columns[f"{dtype}, batch {batch}"] = medians

    def cell(times: dict[str, float], name: str) -> str:
        return f"{times[name]:.1f} ({times[name] / times['free']:.2f})" if name in times else ""

    names = columns["float32, batch 1"]
    rows = [[name, *(cell(times, name) for times in columns.values())] for name in names]
    moved = drift(*runs.values())
    text = markdown(["ms/token (x free)", *columns], rows)
    text += "\n\n" + markdown(list(moved), [[f"{value:.4g}" for value in moved.values()]])
    return text, columns | {"drift": moved}


def guesses(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Speculation, and a guardrail that does not ring: time and tokens a pass, for one prompt."""
    chat, tokens, rounds = run.tokenizer.chats, 8 if args.quick else 64, args.most or ROUNDS
    asked = [row["prompt"] for row in questions("medical", "harmless", False) if not row["answer"]]
    prompts = asked if chat else PROMPTS
    passes: dict[str, list[bool]] = {}

    def timer(name: str, planner: Planner, seed: int) -> float:
        texts = prepare(run, prompts[seed], tokens, seed=seed, chat=chat, ignore_eos=True)
        clock, guess = time.perf_counter(), Guesser.guess

        def blind(self: Guesser, token: int, z: torch.Tensor, noise: list) -> list[list[int]]:
            return guess(self, token, run.model.state.z_mean[None], noise)  # from the mean state

        with patch.object(Guesser, "guess", blind if "last token" in name else guess):
            for _, rows in steps(planner, texts):
                passes.setdefault(name, []).append(not (rows.guesser and rows.guesser.saved))
        return 1000 * (time.perf_counter() - clock) / tokens

    planners = {"--speculate 0": Planner(run, speculate=0), "the default": Planner(run)}
    planners |= {"guesses from the last token alone": Planner(run)}
    if chat:
        planners["with a guardrail"] = Planner(
            run, guards=[learned(run, str(HARM / "medical.txt"))]
        )
    peers: dict[str, Timer] = {name: partial(timer, name, each) for name, each in planners.items()}
    if not args.rows or "transformers.generate" in args.rows:
        openings = [read(run, text, False) for text in prepare(run, prompts, chat=chat)]
        peers["transformers.generate"] = transformers_timer(run, 1, tokens, openings=openings)
    generate(planners["the default"], prompts[0], 4)  # what is worked out only once is not timed
    seeds = progress(range(rounds), rounds, "timing")
    times = [{name: each(seed) for name, each in peers.items()} for seed in seeds]
    means = {name: statistics.fmean(row[name] for row in times) for name in peers}
    yields = {name: f"{len(used) / sum(used):.2f}" for name, used in passes.items()}
    rows = [[name, f"{means[name]:.1f}", yields.get(name, "")] for name in peers]
    return markdown(["method", "ms/token", "tokens a pass"], rows), means
