"""`open_run`: find a run, and make it first if it is not there yet."""

from pathlib import Path

import console
import runs
from console import say
from nanorudder.models.loading import load_run
from nanorudder.training.command import train_run
from nanorudder.training.folders import fitted_run
from runs import Run


def make_run(flags: list[str]) -> Path:
    """Do what `python train.py` does with these flags. Gives the run's folder."""
    return train_run(flags, show=False)


def open_run(
    run: str | None = None, model: str | None = None, device: str | None = None, dtype: str = "auto"
) -> Run:
    """The run in folder `run`, or of pretrained `model`, or the latest; made first if need be.

    Without a `device` it takes a GPU if there is one, as the scripts do.
    """
    device = device or console.best_device()
    console.number_format(dtype, device)  # refuses an unknown one
    folder = fitted_run(str(model)) if model and not run else runs.chosen_run(run)
    if folder is None and model:
        say(f"first use of {model}: this takes a few minutes, once")
        halves = ["--dtype", dtype] if dtype == "bfloat16" else []  # it may not fit otherwise
        folder = make_run(["--model", str(model), *halves, "--device", str(device)])
    elif folder is None:
        say("no run yet: training the default one first (train.py --wm 1 --sigreg-z)")
        folder = make_run(["--wm", "1", "--sigreg-z", "--device", str(device)])
    return load_run(folder, device, dtype)
