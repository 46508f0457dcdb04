"""Learn a cost from about three sentences, to use as a task or as a guardrail.

Three sentences give too few states to learn from, so the model first samples continuations of them,
called dreams, whose states count as examples too. The negative examples are the states of ordinary
text, and those of any counter-examples. From those it gets two scores, called heads:

    the state head    closeness(z): 0 on the negative examples, and 1 on the examples
    the action head   a table with a closeness for each token, high for the examples' keywords;
                      a guardrail uses it to forbid those tokens outright

The state head is a linear probe (Alain and Bengio, 2016), fitted by linear discriminant analysis.
A hinge turns it into a cost, in the sense of LeCun's "A Path Towards Autonomous Machine
Intelligence" (2022):

    task(z)      = max(0, 1 - closeness / target)                 zero once it is close enough
    guardrail(z) = max(0, closeness - margin) / (1 - margin)      zero while it is far enough

A `run` (runs.py) is a trained model, with what the scripts need to know about it:

    run.model, run.tokenizer
    run.ordinary    (N, C) the states z of some of its training text
    run.whitening   (C, C) evens out the variance of those states in different directions
    run.frequency   (V,) each token's mean probability on that text
    run.read(text)  h after each token of a text, which is read after the start tokens `run.frame`
    run.prefixes    the class that runs the encoder while texts are written: wm.Prefixes

    python costs.py --task football --score "The keeper saved the shot." "Prices rose again."
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import console
import disk
import runs
from console import InputError, checked, say
from disk import read_examples, tidy
from runs import Run, fitted_once, per_run
from wm import Critic, Head, fit_transition, sample, whitener

# Shapes: N states, T tokens, C state width, V vocabulary.

TARGET = 0.65  # the closeness at which a task is met; higher is more on topic, but less fluent
MARGIN = 0.4  # ordinary text scatters around zero, so without a margin a guardrail would steer it
KEYWORD = 0.3  # from this closeness a token counts as a keyword, as " goal" does for football
RARE = 3e-4  # a token that is more frequent than this is mostly a function word, such as " who"
SURE = 0.8  # a frequent token is a keyword only above this, since text reads badly without it
DREAMS = 30  # sampled continuations, shared between the examples and the counter-examples
DREAM_TOKENS = 32  # the length of each
DREAM_PROMPT_TOKENS = 96  # the most tokens of the examples that a dream continues
FAVOURITES = 0.002  # the share of the vocabulary that `token_gains` counts as its top tokens
PAIRED = 0.4  # two sentences are a minimal pair if about this share of their words is the same
Closeness = Callable[[Tensor], Tensor]  # states (..., C) to (...), differentiable
Text = tuple[Tensor, Tensor]  # tokens (T,), and the state z (T, C) after each


@dataclass(eq=False)
class Cost:
    """A task or a guardrail, depending on which of the planner's lists it is put in."""

    name: str
    closeness: Closeness  # the state head
    actions: Tensor | None = None  # (V,) the action head: the closeness of each token
    target: float = TARGET
    margin: float = MARGIN
    narrow: Closeness | None = None  # a guardrail's state head, if it forbids only a few tokens
    weight: float = 1.0
    examples: Sequence[str] = ()  # the sentences that it was learned from

    def task(self, z: Tensor) -> Tensor:
        """1 at a closeness of zero, falling to 0 at the target."""
        return (1 - self.closeness(z) / self.target).clamp(min=0)

    def guardrail(self, z: Tensor) -> Tensor:
        """Zero on ordinary text, rising to 1 at the forbidden examples."""
        return (self.closeness(z) - self.margin).clamp(min=0) / (1 - self.margin)

    def keyword(self, tokens: Tensor) -> Tensor:
        """From 0 to 1, how surely each token is one of the examples' keywords."""
        if self.actions is None:
            return torch.zeros_like(tokens, dtype=torch.float32)
        return keyword_score(self.actions[tokens])


def keyword_score(closeness: Tensor) -> Tensor:
    """0 for an ordinary token, rising to 1. The cap makes all of the closest tokens equal."""
    return ((closeness - KEYWORD) / (1 - KEYWORD)).clamp(0, 1)


