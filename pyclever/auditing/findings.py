"""The reasons to distrust a score, each with its test and its remedy. docs/audit.md gives the thresholds' grounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.scoring.result import CleverResult

_TOLERANCE = 1e-4  # A score contradicts a distance only by more than rounding.
_UNEXPLAINED, _FLICKER = 0.4, 4.0
# How many times as far as the example the gradients put the boundary: by CLEVER's estimate, and at the input alone.
# With most of its neurons off, a healthy network can reach a hundred at the input.
_INFLATED, _VANISHING = 10.0, 1000.0

MESSAGES = {
    "masked_gradients": (
        "The gradients are zero or vanishing, or do not explain how the output changes, so the score means nothing. "
        "Pass a quantiser or a codec as transform=, wrap one inside the model in pyclever.BPDA, and return logits, "
        "not probabilities. Until then, go by the attack's distance."
    ),
    "black_box_beats_white_box": (
        "A search without gradients found a clearly nearer example than the one with them, so the gradients mislead. "
        "Distrust the score and any gradient attack, and look for a step that hides or roughens them."
    ),
    "contradicted": (
        "A real adversarial example is nearer than the CLEVER score: random points missed the steepest places. Use the "
        "refined score, or report the attack's distance beside it."
    ),
    "probability_outputs": "The outputs look like probabilities, which saturate. Remove the last softmax or sigmoid.",
    "random_model": (
        "The outputs differ between two calls, so a score describes one draw. Call .eval() on hidden modules, or if "
        "the randomness is meant, use evaluate(), which averages over it."
    ),
    "unstable_fit": (
        "The batch maxima scatter widely, so the estimate rests on a few rare points and another seed may give quite "
        "another score. Raise samples, or use a smaller radius."
    ),
    "capped_by_radius": 'The score reached the radius, which hides its size. Use a larger one, or radius="auto".',
    "below_certificate": "A larger radius than the score is proved, so the score is too cautious. Go by the proof.",
}


@dataclass(frozen=True)
class Finding:
    """A reason to distrust some scores.

    Attributes:
        code: "masked_gradients", "black_box_beats_white_box", "contradicted", "probability_outputs", "random_model",
            "unstable_fit", "capped_by_radius" or "below_certificate".
        message: What was seen, and what to do.
        inputs: The indices of the inputs concerned.
    """

    code: str
    message: str
    inputs: tuple[int, ...]


def findings(model: Model, scores: CleverResult, evidence: Mapping[str, Tensor]) -> tuple[Finding, ...]:
    status, distance = np.array(scores.status), evidence["distance"]
    linear = evidence["margin"] / evidence["first_norm"]
    estimate = scores.margin / scores.lipschitz
    if model.probabilities:
        vanishing = linear > _INFLATED * distance
    else:
        vanishing = (linear > _VANISHING * distance) & (estimate > _INFLATED * distance)
    lost = evidence["steepest"] * evidence["span"] < torch.finfo(model.dtype).eps * evidence["margin"]
    unexplained = ((evidence["unexplained"] > _UNEXPLAINED) | (evidence["flicker"] > _FLICKER)) & (not model.random)
    masked = vanishing | (lost & distance.isinf()) | unexplained
    concerned = {
        "masked_gradients": masked.numpy() | (status == "zero_gradient"),
        "black_box_beats_white_box": evidence["by_black_box"].numpy() > 0,
        "contradicted": exceeds(scores.score, distance).numpy(),
        "probability_outputs": np.full(len(scores), model.probabilities),
        "random_model": np.full(len(scores), model.random),
        "unstable_fit": (status == "ok") & _unsteady(scores),
        "capped_by_radius": status == "capped",
    }
    return tuple(
        Finding(code, MESSAGES[code], tuple(np.flatnonzero(inputs).tolist()))
        for code, inputs in concerned.items()
        if inputs.any()
    )


def exceeds(score: Tensor, distance: Tensor) -> Tensor:
    return score > distance * (1 + _TOLERANCE)


def _unsteady(scores: CleverResult) -> np.ndarray:
    """Whether the endpoint decides the score and lies more than twice as high as a typical batch reaches."""
    endpoint = scores.fit.location
    decides = (
        endpoint >= scores.lipschitz.numpy() * (1 - _TOLERANCE)
        if scores.settings["order"] == 1
        else endpoint < math.inf
    )
    return decides & (endpoint > 2 * np.median(scores.maxima.numpy(), axis=1))
