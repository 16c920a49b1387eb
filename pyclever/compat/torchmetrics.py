"""CLEVER and robust accuracy as torchmetrics metrics."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyclever.arguments import finite_number, non_negative
from pyclever.evaluation.api import evaluate
from pyclever.extras import optional_module
from pyclever.scoring.api import clever

if TYPE_CHECKING:
    from torchmetrics import Metric
else:
    Metric = optional_module("torchmetrics", extra="torchmetrics", purpose="this metric").Metric

__all__ = ["CleverScore", "RobustAccuracy"]


class CleverScore(Metric):
    """The mean or a quantile of the CLEVER scores of all inputs seen, on all ranks. A score that failed makes it NaN.

    Call ``update(model, x)``, or ``update(model, x, y)`` to leave misclassified inputs out. The model is an argument
    and no part of the metric, so a LightningModule can pass itself.

    Args:
        quantile: From 0 to 1, or None for the mean.
        **options: Arguments of pyclever.clever(), and of torchmetrics.Metric.
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    scores: Any

    def __init__(self, quantile: float | None = None, **options: Any) -> None:
        ours, theirs = _divided(options, clever)
        super().__init__(**theirs)
        if quantile is not None and not 0 <= finite_number("quantile", quantile) <= 1:
            raise ValueError(f"quantile must be from 0 to 1, got {quantile}")
        self.quantile, self.options = quantile, ours
        self.add_state("scores", default=[], dist_reduce_fx="cat")

    def update(self, model: Callable[[Tensor], Any], x: Tensor, y: Tensor | None = None) -> None:
        result = clever(model, x, **self.options)
        kept = (
            result.score if y is None else result.score[(result.predicted == y.cpu().flatten()) | result.score.isnan()]
        )
        self.scores.append(kept.to(self.device, torch.float32))

    def compute(self) -> Tensor:
        scores = (
            self.scores
            if isinstance(self.scores, Tensor)
            else torch.cat([*self.scores, torch.empty(0, device=self.device)])
        )
        return scores.mean() if self.quantile is None or len(scores) == 0 else scores.quantile(self.quantile)


class RobustAccuracy(Metric):
    """The share of all inputs seen, on all ranks, that are classified correctly and withstand an attack.

    It is what pyclever.evaluate() gives for those inputs together: an upper bound, since a stronger attack may find
    more, and NaN if the attack failed on one of them. Call ``update(model, x, y)``. Keywords of that call go to
    evaluate() too, for what differs from batch to batch.

    Args:
        eps: The largest distance of an example, such as 0.1 or "8/255".
        **options: Arguments of pyclever.evaluate(), and of torchmetrics.Metric.
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    counts: Tensor

    def __init__(self, eps: float | str, **options: Any) -> None:
        ours, theirs = _divided(options, evaluate)
        super().__init__(**theirs)
        self.options = {"eps": non_negative("eps", eps), "keep_adversarial": False, **ours}
        self.add_state("counts", default=torch.zeros(5, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, model: Callable[[Tensor], Any], x: Tensor, y: Tensor, **arguments: Any) -> None:
        result = evaluate(model, x, y, **{**self.options, **arguments})
        right = result.predicted == result.label
        statuses = [status for status, is_right in zip(result.status, right.tolist(), strict=True) if is_right]
        found = [len(result), len(statuses), *map(statuses.count, ("unusable_target", "broken", "attack_failed"))]
        self.counts += torch.tensor(found, device=self.counts.device)

    def compute(self) -> Tensor:
        inputs, right, skipped, broken, failed = self.counts
        # An input whose target is its own class is not attacked, and counts towards the clean accuracy alone.
        withstood = torch.where(right > 0, (right - skipped - broken) / (right - skipped), 1.0)
        return torch.where(failed > 0, torch.nan, right / inputs * withstood)


def _divided(options: dict[str, Any], function: Callable[..., Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that the function takes, and the others."""
    names = inspect.signature(function).parameters
    return {name: options[name] for name in options if name in names}, {
        name: options[name] for name in options if name not in names
    }
