"""What each token of a run's vocabulary (V) spells, and the kinds of token that planning knows."""

from bisect import bisect_left, bisect_right
from functools import cache, cached_property

import torch
from torch import Tensor

from nanorudder.bpe import Tokenizer, pieces_of


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, frequency: Tensor) -> None:
        self.tokenizer, self.frequency = tokenizer, frequency
        self.stems = cache(self.find_stems)

    def mask(self, tokens: list[int]) -> Tensor:
        """(V,): true for these tokens."""
        index = self.frequency.new_tensor(tokens).long()
        return torch.zeros_like(self.frequency).index_fill(0, index, 1) > 0

    @cached_property
    def pieces(self) -> list[str]:
        pieces = pieces_of(self.tokenizer)[: len(self.frequency)]
        return pieces + [""] * (len(self.frequency) - len(pieces))

    @cached_property
    def alphabetical(self) -> list[int]:
        return sorted(range(len(self.pieces)), key=self.pieces.__getitem__)

    def beginning_with(self, piece: str) -> list[int]:
        order, start = self.alphabetical, lambda token: self.pieces[token][: len(piece)]
        return order[bisect_left(order, piece, key=start) : bisect_right(order, piece, key=start)]

    @cached_property
    def silent(self) -> Tensor:
        """The tokens that write nothing visible: white space, and the end of the text."""
        tokens = [token for token, piece in enumerate(self.pieces) if not piece.strip()]
        return torch.tensor(tokens, device=self.frequency.device)

    @cached_property
    def letters(self) -> Tensor:
        """(V,): 1 for the tokens that carry on a word."""
        return self.frequency.new_tensor([piece[:1].isalnum() for piece in self.pieces])

    @cached_property
    def ends(self) -> Tensor:
        """(V,): true for the tokens that end a text."""
        return self.mask(self.tokenizer.ends)

    def find_stems(self, letters: int, common: float) -> Tensor:
        """(V,): equal for tokens that begin with the same letters, and -1 for common tokens."""
        ids: dict[str, int] = {}
        stems = [ids.setdefault(piece.strip().lower()[:letters], len(ids)) for piece in self.pieces]
        content = (self.frequency < common) & ~self.ends
        return torch.tensor(stems, device=content.device).where(content, -1)
