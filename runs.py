"""A run on disk, and what else the scripts share: errors, flags, and reading and writing files.

    out/NAME/run.pt     a model, its tokenizer, and a sample of its states on ordinary text
    out/NAME/heads/     the heads that costs.py has fitted on it

Only `Run`, at the top, is needed to follow the other scripts. The rest is plumbing.

Shapes: N states, T tokens, C state width, V vocabulary.
"""

import argparse
import hashlib
import io
import json
import math
import os
import re
import signal
import sys
import tempfile
import threading
import time
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar

import torch
from torch import Tensor

from bpe import BPE, Tokenizer, pieces_of
from wm import Config, Encoder, Prefixes, WorldModel, whitener

FORMAT = 3  # of stored files
OUT = Path("out")
LATEST = OUT / "latest"  # a text file that holds the path of the run saved last
HERE = Path(__file__).parent
# A wheel installs data/ inside the package, where it cannot clash with another project's.
DATA = HERE / "nanorudder/data" if (HERE / "nanorudder/data").is_dir() else HERE / "data"
COMMON = 3e-4  # tokens more frequent than this hold a sentence together; the rest are its content
STEM = 4  # first letters by which two tokens count as the same word
MIXED = 256  # commonest tokens that an expected action mixes: more are truer, and slower


# ---------------------------------------------------------------------------------------------
# The run.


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


# ---------------------------------------------------------------------------------------------
# Errors and messages. Results go to standard output, and everything else to standard error.

Item = TypeVar("Item")


class InputError(ValueError):
    """A fault that the user can mend. The scripts print it as one line."""


def needs_package(what: str) -> NoReturn:
    raise InputError(f"{what} needs the nanorudder package, which is not beside these scripts")


