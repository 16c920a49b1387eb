"""Linear forms: the rows that a backward pass carries from some neurons toward the input.

A value of shape (channels, *sizes) is held here with its channels last, so that a window is a few contiguous pieces.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import add

import torch
from torch import Tensor
from torch.nn import functional

from pyclever.graph.operations import Sizes


def channels_last(values: Tensor) -> Tensor:
    return values.movedim(1, -1).contiguous()


@dataclass(frozen=True)
class Window:
    """Where the rows' coefficients lie: from place * stride + offset along each axis. They are 0 outside the value."""

    places: Tensor  # (rows, axes): of the neurons that the rows began at.
    stride: Sizes
    offset: Sizes

    def coordinates(self, extents: Sizes, *, inverse: bool = False) -> list[Tensor]:
        """For each axis (rows, extent): a window's coordinates in the value, or the value's in the window."""
        sign = -1 if inverse else 1
        return [
            torch.arange(sign * offset, sign * offset + extent, device=place.device) + place[:, None] * (sign * stride)
            for place, stride, offset, extent in zip(self.places.T, self.stride, self.offset, extents, strict=True)
        ]


@dataclass(frozen=True)
class Form:
    """For each row, coefficients for one value of the network: for all of it, or for a window of it."""

    coefficients: Tensor  # (rows, *extents, channels)
    owners: Tensor  # (rows,) The input that each row belongs to.
    sizes: Sizes  # Of the value, without its channels.
    window: Window | None = None

    @classmethod
    def of_neurons(cls, shape: Sizes, owners: Tensor, neurons: Tensor, signs: Tensor) -> "Form":
        """Each row is one neuron, by its index in the flattened value, times its sign."""
        channels, *sizes = shape
        coefficients = signs.new_zeros(len(signs), channels)
        coefficients.scatter_(1, (neurons // math.prod(sizes))[:, None], signs[:, None])
        if not sizes:
            return cls(coefficients, owners, ())
        places = torch.stack([neurons // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)], 1)
        ones = (1,) * len(sizes)
        return cls(coefficients.view(-1, *ones, channels), owners, tuple(sizes), Window(places, ones, (0,) * len(ones)))

    @property
    def extents(self) -> Sizes:
        return tuple(self.coefficients.shape[1:-1])

    def having(self, coefficients: Tensor) -> "Form":
        return replace(self, coefficients=coefficients)

    def take(self, table: Tensor) -> Tensor:
        """From (inputs or 1, *sizes, channels), the entries that each row's coefficients meet. It may broadcast."""
        if self.window is None:
            return table if len(table) == 1 else table.index_select(0, self.owners)
        return _entries(table, self._indices if len(table) > 1 else self._indices % math.prod(self.sizes))

    def dot(self, values: Tensor) -> Tensor:
        return dot(self.coefficients, values)

    def whole(self) -> "Form":
        """Without a window."""
        if self.window is None:
            return self
        coordinates = self.window.coordinates(self.sizes, inverse=True)
        rows = torch.arange(len(self.owners), device=self.owners.device)
        found = _entries(self.coefficients, _flat(rows, coordinates, self.extents))
        return Form(found * _inside(coordinates, self.extents, found.dtype), self.owners, self.sizes)

    def cropped(self, *, spills: bool) -> "Form":
        """With zeros where a window `spills` over the value's edge, and whole once that is no larger."""
        if self.window is None or math.prod(self.extents) >= math.prod(self.sizes):
            return self.whole()
        if not spills:
            return self
        inside = _inside(self.window.coordinates(self.extents), self.sizes, self.coefficients.dtype)
        return self.having(self.coefficients * inside)

    def __add__(self, other: "Form") -> "Form":
        mine, theirs = self.window, other.window
        if mine is None or theirs is None or mine.stride != theirs.stride:
            return self.whole()._plus(other.whole())
        first = tuple(map(min, mine.offset, theirs.offset))
        last = tuple(map(max, map(add, mine.offset, self.extents), map(add, theirs.offset, other.extents)))
        return self._widened(first, last)._plus(other._widened(first, last)).cropped(spills=False)

    def _plus(self, other: "Form") -> "Form":
        return self.having(self.coefficients + other.coefficients)

    def _widened(self, first: Sizes, last: Sizes) -> "Form":
        assert self.window is not None
        spans = zip(self.window.offset, self.extents, first, last, strict=True)
        sides = [(offset - start, end - offset - extent) for offset, extent, start, end in spans]
        return replace(self, coefficients=padded(self.coefficients, sides), window=replace(self.window, offset=first))

    @cached_property
    def _indices(self) -> Tensor:
        assert self.window is not None
        return _flat(self.owners, self.window.coordinates(self.extents), self.sizes)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """For each row of a. The other has as many rows, or one."""
    return a.flatten(1) @ b.flatten() if len(b) == 1 else (a * b).flatten(1).sum(1)


def padded(coefficients: Tensor, sides: list[tuple[int, int]]) -> Tensor:
    """With so many zeros before and after along each axis of the window. A negative number cuts."""
    amounts = [amount for pair in reversed(sides) for amount in pair]
    return functional.pad(coefficients, [0, 0, *amounts]) if any(amounts) else coefficients


def _flat(rows: Tensor, coordinates: list[Tensor], sizes: Sizes) -> Tensor:
    """Indices (rows, *extents) into the flattened (rows, *sizes). One that lies outside is moved to the edge."""
    for axis, (along, size) in enumerate(zip(coordinates, sizes, strict=True)):
        rows = rows[..., None] * size + along.clamp(0, size - 1).view(len(along), *[1] * axis, -1)
    return rows


def _inside(coordinates: list[Tensor], sizes: Sizes, dtype: torch.dtype) -> Tensor:
    """(rows, *extents, 1), of ones and zeros."""
    found = None
    for axis, (along, size) in enumerate(zip(coordinates, sizes, strict=True)):
        inside = ((along >= 0) & (along < size)).to(dtype).view(len(along), *[1] * axis, -1, 1)
        found = inside if found is None else found[..., None] * inside
    assert found is not None
    return found


def _entries(table: Tensor, indices: Tensor) -> Tensor:
    channels = table.shape[-1]
    rows = table.reshape(-1, channels) if channels > 1 else table.flatten()  # A vector is read much faster.
    return rows.index_select(0, indices.flatten()).view(*indices.shape, channels)
