"""A pretrained model's run folder, and the lock that keeps two trainings out of one folder."""

import argparse
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout  # which comes with torch

import disk
from console import InputError
from nanorudder.models.hub import fingerprint
from nanorudder.speed.parallel import rank
from runs import OUT
from train import folders_for


def model_folder(name: str) -> Path:
    """Where the first run of a pretrained model goes. Refits add -2, -3 and so on."""
    if os.path.isdir(name):  # two local models may share a name, and one may be saved again
        files = sorted(Path(name).resolve().glob("*.safetensors"))
        stamp = disk.digest([(str(file), file.stat().st_mtime_ns) for file in files])
        return OUT / f"{Path(name).resolve().name}-{stamp}"
    return OUT / name.replace("/", "--")


def fitted_run(name: str) -> Path | None:
    """The last run that was fitted on a pretrained model, as its weights are now."""
    first = model_folder(name)
    found = OUT.glob(f"{glob.escape(first.name)}-*")
    refits = {folder.name.removeprefix(f"{first.name}-"): folder for folder in found}
    numbers = sorted(filter(str.isdecimal, refits), key=int, reverse=True)
    for folder in [*(refits[number] for number in numbers), first]:
        if os.path.exists(folder / "run.pt"):
            origin = disk.load_file(folder / "run.pt", "run", mmap=True)["origin"]
            if os.path.isdir(name):
                if origin.get("fingerprint") in (None, fingerprint(Path(name))):
                    return folder
            elif origin.get("name") == name:
                return folder
    return None


@contextmanager
def claimed(args: argparse.Namespace) -> Iterator[Path]:
    """The folder for a training, locked against every other until it ends."""
    if rank() > 0:  # under torchrun only the first process writes
        yield next(folders_for(args)) if args.resume else OUT
        return
    for folder in folders_for(args):
        disk.check_writable(folder / "run.pt")
        lock = FileLock(folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        try:
            if args.resume or not (folder / "run.pt").exists():  # another may have just finished
                disk.sweep(folder, seconds=0)
                yield folder
                return
        finally:
            lock.release()
            with suppress(OSError):
                (folder / ".lock").unlink(missing_ok=True)
                folder.rmdir()  # only if nothing was saved
    raise InputError(f"another training is using {folder}; choose another --out")
