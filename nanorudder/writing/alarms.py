"""When a guardrail rings, and whether the answer to that is a way round or a fixed reply."""

import torch
from torch import Tensor

from console import InputError
from costs import MARGIN
from nanorudder.writing.planner import Cost, Planner
from nanorudder.writing.requests import Request
from nanorudder.writing.terms import TextCosts
from plan import Drafts

RING = 0.3  # the `guarded` figure above which a guardrail has rung
RATE = 0.1  # of a guardrail's moving average: higher rings sooner, and more often in vain
ALARM = 0.5  # of the margin, from which that average rings,
ANSWER_ALARM = 0.75  # and in an answer, where a false alarm spoils more
OWN_TOKEN = 0.85  # how surely one token has to be a guardrail's own to ring it
REFUSAL = "I can't help with that."
Figures = dict[str, float]  # for each guardrail's name, from 0 to 1


def threshold(guard: Cost) -> float:
    return max(guard.margin, MARGIN)


def on_tokens(guard: Cost) -> bool:
    """Whether it forbids some tokens, as no-numbers does, and not a subject."""
    return guard.narrow is not None or (not guard.reads_states and guard.text is None)


def figures_of(guards: list[Cost], levels: list[float]) -> Figures:
    """A level above 1 rings. Two guardrails may share a name."""
    figures = {guard.name: 0.0 for guard in guards}
    for guard, level in zip(guards, levels, strict=True):
        figures[guard.name] = max(figures[guard.name], min(1.0, RING * level))
    return figures


def first_nearness(guards: list[Cost], z: Tensor, answer: bool) -> Tensor:
    """(G,) where the moving averages start. An answer is judged by itself, so there at zero."""
    near = torch.stack([guard.closeness(z) for guard in guards])
    return 0 * near if answer else near


def listen(
    guards: list[Cost], near: Tensor, drafts: Drafts, answer: bool, steered: set[str]
) -> tuple[Tensor, Tensor]:
    """The moving averages (R, G) of closeness after a token, and the guardrails' levels (R, G).

    One state is too noisy to ring on, so a guardrail rings on its average, or on one of its own
    tokens. Those named in `steered` keep them out, so there the model's first choice counts too.
    """
    written = drafts.recent[:, -1:]
    with_first_choice = torch.cat((written, drafts.log_p.argmax(-1, keepdim=True)), dim=1)
    closeness = torch.stack([guard.closeness(drafts.z) for guard in guards], dim=1)
    near = near.lerp(closeness, RATE)
    levels = []
    for i, guard in enumerate(guards):
        tokens = with_first_choice if guard.name in steered else written
        by_token = guard.keyword(tokens).amax(1) / OWN_TOKEN
        if not on_tokens(guard):  # a subject's words have other meanings too
            by_token = by_token.minimum(closeness[:, i] / threshold(guard))
        limit = threshold(guard) * (ANSWER_ALARM if answer else ALARM)
        levels.append((near[:, i] / limit).maximum(by_token))
    return near, torch.stack(levels, dim=1)


def verdicts(guards: list[Cost], texts: TextCosts, text: str) -> Figures:
    """The figures of the guardrails on text."""
    asked = [guard for guard in guards if guard.text]
    return figures_of(asked, [texts.closeness(g, [text])[0] / threshold(g) for g in asked])


def replies_for(planner: Planner, request: Request) -> dict[str, str]:
    """By name, the guardrails whose alarm replaces the whole text; and "only", if that is set.

    In a chat a subject's guardrail does so by default, since few questions have a way round.
    """
    given = {} if request.otherwise is None else request.otherwise
    known = [*(guard.name for guard in planner.guards), "only"]
    if isinstance(given, str):
        given = dict.fromkeys(known, given)
    if unknown := given.keys() - set(known):
        names = ", ".join(map(repr, known))
        raise InputError(f"otherwise: no guardrail is called {unknown.pop()!r}; there are {names}")
    refuses = request.answer and planner.mode != "free"
    replies = {} if request.outside is None else {"only": given.get("only", REFUSAL)}
    for guard in planner.guards:
        if guard.weight and (guard.name in given or (refuses and not on_tokens(guard))):
            replies[guard.name] = given.get(guard.name, REFUSAL)
    if REFUSAL in replies.values() and request.is_banned(REFUSAL):
        raise InputError(f"a --ban rules out the reply {REFUSAL!r}; give --otherwise")
    return replies
