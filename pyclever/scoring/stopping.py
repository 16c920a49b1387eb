"""Stopping once further points are unlikely to lower a score. docs/stopping.md has the rule and its measured error.

The batches stay as many and double in size, so an input that stops has the score of a call with fewer samples.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyclever.arguments import positive_number
from pyclever.fit.api import table_fitter
from pyclever.fit.result import DEFAULT_PENALTY
from pyclever.scoring.screening import Candidates, share_of_repeats

_FEWEST_POINTS, _MOST_POINTS = 100, 2**14  # At a checkpoint. Up to the last, every point's norm is kept.
_GROWTH = 0.6  # Of the endpoint, in standard deviations of the maxima, each time the batches grow by a factor of e.
_REPEAT_SLACK = 0.3  # Repeated norms mean few linear regions, and the next may be far steeper.
_HEAVY_TAIL, _TAIL_SLACK = 1.7, 1.5  # A largest norm of this many medians, and the factor by which it may yet grow.
# A kink that one point in thousands crosses is crossed by one in dozens of a wider ball.
_WIDER, WIDER_POINTS = 1.5, 64
_MOST_DRIFT = 1.1  # All norms may rise with the radius, which is no sign of such a kink. This much of it is discounted.


def parse_tolerance(tolerance: Any) -> float | None:
    return None if tolerance is None else positive_number("tolerance", tolerance, most=1)


def checkpoints(batches: int, samples: int) -> list[int]:
    """The numbers of points after which an input may stop."""
    sizes = (2**power for power in range(1, (samples - 1).bit_length()))
    return [batches * size for size in sizes if _FEWEST_POINTS <= batches * size <= _MOST_POINTS]


class StoppingRule:
    """For one block of inputs, and a budget of `total` points in so many batches."""

    def __init__(self, batches: int, total: int, tolerance: float) -> None:
        self._batches, self._total, self._tolerance = batches, total, tolerance
        self._wider: Tensor | None = None

    def settled(self, candidates: Candidates) -> Tensor:
        """(inputs,) True where the score is within the tolerance of the one that is forecast for the whole budget."""
        margins, norms = candidates.margins, candidates.norms
        maxima = norms.unflatten(2, (self._batches, -1)).amax(3)
        table = table_fitter(margins.loop.backend.NAME)(maxima.flatten(0, 1).cpu().double().numpy(), DEFAULT_PENALTY)
        endpoint = torch.from_numpy(table[:, 0]).to(norms).view(norms.shape[:2])
        forecast = endpoint + _GROWTH * maxima.std(2) * math.log(self._total / norms.shape[2])

        top, median = maxima.amax(2), norms.median(2).values
        wider_least, wider_median, wider_top = self._in_wider_balls(candidates)
        linear = top.maximum(wider_top) <= (1 + 1e-5) * norms.amin(2).minimum(wider_least)
        forecast *= 1 + _REPEAT_SLACK * share_of_repeats(norms).masked_fill(linear, 0)
        forecast = torch.where(top > _HEAVY_TAIL * median, _TAIL_SLACK * forecast, forecast)
        beyond = wider_top / (wider_median / median).nan_to_num(1.0).clamp(1, _MOST_DRIFT)
        forecast = forecast.maximum((endpoint + beyond) / 2)  # The ball itself may never reach that region.

        def score(steepest: Tensor) -> Tensor:
            scores = (margins.values / steepest.maximum(candidates.anchors)).masked_fill(~candidates.alive, math.inf)
            return scores.amin(1).minimum(margins.balls.radii)

        # Where no gradient has been seen, only the whole budget can say that there is none. NaN stops nothing either.
        unseen = (candidates.alive & (top == 0)).any(1)
        return ~unseen & (score(endpoint) <= (1 + self._tolerance) * score(forecast))

    def _in_wider_balls(self, candidates: Candidates) -> Tensor:
        """The least, the median and the largest norm, (3, inputs, columns). They are taken once."""
        margins = candidates.margins
        if self._wider is None:
            wider = replace(
                margins,
                loop=replace(margins.loop, seed=margins.loop.seed ^ 1),
                balls=margins.balls.resized(_WIDER * margins.balls.radii),
                nonfinite=margins.nonfinite.clone(),
            )
            norms = wider.maxima(candidates.alive, range(WIDER_POINTS), 1)
            figures = torch.stack([norms.amin(2), norms.median(2).values, norms.amax(2)])
            by_class = figures.new_zeros(3, *margins.known_anchors.shape)  # Screening drops columns later.
            self._wider = by_class.scatter_(2, margins.classes.expand_as(figures), figures)
        return self._wider.gather(2, margins.classes.expand(3, -1, -1))
