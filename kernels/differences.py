"""The first layer's operand: each point's difference from its input, clipped to the bounds and in the layer's order."""

import torch
import triton
import triton.language as tl

from pyclever.kernels.epilogue import Rows, unit_for

_ROWS, _COLUMNS = 16, 128


@triton.jit(do_not_specialize=["sixteens", "size", "points", "count"])
def differences_kernel(
    out: tl.tensor, ranges: tl.tensor, draws: tl.tensor, order: tl.tensor, radii: tl.tensor, bounds: tl.tensor,
    low: tl.tensor, high: tl.tensor, sixteens: tl.tensor, size: tl.tensor, points: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, stride = tl.num_programs(1) * ROWS, sixteens * 16
    row, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    point = tl.minimum(row, points - 1).to(tl.int64)  # The rows that fill the last tile repeat the last point.
    element = tl.load(order + column, column < size, other=0)
    step = (
        tl.load(draws + (point % count)[:, None] * size + element[None, :]) * tl.load(radii + point // count)[:, None]
    )
    own, inside = (point // count)[:, None] * stride + column[None, :], (column < stride)[None, :]
    step = tl.minimum(tl.maximum(step, tl.load(low + own, inside, other=0.0)), tl.load(high + own, inside, other=0.0))
    bound = tl.load(bounds + point)
    unit = unit_for(bound)
    place = out + row.to(tl.int64)[:, None] * stride + column[None, :]
    tl.store(place, (step * (1.0 / unit)[:, None]).to(out.dtype.element_ty), inside)
    if tl.program_id(0) == 0:
        tl.store(ranges + row, unit)
        tl.store(ranges + rows + row, bound / unit)


def differences(
    out: Rows,
    draws: torch.Tensor,
    order: torch.Tensor,
    radii: torch.Tensor,
    bounds: torch.Tensor,
    low: torch.Tensor,
    high: torch.Tensor,
) -> None:
    """Fill `out` with clip(radius * draw, low, high), for each input and each of the draws (count, size).

    Column c takes element order[c] of a draw. low and high (inputs, stride) are in the columns' order, and zero after
    them. bounds (inputs, count) hold a bound on each point's largest magnitude.
    """
    rows, stride = out.values.shape
    differences_kernel[(triton.cdiv(stride, _COLUMNS), rows // _ROWS)](
        *out, draws, order, radii, bounds, low, high, stride // 16, draws.shape[1], bounds.numel(), len(draws),
        _ROWS, _COLUMNS,
    )  # fmt: skip
