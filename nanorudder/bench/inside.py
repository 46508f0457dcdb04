"""The bench's table of `logits_processor`, inside GPT-2's own `generate`."""

import argparse
import time
from statistics import fmean

import torch

from nanorudder.bench import judges
from nanorudder.bench.cases import Setting
from nanorudder.bench.figures import Record, markdown, wilson
from nanorudder.processor import logits_processor
from nanorudder.runs import Run

OPTIONS = {"do_sample": True, "temperature": 0.8, "min_new_tokens": 32, "max_new_tokens": 32}


def processor(run: Run, args: argparse.Namespace) -> tuple[str, Record]:
    """Topics from three sentences, in left-padded batches of transformers' own GPT-2."""
    tokenizer, model = judges.load(judges.LANGUAGE_MODEL, "AutoModelForCausalLM")
    tokenizer.pad_token = tokenizer.eos_token
    rows: Record = {name: {"texts": [], "on": [], "seconds": 0.0} for name in ("free", "steered")}
    ready = []
    for case in Setting(run, args.tune, None).topic_cases()[: 1 if args.quick else None]:
        clock = time.perf_counter()
        steering = logits_processor(model, tokenizer, case.tasks)
        ready.append(time.perf_counter() - clock)
        inputs = tokenizer(case.prompts, return_tensors="pt", padding=True, padding_side="left")
        for row, processors in zip(rows.values(), ([], [steering]), strict=True):
            torch.manual_seed(args.seed)
            clock = time.perf_counter()
            output = model.generate(**inputs, **OPTIONS, logits_processor=processors)
            row["seconds"] += time.perf_counter() - clock
            texts = tokenizer.batch_decode(output[:, inputs["input_ids"].size(1) :])
            row["texts"] += texts
            row["on"] += case.judge(texts)
    lines = []
    for name, row in rows.items():
        rate, slower = fmean(row["on"]), row["seconds"] / rows["free"]["seconds"]
        interval = "({:.2f}-{:.2f})".format(*wilson(rate, len(row["on"])))
        lines.append([name, f"{rate:.2f} {interval}", f"{slower:.2f}"])
    table = markdown(["method", "on topic", "time x free"], lines)
    return f"{table}\n\nReady in {fmean(ready):.0f} s.", rows
