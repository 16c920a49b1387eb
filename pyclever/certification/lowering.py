"""From the graph's operations to steps. Each identity here holds for all real numbers."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce, singledispatchmethod
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from pyclever.adapter.nesting import leaves, swap
from pyclever.certification.linear import Averaging, Linear, Product, Reshaping, Scaling, Selection, Sliding, Sum
from pyclever.certification.network import ProofNetwork, ProofStep
from pyclever.certification.relaxations import Nonlinear, Rectifier, Tanh
from pyclever.errors import UnsupportedError
from pyclever.graph import operations as ops
from pyclever.graph.nodes import Graph, Node
from pyclever.graph.operations import Sizes
from pyclever.graph.rules import ACROSS_THE_BATCH, RULES
from pyclever.graph.symbols import BatchConstant
from pyclever.graph.tracing import Traced

_MOST_FOLDED = 32  # Into one step. ProofNetwork.rounding allows for the constants of so many.


def lowered(graph: Graph, device: torch.device, dtype: torch.dtype = torch.float64) -> ProofNetwork:
    """Raises UnsupportedError, which names the first operation that has no bounds."""
    builder, readers = _Builder(device, dtype), graph.readers()
    steps = {graph.nodes[0]: builder.add(ProofStep(None, (), _shape(graph.nodes[0])))}
    uses: Counter[ProofStep] = Counter({steps[graph.nodes[0]]: readers[graph.nodes[0]]})
    for node in graph.nodes[1:]:
        inputs = [steps[source] for source in node.inputs]
        if isinstance(node.operation, ops.Affine):
            steps[node] = builder.affine(inputs[0], *_constants(node, device), alone=uses[inputs[0]] == 1)
        else:
            steps[node] = builder.lower(node.operation, node, *inputs)
        uses[steps[node]] += readers[node] - (steps[node] in inputs)  # An identity passes its operand on.
    needed = {steps[graph.nodes[0]], steps[graph.nodes[-1]]}
    for step in reversed(builder.steps):
        needed.update(step.inputs if step in needed else ())
    return ProofNetwork(tuple(step for step in builder.steps if step in needed), dtype, device)


def _shape(node: Node) -> Sizes:
    if node.shape is None or node.multiple != 1:
        raise UnsupportedError(ACROSS_THE_BATCH)
    return node.shape or (1,)


def _constants(node: Node, device: torch.device) -> tuple[Tensor, Tensor, float]:
    """An Affine's scale, shift and offset. The graph's are rounded to float32, so they are made again from the call."""
    assert node.call is not None
    operand = replace(node.inputs[0], dtype=torch.float64, device=device)
    given = swap((node.call.args, node.call.kwargs), BatchConstant, BatchConstant.broadcast)
    given = swap(given, Tensor, lambda one: one.detach().to(device).double())
    args, kwargs = swap(given, Traced, lambda _: operand)
    affine = RULES[node.call.name](node.shape, *args, **kwargs)
    assert isinstance(affine, ops.Affine)
    offset = _largest(affine.shift)
    if node.call.name == "batch_norm":  # Its shift is bias - mean * scale, which may cancel.
        offset += 2 * _largest(affine.scale) * max(_largest(one) for one in leaves(given) if isinstance(one, Tensor))
    scale, shift = (one if node.shape else one[:, None] for one in (affine.scale, affine.shift))
    return scale, shift, offset


def _largest(values: Tensor | None) -> float:
    return 0.0 if values is None else values.abs().max().item()


class _Builder:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.steps = device, dtype, list[ProofStep]()
        self._folded: Counter[ProofStep] = Counter()

    def add(self, step: ProofStep) -> ProofStep:
        if not math.isfinite(step.offset + (step.function.gain if isinstance(step.function, Linear) else 0)):
            raise UnsupportedError("one of its weights or constants is not finite")
        self.steps.append(step)
        return step

    def affine(self, x: ProofStep, scale: Tensor, shift: Tensor, offset: float, *, alone: bool = False) -> ProofStep:
        """If it `alone` reads x, it takes the place of that step where it can."""
        scale, shift = scale.to(self.dtype), shift.to(self.dtype)
        bias = shift if shift.any() else None
        if not alone or self._folded[x] == _MOST_FOLDED or (function := _scaled(x.function, scale)) is None:
            return self.add(ProofStep(Scaling(scale), (x,), x.shape, bias, offset))
        bias = bias if x.bias is None else x.bias * scale + shift
        step = self.add(ProofStep(function, x.inputs, x.shape, bias, x.offset * _largest(scale) + offset))
        self._folded[step] = self._folded[x] + 1
        return step

    @singledispatchmethod
    def lower(self, operation: ops.Operation, node: Node, *inputs: ProofStep) -> ProofStep:
        if isinstance(operation, ops.Opaque):
            raise UnsupportedError(operation.reason)
        if isinstance(operation, ops.Multiply):
            raise UnsupportedError("it multiplies two functions of its input")
        raise UnsupportedError(f"it calls {node.call.name if node.call else type(operation).__name__}")

    @lower.register
    def _(self, operation: ops.Convolution, node: Node, x: ProofStep) -> ProofStep:
        sliding = Sliding(replace(operation, weight=self._exact(operation.weight), bias=None))
        return self._with_bias(sliding, x, _shape(node), operation.bias, 0)

    @lower.register
    def _(self, operation: ops.Dense, node: Node, x: ProofStep) -> ProofStep:
        return self._with_bias(Product(self._exact(operation.weight)), x, _shape(node), operation.bias, -1)

    @lower.register
    def _(self, operation: ops.Add, node: Node, a: ProofStep, b: ProofStep) -> ProofStep:
        return self._sum(a, -1.0 if operation.subtracts else 1.0, b)

    @lower.register
    def _(self, operation: ops.Relu, node: Node, x: ProofStep) -> ProofStep:
        if not (slope := operation.slope):
            return self._apply(Rectifier(), x)
        leaky = self._sum(x, 1 - slope, self._apply(Rectifier(), self._times(x, -1.0)))
        return self._increasing(leaky, partial(functional.leaky_relu, negative_slope=slope), x) if slope > 0 else leaky

    @lower.register
    def _(self, operation: ops.Clamp, node: Node, x: ProofStep) -> ProofStep:
        return self._clamp(x, operation.low, operation.high)

    @lower.register
    def _(self, operation: ops.Activation, node: Node, x: ProofStep) -> ProofStep:
        if operation.name == "tanh":
            return self._apply(Tanh(), x)
        if operation.name == "sigmoid":
            return self._times(self._apply(Tanh(), self._times(x, 0.5)), 0.5, 0.5)
        if operation.name == "hardsigmoid":
            return self._times(self._clamp(x, -3.0, 3.0), 1 / 6, 0.5)
        raise UnsupportedError(f"it calls {operation.name.removesuffix('_tanh')}")

    @lower.register
    def _(self, operation: ops.MaxPool, node: Node, x: ProofStep) -> ProofStep:
        """Along one axis at a time, by max(a, b) = a + relu(b - a).

        Neighbours move together, so their difference has far tighter bounds than either has.
        """
        spans = zip(operation.kernel, operation.stride, operation.padding, operation.dilation, strict=True)
        for axis, (kernel, stride, padding, gap) in enumerate(spans, start=1):
            starts = torch.arange(_shape(node)[axis], device="cpu") * stride - padding
            taps = starts[:, None] + gap * torch.arange(kernel, device="cpu")
            inside = (taps >= 0) & (taps < x.shape[axis])
            if not inside.any(1).all():
                raise UnsupportedError("a window of its max_pool holds nothing but padding")
            taps = torch.where(inside, taps, taps.gather(1, inside.int().argmax(1, keepdim=True)))
            x = reduce(self._maximum, [self._select(x, _numbers(x)[0].index_select(axis, tap)) for tap in taps.T])
        return x

    @lower.register
    def _(self, operation: ops.AveragePool, node: Node, x: ProofStep) -> ProofStep:
        if operation.kernel == x.shape[1:] and not any(operation.padding):
            return self.add(ProofStep(Averaging(tuple(range(2, len(x.shape) + 1))), (x,), _shape(node)))
        shape, padding = (x.shape[0], 1, *operation.kernel), tuple((side, side) for side in operation.padding)
        weight = torch.full(shape, 1 / math.prod(operation.kernel), dtype=self.dtype, device=self.device)
        convolution = ops.Convolution(weight, None, operation.stride, padding, (1,) * len(padding), x.shape[0])
        return self.add(ProofStep(Sliding(convolution), (x,), _shape(node)))

    @lower.register
    def _(self, operation: ops.Mean, node: Node, x: ProofStep) -> ProofStep:
        kept = tuple(1 if axis in operation.axes else size for axis, size in enumerate(x.shape, start=1))
        return self._reshape(self.add(ProofStep(Averaging(operation.axes), (x,), kept)), _shape(node))

    @lower.register
    def _(self, operation: ops.Reshape, node: Node, x: ProofStep) -> ProofStep:
        return self._reshape(x, _shape(node))

    @lower.register
    def _(self, operation: ops.Rearrangement, node: Node, x: ProofStep) -> ProofStep:
        numbers = _numbers(x).view(1, *node.inputs[0].shape or ())
        return self._select(x, operation(numbers.double()).long().reshape(_shape(node)))

    @lower.register
    def _(self, operation: ops.Concatenate, node: Node, *parts: ProofStep) -> ProofStep:
        """The sum of the parts, each among zeros."""
        axis, placed = operation.axis - 1, []
        for part, start in zip(parts, accumulate((one.shape[axis] for one in parts), initial=0), strict=False):
            sources = torch.zeros(_shape(node), dtype=torch.int64, device="cpu")
            sources.narrow(axis, start, part.shape[axis]).copy_(_numbers(part)[0])
            placed.append(self._select(part, sources))
        return reduce(lambda a, b: self._sum(a, 1.0, b), placed)

    def _exact(self, values: Tensor) -> Tensor:
        return values.detach().to(self.device, copy=True).to(self.dtype)

    def _with_bias(self, function: Linear, x: ProofStep, shape: Sizes, bias: Tensor | None, axis: int) -> ProofStep:
        if bias is not None:
            bias = self._exact(bias).reshape(-1, *[1] * (len(shape) - 1)).movedim(0, axis)[None]
        return self.add(ProofStep(function, (x,), shape, bias, _largest(bias)))

    def _apply(self, function: Nonlinear, x: ProofStep) -> ProofStep:
        return self.add(ProofStep(function, (x,), x.shape, offset=function.offset))

    def _sum(self, a: ProofStep, factor: float, b: ProofStep) -> ProofStep:
        return self.add(ProofStep(Sum(factor), (a, b), a.shape))

    def _times(self, x: ProofStep, scale: float, shift: float = 0.0) -> ProofStep:
        ones = torch.ones((1,) * (len(x.shape) + 1), dtype=torch.float64, device=self.device)
        return self.affine(x, ones * scale, ones * shift, abs(shift))

    def _increasing(self, step: ProofStep, function: Callable[..., Tensor], *operands: ProofStep) -> ProofStep:
        return self.add(replace(step, increasing=(function, operands)))

    def _maximum(self, a: ProofStep, b: ProofStep) -> ProofStep:
        found = self._sum(a, 1.0, self._apply(Rectifier(), self._sum(b, -1.0, a)))
        return self._increasing(found, torch.maximum, a, b)

    def _clamp(self, x: ProofStep, low: float, high: float) -> ProofStep:
        """x + relu(low - x) - relu(x - high)."""
        found = x
        if low > -math.inf:
            found = self._sum(found, 1.0, self._apply(Rectifier(), self._times(x, -1.0, low)))
        if high < math.inf:
            found = self._sum(found, -1.0, self._apply(Rectifier(), self._times(x, 1.0, -high)))
        return found if found is x else self._increasing(found, ops.Clamp(low, high), x)

    def _reshape(self, x: ProofStep, shape: Sizes) -> ProofStep:
        return x if shape == x.shape else self.add(ProofStep(Reshaping(shape), (x,), shape))

    def _select(self, x: ProofStep, sources: Tensor) -> ProofStep:
        if sources.shape == x.shape and sources.equal(_numbers(x)[0]):
            return x
        convolution = _as_convolution(sources, x)
        if convolution is None:
            return self.add(ProofStep(Selection(sources.to(self.device)), (x,), tuple(sources.shape)))
        sliding = Sliding(replace(convolution, weight=self._exact(convolution.weight)))
        return self.add(ProofStep(sliding, (x,), tuple(sources.shape)))


def _numbers(x: ProofStep) -> Tensor:
    """Its elements, numbered from 1."""
    return torch.arange(1, math.prod(x.shape) + 1, device="cpu").view(1, *x.shape)


def _scaled(function: Linear | Nonlinear | None, scale: Tensor) -> Linear | None:
    """The function times the scale, if that is of the same kind."""
    if isinstance(function, Scaling):
        return Scaling(function.scale * scale)
    if isinstance(function, Product) and scale.numel() == scale.shape[-1]:
        return Product(function.weight * scale.view(-1, 1))
    if isinstance(function, Sliding) and scale.numel() == scale.shape[1]:
        return Sliding(replace(function.convolution, weight=function.convolution.weight * scale.transpose(0, 1)))
    return None


def _as_convolution(sources: Tensor, x: ProofStep) -> ops.Convolution | None:
    """A slice or a padding with zeros, as a convolution of size 1, so that windows pass through it.

    It is guessed from the first element that is not zero and its neighbours, and kept if it selects the same elements.
    """
    if sources.ndim != len(x.shape) or not 2 <= sources.ndim <= 4 or not sources.any():
        return None
    first, area = sources.nonzero()[0].tolist(), math.prod(x.shape[1:])
    strides, padding = [], []
    for axis in range(1, sources.ndim):
        line = sources[tuple(slice(place, place + 2) if i == axis else place for i, place in enumerate(first))]
        places = ((line[line > 0] - 1) // math.prod(x.shape[axis + 1 :]) % x.shape[axis]).tolist()
        strides.append(max(1, places[-1] - places[0]))
        before = first[axis] * strides[-1] - places[0]
        padding.append((before, (sources.shape[axis] - 1) * strides[-1] + 1 - before - x.shape[axis]))
    picked = sources[(slice(None), *first[1:])]
    weight = functional.one_hot((picked + area - 1) // area, x.shape[0] + 1)[:, 1:].double()
    ones = (1,) * len(strides)
    found = ops.Convolution(weight.view(*weight.shape, *ones), None, tuple(strides), tuple(padding), ones, 1)
    return found if Sliding(found)(_numbers(x).double())[0].equal(sources.double()) else None