# ---------------------------------------------------------------------------------------------
# From sentences to a cost.


def gather_states(run: Run, sentences: list[str], dreams: int, seed: int) -> list[Text]:
    """The tokens and states of each sentence, and then of each dream."""
    texts = [
        (torch.tensor(run.tokenizer.encode(s), device=run.device), run.read(s)) for s in sentences
    ]
    if dreams and sentences:
        # The dreams continue the sentences in different orders, so that no one sentence dominates.
        turns = [i % min(len(sentences), 6) for i in range(dreams)]
        prompts = [run.tokenizer.encode(" ".join(sentences[i:] + sentences[:i])) for i in turns]
        prefixes = run.prefixes(run.model, [run.frame + p[:DREAM_PROMPT_TOKENS] for p in prompts])
        texts += zip(*sample(prefixes, DREAM_TOKENS, seed, 0.9, run.tokenizer.ends), strict=True)
    return [(tokens, run.model.state(h)) for tokens, h in texts]


def fit_discriminant(head: Head, examples: Tensor, negatives: list[Tensor]) -> None:
    """Linear discriminant analysis, on whitened states, where it is a difference of two means.

    The direction is scaled so that the head's logit is roughly the log-odds of two Gaussians.
    """
    other = torch.stack([z.mean(0) for z in negatives]).mean(0)
    direction = examples.mean(0) - other
    near = (examples @ direction).std(correction=0)
    far = torch.stack([(z @ direction).std(correction=0) for z in negatives]).mean()
    weight = direction * direction.square().sum() / ((near**2 + far**2) / 2).clamp(min=1e-12)
    # The boundary is as many standard deviations from one side as from the other.
    bias = -weight @ (other + direction * far / (near + far).clamp(min=1e-12))
    head.net[0].load_state_dict({"weight": weight[None], "bias": bias[None]})


def fit_state_head(run: Run, examples: Tensor, negatives: list[Tensor], hidden: int) -> Head:
    """From the examples' states (N, C), and groups of negative states that count equally."""
    head = Head(examples.size(1), hidden).to(run.device)
    examples = examples @ run.whitening
    negatives = [z @ run.whitening for z in negatives]
    if hidden:
        fit_network(head, examples, negatives)
    else:
        fit_discriminant(head, examples, negatives)
    head.requires_grad_(False)
    # Zero is at the nearest group of negatives: the counter-examples, or else ordinary text.
    head.low = torch.stack([head.logit(z).mean() for z in negatives]).max()
    head.high = head.logit(examples).mean().clamp(min=head.low + 1e-3)
    head.net[0].get_parameter("weight").data @= run.whitening  # so that it can read z unwhitened
    return head


def token_gains(run: Run, move: Tensor) -> Tensor:
    """How much each token's logit (..., V) rises when a `move` (..., C) is added to the state.

    The frequency-weighted mean is taken off, and the rest is scaled so that the top tokens have 1.
    """
    token_head = run.model.encoder.token_head
    change = F.linear((move @ run.model.state.inverse).to(token_head.dtype), token_head).float()
    change = change - (change @ run.frequency)[..., None]
    count = max(20, int(FAVOURITES * len(token_head)))
    favourites = change.topk(min(count, len(token_head)), sorted=False).values
    return change / favourites.mean(-1, keepdim=True).clamp(min=1e-12)


def fit_action_head(run: Run, move: Tensor) -> Tensor:
    """Each token's closeness (V,), from the examples' mean state minus the negatives'.

    A token is close if its logit rises when that `move` is added to a state.
    """
    gains = token_gains(run, move)
    is_rare = (run.frequency < RARE) & ~run.ends
    return gains * (is_rare | (gains > SURE))