def visible(text: str) -> str:
    """With control characters spelled out, so that no text can command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: f"\\x{ord(c[0]):02x}", text)


def say(message: str, end: str = "\n") -> None:
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0":
        return  # under torchrun, only the first process speaks
    with suppress(OSError):  # a closed terminal must not stop a checkpoint
        clear = "\x1b[K" if sys.stderr.isatty() else ""  # what is left of a progress bar
        print(clear + visible(message), end=end, file=sys.stderr, flush=True)


def progress(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Go through `total` items. On a terminal the bar is one line, updated in place."""
    terminal = sys.stderr.isatty()
    start = shown = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - shown > (1 if terminal else 10) and count < total:
            shown = now
            bar = "#" * (20 * count // total)
            left = (now - start) * (total / count - 1)
            say(f"{label}: [{bar:20}] about {left:.0f} s left", end="\r" if terminal else "\n")
    say("", end="")


@contextmanager
def on_interrupts(handler: Callable[..., Any]) -> Iterator[None]:
    """Handle Ctrl-C, `kill` and a closed terminal alike, unless nohup has said to ignore them."""
    in_charge = threading.current_thread() is threading.main_thread()
    names = ("SIGINT", "SIGTERM", "SIGHUP") if in_charge else ()
    kinds = [getattr(signal, name) for name in names if hasattr(signal, name)]
    kinds = [k for k in kinds if k == signal.SIGINT or signal.getsignal(k) != signal.SIG_IGN]
    before = {kind: signal.signal(kind, handler) for kind in kinds}
    try:
        yield
    finally:
        for kind, earlier in before.items():
            signal.signal(kind, earlier)


def script(main: Callable[[], None]) -> Callable[[], None]:
    """Turn the faults that a user can mend into one line and a non-zero exit."""

    def run() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what a terminal cannot
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with on_interrupts(signal.default_int_handler):  # so that half-written files go
                main()
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            sys.exit(1)
        except (InputError, OSError) as error:
            sys.exit(f"error: {visible(str(error))}".replace("\n", "\\n"))
        except (MemoryError, RuntimeError) as error:
            torch_says = "out of memory|can't allocate memory|not enough memory"
            if isinstance(error, RuntimeError) and not re.search(torch_says, str(error)):
                raise
            sys.exit("error: out of memory; try a smaller model, --batch, --context or --drafts")
        except KeyboardInterrupt:
            say("interrupted")
            sys.exit(130)

    return run


# ---------------------------------------------------------------------------------------------
# Flags, and the same settings when they come from Python.

DTYPES = ("auto", "float32", "bfloat16")
RANGES = {  # each setting's kind, and its least and greatest value
    "gamma": (Real, 0, math.inf),
    "temperature": (Real, 0, 1e12),
    "plan_if_entropy": (Real, 0, math.inf),
    "caution": (Real, 0, 100),
    "weight": (Real, 0, 1000),
    "horizon": (Integral, 0, 64),
    "candidates": (Integral, 1, 4096),
    "drafts": (Integral, 1, 256),
    "hidden": (Integral, 0, 4096),
    "tokens": (Integral, 0, 10**6),
    "min_tokens": (Integral, 0, 10**6),
    "speculate": (Integral, 0, 64),
    "seed": (Integral, -(10**18), 10**18),
}


def checked(name: str, value: Any) -> Any:
    """A setting as one of Python's own numbers, if it is within its range."""
    kind, low, high = RANGES[name]
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy's and torch's
    if not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
        flag = "a weight" if name == "weight" else "--" + name.replace("_", "-")
        noun = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{flag} must be {noun} from {low:g} to {high:g}")
    return value


def several(items: Any) -> list:
    """One string, or any other single item, counts as a list of one."""
    items = items.tolist() if hasattr(items, "tolist") else items  # NumPy's and pandas' own
    if items is None:
        return []
    single = isinstance(items, str | bytes | dict) or not isinstance(items, Iterable)
    return [items] if single else list(items)


def number(kind: type, low: float = 0, high: float = 1e12) -> Callable[[str], float]:
    """A flag's type: an int or a float from `low` to `high`, and so never NaN."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"'{text}' is not {noun} from {low:g} to {high:g}")

    return parse


class Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, [], "", argparse.SUPPRESS) and action.nargs != 0
        return f"{action.help} (default: %(default)s)" if has_default else f"{action.help}"


class Parser(argparse.ArgumentParser):
    """A script's parser. Its help opens with the script's docstring."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=Help)
        self.add_argument("--device", type=usable, default=best_device(), help="cpu, cuda or mps")
        self.add_argument("--seed", type=number(int), default=0, help="random seed")
        self.set_defaults(formats=FORMATS)

    def add_run_flags(self) -> None:
        either = self.add_mutually_exclusive_group()
        either.add_argument("--run", metavar="DIR", help="a run's folder (default: the latest run)")
        either.add_argument("--model", metavar="NAME", help="a pretrained model: hub name, folder")
        auto = "auto is bfloat16 for a pretrained model, on hardware that has it"
        self.add_argument("--dtype", choices=DTYPES, default="auto", help=f"the encoder's; {auto}")

    def parse(self, argv: list[str] | None = None) -> argparse.Namespace:
        """The checked settings. `given` names those that are not just left at their defaults."""
        args = self.parse_args(argv)
        # A parser gives no default to a name that the namespace has already.
        unset: dict[str, list] = {action.dest: [] for action in self._actions}
        found = self.parse_args(argv, argparse.Namespace(**unset))
        args.given = {name for name in unset if getattr(found, name) is not unset[name]}
        for name in sorted(args.given & RANGES.keys()):
            checked(name, getattr(args, name))
        return args

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {visible(message)}\n")


def parse_plain(parser: Parser, argv: list[str] | None = None) -> argparse.Namespace:
    """A script's own flags, without those that the package adds."""
    _, unknown = parser.parse_known_args(argv)
    if unknown and unknown[0].startswith("--"):
        needs_package(f"{unknown[0]} is misspelt, or it")
    return parser.parse(argv)


def name_unused(args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    if unused := sorted(args.given & set(names)):
        flags = ", ".join("--" + name.replace("_", "-") for name in unused)
        say(f"warning: not used {why}: {flags}")


# ---------------------------------------------------------------------------------------------
# Devices.


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def usable(name: str, fault: type[Exception] = argparse.ArgumentTypeError) -> str:
    try:
        torch.zeros(1, device=name).item()
    except Exception:  # each backend has its own way to say that it is absent
        raise fault(f"the device '{name}' is not available here") from None
    return name


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32 for all but one or two tokens at a time."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def number_format(dtype: str, device: str) -> torch.dtype:
    if dtype not in DTYPES:
        raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    usable(device, InputError)
    halves = has_bfloat16(torch.device(device)) if dtype == "auto" else dtype == "bfloat16"
    return torch.bfloat16 if halves else torch.float32


def check_memory(needed: float, what: str, device: str) -> None:
    """Refuse what cannot fit, before the system kills the process for it."""
    if torch.device(device).type == "cuda":
        there = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        there = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if needed > there:
        sizes = f"about {needed / 1e9:,.0f} GB, and {device} has {there / 1e9:.0f}"
        raise InputError(f"{what} is too large for memory: it needs {sizes}")


@contextmanager
def seeded(seed: int, device: str | torch.device = "cpu") -> Iterator[None]:
    """Random numbers from this seed. Afterwards the caller's go on as if nothing had happened."""
    kind = torch.device(device).type
    backend = "mps" if kind == "mps" else "cuda"
    gpus = 0 if kind == "cpu" else getattr(torch, backend).device_count()
    with torch.random.fork_rng(range(gpus), device_type=backend):
        if kind == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        yield


# ---------------------------------------------------------------------------------------------
# Stored files. They are written whole or not at all, carry a format version, and hold no code.


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make the file's folder, and name the file in any fault."""
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Fail now, and not after the work."""
    with writing_to(path):
        tempfile.TemporaryFile(dir=path.parent).close()


def sweep(folder: Path, seconds: float = 600) -> None:
    """Remove the half-written files that a killed process left so long ago."""
    for partial in folder.glob("*.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime >= seconds:
                partial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is complete."""
    with writing_to(path):
        sweep(path.parent)
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")  # each thread has its own
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def save_file(path: Path, kind: str, contents: dict[str, Any], overwrite: bool = True) -> None:
    written = path if overwrite else path.with_stem(f"{path.stem[:40]}-{uuid.uuid4().hex[:8]}")
    with replacing(written) as file:
        try:
            torch.save({"format": FORMAT, "kind": kind, **contents}, file)
        except RuntimeError:  # which is how torch reports a failed write
            raise InputError(f"cannot write {path}; is the disk full?") from None
    if not overwrite:
        try:
            path.touch(exist_ok=False)  # of several writers, exactly one succeeds
        except FileExistsError:
            raise InputError(f"{path} exists, so this {kind} is kept as {written}") from None
        written.replace(path)


def load_file(path: Path, kind: str, mmap: bool = False) -> dict[str, Any]:
    if not os.path.exists(path):  # Path.exists raises on a name that is too long
        raise InputError(f"cannot find {path}")
    path.open("rb").close()  # a forbidden file is reported as such, not as damaged
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception:  # damage surfaces as errors of many kinds
        raise InputError(f"{path} is damaged, or is no {kind} file") from None
    if not isinstance(contents, dict) or contents.get("kind") != kind:
        raise InputError(f"{path} is no {kind} file")
    if contents["format"] > FORMAT:
        raise InputError(f"{path} has format {contents['format']}; it needs a newer nanorudder")
    return contents


def cached_file(path: Path, kind: str, make: Callable[[], dict], mmap: bool = False) -> dict:
    """What `make` gives. It is worked out again only if its file is missing or damaged."""
    with suppress(InputError):
        return load_file(path, kind, mmap)
    check_writable(path)
    save_file(path, kind, make())
    return load_file(path, kind, mmap)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


# ---------------------------------------------------------------------------------------------
# Text files. A byte-order mark, line ends, trailing spaces and decomposed accents do not matter.

FILE_LIMIT = 20_000_000  # bytes; a file is read whole
Records = Iterator[tuple[str, dict[str, Any]]]  # each with its place, for error messages
Formats = dict[str, Callable[[Path, str, str], Records]]  # a reader for each suffix


class OtherContents(InputError):
    """The file is well formed, but holds nothing, or something else than was asked for."""


def composed(text: str) -> str:
    """Composed accents. A prompt gets no more: its spaces are its author's choice."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


def tidy(text: str) -> str:
    """Composed accents, no trailing spaces, and one blank line between paragraphs."""
    lines = (line.rstrip() for line in composed(text).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")


def check_size(name: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{name} has {size:,} bytes; the limit is {limit:,}")


def read_text(path: Path, limit: int = FILE_LIMIT) -> str:
    """The whole of a file, or of standard input if the path is `-`."""
    if str(path) == "-":
        contents = sys.stdin.buffer.read(limit + 1)
    elif not os.path.exists(path):
        raise InputError(f"cannot find {path}")
    else:
        check_size(path, path.stat().st_size, limit)
        contents = path.read_bytes()
    check_size(path, len(contents), limit)  # a pipe has no size beforehand
    try:
        text = io.TextIOWrapper(io.BytesIO(contents), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # as in UTF-16, and in nearly every binary file
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise OtherContents(f"{path} is empty")
    return text


def placed_lines(path: Path, text: str) -> list[tuple[str, str]]:
    """The lines that hold something, each with its place as an editor shows it."""
    numbered = enumerate(text.split("\n"), 1)
    return [(f"{path}, line {n}", line) for n, line in numbered if line.strip()]


def parse_json(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # a huge integer is a ValueError too
        reason = "nested too deeply" if isinstance(error, RecursionError) else str(error)
        brief = reason if "\n" in text.strip() else reason.partition(":")[0]  # or with its line
        raise InputError(f"{place}: not JSON ({brief[:80]})") from None


def is_chat(value: Any, key: str) -> bool:
    """Whether it is a list of messages, and not of records with this key."""
    items = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return any("role" in item and not item.keys() & {key, "messages"} for item in items)


def as_record(value: Any, key: str, place: str) -> dict[str, Any]:
    """A bare string stands for an object with that key alone, and a bare chat for `messages`."""
    if isinstance(value, str):
        return {key: value}
    if is_chat(value, key):
        return {"messages": value}
    if not isinstance(value, dict):
        raise OtherContents(f"{place}: not a JSON object")
    return value


def json_lines(path: Path, text: str, key: str) -> Records:
    for place, line in placed_lines(path, text):
        yield place, as_record(parse_json(line, place), key, place)


def not_here(path: Path, text: str, key: str) -> Records:
    needs_package(f"reading {path}")


FORMATS: Formats = {".jsonl": json_lines, ".ndjson": json_lines}
FORMATS |= dict.fromkeys((".json", ".csv", ".tsv"), not_here)


def read_records(
    path: Path, formats: Formats = FORMATS, key: str = "text", limit: int = FILE_LIMIT
) -> Records:
    """A file's records, read as its suffix says, and otherwise as JSON Lines."""
    reader = formats.get(path.suffix.lower(), json_lines)
    return reader(path, read_text(path, limit), key)


def string_in(record: dict[str, Any], key: str, place: str) -> str:
    if not isinstance(record.get(key), str):
        found = ", ".join(map(repr, list(record)[:8]))
        raise OtherContents(f'{place}: needs a "{key}" field that is a string; it has {found}')
    return record[key]


def read_texts(path: Path, formats: Formats = FORMATS, limit: int = FILE_LIMIT) -> Sequence[str]:
    """The `text` field of each record."""
    records = read_records(path, formats, limit=limit)
    return [tidy(string_in(record, "text", place)) for place, record in records]
