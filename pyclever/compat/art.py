"""ART's CLEVER functions, with their signatures, on pyclever's sampler and fit.

Replace ``from art.metrics import clever_u`` by ``from pyclever.compat.art import clever_u``. Each call draws
``nb_batches * batch_size`` fresh points, with seed 0. `c_init` and `pool_factor` have no effect.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyclever.adapter.bpda import bypass
from pyclever.fit.result import FEWEST_MAXIMA
from pyclever.scoring import api
from pyclever.scoring.result import CleverResult

__all__ = ["clever", "clever_t", "clever_u"]


def clever(
    classifier: Any,
    x: np.ndarray,
    nb_batches: int,
    batch_size: int,
    radius: float,
    norm: float,
    target: int | list[int] | None = None,
    target_sort: bool = False,
    c_init: float = 1.0,
    pool_factor: int = 10,
    verbose: bool = True,
) -> np.ndarray:
    """The targeted scores of one input: against `target`, or every other class. The predicted class gets None."""
    logits = classifier.predict(np.array([x]))[0]
    predicted = int(logits.argmax())
    if target is None:
        classes = logits.argsort()[:-1].tolist() if target_sort else [j for j in range(len(logits)) if j != predicted]
    else:
        classes = np.atleast_1d(target).tolist()
    rivals = sorted(set(classes) - {predicted})
    scores: dict[int, float] = {}
    if rivals:
        budget = nb_batches, batch_size, radius, norm, pool_factor, verbose
        if target is None:
            found = _scored(classifier, x, None, *budget, screen=False).class_scores[0, rivals]
        else:
            found = _scored(classifier, x, rivals, *budget).score
        scores = dict(zip(rivals, _capped(found, radius), strict=True))
    return np.array([scores.get(j) for j in classes])


def clever_u(
    classifier: Any,
    x: np.ndarray,
    nb_batches: int,
    batch_size: int,
    radius: float,
    norm: float,
    c_init: float = 1.0,
    pool_factor: int = 10,
    verbose: bool = True,
) -> float:
    """The untargeted score of one input, with the rivals screened."""
    result = _scored(classifier, x, None, nb_batches, batch_size, radius, norm, pool_factor, verbose)
    return _capped(result.score, radius)[0]


def clever_t(
    classifier: Any,
    x: np.ndarray,
    target_class: int,
    nb_batches: int,
    batch_size: int,
    radius: float,
    norm: float,
    c_init: float = 1.0,
    pool_factor: int = 10,
) -> float:
    """The score of one input against one class."""
    if target_class == classifier.predict(np.array([x]))[0].argmax():
        raise ValueError("The targeted class is the predicted class.")
    result = _scored(classifier, x, [target_class], nb_batches, batch_size, radius, norm, pool_factor, False)
    return _capped(result.score, radius)[0]


def _capped(scores: Tensor, radius: float) -> np.ndarray:
    """In float64, where a score that reached the rounded radius is the radius itself."""
    return np.where(scores >= scores.new_tensor(radius), radius, scores.double().numpy())


def _scored(
    classifier: Any,
    x: np.ndarray,
    rivals: list[int] | None,
    batches: int,
    samples: int,
    radius: float,
    norm: float,
    pool_factor: int,
    verbose: bool,
    *,
    screen: bool = True,
) -> CleverResult:
    """The messages are ART's, since callers may match them."""
    if pool_factor < 1:
        raise ValueError("The `pool_factor` must be larger than 1.")
    if norm not in (1, 2, np.inf, "inf"):
        raise ValueError(f"Norm {norm} not supported")
    if wrong := [j for j in rivals or () if not 0 <= j < classifier.nb_classes]:
        raise ValueError(f"Label {wrong[0]} is out of range.")
    batch = np.array([x] * len(rivals or [None]), dtype=np.float32)
    options: dict[str, Any] = {
        "batches": max(batches, FEWEST_MAXIMA),
        "samples": samples,
        "bounds": classifier.clip_values,
    }
    result = api.clever(
        _Pipeline(classifier, batch),
        batch,
        norm=norm,
        radius=radius,
        target=rivals,
        screen=screen,
        progress=verbose,
        **options,
    )
    if "nonfinite_gradient" in result.status:
        raise ValueError("The classifier results NaN gradients.")
    return result


class _Pipeline(nn.Module):
    """A PyTorchClassifier's preprocessing and model, as one module."""

    def __init__(self, classifier: Any, batch: np.ndarray) -> None:
        super().__init__()
        if not isinstance(getattr(classifier, "model", None), nn.Module):
            raise TypeError(f"pyclever takes ART's PyTorchClassifier, got {type(classifier).__name__}")
        if any(step.apply_predict for step in classifier.postprocessing_defences or ()):
            raise ValueError(
                "the classifier has a postprocessing defence, which has no gradient, so the score would ignore it: "
                "remove it from the classifier"
            )
        self.model = classifier.model
        operations = [step for step in classifier.preprocessing_operations if step.apply_predict]
        self._steps = [_differentiable(step, batch, classifier.device) for step in operations]

    def forward(self, x: Tensor) -> Any:
        for step in self._steps:
            x = step(x)
        return self.model(x)


def _differentiable(step: Any, batch: np.ndarray, device: torch.device) -> Callable[[Tensor], Tensor]:
    if type(step).__name__.startswith("StandardisationMeanStd"):
        from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std

        mean, std = (
            torch.tensor(one, dtype=torch.float32, device=device)
            for one in broadcastable_mean_std(batch, step.mean, step.std)
        )
        return lambda x: (x - mean) / std
    if any(base.__name__ == "PreprocessorPyTorch" for base in type(step).__mro__):
        return lambda x: step.forward(x, None)[0]
    return lambda x: bypass(lambda batch: step(batch.cpu().numpy(), None)[0], x, x)
