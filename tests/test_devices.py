"""Other machines than this one: a GPU, a CPU without the fast path, and torchrun on each."""

import re
from functools import partial
from itertools import zip_longest

import pytest
import torch
from conftest import TINY_FIT, TOY, allowed_along, save_random, save_tokenizer
from second_device import DEVICE, SecondDevice
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

import nce_train
import plan
import train
from costs import heading, learned
from disk import DATA
from nanorudder import Planner, generate, open_run, stream
from nanorudder.models.loading import load_run
from nanorudder.speed import graphs, packing
from nanorudder.training.first_use import make_run
from plan import MODES

PROMPTS = ["We ", "It was a long day"]
EVERY_MODE = [*({"mode": mode} for mode in MODES), {"drafts": 1}]


@pytest.fixture(params=["second device", "cuda"])
def device(request, monkeypatch):
    monkeypatch.setattr("costs.DREAM_TOKENS", 3)  # every operation is slow on the second device
    monkeypatch.setattr("nanorudder.training.frozen.WINDOW", 8)
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield "cuda"
        return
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


def test_a_library_can_name_torchs_classes_in_its_annotations_on_the_second_device():
    with SecondDevice():
        assert isinstance(torch.Generator(DEVICE), torch.Generator | None)
        assert isinstance(torch.autocast(DEVICE.type, enabled=False), torch.autocast | None)


def steers_in_every_mode(run):
    tasks = [learned(run, "football", hidden=4), heading(run, "We ate soup.")]
    for settings in [*({"mode": mode} for mode in MODES), {"drafts": 1}]:
        planner = Planner(run, tasks, [learned(run, "no-numbers")], **{"drafts": 2} | settings)
        texts = generate(planner, PROMPTS, 9, ban="q", require="a", ignore_eos=True, heal=False)
        assert [len(text.token_ids) for text in texts] == [9, 9]
        for text in texts:
            assert re.search(r"\ba\b", text.text, re.I | re.ASCII) and "q" not in text.text
            tokens = torch.tensor([run.encode(text.prompt) + text.token_ids], device=run.device)
            logits = run.model.logits(run.model.encoder(tokens))[0, -10:-1].cpu()
            allowed = allowed_along(run, text.token_ids[:-1], 9).cpu()
            log_p = logits.where(allowed, -1e9).log_softmax(-1)
            expected = -0.1 * log_p[range(9), text.token_ids].mean().item()
            assert text.energy["implausibility"] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_training_resuming_heads_and_all_modes_run_on_a_gpu(device, corpus, call):
    parts = ["--level2", "learned", "--zeta", "4", "--memory", "--dino", "1", "--rudder"]
    flags = [*TOY, "--sigreg-z", "--data", str(corpus), *parts, "--device", device]
    flags += ["--context", "32"]
    make_run([*flags, "--steps", "2"])
    run = load_run(make_run(["--resume", "--steps", "3", "--device", device]), device)
    assert run.device.type == torch.device(device).type
    steers_in_every_mode(run)
    assert call(
        plan,
        "--device",
        device,
        "--task",
        "football",
        "--subgoal",
        "--rudder",
        "--prompt",
        "We",
        "--tokens",
        5,
    )


@pytest.mark.slow
def test_a_pretrained_model_and_its_residual_energy_run_on_a_gpu(device, call):
    save_random()
    save_tokenizer()
    steers_in_every_mode(load_run(make_run([*TINY_FIT, "--device", device]), device))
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
        patch.setattr(packing, "works", packing.works.__wrapped__)
        folder = make_run(TINY_FIT)
        plain = load_run(folder)
        assert packing.product(plain.model.encoder.token_head).func is torch.nn.functional.linear
        [expected] = generate(Planner(plain, [learned(plain, "football")]), ["We"], 6)
    usual = load_run(folder)
    assert generate(Planner(usual, [learned(usual, "football")]), "We", 6)[0].text == expected.text


@pytest.mark.parametrize("mode", MODES)
def test_everything_works_under_inference_mode(run, mode):
    def text():
        opened = open_run(str(run.folder))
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
    monkeypatch.setattr("console.usable", lambda name, *_: name)
    assert cause in refusal(train, "--device", name, "--dtype", "float32")


def written(run, **settings):
    planner = Planner(run, [learned(run, "football")], residual="none", **settings)
    return [text.token_ids for text in generate(planner, PROMPTS, 9, ignore_eos=True)]


@pytest.mark.parametrize("settings", EVERY_MODE)
def test_a_gpu_writes_the_cpus_tokens_when_nothing_is_left_to_chance(run, settings):
    settings = {**settings, "temperature": 0, "horizon": 0}
    expected = written(run, **settings)
    with SecondDevice():
        assert written(load_run(run.folder, str(DEVICE)), **settings) == expected
    if torch.cuda.is_available():
        assert written(load_run(run.folder, "cuda"), **settings) == expected


