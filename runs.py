"""A run: a trained model with all that the other scripts need of it, and how it is stored.

    out/NAME/run.pt     a model, its tokenizer, and a sample of its states on ordinary text
    out/NAME/heads/     the heads that costs.py has fitted on it

Only `Run`, at the top, is needed to follow the other scripts. The rest is plumbing.

Shapes: N states, T tokens, C state width, V vocabulary.
"""

import argparse
import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bpe import BPE, Tokenizer, fitting_tokens, pieces_of, spellings
from console import InputError, needs_package, say
from disk import HERE, cached_file, check_writable, digest, load_file, replacing, save_file
from wm import Config, Encoder, Prefixes, WorldModel, whitener

OUT = Path("out")
LATEST = OUT / "latest"  # a text file that holds the path of the run saved last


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


@dataclass(frozen=True)
class Limit:
    """What a text must keep to, whatever its energy: a length, and whole UTF-8 characters."""

    run: Run
    room: int  # tokens that are left
    may_end: bool = True  # whether an end token may come
    begun: bytes = b""  # the first bytes of an unfinished character
    over: bool = False  # whether an end token has come

    @property
    def done(self) -> bool:
        return self.over or self.room <= 0

    @property
    def mask(self) -> Tensor:
        """(V,) true for the tokens that may come next."""
        run = self.run
        room = min(self.room, 4)  # no character has more bytes
        vocab = run.model.config.vocab
        return fitting_tokens(run.tokenizer, self.begun, room, self.may_end, vocab, run.device)

    def after(self, token: int) -> "Limit":
        spelling = self.begun + spellings(self.run.tokenizer)[token]
        whole = len(spelling.decode(errors="ignore").encode())
        over = token in self.run.tokenizer.ends
        return replace(self, room=self.room - 1, begun=spelling[whole:], over=over)


Result = TypeVar("Result")


def per_run(function: Callable[..., Result]) -> Callable[..., Result]:
    """Like functools.cache for a function of a run, but it does not keep the run in memory."""
    known: WeakKeyDictionary[Run, dict[tuple, Result]] = WeakKeyDictionary()

    def cached(run: Run, *arguments: Any) -> Result:
        results = known.setdefault(run, {})
        if arguments not in results:
            with torch.inference_mode(False):  # or no gradient could pass through the result
                results[arguments] = function(run, *arguments)
        return results[arguments]

    return cached


def fitted_once(run: Run, name: str, kind: str, inputs: Any, fit: Callable[[], dict]) -> dict:
    """What `fit` gives, and its "path" in the run's folder, where it is kept for the next time.

    It is fitted again when its inputs or the run change, or the code that fits it.
    """
    if run.folder is None or not os.access(run.folder, os.W_OK):
        return fit() | {"path": Path(name)}
    files = [Path(fit.__code__.co_filename), *(HERE / f"{x}.py" for x in ("runs", "wm", "bpe"))]
    constants = {k: v for k, v in fit.__globals__.items() if isinstance(v, int | float)}
    key = digest((inputs, run.identity, [file.read_bytes() for file in files], constants))
    path = run.folder / "heads" / f"{name[:40]}-{key}.pt"
    return cached_file(path, kind, fit) | {"path": path}


# ---------------------------------------------------------------------------------------------
# Saving.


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


# ---------------------------------------------------------------------------------------------
# Opening.


def load_stored(folder: Path) -> dict[str, Any]:
    if not os.path.isfile(folder / "run.pt"):
        raise InputError(f"{folder} holds no run (no run.pt)")
    return load_file(folder / "run.pt", "run")


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """From format 3 to format 4. Only what --resume needs has changed."""
    if saved["format"] < 4 and (training := saved["training"]):
        flags = training.pop("recipe")
        flags |= flags.pop("parts")
        flags |= {"steps": training.pop("steps"), "detach": flags.pop("share") == 0}
        del flags["reader"]
        training |= {"flags": json.dumps(flags), "log": "[]"}
    return saved


