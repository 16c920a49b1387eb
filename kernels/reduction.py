"""Gradient norms and their batch maxima, for every rival at once."""

import torch
import triton
import triton.language as tl

from pyclever.kernels.tiling import TILE_ELEMENTS, norm_code, start_arguments, tile

# Squares leave float32's range below 1e-19 and above 1e19, so they are also summed at two other scales.
_WIDEN = tl.constexpr(2.0**80)
_NARROW = tl.constexpr(2.0**-80)
# The most elements of a row that one program reads. It is fixed, so that a norm does not depend on the chunk.
_PIECE = tl.constexpr(8192)


@triton.jit
def _accumulate(plain: tl.tensor, wide: tl.tensor, narrow: tl.tensor, values: tl.tensor, NORM: tl.constexpr) -> tuple:
    """Add a float32 tile to three running tiles, element by element, so that threads exchange nothing in the loop."""
    if NORM == 1:
        plain += tl.abs(values)
    elif NORM == 2:
        plain += values * values
        wide += (values * _WIDEN) * (values * _WIDEN)
        narrow += (values * _NARROW) * (values * _NARROW)
    else:
        plain = tl.maximum(plain, tl.where(values == values, tl.abs(values), float("inf")))
    return plain, wide, narrow


@triton.jit
def _finish(plain: tl.tensor, wide: tl.tensor, narrow: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """The norm of each row of the running tiles, or +inf where it is not finite."""
    if NORM == 0:
        norm = tl.max(plain, axis=1)
    else:
        norm = tl.sum(plain, axis=1)
        if NORM == 2:
            small = tl.sqrt(tl.sum(wide, axis=1)) * _NARROW
            large = tl.sqrt(tl.sum(narrow, axis=1)) * _WIDEN
            norm = tl.where(norm < 1e-24, small, tl.where(norm < 1e37, tl.sqrt(norm), large))
    return tl.where(norm == norm, norm, float("inf"))


@triton.jit(do_not_specialize=["rows", "count", "batches", "samples", "start"])
def reduce_kernel(
    out: tl.tensor, gradients: tl.tensor, rows: tl.tensor, count: tl.tensor, size: tl.tensor,
    batches: tl.tensor, samples: tl.tensor, start: tl.tensor, position: tl.tensor,
    NORM: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """If a piece is a WHOLE row, raise the maxima in `out`. Otherwise write each piece's norm there."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    zero = tl.zeros((ROWS, BLOCK), tl.float32)
    plain, wide, narrow = zero, zero, zero  # Not as one tuple, which Triton 3.2 cannot pass.
    first = tl.program_id(1).to(tl.int64) * _PIECE
    end = tl.minimum(first + _PIECE, size)
    while first < end:
        column = first + tl.arange(0, BLOCK)
        inside = (row < rows)[:, None] & (column < size)[None, :]
        values = tl.load(gradients + row[:, None] * size + column[None, :], inside, other=0.0)
        plain, wide, narrow = _accumulate(plain, wide, narrow, values.to(tl.float32), NORM)
        first += BLOCK
    norm = _finish(plain, wide, narrow, NORM)
    if WHOLE:  # A maximum does not depend on the order of its terms, so the atomic keeps the result repeatable.
        if position is not None:
            start = tl.load(position)
        batch = (start + row % count) // samples
        tl.atomic_max(out + (row // count) * batches + batch, norm, (row < rows) & (batch < batches), sem="relaxed")
    else:
        tl.store(out + row * tl.num_programs(1) + tl.program_id(1), norm, row < rows)


def reduce(
    maxima: torch.Tensor, gradients: torch.Tensor, *, norm: float, samples: int, start: int | torch.Tensor
) -> None:
    """Raise float32 maxima (series, batches) to the norms of gradients (series, count, size), both contiguous.

    The gradients belong to points start to start + count. A norm that is not finite counts as +inf. Long rows are
    shared among programs, and a second launch takes the norm of their pieces' norms.
    """
    series, count, size = gradients.shape
    (rows, block), pieces = tile(size, TILE_ELEMENTS // 2), triton.cdiv(size, _PIECE.value)
    out = maxima if pieces == 1 else maxima.new_empty(series, count, pieces)
    reduce_kernel[(triton.cdiv(series * count, rows), pieces)](
        out, gradients, series * count, count, size, maxima.shape[1], samples, *start_arguments(start),
        norm_code(norm), pieces == 1, rows, block,
    )  # fmt: skip
    if pieces > 1:
        reduce(maxima, out, norm=norm, samples=samples, start=start)
