"""Speculation: the world model guesses the next tokens, and the encoder reads them in advance.

A pass over a few tokens takes little longer than a pass over one, since its time goes into reading
the weights. So the encoder reads each token together with guesses at the next. When one of them
comes true, its state is there already. The text is the same as without the guesses.
"""

import itertools
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from nanorudder.speed.cache import CachedPrefixes
from nanorudder.speed.packing import Product, product
from runs import Run, per_run
from wm import WorldModel, gumbel

GUESSES = 3  # in a pass, by default
DEPTH = 2  # tokens ahead that are guessed
GUESSED = 8192  # the commonest tokens, among which the next is guessed


@per_run
def shortlist(run: Run) -> tuple[Tensor, Product]:
    """The commonest tokens, and the map from h to their logits."""
    tokens = run.frequency.argsort(descending=True)[:GUESSED]
    return tokens, product(run.model.encoder.token_head[tokens].float())


def guessing(run: Run, count: int | None, temperature: float, seed: int) -> partial | None:
    """The way to encode one unsteered text with `count` guesses: by default, where they pay."""
    if count is None:
        sound = run.report.get("prediction_cosine", 0) > run.report.get("copy_cosine", 0)
        count = GUESSES if run.pretrained and run.device.type == "cpu" and sound else 0
    if not (count and run.imagines and run.prefixes is CachedPrefixes):
        return None
    return partial(GuessingPrefixes, run=run, count=count, temperature=temperature, seed=seed)


class GuessingPrefixes(CachedPrefixes):
    """A token is sampled as argmax(logits + noise), and the noise follows from the seed.

    So this draws the search's noise for itself, ahead of time, and has only the logits to imagine.
    """

    def __init__(
        self,
        model: WorldModel,
        prompts: list[list[int]],
        drafts: int,
        run: Run,
        count: int,
        temperature: float,
        seed: int,
    ) -> None:
        self.common, self.token_head = shortlist(run)
        self.count = count
        self.temperature = temperature
        self.seeds = ((seed, 0, step) for step in itertools.count())  # as in plan.search
        self.noise: list[Tensor] = []  # of the tokens after the one that comes next
        self.saved = False  # whether the last token needed no pass
        super().__init__(model, prompts, drafts)
        self.noise = [self.draw() for _ in range(DEPTH)]

    def draw(self) -> Tensor:
        noise = gumbel([next(self.seeds)], self.model.config.vocab, self.device)[0]
        return self.temperature * noise[self.common]

    def read(self) -> None:
        super().read()
        self.paths: list[list[int]] = []  # the last pass read these: a token, and guesses after it
        self.path: list[int] = []  # the one that the text has followed so far

    def append(self, tokens: Sequence[int | None]) -> None:
        self.noise = [*self.noise[1:], self.draw()]
        super().append(tokens)

    def guess(self, token: int, z: Tensor) -> list[list[int]]:
        """The likeliest paths that begin with `token`, from the state z (1, C) before it."""
        chance, best = 1.0, [token]
        found = [(chance, best)]
        for noise in self.noise:
            z = self.model.imagine(z, self.common.new_tensor(best[-1:]))
            scores = self.token_head(self.model.state.to_h(z))[0] + noise
            top = scores.softmax(-1).topk(self.count)
            guesses = zip(top.values.tolist(), self.common[top.indices].tolist(), strict=True)
            longer = [(chance * share, [*best, guess]) for share, guess in guesses]
            found += longer
            chance, best = longer[0]  # only the best guess is followed further
        return [path for _, path in sorted(found, key=lambda pair: -pair[0])[: 1 + self.count]]

    def advance(self, tokens: Sequence[int | None]) -> None:
        [token] = tokens
        assert token is not None
        self.path = [*self.path, token]
        self.saved = self.path in self.paths
        if not self.saved:
            self.path = [token]
            self.paths = self.guess(token, self.model.state(self.h))
            # The paths form a tree, in which each token sees only those that lead to it.
            tree = [[path[: len(other)] == other for other in self.paths] for path in self.paths]
            last = self.common.new_tensor([[path[-1] for path in self.paths]])
            self.states, self.sees = self.look(last, tree=last.new_tensor(tree).bool())
            self.all_logits = self.model.logits(self.states)
            self.length += len(self.paths)
        node = self.paths.index(self.path)
        self.visible = self.sees[:, node, None]
        self.h = self.states[:, node]
        self.logits = self.all_logits[:, node]