@pytest.mark.parametrize("settings", EVERY_MODE)
def test_a_token_waits_at_most_twice_and_nothing_large_comes_from_the_cpu(
    run, football, no_numbers, settings
):
    with SecondDevice() as second:
        remote, counts = load_run(run.folder, str(DEVICE)), []
        task, guard = learned(remote, "football"), learned(remote, "no-numbers")

        def watch(progress):
            counts.append((len(second.waits), len(second.copies)))

        planner = Planner(remote, [task], [guard], residual="none", **settings)
        for _ in range(2):  # what is worked out only once is not counted
            counts.clear()
            generate(planner, PROMPTS, 12, ignore_eos=True, watch=watch)
    waits, _ = torch.tensor(counts[:-1]).diff(dim=0).T.tolist()
    assert min(waits) == 1 and max(waits) <= 2  # for the chosen tokens, and to prune
    assert max(second.copies[counts[0][1] : counts[-2][1]]) < 100  # a few numbers for each row


def traced(step, inputs):
    """Like a CUDA graph, a trace repeats the recorded operations on the recorded tensors."""
    with torch.inference_mode(False):
        graph = make_fx(lambda *x: step.func.__wrapped__(*step.args, *x))(*map(torch.clone, inputs))
    for node in graph.graph.nodes:  # these wait or copy from the host, which aborts a capture
        assert not re.search("nonzero|_local_scalar|masked_select|lift_fresh", str(node.target))
    return graph


@pytest.fixture(params=["traced", "cuda"])
def graphed(request, run, monkeypatch):
    """A run whose passes are graphs, and the list of the shapes that get recorded."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    record, shapes = graphs.record if request.param == "cuda" else traced, []

    def counted(step, inputs):
        shapes.append(tuple(inputs[2].shape))
        return record(step, inputs)

    monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "record", counted)
    remote = load_run(run.folder, "cuda" if request.param == "cuda" else "cpu")
    return remote, shapes


@pytest.mark.parametrize(
    "settings", [*EVERY_MODE, {"real": True}, {"mode": "free", "speculate": 3}]
)
def test_a_graph_is_recorded_once_for_each_shape_and_writes_the_eager_text(
    football, graphed, monkeypatch, capsys, settings
):
    remote, shapes = graphed
    planner = Planner(remote, [learned(remote, "football")], **settings)

    def texts():  # they outgrow the context, and one ends early
        asked = {"tokens": 60, "ignore_eos": True, "ban": "z", "stop": "e."}
        found = generate(planner, PROMPTS, **asked) + generate(planner, "We", **asked)
        return [text.token_ids for text in found]

    replayed, recorded = texts(), list(shapes)
    assert texts() == replayed and shapes == recorded and len(set(shapes)) == len(shapes) > 0
    assert "eagerly" not in capsys.readouterr().err
    monkeypatch.setattr(graphs, "has_graphs", lambda device: False)
    assert texts() == replayed


def test_idle_stores_are_bounded_in_bytes(graphed, monkeypatch):
    encoder = graphed[0].model.encoder
    monkeypatch.setattr(graphs, "IDLE_BYTES", 1000)
    for size in (100, 120, 110, 999):  # of four bytes each
        graphs.Store(encoder, (size,))
    assert [len(tensor) for tensor, _ in graphs.idle[encoder]] == [120, 110]


def test_two_streams_at_once_do_not_share_a_store(graphed):
    planner, asked = Planner(graphed[0]), {"tokens": 20, "ignore_eos": True}
    alone = ["".join(stream(planner, prompt, **asked)) for prompt in PROMPTS]
    pairs = zip_longest(*(stream(planner, prompt, **asked) for prompt in PROMPTS), fillvalue="")
    assert ["".join(pieces) for pieces in zip(*pairs, strict=True)] == alone


def test_a_capture_that_fails_is_tried_once_and_leaves_all_as_it_was(run, graphed, capsys):
    remote, shapes = graphed

    def waits(module, inputs, h):  # for the GPU, which a capture does not allow
        if h.is_cuda:
            h.sum().item()
        elif get_proxy_mode():
            raise RuntimeError("operation not permitted\nwhen stream is capturing")

    def surroundings():
        if remote.device.type == "cuda":
            torch.cuda.manual_seed(0)
            return torch.cuda.current_stream(), torch.randn(3, device="cuda").tolist()

    before = surroundings()
    remote.model.encoder.register_forward_hook(waits)
    for prompts in (PROMPTS, "We"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(graphs, "has_graphs", lambda device: False)
            expected = generate(Planner(run), prompts, 6)[0].text
        assert generate(Planner(remote), prompts, 6)[0].text == expected
    [line] = capsys.readouterr().err.splitlines()
    assert "runs eagerly" in line and len(shapes) == 1 and surroundings() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nothing_changes_a_gpus_random_numbers(corpus):
    torch.randn(3, device="cuda")
    before = torch.cuda.get_rng_state()
    for device in ("cpu", "cuda"):
        flags = [*TOY, "--data", str(corpus), "--steps", "2", "--zeta", "2", "--device", device]
        run = load_run(make_run(flags), device)
        generate(Planner(run, [learned(run, "music", hidden=4)]), "We", 5)
    assert torch.equal(torch.cuda.get_rng_state(), before)
