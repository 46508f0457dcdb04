"""The loop that writes: ask the planner for a token, append it, and keep the text up to date.

What is particular to text lives here too: decoding, stop strings, streaming, and the exact ban.
"""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder.bpe import Tokenizer
from nanorudder.cache import Prefixes, gumbel
from nanorudder.cli import progress, say
from nanorudder.runs import Run
from wm import Foresight, surprise

BATCH = 50  # prompts written at once: more is faster, and takes more memory
BATCH_TOKENS = 20_000  # of their prompts and continuations together, which bounds the cache
GIST_RATE = 0.4  # lower smooths out more of the grammar, and notices a new subject later
NEVER = -1e9  # a logit; finite, so that differences of logits are never NaN


@dataclass
class Continuation:
    """What was written after one prompt, and what the planner thought on the way."""

    prompt: str
    tokenizer: Tokenizer = field(repr=False)
    stops: tuple[str, ...] = ()
    bans: tuple[str, ...] = ()
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list, repr=False)
    seconds: float = 0.0
    done: bool = False

    def __post_init__(self) -> None:
        # Some tokenizers drop a text's first space, so tokens are decoded behind a word.
        self.lead = self.tokenizer.encode("a") if self.prompt else []
        self.skip = len(self.tokenizer.decode(self.lead))

    def after(self, token: int) -> tuple[str, bool]:
        """The text with one more token, and whether a stop string has ended it."""
        text = self.tokenizer.decode([*self.lead, *self.token_ids, token])[self.skip :]
        text = text.rstrip("\ufffd")  # half a character waits for its other bytes
        ends = [text.index(stop) for stop in self.stops if stop in text]
        return text[: min(ends, default=None)], bool(ends)

    def add(self, token: int, step: dict[str, Any]) -> None:
        if token == self.tokenizer.eos:
            self.done = True
            return
        self.text, self.done = self.after(token)
        self.token_ids.append(token)
        self.steps.append(step)

    def settled(self) -> str:
        """The part of the text that no later token can take back, which is safe to stream."""
        starts = [stop[:n] for stop in self.stops for n in range(1, len(stop))]
        held = max((len(start) for start in starts if self.text.endswith(start)), default=0)
        return self.text if self.done else self.text[: len(self.text) - held]

    def matches(self, ban: str, text: str) -> Iterator[bool]:
        """Whether the ban matches the text alone, then whether each match across the join does."""
        pattern, whole = re.compile(ban), self.prompt + text
        yield bool(pattern.search(text))
        match = pattern.search(whole)
        while match and match.start() < len(whole):
            yield match.end() > len(self.prompt)  # the user's own prompt may say what it likes
            match = pattern.search(whole, match.start() + 1)

    def allows(self, token: int) -> bool:
        """No ban matches any prefix of the text, so none matches wherever the text ends."""
        text, _ = self.after(token)
        return not any(hit for ban in self.bans for hit in self.matches(ban, text))

    def mean(self, figure: str) -> float:
        return sum(step[figure] for step in self.steps) / max(1, len(self.steps))

    def record(self) -> dict[str, Any]:
        """One line of `plan.py --json`."""
        return {
            "prompt": self.prompt,
            "text": self.text,
            "token_ids": self.token_ids,
            "seconds": self.seconds,
            "planned_fraction": self.mean("planned"),
            "surprise": self.mean("surprise"),
            "predicted_energy": self.mean("predicted_energy"),
        }


@dataclass
class Step:
    """One token's decision, for a batch of texts."""

    prefixes: Prefixes
    texts: list[Continuation]
    z: Tensor  # (B, C)
    gist: Tensor  # (B, C) a moving average of z: what the text is about, less its grammar
    foresight: Foresight
    log_p: Tensor  # (B, V)
    noise: Tensor  # (B, V) Gumbel noise, times the temperature
    active: Tensor  # (B,) the texts that have not ended
    planned: Tensor  # (B,) those that the entropy gate lets through
    route: Tensor | None = None  # mpc's plan, handed on from step to step
    trace: dict[str, Tensor] = field(default_factory=dict)  # each (B, K)

    def recent(self, n: int) -> Tensor:
        """The last n tokens (B, n) written, padded on the left with the end-of-text token."""
        rows = [([text.tokenizer.eos] * n + text.token_ids)[-n:] for text in self.texts]
        return torch.tensor(rows, device=self.z.device)

    def draw(self, log_q: Tensor, k: int = 1) -> Tensor:
        """k different samples (B, k) from q, best first, none of which a ban forbids."""
        scores = log_q + self.noise
        if not self.texts[0].bans:
            return scores.topk(k).indices
        rows = []
        for text, order in zip(self.texts, scores.argsort(descending=True).tolist(), strict=True):
            # Ending the text is always allowed, so even if all else is banned there is one.
            allowed = list(itertools.islice(filter(text.allows, order), k))
            rows.append(allowed + allowed[:1] * (k - len(allowed)))
        return torch.tensor(rows, device=scores.device)


