"""A pretrained model's run folder, and a training's folder under torchrun."""

import argparse
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import disk
import launch
from nanorudder.models.hub import fingerprint
from nanorudder.speed.parallel import rank
from runs import OUT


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
def claimed(args: argparse.Namespace, name: str) -> Iterator[Path]:
    """Under torchrun only the first process writes, so only it takes the lock."""
    if rank() > 0:
        yield next(launch.folders_for(args, name)) if args.resume else OUT
    else:
        with launch.claimed(args, name) as folder:
            yield folder
