"""The graph lowered to PyTorch, with BatchNorm folded into the convolutions and those in channels-last order."""

from dataclasses import replace
from functools import partial

import torch

from pyclever.adapter.model import Model
from pyclever.errors import UnsupportedError
from pyclever.graph.interpreter import as_recorded, run
from pyclever.graph.nodes import Graph, Node
from pyclever.graph.operations import Convolution
from pyclever.graph.passes import rewritten


def folded(model: Model, graph: Graph, *, channels_last: bool) -> Model:
    """The model that runs a folded graph. Raises UnsupportedError if that would change no convolution."""
    graph = rewritten(graph, _in_channels_last) if channels_last else graph
    if not any(isinstance(node.operation, Convolution) and node.call is None for node in graph.nodes):
        raise UnsupportedError("it has no convolution to rewrite")
    # The graph holds the copy that protects the points from a model that writes to its input.
    return replace(model, function=partial(run, graph, rule=as_recorded), writes_input=False)


def _in_channels_last(original: Node, node: Node) -> Node:
    operation = node.operation
    if not isinstance(operation, Convolution) or operation.weight.ndim != 4:
        return node
    weight = operation.weight.clone(memory_format=torch.channels_last)
    return replace(node, operation=replace(operation, weight=weight), call=None)
