"""A few calls that find out whether a model can be measured at all."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from pyclever.adapter.model import Model
from pyclever.adapter.outputs import find_logits, looks_like_probabilities
from pyclever.errors import first_line

NO_GRADIENT_PATH = (
    "the model has no gradient path from its input to its logits. Remove torch.no_grad(), .detach(), NumPy and "
    "integer steps from its forward pass. A step that has no gradient can be passed as transform=, or wrapped in "
    "pyclever.BPDA."
)
_REPEATS = 12  # A model that tosses a coin often repeats itself.


def examine(model: Model, trio: Tensor, hidden: list[nn.Module], *, gradients: bool) -> Model | None:
    """Check the model on one input and two batch-mates, (3, ...), and record how it behaves.

    Returns None if its output there is not finite, so that the caller can try another input. `hidden` fills up with
    the modules that the model calls but does not own. Without `gradients`, the model need not have any.
    """
    pair = model.take(trio[:2]).requires_grad_(gradients)
    batch = model.transformed(pair).clone()
    version = batch._version
    logits = find_logits(model.function(batch), 2)
    writes_input = batch._version != version
    gradient = None
    if gradients and logits.requires_grad:
        weights = torch.arange(1, logits.shape[1] + 1, device=logits.device).sqrt()  # Unequal: a softmax sums to 1.
        (gradient,) = torch.autograd.grad((logits[0] * weights).sum(), pair, allow_unused=True)
    if gradients and gradient is None:
        raise ValueError(NO_GRADIENT_PATH)
    if logits[0].isnan().any():
        return None

    with torch.no_grad():
        changed = _differ(logits[0], model.raw(model.take(trio[::2]))[0])
        # Not every difference is due to the neighbour: some layers take another route when they need no gradient.
        again = model.raw(pair.detach())[0] if changed else logits[0]
        random = changed and any(_differ(again, model.raw(pair.detach())[0]) for _ in range(_REPEATS))
        changed = changed and not _differ(logits[0], again)
    training = next((type(part).__name__ for part in hidden if part.training), None)
    hint = f" It calls a {training} that is in training mode." if training else ""
    if (changed and not random) or (gradient is not None and gradient[1].nan_to_num(0.0, 0.0, 0.0).any()):
        raise ValueError(
            f"the model's output for one input depends on the other inputs in its batch.{hint} Remove batch "
            "statistics from it. A function hides its modules: call .eval() on them, or pass a module that owns them."
        )
    probabilities = looks_like_probabilities(logits)
    return replace(model, writes_input=writes_input, random=random, probabilities=probabilities, hint=hint)


def neighbours(single: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The input and two opposite points near it, as (3, ...)."""
    center = single.cpu().double()
    noise = 2 * torch.rand(center.shape, generator=torch.Generator().manual_seed(0), device="cpu") - 1
    step = 0.1 * (center.abs().mean().item() or 1.0)
    return torch.stack([center, *((center + side * step * noise).clamp(lower, upper) for side in (1, -1))])


def explain_failure(model: Model, x: Tensor, error: Exception) -> None:
    """Raise a clearer error if the model failed for a reason that users often meet."""
    if "numpy() on Tensor that requires grad" in str(error):
        raise ValueError(NO_GRADIENT_PATH) from error
    # One input has few rows (channels, tokens), so a large x is a batch, and too costly to try as one input.
    if x.numel() <= 2**25 and not _runs(model, x[[0, 0]]) and _runs(model, torch.stack([x, x])):
        raise ValueError(
            f"x of shape {tuple(x.shape)} seems to lack the batch dimension: the model fails on it "
            f"({first_line(error)}) but accepts x[None]. Pass x[None]."
        ) from error


def _runs(model: Model, x: Tensor) -> bool:
    try:
        with torch.no_grad():
            model.raw(model.take(x))
    except Exception:  # Any failure is the answer; the caller goes on to raise the first one.
        return False
    return True


def _differ(a: Tensor, b: Tensor) -> bool:
    """Whether two rows of logits differ by more than the order of a sum can explain."""
    a, b = (row.detach().nan_to_num(0.0, 0.0, 0.0) for row in (a, b))
    scale = a.abs().maximum(a[a >= a.max() - 1e3].abs().max())  # A class masked with -1e9 must not set it for all.
    return bool(((a - b).abs() > min(100 * torch.finfo(a.dtype).eps, 0.02) * scale).any())
