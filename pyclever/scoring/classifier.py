"""The scores of one classifier, from checked arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.adapter.session import HALVES, warn_of_the_output
from pyclever.backends.base import STREAM_VERSION, Backend
from pyclever.backends.select import choose_backend
from pyclever.batch import Batch
from pyclever.engines.differences import BFLOAT16
from pyclever.engines.select import INEXACT
from pyclever.errors import UnsupportedError, warn
from pyclever.fit.api import warn_if_few
from pyclever.fit.result import DEFAULT_PENALTY
from pyclever.progress import reporting, shortcuts_of
from pyclever.scoring.estimation import ScoreOptions
from pyclever.scoring.measure import measure
from pyclever.scoring.result import CleverResult
from pyclever.scoring.rows import ScoreRows
from pyclever.threat.balls import require_representable, typical_step

Progress = bool | Callable[[float], object]


def classifier_scores(
    model: Callable[[Tensor], Any], batch: Batch, options: ScoreOptions, progress: Progress = False
) -> CleverResult:
    options = replace(options, screen=options.screen and options.order == 1)
    x, precision = batch.x, options.precision
    with batch.adapted(model, precision, options.seed, transform=options.transform, output=options.output) as net:
        for radius in options.radius if isinstance(options.radius, list) else {options.radius} - {"auto"}:
            require_representable("radius", float(radius), net.accurate_dtype)
        chosen, reason = choose_backend(options.backend, net.device, net.dtype)
        warn_if_few(options.batches)
        _warn_of(net)
        with reporting(progress, len(x), shortcuts_of(vars(options))) as advance:
            net, score_rows, choices = _measured(net, chosen, batch, options, advance)
    score_rows.warn_of_doubts()
    settings = {
        **vars(options),
        **batch.describe(),
        "backend": chosen.NAME,
        "backend_reason": reason,
        **net.describe(precision),
        **choices,
        "penalty": DEFAULT_PENALTY,
        "stream_version": STREAM_VERSION,
    }
    result = score_rows.result(chosen.NAME, settings)
    _warn_if_rounded_away(net, x, typical_step(options.norm, result.radius.nanmedian().item(), x[0].numel()))
    return result


def _measured(
    model: Model, backend: Backend, batch: Batch, options: ScoreOptions, advance: Callable[[float], object]
) -> tuple[Model, ScoreRows, dict[str, Any]]:
    """On a CPU, bfloat16 is tried on differences from the float32 model, before autocast. Also returns that model."""
    on_differences = (
        (model.autocast, model.device.type, options.order) == (torch.bfloat16, "cpu", 1)
        and options.engine in ("auto", "folded")
        and BFLOAT16.version() > 1
    )
    if not on_differences:
        return model, *measure(model, backend, batch, options, advance)
    try:
        score_rows, choices = measure(exact := replace(model, autocast=None), backend, batch, options, advance)
    except UnsupportedError as error:
        score_rows, choices = measure(model, backend, batch, options, advance)
        notes = f"under autocast, and not on differences: {error}", choices["engine_reason"]
        return model, score_rows, {**choices, "engine_reason": "; ".join(filter(None, notes))}
    if "precision" not in choices and INEXACT in (choices["engine_reason"] or ""):
        warn("bfloat16 changes this model's gradient norms by more than 5%, so the scores were computed in float32.")
    return exact, score_rows, {"precision": "float32", **choices}


def _warn_of(model: Model) -> None:
    if model.random:
        warn(
            f"The model's outputs differ between two calls on the same input.{model.hint} The scores describe only "
            "one random draw. If the randomness is not intended, call .eval() on the modules that the model uses."
        )
    warn_of_the_output(model, "and inflates the scores")


def _warn_if_rounded_away(model: Model, x: Tensor, step: float) -> None:
    dtype = model.autocast or model.dtype
    if dtype in HALVES and step < torch.finfo(dtype).eps * x.abs().mean().item() / 4:
        warn(
            f"{dtype} rounds away most of a perturbation of this radius (about {step:.2g} for an element), so the "
            "sampled points hardly differ from the input. Use precision='float32'."
        )
