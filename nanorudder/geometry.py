"""The shape of a run's states and embeddings, and shortcuts through its large token head.

Shapes: N states, C state width, V vocabulary.
"""

from functools import cached_property

import torch
from torch import Tensor

from nanorudder import fast
from wm import WorldModel, whitener

COMMONEST = 256  # tokens that an imagined action mixes: more are truer, and slower
USUAL = 2048  # the commonest tokens, which stand in for all in the probability of one
GUESSED = 8192  # the commonest tokens, among which the next is guessed


class Geometry:
    def __init__(
        self, model: WorldModel, background: Tensor, frequency: Tensor, frozen: bool
    ) -> None:
        self.model, self.background, self.frequency = model, background, frequency
        self.frozen, self.device = frozen, background.device

    @cached_property
    def ordinary(self) -> Tensor:
        """(N, C): the background as z."""
        return self.model.state(self.background).detach()

    @cached_property
    def whitening(self) -> Tensor:
        """(C, C): evens out the directions of z, which a short training leaves uneven."""
        if self.frozen:  # then z is whitened already
            return torch.eye(self.model.config.width, device=self.device)
        return whitener(self.ordinary)

    @cached_property
    def metric(self) -> Tensor:
        """(C, C): turns a gradient into a move of the kind that real states make."""
        return (self.whitening @ self.whitening).cpu().inverse().to(self.device)

    @cached_property
    def mean_token(self) -> Tensor:
        """(C,): the token head's mean row on ordinary text."""
        parts = zip(
            self.frequency.split(4096), self.model.encoder.token_head.split(4096), strict=True
        )
        return torch.stack([share @ rows.float() for share, rows in parts]).sum(0)

    @cached_property
    def by_frequency(self) -> Tensor:
        """(V,): the tokens, commonest first."""
        return self.frequency.argsort(descending=True)

    @cached_property
    def commonest(self) -> tuple[fast.Product, Tensor, fast.Product]:
        """For the commonest tokens: the map from z to their logits, and to their mean action."""
        tokens, state = self.by_frequency[:COMMONEST], self.model.state
        head = self.model.encoder.token_head[tokens].float()
        bias = head @ state.to_h(torch.zeros_like(state.z_mean))
        return fast.product(head @ state.inverse.T), bias, fast.product(self.model.action(tokens).T)

    def expected_action(self, z: Tensor) -> Tensor:
        to_logits, bias, mix = self.commonest
        return mix((to_logits(z) + bias).softmax(-1))

    @cached_property
    def usual_logits(self) -> fast.Product:
        return fast.product(self.model.encoder.token_head[self.by_frequency[:USUAL]])

    @cached_property
    def shortlist(self) -> tuple[Tensor, fast.Product]:
        """The tokens that a guess is taken from, and the map from h to their logits."""
        tokens = self.by_frequency[:GUESSED]
        product = fast.product(head := self.model.encoder.token_head[tokens])
        return tokens, lambda h: product(h.to(head.dtype)).float()

    def chances(self, z: Tensor, tokens: Tensor) -> Tensor:
        """Roughly, the probability (R, K, N) that each token (R, N) follows each z (R, K, C)."""
        head, h = self.model.encoder.token_head, self.model.state.to_h(z)
        others = self.usual_logits(h.to(head.dtype)).float().logsumexp(-1, keepdim=True)
        return (h @ head[tokens].float().mT - others).sigmoid()

    @cached_property
    def token_space(self) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings' mean, a matrix that whitens them, and the length (V,) of each then."""
        embeddings = self.model.encoder.embedding
        some = embeddings[:: len(embeddings) // 50_000 + 1].cpu().float()
        mean, whitening = some.mean(0).to(self.device), whitener(some, 0).to(self.device)
        lengths = [((rows - mean) @ whitening).norm(dim=-1) for rows in embeddings.split(4096)]
        return mean, whitening, torch.cat(lengths).clamp(min=1e-12)

    def token_likeness(self, weights: Tensor) -> Tensor:
        """(V,): each token's cosines to all tokens, summed with these weights (V,).

        It goes piece by piece, since a large model's embeddings have no room for a copy.
        """
        mean, whitening, lengths = self.token_space
        parts = self.model.encoder.embedding.split(4096)
        pairs = zip((weights / lengths).split(4096), parts, strict=True)
        total = torch.stack([share @ (rows - mean) for share, rows in pairs]).sum(0)
        direction = total @ whitening @ whitening
        return torch.cat([(rows - mean) @ direction for rows in parts]) / lengths
