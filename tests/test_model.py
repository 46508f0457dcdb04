import copy

import pytest
import torch

from nanorudder.cache import Prefixes
from nanorudder.fast import pack
from wm import Config, Encoder, Predictor, State, WorldModel, effective_rank, sigreg


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    encoder = Encoder(Config(50, 32, 2, 4, 2, 8, 48, context=16))
    torch.nn.init.normal_(encoder.embedding)
    return encoder.requires_grad_(False).eval()


def last_state(encoder, tokens):
    return encoder(torch.tensor([tokens]))[0, -1]


def test_no_state_depends_on_a_later_token(encoder):
    a, b = encoder(torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 9, 5]]))
    torch.testing.assert_close(a[:3], b[:3])
    assert (a[4] - b[4]).abs().max() > 1e-2


def test_cached_and_uncached_logits_agree_in_a_batch_of_mixed_lengths(encoder):
    model, texts = WorldModel(encoder), [[1, 2, 3, 4], [5], [1, 2, 3, 4]]
    prefixes = Prefixes(encoder, texts, steps=5)
    for tokens in torch.randint(50, (5, 3)):
        prefixes.append(tokens)
        texts = [[*text, token] for text, token in zip(texts, tokens.tolist(), strict=True)]
        expected = torch.stack([model.logits(last_state(encoder, text)) for text in texts])
        torch.testing.assert_close(model.logits(prefixes.h), expected, atol=1e-4, rtol=0)


def test_each_of_eight_candidates_states_equals_a_separate_pass(encoder):
    texts = [[1, 2, 3], [4]]
    prefixes = Prefixes(encoder, texts, steps=2, k=8)
    for winner in (5, 2):  # the second round shows that the winner's keys and values were kept
        candidates = torch.randperm(50)[:16].view(2, 8)
        states = prefixes.peek(candidates)
        for text, row, found in zip(texts, candidates.tolist(), states, strict=True):
            expected = torch.stack([last_state(encoder, [*text, token]) for token in row])
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
            text.append(row[winner])
        prefixes.append(candidates[:, winner])


def test_skipping_some_candidates_does_not_change_the_others(encoder):
    prefixes, candidates = Prefixes(encoder, [[1, 2], [3]], 1, 4), torch.randint(50, (2, 4))
    live = torch.tensor([[True, False, True, False], [False, False, False, True]])
    torch.testing.assert_close(prefixes.peek(candidates, live)[live], prefixes.peek(candidates)[live])


def test_a_text_that_fills_the_context_keeps_its_newer_half(encoder):
    prefixes = Prefixes(encoder, [list(range(15))], steps=3)
    prefixes.append(torch.tensor([15]))
    torch.testing.assert_close(prefixes.h[0], last_state(encoder, list(range(8, 16))))


def test_sigreg_tells_gaussian_from_collapsed_states():
    torch.manual_seed(0)
    assert sigreg(torch.randn(256, 16, 32)) == pytest.approx(1.05, abs=0.2)
    assert sigreg(torch.zeros(256, 16, 32)) == pytest.approx(0.40 * 256, rel=0.02)
    assert sigreg(torch.randn(256, 16, 1).expand(-1, -1, 32)) > 10


def test_effective_rank_shows_collapse():
    torch.manual_seed(0)
    assert effective_rank(torch.randn(2000, 16)) > 15
    assert effective_rank(torch.randn(2000, 1).expand(-1, 16)) < 1.1


def test_the_way_back_undoes_the_whitening():
    torch.manual_seed(0)
    state, h = State(8), torch.randn(500, 8) * torch.arange(1, 9) + 3
    state.whiten(h)
    state.fit_way_back(h)
    assert state(h).var(0).mean().item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(state.to_h(state(h)), h, atol=1e-3, rtol=0)


def test_rollouts_do_not_cross_a_document_boundary(encoder):
    model, tokens = WorldModel(encoder), torch.tensor([[1, 2, 3, 0, 4, 5]])
    z = torch.zeros(1, 6, 32)
    z[:, 3:] = 7  # only the boundary changes the state, and an untrained predictor copies
    assert model.prediction_error(z, z, tokens, eos=0, steps=2) == 0
    assert model.prediction_error(z, z, tokens, eos=49, steps=2) > 0


def test_packed_weights_give_the_same_states_and_gradients():
    plain = Predictor(32).requires_grad_(False)
    for parameter in plain.parameters():
        parameter.normal_(std=0.2)
    fast = copy.deepcopy(plain)
    pack(fast, differentiable=True)
    z, action = torch.randn(2, 5, 32, requires_grad=True)
    expected, found = plain(z, action), fast(z, action)
    assert torch.allclose(expected, found, atol=1e-4)
    slopes = [torch.autograd.grad(states.square().sum(), z)[0] for states in (expected, found)]
    assert torch.allclose(*slopes, atol=1e-3)