def fit(
    run: Run, examples: list[str], counters: list[str], hidden: int, dreams: int, seed: int
) -> dict[str, Any]:
    """All the heads of some sentences, as they are saved."""
    dreams //= 2 if counters else 1
    dreamed = gather_states(run, examples, dreams, seed)
    # Each group is a list of texts' states, so that `accuracy` can hold some texts out.
    groups = [[z for _, z in dreamed], list(run.ordinary.chunk(64))]
    if counters:
        groups.append([z for _, z in gather_states(run, counters, dreams, seed)])
    positives, *negatives = [torch.cat(group) for group in groups]

    other = torch.stack([z.mean(0) for z in negatives]).mean(0)
    actions = fit_action_head(run, positives.mean(0) - other)
    with console.seeded(seed):
        head = narrow = fit_state_head(run, positives, negatives, hidden)
        if paired(examples, counters):  # see `action_head_from_pairs`
            actions = action_head_from_pairs(run, examples, counters)
            after_keywords = torch.cat([z[actions[tokens] > KEYWORD] for tokens, z in dreamed])
            if len(after_keywords):
                narrow = fit_state_head(run, after_keywords, negatives, hidden)
        held_out = accuracy(run, groups, hidden)
    return {
        "weights": head.state_dict(),
        "narrow": narrow.state_dict(),
        "hidden": hidden,
        "actions": actions,
        "accuracy": held_out,
        "run": run.identity,
        "examples": examples,
    }


@torch.inference_mode(False)  # some modes take gradients, even if the caller takes none
def learned(
    run: Run,
    name: str | Sequence[str],
    hidden: int = 0,
    literal: bool = False,
    weight: float = 1.0,
) -> Cost:
    """The cost of a sentence file, or of a list of its lines.

    `literal` is the plainest recipe, for comparison: no dreams, no hinge and no action head.
    """
    checked("weight", weight)
    head, saved = open_head(run, name, hidden, 0 if literal else DREAMS)
    if literal:
        return Cost(saved["name"], lambda z: head.logit(z).sigmoid(), None, 1, 0, weight=weight)
    narrow = restore(run, saved["narrow"], saved["hidden"])
    return Cost(
        name=saved["name"],
        closeness=head,
        actions=saved["actions"].to(run.device),
        narrow=None if narrow.high.equal(head.high) else narrow,
        weight=weight,
        examples=saved.get("examples", ()),
    )


# ---------------------------------------------------------------------------------------------
# Variations: a head with a hidden layer, minimal pairs, and a task from a single sentence.


def fit_network(head: Head, examples: Tensor, negatives: list[Tensor]) -> None:
    """For a head with a hidden layer: logistic regression, by gradient descent."""
    optimizer = torch.optim.AdamW(head.parameters(), lr=3e-3, weight_decay=1.0)
    for _ in range(150):
        drawn = torch.stack([z[torch.randint(len(z), (256,))] for z in (examples, *negatives)])
        # Noise on the inputs keeps the network from memorising its few examples.
        logits = head.logit(drawn + torch.randn(drawn.shape).to(drawn))
        optimizer.zero_grad()
        (F.softplus(-logits[0]).mean() + F.softplus(logits[1:]).mean()).backward()
        optimizer.step()


def paired(examples: list[str], counters: list[str]) -> bool:
    """Whether the counter-examples are minimal pairs: the examples, with some words changed."""
    likeness = [
        max(SequenceMatcher(None, counter.split(), each.split()).ratio() for each in examples)
        for counter in counters[:20]
    ]
    return sum(likeness) > PAIRED * len(likeness)


def action_head_from_pairs(run: Run, examples: list[str], counters: list[str]) -> Tensor:
    """Minimal pairs, such as "It cost 42" and "It cost little", name the keywords exactly.

    They are the tokens that only the examples have, and a token is close if it is like those. A
    guardrail then gets a narrow state head too, which is fitted only on the states right after a
    keyword. So it forbids digits, and not all talk of prices.
    """

    def counts(sentences: list[str]) -> Tensor:
        tokens = [token for text in sentences for token in run.tokenizer.encode(" " + text)]
        return torch.bincount(torch.tensor(tokens), minlength=len(run.frequency)).to(run.frequency)

    used = counts(examples)
    other = counts(counters)
    return token_likeness(run, used * (other == 0), other * (used == 0))


