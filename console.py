"""What makes a script a command: errors, messages, flags, and the device that it runs on.

This is plumbing. None of it is needed to follow the five scripts.
"""

import argparse
import io
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar

import torch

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
    "min_p": (Real, 0, 1),
    "discount": (Real, 0, 0.99),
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


class Flags(argparse.Namespace):
    """A script's flags. `given` names those that were typed; it is not among `vars(flags)`."""

    __slots__ = ("given",)
    given: set[str]


class Parser(argparse.ArgumentParser):
    """A script's parser. Its help opens with the script's docstring."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=Help)
        self.add_argument("--device", type=usable, default=best_device(), help="cpu, cuda or mps")
        self.add_argument("--seed", type=number(int), default=0, help="random seed")

    def add_run_flags(self) -> None:
        either = self.add_mutually_exclusive_group()
        either.add_argument("--run", metavar="DIR", help="a run's folder (default: the latest run)")
        either.add_argument("--model", metavar="NAME", help="a pretrained model: hub name, folder")
        auto = "auto is bfloat16 for a pretrained model, on hardware that has it"
        self.add_argument("--dtype", choices=DTYPES, default="auto", help=f"the encoder's; {auto}")

    def parse(self, argv: list[str] | None = None) -> argparse.Namespace:
        """The flags, each checked against its range."""
        args = self.parse_args(argv, Flags())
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


def weighted(name: str) -> tuple[str, float]:
    """Split "music:2" into a name and a weight, unless a file has that whole name."""
    stem, _, suffix = name.rpartition(":")
    try:
        weight = float(suffix)
    except ValueError:
        return name, 1.0
    return (stem, checked("weight", weight)) if stem and not os.path.isfile(name) else (name, 1.0)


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


def sent_to(x: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """As in nanoGPT, a copy from pinned memory lets the CPU go on while the GPU is busy."""
    if torch.device(device).type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


@contextmanager
def tf32() -> Iterator[None]:
    """As in nanoGPT, let a GPU multiply float32 matrices in the faster TF32 format."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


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
