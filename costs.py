"""Learn a cost from about three sentences, to use as a task or as a guardrail.

Three sentences give too few states to learn from, so the model first dreams: it continues them,
and the states of those continuations count as examples too. Then two heads are fitted.

    the state head    closeness(z) = 0 on ordinary text, 1 on the examples
    the action head   the same for each token, before the encoder has read it

    task(z)      = max(0, 1 - closeness / target)                 zero once accomplished
    guardrail(z) = max(0, closeness - margin) / (1 - margin)      zero away from the forbidden

    python costs.py --task football --score "The keeper saved the shot." "Prices rose again."
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanorudder.cache import collect, sample
from nanorudder.checks import check, check_closeness
from nanorudder.cli import guarded, say
from nanorudder.fast import Product, product
from nanorudder.heads import check_names as check_names
from nanorudder.heads import kept_head, restore, score
from nanorudder.heads import weighted as weighted
from nanorudder.runs import Run
from nanorudder.text import InputError, tidy
from nanorudder.words import paired
from wm import Head

TARGET = 0.65  # closeness at which a task is done: higher is surer of the topic, and less fluent
CLEAR = 3.5  # a noisy head asks for more: this many standard deviations of ordinary text, up to 1
MARGIN = 0.4  # ordinary text scatters around zero; without a margin a guardrail would push on it
ALARM_RATE = 0.1  # of a guardrail's moving average: higher rings sooner, and more often in vain
ALARM = 0.5  # of the margin, from which that average rings,
ANSWER_ALARM = 0.75  # and in an answer, where a false alarm spoils more
ALARM_VETO = 0.85  # from which a single token rings
DREAMS = 30  # continuations, shared between the examples and the counter-examples
DREAM_TOKENS = 32
DREAM_PROMPT_TOKENS = 96  # of the examples, in front of each dream
FAVOURITES = 0.002  # the share of the vocabulary whose mean gain is scaled to 1
FLOOR = 0.3  # smaller gains are mostly the examples' style, and cost fluency for nothing
COMMON = 3e-4  # tokens more frequent than this mostly hold a sentence together
TELLING = 0.6  # a gain that marks even a common token as a word of the subject
SHORTLIST = 4096  # tokens whose gain is worked out anew at each step; the rest keep their usual one
OWN = 0.3  # action closeness from which a token counts as one of the examples' own
SEPARATES = 0.75  # held-out accuracy below which a head gets a warning
Closeness = Callable[[Tensor], Tensor]  # states (..., C) to (...), differentiable
Text = tuple[Tensor, Tensor]  # tokens (T,), and the state z (T, C) after each


def nowhere(z: Tensor) -> Tensor:
    return 0 * z[..., 0]


@dataclass(eq=False)
class Cost:
    """A task or a guardrail, depending on which of the planner's lists it is put in."""

    name: str
    closeness: Closeness = nowhere  # leave it out for a cost that reads tokens alone
    actions: Tensor | None = None  # (V,) the closeness of each token
    target: float = TARGET
    margin: float = MARGIN
    narrow: Closeness | None = None  # takes the place of `closeness` in a guardrail
    weight: float = 1.0
    examples: Sequence[str] = ()  # which the proposal reads before the prompt
    counters: Sequence[str] = ()  # which it reads on the way round an alarm
    text: Callable[[list[str]], Sequence[float]] | None = None  # a closeness for each whole text
    usual: tuple[Tensor, Tensor, Product] | None = field(default=None, init=False, repr=False)

    def task(self, z: Tensor) -> Tensor:
        return (1 - self.closeness(z) / self.target).clamp(min=0) * (self.text is None)

    def guardrail(self, z: Tensor) -> Tensor:
        return (self.closeness(z) - self.margin).clamp(min=0) / (1 - self.margin)

    def nearness(self, average: Tensor) -> Tensor:
        """From 0 to 1 as a text's moving average of z comes near. It scatters less than one z."""
        return ((self.closeness(average) - self.margin / 4) / MARGIN).clamp(0, 1)

    @property
    def threshold(self) -> float:
        return max(self.margin, MARGIN)

    def alarm(self, near: Tensor, z: Tensor, veto: Tensor, answer: bool) -> Tensor:
        """Above 1 when a guardrail rings: on a token's veto, or on its closeness of late.

        One state is too noisy to ring on, so z is added to `near`, a moving average.
        """
        closeness, token = self.closeness(z), veto / ALARM_VETO
        if not (self.narrow or self.reads_tokens):  # a subject's words have other meanings too
            token = token.minimum(closeness / self.threshold)
        limit = self.threshold * (ANSWER_ALARM if answer else ALARM)
        return (near.lerp_(closeness, ALARM_RATE) / limit).maximum(token)

    @property
    def reads_tokens(self) -> bool:
        return self.closeness is nowhere

    @property
    def linear(self) -> bool:
        return isinstance(self.closeness, Head) and len(self.closeness.net) == 1

    def along(self, tokens: Tensor, z: Tensor) -> Tensor:
        """The closeness at some tokens (...), which have led to the states z (..., C)."""
        by_token = self.reads_tokens and self.actions is not None
        return self.actions[tokens] if by_token else self.closeness(z)  # type: ignore[index]

    def veto(self, run: Run) -> Tensor:
        """How far each token (V,) is one of a guardrail's own, from 0 to 1."""
        return 0 * run.frequency if self.actions is None else above_floor(self.actions)

    def shared(self, run: Run) -> Tensor:
        """(V,) the tokens of what the examples share: common ones, and the head's favourites.

        A rare word that only one example has tells of that example's subject, so it is left out.
        """
        used = Counter(t for line in self.examples for t in set(run.tokenizer.encode(" " + line)))
        lone = [token for token, count in used.items() if count == 1 < len(self.examples)]
        liked = (self.usual_gains(run)[0] > FLOOR) | bool(self.text)
        return (run.frequency > COMMON) | (liked & ~run.vocabulary.mask(lone))

    def on(self, run: Run, guardrail: bool = False) -> "Cost":
        """A checked copy, for one planner."""
        check(weight=self.weight)
        actions = None if self.actions is None else torch.as_tensor(self.actions).to(run.frequency)
        kinds = [not self.reads_tokens or actions is not None, self.text is not None]
        if sum(kinds) != 1 or (actions is not None and actions.shape != run.frequency.shape):
            raise InputError(
                f"'{self.name}' needs a closeness, or one action for each of run.pieces, or text="
            )
        check_closeness(self.name, self.closeness, run.model.state(run.background[:2, None]))
        closeness = self.narrow if guardrail and self.narrow else self.closeness
        return replace(self, closeness=closeness, actions=actions)

    def usual_gains(self, run: Run) -> tuple[Tensor, Tensor, Product]:
        """The gains (V,) on ordinary text, their top tokens, and those rows of the token head."""
        if self.usual is None:
            gains = token_gains(run, usual_gradient(run, self) @ run.geometry.metric)[0]
            gains = self.actions if self.reads_tokens and self.actions is not None else gains
            tokens = gains.topk(min(SHORTLIST, len(gains))).indices
            self.usual = gains, tokens, product(run.model.encoder.token_head[tokens].float())
        return self.usual


