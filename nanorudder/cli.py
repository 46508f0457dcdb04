"""How every script talks to its user: the flags they share, progress, and one-line errors."""

import argparse
import io
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import torch

from nanorudder.parallel import rank
from nanorudder.text import InputError

Item = TypeVar("Item")
PROGRESS_SECONDS = 5
DTYPES = ("auto", "float32", "bfloat16")


class Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, [], "", argparse.SUPPRESS) and action.nargs != 0
        return f"{action.help} (default: %(default)s)" if has_default else f"{action.help}"


class Parser(argparse.ArgumentParser):
    """A script's parser. Its help opens with the script's docstring."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=Help)
        self.add_argument("--device", type=device, default=best_device(), help="cpu, cuda or mps")
        self.add_argument("--seed", type=number(int), default=0, help="random seed")

    def add_run_flags(self) -> None:
        either = self.add_mutually_exclusive_group()
        either.add_argument("--run", metavar="DIR", help="a run's folder (default: the latest run)")
        either.add_argument("--model", metavar="NAME", help="a pretrained model: hub name, folder")
        auto = "auto is bfloat16 for a pretrained model, on hardware that has it"
        self.add_argument("--dtype", choices=DTYPES, default="auto", help=f"the encoder's; {auto}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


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


def device(name: str) -> str:
    try:
        torch.zeros(1, device=name).item()
    except Exception:  # each backend has its own way to say that it is absent
        raise argparse.ArgumentTypeError(f"'{name}' is not available here") from None
    return name


def say(message: str) -> None:
    """Progress goes to standard error, so that standard output holds only results."""
    if rank() == 0:
        print(message, file=sys.stderr, flush=True)


def progress(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    start = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - shown > PROGRESS_SECONDS and done < total:
            say(f"{label}: {done}/{total}, {(now - start) * (total - done) / done:.0f} s left")
            shown = now


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Ctrl-C and `kill` are only noted, for the caller to act on when it is safe."""
    noted: list[int] = []
    in_charge = threading.current_thread() is threading.main_thread()
    kinds = (signal.SIGINT, signal.SIGTERM) if in_charge else ()
    handlers = {kind: signal.signal(kind, lambda kind, _: noted.append(kind)) for kind in kinds}
    try:
        yield lambda: bool(noted)
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)


def guarded(main: Callable[[], None]) -> Callable[[], None]:
    """Turn the faults that a user can mend into one line and a non-zero exit."""

    def script() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what a terminal cannot
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            main()
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            sys.exit(1)
        except (InputError, OSError) as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            say("interrupted")
            sys.exit(130)

    return script
