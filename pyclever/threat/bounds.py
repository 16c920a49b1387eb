"""The box that valid inputs lie in."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyclever.errors import name_inputs


@dataclass(frozen=True)
class Bounds:
    """Float64 CPU tensors that broadcast to one input, or have a row for each. No limit is an infinite one."""

    lower: Tensor
    upper: Tensor
    by_input: bool = False
    free: Tensor | None = None  # (1 or inputs, ...) If some elements are frozen, True for the others.

    @classmethod
    def parse(cls, bounds: Any, shape: torch.Size, inputs: int = 1) -> "Bounds":
        """Read a pair of numbers or tensors, or None, for so many inputs of this shape."""
        try:
            lower, upper = (
                torch.as_tensor(side, dtype=torch.float64, device="cpu").detach()
                for side in ((-math.inf, math.inf) if bounds is None else bounds)
            )
        except (TypeError, ValueError) as error:
            message = f"bounds must be a pair (lower, upper) of numbers or tensors, or None, got {bounds!r}"
            raise TypeError(message) from error
        lower, upper = _checked(lower, shape, inputs), _checked(upper, shape, inputs)
        if not (lower <= upper).all() or not (lower < upper).any():
            raise ValueError(f"bounds must be (lower, upper) with lower below upper and no NaN, got {bounds!r}")
        if by_input := max(lower.ndim, upper.ndim) > len(shape):
            lower, upper = torch.broadcast_tensors(lower, upper)
        return cls(lower, upper, by_input).with_mask(None, len(shape) + 1)

    def with_mask(self, mask: Tensor | None, rank: int) -> "Bounds":
        """An element is frozen by a False in the mask, or by equal bounds. `rank` is that of a batch."""
        free = (self.lower < self.upper) & (True if mask is None else mask)
        return replace(self, free=None if free.all() else free[(None,) * (rank - free.ndim)])

    def __getitem__(self, inputs: Tensor) -> "Bounds":
        lower, upper = (side[inputs] if self.by_input else side for side in self.sides)
        free = self.free if self.free is None or len(self.free) == 1 else self.free[inputs]
        return Bounds(lower, upper, self.by_input, free)

    def around(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        """Both sides, shaped like these inputs. A frozen element has its own value as both."""
        lower, upper = (side.to(centers).expand_as(centers) for side in self.sides)
        if self.free is None:
            return lower, upper
        free = self.free.to(centers.device)
        return lower.where(free, centers), upper.where(free, centers)

    def width(self) -> float | None:
        """The distance between the bounds, if it is finite and the same for every element."""
        widths = self.upper - self.lower
        widest = widths.max().item()
        return widest if math.isfinite(widest) and widths.min() >= widest * (1 - 1e-6) else None

    def flat(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """Both sides with one entry for each element of an input, in logical order."""
        lower, upper = (side.to(dtype).to(device).expand(shape).contiguous().view(-1) for side in self.sides)
        return lower, upper

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        return self.lower, self.upper

    def describe(self) -> tuple[Any, Any] | str | None:
        """Bounds that all inputs share as plain numbers or nested lists, which ``parse`` reads back."""
        if self.by_input:
            return "for each input"
        if self.lower.isinf().all() and self.upper.isinf().all():
            return None
        return self.lower.tolist(), self.upper.tolist()

    def outside(self, x: Tensor) -> Tensor:
        """Whether each input lies outside, by more than the rounding of a normalisation."""
        lower, upper = (side.to(x.dtype).to(x.device) for side in self.sides)
        size = torch.maximum(*(side.abs().nan_to_num(posinf=0.0) for side in (lower, upper)))
        slack = max(torch.finfo(x.dtype).eps, 4 * torch.finfo(torch.float32).eps) * size
        return ((x < lower - slack) | (x > upper + slack)).flatten(1).any(1)

    def require_inside(self, x: Tensor) -> None:
        outside = self.outside(x)
        if not outside.any():
            return
        least, most = x.min().item(), x.max().item()
        if least >= 0 and 2 < most <= 255 and (self.upper == 1).all():
            remedy = "If these are 0-255 images, divide them by 255 or pass bounds=(0, 255)."
        else:
            remedy = (
                "If these are normalised images, pass pixels in [0, 1] and move the normalisation into the model. "
                "Otherwise pass the true bounds, or bounds=None for unbounded data."
            )
        raise ValueError(
            f"x is outside the bounds [{self.lower.min():g}, {self.upper.max():g}] at "
            f"{name_inputs(outside.nonzero().flatten().tolist())}: its values run from {least:g} to {most:g}. {remedy}"
        )


def broadcasts(small: torch.Size, shape: torch.Size) -> bool:
    return len(small) <= len(shape) and all(a in (1, b) for a, b in zip(small[::-1], shape[::-1], strict=False))


def _checked(side: Tensor, shape: torch.Size, inputs: int) -> Tensor:
    if not broadcasts(side.shape, torch.Size([inputs, *shape])):
        raise ValueError(
            f"bounds of shape {tuple(side.shape)} do not broadcast to one input of shape {tuple(shape)}, and have no "
            "row for each input. Per-channel bounds for images have the shape (channels, 1, 1)."
        )
    return side[0] if side.ndim > len(shape) and len(side) == 1 else side
