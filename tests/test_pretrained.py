import json
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import TINY_FIT, save_random, save_tokenizer, script, trained

import plan
import train
from console import InputError
from costs import learned
from nanorudder import Planner, generate, open_run
from nanorudder.bench import main as bench
from nanorudder.models import hub as models
from nanorudder.models import pretrained
from nanorudder.models.loading import load_run
from nanorudder.training import frozen
from nanorudder.training.folders import model_folder
from wm import WorldModel

transformers = pytest.importorskip("transformers")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 128}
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
        {"family": "Qwen3", "head_dim": 16},
        {"family": "Mistral"},
        {"rope_scaling": LLAMA3, "max_position_embeddings": 256},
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


def test_a_missing_extra_gives_the_install_command(monkeypatch, refusal):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install ".[hf]"' in refusal(train, "--model", "some/model")


def test_a_predictor_that_is_worse_than_copying_gets_a_warning(monkeypatch, capsys):
    save_random()
    save_tokenizer()
    monkeypatch.setattr("nanorudder.training.frozen.RATE", 1)
    trained("--model", "model", "--states", 1000, "--steps", 10)
    assert "does not beat copying" in capsys.readouterr().err


def test_a_local_model_is_fitted_once_and_its_encoder_is_left_alone(monkeypatch, call, capsys):
    reference = save_random()
    save_tokenizer()
    fitted = trained("--model", "model", "--states", 3000, "--steps", 100)
    assert "does not beat copying" not in capsys.readouterr().err
    run = open_run(model="model", dtype="float32")
    assert run.identity == fitted.identity
    assert run.report["prediction_cosine"] > run.report["copy_cosine"]
    assert torch.equal(run.model.encoder.embedding, reference.model.embed_tokens.weight)
    assert run.tokenizer.eos not in run.tokenizer.encode("a user's <eos>")
    [text] = generate(Planner(run, [learned(run, "football")]), ["We"], 4, ignore_eos=True)
    assert len(text.token_ids) == 4
    for hardware, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr("console.has_bfloat16", lambda device, has=hardware: has)
        assert open_run(model="model").model.encoder.embedding.dtype == dtype
    monkeypatch.setattr("nanorudder.bench.speed.TOKENS", 4)
    printed = call(bench, "--model", "model", "--most", 2, "speed")
    assert "transformers, bfloat16" in printed and "| 1.00 |" in printed


@pytest.mark.pretrained
def test_logits_match_transformers_on_smollm2():
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL).float()
    assert_same_logits(models.locate(SMOL), reference)


@pytest.mark.pretrained
def test_the_main_job_steers_smollm2_and_the_bench_sees_it(tmp_path):
    job = ["--model", SMOL, "--task", "football", "--prompt", "Yesterday we"]
    first, second = (script("plan.py", *job, cwd=tmp_path) for _ in range(2))
    assert first.stdout == second.stdout
    assert "fitting" in first.stderr and "fitting" not in second.stderr
    assert re.search("football|soccer|goal|team|match|referee|league|scored", first.stdout)

    run = load_run(model_folder(SMOL))
    assert run.report["prediction_cosine"] > run.report["copy_cosine"] + 0.1
    tables = ["sense", "digits", "--most", 2, "--rows", "free", "energy"]
    script("bench.py", "--model", SMOL, *tables, cwd=tmp_path)
    topics = json.loads(Path("out/bench/sense.json").read_text())["rows"]
    digits = json.loads(Path("out/bench/digits.json").read_text())["rows"]
    assert topics["energy"]["score"] > topics["free"]["score"] + 0.5
    assert digits["energy"]["score"] == 0 < digits["free"]["score"]


def test_a_key_that_a_config_leaves_out_takes_transformers_default():
    for family, defaults in pretrained.DEFAULTS.items():
        theirs = transformers.AutoConfig.for_model(family)
        assert {key: getattr(theirs, key) for key in defaults} == defaults
    reference, path = save_random(), Path("model/config.json")
    left_out = ("rms_norm_eps", "max_position_embeddings", "head_dim", "rope_parameters")
    kept = {k: v for k, v in json.loads(path.read_text()).items() if k not in left_out}
    path.write_text(json.dumps(kept))
    assert_same_logits(Path("model"), reference)


