"""One block of inputs on the model's device: screening, and the batch maxima of the rivals that are left."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyclever.engines.curvature import Curvature, refuse_hidden_kinks
from pyclever.scoring.margins import Field
from pyclever.scoring.screening import Race, screen
from pyclever.scoring.spot_check import SpotCheck
from pyclever.threat.bounds import Bounds


@dataclass(frozen=True)
class Options:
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
    field: Field, rivals: Tensor, options: Options, advance: Callable[[int], object], check: SpotCheck | None = None
) -> Estimates:
    race, maxima = (_gradient_norms if options.order == 1 else _hessian_norms)(field, rivals, options, advance)
    slopes = race.field.anchors(race.alive).cpu() if options.order == 2 else None
    doubtful = check.failures(race.field, race.alive, maxima) if check else torch.zeros_like(field.nonfinite)
    found = field.balls.radii, race.alive, race.field.classes, maxima, race.anchors
    radii, scored, classes, maxima, anchors = (tensor.cpu() for tensor in found)
    return Estimates(radii, scored, classes, maxima, anchors, slopes, doubtful.cpu())


def _gradient_norms(
    field: Field, rivals: Tensor, options: Options, advance: Callable[[int], object]
) -> tuple[Race, Tensor]:
    """The rivals that got the full budget, and their batch maxima."""
    total, samples = options.batches * options.samples, options.samples
    if options.screen and rivals.sum(1).max() > 1:
        race = screen(field, rivals, total=total, anchor=options.anchor, advance=advance)
    else:
        no_norms = field.margins.new_empty(*rivals.shape, 0)
        race = Race(field, rivals, no_norms, field.anchors(rivals & options.anchor)).keeping(rivals)
    # The race ran on the stream's first points, so with the rest they make the same batches as without screening.
    raced = race.norms.shape[2]
    maxima = race.field.maxima(race.alive, range(raced, total), samples, advance)
    batch = torch.arange(raced, device=maxima.device) // samples
    return race, maxima.scatter_reduce_(2, batch.expand_as(race.norms), race.norms, "amax")


def _hessian_norms(
    field: Field, rivals: Tensor, options: Options, advance: Callable[[int], object]
) -> tuple[Race, Tensor]:
    loop = field.loop
    for i, nearest in enumerate(field.margins.masked_fill(~rivals, math.inf).argmin(1)):
        ball, contest = field.part(nearest.new_tensor([i]), nearest.view(1, 1))
        refuse_hidden_kinks(loop.model, ball, contest.predicted, contest.rivals[0], loop.chunk)
    curved = replace(field, loop=replace(loop, engine=Curvature(loop.model, loop.backend)))
    at_inputs = replace(curved, balls=field.balls.resized(torch.zeros_like(field.balls.radii)))
    anchors = at_inputs.maxima(rivals & options.anchor, range(1), 1)[:, :, 0]
    maxima = curved.maxima(rivals, range(options.batches * options.samples), options.samples, advance)
    return Race(field, rivals, maxima[:, :, :0], anchors), maxima
