"""From layers to the steps of csrc/steps.hpp."""

from typing import Any

import numpy as np
import torch

from pyclever.compiled import core
from pyclever.engines.layers.layer import Layer, Network
from pyclever.engines.layers.schedule import Step, allocate, backward_pass, forward_pass

KINDS = ("product", "winograd", "gather", "max_pool", "unpool")
_NONE = np.empty(0, np.float32)
# Evaluates a 3-tap filter at the points of csrc/simd/winograd.hpp, each divided by its Lagrange denominator.
_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def assemble(lowered: Network) -> Any:
    """A Network of the C++ core. It holds copies of the weights."""
    layers = lowered.layers
    forward, backward = forward_pass(layers), backward_pass(layers)
    elements = max(allocate(forward), allocate(backward))  # Only masks outlive the forward pass.
    masks: dict[tuple[Layer | None, str], int] = {}
    total = 0
    for layer in layers:
        masks[layer, "relu"] = total
        total += layer.size * (layer.slope is not None)
        masks[layer, "pool"] = total
        total += layer.size * layer.table.shape[1] if layer.kind == "max_pool" else 0

    ends = (buffer.offset for buffer in (forward.first, forward.last, backward.first, backward.last))
    network = core().Network(*ends, elements, total, lowered.input_places, lowered.logit_places)
    for step in (*forward.steps, *backward.steps):
        operation = _operation(step)
        network.add(
            **{**operation, "kind": KINDS.index(operation["kind"])},
            input=step.input.offset,
            output=step.output.offset,
            addend=step.addend.offset if step.addend else -1,
            pool_mask=masks.get((step.layer, "pool"), -1),
            relu_mask=masks.get((step.relu, "relu"), -1),
            transposed=step.transposed,
            slope=(step.relu and step.relu.slope) or 0.0,
        )
    return network


def _operation(step: Step) -> dict[str, Any]:
    """The fields of a Step that describe its sum."""
    layer, size = step.layer, step.output.size
    bias = _NONE if layer is None or step.transposed else layer.bias
    if layer is None or layer.kind == "copy":
        scale = layer.weights if layer is not None and layer.weights.size else np.ones(size, np.float32)
        return _fields("gather", size, np.arange(size + 1), np.arange(size), _NONE, scale, bias)

    rows, taps = np.nonzero(layer.table >= 0)
    sources, terms = layer.table[rows, taps], np.arange(len(rows))
    weights = layer.weights[rows, taps] if layer.kind == "gather" else layer.weights
    channels = layer.size // len(layer.table)
    depth = layer.weights.shape[1] if layer.kind == "product" else channels
    if step.transposed:
        if layer.plane and (tiled := _winograd(layer, *layer.plane)):
            return tiled
        terms = np.argsort(sources, kind="stable")
        rows, sources, taps, channels, depth = sources[terms], rows[terms], taps[terms], depth, channels
        if layer.kind != "max_pool":
            weights = weights[terms] if layer.kind == "gather" else weights.transpose(0, 2, 1)
    starts = np.searchsorted(rows, np.arange(size // channels + 1))
    kind = "unpool" if layer.kind == "max_pool" and step.transposed else layer.kind
    return _fields(
        kind, size // channels, starts, sources, terms if kind == "unpool" else taps, weights, bias, depth, channels
    )


def _fields(
    kind: str,
    rows: int,
    starts: Any,
    sources: Any,
    taps: Any,
    weights: Any,
    bias: Any,
    depth: int = 1,
    channels: int = 1,
) -> dict[str, Any]:
    tables = {"starts": starts, "sources": sources, "taps": taps, "weights": weights, "bias": bias}
    return {
        "kind": kind,
        "rows": rows,
        "in_channels": depth,
        "out_channels": channels,
        "tap_count": len(weights),
        **tables,
    }


def _winograd(layer: Layer, height: int, width: int, pad_y: int, pad_x: int) -> dict[str, Any] | None:
    """A 3x3 convolution's transpose in Winograd tiles, or None where the direct sum is cheaper."""
    _, channels, depth = layer.weights.shape
    tops, lefts = np.arange(0, height, 4), np.arange(0, width, 4)
    # In multiply-adds; the transforms cost about 250 of them for each channel of a tile.
    tiled_cost = len(tops) * len(lefts) * (40 * channels * depth + 250 * (channels + depth))
    if tiled_cost >= np.count_nonzero(layer.table >= 0) * channels * depth:
        return None

    def tiles(span: int, shift_y: int, shift_x: int, rows: int, columns: int) -> np.ndarray:
        y = (tops[:, None] + np.arange(span) + shift_y)[:, None, :, None]
        x = (lefts[:, None] + np.arange(span) + shift_x)[None, :, None, :]
        return np.where((y >= 0) & (y < rows) & (x >= 0) & (x < columns), y * columns + x, -1)

    sources = tiles(6, pad_y - 2, pad_x - 2, height + 2 * pad_y - 2, width + 2 * pad_x - 2)
    flipped = torch.from_numpy(np.ascontiguousarray(layer.weights[::-1].transpose(0, 2, 1))).flatten(1)
    weights = (torch.from_numpy(np.kron(_FILTER, _FILTER)).float() @ flipped).numpy()
    targets = tiles(4, 0, 0, height, width)
    return _fields("winograd", len(tops) * len(lefts), _NONE, sources, targets, weights, _NONE, depth, channels)
