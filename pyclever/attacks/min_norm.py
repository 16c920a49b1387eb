"""The nearest example over all classes: a short search toward each promising rival, and a long one for the best."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyclever.attacks.criterion import Criterion
from pyclever.attacks.fmn import bisect, cleared, cross, fmn
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.record import AttackRecord, Budget
from pyclever.threat.balls import Balls
from pyclever.threat.steps import shortest

_RANKED = 100  # The likeliest classes, which a gradient each ranks by distance.
_FIRST_RIVALS = 5
_BEST_RIVALS = 2
# Adversarial training flattens a model near its data and hides nearer examples behind that. So some searches start
# from noise: (the rival's rank, the noise as a share of the bounds' width).
_NOISY_STARTS = ((0, 0.3), (1, 0.3), (0, 1.0))


def nearest_example(
    criterion: Criterion, balls: Balls, generators: InputGenerators, *, steps: int
) -> tuple[Tensor, Tensor]:
    """The examples and their distances; inf where there is none. One within its radius ends the search."""
    criterion = replace(criterion, loss="margin")
    target_classes = (
        criterion.target_classes[:, None] if criterion.target_classes is not None else _promising(criterion, balls)
    )
    starts = [*((rank, 0.0) for rank in range(target_classes.shape[1])), *_NOISY_STARTS]
    target_classes = target_classes[:, [rank % target_classes.shape[1] for rank, _ in starts]]
    everyone = torch.arange(len(balls), device=target_classes.device)
    points = balls.centers[:, None].repeat(1, target_classes.shape[1], 1)
    distances = torch.full_like(target_classes, math.inf, dtype=points.dtype)

    def advance(columns: Tensor, count: int, start: Tensor | None) -> None:
        rows = (distances.amin(1) > balls.radii).nonzero().flatten()
        if len(rows) == 0:
            return
        at = rows, columns[rows]
        aimed, some = replace(criterion[rows], target_classes=target_classes[at]), balls[rows]
        found = (
            bisect(aimed, some, *cross(aimed, some, start[rows], generators[rows]))
            if start is not None
            else (points[at], distances[at])
        )
        points[at], distances[at] = fmn(aimed, some, *found, steps=count)

    for column, (_, noise) in enumerate(starts):
        offsets = noise * balls.scale()[:, None] * (2 * generators.uniform(points.shape[2]) - 1)
        advance(torch.full_like(everyone, column), max(1, steps // 4), balls.clip(balls.centers + offsets))
    for columns in distances.argsort(dim=1, stable=True).T[:_BEST_RIVALS]:
        advance(columns, steps, None)
    best = everyone, distances.argmin(1)
    return bisect(criterion, balls, points[best], distances[best])


def _promising(criterion: Criterion, balls: Balls) -> Tensor:
    """The rivals (inputs, few) that a linear model would reach first."""
    rivals, estimates = criterion.rivals(_RANKED), []
    for target_classes in rivals.T:
        measured = replace(criterion, target_classes=target_classes).evaluate(balls.centers, gradient=True)
        moves = shortest(balls, balls.centers, measured.gradient, -measured.value) - balls.centers
        reached = (moves * measured.gradient).sum(1) >= -0.999 * measured.value
        estimates.append(torch.where(reached, balls.distance(balls.centers + moves), math.inf))
    return rivals.gather(1, torch.stack(estimates, dim=1).argsort(dim=1, stable=True)[:, :_FIRST_RIVALS])


def _run(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget) -> Tensor:
    criterion = replace(criterion, persistent=False)
    points, _ = nearest_example(criterion, balls, generators, steps=budget.steps)
    return balls.project(cleared(criterion, balls, points))


FMN = AttackRecord(
    _run,
    "A minimum-norm search. It ranks the 100 likeliest rivals by linearised distance, runs "
    "[FMN](https://arxiv.org/abs/2102.12827) briefly toward the best five and from three noisy starts, pursues the "
    "best two, and bisects. It then steps clear of rounding errors. Up to that, it is exact on a linear classifier.",
    random=False,
)
