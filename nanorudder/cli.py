"""How every script talks to its user: the flags they share, progress, and one-line errors."""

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
from typing import Any, NoReturn, TypeVar

import torch

from nanorudder.parallel import rank
from nanorudder.text import InputError

Item = TypeVar("Item")
PROGRESS_SECONDS = 5
OUT_OF_MEMORY = "out of memory|can't allocate memory|not enough memory"  # as torch says it
DTYPES = ("auto", "float32", "bfloat16")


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

    def add_run_flags(self) -> None:
        either = self.add_mutually_exclusive_group()
        either.add_argument("--run", metavar="DIR", help="a run's folder (default: the latest run)")
        either.add_argument("--model", metavar="NAME", help="a pretrained model: hub name, folder")
        auto = "auto is bfloat16 for a pretrained model, on hardware that has it"
        self.add_argument("--dtype", choices=DTYPES, default="auto", help=f"the encoder's; {auto}")

    def given(self, argv: list[str] | None = None) -> set[str]:
        """The settings that the command line names, as opposed to those left at their defaults."""
        # A parser gives no default to a name that the namespace has already.
        unset: dict[str, list] = {action.dest: [] for action in self._actions}
        found = self.parse_args(argv, argparse.Namespace(**unset))
        return {name for name, value in vars(found).items() if value is not unset[name]}

    def name_unused(self, names: Iterable[str], why: str, argv: list[str] | None = None) -> None:
        if unused := sorted(self.given(argv) & set(names)):
            flags = ", ".join("--" + name.replace("_", "-") for name in unused)
            say(f"warning: not used {why}: {flags}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {visible(message)}\n")


def number(kind: type, low: float = 0, high: float = 1e12) -> Callable[[str], float]:
    """A flag's type: an int or a float from `low` to `high`, and so never NaN."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"'{text}' is not {noun} from {low:g} to {high:g}")
        return value

    return parse


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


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


def usable(name: str, fault: type[Exception] = argparse.ArgumentTypeError) -> str:
    try:
        torch.zeros(1, device=name).item()
    except Exception:  # each backend has its own way to say that it is absent
        raise fault(f"the device '{name}' is not available here") from None
    return name


def visible(text: str) -> str:
    """With control characters spelled out, so that no text can command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: f"\\x{ord(c[0]):02x}", text)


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


def say(message: str, end: str = "\n") -> None:
    """Progress goes to standard error, so that standard output holds only results."""
    if rank() == 0:
        with suppress(OSError):  # a closed terminal must not stop a checkpoint
            clear = "\x1b[K" * sys.stderr.isatty()  # what is left of a progress bar
            print(clear + visible(message), end=end, file=sys.stderr, flush=True)


class Bar:
    """The progress of a job with several parts. On a terminal it is one line, updated in place."""

    def __init__(self, label: str) -> None:
        self.label, self.done = label, 0.0
        self.start = self.shown = time.monotonic()

    def part(self, items: Iterable[Item], total: int, share: float) -> Iterator[Item]:
        """Go through `total` items, which are this `share` of the whole job."""
        terminal = sys.stderr.isatty()
        for item in items:
            yield item
            self.done, now = self.done + share / max(1, total), time.monotonic()
            if now - self.shown > (1 if terminal else PROGRESS_SECONDS) and self.done < 0.999:
                left, self.shown = (now - self.start) * (1 / self.done - 1), now
                line = f"{self.label}: [{'#' * int(20 * self.done):20}] about {left:.0f} s left"
                say(line, end="\r" if terminal else "\n")
        if terminal and self.done > 0.999:
            say("", end="")


def progress(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    return Bar(label).part(items, total, 1)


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


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Interrupts are only noted, for the caller to act on when it is safe."""
    noted: list[int] = []
    with on_interrupts(lambda kind, _: noted.append(kind)):
        yield lambda: bool(noted)


def guarded(main: Callable[..., None]) -> Callable[..., None]:
    """Turn the faults that a user can mend into one line and a non-zero exit."""

    def script(*arguments: object) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what a terminal cannot
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with on_interrupts(signal.default_int_handler):  # so that half-written files go
                main(*arguments)
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            sys.exit(1)
        except (InputError, OSError) as error:
            sys.exit(f"error: {visible(str(error))}".replace("\n", "\\n"))
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not re.search(OUT_OF_MEMORY, str(error)):
                raise
            sys.exit("error: out of memory; try a smaller model, --batch, --context or --drafts")
        except KeyboardInterrupt:
            say("interrupted")
            sys.exit(130)

    return script
