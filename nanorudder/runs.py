"""A run: one folder that holds a model, its tokenizer, a sample of its states, and its heads.

out/NAME/run.pt     everything but a pretrained encoder, whose weights stay where they are
out/NAME/heads/     the heads fitted on this run
"""

import os
import uuid
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanorudder import fast, pretrained
from nanorudder.bpe import BPE, Tokenizer
from nanorudder.cli import number_format, say
from nanorudder.files import FORMAT as FORMAT
from nanorudder.files import OUT as OUT
from nanorudder.files import digest as digest
from nanorudder.files import load_file as load_file
from nanorudder.files import save_file as save_file
from nanorudder.folders import fitted_run, latest_run, note_latest
from nanorudder.folders import model_folder as model_folder
from nanorudder.format1 import migrated
from nanorudder.geometry import Geometry
from nanorudder.research.variants import build
from nanorudder.text import InputError
from nanorudder.vocabulary import Vocabulary
from wm import Config, WorldModel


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

    @property
    def imagines(self) -> bool:
        """Whether its predictor has been trained."""
        return self.origin.get("imagines", True)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.model, self.background, self.frequency, "name" in self.origin)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.frequency)

    @property
    def pieces(self) -> list[str]:
        """The text of each token, in the middle of a text."""
        return self.vocabulary.pieces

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
        start, tokens = self.frame, self.tokenizer.encode(text)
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
    note_latest(run.folder)


def load_run(folder: str | Path, device: str = "cpu", dtype: str = "float32") -> Run:
    folder = Path(folder)
    if not os.path.isfile(folder / "run.pt"):
        raise InputError(f"{folder} holds no run (no run.pt)")
    saved = migrated(load_file(folder / "run.pt", "run"))
    origin, weights = saved["origin"], saved["weights"]
    # Only the encoder may be bfloat16: states, heads, energies and sampling stay in float32.
    kind = number_format(dtype, device) if "name" in origin or dtype != "auto" else torch.float32
    tokenizer: Tokenizer
    if "name" in origin:
        source = pretrained.locate_again(origin, folder)
        hidden = weights["predictor.down.weight"].size(1)
        model = WorldModel(pretrained.open_encoder(source, kind, device), hidden)
        tokenizer = pretrained.PretrainedTokenizer(source)
        weights = model.encoder.state_dict(prefix="encoder.") | weights
    else:
        model = build(Config(**saved["config"]), origin["parts"])
        tokenizer = BPE(origin["merges"])
    if model.config != Config(**saved["config"]):
        raise InputError(f"{folder} was fitted on another model than {origin['name']} is now")
    if (training := saved["training"]) and training["step"] < training["steps"]:
        progress = f"step {training['step']} of {training['steps']}"
        say(f"warning: {folder} stopped at {progress}; train.py --resume finishes it")
    model.load_state_dict(weights, assign=True)
    model.requires_grad_(False).eval().to(device)
    if "name" in origin:
        pretrained.speed_up(model.encoder)
        fast.pack(model.predictor, differentiable=True)
    else:
        model.encoder.to(kind)
    background, frequency = saved["background"].float().to(device), saved["frequency"].to(device)
    report, identity = saved["report"], saved["identity"]
    return Run(folder, model, tokenizer, origin, background, frequency, report, identity)


@torch.inference_mode(False)  # gradients pass through the predictor, whatever the caller does
def open_run(
    run: str | None = None, model: str | None = None, device: str = "cpu", dtype: str = "auto"
) -> Run:
    """The run in folder `run`, or of pretrained `model`, or the latest; made first if need be."""
    number_format(dtype, device)  # refuses an unknown one
    folder = Path(run) if run else fitted_run(str(model)) if model else latest_run()
    if folder is None:
        from train import train  # here, because nothing else in the library needs it

        if model:
            say(f"first use of {model}: this takes a few minutes, once")
        else:
            say("no run yet: training the default one first (train.py --wm 1 --sigreg-z)")
        flags = ["--model", str(model)] if model else ["--wm", "1", "--sigreg-z"]
        flags += ["--dtype", dtype] if model and dtype == "bfloat16" else []  # it may not fit else
        folder = train([*flags, "--device", str(device)])
    elif not (run or model):
        say(f"using the latest run, {folder}")
    return load_run(folder, device, dtype)
