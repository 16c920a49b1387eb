"""The operators that act on each element, or reduce along axes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyclever.errors import UnsupportedError
from pyclever.loaders.models.onnx.rows import Operand, Rows, broadcast

_FLOATS = (1, 10, 11, 16)  # In ONNX's numbering of types.
_OTHER_TYPES = {2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64, 9: torch.bool}


def unary(function: Callable[[Tensor], Tensor], x: Rows) -> Rows:
    return x.mapped(function)


def variadic(function: Callable[[Tensor, Tensor], Tensor], *operands: Operand) -> Rows:
    return broadcast(lambda *tensors: reduce(function, tensors), *operands)


def mean(*operands: Operand) -> Rows:
    return variadic(operator.add, *operands).mapped(lambda total: total / len(operands))


def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def leaky_relu(x: Rows, *, alpha: float = 0.01) -> Rows:
    return x.mapped(partial(functional.leaky_relu, negative_slope=alpha))


def elu(x: Rows, *, alpha: float = 1.0) -> Rows:
    return x.mapped(partial(functional.elu, alpha=alpha))


def selu(x: Rows, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Rows:
    return x.mapped(lambda z: gamma * functional.elu(z, alpha))


def gelu(x: Rows, *, approximate: str = "none") -> Rows:
    return x.mapped(partial(functional.gelu, approximate=approximate))


def swish(x: Rows, *, alpha: float = 1.0) -> Rows:
    return x.mapped(functional.silu if alpha == 1 else lambda z: z * (alpha * z).sigmoid())


def is_pytorchs_hardsigmoid(alpha: float = 0.2, beta: float = 0.5) -> bool:
    return math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5


def hard_sigmoid(x: Rows, *, alpha: float = 0.2, beta: float = 0.5) -> Rows:
    if is_pytorchs_hardsigmoid(alpha, beta):
        return x.mapped(functional.hardsigmoid)
    return x.mapped(lambda z: (alpha * z + beta).clamp(0, 1))


def clip(x: Rows, *, min: Any = None, max: Any = None) -> Rows:
    low, high = (limit[0] if isinstance(limit, list) else limit for limit in (min, max))
    return x if low is high is None else x.mapped(lambda z: z.clamp(low, high))


def dropout(x: Rows, *, ratio: float = 0.5, training_mode: bool = False, seed: int = 0) -> Rows:
    if training_mode and ratio:
        raise UnsupportedError("it is in training mode: export the network in eval mode")
    return x


def cast(x: Rows, *, to: int, saturate: int = 1, round_mode: str = "up") -> Rows:
    """The module computes in one floating type, which is that of its input."""
    if to in _FLOATS:
        return x if x.tensor.is_floating_point() else x.mapped(Tensor.float)
    if to not in _OTHER_TYPES:
        raise UnsupportedError(f"it converts to ONNX's type {to}")
    return x.mapped(lambda z: z.to(_OTHER_TYPES[to]))


def reduction(
    function: Callable[..., Tensor], x: Rows, *, axes: Sequence[int] = (), keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Rows:  # fmt: skip
    if not axes and noop_with_empty_axes:
        return x
    axes = x.axes(axes or range(len(x.shape)))
    tensor, offset = x.laid_out(*axes)
    return Rows.of(function(tensor, dim=[axis + offset for axis in axes], keepdim=bool(keepdims)), offset)


def arg_max(x: Rows, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Rows:
    if select_last_index:
        raise UnsupportedError(
            "it selects the last of several equal maxima (select_last_index), which is not supported"
        )
    return reduction(lambda z, dim, keepdim: z.argmax(*dim, keepdim), x, axes=[axis], keepdims=keepdims)


def softmax(function: Callable[[Tensor, int], Tensor], x: Rows, *, opset: int, axis: int | None = None) -> Rows:
    (axis,) = x.axes([(1 if opset < 13 else -1) if axis is None else axis])
    if opset < 13:  # It acted along that axis and all later ones.
        joined = Rows(x.tensor, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
        return Rows(joined.through(lambda z: function(z, 1)).tensor, x.shape)
    tensor, offset = x.laid_out(axis)
    return Rows(function(tensor, axis + offset), x.shape)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg")},
    **{name: getattr(torch, name.lower()) for name in ("Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin")},
    **{name: getattr(functional, name.lower()) for name in ("HardSwish", "Mish", "Softplus", "Softsign")},
    "Identity": lambda z: z,
    "Not": torch.logical_not,
    "Sqrt": torch.sqrt,
    "Tanh": torch.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "And": operator.and_,
    "Div": divide,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": operator.mul,
    "Or": operator.or_,
    "Pow": operator.pow,
    "PRelu": lambda z, slope: torch.where(z > 0, z, slope * z),
    "Sub": operator.sub,
    "Sum": operator.add,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(unary, function) for name, function in _UNARY.items()},
    **{name: partial(variadic, function) for name, function in _BINARY.items()},
    "ArgMax": arg_max,
    "Cast": cast,
    "Clip": clip,
    "Dropout": dropout,
    "Elu": elu,
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": leaky_relu,
    "LogSoftmax": partial(softmax, torch.log_softmax),
    "Mean": mean,
    "ReduceL2": partial(reduction, torch.linalg.vector_norm),
    "ReduceMax": partial(reduction, torch.amax),
    "ReduceMean": partial(reduction, torch.mean),
    "ReduceMin": partial(reduction, torch.amin),
    "ReduceSum": partial(reduction, torch.sum),
    "Selu": selu,
    "Softmax": partial(softmax, torch.softmax),
    "Swish": swish,
    "Where": partial(broadcast, torch.where),
}
