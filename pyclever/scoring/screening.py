"""Finding the rivals that can decide an untargeted score. docs/screening.md has the method and its miss rate.

A rival's Lipschitz estimate will be at least the largest norm seen so far, so the leader's score has a sure ceiling.
A rival is dropped when even a generous forecast of its estimate leaves its score above that ceiling.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyclever.scoring.margins import Margins
from pyclever.scoring.survey import survey

# After so many points, the forecast is the largest norm times (slack + spreads * the norms' relative spread).
STAGES = {32: (1.25, 5.0), 128: (1.15, 3.0), 512: (1.1, 2.0)}
# Repeated norms mean that the points share a few linear regions. A region not yet met can be far steeper than their
# spread suggests, so the forecast grows by this factor times the share of repeats.
_REPEAT_SLACK = 1.5
_CROWD = 32  # With more rivals than this, a survey decides which of them become candidates.
_FIRST_CANDIDATES = 16
_SURVEY_SPREADS = 3.0


@dataclass(frozen=True)
class Candidates:
    margins: Margins
    alive: Tensor  # (inputs, columns)
    norms: Tensor  # (inputs, columns, points) At the stream's first points.
    anchors: Tensor  # (inputs, columns) At the inputs, or 0.

    def keeping(self, alive: Tensor) -> "Candidates":
        margins, index = self.margins.narrowed(alive)
        return Candidates(margins, alive[index], self.norms[index], self.anchors[index])

    def extended(self, points: int, going: Tensor, advance: Callable[[int], object]) -> "Candidates":
        """With the norms at the stream's first so many points, which stay 0 for the inputs that are not `going`."""
        done = self.norms.shape[2]
        norms = self.margins.maxima(self.alive & going[:, None], range(done, points), 1, advance)
        norms[:, :, :done] = self.norms
        return replace(self, norms=norms)

    def screened(self, going: Tensor) -> "Candidates":
        """Without the rivals that the stage at this many points rules out."""
        kept = self.may_win(self.forecast(*STAGES[self.norms.shape[2]])) | ~going[:, None]
        return self.keeping(self.alive & kept)

    def forecast(self, slack: float, spreads: float) -> Tensor:
        together = 4 if self.norms.device.type == "cpu" else len(self.norms)  # Small temporaries, or few launches.
        parts = (tensor.split(together) for tensor in (self.norms, self.anchors, self.alive))
        return torch.cat([_forecast(*part, slack=slack, spreads=spreads) for part in zip(*parts, strict=True)])

    def may_win(self, forecast: Tensor) -> Tensor:
        """In doubt a rival stays: with no gradient seen yet, or with a forecast that is not a number."""
        values, steepest = self.margins.values, self.norms.amax(2).maximum(self.anchors)
        ceiling = (values / steepest).masked_fill(~self.alive | (steepest == 0), math.inf).amin(1, keepdim=True)
        return ~(values / forecast > ceiling) | (forecast == 0)


def admitted(
    margins: Margins, rivals: Tensor, *, total: int, anchor: bool, advance: Callable[[int], object]
) -> Candidates:
    """Measure the most promising rivals, then any others that the survey, calibrated on those, cannot rule out."""
    points = range(min(*STAGES, total))
    crowded = rivals.sum(1, keepdim=True) > _CROWD
    rough = survey(margins, rivals & crowded)
    promise = (margins.values / rough).nan_to_num(0.0, 0.0).masked_fill(~rivals, math.inf)
    added = rivals & (~crowded | (promise.argsort(dim=1, stable=True).argsort(dim=1) < _FIRST_CANDIDATES))
    candidates = Candidates(
        margins, torch.zeros_like(rivals), margins.maxima(added, points, 1, advance), torch.zeros_like(rough)
    )
    while True:
        candidates = replace(
            candidates, alive=candidates.alive | added, anchors=candidates.anchors + margins.anchors(added & anchor)
        )
        ratios = (candidates.forecast(*STAGES[min(STAGES)]) / rough).log()
        mean = _mean(ratios, candidates.alive)
        factor = mean + _SURVEY_SPREADS * _mean((ratios - mean).square(), candidates.alive).sqrt()
        factor = factor.maximum(ratios.masked_fill(~candidates.alive, -math.inf).amax(1, keepdim=True)).exp()
        spoilt = (
            (candidates.norms.amax(2) + candidates.anchors).isinf().any(1, keepdim=True)
        )  # NaN, whatever the others do.
        added = rivals & ~candidates.alive & ~spoilt & candidates.may_win(factor * rough)
        if not added.any():
            return candidates.keeping(candidates.alive)
        candidates = replace(candidates, norms=candidates.norms + margins.maxima(added, points, 1))


def _forecast(norms: Tensor, anchors: Tensor, alive: Tensor, *, slack: float, spreads: float) -> Tensor:
    top = norms.amax(2)
    relative = (norms / top[:, :, None]).nan_to_num(0.0)
    spread = (relative.std(2) / relative.mean(2)).nan_to_num(0.0)
    spread = spread.maximum(
        _mean(spread.square(), alive).sqrt()
    )  # Rivals share neurons: one's jumps warn of another's.
    repeats = _mean(share_of_repeats(relative), alive)
    return (top * (slack + spreads * spread)).maximum(anchors) * (1 + _REPEAT_SLACK * repeats)


def share_of_repeats(norms: Tensor) -> Tensor:
    """Along the last axis, the share of the norms that equal the next smaller one, up to rounding."""
    ordered = norms.sort().values
    return (ordered.diff() <= 2e-6 * ordered[..., 1:]).to(norms.dtype).mean(-1)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return values.masked_fill(~mask, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
