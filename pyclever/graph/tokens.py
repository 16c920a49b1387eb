"""A transformer's head reads one token, so the steps after its last attention need that token alone."""

from dataclasses import replace

from pyclever.graph.nodes import Graph, Node
from pyclever.graph.operations import (
    Activation,
    Add,
    Affine,
    Clamp,
    Dense,
    Index,
    LayerNorm,
    Multiply,
    Operation,
    Relu,
    Reshape,
)

_BY_TOKEN = Activation | Add | Affine | Clamp | Dense | LayerNorm | Multiply | Relu


def pick_token_early(graph: Graph) -> Graph:
    """Move the last `x[:, i]` before the steps that treat each token alone. The same graph if that saves nothing."""
    picks = [node for node in graph.nodes if _token_of(node) is not None]
    if not picks:
        return graph
    pick = picks[-1]
    token, moved = _token_of(pick), {pick}
    read_whole: set[Node] = set()
    assert token is not None
    for node in reversed(graph.nodes):
        if node is not pick and node not in read_whole and node is not graph.nodes[-1] and _is_by_token(node):
            moved.add(node)
        elif node is not pick:
            read_whole.update(node.inputs)
    if not any(isinstance(node.operation, Dense) for node in moved):
        return graph

    new: dict[Node, Node] = {}
    nodes = []
    for node in graph.nodes:
        inputs = [new[source] for source in node.inputs]
        if node in moved:
            for place, source in enumerate(node.inputs):
                if source not in moved:
                    inputs[place] = replace(_one_token(source, Index((token,))), inputs=(inputs[place],))
                    nodes.append(inputs[place])
        changed = _one_token(node, _for_token(node, token)) if node in moved else node
        new[node] = replace(changed, inputs=tuple(inputs))
        nodes.append(new[node])
    return Graph(tuple(nodes))


def _token_of(node: Node) -> int | None:
    """The i of x[:, i], where a row of x is (tokens, features)."""
    if not isinstance(node.operation, Index) or len(node.inputs[0].shape or ()) != 2 or not node.operation.key:
        return None
    first, *rest = node.operation.key
    return first if type(first) is int and all(isinstance(one, slice) and one == slice(None) for one in rest) else None


def _is_by_token(node: Node) -> bool:
    if node.shape is None or len(node.shape) != 2:
        return False
    if isinstance(node.operation, Reshape):
        return node.inputs[0].shape == node.shape
    return isinstance(node.operation, _BY_TOKEN) and all((one.shape or ())[:1] == node.shape[:1] for one in node.inputs)


def _for_token(node: Node, token: int) -> Operation:
    assert node.shape is not None
    if isinstance(operation := node.operation, Affine):
        return Affine(*(one[:, token if one.shape[1] > 1 else 0] for one in (operation.scale, operation.shift)))
    return Reshape(node.shape[-1:]) if isinstance(operation, Reshape | Index) else operation


def _one_token(node: Node, operation: Operation) -> Node:
    assert node.shape is not None
    return replace(node, operation=operation, shape=node.shape[-1:], call=None)
