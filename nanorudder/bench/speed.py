"""The bench's tables of time and memory: `python bench.py --model NAME speed scaling`.

Peers run in turn, several times over, and the median counts, so that a busy machine slows them
all alike. Each figure of memory comes from a new process.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from costs import learned
from nanorudder.bench.figures import Record, markdown
from nanorudder.cli import has_bfloat16, progress
from nanorudder.corpus import open_corpus
from nanorudder.fast import compile_blocks
from nanorudder.runs import Run, load_run
from nanorudder.text import DATA, InputError, read_corpus, read_lines
from nanorudder.writing import generate
from plan import Planner

ROUNDS = 3
PROMPTS = read_lines(DATA / "bench" / "prompts" / "test.txt")
METHODS: dict[str, dict[str, Any]] = {
    "free": {"mode": "free"},
    "gradient": {"mode": "gradient"},
    "energy": {"residual": "none"},
    "energy, one draft": {"drafts": 1},
    "mpc": {"mode": "mpc"},
}
Timer = Callable[[int], float]  # from a seed to milliseconds a token


def ours(planner: Planner, batch: int, tokens: int, seed: int) -> float:
    prompts, clock = (PROMPTS * batch)[seed : seed + batch], time.perf_counter()
    generate(planner, prompts, tokens, seed=seed, ignore_eos=True, watch=lambda step: None)
    return 1000 * (time.perf_counter() - clock) / (batch * tokens)


def transformers_timer(run: Run, batch: int, tokens: int) -> Timer:
    """`transformers.generate` on the same weights, sampling from the whole vocabulary as we do."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(run.origin["folder"])
    model.to(run.device, run.model.encoder.embedding.dtype)
    options = {"do_sample": True, "top_k": 0, "temperature": Planner.temperature}
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}

    def timer(seed: int) -> float:
        prompts = torch.tensor([run.encode(PROMPTS[seed])] * batch, device=run.device)
        clock = time.perf_counter()
        model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).tolist()
        return 1000 * (time.perf_counter() - clock) / (batch * tokens)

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
    for name, settings in METHODS.items():
        if batch > 1 and name in ("energy", "mpc"):  # their drafts and routes are batches already
            continue
        planner = Planner(run, [learned(run, "football")], **settings)
        generate(planner, PROMPTS[:batch], 2)  # what is worked out only once is not timed
        found[name] = partial(ours, planner, batch, tokens)
    dtype = str(run.model.encoder.embedding.dtype).removeprefix("torch.")
    if batch == 1 and args.gguf:
        found["llama.cpp"] = partial(llama_cpp, args.gguf[dtype == "bfloat16"], tokens)
    if batch == 1 and args.compile:
        compiled = load_run(run.folder, args.device, dtype)
        compile_blocks(compiled.model.encoder)
        planner = Planner(compiled, mode="free")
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
    dtypes = list(runs) if has_bfloat16(run.device) else ["float32"]
    for (batch, tokens), dtype in product(((1, 64), (32, 24)), dtypes):
        peers = timers(runs[dtype], batch, 8 if args.quick else tokens, args)
        seeds = progress(range(ROUNDS), ROUNDS, f"timing {dtype}, batch {batch}")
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


def peak_megabytes() -> float:
    """Linux only. `getrusage` would count the parent's peak as well."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def write_once(folder: Path, dtype: str, length: int, count: int) -> tuple[str, float]:
    run = load_run(folder, "cpu", dtype)
    tokens = run.tokenizer.encode(" ".join(read_corpus(DATA / "sample" / "home.jsonl")[:40]))
    prompts = [run.tokenizer.decode(tokens[first : first + length]) for first in range(count)]
    planner, clocks = Planner(run, [learned(run, "football")]), [time.perf_counter()]
    generate(
        planner, prompts, 16, ignore_eos=True, watch=lambda _: clocks.append(time.perf_counter())
    )
    steps = torch.tensor(clocks, dtype=torch.float64).diff().view(-1, 16)  # each batch's
    reading, writing = steps[:, 0].sum(), 1000 * steps[:, 1:].sum() / (15 * count)
    return f"{reading:.1f} s for first tokens, then {writing:.1f} ms/token", peak_megabytes()


def tokenise_once(megabytes: int) -> tuple[str, float]:
    """Copies of the bundled sample. It has fewer different words than a real corpus."""
    sample = b"".join(file.read_bytes() for file in sorted((DATA / "sample").iterdir()))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # the cache goes under the current directory
        with open("corpus.jsonl", "wb") as file:
            file.writelines([sample] * (megabytes * 10**6 // len(sample) + 1))
        clocks = [time.perf_counter()]
        for _ in range(2):
            open_corpus(Path("corpus.jsonl"), 3072)
            clocks.append(time.perf_counter())
    first, again = clocks[1] - clocks[0], clocks[2] - clocks[1]
    return f"{first:.1f} s to tokenise, {again:.2f} s to open again", peak_megabytes()


def scaling(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Time and peak memory at ten times the prompt, the prompts and the corpus (Linux, CPU)."""
    learned(run, "football")
    write = partial(write_once, run.folder, "float32")
    jobs = {
        "1 prompt of 10 tokens, bfloat16": partial(write_once, run.folder, "bfloat16", 10, 1),
        **{f"1 prompt of {n} tokens": partial(write, n, 1) for n in (10, 100, 1000)},
        **{f"{n} prompts of 10 tokens": partial(write, 10, n) for n in (32, 320)},
        **{f"a corpus of {n} MB": partial(tokenise_once, n) for n in (10, 100)},
    }
    results = {}
    for name, job in progress(jobs.items(), len(jobs), "scaling"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(job).result()
    rows = [[name, took, f"{peak:.0f}"] for name, (took, peak) in results.items()]
    return markdown(["work", "time", "peak MB"], rows), results
