"""For each typed operation of the graph, the layer that stands for it.

A node becomes a View: a layer, and for each position of the tensor the layer's element that lies there. A rearrangement
is applied to that index, and costs nothing until a layer needs another order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatchmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyclever.engines.layers.layer import Layer, Network, Placed, fused
from pyclever.errors import UnsupportedError
from pyclever.graph import operations
from pyclever.graph.nodes import Graph, Node

_LARGEST_TENSOR = 2**22  # Elements. Sixteen lanes of it are 256 MB a thread, and a tile of 128 points 1 GB.


@dataclass(frozen=True)
class View:
    layer: Layer
    index: np.ndarray  # Of the tensor's shape without the batch; -1 stands for a padded zero.

    @property
    def is_whole(self) -> bool:
        """Whether it shows each of the layer's elements once."""
        if self.index.size != self.layer.size:
            return False
        flat = self.index.ravel("K")
        return bool((flat[1:] > flat[:-1]).all() and flat[0] == 0) or (flat.min() >= 0 and np.bincount(flat).max() == 1)


def lower(graph: Graph, kind: "type[Builder] | None" = None) -> Network:
    """Raises UnsupportedError."""
    if reason := graph.obstacle():
        raise UnsupportedError(reason)
    shapes = [node.shape or () for node in graph.nodes]
    if (largest := max(map(math.prod, shapes))) > _LARGEST_TENSOR:
        raise UnsupportedError("its activations are too large to hold for many points at once")
    builder = (kind or Builder)(largest)
    start = builder.emit(Layer("input", math.prod(shapes[0])), shapes[0])
    views = {graph.nodes[0]: start}
    for node in graph.nodes[1:]:
        views[node] = builder.rule(node.operation, node, *map(views.__getitem__, node.inputs))
    end = builder.whole(views[graph.nodes[-1]])
    if end.layer is start.layer:
        raise UnsupportedError("it has no layers")
    layers = fused(builder.layers, end.layer)
    if not all(np.isfinite(values).all() for layer in layers for values in (layer.weights, layer.bias)):
        raise UnsupportedError("some of its weights are not finite")
    return Network(layers, start.index.ravel(), end.index.ravel())


def windows(extent: Sequence[int], kernel: Any, stride: Any, padding: Any, dilation: Any) -> tuple[np.ndarray, tuple]:
    """Each output pixel's source pixels, (pixels, taps) with -1 for padding, and the output's extent."""
    sides = np.broadcast_to(np.reshape(padding, (len(extent), -1)), (len(extent), 2))
    pixels = np.pad(np.arange(math.prod(extent)).reshape(extent), sides, constant_values=-1)
    spans = np.lib.stride_tricks.sliding_window_view(pixels, tuple((np.array(kernel) - 1) * dilation + 1))
    chosen = spans[tuple(slice(None, None, step) for step in (*stride, *dilation))]
    return chosen.reshape(-1, math.prod(kernel)), chosen.shape[: len(extent)]


def same_index(a: np.ndarray, b: np.ndarray) -> bool:
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b)


def as_array(values: Tensor) -> np.ndarray:
    return values.float().cpu().numpy()