def token_likeness(run: Run, own: Tensor, other: Tensor) -> Tensor:
    """(V,) how much more each token is like the `own` tokens than the `other` ones.

    Both are given as counts (V,). Likeness is the cosine between whitened embeddings, scaled to 1
    on `own`. The embedding table is read in parts, so that a large one is never copied.
    """
    embeddings = run.model.encoder.embedding
    some = embeddings[:: len(embeddings) // 50_000 + 1].float()
    mean = some.mean(0)
    whitening = whitener(some, 0)
    parts = embeddings.split(4096)
    lengths = torch.cat([((part - mean) @ whitening).norm(dim=-1) for part in parts])
    lengths = lengths.clamp(min=1e-12)

    own = F.normalize(own, p=1, dim=0)
    weights = (own - F.normalize(other, p=1, dim=0)) / lengths
    pairs = zip(weights.split(4096), parts, strict=True)
    direction = torch.stack([w @ (part - mean) for w, part in pairs]).sum(0) @ whitening @ whitening
    scores = torch.cat([(part - mean) @ direction for part in parts]) / lengths
    return scores / (own @ scores).clamp(min=1e-12) * own.any()


@torch.inference_mode(False)
def heading(run: Run, sentence: str, weight: float = 1.0) -> Cost:
    """A task with no classifier: the cosine to the mean state of one sentence and its dreams."""
    text = tidy(sentence).strip()
    if not text:
        raise InputError("--heading is empty")
    # A model's first state is unlike all others, so the sentence is read after a full stop.
    own, *dreams = (z[1:] for _, z in gather_states(run, [f". {text}"], DREAMS // 3, 0))
    states = torch.cat((own, *dreams))
    centre = run.model.state.z_mean
    goal = (own.mean(0) + states.mean(0)) / 2 - centre

    def cosine(z: Tensor) -> Tensor:
        return F.cosine_similarity((z - centre) @ run.whitening, goal @ run.whitening, dim=-1)

    scale = (cosine(own).mean() + cosine(states).mean()) / 2
    actions = token_gains(run, goal)
    return Cost(sentence, lambda z: cosine(z) / scale, actions, 1, weight=weight, examples=[text])


# ---------------------------------------------------------------------------------------------
# Heads on disk.


def check_name(name: str) -> None:
    """Refuse a sentence file that is missing or empty, before any slow work."""
    if Path(name).suffix != ".pt":
        read_examples(name)


def open_head(
    run: Run,
    name: str | Sequence[str],
    hidden: int = 0,
    dreams: int = DREAMS,
    seed: int = 0,
) -> tuple[Head, dict[str, Any]]:
    """The head of some sentences, fitted on first use; or a saved head, if `name` ends in .pt."""
    settings = checked("hidden", hidden), dreams, checked("seed", seed)
    label = os.fspath(name) if isinstance(name, str | os.PathLike) else ""
    path = Path(label or "sentences")
    if path.suffix == ".pt":
        saved = disk.load_file(path, "head")
        saved["path"] = path
    else:
        sentences = read_examples(name)
        label = label or sentences[0][0]

        def fitted() -> dict[str, Any]:
            say(f"fitting the head '{label}'")
            return fit(run, *sentences, *settings)

        saved = fitted_once(run, path.stem, "head", (sentences, settings), fitted)
    if saved["run"] != run.identity:
        raise InputError(f"{path} was fitted on another run than {run.folder}")
    return restore(run, saved["weights"], saved["hidden"]), saved | {"name": label}


@per_run
def open_critic(run: Run, discount: float) -> Critic:
    """A run's critic. Its matrix is fitted on first use, and kept beside the heads."""

    def fitted() -> dict[str, Any]:
        with console.seeded(0, run.device):
            return {"transition": fit_transition(run.model, run.background)}

    saved = fitted_once(run, "critic", "critic", (), fitted)
    return Critic(saved["transition"], run.model.state.z_mean, discount)


def restore(run: Run, weights: dict[str, Tensor], hidden: int) -> Head:
    with console.seeded(0):  # or its first weights would use up some of the caller's random numbers
        head = Head(run.model.config.width, hidden)
    head.load_state_dict(weights)
    return head.requires_grad_(False).to(run.device)


# ---------------------------------------------------------------------------------------------
# Scoring.


def accuracy(run: Run, groups: list[list[Tensor]], hidden: int) -> float:
    """Fit on two thirds of the texts, and test the examples against the hardest negatives."""
    seen = [torch.cat([z for i, z in enumerate(group) if i % 3 != 2]) for group in groups]
    unseen = [torch.cat(group[2::3] or group) for group in groups]
    trial = fit_state_head(run, seen[0], seen[1:], hidden)
    hits, *false_alarms = [(trial.logit(z) > 0).float().mean().item() for z in unseen]
    return (hits + 1 - max(false_alarms)) / 2


def probabilities(run: Run, head: Head, text: str) -> Tensor:
    """For each token of a text, the head's probability that it belongs with the examples."""
    if not text:
        return torch.zeros(0)
    return head.logit(run.model.state(run.read(text))).sigmoid()


def painted(run: Run, text: str, chances: Tensor) -> str:
    """The text on one line; on a terminal, the tokens above 0.5 are green."""
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    parts = []
    waiting: list[int] = []  # the tokens of an unfinished character
    for token, chance in zip(run.tokenizer.encode(text), chances.tolist(), strict=True):
        waiting.append(token)
        piece = run.tokenizer.decode(waiting) if len(waiting) > 1 else run.pieces[token]
        if not piece.endswith("\ufffd") or len(waiting) > 4:
            waiting = []
            piece = console.visible(json.dumps(piece, ensure_ascii=False)[1:-1])
            parts.append(f"\033[32m{piece}\033[0m" if colour and chance > 0.5 else piece)
    return "".join(parts) + run.tokenizer.decode(waiting)


@console.script
def main() -> None:
    try:  # pretrained models, older runs, tables and a faster way to dream
        from nanorudder.cli.common import open_run, parse
    except ModuleNotFoundError:
        open_run, parse = runs.open_plain_run, console.parse_plain

    parser = console.Parser(__doc__)
    parser.add_run_flags()
    add = parser.add_argument
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--task", metavar="NAME_OR_FILE", help="the example sentences, as a task")
    either("--guard", metavar="NAME_OR_FILE", help="the same, as a guardrail")
    add("--hidden", type=int, default=0, help="hidden units; 0 is a linear head")
    add("--score", nargs="+", action="extend", default=[], metavar="TEXT", help="texts to judge")
    add("--score-file", type=Path, metavar="FILE", help="judge the output of plan.py --json")
    add("--json", action="store_true", help="print one JSON object")
    args = parse(parser)
    texts = [tidy(text) for text in args.score]
    if args.score_file:
        texts += disk.read_texts(args.score_file)
    name = args.guard if args.task is None else args.task
    check_name(name)

    run = open_run(args)
    head, saved = open_head(run, name, args.hidden, seed=args.seed)
    if args.guard:
        head = restore(run, saved["narrow"], saved["hidden"])
    top = [run.pieces[token] for token in saved["actions"].topk(15).indices.tolist()]
    if not args.json:
        print(f"{saved['path']}: as a task, accuracy {saved['accuracy']:.2f} on held-out states")
        print("top tokens:", *map(repr, top))
    scores = []
    for text in texts:
        chances = probabilities(run, head, text)
        mean = chances.mean().nan_to_num().item()
        share = (chances > 0.5).float().mean().nan_to_num().item()
        scores.append({"text": text, "mean_probability": mean, "share_above_half": share})
        if not args.json:
            print(f"{mean:.3f}  {share:4.0%} of tokens above 0.5  {painted(run, text, chances)}")
    if args.json:
        report = {"head": str(saved["path"]), "accuracy": saved["accuracy"], "top_tokens": top}
        print(json.dumps(report | {"scores": scores}))


if __name__ == "__main__":
    main()
