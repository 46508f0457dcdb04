"""The bench's tables of waiting and of memory, on Linux and a CPU. Each row is a new process."""

import argparse
import io
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch

import plan
from costs import learned
from nanorudder.bench.figures import Record, markdown
from nanorudder.cli import progress
from nanorudder.corpus import open_corpus
from nanorudder.runs import Run, load_run
from nanorudder.text import DATA, InputError, read_corpus
from nanorudder.writing import generate
from plan import Planner

PROMPT = "Yesterday we"
Job = Callable[[float], str]  # from the time at which its process was started, to what it took


def peak_megabytes() -> float:
    """Linux only. `getrusage` would count the parent's peak as well."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def with_peak(job: Job, start: float) -> tuple[str, float]:
    return job(start), peak_megabytes()


def tabulate(jobs: dict[str, Job]) -> tuple[str, Record]:
    results = {}
    for name, job in progress(jobs.items(), len(jobs), "measuring"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(with_peak, job, time.time()).result()
    rows = [[name, took, f"{peak:.0f}"] for name, (took, peak) in results.items()]
    return markdown(["work", "time", "peak MB"], rows), results


class Timed(io.StringIO):
    """Standard output, which notes when the prompt and the first word after it were printed."""

    prompt = word = float("nan")

    def write(self, text: str) -> int:
        if not self.getvalue():
            self.prompt = time.time()
        elif text.strip() and self.getvalue().strip() == PROMPT:
            self.word = time.time()
        return super().write(text)


def command_once(folder: str, flags: list[str], start: float) -> str:
    os.chdir(folder)
    sys.argv = ["plan.py", "--task", "football", "--prompt", PROMPT, "--ignore-eos", *flags]
    with redirect_stdout(Timed()) as printed:
        plan.main()
    times = (printed.prompt - start, printed.word - start, time.time() - start)
    return "ready at {:.1f} s, first word at {:.1f} s, done at {:.1f} s".format(*times)


def waiting(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Seconds to plan.py's first printed word, and peak memory: on first use, and later."""
    if "name" not in run.origin:
        raise InputError("the waiting table needs a pretrained model: --model NAME")
    common = ["--model", run.origin["folder"], "--dtype", args.dtype, "--device", "cpu"]
    rows = {"first use": [], "energy": [], "energy, one draft": ["--drafts", "1"]}
    with tempfile.TemporaryDirectory() as folder:
        return tabulate({k: partial(command_once, folder, common + v) for k, v in rows.items()})


def write_once(folder: Path, dtype: str, length: int, count: int, start: float) -> str:
    run = load_run(folder, "cpu", dtype)
    tokens = run.tokenizer.encode(" ".join(read_corpus(DATA / "sample" / "home.jsonl")[:40]))
    prompts = [run.tokenizer.decode(tokens[first : first + length]) for first in range(count)]
    planner, clocks = Planner(run, [learned(run, "football")]), [time.perf_counter()]
    generate(
        planner, prompts, 16, ignore_eos=True, watch=lambda _: clocks.append(time.perf_counter())
    )
    times = torch.tensor(clocks, dtype=torch.float64).diff().view(-1, 16)  # each batch's
    reading, writing = times[:, 0].sum(), 1000 * times[:, 1:].sum() / (15 * count)
    return f"{reading:.1f} s for first tokens, then {writing:.1f} ms/token"


def tokenise_once(megabytes: int, start: float) -> str:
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
    return f"{first:.1f} s to tokenise, {again:.2f} s to open again"


def scaling(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Time and peak memory at ten times the prompt, the prompts and the corpus."""
    learned(run, "football")
    write = partial(write_once, run.folder, "float32")
    jobs: dict[str, Job] = {
        "1 prompt of 10 tokens, bfloat16": partial(write_once, run.folder, "bfloat16", 10, 1),
        **{f"1 prompt of {n} tokens": partial(write, n, 1) for n in (10, 100, 1000)},
        **{f"{n} prompts of 10 tokens": partial(write, 10, n) for n in (32, 320)},
        **{f"a corpus of {n} MB": partial(tokenise_once, n) for n in (10, 100)},
    }
    return tabulate(jobs)
