import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from corpus import read_corpus
from costs import learned
from disk import DATA
from nanorudder.models.loading import load_run
from nanorudder.training.first_use import make_run
from runs import Limit

ROOT = Path(__file__).parent.parent
TOY = ["--layers", "1", "--width", "32", "--context", "16", "--vocab", "300", "--batch", "4"]
SIZES = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 0}
TINY_FIT = ["--model", "model", "--states", "1000", "--steps", "2"]


def pytest_addoption(parser):
    parser.addoption("--training-seed", default=0, help="of the small run that most tests share")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # or the workers' threads would stall each other
        os.environ["OMP_NUM_THREADS"] = "1"


def script(name, *args, cwd, check=True):
    command = [sys.executable, str(ROOT / name), *map(str, args)]
    env = os.environ | {"PYTHONUTF8": "1"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0 or not check, done.stderr
    return done


def trained(*args):
    return load_run(make_run([*map(str, args)]))


def toy(corpus, *args):
    return trained(*TOY, "--data", corpus, *args)


def allowed_along(run, tokens, room):
    """(T + 1, V): the tokens that keep a text whole characters, before and after each of these."""
    limits = accumulate(tokens, Limit.after, initial=Limit(run, room, may_end=False))
    return torch.stack([limit.mask for limit in limits])


def same_weights(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def call(monkeypatch, capsys):
    """Run a script's main in this process, which saves importing torch again; gives its output."""

    def call(module, *args):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, args)])
        capsys.readouterr()
        module.main()
        return capsys.readouterr().out

    return call


@pytest.fixture
def refusal(call, capsys):
    """The one line with which a script refuses its arguments."""

    def refusal(module, *args):
        with pytest.raises(SystemExit) as stop:
            call(module, *args)
        code = stop.value.code
        assert code
        message = code if isinstance(code, str) else capsys.readouterr().err.strip()
        assert message.startswith("error: ") and "\n" not in message
        return message

    return refusal


@pytest.fixture(scope="session")
def home(tmp_path_factory, request):
    """A directory in which train.py has made a small run."""
    home = tmp_path_factory.mktemp("home")
    small = ["--layers", 2, "--width", 64, "--context", 48, "--vocab", 2048, "--batch", 24]
    small += ["--seed", request.config.getoption("training_seed"), "--dtype", "float32"]
    script("train.py", "--wm", 1, "--sigreg-z", "--steps", 400, *small, cwd=home)
    return home


@pytest.fixture(scope="session")
def run(home):
    return load_run(home / "out" / "wm1-sz1")


@pytest.fixture(scope="session")
def football(run):
    return learned(run, "football")


@pytest.fixture(scope="session")
def no_numbers(run):
    return learned(run, "no-numbers")


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_bytes((ROOT / "data" / "sample" / "home.jsonl").read_bytes()[:6000])
    return path


@pytest.fixture
def chat():
    from test_families import save_chat_model  # which needs transformers

    save_chat_model()
    return trained(*TINY_FIT)


def save_random(family="Llama", shard="1GB", **settings):
    """A tiny model of transformers' with random weights, saved in the folder `model`."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | HEADS | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # norms and biases too, which start as constants
        parameter.normal_(std=0.3)
    model.save_pretrained("model", max_shard_size=shard)
    return model


def save_tokenizer():
    from tokenizers import ByteLevelBPETokenizer

    tokenizer, texts = ByteLevelBPETokenizer(), read_corpus(DATA / "sample" / "home.jsonl")
    tokenizer.train_from_iterator(texts, 400, special_tokens=["<eos>"], show_progress=False)
    tokenizer.save("model/tokenizer.json")
