"""A run: a trained model with all that the other scripts need of it, and how it is stored.

    out/NAME/run.pt     a model, its tokenizer, and a sample of its states on ordinary text
    out/NAME/heads/     the heads that costs.py has fitted on it

Only `Run`, at the top, is needed to follow the other scripts. The rest is plumbing.

Shapes: N states, T tokens, C state width, V vocabulary.
"""

import argparse
import os
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bpe import BPE, Tokenizer, pieces_of
from console import InputError, needs_package, say
from disk import FORMAT, load_file, replacing, save_file
from wm import Config, Encoder, Prefixes, WorldModel, whitener

OUT = Path("out")
LATEST = OUT / "latest"  # a text file that holds the path of the run saved last
COMMON = 3e-4  # tokens more frequent than this hold a sentence together; the rest are its content
STEM = 4  # first letters by which two tokens count as the same word
MIXED = 256  # commonest tokens that an expected action mixes: more are truer, and slower


@dataclass(eq=False)
class Run:
    folder: Path
    model: WorldModel
    tokenizer: Tokenizer
    origin: dict[str, Any]  # how to make the tokenizer; or a pretrained model's name
    background: Tensor  # (N, C) the encoder's states h on ordinary text: every head's negatives
    frequency: Tensor  # (V,) each token's mean probability on that text
    report: dict[str, float]  # training's figures on held-out text
    # New whenever the weights are, so that a head or an energy knows the run it was fitted on.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    prefixes: type[Prefixes] = Prefixes  # its way to encode texts while they are written

    @property
    def device(self) -> torch.device:
        return self.background.device

    @property
    def pretrained(self) -> bool:
        return "name" in self.origin

    @property
    def imagines(self) -> bool:
        """Whether its predictor has been trained."""
        return self.origin.get("imagines", True)

    @property
    def frame(self) -> list[int]:
        """What comes before ordinary text and examples. A chat model reads them as its answers."""
        return self.origin.get("frame") or self.tokenizer.start

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`."""
        return self.tokenizer.start + self.tokenizer.encode(text) or [self.tokenizer.eos]

    @torch.no_grad()
    def read(self, text: str) -> Tensor:
        """The state h (T, C) after each token of a text, read one context at a time."""
        tokens = self.tokenizer.encode(text)
        size = min(self.model.config.context, 1024) - len(self.frame)
        windows = [self.frame + tokens[i : i + size] for i in range(0, len(tokens), size)]
        states = [self.model.encoder(torch.tensor([w], device=self.device)) for w in windows]
        return torch.cat([h[0, len(self.frame) :] for h in states])

    # Its states.

    @cached_property
    def ordinary(self) -> Tensor:
        """(N, C): the background as z."""
        return self.model.state(self.background).detach()

    @cached_property
    def whitening(self) -> Tensor:
        """(C, C): evens out the directions of z, which a short training leaves uneven."""
        if self.pretrained:  # then z is whitened already
            return torch.eye(self.model.config.width, device=self.device)
        return whitener(self.ordinary)

    @cached_property
    def metric(self) -> Tensor:
        """(C, C): turns a gradient into a move of the kind that real states make."""
        return (self.whitening @ self.whitening).cpu().inverse().to(self.device)

    @cached_property
    def commonest(self) -> tuple[Tensor, Tensor]:
        """The commonest tokens' rows of the token head, and their actions."""
        tokens = self.frequency.argsort(descending=True)[:MIXED]
        return self.model.encoder.token_head[tokens].float(), self.model.action(tokens)

    def expected_action(self, z: Tensor) -> Tensor:
        """The mean action of the tokens that are likely after a state, real or imagined."""
        token_head, actions = self.commonest
        return (self.model.state.to_h(z) @ token_head.T).softmax(-1) @ actions

    # Its tokens.

    @cached_property
    def pieces(self) -> list[str]:
        """The text of each token, in the middle of a text."""
        pieces = pieces_of(self.tokenizer)[: len(self.frequency)]
        return pieces + [""] * (len(self.frequency) - len(pieces))

    @cached_property
    def ends(self) -> Tensor:
        """(V,): true for the tokens that end a text."""
        tokens = torch.arange(len(self.frequency))
        return torch.isin(tokens, torch.tensor(self.tokenizer.ends)).to(self.device)

    @cached_property
    def content(self) -> Tensor:
        """(V,): true for a token such as " goal", and false for one such as " the"."""
        return (self.frequency < COMMON) & ~self.ends

    @cached_property
    def stems(self) -> Tensor:
        """(V,): a number below V that is the same for content tokens such as " Goal", " goals"."""
        numbers: dict[str | int, int] = {}
        stems = []
        for token, is_content in enumerate(self.content.tolist()):
            stem = self.pieces[token].strip().lower()[:STEM] if is_content else token
            stems.append(numbers.setdefault(stem, token))
        return torch.tensor(stems, device=self.device)


def save_run(run: Run, training: dict[str, Any] | None = None) -> None:
    """`training` is what train.py needs to resume. A pretrained encoder stays where it is."""
    weights = run.model.state_dict()
    if run.pretrained:
        weights = {name: w for name, w in weights.items() if not name.startswith("encoder.")}
    contents = {
        "config": asdict(run.model.config),
        "weights": weights,
        "origin": run.origin,
        "background": run.background.half(),
        "frequency": run.frequency,
        "report": run.report,
        "identity": run.identity,
        "training": training,
    }
    save_file(run.folder / "run.pt", "run", contents)
    note_latest(run.folder)


def note_latest(folder: Path) -> None:
    # Relative where it can be, so that a copy of the whole directory points to its own run.
    path = folder.resolve()
    with suppress(ValueError):
        path = path.relative_to(Path.cwd().resolve())
    with suppress(InputError), replacing(LATEST) as file:  # the run itself is safe already
        file.write(os.fsencode(path))


def latest_run(certain: bool = False) -> Path | None:
    """The run that was saved last. Without a note of it, the newest, which may be a copy."""
    if LATEST.is_file():
        noted = Path(os.fsdecode(LATEST.read_bytes()))
        if (noted / "run.pt").exists():
            return noted
    files = list(OUT.glob("*/run.pt"))
    if certain and len(files) > 1:
        raise InputError(f"--resume: {OUT} holds several runs; name one with --out")
    return max(files, key=lambda file: file.stat().st_mtime_ns).parent if files else None


def load_plain(folder: Path) -> dict[str, Any]:
    """What `save_run` stored, if these scripts can use it by themselves."""
    saved = load_file(folder / "run.pt", "run")
    if saved["format"] < FORMAT or "name" in saved["origin"] or saved["origin"]["parts"]:
        needs_package(f"{folder}, an older run or one of a pretrained model or a variant,")
    return saved


def assemble(
    folder: Path, saved: dict[str, Any], model: WorldModel, tokenizer: Tokenizer, device: str
) -> Run:
    """A stored run, given an empty model of its shape."""
    training = saved["training"]
    if training and training["step"] < training["steps"]:
        place = f"step {training['step']} of {training['steps']}"
        say(f"warning: {folder} stopped at {place}; train.py --resume finishes it")
    model.load_state_dict(saved["weights"], assign=True)
    model.requires_grad_(False).eval().to(device)
    return Run(
        folder=folder,
        model=model,
        tokenizer=tokenizer,
        origin=saved["origin"],
        background=saved["background"].float().to(device),
        frequency=saved["frequency"].to(device),
        report=saved["report"],
        identity=saved["identity"],
    )


def open_plain_run(args: argparse.Namespace) -> Run:
    """The run that --run names, or else the latest."""
    if args.model:
        needs_package("--model")
    folder = Path(args.run) if args.run else latest_run()
    if folder is None:
        raise InputError("there is no run yet; first: python train.py --wm 1 --sigreg-z")
    if not args.run:
        say(f"using the latest run, {folder}")
    saved = load_plain(folder)
    model = WorldModel(Encoder(Config(**saved["config"])))
    tokenizer = BPE(saved["origin"]["merges"], saved["origin"]["words"])
    run = assemble(folder, saved, model, tokenizer, args.device)
    if args.dtype == "bfloat16":
        run.model.encoder.bfloat16()
    return run
