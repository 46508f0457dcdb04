"""What the package puts in each of train.Setup's places."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import console
import train
from bpe import BPE
from console import InputError, Parser
from nanorudder.files.corpora import open_corpus
from nanorudder.files.old_formats import load_saved
from nanorudder.research import flags as research
from nanorudder.research.variants import Variant, build
from nanorudder.speed import parallel
from nanorudder.training import curves, folders, frozen
from runs import Run
from wm import Config, WorldModel

FROM_SCRATCH = ("wm", "sigreg_z", "layers", "width", "context", "vocab", "batch", "lr")


class FullSetup(train.Setup):
    def parse(self, parser: Parser, argv: list[str]) -> argparse.Namespace:
        count = console.number(int, 1, 1e7)
        states = "with --model: tokens to fit on"
        parser.add_argument("--states", type=count, default=frozen.STATES, help=states)
        args = research.parse(parser, argv)
        if args.model:
            args.name = folders.model_folder(args.model).name
            console.name_unused(args, FROM_SCRATCH, "with --model")
        elif not args.resume:
            console.name_unused(args, ["states"], "without --model")
        return args

    @contextmanager
    def folder(self, args: argparse.Namespace) -> Iterator[Path]:
        with parallel.group(args.device), folders.claimed(args) as folder:
            self.rank = parallel.rank()
            self.processes = parallel.processes()
            yield folder

    def load(self, folder: Path) -> dict[str, Any]:
        return load_saved(folder)

    def corpus(self, args: argparse.Namespace, tokenizer: BPE | None) -> train.Corpus:
        if args.batch % self.processes or args.batch < 2 * self.processes:
            raise InputError("--batch must give each process the same number of windows, 2 or more")
        with parallel.first_process_first():  # so that only one tokenises
            return open_corpus(train.corpus_path(args), args.vocab, tokenizer, args.reader)

    def model(self, config: Config, args: argparse.Namespace) -> WorldModel:
        return build(config, args.parts)

    def added_loss(
        self, model: Any, tokens: Tensor, h: Tensor, args: argparse.Namespace
    ) -> train.Losses:
        if not isinstance(model, Variant):
            return {}
        z = model.state(h.detach().lerp(h, args.share if args.sigreg_z else 0))
        return model.further_losses(tokens, h, z, args.wm)

    def added_figures(self, model: Any, tokens: Tensor, h: Tensor) -> dict[str, float]:
        return model.further_figures(tokens, model.state(h)) if isinstance(model, Variant) else {}

    def pool(self, x: Tensor) -> Tensor:
        return parallel.mean_across(x)

    def gathered(self, x: Tensor) -> Tensor:
        return parallel.gathered(x)

    def share_gradients(self, parts: list[nn.Module]) -> None:
        parallel.share_gradients(parts)

    def second_stage(self, training: Any, model: Any, tokens: Tensor, h: Tensor) -> bool:
        due = training.args.afterwards and training.step == training.args.steps
        if due:
            with torch.enable_grad():
                train.fit_world_model(model, tokens, h, training.corpus.tokenizer.eos)
        return due

    def fit_pretrained(self, args: argparse.Namespace, folder: Path) -> Run:
        if self.processes > 1:
            raise InputError("--model fits in a single process; run it without torchrun")
        return frozen.fit_pretrained(args, folder)

    def show(self, run: Run) -> None:
        super().show(run)
        for name, value in run.report.items():
            if name.startswith("level2") or name.endswith("_error"):
                print(f"  {name} {value:.3g}")
        curves.draw(run.folder)
