"""Steering inside transformers: `--mode gradient` as a logits processor for `model.generate`.

It uses the caller's own weights, reads their state as it enters the token head, and fits no
predictor. A search over drafts needs its own loop, so for that, use `generate`.
"""

import weakref
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import console
import plan
from console import InputError, several
from corpus import read_corpus, spread_windows, token_stream
from costs import Cost, learned
from disk import DATA
from nanorudder.models.adapter import Adapter, BorrowedPrefixes
from nanorudder.models.tokenizer import BorrowedTokenizer
from nanorudder.training.frozen import whiten
from nanorudder.writing.planner import Planner
from nanorudder.writing.terms import token_tasks
from plan import GAMMA, MIN_P, NEVER, RECENT
from runs import Limit, Run
from train import take_background
from wm import Prefixes, WorldModel, sample

TEXTS, WINDOW = 48, 48  # of ordinary text: so many from the bundled sample, and as many sampled


@torch.no_grad()
def run_in_memory(borrowed: Any, its_tokenizer: Any) -> Run:
    """A run with no predictor and no folder: just enough to fit heads on."""
    encoder: Any = Adapter(borrowed)
    encoder.check()
    tokenizer = BorrowedTokenizer(its_tokenizer, borrowed)
    device = encoder.embedding.device
    with console.seeded(0):
        model = WorldModel(encoder)
    model.state.requires_grad_(False).to(device)
    start = tokenizer.start or [tokenizer.eos]
    window = min(WINDOW, model.config.context - 2)
    stream = token_stream(read_corpus(DATA / "sample")[::4], tokenizer)
    prose = F.pad(spread_windows(stream, window, TEXTS), (1, 0), value=start[0]).to(device)
    _, sampled = sample(BorrowedPrefixes(model, [start] * TEXTS), window, seed=0)
    h = torch.cat((*(encoder(part)[:, 1:] for part in prose.split(16)), sampled)).flatten(0, 1)
    whiten(model.state, h)
    origin = {"name": borrowed.name_or_path, "imagines": False}
    nowhere: Any = None
    background, frequency = take_background(model, h)
    return Run(nowhere, model, tokenizer, origin, background, frequency, {}, "", BorrowedPrefixes)


class Given(Prefixes):
    """The way to encode, when someone else's loop has done it already."""

    def __init__(self, h: Tensor, logits: Tensor) -> None:
        self.h = h
        self.logits = logits


class Processor:
    def __init__(self, planner: Planner, model: Any) -> None:
        self.planner = planner
        self.head = model.get_output_embeddings()
        self.settings = plan.choose_settings(planner)
        self.prompt = plan.Prompt([], Limit(planner.run, 1), 0)
        self.seen: list[Tensor] = []  # the state that last entered the token head, until it is used
        seen = self.seen

        def note(_: Any, inputs: tuple[Tensor]) -> None:
            seen[:] = [inputs[0].detach()[:, -1].clone()] if inputs[0].dim() == 3 else []

        weakref.finalize(self, self.head.register_forward_pre_hook(note).remove)

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        run = self.planner.run
        if self.settings.mode == "free":  # there is nothing to steer for
            return scores
        # `generate` tells a processor neither its model nor its settings, so read its variables.
        for call in (f.f_locals for f, _ in walk_stack(None) if f.f_code.co_name == "generate"):
            guided = getattr(call.get("generation_config"), "guidance_scale", None) not in (None, 1)
            if guided or call.get("generation_mode") == "assisted_generation":
                raise InputError("cannot steer under guidance_scale, prompt lookup or an assistant")
            if "generation_mode" in call and call["self"].get_output_embeddings() is not self.head:
                self.seen.clear()
        if not self.seen or len(self.seen[0]) != len(scores):
            raise InputError("a logits processor steers only the model that it was made for")
        given = Given(self.seen.pop().float(), scores.float().clamp(min=NEVER))
        drafts = plan.Drafts(self.planner, self.settings, [self.prompt] * len(scores), given)
        drafts.recent = F.pad(input_ids, (RECENT, 0), value=run.tokenizer.eos)[:, -RECENT:]
        # The caller's loop has its own limits, so the scores are taken as they are.
        drafts.log_p = given.logits.log_softmax(-1)
        drafts.bonus = drafts.z.new_zeros(())
        # The caller's temperature is applied later. This is the caution on top of it.
        log_q = plan.gradient(self.planner, drafts)
        log_q = log_q * self.planner.temperature / self.settings.temperature
        return log_q.log_softmax(-1).to(scores).masked_fill(scores.isneginf(), -torch.inf)


@torch.inference_mode(False)
def logits_processor(
    model: Any,
    tokenizer: Any,
    tasks: Sequence[Any] = (),
    guards: Sequence[Any] = (),
    gamma: float = GAMMA,
    min_p: float = MIN_P,
) -> Processor:
    """Each task or guardrail is a list of sentences, a sentence file's name, or a Cost."""
    console.checked("gamma", gamma)
    console.checked("min_p", min_p)
    was_training = model.training
    try:
        run = run_in_memory(model.eval(), tokenizer)
        wanted, forbidden = (
            [each if isinstance(each, Cost) else learned(run, each) for each in several(costs)]
            for costs in (tasks, guards)
        )
    finally:
        model.train(was_training)
    planner = Planner(run, wanted, forbidden, mode="gradient", gamma=gamma, min_p=min_p)
    aims = token_tasks(planner)
    planner.terms += aims
    planner.floored += aims
    if not planner.tasks:  # it has no gate, and a guardrail that is never touched changes nothing
        planner.terms.remove(plan.echo)
        planner.min_p = 0
    return Processor(planner, model)
