"""The typed operations. Calling one computes it in PyTorch, in the type of its operand: that is its definition.

Each takes and returns tensors whose first axis holds the rows of the batch, and treats every row alike. Axes are
numbered with that one as 0. Weights may be the model's own tensors, and must not be changed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyclever.adapter.nesting import swap

Sizes = tuple[int, ...]  # One for each spatial axis.


class Operation:
    def __call__(self, *operands: Any) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Input(Operation):
    pass


@dataclass(frozen=True)
class Opaque(Operation):
    """A call that has no typed operation. It can be replayed, and nothing else is known of it."""

    reason: str  # Such as "it calls softmax".


@dataclass(frozen=True)
class Item(Operation):
    """One of the several results of an opaque call."""

    place: int

    def __call__(self, results: Any) -> Tensor:
        return results[self.place]


@dataclass(frozen=True, eq=False)
class Convolution(Operation):
    weight: Tensor  # (channels, input channels of a group, *kernel)
    bias: Tensor | None
    stride: Sizes
    padding: tuple[tuple[int, int], ...]  # Zeros before and after, along each spatial axis.
    dilation: Sizes
    groups: int

    def __call__(self, x: Tensor) -> Tensor:
        if any(before != after for before, after in self.padding):
            x = functional.pad(x, [size for before, after in reversed(self.padding) for size in (0, after - before)])
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[x.ndim - 3]
        weight, bias = _like(x, self.weight, self.bias)
        return convolve(x, weight, bias, self.stride, [side for side, _ in self.padding], self.dilation, self.groups)


@dataclass(frozen=True, eq=False)
class Dense(Operation):
    """Along the last axis."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, *_like(x, self.weight, self.bias))


@dataclass(frozen=True, eq=False)
class Affine(Operation):
    """x * scale + shift: BatchNorm, or arithmetic with a constant. Both have x's rank, and 1 along its first axis."""

    scale: Tensor
    shift: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x), x, self.scale.to(x))


@dataclass(frozen=True)
class Add(Operation):
    """a + b or a - b, of one shape."""

    subtracts: bool = False

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return a - b if self.subtracts else a + b


@dataclass(frozen=True)
class Multiply(Operation):
    """a * b, of one rank. Either may have a size of 1 along an axis, as the gates of squeeze-and-excitation do."""

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b


@dataclass(frozen=True)
class Concatenate(Operation):
    axis: int

    def __call__(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


@dataclass(frozen=True)
class Relu(Operation):
    slope: float = 0.0  # Below zero.

    def __call__(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.slope) if self.slope else x.relu()


@dataclass(frozen=True)
class Clamp(Operation):
    """ReLU6, hardtanh or clamp, with low < high. One of them may be infinite."""

    low: float
    high: float

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
}


@dataclass(frozen=True)
class Activation(Operation):
    name: str  # A key of ACTIVATIONS.

    def __call__(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.name](x)


@dataclass(frozen=True, eq=False)
class LayerNorm(Operation):
    """Along the last axis."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = (None if one is None else one.to(x) for one in (self.weight, self.bias))
        return functional.layer_norm(x, x.shape[-1:], weight, bias, self.eps)


@dataclass(frozen=True)
class MaxPool(Operation):
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes

    def __call__(self, x: Tensor) -> Tensor:
        pool = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)[x.ndim - 3]
        return pool(x, self.kernel, self.stride, self.padding, self.dilation)


@dataclass(frozen=True)
class AveragePool(Operation):
    """Padding counts as zeros."""

    kernel: Sizes
    stride: Sizes
    padding: Sizes

    def __call__(self, x: Tensor) -> Tensor:
        pool = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[x.ndim - 3]
        return pool(x, self.kernel, self.stride, self.padding)


@dataclass(frozen=True)
class Mean(Operation):
    axes: Sizes
    keepdim: bool

    def __call__(self, x: Tensor) -> Tensor:
        return x.mean(self.axes, self.keepdim)


class Rearrangement(Operation):
    """Each element of its result is an element of its operand, or zero. It works on tensors of any type."""


@dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: Sizes  # Of one row.

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


@dataclass(frozen=True)
class Permute(Rearrangement):
    axes: Sizes

    def __call__(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)


@dataclass(frozen=True, eq=False)
class Index(Rearrangement):
    key: tuple[Any, ...]  # For the axes after the first.

    def __call__(self, x: Tensor) -> Tensor:
        return x[(slice(None), *swap(self.key, Tensor, lambda indices: indices.to(x.device)))]


@dataclass(frozen=True)
class Pad(Rearrangement):
    amounts: Sizes  # As for functional.pad.
    mode: str  # "constant" pads with zeros.

    def __call__(self, x: Tensor) -> Tensor:
        return functional.pad(x, self.amounts, self.mode)


def _like(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return weight.to(x), None if bias is None else bias.to(x)
