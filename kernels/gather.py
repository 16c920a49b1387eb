"""The layers that multiply no matrices: copies, slices, means, max-pooling, and their transposes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pyclever.kernels.epilogue import SIZES, Epilogue, Rows, finish

SUM, POOL, UNPOOL = map(tl.constexpr, range(3))
_COLUMNS = 64


class Taps(NamedTuple):
    """Each output element reads one source element for each tap. An entry stands for a run of neighbouring elements."""

    kind: int
    run: int  # 8 where whole vectors move together, and otherwise 1.
    sources: torch.Tensor  # (taps, stride / run) int32, in runs; -1 for none.
    # (taps, stride) float32. For SUM the terms' weights, and for UNPOOL the tap by which the window reads the element.
    weights: torch.Tensor | None
    gain: float

    @property
    def tiles(self) -> int:
        return triton.cdiv(self.sources.shape[1] * self.run, _COLUMNS)


class Pooling(NamedTuple):
    winners: torch.Tensor | None = None  # (the points' rows, the pooled stride): the tap of each window's maximum.
    before: torch.Tensor | None = None  # (inputs, stride) float32: the source at the inputs themselves.
    after: torch.Tensor | None = None  # Its maxima there.


@triton.jit
def _runs(
    buffer: tl.tensor, row: tl.tensor, stride: tl.tensor, entry: tl.tensor, RUN: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The tile (rows, COLUMNS) of these runs. Three axes let the compiler see that a run is one aligned load."""
    place = row.to(tl.int64)[:, None, None] * stride + (entry * RUN)[None, :, None] + tl.arange(0, RUN)[None, None, :]
    values = tl.load(buffer + place, (entry >= 0)[None, :, None], other=0)
    return tl.reshape(values, (row.shape[0], COLUMNS)).to(tl.float32)


@triton.jit(do_not_specialize=[*SIZES, "taps"])
def gather_kernel(
    source: tl.tensor, source_ranges: tl.tensor, source_sixteens: tl.tensor,
    sources: tl.tensor, weights: tl.tensor, taps: tl.tensor, gain: tl.tensor,
    winners: tl.tensor, before: tl.tensor, after: tl.tensor,
    out: tl.tensor, out_ranges: tl.tensor, addend: tl.tensor, addend_ranges: tl.tensor,
    centers: tl.tensor, masks: tl.tensor, mask_rows: tl.tensor,
    sixteens: tl.tensor, points: tl.tensor, count: tl.tensor, slope: tl.tensor,
    MODE: tl.constexpr, DUAL: tl.constexpr,
    KIND: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    stride, source_stride = sixteens * 16, source_sixteens * 16
    row, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    run, inside = tl.program_id(0) * (COLUMNS // RUN) + tl.arange(0, COLUMNS // RUN), (column < stride)[None, :]
    total = tl.full((ROWS, COLUMNS), -float("inf") if KIND == POOL else 0.0, tl.float32)
    if KIND == POOL:
        own = (tl.minimum(row, points - 1) // count).to(tl.int64)
        largest = tl.load(after + own[:, None] * stride + column[None, :], inside, other=0.0)
        inverse = 1.0 / tl.load(source_ranges + row)
        best = tl.zeros((ROWS, COLUMNS), tl.int32)
    for tap in range(taps):
        entry = tl.load(sources + tap * (stride // RUN) + run, run < stride // RUN, other=-1)
        value = _runs(source, row, source_stride, entry, RUN, COLUMNS)
        if KIND == POOL:  # The difference of the maxima: each tap starts as far below as it lies at the input.
            value += (_runs(before, own, source_stride, entry, RUN, COLUMNS) - largest) * inverse[:, None]
            there = tl.reshape(tl.broadcast_to(entry[:, None], (COLUMNS // RUN, RUN)), (COLUMNS,)) >= 0
            better = there[None, :] & (value > total)
            total, best = tl.where(better, value, total), tl.where(better, tap, best)
        else:
            weight = tl.load(weights + tap * stride + column[None, :], inside, other=0.0)
            if KIND == UNPOOL:
                total += tl.where(
                    _runs(winners, row % points, source_stride, entry, RUN, COLUMNS) == weight, value, 0.0
                )
            else:
                total += weight * value
    if KIND == POOL:
        total = tl.where(total > -float("inf"), total, 0.0)  # The columns after the layer's own have no taps.
        place = winners + row.to(tl.int64)[:, None] * stride + column[None, :]
        tl.store(place, best.to(winners.dtype.element_ty), inside)
    finish(
        total, 1.0, gain, source_ranges, out, out_ranges, addend, addend_ranges, centers, masks, mask_rows,
        tl.program_id(0) * (COLUMNS // 8), sixteens * 2, stride, points, count, slope, MODE, DUAL,
    )  # fmt: skip


def gather(source: Rows, taps: Taps, pooling: Pooling, epilogue: Epilogue, *, rows: int) -> None:
    """In tiles of so many rows, which must divide the source's."""
    warps = max(4, rows // 8)
    rows //= 1 if taps.run > 1 else 4  # Single elements have an address each, which takes registers.
    gather_kernel[(taps.tiles, len(source.values) // rows)](
        *source, source.values.shape[1] // 16, taps.sources, taps.weights, len(taps.sources), taps.gain, *pooling,
        **epilogue.arguments(), KIND=taps.kind, RUN=taps.run, ROWS=rows, COLUMNS=_COLUMNS, num_stages=1,
        num_warps=warps,
    )  # fmt: skip
