"""Rewrites of a graph that compute the same function, up to rounding."""

from collections.abc import Callable
from dataclasses import replace

from pyclever.graph.nodes import Graph, Node
from pyclever.graph.operations import Affine, Convolution, Dense, Operation


def rewritten(graph: Graph, rule: Callable[[Node, Node], Node]) -> Graph:
    """Replace each node by rule(the node, the same node on the replaced inputs), and drop what is no longer read."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = rule(node, replace(node, inputs=tuple(map(new.__getitem__, node.inputs))))
    return Graph(tuple(new.values())).until(new[graph.nodes[-1]])


def fold_affine(graph: Graph) -> Graph:
    """Fold BatchNorm and other scalings into the operation before them, where nothing else reads its result."""
    readers = graph.readers()

    def rule(original: Node, node: Node) -> Node:
        if not isinstance(node.operation, Affine) or readers[original.inputs[0]] > 1:
            return node
        folded = _followed_by(node.inputs[0].operation, node.operation)
        return node if folded is None else replace(node.inputs[0], operation=folded, call=None)

    return rewritten(graph, rule)


def _followed_by(first: Operation, affine: Affine) -> Operation | None:
    scale, shift = affine.scale, affine.shift
    if isinstance(first, Affine):
        return Affine(first.scale * scale, first.shift * scale + shift)
    if not isinstance(first, Convolution | Dense):
        return None
    axis, weight = 1 if isinstance(first, Convolution) else -1, first.weight
    if any(values.numel() != values.shape[axis] for values in (scale, shift)):
        return None  # It differs from pixel to pixel, or from token to token.
    scale, shift = (values.flatten().expand(len(weight)) for values in (scale, shift))
    bias = shift if first.bias is None else first.bias * scale + shift
    return replace(first, weight=(weight * scale.view(-1, *[1] * (weight.ndim - 1))).to(weight), bias=bias.to(weight))
