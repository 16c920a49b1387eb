"""Whether a lower precision is good enough for a model: its error beside that between two seeds."""

from dataclasses import replace

import torch
from torch import Tensor

from pyclever.adapter.model import Model
from pyclever.engines.base import ClassPairs, Engine
from pyclever.engines.loop import Loop
from pyclever.threat.balls import Balls

REDUCED = ("float16", "tf32")  # The faster first. They keep equally many digits, and TF32 has float32's range.
CHECKED_INPUTS, _BATCHES, _SAMPLES = 4, 20, 8
CHECKED_POINTS = 3 * CHECKED_INPUTS * _BATCHES * _SAMPLES
_SHARE_OF_SPREAD, _LARGEST_ERROR = 0.2, 0.01  # Both for the median input.
_NEGLIGIBLE = 1e-3  # For an input whose ball lies in one linear region, where seeds do not differ at all.


def in_precision(model: Model, precision: str | None) -> Model:
    if precision is None:
        return model
    return replace(model, tf32=True) if precision == "tf32" else replace(model, autocast=torch.float16)


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    return torch.where(found == expected, 0, (found / expected - 1).abs())


def logits_differ(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """For each row, whether a logit is off by more than this share of its own size and the two largest ones'."""
    scale = expected.abs().maximum(expected.topk(2).values.nan_to_num(0.0, 0.0, 0.0).abs().amax(1, keepdim=True))
    return ~((found == expected) | ((found - expected).abs() <= tolerance * scale)).all(1)


class PrecisionCheck:
    """Compares batch maxima on a few of the user's inputs. A fit would add noise of its own to both figures."""

    def __init__(self, exact: Loop, balls: Balls, pairs: ClassPairs) -> None:
        self._exact, self._inputs = exact, (balls[:CHECKED_INPUTS], pairs[:CHECKED_INPUTS])
        self._expected = self._maxima(exact)
        self._spread = self._error(replace(exact, seed=exact.seed ^ 1))

    def verdict(self, engine: Engine, chunk: int) -> tuple[bool, str]:
        """Whether the engine passes, and the figures in words."""
        error = self._error(replace(self._exact, engine=engine, chunk=chunk))
        typical, spread = error.quantile(0.5).item(), self._spread.quantile(0.5).item()
        passes = typical <= min(_SHARE_OF_SPREAD * spread, _LARGEST_ERROR)
        words = f"it moves the batch maxima by {typical:.3%}, and another seed by {spread:.3%}"
        if passes and not (error <= self._spread.clamp(min=_NEGLIGIBLE)).all():
            return False, f"it moves one input's batch maxima by more than another seed does, up to {error.max():.3%}"
        return passes, words

    def _maxima(self, loop: Loop) -> Tensor:
        return loop.maxima(*self._inputs, range(_BATCHES * _SAMPLES), _SAMPLES).flatten(1).cpu()

    def _error(self, loop: Loop) -> Tensor:
        """For each input, the root mean square of the changes, over that of the maxima."""
        change, size = (part.double().norm(dim=1) for part in (self._maxima(loop) - self._expected, self._expected))
        return torch.where(change == 0, 0, change / size).nan_to_num(torch.inf, torch.inf)
