"""The steps of a forward and a backward pass through the layers, and a place in memory for each step's result."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

from pyclever.engines.layers.layer import Layer


@dataclass(eq=False)
class Buffer:
    size: int  # In elements, for one point.
    offset: int = -1


@dataclass(frozen=True, eq=False)
class Step:
    layer: Layer | None  # Whose operation it runs; None copies.
    transposed: bool
    input: Buffer
    output: Buffer
    addend: Buffer | None = None
    relu: Layer | None = None  # Whose ReLU it records or applies.


@dataclass(frozen=True)
class Pass:
    steps: list[Step]
    first: Buffer  # The caller fills it: with the points, or with the logits' cotangents.
    last: Buffer  # The logits, or the gradient with respect to the input.


def forward_pass(layers: list[Layer]) -> Pass:
    values: dict[Layer | None, Buffer] = {layer: Buffer(layer.size) for layer in layers}
    steps = [
        Step(layer, False, values[layer.source], values[layer], values.get(layer.addend), _relu(layer))
        for layer in layers[1:]
    ]
    return Pass(steps, values[layers[0]], values[layers[-1]])


def backward_pass(layers: list[Layer]) -> Pass:
    """Each layer's gradient is the sum over its readers, under its ReLU's mask."""
    cotangent = Buffer(layers[-1].size)
    shares: dict[Layer, list[tuple[Layer | None, Buffer]]] = defaultdict(list)
    shares[layers[-1]].append((None, cotangent))
    steps: list[Step] = []
    for layer in reversed(layers):
        parts = sorted(shares[layer], key=lambda share: share[0] is not None)
        free = parts[0][0] is None and (len(parts) > 1 or layer.slope is None)  # A plain share needs no step.
        total = parts.pop(0)[1] if free else None
        for reader, buffer in parts:
            steps.append(Step(reader, True, buffer, Buffer(layer.size), total))
            total = steps[-1].output
        if parts:
            steps[-1] = replace(steps[-1], relu=_relu(layer))
        gradient = total or cotangent
        if layer.source is not None:
            shares[layer.source].append((None if layer.kind == "copy" and not layer.weights.size else layer, gradient))
        if layer.addend is not None:
            shares[layer.addend].append((None, gradient))
    return Pass(steps, cotangent, gradient)


def allocate(work: Pass, room: Callable[[Buffer], int] = attrgetter("size")) -> int:
    """Give each buffer the lowest offset that is free while it lives, and return the room for all of them."""
    last_use = {buffer: i for i, step in enumerate(work.steps) for buffer in (step.input, step.addend) if buffer}
    work.first.offset, live, peak = 0, [work.first], room(work.first)
    for i, step in enumerate(work.steps):
        offset = 0
        for other in sorted(live, key=attrgetter("offset")):
            if offset + room(step.output) > other.offset:
                offset = other.offset + room(other)
        step.output.offset, peak = offset, max(peak, offset + room(step.output))
        live = [buffer for buffer in (*live, step.output) if last_use.get(buffer, len(work.steps)) > i]
    return peak


def _relu(layer: Layer) -> Layer | None:
    return None if layer.slope is None else layer
