"""The continuous search behind `--mode mpc`: descend the energy of a whole imagined route.

Tokens are discrete, so each action is relaxed into a distribution q over tokens, and the predictor
is given q's mean embedding. A route holds one vector u for each step, which tilts that step's
tokens: q(a) is proportional to prior(a) * exp(u . embedding(a)).

    energy(route) = cost(imagined states) + gamma * (sum over the steps of KL(q, prior))

This is stationary where u = -(the cost's slope along the mean embedding) / gamma, so each
iteration moves the route part of the way there, and keeps the move if the energy fell.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from runs import Run
from wm import Predict

ITERATIONS = 2  # few, because each search starts from what the last one left
SHORTLIST = 256  # tokens that a relaxed action is made of


def descend(
    run: Run,
    imaginer: Callable[[], Predict],
    z: Tensor,
    log_q: Tensor,
    route: Tensor,
    cost: Callable[[Tensor], Tensor],
    gamma: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Improve a route (B, S, C) from state z (B, C), whose first step has the prior log_q (B, V).

    Returns the route, what it adds to the first step's logits (B, V), and its energy (B,) at the
    start and after each iteration.
    """
    model = run.model
    size = min(SHORTLIST, model.config.vocab)
    tokens = (log_q.exp() + run.frequency).topk(size).indices  # likely now, or at any time
    embeddings = model.action(tokens)  # (B, N, C)
    token_head = model.encoder.token_head[tokens].float()
    first = log_q.gather(1, tokens).log_softmax(-1)

    @torch.enable_grad()
    def follow(route: Tensor) -> tuple[Tensor, Tensor]:
        """A route's energy, and the way to the stationary route."""
        state, prior, divergence = z, first, torch.zeros_like(z[:, 0])
        predict, states, actions = imaginer(), [], []
        for tilt in (route @ embeddings.mT).requires_grad_().unbind(1):
            tilted = (prior + tilt).log_softmax(-1)
            divergence = divergence + (tilted.exp() * (tilted - prior)).sum(-1)
            actions.append((tilted.exp()[:, None] @ embeddings)[:, 0])
            state = predict(state, actions[-1])
            states.append(state)
            prior = (model.state.to_h(state)[:, None] @ token_head.mT)[:, 0].log_softmax(-1)
        costs = cost(torch.stack(states, dim=1))
        slopes = torch.stack(torch.autograd.grad(costs.sum(), actions), dim=1)
        return (costs + gamma * divergence).detach(), -slopes / gamma - route

    energy, direction = follow(route)
    energies, rate = [energy], torch.full_like(route[:, :1, :1], 0.7)
    for _ in range(ITERATIONS):
        trial = route + rate * direction
        energy, trial_direction = follow(trial)
        better = (energy < energies[-1])[:, None, None]
        route, direction = trial.where(better, route), trial_direction.where(better, direction)
        rate = rate.where(better, rate / 3)
        energies.append(energy.where(better[:, 0, 0], energies[-1]))
    tilt = (route[:, :1] @ embeddings.mT)[:, 0]
    tilt -= (tilt * first.exp()).sum(-1, keepdim=True)  # level with the tokens off the shortlist
    return route, torch.zeros_like(log_q).scatter_(1, tokens, tilt), torch.stack(energies, dim=1)
