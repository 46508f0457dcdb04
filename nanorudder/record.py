"""The figures in a text's `steps`: what the world model expected of a token, and what came of it.

No decision reads them, so they are worked out for many tokens at once, unless someone is watching.
"""

from typing import Any

import torch
from torch import Tensor

from nanorudder.protocol import Planning
from nanorudder.research.variants import Predictors, Variant
from wm import surprise

WAITING = 512  # tokens, over all the rows, that may wait for their figures


class Record:
    def __init__(self, planner: Planning) -> None:
        self.planner = planner
        self.records: list[dict[str, Any]] = []
        self.tensors: list[list[Tensor]] = []

    def add(self, predictor: Predictors, records: list[dict[str, Any]], *tensors: Tensor) -> None:
        """For each row: its record, the state before, the token, its log p, and the state after."""
        self.predictor = predictor
        self.records += records
        self.tensors.append([tensor.clone() for tensor in tensors])
        # A variant has another predictor at every step.
        if len(self.records) >= WAITING or isinstance(self.planner.run.model, Variant):
            self.review()

    @torch.no_grad()
    def review(self) -> None:
        if not self.records:
            return
        before, tokens, log_p, z = map(torch.cat, zip(*self.tensors, strict=True))
        predict = self.predictor(torch.arange(len(z), device=z.device))
        predicted = predict(before, self.planner.run.model.action(tokens))
        expected, cost = self.planner.cost(torch.stack((predicted, z))[:, :, None])
        figures = {
            "predicted_energy": expected - self.planner.gamma * log_p,
            "cost": cost,
            "surprise": surprise(predicted, z),
        }
        table = torch.stack(list(figures.values()), dim=1).tolist()
        for record, values in zip(self.records, table, strict=True):
            record.update(zip(figures, values, strict=True))
        self.records, self.tensors = [], []
