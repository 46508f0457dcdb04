"""A run: one folder that holds a model, its tokenizer, a sample of its states, and its heads.

    out/NAME/run.pt     everything but a pretrained encoder, whose weights stay where they are
    out/NAME/heads/     the heads fitted on this run

Files are written whole or not at all, carry a format version, and hold no code.
"""

import hashlib
import os
import uuid
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pretrained
from bpe import BPE, Tokenizer
from text import InputError
from wm import Config, Encoder, WorldModel, whitener

FORMAT = 1
OUT = Path("out")
LATEST = OUT / "latest"  # a text file that holds the path of the run saved last


def save_file(path: Path, kind: str, contents: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, "kind": kind, **contents}, file)
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_file(path: Path, kind: str) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # damage surfaces as errors of many kinds
            raise InputError(f"{path} is damaged, or is no {kind} file") from None
    if not isinstance(contents, dict) or contents.get("kind") != kind:
        raise InputError(f"{path} is no {kind} file")
    if contents["format"] > FORMAT:
        raise InputError(f"{path} has format {contents['format']}; it needs a newer nanorudder")
    return contents


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


@dataclass
class Run:
    folder: Path
    model: WorldModel
    tokenizer: Tokenizer
    origin: dict[str, Any]  # the BPE's merges, or the pretrained model's name and folder
    background: Tensor  # (N, C) the encoder's states h on ordinary text: every head's negatives
    frequency: Tensor  # (V,) each token's mean probability on that text
    report: dict[str, float]
    # New whenever the weights are, so that a head or an energy knows the run it was fitted on.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def device(self) -> torch.device:
        return self.background.device

    @cached_property
    def whitening(self) -> Tensor:
        """(C, C): evens out the directions of z, which a short training leaves uneven."""
        if "name" in self.origin:  # a frozen encoder's z is whitened already
            return torch.eye(self.model.config.width, device=self.device)
        return whitener(self.model.state(self.background))

    @cached_property
    def metric(self) -> Tensor:
        """(C, C): turns a gradient into a move of the kind that real states make."""
        return (self.whitening @ self.whitening).cpu().inverse().to(self.device)

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`."""
        return self.tokenizer.start + self.tokenizer.encode(text) or [self.tokenizer.eos]

    @torch.no_grad()
    def read(self, text: str) -> Tensor:
        """The state h (T, C) after each token of a text, read one context at a time."""
        start, tokens = self.tokenizer.start, self.tokenizer.encode(text)
        size = min(self.model.config.context, 1024) - len(start)
        windows = [start + tokens[i : i + size] for i in range(0, len(tokens), size)]
        states = [self.model.encoder(torch.tensor([w], device=self.device)) for w in windows]
        return torch.cat([h[0, len(start) :] for h in states])


def save_run(run: Run, training: dict[str, Any] | None = None) -> None:
    """`training` is what train.py needs to resume."""
    weights = run.model.state_dict()
    if "name" in run.origin:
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
    OUT.mkdir(exist_ok=True)
    LATEST.write_text(str(run.folder.resolve()), encoding="utf-8")


def load_run(folder: str | Path, device: str | torch.device = "cpu") -> Run:
    folder = Path(folder)
    if not (folder / "run.pt").is_file():
        raise InputError(f"{folder} holds no run (no run.pt)")
    saved = load_file(folder / "run.pt", "run")
    origin, weights = saved["origin"], saved["weights"]
    tokenizer: Tokenizer
    if "name" in origin:
        source = Path(origin["folder"])
        if not source.is_dir():  # the hub names a download's folder after its revision
            source = pretrained.locate(origin["name"], revision=source.name)
        encoder = pretrained.load_encoder(source)
        tokenizer = pretrained.PretrainedTokenizer(source)
    else:
        encoder = Encoder(Config(**saved["config"]))
        tokenizer = BPE(origin["merges"])
    if encoder.config != Config(**saved["config"]):
        raise InputError(f"{folder} was fitted on another model than {origin['name']} is now")
    model = WorldModel(encoder)
    model.load_state_dict(encoder.state_dict(prefix="encoder.") | weights, assign=True)
    model.requires_grad_(False).eval().to(device)
    background, frequency = saved["background"].float().to(device), saved["frequency"].to(device)
    report, identity = saved["report"], saved["identity"]
    return Run(folder, model, tokenizer, origin, background, frequency, report, identity)


def latest_run() -> Path | None:
    files = list(OUT.glob("*/run.pt"))
    if LATEST.is_file():  # `--out` may have put it anywhere
        files += Path(LATEST.read_text(encoding="utf-8")).glob("run.pt")
    return max(files, key=lambda file: file.stat().st_mtime_ns).parent if files else None