def test_model_takes_the_last_fit_and_notices_replaced_weights(monkeypatch):
    save_random()
    save_tokenizer()
    first, refit = (trained(*TINY_FIT) for _ in range(2))
    assert open_run(model="model").identity == refit.identity != first.identity
    weights = Path("model/model.safetensors")
    stat = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` would leave it
    with pytest.raises(InputError, match="has changed"):
        load_run(refit.folder)
    monkeypatch.setattr(frozen, "STATES", 500)
    assert open_run(model="model").identity not in (first.identity, refit.identity)


def test_each_fault_of_a_folder_gets_its_own_message(refusal):
    save_random()
    save_tokenizer()
    folder = trained(*TINY_FIT).folder
    Path("model").rename("moved")
    assert "has been moved" in refusal(plan, "--run", folder, "--task", "none")
    assert "does not exist" in refusal(train, "--model", "./model")
    Path("moved/tokenizer.json").write_text(Path("moved/tokenizer.json").read_text()[:999])
    assert "tokenizer.json: not JSON" in refusal(train, "--model", "moved")
    Path("moved/tokenizer.json").write_text("{}")
    assert "is no tokenizer" in refusal(train, "--model", "moved")
    Path("moved/model.safetensors").rename("moved/pytorch_model.bin")
    assert ".bin" in refusal(train, "--model", "moved")
    save_random()
    save_tokenizer()
    edit_config(hidden_size=2**20, intermediate_size=2**20)
    assert "too large for memory" in refusal(train, "--model", "model")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("GatedRepoError", "is gated"),
        ("RepositoryNotFoundError", "check the spelling"),
        ("LocalEntryNotFoundError", "cannot be reached"),
    ],
)
def test_each_fault_of_a_download_gets_its_own_message(monkeypatch, refusal, fault, message):
    hub = pytest.importorskip("huggingface_hub")
    kind = getattr(hub.errors, fault)

    def fail(*args, **options):
        raise kind.__new__(kind)

    monkeypatch.setattr(hub, "snapshot_download", fail)
    assert message in refusal(train, "--model", "some/model")


@pytest.mark.parametrize("status", [401, 403])
def test_a_download_that_is_forbidden_is_no_spelling_mistake(monkeypatch, status):
    hub = pytest.importorskip("huggingface_hub")
    cause = OSError("Forbidden")
    cause.response = SimpleNamespace(status_code=status)

    def fail(*args, **options):
        raise hub.errors.LocalEntryNotFoundError("not in the cache") from cause

    monkeypatch.setattr(hub, "snapshot_download", fail)
    with pytest.raises(InputError, match="access to 'some/model' was refused"):
        models.locate("some/model")


@pytest.mark.parametrize("lost", ["model*", "model-00002*", "tokenizer.json", "*"])
def test_a_snapshot_that_has_lost_files_is_fetched_again(monkeypatch, lost):
    save_random(shard="20KB")
    save_tokenizer()
    snapshot, fetched = Path("snapshots/abc").resolve(), []

    def download(name, allow_patterns, revision=None, local_files_only=False):
        if local_files_only:
            raise FileNotFoundError
        fetched.append((name, revision))
        return shutil.copytree("model", snapshot, dirs_exist_ok=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    origin = models.origin("some/model", models.locate("some/model"), [[0]])
    assert models.locate_again(origin, Path("run")) == snapshot and len(fetched) == 1
    for file in snapshot.glob(lost):
        file.unlink()
    assert models.locate_again(origin, Path("run")) == snapshot
    assert fetched[1:] == [("some/model", "abc")]


@pytest.mark.parametrize("family", ["Llama", "Olmo2"])
def test_a_lora_adapter_beside_the_weights_is_refused(family):
    save_random(family)
    Path("model/adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match="LoRA"):
        pretrained.open_encoder(Path("model"), torch.float32, "cpu")


def test_an_index_left_by_an_earlier_save_is_passed_over_and_a_lost_shard_is_named():
    save_random(shard="20KB")
    index = Path("model/model.safetensors.index.json")
    stale = index.read_text()
    next(Path("model").glob("model-00002*")).unlink()
    with pytest.raises(InputError, match="model-00002"):
        pretrained.load_encoder("model")
    reference = save_random()
    index.write_text(stale)
    assert_same_logits(Path("model"), reference)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("model.embed_tokens.", "lm_head."), ("model.", "")], ids=["head", "bare"]
)
def test_tied_weights_load_under_each_name_that_transformers_takes(ours, theirs):
    from safetensors.torch import load_file, save_file

    reference, path = save_random(tie_word_embeddings=True), "model/model.safetensors"
    renamed = {name.replace(ours, theirs): w.clone() for name, w in load_file(path).items()}
    save_file(renamed, path, {"format": "pt"})
    assert_same_logits(Path("model"), reference)


def test_gemma_3_is_fitted_and_gives_transformers_greedy_tokens():
    layers = ["sliding_attention", "full_attention"]
    reference = save_random("Gemma3Text", head_dim=8, sliding_window=4, layer_types=layers)
    save_tokenizer()
    run = trained(*TINY_FIT)
    [text] = generate(Planner(run, temperature=0), "We went", 8, heal=False, ignore_eos=True)
    prompt = torch.tensor([run.encode(text.prompt)])
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    expected = reference.generate(prompt, attention_mask=prompt**0, **options)
    assert text.token_ids == expected[0, -8:].tolist()
