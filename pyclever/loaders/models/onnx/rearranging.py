"""The operators that move elements."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyclever.errors import UnsupportedError
from pyclever.loaders.models.onnx.rows import Operand, Rows, aligned

_PADDINGS = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def _placeholder(x: Rows) -> np.ndarray:
    """An array of x's shape that takes no memory, for NumPy to work out and check another shape."""
    return np.broadcast_to(False, x.shape)


def reshape(x: Rows, *, shape: Sequence[int], allowzero: int = 0) -> Rows:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)]
    return Rows(x.tensor, _placeholder(x).reshape(sizes).shape)


def flatten(x: Rows, *, axis: int = 1) -> Rows:
    return Rows(x.tensor, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: Rows, *, axes: Any = None) -> Rows:
    return Rows(x.tensor, _placeholder(x).squeeze(None if axes is None else tuple(np.ravel(axes))).shape)


def unsqueeze(x: Rows, *, axes: Any) -> Rows:
    return Rows(x.tensor, np.expand_dims(_placeholder(x), tuple(np.ravel(axes))).shape)


def transpose(x: Rows, *, perm: Sequence[int] | None = None) -> Rows:
    perm = x.axes(reversed(range(len(x.shape))) if perm is None else perm)
    shape, longer = tuple(x.shape[axis] for axis in perm), [axis for axis in perm if x.shape[axis] > 1]
    if longer == sorted(longer):
        return Rows(x.tensor, shape)
    tensor, offset = x.laid_out()
    return Rows(tensor.permute(0, *(axis + offset for axis in perm if axis + offset)), shape)


def expand(x: Rows, *, shape: Sequence[int]) -> Rows:
    shape = np.broadcast_shapes(x.shape, tuple(shape))
    if math.prod(shape) == math.prod(x.shape):
        return Rows(x.tensor, shape)
    return Rows(aligned(x, len(shape), 1).expand(-1, *shape), shape)


def concat(*parts: Operand, axis: int) -> Rows:
    first = next(one for one in parts if isinstance(one, Rows))
    (axis,), (like, offset) = first.axes([axis]), first.laid_out(axis)
    tensors = [
        one.laid_out(axis)[0] if isinstance(one, Rows) else one.expand(len(like), *one.shape[1 - offset :])
        for one in parts
    ]
    return Rows.of(torch.cat(tensors, axis + offset), offset)


def _indexed(x: Rows, keys: dict[int, Any]) -> Rows:
    """With a key for some axes."""
    tensor, offset = x.laid_out(*keys)
    return Rows.of(tensor[tuple(keys.get(axis - offset, slice(None)) for axis in range(tensor.ndim))], offset)


def split(
    x: Rows, *, results: int, axis: int = 0, split: Sequence[int] = (), num_outputs: int | None = None
) -> list[Rows]:
    (axis,) = x.axes([axis])
    ends = list(accumulate(split or [-(-x.shape[axis] // results)] * results))
    return [_indexed(x, {axis: slice(start, end)}) for start, end in zip([0, *ends], ends, strict=False)]


def slice_(
    x: Rows, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = (), steps: Sequence[int] = ()
) -> Rows:
    keys = {}
    for axis, *limits in zip(x.axes(axes or range(len(starts))), starts, ends, steps or [1] * len(starts), strict=True):
        taken = range(x.shape[axis])[slice(*limits)]
        if taken.step < 0:  # PyTorch's slices only go forwards.
            x = gather(x, indices=list(taken), axis=axis)
        elif len(taken) < x.shape[axis]:
            keys[axis] = slice(taken.start, taken.stop, taken.step)
    return _indexed(x, keys) if keys else x


def gather(x: Rows, *, indices: Any, axis: int = 0) -> Rows:
    (axis,) = x.axes([axis])
    if isinstance(indices, int):
        return squeeze(x, axes=axis) if x.shape[axis] == 1 else _indexed(x, {axis: indices})
    return _indexed(x, {axis: torch.tensor(indices, dtype=torch.int64, device=x.tensor.device)})


def padded(tensor: Tensor, sides: Sequence[tuple[int, int]], mode: str = "constant", value: Any = None) -> Tensor:
    """With amounts before and after for its last axes."""
    amounts = [amount for pair in reversed(sides) for amount in pair]
    return functional.pad(tensor, amounts, mode, value) if any(amounts) else tensor


def pad(
    x: Rows, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0, constant_value: Any = 0.0,
    axes: Sequence[int] = (),
) -> Rows:  # fmt: skip
    axes = x.axes(axes or range(len(x.shape)))
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    sides = [given.get(axis, (0, 0)) for axis in range(len(x.shape))]
    if mode == "constant":
        tensor, offset = x.laid_out(*(axis for axis in axes if any(sides[axis])))
        return Rows.of(padded(tensor, sides[1 - offset :], mode, value or np.ravel(constant_value).item()), offset)
    if any(map(any, sides[:2])):
        raise UnsupportedError(f"it pads the first two axes in the mode {mode!r}")
    return x.through(lambda z: padded(z, sides[2:], _PADDINGS[mode]))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": concat,
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "Pad": pad,
    "Reshape": reshape,
    "Slice": slice_,
    "Split": split,
    "Squeeze": squeeze,
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}