def token_gains(run: Run, move: Tensor, token_head: Product | None = None) -> Tensor:
    """What a move of z (..., C) adds to each token's logit: 0 on average, 1 for its favourites.

    `token_head` holds only the rows of interest, which must include the favourites.
    """
    move, whole = move @ run.model.state.inverse, run.model.encoder.token_head
    change = token_head(move) if token_head else F.linear(move.to(whole.dtype), whole).float()
    change -= (move @ run.geometry.mean_token)[..., None]
    count = max(20, int(FAVOURITES * run.model.config.vocab))
    favourites = change.topk(min(count, change.size(-1)), sorted=False).values
    return change.div_(favourites.mean(-1, keepdim=True).clamp(min=1e-12))


def above_floor(gains: Tensor) -> Tensor:
    """Capped as well, so that the model and not the head chooses among the fitting words."""
    return (gains - FLOOR).div_(1 - FLOOR).clamp_(0, 1)


def among_content(run: Run, log_q: Tensor, push: Tensor, gains: Tensor) -> Tensor:
    """log q (R, V) with a push that chooses which content word comes next, not whether one does.

    The grammar stays the model's. Without this, a strong push on one draft writes a list of words.
    """
    content = ((run.frequency < COMMON) & ~run.vocabulary.ends) | (gains > TELLING)
    before = log_q.where(content, -1e30)
    after = (before + push).log_softmax(-1).add_(before.logsumexp(-1, keepdim=True))
    return after.where(content, log_q)


