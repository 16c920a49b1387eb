from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyclever.adapter.bpda import bypass
from pyclever.adapter.outputs import find_logits, with_two_classes
from pyclever.errors import name_of


@dataclass(frozen=True)
class Model:
    """A user's classifier as a function from a batch to logits (rows, classes)."""

    function: Callable[[Tensor], Any]
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size  # Of one input.
    writes_input: bool = True
    random: bool = False
    probabilities: bool = False  # Its outputs look like them.
    widened: bool = False  # It is a float32 copy of a half-precision model, which nobody asked for.
    hint: str = ""  # A sentence on the likely cause of its randomness.
    transform: Callable[[Tensor], Any] | None = None  # A step before it, which gradients pass unchanged.
    defence: Callable[[Tensor], Tensor] | None = None  # Comes after the transform, and brings its own gradients.
    votes: int = 15  # A random model's class is the commonest in this many draws.
    draws_by_row: bool = False  # Its rows are known to get independent draws.
    layout: str | None = None  # If its inputs are videos.
    autocast: torch.dtype | None = None
    tf32: bool = False  # Its gradients may take TF32 products, which everything else of the measurement does not.

    @property
    def accurate_dtype(self) -> torch.dtype:
        """What points, norms and results are computed in."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def describe(self, precision: str) -> dict[str, Any]:
        """Its part of a result's settings."""
        return {
            "transform": None if self.transform is None else name_of(self.transform),
            "precision": precision if precision != "auto" else str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
        }

    def transformed(self, x: Tensor) -> Tensor:
        x = x if self.transform is None else bypass(self.transform, x, x)
        return x if self.defence is None else self.defence(x)

    def raw(self, x: Tensor) -> Tensor:
        """The logits, with a single logit still in one column."""
        batch = self.transformed(x)
        batch = batch.clone() if self.writes_input else batch
        if self.autocast is None:
            return find_logits(self.function(batch), len(x))
        with torch.autocast(self.device.type, self.autocast):
            return find_logits(self.function(batch), len(x))

    def __call__(self, x: Tensor) -> Tensor:
        return with_two_classes(self.raw(x))

    def centers(self, x: Tensor) -> Tensor:
        """The inputs as this model sees them, in the accurate type."""
        return self.take(x).to(self.accurate_dtype)

    def take(self, x: Tensor) -> Tensor:
        """A contiguous copy of x that this model can run on, and that is no inference tensor."""
        return x.to(self.dtype).to(self.device, copy=True, memory_format=torch.contiguous_format)
