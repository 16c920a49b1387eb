"""One block of inputs on the model's device: screening, and the batch maxima of the rivals that are left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.outputs import Output
from pyclever.engines.curvature import Curvature, refuse_hidden_kinks
from pyclever.scoring.margins import Margins
from pyclever.scoring.screening import Candidates, screen
from pyclever.scoring.spot_check import SpotCheck
from pyclever.threat.bounds import Bounds


@dataclass(frozen=True)
class ScoreOptions:
    """The checked arguments of clever()."""

    norm: float
    radius: float | str
    target: str | int | list[int] | None
    batches: int
    samples: int
    bounds: Bounds
    seed: int
    screen: bool
    anchor: bool
    order: int
    engine: str
    precision: str
    chunk: int | None
    transform: Callable[[Tensor], Any] | None
    output: Output
    backend: str


@dataclass(frozen=True)
class Estimates:
    """CPU tensors, (inputs, columns) unless said."""

    radii: Tensor  # (inputs,)
    scored: Tensor  # True for the rivals that got the full budget.
    classes: Tensor
    maxima: Tensor  # (inputs, columns, batches)
    anchors: Tensor  # The norms at the inputs, or 0. For a second-order score, these and the maxima are of Hessians.
    slopes: Tensor | None  # For a second-order score, the gradient norms at the inputs.
    doubtful: Tensor  # (inputs,) The engine's results for these must not be used.


def estimate(
    margins: Margins,
    rivals: Tensor,
    options: ScoreOptions,
    advance: Callable[[int], object],
    check: SpotCheck | None = None,
) -> Estimates:
    candidates, maxima = (_gradient_norms if options.order == 1 else _hessian_norms)(margins, rivals, options, advance)
    slopes = candidates.margins.anchors(candidates.alive).cpu() if options.order == 2 else None
    doubtful = (
        check.failures(candidates.margins, candidates.alive, maxima) if check else torch.zeros_like(margins.nonfinite)
    )
    found = margins.balls.radii, candidates.alive, candidates.margins.classes, maxima, candidates.anchors
    radii, scored, classes, maxima, anchors = (tensor.cpu() for tensor in found)
    return Estimates(radii, scored, classes, maxima, anchors, slopes, doubtful.cpu())


def _gradient_norms(
    margins: Margins, rivals: Tensor, options: ScoreOptions, advance: Callable[[int], object]
) -> tuple[Candidates, Tensor]:
    """The rivals that got the full budget, and their batch maxima."""
    total, samples = options.batches * options.samples, options.samples
    if options.screen and rivals.sum(1).max() > 1:
        candidates = screen(margins, rivals, total=total, anchor=options.anchor, advance=advance)
    else:
        no_norms = margins.values.new_empty(*rivals.shape, 0)
        candidates = Candidates(margins, rivals, no_norms, margins.anchors(rivals & options.anchor)).keeping(rivals)
    # Screening ran on the stream's first points, so with the rest they make the same batches as without screening.
    screened = candidates.norms.shape[2]
    maxima = candidates.margins.maxima(candidates.alive, range(screened, total), samples, advance)
    batch = torch.arange(screened, device=maxima.device) // samples
    return candidates, maxima.scatter_reduce_(2, batch.expand_as(candidates.norms), candidates.norms, "amax")


def _hessian_norms(
    margins: Margins, rivals: Tensor, options: ScoreOptions, advance: Callable[[int], object]
) -> tuple[Candidates, Tensor]:
    loop = margins.loop
    for i, nearest in enumerate(margins.values.masked_fill(~rivals, math.inf).argmin(1)):
        ball, pairs = margins.part(nearest.new_tensor([i]), nearest.view(1, 1))
        refuse_hidden_kinks(loop.model, ball, pairs.predicted, pairs.rivals[0], loop.chunk)
    curved = replace(margins, loop=replace(loop, engine=Curvature(loop.model, loop.backend)))
    at_inputs = replace(curved, balls=margins.balls.resized(torch.zeros_like(margins.balls.radii)))
    anchors = at_inputs.maxima(rivals & options.anchor, range(1), 1)[:, :, 0]
    maxima = curved.maxima(rivals, range(options.batches * options.samples), options.samples, advance)
    return Candidates(margins, rivals, maxima[:, :, :0], anchors), maxima
