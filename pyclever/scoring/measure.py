"""A whole call: predictions, the choice of an engine, and each block of inputs from its radii to its scores."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.chunks import default_chunk, scoring_chunk
from pyclever.adapter.model import Model
from pyclever.backends.base import Backend
from pyclever.engines.autograd import Autograd
from pyclever.engines.loop import Loop
from pyclever.engines.precision import CHECKED_INPUTS
from pyclever.engines.select import EngineSelector
from pyclever.engines.trials import Choice
from pyclever.engines.tuning import Request, choose
from pyclever.scoring.estimation import Estimates, ScoreOptions, estimate
from pyclever.scoring.margins import Margins
from pyclever.scoring.radius import automatic_radii
from pyclever.scoring.rows import ScoreRows
from pyclever.scoring.spot_check import SpotCheck
from pyclever.threat.balls import balls_around
from pyclever.threat.targets import choose_rivals

# The most inputs, rivals, maxima and elements that one block holds. A GPU needs enough to fill it at every stage.
_BLOCK, _GPU_BLOCK = (64, 2**12, 2**15, 2**24), (2048, 2**17, 2**22, 2**26)
_TYPICAL_SURVIVORS, _TIMED_RIVALS = 3, 9


@dataclass(frozen=True)
class _Inputs:
    """All of a call's inputs. Except for x, the tensors are on the CPU."""

    original: Loop
    x: Tensor
    logits: Tensor
    predicted: Tensor
    rivals: Tensor
    options: ScoreOptions

    def margins_of(self, loop: Loop, inputs: Tensor, radii: Tensor | None = None) -> tuple[Margins, Tensor]:
        """These inputs and their rivals on the device. Radii that are automatic and not given are found by the loop."""
        model, radius = loop.model, self.options.radius
        own, predicted, rivals = (one[inputs].to(model.device) for one in (self.logits, self.predicted, self.rivals))
        own, centers = own.to(model.accurate_dtype), model.centers(self.x[inputs])
        balls = balls_around(
            centers, 0.0 if isinstance(radius, str) else radius, self.options.bounds, self.options.norm
        )
        classes, values = torch.arange(own.shape[1], device=own.device), own.gather(1, predicted[:, None]) - own
        nonfinite = rivals.new_zeros(len(own))
        margins = Margins(loop, self.original, balls, predicted, classes.expand_as(own), values, nonfinite)
        if radius == "auto":
            margins = replace(
                margins, balls=balls.resized(automatic_radii(margins, rivals) if radii is None else radii)
            )
        return margins, rivals


def measure(
    model: Model, backend: Backend, x: Tensor, options: ScoreOptions, advance: Callable[[float], object]
) -> tuple[ScoreRows, dict[str, Any]]:
    """Returns the scores, and the choices that were made."""
    chunk = options.chunk or (scoring_chunk(model, x[0]) if options.order == 1 else default_chunk(model))
    plain = Loop(model, backend, Autograd(model, backend), options.seed, chunk)
    logits, on_cpu = plain.logits(x).cpu(), model.device.type == "cpu"
    predicted, targets, rivals = choose_rivals(options.target, logits, x, options.seed)
    radius = math.nan if isinstance(options.radius, str) else options.radius
    radii = torch.full((len(x),), radius, dtype=model.accurate_dtype, device="cpu")
    score_rows = ScoreRows(logits, predicted, targets, radii, options.batches)
    wanted, total = rivals.any(1).nonzero().flatten(), options.batches * options.samples
    advance(len(x) - len(wanted))
    if len(wanted) == 0:
        return score_rows, {"engine": "plain", "engine_reason": "no input has a rival", "chunk": plain.chunk}

    inputs, most = _Inputs(plain, x, logits, predicted, rivals, options), int(rivals.sum(1).max())
    kept = options.batches * (min(most, _TIMED_RIVALS) if options.screen else most)
    sizes = zip(_BLOCK if on_cpu else _GPU_BLOCK, (1, most, kept, model.shape.numel()), strict=True)
    blocks = wanted.split(max(1, min(limit // size for limit, size in sizes)))
    pilot = inputs.margins_of(plain, blocks[0] if on_cpu else wanted[:CHECKED_INPUTS])
    if options.order == 1:
        choice, loop, notes = _tuned(*pilot, options, len(wanted))
        name, precision = choice.variant.name, choice.variant.precision
    else:
        name, precision, loop, notes = "plain", None, plain, ["order=2 differentiates the original model twice"]
    redone, check = 0, SpotCheck.of(name, precision, model)

    def estimates() -> Iterator[tuple[Tensor, Estimates]]:
        nonlocal redone
        for block in blocks:
            # A CPU finds the radii with the original model. On a GPU that would cost as much as the scores.
            known = pilot[0].balls.radii if block is blocks[0] and len(block) == len(pilot[1]) else None
            margins, theirs = inputs.margins_of(plain if on_cpu else loop, block, known)
            found = estimate(replace(margins, loop=loop), theirs, options, lambda done: advance(done / total), check)
            yield block, replace(found, scored=found.scored & ~found.doubtful[:, None])
            if len(again := block[found.doubtful]):
                redone += len(again)
                yield again, estimate(*inputs.margins_of(plain, again), options, int)

    if on_cpu:
        for block, found in estimates():
            score_rows.record(block, found, backend)
    else:
        with ThreadPoolExecutor(1) as fitter:  # The fit releases the GIL, and runs beside the next block.
            for fitting in [fitter.submit(score_rows.record, *done, backend) for done in estimates()]:
                fitting.result()
    if redone:
        notes = [*notes, f"{redone} of {len(wanted)} inputs failed a check of {name}, and were redone on plain"]
    choices = {"engine": name, "engine_reason": "; ".join(notes) or None, "chunk": loop.chunk}
    return score_rows, {**choices, **({"precision": precision} if precision else {})}


def _tuned(pilot: Margins, rivals: Tensor, options: ScoreOptions, inputs: int) -> tuple[Choice, Loop, list[str]]:
    """Engines are checked and timed on the first inputs, against rivals from all over the range of classes."""
    own = rivals[:CHECKED_INPUTS].cpu()
    count = min(int(own[0].sum()), _TYPICAL_SURVIVORS if options.screen else _TIMED_RIVALS)
    spread = torch.linspace(0, 1, count, device="cpu")
    typical = torch.stack([one.nonzero()[(spread * (one.sum() - 1)).round().long(), 0] for one in own])
    sample = pilot.part(torch.arange(len(own), device=rivals.device), typical.to(rivals.device))
    request = Request(options.engine, options.precision, options.chunk, inputs, options.batches * options.samples)
    selector = EngineSelector(pilot.loop, *sample, request.inputs * request.points)
    choice, notes = choose(selector, *sample, request)
    return choice, choice.loop(selector), notes
