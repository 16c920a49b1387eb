"""What is kept of an ONNX file, as plain values."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class OnnxNode:
    operator: str
    inputs: tuple[str, ...]  # An optional one that is left out has an empty name.
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)  # A branch of If is a tuple of nodes.
    roles: tuple[str, ...] = ()  # What the standard calls the inputs.
    source: bytes = b""  # The node as it was stored.

    def nested(self) -> Iterator["OnnxNode"]:
        """The node, and those of its branches."""
        yield self
        for branch in self.attributes.values() if self.operator == "If" else ():
            for node in branch:
                yield from node.nested()

    def reads(self) -> set[str]:
        return {name for node in self.nested() for name in node.inputs if name}


@dataclass(frozen=True, eq=False)
class OnnxProgram:
    """The network as a function of one input."""

    nodes: tuple[OnnxNode, ...]
    constants: dict[str, np.ndarray]
    opset: int
    input: str
    dtype: np.dtype
    sizes: tuple[int | None, ...]  # Of one input, with None where the file leaves it open.
    batch: int | None  # The size of the input's batch axis, which is 1 if it is open. None without such an axis.
    outputs: tuple[str, ...]

    def pruned(self) -> "OnnxProgram":
        """With only the nodes and constants that the outputs need."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed |= node.reads()
                kept.append(node)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        return replace(self, nodes=tuple(reversed(kept)), constants=constants)
