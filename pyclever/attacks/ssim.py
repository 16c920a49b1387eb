"""An example within the ball that costs as little SSIM as possible."""

import math

import torch
from torch import Tensor

from pyclever.attacks.criterion import Criterion
from pyclever.attacks.generators import InputGenerators
from pyclever.attacks.objective import Objective
from pyclever.attacks.record import AttackRecord, Budget
from pyclever.metrics.similarity import ssim
from pyclever.threat.balls import Balls
from pyclever.threat.steps import steepest_step, unit, usable

_CROSSING = 0.2  # A step's size in radii, until the first example.
_SLIDING = 0.3  # From then on, as a share of the perturbation's length. It decays to zero.


def ssim_attack(objective: Objective, balls: Balls, *, shape: torch.Size, steps: int) -> Tensor:
    """Ascend a margin less a weight times (1 - SSIM), where each step's weight is the one that holds the margin.

    PGD first crosses the boundary. Steps then raise SSIM along it, and a Newton step returns to just beyond it.
    """
    width = balls.upper - balls.lower
    if not width.isfinite().all():
        raise ValueError("the SSIM attack needs finite bounds, which give SSIM its scale")

    def picture(points: Tensor) -> Tensor:
        return ((points - balls.lower) / width.clamp(min=1e-30)).view(-1, *shape)

    points, best, clean = balls.centers, balls.centers.clone(), picture(balls.centers)
    merit, crossed = torch.full_like(balls.radii, -math.inf), torch.zeros_like(balls.radii, dtype=torch.bool)
    for step in range(steps + 1):
        measured = objective.evaluate(points, gradient=True)
        if step == 0:  # An example that must survive noise, or a defence that it does not know, goes well beyond.
            level = measured.value.abs().nan_to_num(0.0, 0.0) * (0.5 if objective.random else 0.02)
        leaf = points.detach().requires_grad_()
        similarity = ssim(clean, picture(leaf))
        (easing,) = torch.autograd.grad(similarity.sum(), leaf)
        won = measured.won & (measured.value > level / 2 if objective.random else True)
        now = torch.where(won, similarity.detach(), measured.value)
        better = torch.where(won == crossed, now > merit, won)
        best[better], merit, crossed = points[better], torch.where(better, now, merit), crossed | won

        normal = unit(usable(balls, points, measured.gradient))
        along = unit(easing - (easing * normal).sum(1, keepdim=True) * normal)
        length = _SLIDING * (1 - step / steps) ** 2 * (points - balls.centers).norm(dim=1, keepdim=True)
        back = ((level - measured.value) / (measured.gradient * normal).sum(1)).nan_to_num(0.0, 0.0, 0.0)[:, None]
        crossing = max(_CROSSING, 2.5 / steps) * steepest_step(balls, points, measured.gradient)
        points = balls.project(
            points + torch.where(crossed[:, None], length * along * won[:, None] + back * normal, crossing)
        )
    return best


def _run(criterion: Criterion, balls: Balls, generators: InputGenerators, budget: Budget) -> Tensor:
    return ssim_attack(criterion, balls, shape=criterion.victim.model.shape, steps=budget.steps)


SSIM = AttackRecord(_run, "Crosses the boundary, and then raises SSIM along it. It needs finite bounds.", random=False)
