"""Running a graph in PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from pyclever.graph.nodes import Graph, Node
from pyclever.graph.operations import Opaque

Rule = Callable[[Node, list[Any], int], Any]  # From a node, its operands and the rows of the batch to its value.


def by_definition(node: Node, operands: list[Any], rows: int) -> Any:
    """The reference: each typed operation as it is defined, and nothing changed in place."""
    if not isinstance(node.operation, Opaque):
        return node.operation(*operands)
    assert node.call is not None
    return node.call.replay([one.clone() for one in operands] if node.call.in_place else operands, rows)


def as_recorded(node: Node, operands: list[Any], rows: int) -> Any:
    """With the model's own calls, in place where it worked in place, except for the nodes that a pass has changed."""
    return node.operation(*operands) if node.call is None else node.call.replay(operands, rows)


def values(graph: Graph, x: Tensor, rule: Rule = by_definition) -> Iterator[tuple[Node, Any]]:
    """Each node with its value for the batch x. A value is let go after its last reader."""
    last_reader = {source: node for node in graph.nodes[1:] for source in node.inputs}
    known, rows = {graph.nodes[0]: x}, len(x) // graph.nodes[0].multiple
    yield graph.nodes[0], x
    for node in graph.nodes[1:]:
        known[node] = rule(node, [known[source] for source in node.inputs], rows)
        for source in node.inputs:
            if last_reader[source] is node:
                known.pop(source, None)
        yield node, known[node]


def run(graph: Graph, x: Tensor, rule: Rule = by_definition) -> Tensor:
    return next(value for node, value in values(graph, x, rule) if node is graph.nodes[-1])
