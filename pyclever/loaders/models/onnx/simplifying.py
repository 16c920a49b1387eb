"""What is done to a program once, on loading."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyclever.errors import UnsupportedError, explained
from pyclever.loaders.models.onnx.elementwise import is_pytorchs_hardsigmoid
from pyclever.loaders.models.onnx.interpreter import OPERATORS, READING_SHAPES, Values, branch_taken, evaluated
from pyclever.loaders.models.onnx.program import OnnxNode, OnnxProgram
from pyclever.loaders.models.onnx.rows import Rows

_RANDOM = ("Bernoulli", "Multinomial", "Random")
# Activations that exporters spell out, as (operator, *operands), where None stands for the activation's operand.
_TWICE_THE_CDF = ("Add", ("Erf", ("Div", None, math.sqrt(2))), 1.0)
_SPELT_OUT = [
    ("Swish", ("Mul", None, ("Sigmoid", None))),
    ("HardSwish", ("Mul", None, ("HardSigmoid", None))),
    ("Gelu", ("Mul", ("Mul", None, _TWICE_THE_CDF), 0.5)),
    ("Gelu", ("Mul", ("Mul", None, 0.5), _TWICE_THE_CDF)),
    ("Gelu", ("Mul", None, ("Mul", _TWICE_THE_CDF, 0.5))),
]


def require_known_operators(program: OnnxProgram) -> None:
    """Any standard operator may act on constants and shapes, unless it is random."""
    varying, lacking = {program.input}, set()
    used = set(program.outputs).union(*(node.reads() for node in program.nodes))
    for node in (one for outer in program.nodes for one in outer.nested()):
        if varying.intersection(node.inputs) and node.operator not in READING_SHAPES:
            varying.update(node.outputs)
            if node.operator not in (*OPERATORS, "If"):
                lacking.add(node.operator)
            elif node.operator not in ("Split", "If") and used.intersection(node.outputs[1:]):
                lacking.add(f"{node.operator} with a second output")
        elif not node.source or node.operator.startswith(_RANDOM):
            lacking.add(node.operator)
    if lacking:
        raise UnsupportedError(f"it has operators that pyclever does not convert: {', '.join(sorted(lacking))}")


def simplified(program: OnnxProgram) -> OnnxProgram:
    """With all that is constant computed, which includes the shapes unless a size is open."""
    program = _folded(program, {})
    if (program.batch or 1) > 1:
        program = _for_one_input(program)
    if None not in program.sizes:
        sizes: Any = program.sizes
        zeros = torch.from_numpy(np.zeros((1, *sizes), np.promote_types(program.dtype, np.float32)))
        program = _folded(program, {program.input: Rows(zeros, (1, *sizes) if program.batch else sizes)})
    if constant := [name for name in program.outputs if name in program.constants]:
        raise UnsupportedError(f"its output {constant[0]!r} does not depend on its input")
    makers = {name: node for node in program.nodes for name in node.outputs}
    return replace(program, nodes=tuple(_fused(node, makers, program.constants) for node in program.nodes)).pruned()


def _folded(program: OnnxProgram, given: Values) -> OnnxProgram:
    values = {**program.constants, **given}

    def as_tensor(name: str) -> torch.Tensor:
        tensor = torch.tensor(values[name])
        return tensor.to(given[program.input].tensor) if tensor.is_floating_point() else tensor

    def remaining(nodes: Iterable[OnnxNode]) -> Iterator[OnnxNode]:
        for node in nodes:
            if not all(name in values for name in node.inputs if name):
                if given:
                    raise UnsupportedError(f"its {node.operator} reads a value that pyclever does not compute")
                yield node
            elif node.operator == "If":
                yield from remaining(branch_taken(node, values))
            else:
                try:
                    values.update(evaluated(node, values, program.opset, as_tensor))
                except Exception as error:  # From PyTorch, NumPy or ONNX's reference.
                    cause = str(error) if isinstance(error, UnsupportedError) else explained(error)
                    raise UnsupportedError(
                        f"the {node.operator} node that computes {node.outputs[0]!r} fails: {cause}"
                    ) from error
                if isinstance(values[node.outputs[0]], Rows):
                    yield node

    nodes = tuple(remaining(program.nodes))
    constants = {name: value for name, value in values.items() if not isinstance(value, Rows)}
    return replace(program, nodes=nodes, constants=constants).pruned()


def _for_one_input(program: OnnxProgram) -> OnnxProgram:
    """An exporter writes its example's batch size into the first entry of each Reshape. The check confirms that."""
    nodes, constants = [], dict(program.constants)
    for node in program.nodes:
        shape = constants.get(node.inputs[1]) if node.operator == "Reshape" else None
        if shape is not None and len(shape) and shape[0] > 0 and shape[0] % program.batch == 0:
            name = f"{node.inputs[1]} for one input"
            constants[name] = np.array([shape[0] // program.batch, *shape[1:]])
            node = replace(node, inputs=(node.inputs[0], name))
        nodes.append(node)
    return replace(program, nodes=tuple(nodes), constants=constants)


def _fused(node: OnnxNode, makers: dict[str, OnnxNode], constants: Values) -> OnnxNode:
    """One node for an activation that is spelt out and ends here, so that the engines know it."""

    def matches(pattern: Any, name: str, operand: str) -> bool:
        if pattern is None:
            return name == operand
        if isinstance(pattern, float):
            return (
                name in constants
                and constants[name].shape == ()
                and math.isclose(constants[name], pattern, rel_tol=1e-6)
            )
        maker = makers.get(name)
        if maker is None or maker.operator != pattern[0]:
            return False
        if maker.operator == "HardSigmoid" and not is_pytorchs_hardsigmoid(**maker.attributes):
            return False
        orders = [maker.inputs, maker.inputs[::-1]] if maker.operator in ("Add", "Mul") else [maker.inputs]
        return any(all(matches(*pair, operand) for pair in zip(pattern[1:], order, strict=True)) for order in orders)

    if node.operator != "Mul":
        return node
    nearby = [*node.inputs, *(name for one in node.inputs if one in makers for name in makers[one].inputs)]
    for operator, pattern in _SPELT_OUT:
        for operand in nearby:
            if matches(pattern, node.outputs[0], operand):
                return OnnxNode(operator, (operand,), node.outputs)
    return node
