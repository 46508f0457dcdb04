import copy
import random

import pytest
import torch
import torch.nn.functional as F

from nanorudder.speed import cache
from nanorudder.speed import packing as fast
from nanorudder.speed.cache import CachedPrefixes
from nanorudder.training.frozen import fit_linear_part, whiten
from report import effective_rank
from train import prediction_loss
from wm import (
    Config,
    Encoder,
    Predictor,
    Prefixes,
    State,
    WorldModel,
    sample,
    sigreg,
)


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    encoder = Encoder(Config(50, 32, 2, 4, 2, 8, 48, context=16))
    torch.nn.init.normal_(encoder.embedding)
    return encoder.requires_grad_(False).eval()


@pytest.fixture(params=[Prefixes, CachedPrefixes])
def read(request, encoder):
    """Each way to encode."""
    return lambda *args, **more: request.param(WorldModel(encoder), *args, **more)


def last_state(encoder, tokens):
    return encoder(torch.tensor([tokens]))[0, -1]


def test_no_state_depends_on_a_later_token(encoder):
    a, b = encoder(torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 9, 5]]))
    torch.testing.assert_close(a[:3], b[:3])
    assert (a[4] - b[4]).abs().max() > 1e-2


def test_cached_and_uncached_logits_agree_in_a_batch_of_mixed_lengths(encoder, read):
    model, texts = WorldModel(encoder), [[1, 2, 3, 4], [5], [1, 2, 3, 4]]
    prefixes = read(texts)
    for tokens in torch.randint(50, (5, 3)):
        prefixes.append(tokens.tolist())
        texts = [[*text, token] for text, token in zip(texts, tokens.tolist(), strict=True)]
        expected = torch.stack([model.logits(last_state(encoder, text)) for text in texts])
        torch.testing.assert_close(model.logits(prefixes.h), expected, atol=1e-4, rtol=0)


def test_each_of_eight_candidates_states_equals_a_separate_pass(encoder, read):
    texts = [[1, 2, 3], [4]]
    prefixes = read(texts)
    for winner in (5, 2):  # the second round shows that the winner's keys and values were kept
        candidates = torch.randperm(50)[:16].view(2, 8)
        states = prefixes.peek(candidates)
        for text, row, found in zip(texts, candidates.tolist(), states, strict=True):
            expected = torch.stack([last_state(encoder, [*text, token]) for token in row])
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
            text.append(row[winner])
        prefixes.append(candidates[:, winner].tolist())


def test_a_text_that_fills_the_context_keeps_its_newer_half(encoder, read):
    prefixes = read([list(range(15))])
    prefixes.append([15])
    torch.testing.assert_close(prefixes.h[0], last_state(encoder, list(range(8, 16))))


def test_sigreg_tells_gaussian_from_collapsed_states():
    torch.manual_seed(0)
    assert sigreg(torch.randn(256, 16, 32)) == pytest.approx(1.05 / 256, rel=0.2)
    assert sigreg(torch.zeros(256, 16, 32)) == pytest.approx(0.40, rel=0.02)
    assert sigreg(torch.randn(256, 16, 1).expand(-1, -1, 32)) > 10 / 256


def test_sigreg_does_not_grow_with_the_number_of_states():
    torch.manual_seed(0)
    narrow = 0.5 * torch.randn(4096, 32)
    assert sigreg(narrow) == pytest.approx(sigreg(narrow[:256]).item(), rel=0.15)


def test_effective_rank_shows_collapse():
    torch.manual_seed(0)
    assert effective_rank(torch.randn(2000, 16)) > 15
    assert effective_rank(torch.randn(2000, 1).expand(-1, 16)) < 1.1


def test_the_inverse_map_undoes_the_whitening():
    torch.manual_seed(0)
    state, h = State(8), torch.randn(500, 8) * torch.arange(1, 9) + 3
    whiten(state, h)
    state.fit_inverse(h)
    assert state(h).var(0).mean().item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(state.to_h(state(h)), h, atol=1e-3, rtol=0)


def test_rollouts_do_not_cross_a_document_boundary(encoder):
    model, tokens = WorldModel(encoder), torch.tensor([[1, 2, 3, 4, 5, 0, 6, 7]])
    z = torch.zeros(1, 8, 32)
    z[:, 5:] = 7  # only the boundary changes the state, and an untrained predictor copies
    assert prediction_loss(model, z, tokens, 0, encoder.token_head) == (0, 0)
    assert min(prediction_loss(model, z, tokens, 49, encoder.token_head)) > 0


def test_least_squares_finds_a_linear_world_before_any_step(encoder):
    model, tokens = WorldModel(encoder, hidden=48), torch.randint(1, 50, (200, 9))
    turn, states = torch.linalg.qr(torch.randn(32, 32)).Q, [torch.randn(200, 32)]
    for column in tokens.T[1:]:
        states.append(0.7 * states[-1] @ turn + F.rms_norm(model.action(column), (32,)))
    z = torch.stack(states, dim=1)
    before, _ = prediction_loss(model, z, tokens, 0, encoder.token_head)
    fit_linear_part(model, tokens, z)
    assert prediction_loss(model, z, tokens, 0, encoder.token_head)[0] < before / 100


