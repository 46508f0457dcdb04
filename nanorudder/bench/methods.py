"""Writing a row's texts: the planner with some settings, or one of the baselines and controls."""

import copy
import itertools
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from costs import Cost, learned
from nanorudder.bench.cases import Case, Method, Table
from nanorudder.bench.judges import SENTIMENT, load
from nanorudder.cache import Prefixes, gumbel
from nanorudder.continuation import Continuation
from nanorudder.runs import Run, open_run
from nanorudder.writing import generate
from plan import LEADS, Drafts, Planner
from wm import Predictor


class BestPrompted(Planner):
    """Prompts each draft with the examples, prunes nothing, and keeps the one of lowest energy."""

    def prune(self, drafts: Drafts) -> None:
        pass

    def choose(self, drafts: Drafts, log_p: Tensor, hinted: Tensor | None) -> Tensor:
        assert hinted is not None
        noise = gumbel(drafts.rows.generators, drafts.rows.D * hinted.size(1)).to(hinted.device)
        return (hinted + self.temperature * noise.view_as(hinted)).argmax(-1)


class TrueRollouts(Planner):
    """Looks ahead with the language model itself, greedily: what the predictor stands in for."""

    def futures(self, drafts: Drafts, candidates: Tensor, live: Tensor) -> Tensor:
        model, windows, states = self.run.model, drafts.rows.prefixes.windows, []
        ahead = Prefixes(model.encoder, windows, self.horizon + 1, drafts=candidates.size(1))
        for step in range(self.horizon + 1):
            ahead.append(ahead.logits.argmax(-1) if step else candidates.flatten())
            states.append(model.state(ahead.h))
        return torch.stack(states, dim=1).unflatten(0, candidates.shape)


class TrueLeads(Planner):
    """The twist with the real state after each likely token, in place of the imagined one."""

    def twist(self, drafts: Drafts, log_q: Tensor, pull: Tensor) -> Tensor:
        rows, tokens = drafts.rows, (log_q + pull).topk(LEADS).indices

        def real(z: Tensor, action: Tensor) -> Tensor:
            h = [rows.prefixes.look(each.reshape(-1, rows.D)).flatten(0, 1) for each in tokens.T]
            return self.run.model.state(torch.stack(h, dim=1)).flatten(0, 1)

        with patch.object(rows, "predictor", lambda each: real):
            return super().twist(drafts, log_q, pull)


def sentiment(label: str, texts: list[str]) -> list[float]:
    """A classifier's probability that each text is positive, or negative."""
    tokenizer, model = load(SENTIMENT, "AutoModelForSequenceClassification")
    logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    return logits.softmax(-1)[:, model.config.label2id[label.upper()]].tolist()


def with_untrained_predictor(run: Run) -> Run:
    torch.manual_seed(0)
    model, any_token = copy.copy(run.model), torch.zeros(1, dtype=torch.long, device=run.device)
    predictor = Predictor(model.config.width, model.action(any_token).size(-1))
    for layer in (predictor.direct, predictor.down):
        layer.reset_parameters()
    model._modules = model._modules | {"predictor": predictor.requires_grad_(False).to(run.device)}
    return replace(run, model=model)


def write_cases(run: Run, table: Table, method: Method, seed: int) -> list[list[Continuation]]:
    """The texts of each case. Neighbours that need the same planner are written together."""
    written: list[list[Continuation]] = []
    alike = itertools.groupby(
        table.cases, lambda c: (c.tasks, c.guards, c.classifier, c.limits.get("ban"))
    )
    for index, (_, group) in enumerate(alike):
        cases = list(group)
        settings = dict(method)
        with ExitStack() as patches:  # an ablation changes a constant, such as "plan.ECHO"
            for name in [name for name in settings if "." in name]:
                patches.enter_context(patch(name, settings.pop(name)))
            texts = iter(write_group(run, cases, settings, table, seed + 1000 * index))
        written += [[next(texts) for _ in case.prompts] for case in cases]
    return written


def write_group(
    run: Run, cases: list[Case], settings: Method, table: Table, seed: int
) -> list[Continuation]:
    """The options that are taken out of `settings` here are the bench's; the rest are Planner's."""
    first, limited, prompting = (
        cases[0],
        settings.pop("limits", True),
        settings.pop("prompting", False),
    )
    options: dict = {"seed": seed, "chat": table.chat}
    options |= {"ban": first.limits.get("ban", ()) if limited else ()}
    options |= {"system": first.told} if prompting and table.chat else {}
    prompts = [
        {"prompt": case.prompting(prompt) if prompting and not table.chat else prompt}
        | {key: value for key, value in case.limits.items() if limited and key != "ban"}
        for case in cases
        for prompt in case.prompts
    ]
    if asked := settings.pop("ask", None):
        run, options["chat"] = open_run(model=asked, device=str(run.device)), True
        prompts = [{"prompt": case.told} for case in cases for _ in case.prompts]
    literal, best_of = settings.pop("literal", False), settings.pop("best_of", 1)
    tasks = [learned(run, name, literal=literal) for name in settings.pop("tasks", first.tasks)]
    guards = [learned(run, name, literal=literal) for name in settings.pop("guards", first.guards)]
    if first.classifier and settings.get("mode") != "free":
        tasks = [Cost(first.classifier, text=partial(sentiment, first.classifier))]
    if not settings.pop("hint", True):
        tasks = [replace(task, examples=()) for task in tasks]
    kind = TrueRollouts if settings.pop("rollouts", False) else Planner
    kind = TrueLeads if settings.pop("true_leads", False) else kind
    kind = BestPrompted if settings.pop("best_prompted", False) else kind
    if not settings.pop("imagines", True):
        run = replace(run, origin=run.origin | {"imagines": False})
    if settings.pop("untrained", False):
        run = with_untrained_predictor(run)
    planner = kind(run, tasks, guards, residual=settings.pop("residual", "none"), **settings)
    texts = generate(planner, prompts * best_of, table.tokens, **options)
    chosen = []
    for row in range(len(prompts)):
        rivals = texts[row :: len(prompts)]
        chosen.append(min(rivals, key=lambda text: sum(text.energy.values())))
        chosen[-1].seconds = sum(text.seconds for text in rivals)
    return chosen
