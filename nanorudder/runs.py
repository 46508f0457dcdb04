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
import torch.nn.functional as F
from torch import Tensor

from nanorudder import pretrained
from nanorudder.bpe import BPE, Tokenizer
from nanorudder.cli import has_bfloat16, say
from nanorudder.fast import pack, packed
from nanorudder.research.variants import build
from nanorudder.text import InputError
from wm import Config, WorldModel, whitener

FORMAT = 1
COMMONEST = 256  # more make imagined actions truer, and slower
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


def load_file(path: Path, kind: str, mmap: bool = False) -> dict[str, Any]:
    path.open("rb").close()  # a missing or forbidden file is reported as such, not as damaged
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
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
    origin: dict[str, Any]  # the BPE's merges and the parts, or a pretrained model's name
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

    @cached_property
    def mean_token(self) -> Tensor:
        """(C,): the token head's mean row on ordinary text."""
        return self.frequency @ self.model.encoder.token_head.float()

    @cached_property
    def commonest(self) -> tuple[Tensor, Tensor, Tensor]:
        """For the tokens that imagined actions mix: the map from z to logits, and embeddings."""
        tokens, state = self.frequency.argsort(descending=True)[:COMMONEST], self.model.state
        head = self.model.encoder.token_head[tokens].float()
        bias = head @ state.to_h(torch.zeros_like(state.z_mean))
        return packed(head @ state.back.T), bias, packed(self.model.action(tokens).T.contiguous())

    @cached_property
    def silent(self) -> Tensor:
        """The tokens that write nothing visible: white space, and the end of the text."""
        tokens, decode = range(self.model.config.vocab), self.tokenizer.decode
        return torch.tensor([t for t in tokens if not decode([t]).strip()], device=self.device)

    @cached_property
    def token_points(self) -> Tensor:
        """(V, C): the embeddings, whitened and of length 1, so that products measure likeness."""
        embeddings = self.model.encoder.embedding.float()
        return F.normalize((embeddings - embeddings.mean(0)) @ whitener(embeddings, 0), dim=-1)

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


def load_run(folder: str | Path, device: str = "cpu", dtype: str = "float32") -> Run:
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
        model = WorldModel(pretrained.load_encoder(source))
        tokenizer = pretrained.PretrainedTokenizer(source)
    else:
        model = build(Config(**saved["config"]), origin["parts"])
        tokenizer = BPE(origin["merges"])
    if model.config != Config(**saved["config"]):
        raise InputError(f"{folder} was fitted on another model than {origin['name']} is now")
    if (training := saved["training"]) and training["step"] < training["steps"]:
        progress = f"step {training['step']} of {training['steps']}"
        say(f"warning: {folder} stopped at {progress}; train.py --resume finishes it")
    model.load_state_dict(model.encoder.state_dict(prefix="encoder.") | weights, assign=True)
    model.requires_grad_(False).eval().to(device)
    # Only the encoder: states, heads, energies and sampling stay in float32.
    halves = dtype == "auto" and "name" in origin and has_bfloat16(torch.device(device))
    model.encoder.to(torch.bfloat16 if halves or dtype == "bfloat16" else torch.float32)
    if "name" in origin:
        model.pack_encoder()
        pack(model.predictor, differentiable=True)
    background, frequency = saved["background"].float().to(device), saved["frequency"].to(device)
    report, identity = saved["report"], saved["identity"]
    return Run(folder, model, tokenizer, origin, background, frequency, report, identity)


def model_folder(name: str) -> Path:
    """Where the run of a pretrained model goes."""
    if Path(name).is_dir():  # two local models may share a name, and one may be saved again
        files = sorted(Path(name).resolve().glob("*.safetensors"))
        stamp = digest([(str(file), file.stat().st_mtime_ns) for file in files])
        return OUT / f"{Path(name).resolve().name}-{stamp}"
    return OUT / name.replace("/", "--")


def latest_run() -> Path | None:
    files = list(OUT.glob("*/run.pt"))
    if LATEST.is_file():  # `--out` may have put it anywhere
        files += Path(LATEST.read_text(encoding="utf-8")).glob("run.pt")
    return max(files, key=lambda file: file.stat().st_mtime_ns).parent if files else None


@torch.inference_mode(False)  # gradients pass through the predictor, whatever the caller does
def open_run(
    run: str | None = None, model: str | None = None, device: str = "cpu", dtype: str = "auto"
) -> Run:
    """The run in folder `run`, or of pretrained `model`, or the latest; made first if need be."""
    if run:
        folder = Path(run)
    elif model:
        folder = model_folder(model)
        if not (folder / "run.pt").exists():
            say(f"first use of {model}: this takes a few minutes, once")
            first_training(["--model", model, "--device", device])
    elif latest := latest_run():
        say(f"using the latest run, {latest}")
        folder = latest
    else:
        say("no run yet: training the default one first (train.py --wm 1 --sigreg-z)")
        folder = first_training(["--wm", "1", "--sigreg-z", "--device", device])
    return load_run(folder, device, dtype)


def first_training(argv: list[str]) -> Path:
    from train import train  # here, because nothing else in the library needs the training code

    return train(argv)