def load_plain(folder: Path) -> dict[str, Any]:
    """What `save_run` stored, if these scripts can use it by themselves."""
    saved = load_stored(folder)
    if saved["format"] < 3 or "name" in saved["origin"] or saved["origin"].get("parts"):
        needs_package(f"{folder}, an older run or one of a pretrained model or a variant,")
    return upgraded(saved)


def misfit(folder: Path, name: str) -> InputError:
    return InputError(f"{folder} does not fit the model in wm.py, which differs in {name}")


def stored_config(folder: Path, saved: dict[str, Any]) -> Config:
    try:
        return Config(**saved["config"])
    except TypeError:
        raise misfit(folder, "the fields of Config") from None


def check_weights(folder: Path, weights: dict[str, Tensor], model: WorldModel) -> None:
    stored = {(name, weight.shape) for name, weight in weights.items()}
    needed = {(name, weight.shape) for name, weight in model.state_dict().items()}
    if stored != needed:
        raise misfit(folder, min(name for name, _ in stored ^ needed))


def assemble(
    folder: Path, saved: dict[str, Any], model: WorldModel, tokenizer: Tokenizer, device: str
) -> Run:
    """A stored run, given an empty model of its shape."""
    check_weights(folder, saved["weights"], model)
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


def stored_tokenizer(saved: dict[str, Any]) -> BPE:
    return BPE(saved["origin"]["merges"], saved["origin"]["words"])


def open_trained(
    folder: Path, saved: dict[str, Any], model: WorldModel, device: str, dtype: str
) -> Run:
    """A stored run that was trained from scratch, given an empty model of its shape."""
    if training := saved["training"]:
        step, steps = training["step"], json.loads(training["flags"])["steps"]
        if step < steps:
            place = f"step {step} of {steps}"
            say(f"warning: {folder} stopped at {place}; train.py --resume finishes it")
    run = assemble(folder, saved, model, stored_tokenizer(saved), device)
    if dtype == "bfloat16":
        run.model.encoder.bfloat16()
    return run


def chosen_run(name: str | None) -> Path | None:
    """The folder with this name, or else that of the latest run."""
    folder = Path(name) if name else latest_run()
    if folder and not name:
        say(f"using the latest run, {folder}")
    return folder


def open_plain_run(args: argparse.Namespace) -> Run:
    """The run that --run names, or else the latest."""
    if args.model:
        needs_package("--model")
    folder = chosen_run(args.run)
    if folder is None:
        raise InputError("there is no run yet; first: python train.py --wm 1 --sigreg-z")
    saved = load_plain(folder)
    model = WorldModel(Encoder(stored_config(folder, saved)))
    return open_trained(folder, saved, model, args.device, args.dtype)


# ---------------------------------------------------------------------------------------------
# A run's residual energy, which nce_train.py trains.


def load_residual(run: Run, name: str | Path | None) -> tuple[Path, dict[str, Any]] | None:
    """The file with this name, or else the run's own if it has one; and what that holds."""
    if name == "none" or not (name or (run.folder and (run.folder / "residual.pt").exists())):
        return None
    path = Path(name) if name else run.folder / "residual.pt"
    saved = load_file(path, "residual energy")
    if saved["run"] == run.identity:
        return path, saved
    if name:
        raise InputError(f"{path} was trained on another run than {run.folder}")
    say(f"warning: {path} is older than its weights, and is not used")
    return None


def place_for_residual(run: Run, name: Path | None) -> tuple[Path, bool]:
    """Where a new energy goes, and whether it replaces one of the run's earlier weights."""
    path = name or run.folder / "residual.pt"
    exists = os.path.exists(path)
    if exists and (name or load_file(path, "residual energy")["run"] == run.identity):
        raise InputError(f"{path} exists; remove it, or choose another --out")
    check_writable(path)
    return path, exists
