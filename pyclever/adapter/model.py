from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from pyclever.adapter.bpda import bypass
from pyclever.adapter.outputs import Output
from pyclever.errors import name_of


@dataclass(frozen=True)
class Model:
    """A user's classifier as a function from a batch to logits (rows, classes)."""

    function: Callable[[Tensor], Any]
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size  # Of one input.
    output: Output = field(default_factory=Output)
    hidden: tuple[nn.Module, ...] = ()  # The modules that it runs without owning them, as a plain function does.
    writes_input: bool = True
    fixed_rows: int | None = None  # The only size of batch that it takes.
    fewest_rows: int = 1  # 2 if it fails on a batch of one, as after squeeze().
    # If the bounds fix some elements: 0 for those and 1 for the others, and their values unless a transform follows.
    frozen: tuple[Tensor, Tensor | None] | None = None
    doubts: tuple[str, ...] = ()  # Warnings about how it is read.
    random: bool = False
    probabilities: bool = False  # Its outputs look like them, and are taken as they are.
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

    @property
    def modules(self) -> list[nn.Module]:
        """All that it runs, as far as the probe has seen."""
        return [*(self.function.modules() if isinstance(self.function, nn.Module) else ()), *self.hidden]

    def describe(self, precision: str) -> dict[str, Any]:
        """Its part of a result's settings."""
        return {
            "transform": None if self.transform is None else name_of(self.transform),
            "precision": precision if precision != "auto" else str(self.dtype).removeprefix("torch."),
            "device": str(self.device),
            "output": self.output.key,
            "output_kind": self.output.kind,
        }

    def transformed(self, x: Tensor) -> Tensor:
        x = x if self.transform is None else bypass(self.transform, x, x)
        return x if self.defence is None else self.defence(x)

    def __call__(self, x: Tensor) -> Tensor:
        if self.frozen is not None:  # An element that cannot move has no part in the gradient.
            free, values = self.frozen
            x = x * free + (x.detach() * (1 - free) if values is None else values)
        return self.in_batches(x, self.output.scores)

    def in_batches(self, x: Tensor, read: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """read(result, batch) for the rows of x, in batches of a size that the model takes."""
        found, x = [], self.transformed(x)
        for part in x.split(self.fixed_rows) if self.fixed_rows else [x]:
            rows, lacking = len(part), (self.fixed_rows or self.fewest_rows) - len(part)
            if lacking > 0:
                part = torch.cat([part, part[-1:].detach().expand(lacking, *part.shape[1:])])
            with torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
                scores = read(self.function(part.clone() if self.writes_input else part), part)
            found.append(scores[:rows] if lacking > 0 else scores)
        return found[0] if len(found) == 1 else torch.cat(found)

    def computed_by(self, function: Callable[[Tensor], Tensor], *, writes_input: bool) -> "Model":
        """The model with a function that gives its logits directly, as its graph does."""
        return replace(self, function=function, output=Output(kind="logits"), frozen=None, writes_input=writes_input)

    def centers(self, x: Tensor) -> Tensor:
        """The inputs as this model sees them, in the accurate type."""
        return self.take(x).to(self.accurate_dtype)

    def take(self, x: Tensor) -> Tensor:
        """A contiguous copy of x that this model can run on, and that is no inference tensor."""
        return x.to(self.dtype).to(self.device, copy=True, memory_format=torch.contiguous_format)
