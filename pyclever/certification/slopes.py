"""Optimised slopes (alpha-CROWN, arXiv 2011.13824).

Every row has slopes of its own and maximises its own bound. So no gradient passes through the bounds of earlier
layers, and autograd holds one chunk of rows at a time.
"""

import torch
from torch import Tensor

from pyclever.certification.backward import Backward, Slopes
from pyclever.certification.forms import Form
from pyclever.certification.network import ProofStep

_FIRST_STEP, _LAST_STEP, _MOMENTUM = 0.5, 0.05, 0.5


def optimised(backward: Backward, start: ProofStep, form: Form, steps: int) -> Tensor:
    """The best lower bound of each row, over CROWN's slopes and so many steps of ascent from them."""
    slopes: Slopes = {}
    with torch.enable_grad():
        bound = backward.adaptive(start, form, slopes)
    best, leaves = bound.detach(), list(slopes.values())
    velocities = [torch.zeros_like(one) for one in leaves]
    for step in range(steps if leaves else 0):
        with torch.enable_grad():
            gradients = torch.autograd.grad(bound.sum(), leaves)
        size = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (step / max(1, steps - 1))
        for slope, velocity, gradient in zip(leaves, velocities, gradients, strict=True):
            # A NaN here stays in the slope, and makes the row's later bounds NaN.
            slope.detach().add_(velocity.mul_(_MOMENTUM).add_(gradient).sign(), alpha=size).clamp_(0, 1)
        with torch.set_grad_enabled(step < steps - 1):
            bound = backward.adaptive(start, form, slopes)
        best = best.fmax(bound.detach())
    return best
