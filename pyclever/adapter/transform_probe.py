"""Noticing a `transform` that changes the scale of its input, such as a normalisation."""

import torch
from torch import Tensor

from pyclever.adapter.bpda import bypass
from pyclever.adapter.model import Model

_SPAN = 0.8  # Of the range, between the darkest and the brightest copy. A one-bit quantiser then has a gain of 1.25.
_MIDDLE = 0.37  # Not a half, where a quantiser looks affine.


def doubts_of_the_transform(model: Model, single: Tensor, lower: Tensor, upper: Tensor) -> list[str]:
    """Gradients pass a transform as if it were the identity. A codec or a blur follows a change of brightness so."""
    if model.transform is None:
        return []
    scale = 1.0 if model.extras.scale is None else model.extras.scale.cpu().double()
    single, lower, upper = (one.cpu().double() * scale for one in (single, lower, upper))
    size = single.abs().max().item() or 1.0
    lower, upper = (
        torch.where(lower.isfinite(), lower, single - size),
        torch.where(upper.isfinite(), upper, single + size),
    )
    width = (upper - lower).expand_as(single)
    dark = lower + (1 - _SPAN) * (single - lower)
    copies = model.take(torch.stack([dark + share * _SPAN * width for share in (0, _MIDDLE, 1)]))
    low, middle, high = bypass(model.transform, copies, copies).cpu().double()
    free = width > 0
    gains = ((high - low) / (_SPAN * width))[free]
    rounding = 100 * torch.finfo(model.dtype).eps
    if ((low.lerp(high, _MIDDLE) - middle).abs() <= rounding * (low.abs() + high.abs())).all():  # It is affine.
        rescales = gains.abs().max() > 1.05 or 0 < gains.abs().median() < 0.95
    else:
        far_outside = ((middle < lower - width) | (middle > upper + width))[free].double().mean() > 0.01
        rescales = gains.mean().abs() > 1.5 or (0 < gains.abs().max() < 0.5) or far_outside
    if not rescales:
        return []
    return [
        "The transform changes the scale of its input, as a normalisation does. The backward pass treats a transform "
        "as the identity, so the gradients and the scores are wrong by that factor. Move this step into the model: "
        "lambda x: model(step(x)). transform= is meant for non-differentiable steps, such as JPEG compression."
    ]