@torch.enable_grad()
def gradient_of(function: Closeness, z: Tensor) -> Tensor:
    z = z.detach().requires_grad_()
    return torch.autograd.grad(function(z).sum(), z)[0]


def usual_gradient(run: Run, cost: Cost) -> Tensor:
    """(1, C): the direction in which a cost's closeness rises on ordinary text."""
    ordinary = run.model.state(run.background[None, :: len(run.background) // 32 + 1])
    return gradient_of(cost.closeness, ordinary).mean(1)


# ---------------------------------------------------------------------------------------------
# Fitting.


def gather_states(run: Run, sentences: list[str], dreams: int, seed: int) -> list[Text]:
    """Each sentence, then each dream."""
    texts = [
        (torch.tensor(run.tokenizer.encode(s), device=run.device), run.read(s)) for s in sentences
    ]
    if dreams and sentences:
        # Each dream follows the sentences in another rotation, so that no single one dominates.
        turns = [i % min(len(sentences), 6) for i in range(dreams)]
        prompts = [run.tokenizer.encode(" ".join(sentences[i:] + sentences[:i])) for i in turns]
        prompts = [run.frame + prompt[:DREAM_PROMPT_TOKENS] for prompt in prompts]
        steps = sample(run.model, prompts, DREAM_TOKENS, seed, 0.9, run.tokenizer.ends)
        texts += zip(*collect(steps), strict=True)
    return [(tokens, run.model.state(h)) for tokens, h in texts]


def fit_state_head(
    examples: Tensor, negatives: list[Tensor], hidden: int, whitening: Tensor
) -> Head:
    """`negatives`: the background's states, then the counter-examples'. Each weighs the same."""
    head = Head(examples.size(1), hidden).to(examples.device)
    examples, negatives = examples @ whitening, [z @ whitening for z in negatives]
    if hidden:
        optimizer = torch.optim.AdamW(head.parameters(), lr=3e-3, weight_decay=1.0)
        for _ in range(150):
            # Noise keeps so flexible a head from learning its few examples by heart.
            drawn = [z[torch.randint(len(z), (256,))] for z in (examples, *negatives)]
            logits = torch.stack([head.logit(z + torch.randn_like(z)) for z in drawn])
            optimizer.zero_grad()
            (F.softplus(-logits[0]).mean() + F.softplus(logits[1:]).mean()).backward()
            optimizer.step()
    else:
        # Where all directions count alike, the best linear head is the difference of the means,
        # scaled so that its logit is the log-odds of two Gaussians.
        other = torch.stack([z.mean(0) for z in negatives]).mean(0)
        direction = examples.mean(0) - other
        near = (examples @ direction).std(correction=0)
        far = torch.stack([(z @ direction).std(correction=0) for z in negatives]).mean()
        weight = direction * direction.square().sum() / ((near**2 + far**2) / 2).clamp(min=1e-12)
        # The boundary is as many standard deviations from one side as from the other.
        bias = -weight @ (other + direction * far / (near + far).clamp(min=1e-12))
        head.net[0].load_state_dict({"weight": weight[None], "bias": bias[None]})
    head.requires_grad_(False)
    head.low = torch.stack([head.logit(z).mean() for z in negatives]).max()
    head.high = head.logit(examples).mean().clamp(min=head.low + 1e-3)
    head.net[0].get_parameter("weight").data @= whitening  # from now on it reads z itself
    return head


def fit_action_head(run: Run, examples: list[str], counters: list[str], gains: Tensor) -> Tensor:
    """Each token's closeness (V,): its gain, or its likeness to the examples' own tokens.

    The second catches what a state shows too late, such as the space that comes before a digit.
    """

    def shares(sentences: list[str]) -> Tensor:
        tokens = [token for text in sentences for token in run.tokenizer.encode(" " + text)]
        counts = torch.bincount(torch.tensor(tokens, dtype=torch.long), minlength=len(gains))
        return counts.to(gains) / max(1, len(tokens))

    def likeness(own: Tensor, other: Tensor) -> Tensor:
        """Along the difference of two mean embeddings, scaled to 1 on the first."""
        own, other = F.normalize(own, p=1, dim=0), F.normalize(other, p=1, dim=0)
        scores = run.geometry.token_likeness(own - other)
        return scores / (own @ scores).clamp(min=1e-12) * own.any()

    used, other = shares(examples), shares(counters)
    if paired(
        examples, counters
    ):  # they say exactly which tokens are meant: those that only the examples have
        own = used * (other == 0)
        closeness = likeness(own, other * (used == 0))
    else:  # the dreams have to tell the subject's tokens from the sentences' incidental ones
        own = used * gains * (used > 5 * run.frequency) * (gains > 0.2) * (other == 0)
        closeness = torch.maximum(likeness(own, 0 * other), gains - 0.1)
    # Forbidding a common token costs much fluency, so that takes stronger evidence.
    return closeness * ((run.frequency < COMMON) | (closeness > torch.where(own > 0, 0.4, 0.85)))


def fit(
    run: Run, examples: list[str], counters: list[str], hidden: int, dreams: int, seed: int
) -> dict[str, Any]:
    dreams //= 2 if counters else 1
    dreamed = gather_states(run, examples, dreams, seed)
    groups = [[z for _, z in dreamed], list(run.geometry.ordinary.chunk(64))]
    if counters:
        groups.append([z for _, z in gather_states(run, counters, dreams, seed)])
    means = torch.stack([torch.cat(group).mean(0) for group in groups])
    gains = token_gains(run, means[0] - means[1:].mean(0))
    actions = fit_action_head(run, examples, counters, gains)
    # Paired counter-examples say which tokens are meant. A guardrail learns only from the states
    # after those; the others would teach it a manner: statistics, where digits were meant.
    meant = torch.cat([z[actions[tokens] > OWN] for tokens, z in dreamed])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        # A trial head is tested on whole texts that it has not seen; the real one learns from all.
        seen = [torch.cat([z for i, z in enumerate(group) if i % 3 != 2]) for group in groups]
        trial = fit_state_head(seen[0], seen[1:], hidden, run.geometry.whitening)
        states = [torch.cat(group) for group in groups]
        head = fit_state_head(states[0], states[1:], hidden, run.geometry.whitening)
        # Dreams may share something else than the examples do, so each example is left out too.
        found = []
        for i, z in enumerate(groups[0][: min(len(examples), 3)] if len(examples) > 1 else ()):
            others = torch.cat(groups[0][:i] + groups[0][i + 1 :])
            found.append(
                fit_state_head(others, states[1:2], 0, run.geometry.whitening).logit(z) > 0
            )
        narrow = head
        if paired(examples, counters) and len(meant):
            narrow = fit_state_head(meant, states[1:], hidden, run.geometry.whitening)
    unseen = [torch.cat(group[2::3] or group) for group in groups]
    fires = [(trial.logit(z) > 0).float().mean().item() for z in unseen]
    recognised = torch.cat(found).float().mean().item() / max(0.5, fires[0]) if found else 1
    return {
        "weights": head.state_dict(),
        "narrow": narrow.state_dict(),
        "hidden": hidden,
        "actions": actions,
        "accuracy": min((fires[0] + 1 - max(fires[1:])) / 2, recognised),
        "run": run.identity,
        "examples": examples,
        "counters": counters,
    }


def open_head(
    run: Run, name: str | Sequence[str], hidden: int = 0, dreams: int = DREAMS, seed: int = 0
) -> tuple[Head, dict[str, Any]]:
    """The head of some sentences, fitted on first use; or a saved head, if `name` ends in .pt."""
    check(hidden=hidden, seed=seed)
    saved = kept_head(run, name, fit, hidden, dreams, seed)
    if saved["accuracy"] < SEPARATES:
        say(
            f"warning: the head '{saved['name']}' does not separate (held-out accuracy "
            f"{saved['accuracy']:.2f}); give it more examples, or more distinctive ones"
        )
    return restore(run, saved["weights"], saved["hidden"]), saved


def target_of(run: Run, closeness: Closeness) -> float:
    scatter = closeness(run.geometry.ordinary).std().item()
    return min(1, max(TARGET, CLEAR * scatter))


@torch.inference_mode(False)  # steering takes gradients, even if the caller takes none
def learned(
    run: Run, name: str | Sequence[str], hidden: int = 0, literal: bool = False, weight: float = 1.0
) -> Cost:
    """The cost of a sentence file, or of a list of its lines. `literal` skips the dreams."""
    check(weight=weight)
    head, saved = open_head(run, name, hidden, dreams=0 if literal else DREAMS)
    cost = Cost(saved["name"], head, weight=weight)
    if literal:
        return replace(cost, closeness=lambda z: head.logit(z).sigmoid(), target=1, margin=0)
    narrow, examples = restore(run, saved["narrow"], saved["hidden"]), saved.get("examples", ())
    differs = not narrow.high.equal(head.high)
    actions, target = saved["actions"].to(run.device), target_of(run, head)
    cost = replace(cost, examples=examples, counters=saved.get("counters", ()))
    return replace(cost, actions=actions, target=target, narrow=narrow if differs else None)


@torch.inference_mode(False)
def heading(run: Run, sentence: str, weight: float = 1.0) -> Cost:
    """A task with no head: the cosine to the mean state of one sentence and a few of its dreams."""
    if not (text := tidy(sentence).strip()):
        raise InputError("--heading is empty")
    # A model's first state is unlike all others, so the sentence is read after a full stop.
    own, *dreams = (z[1:] for _, z in gather_states(run, [f". {text}"], DREAMS // 3, 0))
    centre, states = run.model.state.z_mean, torch.cat((own, *dreams))
    goal = (own.mean(0) + states.mean(0)) / 2 - centre

    def cosine(z: Tensor) -> Tensor:
        return F.cosine_similarity(
            (z - centre) @ run.geometry.whitening, goal @ run.geometry.whitening, dim=-1
        )

    scale = (cosine(own).mean() + cosine(states).mean()) / 2
    actions = fit_action_head(run, [text], [], token_gains(run, goal))
    cost = Cost(sentence, lambda z: cosine(z) / scale, actions, weight=weight, examples=[text])
    return replace(cost, target=target_of(run, cost.closeness))


# ---------------------------------------------------------------------------------------------
# Scoring.


def probabilities(run: Run, head: Head, text: str) -> Tensor:
    """For each token of a text, the head's probability that it belongs with the examples."""
    if not text:
        return torch.zeros(0)
    return head.logit(run.model.state(run.read(text))).sigmoid()


@guarded
def main() -> None:
    score(__doc__, open_head, probabilities)


if __name__ == "__main__":
    main()
