"""The hint: a pretrained model also reads each draft with the tasks' examples in front of it.

A topic's words are seldom among the model's likeliest, so they would never become candidates. The
proposal therefore moves from p towards that second reading. This is classifier-free guidance
(Sanchez et al., 2023). The energy's implausibility is still that of the first reading.

Shapes: R rows, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

from torch import Tensor

from costs import Cost
from plan import GAMMA, Planner, Settings
from runs import Run
from wm import Prefixes, WorldModel

HINT = 0.7  # how far the proposal moves: more is on topic more often, but refers to the examples
SHARE = 0.4  # of its target that a hinted task asks for: more gives the topic, but less sense
HINTED_PROMPT = 32  # tokens of the prompt that follow the hint; from further away it does nothing


def hint_for(planner: Planner, settings: Settings) -> str:
    """The tasks' examples, in turns, as far as the model has room for them."""
    run = planner.run
    is_hinted = settings.mode == "mpc" or (settings.mode, planner.proposal) == ("energy", "hint")
    if not (is_hinted and run.pretrained):
        return ""
    turns = zip_longest(*(cost.examples for cost in planner.tasks))
    examples = " ".join(line for turn in turns for line in turn if line)
    room = min(256, run.model.config.context // 8)
    return run.tokenizer.decode(run.tokenizer.encode(examples)[:room])


def eased(task: Cost) -> Cost:
    """A task beside its hint. It pulls as hard as before, but lets go sooner.

    The hint alone nearly reaches a topic, and to pull on from there makes a text a list of the
    topic's words. A style is further off, so there the task still has work to do.
    """
    if not task.examples:
        return task
    return replace(task, target=SHARE * task.target, weight=SHARE * task.weight)


def after_hint(run: Run, hint: str, text: str) -> list[int]:
    return run.encode(hint) + run.tokenizer.encode(f" {text}" if text else "")[-HINTED_PROMPT:]


def pull(planner: Planner, log_p: Tensor, hinted: Tensor) -> Tensor:
    """What the hint adds to log p (R, V). A large gamma turns it off, as it does all steering."""
    return HINT * min(1, GAMMA / planner.gamma) * (hinted - log_p)


class Hinted(Prefixes):
    """A way to encode that reads each draft twice, in one batch: as it is, and after the hint."""

    def __init__(
        self,
        encode: Callable[..., Prefixes],
        hinted: list[list[int]],
        model: WorldModel,
        prompts: list[list[int]],
        drafts: int,
    ) -> None:
        self.both = encode(model, prompts + hinted, drafts)
        self.read()

    def read(self) -> None:
        self.h, _ = self.both.h.chunk(2)
        self.logits, self.hinted_logits = self.both.logits.chunk(2)

    def append(self, tokens: Sequence[int | None]) -> None:
        self.both.append([*tokens, *tokens])
        self.read()

    def keep(self, rows: list[int]) -> None:
        self.both.keep(rows + [len(rows) + row for row in rows])
        self.read()

    def peek(self, candidates: Tensor) -> Tensor:
        return self.both.peek(candidates)
