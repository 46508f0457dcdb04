"""Which folder a run is in: the latest, a pretrained model's, or a new one for a training."""

import argparse
import glob
import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout  # which comes with torch

from nanorudder.files import OUT, check_writable, digest, load_file, replacing, sweep
from nanorudder.parallel import rank
from nanorudder.text import InputError

LATEST = OUT / "latest"  # a text file that holds the path of the run saved last


def note_latest(folder: Path) -> None:
    # Relative where it can be, so that a copy of the whole directory points to its own run.
    path, here = folder.resolve(), Path.cwd().resolve()
    with suppress(OSError), replacing(LATEST) as file:  # the run itself is safe already
        file.write(os.fsencode(path.relative_to(here) if path.is_relative_to(here) else path))


def latest_run(certain: bool = False) -> Path | None:
    """The run that was saved last. Without a note of it, the newest, which may be a copy."""
    if LATEST.is_file() and ((noted := Path(os.fsdecode(LATEST.read_bytes()))) / "run.pt").exists():
        return noted
    files = list(OUT.glob("*/run.pt"))
    if certain and len(files) > 1:
        raise InputError(f"--resume: {OUT} holds several runs; name one with --out")
    return max(files, key=lambda file: file.stat().st_mtime_ns).parent if files else None


def fingerprint(folder: Path) -> str:
    """Of a local model: all of a small file, and 4,096 evenly spread pieces of a large one."""
    contents = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("tokenizer.json")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 4096)):
                file.seek(offset)
                contents.update(file.read(4096))
    return contents.hexdigest()


def model_folder(name: str) -> Path:
    """Where the first run of a pretrained model goes. Refits add -2, -3 and so on."""
    if os.path.isdir(name):  # two local models may share a name, and one may be saved again
        files = sorted(Path(name).resolve().glob("*.safetensors"))
        stamp = digest([(str(file), file.stat().st_mtime_ns) for file in files])
        return OUT / f"{Path(name).resolve().name}-{stamp}"
    return OUT / name.replace("/", "--")


def fitted_run(name: str) -> Path | None:
    """The last run that was fitted on a pretrained model, as its weights are now."""
    first = model_folder(name)
    refits = {
        f.name.removeprefix(f"{first.name}-"): f for f in OUT.glob(f"{glob.escape(first.name)}-*")
    }
    numbers = sorted(filter(str.isdecimal, refits), key=int, reverse=True)
    for folder in [*(refits[number] for number in numbers), first]:
        if os.path.exists(folder / "run.pt"):
            origin = load_file(folder / "run.pt", "run", mmap=True)["origin"]
            if os.path.isdir(name):
                if origin.get("fingerprint") in (None, fingerprint(Path(name))):
                    return folder
            elif origin.get("name") == name:
                return folder
    return None


def candidates(args: argparse.Namespace) -> Iterator[Path]:
    """Never a folder that holds a run already, except to resume it."""
    if args.resume:
        folder = Path(args.out) if args.out else latest_run(certain=True)
        if args.model or folder is None or not os.path.exists(folder / "run.pt"):
            raise InputError(f"--resume: no run trained from scratch in {args.out or OUT}")
        yield folder
    elif args.out:
        if os.path.exists(Path(args.out) / "run.pt"):
            raise InputError(f"{args.out} holds a run; add --resume, or choose another --out")
        yield Path(args.out)
    else:
        first = model_folder(args.model) if args.model else OUT / args.name
        folders = (Path(f"{first}-{n}") if n > 1 else first for n in itertools.count(1))
        yield from (folder for folder in folders if not os.path.exists(folder / "run.pt"))


@contextmanager
def claimed(args: argparse.Namespace) -> Iterator[Path]:
    """The folder for a training, locked against every other until it ends."""
    if rank() > 0:  # under torchrun only the first process writes
        yield next(candidates(args)) if args.resume else OUT
        return
    for folder in candidates(args):
        check_writable(folder / "run.pt")
        lock = FileLock(folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        try:
            if args.resume or not (folder / "run.pt").exists():  # another may have just finished
                sweep(folder, age=0)
                yield folder
                return
        finally:
            lock.release()
            with suppress(OSError):
                (folder / ".lock").unlink(missing_ok=True)
                folder.rmdir()  # only if nothing was saved
    raise InputError(f"another training is using {folder}; choose another --out")
