"""What is refused, where it would write the wrong text or hang: models, decodings and bans."""

import copy
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from conftest import save_random, save_tokenizer

from console import InputError
from corpus import read_corpus
from disk import DATA
from nanorudder import Cost, logits_processor
from nanorudder.limits.automaton import Bans
from nanorudder.models.adapter import Adapter, BorrowedPrefixes, load_adapter
from wm import WorldModel

transformers = pytest.importorskip("transformers")
GOOD = {
    "Gemma2": {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "Gemma3Text": {"head_dim": 8, "sliding_window": 4},
    "Phi3": {"pad_token_id": 0},
    "Olmo2": {},
    "GPT2": {"bos_token_id": 0},
}
BAD = {
    "Mamba": {},
    "FalconMamba": {},
    "Rwkv": {},
    "RecurrentGemma": {"num_hidden_layers": 3, "lru_width": 32},
    "Llama4Text": {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2},
}
PROMPT = torch.tensor([[5, 6, 7, 5, 6]])
PROSE = " ".join(" ".join(read_corpus(DATA / "sample" / "home.jsonl")).split())


def loaded(dtype=torch.float32):
    return load_adapter(Path("model"), dtype, "cpu")


def steering(model):
    save_tokenizer()
    file = "model/tokenizer.json"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<eos>")
    return logits_processor(model, tokenizer, guards=[Cost("low", actions=torch.arange(400) < 200)])


def written(model, processor, prompt=PROMPT, tokens=4, **options):
    options |= {"max_new_tokens": tokens, "attention_mask": prompt**0}
    return model.generate(prompt, logits_processor=[processor], **options)


def refused(cause):
    return pytest.raises(InputError, match=rf"\A.*{cause}.*\Z")  # in one line


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", GOOD)
def test_a_good_model_passes_the_check_in_either_precision(family, dtype):
    save_random(family, **GOOD[family])
    assert loaded(dtype).token_head.dtype == dtype


@pytest.mark.parametrize("family", BAD)
def test_a_model_that_cannot_be_followed_is_refused_in_one_line(family):
    model = save_random(family, **BAD[family])
    with refused("not supported"):
        loaded()
    with refused("not supported"):
        steering(model)


def test_a_peft_model_is_refused_until_it_is_merged():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    model = peft.get_peft_model(save_random("Olmo2"), config)
    with refused("PeftModelForCausalLM is not supported"):
        steering(model)
    steering(model.merge_and_unload())


@pytest.mark.parametrize("fault", ["padding", "cache", "order", "logits"])
def test_a_model_that_goes_wrong_without_an_error_is_refused(monkeypatch, fault):
    model, forward = save_random("Olmo2"), BorrowedPrefixes.forward
    faults = {
        "padding": (BorrowedPrefixes, "forward", lambda s, x, m, past: forward(s, x, m**0, past)),
        "cache": (transformers.DynamicCache, "update", lambda _, k, v, *more, **named: (k, v)),
        "order": (BorrowedPrefixes, "copy_rows", lambda s, index: reorder_once(s, index)),
        "logits": (model.config, "logit_scale", 1.1),
    }

    def reorder_once(steps, index, copy_rows=BorrowedPrefixes.copy_rows):
        if len(index) != len(steps.visible):
            copy_rows(steps, index)

    monkeypatch.setattr(*faults[fault], raising=False)
    with refused("not supported" if fault == "cache" else "differ from a full pass"):
        Adapter(model).check()


def test_longrope_is_kept_within_its_first_context():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    reference = save_random("Phi3", pad_token_id=0, rope_parameters=rope, **lengths)
    adapter = loaded()
    assert adapter.config.context == 16
    steps = BorrowedPrefixes(WorldModel(adapter), [list(range(1, 12))])
    for token in range(20, 40):
        steps.append([token])
        expected = reference(torch.tensor(steps.windows)).logits[:, -1]
        assert torch.allclose(steps.logits, expected, atol=1e-4)


@pytest.fixture
def steered():
    model = save_random("GPT2", bos_token_id=0)
    return model, steering(model)


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_processor_refuses_decodings_that_would_show_it_another_state(steered, tokens):
    model, processor = steered
    other, first = copy.deepcopy(model), written(model, processor)
    for cause, user, options in [
        ("prompt lookup", model, {"prompt_lookup_num_tokens": 2}),
        ("an assistant", model, {"assistant_model": other}),
        ("guidance_scale", model, {"guidance_scale": 1.5}),
        ("only the model", other, {}),
        ("only the model", save_random("Olmo2"), {}),
    ]:
        model(PROMPT)  # which leaves a state behind
        with refused(cause):
            written(user, processor, tokens=tokens, **options)
    assert written(model, processor).equal(first)


def test_the_processor_uses_a_state_only_once(steered):
    model, processor = steered
    scores = model(PROMPT).logits[:, -1]
    processor(PROMPT, scores)
    with refused("only the model"):
        processor(PROMPT, scores)


def test_an_offloaded_token_head_is_refused():
    model = save_random("Olmo2")
    model.lm_head.to("meta")  # where device_map leaves the weights that it has offloaded
    with refused("offloaded"):
        steering(model)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}])