class Builder:
    """The piecewise-linear operations, which every engine on layers has."""

    def __init__(self, largest: int) -> None:
        self.layers: list[Layer] = []
        self._numbers = np.arange(largest, dtype=np.int32)  # Most indices are views of it, and cost nothing.

    def in_order(self, shape: Sequence[int]) -> np.ndarray:
        return self._numbers[: math.prod(shape)].reshape(shape)

    def channels_last(self, shape: Sequence[int]) -> np.ndarray:
        return np.moveaxis(self.in_order((*shape[1:], shape[0])), -1, 0) if shape else self.in_order(())

    def emit(self, layer: Layer, shape: Sequence[int]) -> View:
        layer.channels = shape[0] if shape else 1
        self.layers.append(layer)
        return View(layer, self.channels_last(shape))

    def whole(self, view: View) -> View:
        return view if view.is_whole else self.arranged(view, self.channels_last(view.index.shape))

    def arranged(self, view: View, index: np.ndarray) -> View:
        """The same tensor, stored in the order of `index`."""
        if view.layer.size == index.size and same_index(view.index, index):
            return view
        return self._average(view.layer, view.index[..., None], index)

    def _average(self, source: Layer, groups: np.ndarray, index: np.ndarray | None = None) -> View:
        """The mean over the last axis of `groups`, which holds elements of the source."""
        index = self.channels_last(groups.shape[:-1]) if index is None else index
        table = np.empty((index.size, groups.shape[-1]), np.int32)
        table[index.ravel()] = groups.reshape(table.shape)
        weights = np.full(table.shape, 1 / table.shape[1], np.float32)
        self.layers.append(Layer("gather", index.size, source, table, weights))
        return View(self.layers[-1], index)

    def copy(self, view: View, **work: Any) -> View:
        self.layers.append(Layer("copy", view.layer.size, view.layer, **{"channels": view.layer.channels, **work}))
        return View(self.layers[-1], view.index)

    def scaled(self, view: View, scale: Any, shift: Any) -> View:
        view = self.whole(view)
        weights, bias = np.empty((2, view.layer.size), np.float32)
        weights[view.index[None]], bias[view.index[None]] = scale, shift
        return self.copy(view, weights=weights, bias=bias)

    def product(self, view: View, table: np.ndarray, weights: np.ndarray, bias: Any, extent: Sequence[int]) -> View:
        channels = weights.shape[2]
        layer = Layer("product", len(table) * channels, view.layer, table, weights)
        if bias is not None:
            layer.bias = as_array(bias)
        return self.emit(layer, (channels, *extent))

    @singledispatchmethod
    def rule(self, operation: operations.Operation, node: Node, *operands: View) -> View:
        raise UnsupportedError(f"it calls {node.call.name if node.call else type(operation).__name__}")

    @rule.register
    def _rearrangement(self, operation: operations.Rearrangement, node: Node, x: View) -> View:
        numbers = torch.from_numpy(x.index[None] + np.int64(1))  # Padding leaves 0.
        return View(x.layer, np.asarray(operation(numbers)[0].numpy() - 1))

    @rule.register
    def _reshape(self, operation: operations.Reshape, node: Node, x: View) -> View:
        return View(x.layer, x.index.reshape(operation.shape))

    @rule.register
    def _permute(self, operation: operations.Permute, node: Node, x: View) -> View:
        return View(x.layer, x.index.transpose([axis - 1 for axis in operation.axes[1:]]))

    @rule.register
    def _affine(self, operation: operations.Affine, node: Node, x: View) -> View:
        return self.scaled(x, as_array(operation.scale), as_array(operation.shift))

    @rule.register
    def _add(self, operation: operations.Add, node: Node, a: View, b: View) -> View:
        a, b = self.whole(a), self.scaled(b, -1, 0) if operation.subtracts else b
        return self.copy(a, addend=self.arranged(b, a.index).layer)

    @rule.register
    def _relu(self, operation: operations.Relu, node: Node, x: View) -> View:
        x = self.whole(x)
        return self.copy(x, slope=operation.slope, rectified=Placed(node.inputs[0], x.index))

    @rule.register
    def _dense(self, operation: operations.Dense, node: Node, x: View) -> View:
        x = self.whole(x)
        if x.index.ndim != 1:
            raise UnsupportedError("it applies a dense layer to each of several tokens")
        weights = as_array(operation.weight).T[np.argsort(x.index)][None]
        return self.product(x, np.zeros((1, 1), np.int32), weights, operation.bias, ())

    @rule.register
    def _convolution(self, operation: operations.Convolution, node: Node, x: View) -> View:
        if operation.groups != 1:
            raise UnsupportedError("it has a grouped convolution")
        return self.convolved(operation, x)

    def convolved(self, operation: operations.Convolution, x: View) -> View:
        kernel, extent = as_array(operation.weight), x.index.shape[1:]
        table, result = windows(extent, kernel.shape[2:], operation.stride, operation.padding, operation.dilation)
        weights = kernel.reshape(*kernel.shape[:2], -1).transpose(2, 1, 0)
        view = self.product(self.arranged(x, self.channels_last(x.index.shape)), table, weights, operation.bias, result)
        view.layer.groups = operation.groups
        is_even = operation.groups == 1 and all(before == after for before, after in operation.padding)
        if kernel.shape[2:] == (3, 3) and operation.stride == operation.dilation == (1, 1) and is_even:
            view.layer.plane = (extent[0], extent[1], operation.padding[0][0], operation.padding[1][0])
        return view

    @rule.register
    def _max_pool(self, operation: operations.MaxPool, node: Node, x: View) -> View:
        channels, *extent = x.index.shape
        table, result = windows(extent, operation.kernel, operation.stride, operation.padding, operation.dilation)
        x = self.arranged(x, self.channels_last(x.index.shape))
        view = self.emit(Layer("max_pool", len(table) * channels, x.layer, table), (channels, *result))
        view.layer.pooled = Placed(node.inputs[0], x.index), Placed(node, view.index)
        return view

    @rule.register
    def _average_pool(self, operation: operations.AveragePool, node: Node, x: View) -> View:
        channels, *extent = x.index.shape
        table, result = windows(extent, operation.kernel, operation.stride, operation.padding, (1,) * len(extent))
        groups = np.where(table < 0, -1, x.index.reshape(channels, -1)[:, table])
        return self._average(x.layer, groups.reshape(channels, *result, -1))

    @rule.register
    def _mean(self, operation: operations.Mean, node: Node, x: View) -> View:
        axes = [axis - 1 for axis in operation.axes]
        return self._average(x.layer, np.moveaxis(x.index, axes, range(-len(axes), 0)).reshape(*node.shape or (), -1))
