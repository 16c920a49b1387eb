"""Launch parameters that the kernels share."""

import math

import torch
import triton

TILE_ELEMENTS = 2048  # Sixteen a thread at four warps: enough loads in flight, and no register spills.
PROGRAMS = 2048  # Enough to fill a large card: an H100 has 132 multiprocessors, and each holds a dozen or more.


def tile(size: int, widest: int) -> tuple[int, int]:
    """Rows and columns of one program's tile. Short rows share a program; long ones are cut into blocks."""
    block = min(max(triton.next_power_of_2(size), 16), widest)
    return TILE_ELEMENTS // block, block


def norm_code(norm: float) -> int:
    """A norm as a kernel constant: 1, 2, or 0 for infinity."""
    return 0 if math.isinf(norm) else int(norm)


def start_arguments(start: int | torch.Tensor) -> tuple[int, torch.Tensor | None]:
    """A kernel's `start` and `position`. A CUDA graph replays its arguments, so there the number comes from memory."""
    return (0, start) if isinstance(start, torch.Tensor) else (start, None)