def test_least_squares_on_about_as_many_states_as_inputs_still_beats_the_mean(encoder):
    model, tokens = WorldModel(encoder), torch.randint(1, 50, (264, 2))
    first = torch.randn(264, 32)
    z = torch.stack((first, 0.7 * first + 0.7 * torch.randn(264, 32)), dim=1)
    fit_linear_part(model, tokens[:64], z[:64])
    error, _ = prediction_loss(model, z[64:], tokens[64:], 0, encoder.token_head)
    assert error < z[64:, 1].square().mean()


def test_the_loss_asks_what_an_imagined_state_says(encoder):
    model, tokens = WorldModel(encoder), torch.tensor([[1, 2]])
    z = torch.zeros(1, 2, 32).index_fill(1, torch.tensor([1]), 0.5).requires_grad_()
    deaf, listening = (
        sum(prediction_loss(model, z, tokens, 0, scale * encoder.token_head)) for scale in (0, 1)
    )
    assert deaf.item() == pytest.approx(0.5**2) and listening > deaf + 0.1
    (listening - deaf).backward()  # the KL alone, which does not move the real state
    assert z.grad[0, 0].any() and z.grad[0, 1].abs().max() < 1e-7


@pytest.mark.parametrize("published_in", [torch.float32, torch.bfloat16])
def test_packed_weights_give_the_same_states_and_gradients(published_in):
    plain = Predictor(32).requires_grad_(False)
    for parameter in plain.parameters():
        parameter.copy_(torch.randn_like(parameter).to(published_in) / 4)
    packed = copy.deepcopy(plain)
    fast.pack(packed, differentiable=True)
    assert isinstance(packed.direct, fast.Packed)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # then the fast path is in use
        method = "halved" if published_in == torch.bfloat16 else "rearranged"
        assert packed.direct.product.__qualname__.startswith(method)
    z, action = torch.randn(2, 5, 32, requires_grad=True)
    expected, found = plain(z, action), packed(z, action)
    assert torch.allclose(expected, found, atol=1e-4)
    gradients = [torch.autograd.grad(states.square().mean(), z)[0] for states in (expected, found)]
    assert torch.allclose(*gradients, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_encoder_gives_the_same_states(encoder, dtype):
    for parameter in encoder.parameters():
        parameter.copy_(parameter.bfloat16() * (1 + torch.rand(parameter.size(-1)).round()))
    encoder.embedding[1] /= 512  # so short that the norm's epsilon counts
    packed, tokens = copy.deepcopy(encoder).to(dtype), torch.tensor([[1, 2, 3]])
    fast.pack_encoder(packed)
    tolerance = 1e-4 if dtype == torch.float32 else 0.15
    torch.testing.assert_close(packed(tokens), encoder(tokens), atol=tolerance, rtol=0)


def test_samples_follow_the_models_distribution(encoder):
    model = WorldModel(encoder)
    tokens = sample(Prefixes(model, [[1]] * 4000), 1, seed=0, temperature=8, barred=[0, 49])[0][
        :, 0
    ]
    logits = model.logits(last_state(encoder, [1])).index_fill(0, torch.tensor([0, 49]), -torch.inf)
    shares = torch.bincount(tokens, minlength=50) / 4000
    assert shares[0] == shares[49] == 0
    torch.testing.assert_close(shares, (logits / 8).softmax(-1), atol=0.025, rtol=0)


@pytest.mark.parametrize("room", [2, 64])
def test_drafts_and_their_candidates_equal_separate_passes(encoder, read, monkeypatch, room):
    """With pruning, equal drafts, rows that stand still, tidying, and a full context."""
    monkeypatch.setattr(cache, "ROOM", room)
    rng, prompts = random.Random(0), [[1, 2, 3], [4]]
    prefixes, texts = read(prompts, drafts=3), [prompt for prompt in prompts for _ in "abc"]
    for step in range(40):
        candidates = torch.randint(50, (rng.choice([3, 6]), 3))  # a hint's rows have none
        for row, (tokens, found) in enumerate(
            zip(candidates, prefixes.peek(candidates), strict=True)
        ):
            expected = torch.stack([last_state(encoder, [*texts[row], token]) for token in tokens])
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        tokens = [rng.choice([None, 7, 7, rng.randrange(50)]) for _ in texts]
        prefixes.append(tokens)
        texts = [
            x if token is None else [*x, token] for x, token in zip(texts, tokens, strict=True)
        ]
        texts = [text[8:] if len(text) == 16 else text for text in texts]
        if step % 4 == 0:
            rows = [row // 3 * 3 + rng.randrange(3) for row in range(6)]
            prefixes.keep(rows)
            texts = [texts[row] for row in rows]
        expected = torch.stack([last_state(encoder, text) for text in texts])
        torch.testing.assert_close(prefixes.h, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(prefixes.logits, encoder.logits(expected), atol=1e-3, rtol=0)
