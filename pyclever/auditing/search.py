"""The nearest real example for each input: by gradients, and then by a search that needs none."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyclever.attacks.criterion import Goal
from pyclever.attacks.fmn import bisect, cleared
from pyclever.attacks.generators import Dice
from pyclever.attacks.min_norm import nearest
from pyclever.attacks.square import square
from pyclever.threat.balls import Balls

_CLEARLY_NEARER = 0.8  # The black-box search looks within this share of the best distance so far.
_ROUNDS = 6
_GROWTH = 4.0  # Of its radius, while there is no example at all.
# An example on the boundary can fall back with other rounding, and a random model's needs a lead that wins the vote.
_STRETCHES = (1.0, 1.0001, 1.001, 1.01, 1.03, 1.1, 1.3, 2.0)


@dataclass(frozen=True)
class Catch:
    points: Tensor  # (inputs, size) The input itself where there is no example.
    distances: Tensor  # inf where there is none.
    classes: Tensor  # -1 where there is none.
    by_black_box: Tensor


def hunt(goal: Goal, balls: Balls, dice: Dice, *, steps: int, queries: int) -> Catch:
    points, distances = nearest(goal, balls.resized(torch.zeros_like(balls.radii)), dice, steps=steps)
    white = distances.clone()
    if not goal.random:
        _search_blindly(goal, balls, dice, points, distances, queries)
    points, classes = _verified(goal, balls, cleared(goal, balls, points), distances.isfinite())
    return Catch(
        points, balls.distance(points).masked_fill(classes < 0, math.inf), classes, (distances < white) & (classes >= 0)
    )


def _search_blindly(goal: Goal, balls: Balls, dice: Dice, points: Tensor, distances: Tensor, queries: int) -> None:
    """Improve the points and distances in place. An input with an example stops at its first fruitless round."""
    span = balls.span()
    reach = span / _GROWTH**3  # Without an example, it grows until the ball holds the whole of the bounds.
    rows = torch.arange(len(balls), device=span.device)
    for _ in range(_ROUNDS):
        some = balls.resized(torch.where(distances.isfinite(), _CLEARLY_NEARER * distances, reach))[rows]
        found = square(goal[rows], some, dice[rows], shape=goal.victim.model.shape, queries=queries)
        won = goal[rows].read(found, gradient=False).won
        if won.any():
            winners = rows[won]
            points[winners], distances[winners] = bisect(
                goal[winners], balls[winners], found[won], some.distance(found)[won]
            )
        rows = rows[won | (distances[rows].isinf() & (reach[rows] < span[rows]))]
        reach = reach * _GROWTH
        if len(rows) == 0:
            return


def _verified(goal: Goal, balls: Balls, points: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor]:
    """The points that the real model gets wrong, within the bounds, and their classes."""
    kept, classes = balls.centers.clone(), torch.full_like(goal.labels, -1)
    for stretch in _STRETCHES:
        if not waiting.any():
            break
        trial = points if stretch == 1 else balls.clip(balls.centers.lerp(points, stretch))
        found = goal.victim.classes(trial)
        wrong = (found == goal.aims) if goal.aims is not None else (found != goal.labels) & (found >= 0)
        good = waiting & wrong & balls.resized(torch.full_like(balls.radii, math.inf)).contains(trial)
        kept[good], classes[good], waiting = trial[good], found[good], waiting & ~good
    return kept, classes
