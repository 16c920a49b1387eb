"""The two nonlinear steps that all others are written with, and the lines that bound them over an interval.

A slope is only a choice. The intercept is then computed for that slope, so no choice can make a line unsound.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyclever.certification.forms import channels_last


class Nonlinear:
    """An increasing function of one element, whose slope is at most 1."""

    offset = 0.0  # The most that its value adds to the magnitudes that are rounded.

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def bends(self, lower: Tensor, upper: Tensor, negligible: Tensor) -> Tensor:
        """Where tighter bounds could give better lines."""
        raise NotImplementedError

    def extremes(self, lower: Tensor, upper: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the largest value of f(z) - slope * z."""
        values = [self(z) - slope * z for z in (lower, upper)]
        values += [self(z) - slope * z for z in (one.clamp(lower, upper) for one in self.turns(slope))]
        return torch.stack(values).aminmax(dim=0)

    def turns(self, slope: Tensor) -> list[Tensor]:
        """All the points at which f(z) - slope * z may turn."""
        raise NotImplementedError

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        return ((self(upper) - self(lower)) / (upper - lower).clamp(min=torch.finfo(lower.dtype).tiny)).clamp(0, 1)

    def slopes(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Of the lines below and above that leave the least area to the function."""
        raise NotImplementedError


class Rectifier(Nonlinear):
    def __call__(self, x: Tensor) -> Tensor:
        return x.relu()

    def bends(self, lower: Tensor, upper: Tensor, negligible: Tensor) -> Tensor:
        return torch.minimum(-lower, upper) > negligible

    def extremes(self, lower: Tensor, upper: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """With a slope from 0 to 1, the line through the origin lies below."""
        return torch.zeros_like(slope), torch.maximum(-slope * lower, upper - slope * upper).clamp_(min=0)

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        above = upper.relu()
        return above / (above - lower.clamp(max=0)).clamp_(min=torch.finfo(lower.dtype).tiny)

    def slopes(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return (lower + upper).sign_().clamp_(min=0), self.chord(lower, upper)


class Tanh(Nonlinear):
    offset = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return x.tanh()

    def bends(self, lower: Tensor, upper: Tensor, negligible: Tensor) -> Tensor:
        return upper.tanh() - lower.tanh() > negligible

    def turns(self, slope: Tensor) -> list[Tensor]:
        point = slope.rsqrt().clamp(min=1).acosh()
        return [point, -point]

    def slopes(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self._below(lower, upper), self._below(-upper, -lower)

    def _below(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The slope of the convex envelope in the middle. It follows tanh up to a point, and then goes straight."""
        first, last, end = lower, upper.clamp(max=0).maximum(lower), upper.tanh()
        for _ in range(12):
            point = (first + last) / 2
            under = (value := point.tanh()) + (1 - value.square()) * (upper - point) <= end
            first, last = torch.where(under, point, first), torch.where(under, last, point)
        middle = (lower + upper) / 2
        return torch.where(middle <= first, 1 - middle.tanh().square(), self.chord(first, upper))


@dataclass(frozen=True)
class Lines:
    """The lines of one step for several inputs, with the channels last. Each pair is made when it is first needed."""

    function: Nonlinear
    lower: Tensor  # Of its operand.
    upper: Tensor
    likely: Tensor | None = None  # Where a ReLU's line below should touch it, if not in the interval's middle.

    @cached_property
    def parallel(self) -> tuple[Tensor, Tensor, Tensor]:
        """The chord's slope, the middle of the two intercepts, and half their difference."""
        lower, upper = self._ends
        least, most = self.function.extremes(lower, upper, slope := self.function.chord(lower, upper))
        half = (most - least) / 2
        return slope, half if isinstance(self.function, Rectifier) else least + half, half

    @cached_property
    def adaptive(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The slopes below and above, and the intercepts. A ReLU's line below has none."""
        below, above = self.function.slopes(*self._ends)
        if self.likely is not None:
            below = channels_last(torch.where(self.lower < 0, self.likely.minimum(self.upper) > 0, True)).to(above)
        least = None if isinstance(self.function, Rectifier) else self.function.extremes(*self._ends, below)[0]
        return below, above, least, self.function.extremes(*self._ends, above)[1]

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        return channels_last(self.lower), channels_last(self.upper)
