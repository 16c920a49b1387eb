"""The points that a proof covers, and the extremes of a linear form over them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyclever.certification.forms import Form, channels_last, dot

_TINY = 1e-150  # Its square does not underflow.
_NEWTON_STEPS, _HALVINGS = 2, 8


@dataclass(frozen=True)
class Region:
    """Balls cut to the bounds, in float64. Each holds its centre, even if that lies a rounding error outside them."""

    centers: Tensor  # (inputs, *shape)
    radii: Tensor  # (inputs,)
    lower: Tensor  # They broadcast to one input.
    upper: Tensor
    norm: float

    def __len__(self) -> int:
        return len(self.centers)

    def part(self, inputs: Tensor, radii: Tensor) -> "Region":
        return replace(self, centers=self.centers[inputs], radii=radii)

    def box(self) -> tuple[Tensor, Tensor]:
        """The smallest that holds each ball."""
        down, up = self._room
        return self.centers - down, self.centers + up

    def least(self, form: Form) -> Tensor:
        """For each row, at most its least value, but for rounding."""
        if self.norm == math.inf:
            middle, half = self._on_the_box(form)
            return middle - half
        centers, down, up = map(form.take, self._tables)
        return form.dot(centers) - self._rise(form, -form.coefficients, down, up)

    def extremes(self, form: Form) -> tuple[Tensor, Tensor]:
        if self.norm == math.inf:
            middle, half = self._on_the_box(form)
            return middle - half, middle + half
        centers, down, up = map(form.take, self._tables)
        middle, rows = form.dot(centers), form.coefficients
        return middle - self._rise(form, -rows, down, up), middle + self._rise(form, rows, down, up)

    def _on_the_box(self, form: Form) -> tuple[Tensor, Tensor]:
        middles, halves = map(form.take, self._tables)
        return form.dot(middles), dot(form.coefficients.abs(), halves)

    def _rise(self, form: Form, rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """At least the most that the rows can gain from the centre.

        Each coefficient's magnitude is split in two: one part gains at most its element's room, and the others
        together at most the radius times their dual norm. Any split is sound, and the best one is exact.
        """
        sizes, radii = rows.abs().flatten(1), self.radii.index_select(0, form.owners)[:, None]
        with torch.no_grad():
            room = torch.lerp(down, up, rows.sign().clamp_(min=0)).flatten(1)
            caps = (_caps_in_l2 if self.norm == 2 else _caps_in_l1)(sizes.detach(), room, radii)
        shared = sizes.minimum(caps)
        length = torch.linalg.vector_norm(shared, dim=1) + _TINY if self.norm == 2 else shared.amax(1)
        return dot(sizes - shared, room) + radii[:, 0] * length

    @cached_property
    def _room(self) -> tuple[Tensor, Tensor]:
        """How far each element can move down and up."""
        radii = self.radii.view(-1, *[1] * (self.centers.ndim - 1))
        down, up = self.centers - self.lower, self.upper - self.centers
        return down.clamp(min=0).minimum(radii), up.clamp(min=0).minimum(radii)

    @cached_property
    def _tables(self) -> list[Tensor]:
        down, up = self._room
        tables = (self.centers + (up - down) / 2, (up + down) / 2) if self.norm == math.inf else (self.centers, down, up)
        return list(map(channels_last, tables))


def _caps_in_l2(sizes: Tensor, room: Tensor, radii: Tensor) -> Tensor:
    """The best move is min(level * size, room), with the level at which its length is the radius."""
    squares, limits = sizes.square(), room.square()
    level = radii.square() / (squares * room.sign()).sum(1, keepdim=True).add_(_TINY)  # Its square, from below.
    for _ in range(_NEWTON_STEPS):
        gaps = torch.addcmul(limits, squares, level, value=-1).clamp_(min=0)
        missing = radii.square() - limits.sum(1, keepdim=True) + gaps.sum(1, keepdim=True)
        level = level + missing.clamp_(min=0) / gaps.sign_().mul_(squares).sum(1, keepdim=True).add_(_TINY)
    return room * level.clamp_(_TINY, 1 / _TINY).rsqrt_()


def _caps_in_l1(sizes: Tensor, room: Tensor, radii: Tensor) -> Tensor:
    """The best move fills the elements with the largest sizes. This is about the size at which the radius runs out."""
    high = (sizes * room.sign()).amax(1, keepdim=True)
    low = torch.zeros_like(high)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        spent = (sizes - middle).sign_().clamp_(min=0).mul_(room).sum(1, keepdim=True) >= radii
        low, high = torch.where(spent, middle, low), torch.where(spent, high, middle)
    return high
