"""What follows a layer's sum, before it leaves the registers: the residual sum, the ReLU or its mask, or the norm.

A buffer has a row for each point, and in the backward pass for each rival of each point. It holds its values divided by
a power of two, the row's *unit*. Its `ranges` (2, rows) hold the units and each row's *peak*, the largest magnitude
stored. From its operands' peaks a layer has a bound on its own result, and takes the unit that puts this bound just
below half precision's limit. So nothing can overflow, and a row's bits do not depend on any other row. A row that stays
so far below its bound that it loses digits gets an infinite peak in the next layer, and an infinite norm in the end.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

STORE, RECTIFY, MASK, NORM = map(tl.constexpr, range(4))
LOWEST_PEAK = tl.constexpr(2.0**-7)  # What underflows beside it is below 2**-18 of it.
LARGEST_VALUE = tl.constexpr(2.0**100)  # Beyond this, float32 itself may overflow in the original model.


class Rows(NamedTuple):
    values: torch.Tensor  # (rows, stride), with a stride that is a multiple of 16 and zeros after the layer's elements.
    ranges: torch.Tensor  # (2, rows) float32. The peaks begin at zero.


@dataclass(frozen=True)
class Epilogue:
    """The launchers' arguments for ``finish``. Row r belongs to point r % points, and point p to input p // count."""

    mode: int
    out: Rows  # For NORM, its values are float32 (rows, tiles): the norm of each tile of columns.
    stride: int
    addend: Rows | None
    centers: torch.Tensor | None  # (inputs, stride) float32: what the ReLU gets at the inputs themselves.
    masks: torch.Tensor | None  # (stride / 8, the points' rows) uint8: a bit for each element that is on.
    points: int
    count: int
    slope: float
    dual: int  # The code of the norm for NORM, and otherwise 0.

    def arguments(self) -> dict[str, object]:
        addend, addend_ranges = self.addend or (None, None)
        return {
            "out": self.out.values,
            "out_ranges": self.out.ranges,
            "addend": addend,
            "addend_ranges": addend_ranges,
            "centers": self.centers,
            "masks": self.masks,
            "mask_rows": 0 if self.masks is None else self.masks.shape[1],
            "sixteens": self.stride // 16,
            "points": self.points,
            "count": self.count,
            "slope": self.slope,
            "MODE": self.mode,
            "DUAL": self.dual,
        }


# Sizes are passed in sixteens or eights and multiplied in the kernel, so one compiled kernel serves all of them and
# still knows that its accesses are aligned.
SIZES = ("mask_rows", "sixteens", "source_sixteens", "points", "count")


