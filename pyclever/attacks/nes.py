"""PGD on gradients that are estimated from the outputs alone (NES: Ilyas et al. 2018, arXiv 1804.08598)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyclever.arguments import positive_integer
from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.objective import LossAndGradient, Objective
from pyclever.attacks.pgd import cosine_schedule, pgd
from pyclever.attacks.record import AttackRecord, Budget
from pyclever.threat.balls import Balls

_PROBE = 0.5  # Of the ball's radius. Long enough to see through rounding and small steps in the model.
_PATCHES = 16  # Along an image's shorter side, by default.
_FEW_STEPS = 40  # Fewer are made longer, so that they still reach the ball's edge.
_ELEMENTS = 2**22  # Of the probes that are held at once.


def nes(
    objective: Objective,
    balls: Balls,
    generators: InputGenerators,
    *,
    shape: torch.Size,
    time: int | None,
    queries: int,
    samples: int,
    patch: int | None,
) -> Tensor:
    """A step costs `samples` opposite pairs and one query more. A direction is constant on patches, and over time."""
    samples = min(samples, (queries - 2) // 2)
    if samples < 1:
        raise ValueError("NES needs at least 4 queries, times eot for a random model")
    sides = [length if axis == time else 1 for axis, length in enumerate(shape)]
    if len(shape) > 2:
        sides[-2:] = [patch or max(1, min(shape[-2:]) // _PATCHES)] * 2
    counts = [-(-length // side) for length, side in zip(shape, sides, strict=True)]
    places = torch.arange(math.prod(counts), device=generators.device).view(counts)
    for axis, (length, side) in enumerate(zip(shape, sides, strict=True)):
        places = places.index_select(axis, torch.arange(length, device=generators.device) // side)
    estimated = _Estimated(objective, balls, generators, places.flatten(), math.prod(counts), samples)
    steps = (queries - 1) // (2 * samples + 1)
    rates = [rate * max(1, _FEW_STEPS / steps) for rate in cosine_schedule(steps)]
    return pgd(estimated, balls, balls.centers, rates=rates, momentum=0.9)


@dataclass(frozen=True)
class _Estimated:
    objective: Objective
    balls: Balls
    generators: InputGenerators
    places: Tensor  # For each element, its patch.
    patches: int
    samples: int

    @property
    def random(self) -> bool:
        return self.objective.random

    def __getitem__(self, inputs: Tensor) -> "_Estimated":
        return replace(
            self, objective=self.objective[inputs], balls=self.balls[inputs], generators=self.generators[inputs]
        )

    def evaluate(self, points: Tensor, *, gradient: bool) -> LossAndGradient:
        measured = self.objective.evaluate(points, gradient=False)
        if not gradient:
            return measured
        slope, rows = torch.zeros_like(points), (~measured.won | self.random).nonzero().flatten()
        if len(rows):
            slope[rows] = self[rows]._estimate(points[rows])
        return replace(measured, gradient=slope)

    def _estimate(self, points: Tensor) -> Tensor:
        count, size = points.shape
        lengths = (_PROBE * self.balls.radii / size ** (1 / max(self.balls.norm, 2)))[:, None, None]
        total = points.new_zeros(count, self.patches)
        for signs in (
            self.generators.signs(self.samples, self.patches).to(points).split(max(1, _ELEMENTS // points.numel()), 1)
        ):
            moves, owners = lengths * signs[:, :, self.places], torch.arange(count, device=points.device)
            probing = self.objective[owners.repeat_interleave(signs.shape[1])]
            ahead, behind = (
                probing.evaluate(self.balls.clip(points[:, None] + side * moves).flatten(0, 1), gradient=False).value
                for side in (1, -1)
            )
            total += ((ahead - behind).nan_to_num(0.0, 0.0, 0.0).view(count, -1, 1) * signs).sum(1)
        return total[:, self.places]


def _run(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget, **options: Any) -> Tensor:
    model, queries = criterion.victim.model, budget.queries // criterion.victim.draws
    time = None if model.layout is None else model.layout.index("T")
    return nes(criterion, balls, generators, shape=model.shape, time=time, queries=queries, **options)


NES = AttackRecord(
    _run,
    "PGD on gradients that are [estimated from outputs](https://arxiv.org/abs/1804.08598). `samples` is the opposite "
    "pairs of a step, and `patch` the side of the squares that move together, by default a sixteenth of the image.",
    {"samples": (10, positive_integer), "patch": (None, positive_integer)},
    budget="queries",
    needs_gradients=False,
)
