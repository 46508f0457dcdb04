"""Other machines than this one: a GPU, a CPU without the fast path, and torchrun on each."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from conftest import TINY_FIT, TOY, save_random, save_tokenizer
from second_device import DEVICE, SecondDevice

import nce_train
import plan
import train
from costs import heading, learned
from nanorudder import fast
from nanorudder.runs import load_run
from nanorudder.text import DATA
from nanorudder.writing import generate, prepare, steps
from plan import MODES, Planner

PROMPTS = ["We ", "It was a long day"]


@pytest.fixture(params=["second device", "cuda"])
def device(request, monkeypatch):
    monkeypatch.setattr("costs.DREAM_TOKENS", 3)  # every operation is slow on the second device
    monkeypatch.setattr("train.WINDOW", 8)
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield "cuda"
        return
    autocast = torch.autocast  # which knows only the real devices
    monkeypatch.setattr(torch, "autocast", lambda _, *rest, **more: autocast("cpu", *rest, **more))
    with SecondDevice():
        yield str(DEVICE)


def test_the_second_device_refuses_what_cuda_refuses():
    with SecondDevice() as second:
        x = torch.ones(2, device=DEVICE)
        for fault in (
            partial(x.add, torch.ones(2)),
            partial(x.normal_, generator=torch.Generator()),
        ):
            with pytest.raises(RuntimeError):
                fault()
        with pytest.raises(TypeError):
            x.numpy()
        assert not second.waits
        assert (2 * x).tolist() == [2, 2] and len(second.waits) == 1


def steers_in_every_mode(run):
    tasks = [learned(run, "football", hidden=4), heading(run, "We ate soup.")]
    for settings in [*({"mode": mode} for mode in MODES), {"drafts": 1}]:
        planner = Planner(run, tasks, [learned(run, "no-numbers")], **{"drafts": 2} | settings)
        texts = generate(planner, PROMPTS, 9, ban="q", require="a", ignore_eos=True)
        assert [len(text.token_ids) for text in texts] == [9, 9]


def test_training_resuming_heads_and_all_modes_run_on_a_gpu(device, corpus, call):
    parts = ["--level2", "learned", "--zeta", "4", "--memory", "--dino", "1", "--rudder"]
    flags = [*TOY, "--sigreg-z", "--data", str(corpus), *parts, "--device", device]
    train.train([*flags, "--steps", "2"])
    run = load_run(train.train(["--resume", "--steps", "3", "--device", device]), device)
    assert run.device.type == torch.device(device).type
    steers_in_every_mode(run)
    assert call(plan, "--device", device, "--subgoal", "--rudder", "--prompt", "We", "--tokens", 5)


def test_a_pretrained_model_and_its_residual_energy_run_on_a_gpu(device, call):
    save_random()
    save_tokenizer()
    steers_in_every_mode(load_run(train.train([*TINY_FIT, "--device", device]), device))
    flags = ["--model", "model", "--device", device]
    assert "AUC" in call(nce_train, *flags, "--data", DATA / "sample/code.jsonl", "--examples", 10)
    assert call(plan, *flags, "--samples", 2, "--prompt", "We", "--tokens", 4).startswith("We")


@pytest.mark.parametrize("lacking", ["AVX", "the private operators"])
def test_a_pretrained_model_writes_the_same_without_packed_weights(monkeypatch, lacking):
    save_random()
    save_tokenizer()
    with monkeypatch.context() as patch:
        if lacking == "AVX":
            patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
        else:
            patch.setattr(torch.ops, "mkldnn", object())
        patch.setattr(fast, "works", fast.works.__wrapped__)
        folder = train.train(TINY_FIT)
        plain = load_run(folder)
        assert plain.model.encoder.fast_head.func is torch.nn.functional.linear
        [expected] = generate(Planner(plain, [learned(plain, "football")]), ["We"], 6)
    usual = load_run(folder)
    assert generate(Planner(usual, [learned(usual, "football")]), "We", 6)[0].text == expected.text


@pytest.mark.parametrize("mode", MODES)
def test_everything_works_under_inference_mode(run, mode):
    def text():
        opened = train.open_run(str(run.folder))
        tasks = [learned(opened, "music", hidden=4), heading(opened, "We ate soup.")]
        return generate(Planner(opened, tasks, mode=mode), ["We"], 6)[0].text

    with torch.inference_mode():
        inside = text()
    assert inside == text()


@pytest.mark.parametrize(
    ("name", "cause"), [("cuda", "a GPU each"), ("cuda:0", "cannot share"), ("mps", "--device cpu")]
)
def test_torchrun_refuses_devices_that_it_cannot_use(monkeypatch, refusal, name, cause):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("nanorudder.cli.device", str)
    assert cause in refusal(train, "--device", name, "--dtype", "float32")


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"drafts": 1}])
def test_on_a_gpu_a_token_waits_for_the_host_twice(run, settings):
    with SecondDevice() as second:
        remote, counts = load_run(run.folder, str(DEVICE)), []
        costs = [[learned(remote, name)] for name in ("football", "no-numbers")]
        planner = Planner(remote, *costs, residual="none", **settings)
        for _ in steps(planner, prepare(remote, PROMPTS, 9), ignore_eos=True):
            counts.append(len(second.waits))
    waits = [after - before for before, after in pairwise(counts[:-1])]
    assert sorted(waits) == [2] * 5 + [2 + planner.searches] * 2  # and once more to prune
