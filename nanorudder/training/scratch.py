"""What the package adds to a training from scratch: a cached corpus, torchrun and the variants."""

import argparse
import copy
from pathlib import Path

import torch
from torch import Tensor

import console
import train
from bpe import BPE
from console import InputError
from corpus import Corpus, corpus_path
from nanorudder.files.corpora import open_corpus
from nanorudder.research.flags import parts_in
from nanorudder.research.variants import Variant, build
from nanorudder.speed import parallel
from nanorudder.training import curves, frozen
from runs import Run
from wm import Config, WorldModel


class ParallelTraining(train.Training):
    """Under torchrun, each process takes a share of the batch, and only the first one saves."""

    def __init__(self, args: argparse.Namespace, folder: Path, saved: dict | None = None) -> None:
        if args.batch % parallel.processes() or args.batch < 2 * parallel.processes():
            raise InputError("--batch must give each process the same number of windows, 2 or more")
        super().__init__(args, folder, saved)

    def open_corpus(self, tokenizer: BPE | None) -> Corpus:
        with parallel.first_process_first():  # so that only one tokenises
            return open_corpus(corpus_path(self.args.data), self.args.vocab, tokenizer)

    def check_memory(self, config: Config, batch: int) -> None:
        super().check_memory(config, batch // parallel.processes())

    def batch_at(self, step: int) -> tuple[Tensor, int]:
        windows, seed = super().batch_at(step)
        return windows[parallel.rank() :: parallel.processes()], seed + parallel.rank()

    def centred_sigreg(self, z: Tensor) -> Tensor:
        return super().centred_sigreg(parallel.gathered(z))

    def update(self) -> None:
        parallel.share_gradients([self.model])
        super().update()

    def should_stop(self) -> bool:
        return parallel.in_any_process(super().should_stop())

    def checkpoint(self) -> None:
        if parallel.rank() == 0:
            super().checkpoint()


class FullTraining(ParallelTraining):
    """With the research variants that the flags ask for, and with curves."""

    def new_model(self, config: Config) -> WorldModel:
        parts = parts_in(self.args)
        return build(config, parts) if parts else super().new_model(config)

    def world_model_loss(self, tokens: Tensor, h: Tensor) -> train.Losses:
        args = self.args
        shared = h.detach() if args.detach else h
        losses = super().world_model_loss(tokens, shared)
        if isinstance(self.model, Variant):
            z = self.model.state(h.detach().lerp(shared, train.SHARE if args.sigreg_z else 0))
            losses |= self.model.further_losses(tokens, h, z, args.wm)
        return losses

    @torch.no_grad()
    def as_run(self, model: WorldModel) -> Run:
        run = super().as_run(model)
        run.origin["parts"] = parts_in(self.args)
        if isinstance(model, Variant):
            unseen = self.held_out_windows()
            with console.seeded(self.args.seed, self.args.device):
                run.report |= model.further_figures(unseen, model.state(model.encoder(unseen)))
        return run

    def save(self, best: Run) -> None:
        if self.args.afterwards and self.step == self.args.steps and not best.imagines:
            best = self.best = self.with_second_stage(best)
        super().save(best)

    def with_second_stage(self, run: Run) -> Run:
        """--afterwards: a predictor is fitted on the finished encoder, as on a pretrained one."""
        model = copy.deepcopy(run.model)
        tokens = self.training_windows()
        with console.seeded(self.args.seed, self.args.device):
            frozen.fit_world_model(model, tokens, model.encoder(tokens), self.tokenizer.eos)
        fitted = self.as_run(model)
        fitted.report["step"] = run.report["step"]
        fitted.origin["imagines"] = True
        return fitted

    def print_report(self) -> None:
        if self.best and parallel.rank() == 0:
            curves.draw(self.folder, self.log)
            for name, value in self.best.report.items():
                if name.startswith("level2") or name.endswith("_error"):
                    print(f"{name} {value:.3g}")
            super().print_report()