class Chooser(Protocol):
    """What the loop needs from a planner."""

    run: Run
    temperature: float
    candidates: int
    horizon: int

    def choose(self, step: Step) -> Tensor: ...
    def review(self, predicted: Tensor, real: Tensor, log_p: Tensor) -> dict[str, Tensor]: ...


@torch.inference_mode(False)  # steering takes gradients, even if the caller takes none
@torch.no_grad()
def write(
    planner: Chooser, texts: list[Continuation], seed: int, tokens: int, ignore_eos: bool
) -> Iterator[Step]:
    """Extend a batch of texts in place, and yield after each token."""
    clock = time.perf_counter()
    run, model = planner.run, planner.run.model
    prompts = [run.encode(text.prompt) for text in texts]
    if (longest := max(map(len, prompts))) >= model.config.context:
        say(f"a prompt has {longest} tokens; the model reads its last {model.config.context - 1}")
    prefixes = Prefixes(model.encoder, prompts, tokens, planner.candidates * (planner.horizon + 1))
    generators = [torch.Generator().manual_seed(seed + row) for row in range(len(texts))]
    gist, route = model.state(prefixes.h), None
    while not all(text.done for text in texts):
        logits = model.logits(prefixes.h)
        if ignore_eos:
            logits[:, run.tokenizer.eos] = NEVER
        noise = gumbel(generators, model.config.vocab).to(run.device).mul_(planner.temperature)
        active = torch.tensor([not text.done for text in texts], device=run.device)
        z = model.state(prefixes.h)
        gist = gist.lerp(z, GIST_RATE)
        so_far = [prompt + text.token_ids for prompt, text in zip(prompts, texts, strict=True)]
        foresight, log_p = model.foresight(so_far, generators), logits.log_softmax(-1)
        step = Step(prefixes, texts, z, gist, foresight, log_p, noise, active, active, route)
        chosen = planner.choose(step)
        prefixes.append(chosen, active)
        if step.route is not None:
            route = F.pad(step.route[:, 1:], (0, 0, 0, 1))  # the rest starts the next search

        # What the world model expected of this token, beside what really came of it.
        predicted = foresight(torch.arange(len(z), device=run.device))(z, model.action(chosen))
        real = model.state(prefixes.h)
        figures = planner.review(predicted, real, step.log_p.gather(1, chosen[:, None])[:, 0])
        figures |= {"planned": step.planned, "surprise": surprise(predicted, real)}
        columns = {name: values.tolist() for name, values in figures.items()}
        seconds = (time.perf_counter() - clock) / int(active.sum())
        for row, (text, token) in enumerate(zip(texts, chosen.tolist(), strict=True)):
            if not text.done:
                text.add(token, {name: values[row] for name, values in columns.items()})
                text.seconds += seconds
                text.done |= len(text.token_ids) >= tokens
        yield step
        clock = time.perf_counter()


def generate(
    planner: Chooser,
    prompts: Sequence[str],
    tokens: int = 48,
    *,
    seed: int = 0,
    stop: Sequence[str] = (),
    ban: Sequence[str] = (),
    ignore_eos: bool = False,
    watch: Callable[[Step], None] | None = None,
) -> list[Continuation]:
    """A continuation of each prompt, the i-th with seed + i. `watch` sees every step."""
    tokenizer = planner.run.tokenizer
    texts = [Continuation(p, tokenizer, tuple(stop), tuple(ban), done=not tokens) for p in prompts]
    longest = max((len(planner.run.encode(prompt)) for prompt in prompts), default=1) + tokens
    size = max(1, min(BATCH, BATCH_TOKENS // min(longest, planner.run.model.config.context)))
    firsts = range(0, len(texts), size)
    batches = (write(planner, texts[i : i + size], seed + i, tokens, ignore_eos) for i in firsts)
    steps = itertools.chain.from_iterable(batches)
    for step in steps if watch else progress(steps, len(firsts) * tokens, "writing"):
        if watch:
            watch(step)
    return texts
