"""The launches of a forward and a backward pass on differences, and what they cost."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pyclever.engines.layers.layer import Layer
from pyclever.engines.layers.lowering import lower
from pyclever.engines.layers.schedule import Buffer, Pass, Step, allocate, backward_pass, forward_pass
from pyclever.engines.tensor_core.blocks import product_blocks, stride_of
from pyclever.engines.tensor_core.taps import gather_taps
from pyclever.graph.nodes import Graph, Node


@dataclass(frozen=True)
class LaunchCost:
    """Of one launch, for one row."""

    bytes: int  # Each operand read once and each result written once. Weights are shared by all rows, and left out.
    operations: int  # On tensor cores, with the zeros that fill the blocks. A multiply-add is two.


class Program:
    """Holds copies of the weights on the device. Raises UnsupportedError."""

    def __init__(self, graph: Graph, dtype: torch.dtype, device: torch.device, norm: float = 2) -> None:
        network = lower(graph)
        self.graph, self.dtype = graph, dtype
        self.layers = _on_differences(network.layers)
        self.forward = forward_pass(self.layers)
        self.backward = _ending_in_a_step(backward_pass(self.layers, self.forward))
        # In L1 the dual norm is a single element, whose rounding errors do not average out. Small dense layers cancel
        # the most and cost the least, so there their gradients stay in float32.
        self._wide = {step.input for step in self.backward.steps[:-1] if norm == 1 and _is_small_dense(step.layer)}
        self.tables: dict[Step, Any] = {}
        for step in self.steps:
            if step.layer is not None and step.layer.kind == "product":
                own = self.dtype_of(step.input)
                self.tables[step] = product_blocks(step.layer, transposed=step.transposed, dtype=own, device=device)
            else:
                self.tables[step] = gather_taps(step.layer, step.output.size, transposed=step.transposed, device=device)
        for buffer in (self.forward.first, self.backward.first, *(step.output for step in self.steps)):
            buffer.size = stride_of(buffer.size)
        self.gradient_stride, self.backward.last.size = self.backward.last.size, 0  # It never reaches memory.
        self.backward.last.offset = 0
        self.forward_bytes, self.backward_bytes = (
            allocate(work, self._bytes) for work in (self.forward, self.backward)
        )

        def order(index: np.ndarray) -> torch.Tensor:
            """For each element of a row, the position in the tensor that it holds."""
            positions = np.empty(index.size, np.int32)
            positions[index.ravel()] = np.arange(index.size)
            return torch.from_numpy(positions).to(device)

        self.input_order = order(network.input_places)
        self.logit_places = torch.from_numpy(network.logit_places.astype(np.int64)).to(device)
        # The values at the inputs themselves that the steps need, by node: (layer, role, order).
        self.centers: dict[Node, list[tuple[Layer, str, torch.Tensor]]] = {}
        for layer in self.layers:
            before, after = layer.pooled or (None, None)
            for role, placed in (("rectified", layer.rectified), ("before", before), ("after", after)):
                if placed is not None:
                    self.centers.setdefault(placed.node, []).append((layer, role, order(placed.index)))

    @property
    def steps(self) -> list[Step]:
        return [*self.forward.steps, *self.backward.steps]

    def dtype_of(self, buffer: Buffer) -> torch.dtype:
        return torch.float32 if buffer in self._wide else self.dtype

    def _bytes(self, buffer: Buffer) -> int:
        return buffer.size * self.dtype_of(buffer).itemsize

    def bytes_a_point(self) -> int:
        """The memory for one point and one rival, with a sixteenth of what its input needs."""
        kept = sum(stride_of(layer.size) for layer in self.layers if layer.slope is not None) // 8
        kept += sum(stride_of(layer.size) for layer in self.layers if layer.pooled)
        centers = sum(len(order) for uses in self.centers.values() for *_, order in uses) * 4 // 16
        draws = 4 * len(self.input_order)
        return max(self.forward_bytes, self.backward_bytes) + kept + centers + draws

    def cost(self, step: Step) -> LaunchCost:
        table, layer = self.tables[step], step.layer
        moved = sum(self._bytes(buffer) for buffer in (step.input, step.output, step.addend) if buffer)
        moved += step.output.size // 8 if step.relu else 0
        moved += stride_of(layer.size) if layer is not None and layer.pooled else 0
        moved += 4 * table.tiles if step.output is self.backward.last else 0
        multiplies = layer is not None and layer.kind == "product"
        return LaunchCost(moved, 2 * (len(table.reads) - 1) * table.weights.shape[1:].numel() if multiplies else 0)

    def variants(self) -> set[tuple]:
        """What tells apart the kernels that Triton compiles for it."""
        found = set()
        for step, table in self.tables.items():
            shape = (table.columns, table.weights.shape[2]) if hasattr(table, "columns") else (table.kind, table.run)
            ending = step.relu and step.transposed, step.addend is None, step.output is self.backward.last
            found.add((self.dtype_of(step.input), self.dtype_of(step.output), *shape, *ending))
        return found


def _is_small_dense(layer: Layer | None) -> bool:
    return layer is not None and layer.kind == "product" and layer.table.size == 1 and layer.weights.size <= 2**17


def _on_differences(layers: list[Layer]) -> list[Layer]:
    """A difference has no bias, so a normalisation folds into the weights after it, even across their padding."""
    for layer in layers[1:]:
        source = layer.source
        assert source is not None
        if layer.kind == "product" and source.kind == "copy" and source.slope is None and source.addend is None:
            scale = source.weights.reshape(-1, layer.weights.shape[1])
            if (scale == scale[0]).all():
                layer.source, layer.weights = source.source, layer.weights * scale[0][:, None]
    needed = {layers[-1]}
    for layer in reversed(layers):
        needed.update(layer.operands if layer in needed else ())
    return [layer for layer in layers if layer in needed]


def _ending_in_a_step(work: Pass) -> Pass:
    """The norm is taken in the last step, in place of a mask, so that step must be free for it."""
    if work.steps and work.steps[-1].relu is None and work.steps[-1].output is work.last:
        return work
    copy = Step(None, True, work.last, Buffer(work.last.size))
    return replace(work, steps=[*work.steps, copy], last=copy.output)
