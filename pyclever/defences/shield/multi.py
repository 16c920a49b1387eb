from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.output_probe import class_scores
from pyclever.defences.shield.base import Shield


class MultiShield(Shield):
    """A classifier that abstains when an image-text model disagrees with it (Villani et al., arXiv 2412.10353).

    The image-text model is called the aligner. If f is the class that the classifier predicts and h holds the aligner's
    similarities, the rejection score is `R = max(h) - h[f]`. An input is rejected when R is above the threshold. An
    attacker who knows both models can defeat this defence, and evaluate() measures that with an adaptive attack. See
    docs/shield.md.

    Args:
        classifier: An nn.Module, or a function from a batch to logits of shape (N, K).
        aligner: An nn.Module, or a function from a batch to similarities of shape (N, K), with the classes in the same
            order as the classifier's. It is usually a ClipAligner.
        threshold: The rejection score above which an input is rejected. With 0, an input is accepted only if both
            models rank the same class first. The method `calibrate` chooses a threshold for a given rejection rate on
            clean inputs.

    Raises:
        TypeError: If the classifier or the aligner is not callable.
        ValueError: If the threshold is negative.

    Example:
        >>> shield = MultiShield(lambda x: x[:, :2], lambda x: x[:, 2:])
        >>> shield.predict(torch.tensor([[0.0, 1.0, 0.2, 0.3], [0.0, 1.0, 0.3, 0.2]]))
        tensor([ 1, -1])
    """

    _LEAST_COST = 0.0

    def __init__(
        self, classifier: Callable[[Tensor], Any], aligner: Callable[[Tensor], Any], *, threshold: float = 0.0
    ) -> None:
        super().__init__(classifier, threshold)
        if not callable(aligner) or isinstance(aligner, type):
            raise TypeError(
                f"aligner must be a ClipAligner or a function from a batch to similarities, got {aligner!r:.80}"
            )
        self.aligner = aligner

    def _outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, similarities = class_scores(self.classifier, x), class_scores(self.aligner, x)
        if logits.shape != similarities.shape:
            raise ValueError(
                f"the classifier has {logits.shape[1]} classes but the aligner has {similarities.shape[1]}: give one "
                "class name for each logit, in the same order"
            )
        return logits, similarities

    def _costs(self, second: Tensor) -> Tensor:
        top = second.topk(2)
        leads = torch.arange(second.shape[1], device=second.device) == top.indices[:, :1]
        return torch.where(leads, top.values[:, 1:], top.values[:, :1]) - second

    def _aligner(self) -> Callable[[Tensor], Any]:
        return self.aligner
