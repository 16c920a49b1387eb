"""From an ONNX file to its program."""

import math
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, inliner, numpy_helper, version_converter

from pyclever.errors import UnsupportedError, first_line
from pyclever.loaders.models.onnx.program import OnnxNode, OnnxProgram

_STANDARD = ("", "ai.onnx")
_OLDEST_OPSET = 7  # That ONNX Runtime runs.
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)


def read_program(path: Path) -> tuple[OnnxProgram, Path | bytes]:
    """The program, and what ONNX Runtime is to run: the file, or a newer version of it if it is too old for that."""
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf and onnx have their own kinds.
        raise UnsupportedError(
            f"it is not an ONNX file, is damaged, or lacks its external data ({first_line(error)})"
        ) from error
    opset = max((one.version for one in model.opset_import if one.domain in _STANDARD), default=None)
    if opset is None or not model.graph.output:
        raise UnsupportedError("it holds no network of ONNX's standard operators")
    source: Path | bytes = path
    if opset < _OLDEST_OPSET:
        model, opset = version_converter.convert_version(model, _OLDEST_OPSET), _OLDEST_OPSET
        source = model.SerializeToString()
    graph = (inliner.inline_local_functions(model) if model.functions else model).graph
    constants = {one.name: numpy_helper.to_array(one) for one in graph.initializer}
    inputs = [one for one in graph.input if one.name not in constants]  # Old files list their weights there too.
    if len(inputs) != 1:
        raise UnsupportedError(f"the network must take exactly one input, but takes {[one.name for one in inputs]}")
    name, kind = inputs[0].name, inputs[0].type.tensor_type.elem_type
    if kind not in _FLOATS:
        raise UnsupportedError(f"its input must be floats, and is {onnx.TensorProto.DataType.Name(kind).lower()}")
    if not (sizes := _sizes(inputs[0])):
        raise UnsupportedError("it does not state the shape of its input")
    batch = _batch_size(sizes, _sizes(graph.output[0]))
    nodes, outputs = tuple(_node(one, opset) for one in graph.node), tuple(one.name for one in graph.output)
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    return OnnxProgram(
        nodes, constants, opset, name, dtype, sizes[1:] if batch else sizes, batch, outputs
    ).pruned(), source


def _sizes(value: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    return tuple(axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim)


def _batch_size(given: tuple[int | None, ...], returned: tuple[int | None, ...]) -> int | None:
    """A first axis that is longer than 1 is the batch if the output has it too, and neither is a column vector."""
    if len(given) < 2:
        return None
    if given[0] in (None, 1):
        return 1
    return given[0] if returned[:1] == given[:1] and math.prod(size or 2 for size in given[1:]) > 1 else None


def _node(node: onnx.NodeProto, opset: int) -> OnnxNode:
    inputs, outputs = tuple(node.input), tuple(node.output)
    if node.domain not in _STANDARD or not onnx.defs.has(node.op_type):
        return OnnxNode(f"{node.domain or 'ai.onnx'}.{node.op_type}", inputs, outputs)
    attributes = {one.name: _plain(helper.get_attribute_value(one), outputs, opset) for one in node.attribute}
    roles = tuple(one.name for one in onnx.defs.get_schema(node.op_type, opset).inputs)
    return OnnxNode(node.op_type, inputs, outputs, attributes, roles, node.SerializeToString())


def _plain(value: Any, outputs: tuple[str, ...], opset: int) -> Any:
    """An attribute's value. A branch becomes nodes that give the outputs of the node that holds it."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, onnx.GraphProto):
        stored = [helper.make_node("Constant", [], [one.name], value=one) for one in value.initializer]
        renamed = [
            helper.make_node("Identity", [one.name], [name]) for one, name in zip(value.output, outputs, strict=False)
        ]
        return tuple(_node(one, opset) for one in (*stored, *value.node, *renamed))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
