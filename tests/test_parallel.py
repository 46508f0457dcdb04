"""Two CPU processes on loopback. Under torchrun, this file is also the program that they run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import train
from nanorudder.speed import parallel
from wm import sigreg

AXES = torch.linspace(-1, 1, 8 * 32).view(8, 32).mul(40).sin()


def sigreg_and_gradient(rows):
    """On some rows of a fixed batch, along fixed directions."""
    torch.manual_seed(0)
    z, layer = torch.rand(12, 3, 8), torch.nn.Linear(8, 8)
    randn, torch.randn = torch.randn, lambda *shape, **options: AXES
    value = sigreg(parallel.gathered(layer(z[rows])))
    torch.randn = randn
    value.backward()
    parallel.share_gradients([layer])
    return value.detach(), layer.weight.grad


def in_each_process():
    run, found = train.Training.run, {}

    def watched(training):
        run(training)
        found["weights"] = training.model.state_dict()
        found["windows"] = training.batch_at(1)[0]
        found["sigreg"] = sigreg_and_gradient(slice(parallel.rank(), None, 2))

    train.Training.run = watched
    train.main()
    torch.save(found, f"rank{parallel.rank()}.pt")


@pytest.mark.slow
def test_two_processes_keep_identical_weights_and_share_one_sigreg(corpus):
    from conftest import ROOT, TOY

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1", "--", __file__]
    flags = [*TOY, "--data", corpus, "--sigreg-z", "--steps", "5", "--device", "cpu"]
    flags += ["--level2", "learned", "--zeta", "4", "--memory", "--dino", "1", "--rudder"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*torchrun, *flags], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (
        done.stdout.count("validation perplexity") == len(list(Path("out").glob("*/run.pt"))) == 1
    )

    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert len(first["windows"]) == 2 and not torch.equal(first["windows"], second["windows"])
    torch.testing.assert_close(first["sigreg"], sigreg_and_gradient(slice(None)))


if __name__ == "__main__":
    in_each_process()