def test_one_processor_serves_many_calls_with_forward_passes_between(steered, options):
    (model, processor), text = steered, PROMPT
    for tokens in (3, 1, 1, 3):
        text = written(model, processor, text, tokens, guidance_scale=1, **options)
        model(text)
    assert text[0, PROMPT.size(1) :].min() >= 200


def test_the_processors_scores_are_log_probabilities(steered):
    model, processor = steered
    scores = processor(PROMPT, model(PROMPT).logits[:, -1].index_fill(1, PROMPT[0], -torch.inf))
    assert scores.exp().sum() == pytest.approx(1) and scores[0, PROMPT[0]].isneginf().all()


@pytest.mark.parametrize(
    ("pattern", "prompt"),
    [
        (r"(.{20,}).*\1", PROSE[:2000]),
        (r"(.{20,900}).{0,900}\1", PROSE[:2000]),
        (r"(?s:(.{20,}).*)\1", PROSE[:2000].replace(" ", "\n")),
        (r"(?=.*.*.*#)", PROSE[:500]),
        (r"(\w+)\w+\1#", "a" * 2000),
        (r"(.+)\1#", "a" * 9000),
        (r"(.)\1*\1*\1*#", "a" * 2000),
        (".{0,8}" * 12 + "(?=#)", PROSE[:100]),
        ("a?" * 40 + "(?=#)", "a" * 40),
        (r"(?:(?=.*.*#).)+", PROSE[:100]),
        (r"(?:.*.*.*#)?(?=a)a", PROSE[:500]),
        ("(|)" * 40 + "(?=#)", ""),
    ],
    ids=lambda value: value[:24],
)
def test_a_search_that_would_hang_is_refused_in_the_prompt_and_in_the_text(pattern, prompt):
    with refused("for ever"):
        Bans([pattern]).begin(prompt, 40)
    with suppress(InputError):  # some are refused whatever the text
        assert "for ever" in Bans([pattern]).too_slow(prompt)


@pytest.mark.parametrize(
    ("pattern", "length"),
    [
        (r"(\w+) \1", 9000),
        (r"(?i)\b(\w+)\s+\1\b", 9000),
        (r"(\w+) (\w+) \1 \2", 9000),
        (r"(.)\1{3,}", 9000),
        (r"(?<!\w)(?:" + "|".join(f"{n}th?" for n in range(500)) + ")", 9000),
        (r"(?=.*a)(?=.*b)(?=.*c)#", 4000),
        (r"\b(\w+)\b.*\b\1\b", 2000),
        (r"(.{20,}).*\1", 400),
        (r"(.+) .* .*\1#", 80),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_search_that_is_quick_is_accepted(pattern, length):
    for prompt in (PROSE[:length], ("The fox ran home. " * 500)[: length // 2]):
        bans = Bans([pattern])
        assert bans.begin(prompt, 40) and not bans.too_slow(prompt)
