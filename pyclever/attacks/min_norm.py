"""The nearest example over all classes: a short search toward each promising rival, and a long one for the best."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyclever.attacks.criterion import Goal
from pyclever.attacks.fmn import bisect, cross, fmn
from pyclever.attacks.generators import Dice
from pyclever.threat.balls import Balls
from pyclever.threat.steps import shortest

_RANKED = 100  # The likeliest classes, which a gradient each ranks by distance.
_ENTRANTS = 5
_FINALISTS = 2
# Adversarial training flattens a model near its data and hides nearer examples behind that. So some searches start
# from noise: (the rival's rank, the noise as a share of the bounds' width).
_NOISY_STARTS = ((0, 0.3), (1, 0.3), (0, 1.0))


def nearest(goal: Goal, balls: Balls, dice: Dice, *, steps: int) -> tuple[Tensor, Tensor]:
    """The examples and their distances; inf where there is none. One within its radius ends the search."""
    goal = replace(goal, loss="margin")
    aims = goal.aims[:, None] if goal.aims is not None else _promising(goal, balls)
    starts = [*((rank, 0.0) for rank in range(aims.shape[1])), *_NOISY_STARTS]
    aims = aims[:, [rank % aims.shape[1] for rank, _ in starts]]
    everyone = torch.arange(len(balls), device=aims.device)
    points = balls.centers[:, None].repeat(1, aims.shape[1], 1)
    distances = torch.full_like(aims, math.inf, dtype=points.dtype)

    def advance(columns: Tensor, count: int, start: Tensor | None) -> None:
        rows = (distances.amin(1) > balls.radii).nonzero().flatten()
        if len(rows) == 0:
            return
        at = rows, columns[rows]
        aimed, some = replace(goal[rows], aims=aims[at]), balls[rows]
        found = (
            bisect(aimed, some, *cross(aimed, some, start[rows], dice[rows]))
            if start is not None
            else (points[at], distances[at])
        )
        points[at], distances[at] = fmn(aimed, some, *found, steps=count)

    for column, (_, noise) in enumerate(starts):
        offsets = noise * balls.scale()[:, None] * (2 * dice.uniform(points.shape[2]) - 1)
        advance(torch.full_like(everyone, column), max(1, steps // 4), balls.clip(balls.centers + offsets))
    for columns in distances.argsort(dim=1, stable=True).T[:_FINALISTS]:
        advance(columns, steps, None)
    best = everyone, distances.argmin(1)
    return bisect(goal, balls, points[best], distances[best])


def _promising(goal: Goal, balls: Balls) -> Tensor:
    """The rivals (inputs, few) that a linear model would reach first."""
    rivals, estimates = goal.rivals(_RANKED), []
    for aims in rivals.T:
        reading = replace(goal, aims=aims).read(balls.centers, gradient=True)
        moves = shortest(balls, balls.centers, reading.gradient, -reading.value) - balls.centers
        reached = (moves * reading.gradient).sum(1) >= -0.999 * reading.value
        estimates.append(torch.where(reached, balls.distance(balls.centers + moves), math.inf))
    return rivals.gather(1, torch.stack(estimates, dim=1).argsort(dim=1, stable=True)[:, :_ENTRANTS])
