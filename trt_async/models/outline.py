"""What an ONNX file says of itself, read without the ``onnx`` package and without its tensors.

The field numbers are those of ``onnx.proto``.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trt_async.events import Shape
from trt_async.models import wire

#: For each kind of message, the fields through which a tensor can be reached, and their kinds.
_HOLDS = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OPERATOR, _NODE_ATTRIBUTE = 1, 2, 3, 4, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER, _ATTRIBUTE_TENSOR = 1, 3, 5
_TENSOR_AXIS = 1
_TENSOR_NAME, _TENSOR_EXTERNAL_DATA, _TENSOR_DATA_LOCATION = 8, 13, 14
_EXTERNAL = 1
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_VALUE_NAME = 1
_VALUE_AXES = (2, 1, 2, 1)  # type.tensor_type.shape.dim
_AXIS_SIZE, _AXIS_NAME = 1, 2
_VALUE_TENSOR, _ELEMENT_TYPE = (2, 1), 1
_TYPES = {
    1: "FLOAT",
    2: "UINT8",
    3: "INT8",
    6: "INT32",
    7: "INT64",
    9: "BOOL",
    10: "HALF",
    16: "BF16",
}

#: Written over the tag of an axis's name, this makes the name a denotation, which is only a remark.
AXIS_DENOTATION_TAG = 3 << 3 | 2


class Node(NamedTuple):
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    integers: dict[str, int]  # Those of its attributes that are one integer.


class ExternalTensor(NamedTuple):
    name: str
    entries: dict[str, str]  # Its "location" and, if it has them, its "offset" and "length".


def external_tensors(path: Path) -> list[ExternalTensor]:
    """Every tensor whose data is in another file, wherever in the model it is."""
    with wire.opened(path) as model:
        return [
            ExternalTensor(
                tensor.text(_TENSOR_NAME),
                {
                    entry.text(_ENTRY_KEY): entry.text(_ENTRY_VALUE)
                    for entry in tensor.all(_TENSOR_EXTERNAL_DATA)
                },
            )
            for tensor in _every("tensor", model)
            if tensor.integer(_TENSOR_DATA_LOCATION) == _EXTERNAL
        ]


def nodes(path: Path) -> list[Node]:
    """Those of subgraphs and functions too."""
    with wire.opened(path) as model:
        return [
            Node(
                node.text(_NODE_NAME),
                node.text(_NODE_OPERATOR),
                tuple(map(str, node.all(_NODE_INPUT))),
                tuple(map(str, node.all(_NODE_OUTPUT))),
                {
                    attribute.text(_ATTRIBUTE_NAME): value
                    for attribute in node.all(_NODE_ATTRIBUTE)
                    if (value := attribute.integer(_ATTRIBUTE_INTEGER)) is not None
                },
            )
            for node in _every("node", model)
        ]


def constant_shapes(path: Path) -> dict[str, Shape]:
    """The shapes of the main graph's weights, and of what its ``Constant`` nodes give."""
    with wire.opened(path) as model:
        tensors = {t.text(_TENSOR_NAME): t for t in model.all(_MODEL_GRAPH, _GRAPH_INITIALIZER)}
        tensors |= {
            node.text(_NODE_OUTPUT): tensor
            for node in model.all(_MODEL_GRAPH, _GRAPH_NODE)
            if node.text(_NODE_OPERATOR) == "Constant"
            for tensor in node.all(_NODE_ATTRIBUTE, _ATTRIBUTE_TENSOR)
        }
        return {
            name: tuple(v for field, v in tensor if field == _TENSOR_AXIS and isinstance(v, int))
            for name, tensor in tensors.items()
        }


def _every(wanted: str, message: wire.Message, kind: str = "model") -> Iterator[wire.Message]:
    for number, value in message:
        if (inner := _HOLDS[kind].get(number)) and isinstance(value, wire.Message):
            if inner == wanted:
                yield value
            if inner in _HOLDS:
                yield from _every(wanted, value, inner)


def declared_inputs(path: Path) -> dict[str, Shape]:
    """The shape of each input, where a dynamic axis is -1."""
    with wire.opened(path) as model:
        weights = {t.text(_TENSOR_NAME) for t in model.all(_MODEL_GRAPH, _GRAPH_INITIALIZER)}
        return {
            name: tuple(map(_size, value.all(*_VALUE_AXES)))
            for value in model.all(_MODEL_GRAPH, _GRAPH_INPUT)
            if (name := value.text(_VALUE_NAME)) not in weights
        }


def input_axis_names(path: Path) -> dict[str, tuple[str, ...]]:
    """What each input calls each of its axes, or "" where it gives a size or nothing."""
    with wire.opened(path) as model:
        return {
            value.text(_VALUE_NAME): tuple(
                axis.text(_AXIS_NAME) for axis in value.all(*_VALUE_AXES)
            )
            for value in model.all(_MODEL_GRAPH, _GRAPH_INPUT)
        }


def declared_outputs(path: Path) -> dict[str, Shape]:
    with wire.opened(path) as model:
        return {
            value.text(_VALUE_NAME): tuple(map(_size, value.all(*_VALUE_AXES)))
            for value in model.all(_MODEL_GRAPH, _GRAPH_OUTPUT)
        }


def declared_types(path: Path) -> dict[str, str]:
    """The type of each input and output, by TensorRT's name for it or else by ONNX's number."""
    with wire.opened(path) as model:
        numbers = {
            value.text(_VALUE_NAME): next(
                (tensor.integer(_ELEMENT_TYPE) or 0 for tensor in value.all(*_VALUE_TENSOR)), 0
            )
            for side in (_GRAPH_INPUT, _GRAPH_OUTPUT)
            for value in model.all(_MODEL_GRAPH, side)
        }
    return {name: _TYPES.get(number, f"{number} of ONNX") for name, number in numbers.items()}


def axis_names(path: Path) -> list[tuple[int, str]]:
    """Each name that an input or output gives an axis, after the place of its tag in the file."""
    with wire.opened(path) as model:
        return [
            (name.place, str(name))
            for side in (_GRAPH_INPUT, _GRAPH_OUTPUT)
            for name in model.all(_MODEL_GRAPH, side, *_VALUE_AXES, _AXIS_NAME)
        ]


def _size(axis: wire.Message) -> int:
    size = axis.integer(_AXIS_SIZE)
    return -1 if size is None or size < 0 else size
