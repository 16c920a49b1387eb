import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rows:
    """A value of the file that depends on the input, for each input of a batch.

    `shape` is the file's, for one input. A row of `tensor` holds those elements in that order, in whatever shape the
    last operator left them, so the file's own reshapes cost nothing.
    """

    tensor: Tensor
    shape: Shape

    @staticmethod
    def of(tensor: Tensor, offset: int) -> "Rows":
        """The inverse of `laid_out`."""
        return Rows(tensor, (1,) * (1 - offset) + tuple(tensor.shape[1:]))

    def viewed(self, *shape: int) -> Tensor:
        """As (rows, *shape)."""
        return self.tensor if self.tensor.shape[1:] == shape else self.tensor.reshape(len(self.tensor), *shape)

    def axes(self, axes: Iterable[int]) -> list[int]:
        return [axis % len(self.shape) for axis in axes]

    def laid_out(self, *axes: int) -> tuple[Tensor, int]:
        """The tensor for an operator that acts along these axes, and what to add to the number of an axis.

        The rows take the place of a first axis of size 1 that the operator leaves alone. Otherwise they come before it.
        """
        offset = int(self.shape[:1] != (1,) or 0 in self.axes(axes))
        return self.viewed(*self.shape[1 - offset :]), offset

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        """For a function that acts on each element."""
        return Rows(function(self.tensor), self.shape)

    def through(self, layer: Callable[[Tensor], Tensor]) -> "Rows":
        """For a function that takes the file's first axis for a batch, as a convolution does."""
        if self.shape[0] == 1:
            return Rows.of(layer(self.viewed(*self.shape[1:])), 0)
        return Rows.of(layer(self.tensor.reshape(-1, *self.shape[1:])).unflatten(0, (-1, self.shape[0])), 1)


Operand = Rows | Tensor  # A tensor is a constant.


def aligned(operand: Operand, rank: int, offset: int) -> Tensor:
    """The operand as it broadcasts against a value of this rank that is laid out with this offset."""
    if isinstance(operand, Tensor):
        return operand
    return operand.viewed(*((1,) * (rank - len(operand.shape)) + operand.shape)[1 - offset :])


def broadcast(function: Callable[..., Tensor], *operands: Operand) -> Rows:
    shape = np.broadcast_shapes(*(one.shape for one in operands))
    first = next(one for one in operands if isinstance(one, Rows))
    if first.tensor.ndim == 2 and is_vector(shape):  # It stays flat, so that a bias can be folded into its layer.
        flat = (one.viewed(math.prod(one.shape)) if isinstance(one, Rows) else one.flatten() for one in operands)
        return Rows(function(*flat), shape)
    offset = int(shape[:1] != (1,))
    return Rows(function(*(aligned(one, len(shape), offset) for one in operands)), shape)


def is_vector(shape: Shape) -> bool:
    return math.prod(shape) == max(shape, default=1)
