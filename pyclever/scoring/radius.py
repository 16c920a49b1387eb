"""The automatic radius: for each input, a small multiple of its score. docs/reading-scores.md has the measurements."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyclever.arguments import finite_number, number_in
from pyclever.scoring.margins import Margins

_MULTIPLE = 4.0
_RANKED, _PILOTS = 9, 3  # Rivals whose gradients at the input are taken, and the nearest of those, which are sampled.
_FEWEST_TRIALS, _MOST_TRIALS = 5, 20
_RATIO, _POINTS = 3.0, 16  # Between two trial radii, and at each.
_UNBOUNDED = 1e4  # Without bounds, the largest radius is this many times the input's own size.


def parse_radius(radius: Any) -> float | str:
    if radius is None or (isinstance(radius, str) and radius == "auto"):
        return "auto"
    try:
        radius = number_in(radius) if isinstance(radius, str) else radius
    except ValueError:
        raise TypeError(f'radius must be a number or "auto", such as 0.5 or "8/255", got {radius!r}') from None
    number = finite_number("radius", radius)
    if number <= 0:
        raise ValueError(f'radius must be above 0, got {number:g}. Pass the largest distance that matters, or "auto".')
    return number


def automatic_radii(margins: Margins, rivals: Tensor) -> Tensor:
    """Solve radius = _MULTIPLE * score(radius) on a few points, below the radius that a linear model would need.

    The answer is interpolated between trial radii, so rounding cannot tip it to a distant value.
    """
    balls = margins.balls
    span = balls.span()
    diameter = torch.linalg.vector_norm(balls.upper - balls.lower, balls.norm)
    limits = torch.finfo(span.dtype).eps * span, diameter.minimum(_UNBOUNDED * span)

    likeliest = _least(margins.values, rivals, _RANKED)
    margins, index = margins.narrowed(likeliest)
    rivals = likeliest[index]
    anchors = margins.anchors(rivals)

    def wanted(norms: Tensor) -> Tensor:
        return (_MULTIPLE * margins.values / norms).nan_to_num(0.0, math.inf).masked_fill(~rivals, math.inf)

    # Broken gradients are for the score to report. Here they count as unknown.
    anchors = anchors.nan_to_num(0.0, 0.0)
    linear = wanted(anchors).amin(1)
    largest = torch.where(linear.isfinite(), linear, span).clamp(*limits)
    rivals = going = _least(wanted(anchors), rivals, _PILOTS)
    trials: list[Tensor] = []
    needs: list[Tensor] = []
    while going.any() and len(trials) < _MOST_TRIALS:
        trials.insert(0, largest / _RATIO ** len(trials))
        sized = replace(margins, balls=balls.resized(trials[0]))
        norms = sized.maxima(going, range(_POINTS), _POINTS)[:, :, 0].nan_to_num(0.0, 0.0)
        needs.insert(0, wanted(norms.maximum(anchors)).amin(1).clamp(*limits))
        if len(trials) >= _FEWEST_TRIALS:
            going = going & (needs[0] < trials[0])[:, None]
    # Points lie near a ball's surface, which may be flatter than that of a ball inside it.
    return _crossing(torch.stack(trials, dim=1), torch.stack(needs, dim=1).cummin(1).values)


def _crossing(trials: Tensor, needs: Tensor) -> Tensor:
    """Where the rising trial radii meet the falling needs, on straight lines between their logarithms."""
    excess = (needs / trials).log()
    above = (excess > 0).sum(1, keepdim=True)
    low, high = (above - 1).clamp(min=0), above.clamp(max=trials.shape[1] - 1)
    share = (excess.gather(1, low) / (excess.gather(1, low) - excess.gather(1, high))).nan_to_num(0.0).clamp(0, 1)
    return needs.gather(1, low).log().lerp(needs.gather(1, high).log(), share).exp()[:, 0]


def _least(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """The masked entries with the least values in each row."""
    values = values.clamp(max=torch.finfo(values.dtype).max).masked_fill(~mask, math.inf)
    return mask & (values.argsort(dim=1, stable=True).argsort(dim=1) < count)
