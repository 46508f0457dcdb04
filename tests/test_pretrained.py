import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import save_random, save_tokenizer, script, trained

import train
from costs import learned
from nanorudder import pretrained, runs
from nanorudder.bench import main as bench
from nanorudder.cache import Prefixes
from nanorudder.fast import compile_for_one_row
from nanorudder.runs import load_run, model_folder
from nanorudder.text import InputError
from nanorudder.writing import generate
from plan import Planner
from wm import WorldModel

transformers = pytest.importorskip("transformers")
SMOL = "HuggingFaceTB/SmolLM2-135M"


def assert_same_logits(folder, reference):
    ours = WorldModel(pretrained.load_encoder(folder))
    tokens = torch.randint(400, (2, 40))
    with torch.no_grad():
        assert (ours.logits(ours.encoder(tokens)) - reference(tokens).logits).abs().max() < 1e-3


def edit_config(**settings):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "rope_theta": 500.0},
        {"tie_word_embeddings": False, "shard": "20KB"},
        {"head_dim": 16},
        {"family": "Qwen2"},
    ],
)
def test_logits_match_transformers_on_tiny_random_models(settings):
    reference = save_random(**settings)
    assert Path("model/model.safetensors.index.json").exists() == ("shard" in settings)
    assert_same_logits(Path("model"), reference)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("model_type", "gpt2"),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
        ("rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("rope_scaling", {"type": "linear", "factor": 2.0}),
        ("use_sliding_window", True),
        ("quantization_config", {"bits": 4}),
    ],
)
def test_a_configuration_that_is_not_implemented_is_refused_by_name(setting, value):
    save_random()
    edit_config(**{setting: value})
    with pytest.raises(InputError, match=setting):
        pretrained.load_encoder(Path("model"))


def test_weights_that_the_encoder_would_ignore_are_refused():
    save_random(family="Qwen2")
    edit_config(model_type="llama")
    with pytest.raises(InputError, match=r"no place for .*bias"):
        pretrained.load_encoder(Path("model"))


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
@torch.no_grad()
def test_compiled_blocks_give_the_same_states_with_packed_weights_and_biases():
    model = save_random(family="Qwen2")
    model.model.layers[0].bfloat16().float()  # one layer that loses nothing in half the bytes
    model.save_pretrained("model")
    plain, fast = (WorldModel(pretrained.load_encoder(Path("model"))).eval() for _ in range(2))
    fast.pack_encoder()
    compile_for_one_row(fast.encoder.blocks)
    dtypes = [block.down.unpacked.dtype for block in fast.encoder.blocks]
    assert dtypes == [torch.bfloat16, torch.float32]
    batches = [Prefixes(model.encoder, [[5, 6, 7, 8, 9, 10]], 4) for model in (plain, fast)]
    for token in (11, 12, 13):
        for prefixes in batches:
            prefixes.append(torch.tensor([token]))
        assert torch.allclose(batches[0].h, batches[1].h, atol=1e-4)
    fast.encoder.blocks[0].down.unpacked.zero_()  # only compiled code reads it
    assert not torch.allclose(*(prefixes.peek(torch.tensor([[14]])) for prefixes in batches), atol=1e-4)


def test_a_missing_extra_gives_the_install_command(monkeypatch, refusal):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install ".[hf]"' in refusal(train, "--model", "some/model")


def test_a_predictor_that_is_worse_than_copying_gets_a_warning(monkeypatch, capsys):
    save_random()
    save_tokenizer()
    monkeypatch.setattr(train, "RATE", 100)
    trained("--model", "model", "--states", 1000, "--steps", 10)
    assert "does not beat copying" in capsys.readouterr().err


def test_a_local_model_is_fitted_once_and_its_encoder_is_left_alone(monkeypatch, call, capsys):
    reference = save_random()
    save_tokenizer()
    fitted = trained("--model", "model", "--states", 3000, "--steps", 100)
    assert "does not beat copying" not in capsys.readouterr().err
    run = train.open_run(model="model", dtype="float32")
    assert run.identity == fitted.identity
    assert run.report["prediction_cosine"] > run.report["copy_cosine"]
    assert torch.equal(run.model.encoder.embedding, reference.model.embed_tokens.weight)
    assert run.tokenizer.eos not in run.tokenizer.encode("a user's <eos>")
    [text] = generate(Planner(run, [learned(run, "football")]), ["We"], 4, ignore_eos=True)
    assert len(text.token_ids) == 4
    for hardware, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(runs, "has_bfloat16", lambda device, has=hardware: has)
        assert train.open_run(model="model").model.encoder.embedding.dtype == dtype
    printed = call(bench, "--model", "model", "--quick", "speed")
    times = json.loads(Path("out/bench/speed-quick.json").read_text())["rows"]
    assert "transformers.generate" in printed and times["drift"]["mean KL, nats"] > 0


@pytest.mark.pretrained
def test_logits_match_transformers_on_smollm2():
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL).float()
    assert_same_logits(pretrained.locate(SMOL), reference)


@pytest.mark.pretrained
def test_the_main_job_steers_smollm2_and_the_bench_sees_it(tmp_path):
    job = ["--model", SMOL, "--task", "football", "--prompt", "Yesterday we"]
    first, second = (script("plan.py", *job, cwd=tmp_path) for _ in range(2))
    assert first.stdout == second.stdout
    assert "fitting" in first.stderr and "fitting" not in second.stderr
    assert re.search("football|soccer|goal|team|match|referee", first.stdout)

    run = load_run(model_folder(SMOL))
    assert run.report["prediction_cosine"] > run.report["copy_cosine"] + 0.1
    script("bench.py", "--model", SMOL, "--quick", cwd=tmp_path)
    topics = json.loads(Path("out/bench/topics-quick.json").read_text())["rows"]
    digits = json.loads(Path("out/bench/digits-quick.json").read_text())["rows"]
    assert topics["energy"]["score"] > topics["free"]["score"] + 0.5
    assert digits["energy"]["score"] == 0 < digits["free"]["score"]
