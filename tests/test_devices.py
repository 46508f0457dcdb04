"""Other machines than this one: a GPU, a CPU without the fast path, and torchrun on each."""

import re
from functools import partial

import pytest
import torch
from conftest import TINY_FIT, TOY, save_random, save_tokenizer
from second_device import DEVICE, SecondDevice
from torch.fx.experimental.proxy_tensor import make_fx

import nce_train
import plan
import train
from costs import heading, learned
from nanorudder import cache, fast, replay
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
        assert not second.copies and x.new_tensor([1]).tolist() and len(second.copies) == 1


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
    monkeypatch.setattr("nanorudder.cli.usable", lambda name, *_: name)
    assert cause in refusal(train, "--device", name, "--dtype", "float32")


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"drafts": 1}])
def test_a_gpu_writes_the_cpus_tokens_with_few_waits_and_copies(run, settings):
    def written(run, watch):
        planner = Planner(run, [learned(run, "football")], residual="none", **settings)
        texts = generate(planner, PROMPTS, 9, ignore_eos=True, watch=watch)
        return [text.token_ids for text in texts]

    expected = written(run, None)
    with SecondDevice() as second:
        remote, counts = load_run(run.folder, str(DEVICE)), []
        assert written(remote, None) == expected
        planner = Planner(remote, [learned(remote, "football")], residual="none", **settings)
        for _ in steps(planner, prepare(remote, PROMPTS, 9, ignore_eos=True, heal=False)):
            counts.append((len(second.waits), len(second.copies)))
    waits, copies = torch.tensor(counts[:-1]).diff(dim=0).T.tolist()
    tokens = 1 + ("drafts" in settings)  # and whether the candidates' pass can be reused
    assert sorted(waits) == [tokens] * 5 + [tokens + planner.searches] * 2  # once more to prune
    assert copies == [1] * 7  # the noise


def traced(step, device):
    """Like a CUDA graph, a trace repeats the recorded operations on the recorded tensors."""
    drafts = step.args[0]
    owners = (drafts, drafts.rows, drafts.rows.prefixes)
    tensors = [x for owner in owners for x in vars(owner).values() if torch.is_tensor(x)]
    before = [tensor.clone() for tensor in tensors]
    graph = make_fx(lambda: step())()
    with torch.inference_mode():
        for tensor, saved in zip(tensors, before, strict=True):  # a capture runs nothing
            tensor.copy_(saved)
    for node in graph.graph.nodes:  # these wait or copy from the host, which aborts a capture
        assert not re.search("nonzero|_local_scalar|masked_select|lift_fresh", str(node.target))
        if str(node.target).startswith(("aten.index.", "aten.index_put")):
            assert all(i is None or i.meta["val"].dtype != torch.bool for i in node.args[1])
    return torch.inference_mode()(graph)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(fast, "works", lambda *_: False)
    monkeypatch.setattr(cache, "fixed_shapes", lambda device: True)
    monkeypatch.setattr(replay, "has_graphs", lambda device: True)


@pytest.mark.parametrize("mode", ["free", "energy"])
@pytest.mark.parametrize("context", [30, 2048])  # the first fills; the second takes a hint
def test_a_replayed_step_writes_the_eager_steps_text(as_on_a_gpu, monkeypatch, mode, context):
    save_random(max_position_embeddings=context)
    save_tokenizer()
    monkeypatch.setattr("train.WINDOW", 8)
    run, graphs, mixed = load_run(train.train(TINY_FIT)), [], []
    planner = Planner(run, [learned(run, "music")], mode=mode, drafts=4, speculate=0)
    monkeypatch.setattr(cache, "ROOM", 8)
    monkeypatch.setattr(cache, "GROWTH", 2)

    def watch(step):
        mixed.append(len(set(step.rows.active.tolist())) == 2)  # some rows have ended

    def written():
        prompts = [*PROMPTS, "A"]
        with monkeypatch.context() as patch:  # the first text ends early, at a part of itself
            patch.setattr(replay, "has_graphs", lambda device: False)
            stop = generate(planner, prompts, 60, ignore_eos=True)[0].text[20:22]
        texts = generate(planner, prompts, 60, stop=stop, ignore_eos=True, watch=watch)
        return [(text.token_ids, text.energy) for text in texts]

    monkeypatch.setattr(replay, "record", lambda step, device: step)
    eager = written()
    monkeypatch.setattr(replay, "record", lambda *args: graphs.append(1) or traced(*args))
    assert written() == eager
    assert any(mixed) and 1 < len(graphs) < 10  # one for each new cache


def test_a_capture_that_fails_costs_one_line_and_no_text(as_on_a_gpu, run, monkeypatch, capsys):
    def failing(step, device):
        raise RuntimeError("operation not permitted\nwhen stream is capturing")

    monkeypatch.setattr(replay, "record", failing)
    [text] = generate(Planner(run), "We", 6, ignore_eos=True)
    assert len(text.token_ids) == 6
    [line] = capsys.readouterr().err.splitlines()
    assert "runs eagerly: operation not permitted" in line


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mode", ["free", "energy"])
def test_a_cuda_graph_writes_the_eager_steps_text(run, monkeypatch, capsys, mode):
    remote = load_run(run.folder, "cuda")
    planner = Planner(remote, [learned(remote, "football")], mode=mode)
    replayed = [text.text for text in generate(planner, PROMPTS, 60)]
    assert "eagerly" not in capsys.readouterr().err
    monkeypatch.setattr(replay, "has_graphs", lambda device: False)
    assert [text.text for text in generate(planner, PROMPTS, 60)] == replayed