@triton.jit
def unit_for(bound: tl.tensor) -> tl.tensor:
    """The power of two that brings a bound into [2**14, 2**15)."""
    exponent = (bound.to(tl.int32, bitcast=True) >> 23) & 255
    return (tl.maximum(exponent - 14, 16) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _range(ranges: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Each row's unit (0 for a row of zeros), its largest magnitude, and whether it can be trusted."""
    unit, peak = tl.load(ranges + row), tl.load(ranges + rows + row)
    sound = ((peak == 0) | (peak >= LOWEST_PEAK)) & (peak * unit < LARGEST_VALUE)
    return tl.where(peak == 0, 0.0, unit), peak * unit, sound


@triton.jit
def _columns(
    total: tl.tensor, factor: tl.tensor, addend_factor: tl.tensor, inverse: tl.tensor, row: tl.tensor,
    out: tl.tensor, addend: tl.tensor, centers: tl.tensor, masks: tl.tensor, mask_rows: tl.tensor,
    first: tl.tensor, end: tl.tensor, stride: tl.tensor, points: tl.tensor, count: tl.tensor, slope: tl.tensor,
    MODE: tl.constexpr, DUAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Finish some columns, in the result's units. Returns each row's largest magnitude, or for NORM its norm."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    column, byte = first * 8 + tl.arange(0, COLUMNS), (first + tl.arange(0, COLUMNS // 8))[None, :]
    inside, bit = (column < end * 8)[None, :], tl.arange(0, 8)[None, None, :]
    place = row.to(tl.int64)[:, None] * stride + column[None, :]
    total *= factor[:, None]
    if addend is not None:
        total += tl.load(addend + place, inside, other=0.0).to(tl.float32) * addend_factor[:, None]
    if MODE == RECTIFY:  # relu(z + d) - relu(z), without ever rounding d against z.
        own = (tl.minimum(row, points - 1) // count).to(tl.int64)
        z = tl.load(centers + own[:, None] * stride + column[None, :], inside, other=0.0) * inverse[:, None]
        on = total + z > 0
        total = tl.where(on, total, slope * total) + tl.where(on == (z > 0), 0.0, (slope - 1) * tl.abs(z))
        bits = tl.sum(tl.reshape(on.to(tl.int32), (ROWS, COLUMNS // 8, 8)) << bit, 2)
        tl.store(masks + byte.to(tl.int64) * mask_rows + row[:, None], bits.to(tl.uint8), byte < end)
    if MODE == MASK:
        bits = tl.load(masks + byte.to(tl.int64) * mask_rows + (row % points)[:, None], byte < end, other=0)
        on = tl.reshape((bits.to(tl.int32)[:, :, None] >> bit) & 1, (ROWS, COLUMNS)) != 0
        total = tl.where(on, total, slope * total)
    if MODE != NORM:
        tl.store(out + place, total.to(out.dtype.element_ty), inside)
    if DUAL == 0:
        size = tl.max(tl.abs(total), 1)
    elif DUAL == 1:
        size = tl.sum(tl.abs(total), 1)
    else:
        size = tl.sqrt(tl.sum(total * total, 1))
    return size


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def finish(
    total: tl.tensor, weight_unit: tl.tensor, gain: tl.tensor, source_ranges: tl.tensor,
    out: tl.tensor, out_ranges: tl.tensor, addend: tl.tensor, addend_ranges: tl.tensor,
    centers: tl.tensor, masks: tl.tensor, mask_rows: tl.tensor,
    first: tl.tensor, end: tl.tensor, stride: tl.tensor, points: tl.tensor, count: tl.tensor, slope: tl.tensor,
    MODE: tl.constexpr, DUAL: tl.constexpr,
) -> None:  # fmt: skip
    """For columns `first` to `end`, both in eights, of the rows that the grid's second axis gives.

    `total` is in the source's units times `weight_unit`. `gain` is the most by which the sum can exceed its source.
    """
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    rows, row = tl.num_programs(1) * ROWS, tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    source_unit, bound, sound = _range(source_ranges, row, rows)
    bound *= gain
    addend_unit = source_unit
    if addend is not None:
        addend_unit, addend_bound, addend_sound = _range(addend_ranges, row, rows)
        bound, sound = bound + addend_bound, sound & addend_sound
    unit = unit_for(bound * tl.maximum(tl.abs(slope), 1.0))
    inverse = 1.0 / unit
    factor, addend_factor = source_unit * inverse * weight_unit, addend_unit * inverse
    sound = sound & (bound < LARGEST_VALUE) & (factor < LARGEST_VALUE)

    if MODE == RECTIFY and ROWS * COLUMNS > 4096:  # The centres of a whole tile would not fit in the registers.
        left, right = _halves(total)
        size = _columns(
            left, factor, addend_factor, inverse, row, out, addend, centers, masks, mask_rows,
            first, end, stride, points, count, slope, MODE, DUAL,
        )  # fmt: skip
        other = _columns(
            right, factor, addend_factor, inverse, row, out, addend, centers, masks, mask_rows,
            first + COLUMNS // 16, end, stride, points, count, slope, MODE, DUAL,
        )  # fmt: skip
        size = tl.maximum(size, other)
    else:
        size = _columns(
            total, factor, addend_factor, inverse, row, out, addend, centers, masks, mask_rows,
            first, end, stride, points, count, slope, MODE, DUAL,
        )  # fmt: skip

    if MODE == NORM:  # One norm a tile and no atomics, so that the sum over the tiles is repeatable.
        place = out + row.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
        tl.store(place, tl.where(sound, size * unit, float("inf")))
    else:
        if tl.program_id(0) == 0:
            tl.store(out_ranges + row, unit)
        # Floats that are not negative have the order of their bits, and a maximum does not depend on who comes first.
        peak = tl.where(sound, size, float("inf")).to(tl.int32, bitcast=True)
        tl.atomic_max((out_ranges + rows + row).to(tl.pointer_type(tl.int32)), peak, sem="relaxed")
