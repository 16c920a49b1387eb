"""Steps without gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class BPDA(nn.Module):
    """Wraps a non-differentiable step so that gradients can pass through it.

    This is backward pass differentiable approximation (Athalye et al. 2018, arXiv 1802.00420). The forward pass returns
    exactly the step's output, and the backward pass uses the gradient of a surrogate. Use it for a step inside a model.
    A step that comes before the model can be passed as `transform=` instead.

    Args:
        step: A function from a batch to a floating-point tensor or array. It runs without gradients, on a copy of its
            input.
        surrogate: A differentiable function that approximates the step, and returns the same shape. None means the
            identity.

    Raises:
        TypeError: If the step or the surrogate is not callable.

    Example:
        >>> x = torch.tensor([[0.3, 0.8]], requires_grad=True)
        >>> y = BPDA(torch.round)(x)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()
        ([[0.0, 1.0]], [[1.0, 1.0]])
    """

    def __init__(self, step: Callable[[Tensor], Any], surrogate: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        if not callable(step) or not (surrogate is None or callable(surrogate)):
            raise TypeError(
                "BPDA takes a function as its step, and optionally a second, differentiable function as its surrogate"
            )
        self.step, self.surrogate = step, surrogate

    def forward(self, x: Tensor) -> Tensor:
        """Return `step(x)`, with the gradients of the surrogate."""
        return bypass(self.step, x, x if self.surrogate is None else self.surrogate(x))


def bypass(step: Callable[[Tensor], Any], x: Tensor, smooth: Tensor) -> Tensor:
    """The values of step(x), with the gradients of `smooth`."""
    with torch.no_grad():
        values = step(x.detach().clone())
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if not isinstance(values, Tensor) or not values.is_floating_point():
        kind = getattr(values, "dtype", type(values).__name__)
        raise TypeError(f"a transform must return a floating-point tensor or array, got {kind}")
    if values.shape != smooth.shape:
        raise ValueError(
            f"the transform returned shape {tuple(values.shape)}, but its gradient has the shape "
            f"{tuple(smooth.shape)}. A transform must keep the shape: move resizing into the model, or use "
            "pyclever.BPDA with a surrogate that returns the new shape."
        )
    return values.detach().to(smooth).contiguous() + (smooth - smooth.detach())
