"""Groups of elements that a search without gradients moves together."""

import math

import torch
from torch import Tensor


class Patches:
    """Squares over the last two axes, each in one channel and in a run of `frames`, by default all of them.

    An input of fewer than three axes has no channels, and its patches are runs along its last axis.
    """

    def __init__(
        self, shape: torch.Size, layout: str | None, side: int, device: torch.device, frames: int | None = None
    ) -> None:
        sides = [1] * len(shape)
        if layout is not None:
            sides[layout.index("T")] = frames or shape[layout.index("T")]
        axes = len(_spatial(shape))
        sides[-axes:] = [side] * axes
        counts = [-(-length // side) for length, side in zip(shape, sides, strict=True)]
        self.count = math.prod(counts)
        places = torch.arange(self.count, device=device).view(counts)
        for axis, (length, side) in enumerate(zip(shape, sides, strict=True)):
            places = places.index_select(axis, torch.arange(length, device=device) // side)
        self.places = places.flatten()  # For each element, its patch.

    def spread(self, values: Tensor) -> Tensor:
        """From (..., patches) to (..., elements)."""
        return values.index_select(-1, self.places)

    @staticmethod
    def sides(shape: torch.Size) -> list[int]:
        """Powers of two, from about a quarter of the shorter side down to 1."""
        return [2**power for power in reversed(range(max(1, (min(_spatial(shape)) // 4).bit_length())))]


def _spatial(shape: torch.Size) -> torch.Size:
    return shape[-2 if len(shape) > 2 else -1 :]
