"""Writes the built-in models. A machine with a GPU need not have the onnx package.

The numbers are those of the fields in onnx.proto.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Value = tuple[str, Sequence[int | str]]  # A type, and the size or name of each axis.
Node = tuple[str, Sequence[str], str]  # An operator, its inputs and its output.

_TYPES = {"float32": 1, "int64": 7}
_IR_VERSION, _OPSET = 10, 21  # Newer than this, ONNX Runtime may refuse.


def encode_model(
    name: str,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    nodes: Sequence[Node],
    weights: Mapping[str, NDArray[Any]],
) -> bytes:
    graph = _message(
        *((1, _node(*node)) for node in nodes),
        (2, name),
        *((5, _tensor(*item)) for item in weights.items()),
        *((11, _value(key, *value)) for key, value in inputs.items()),
        *((12, _value(key, *value)) for key, value in outputs.items()),
    )
    return _message((1, _IR_VERSION), (7, graph), (8, _message((1, ""), (2, _OPSET))))


def _node(operator: str, inputs: Sequence[str], output: str) -> bytes:
    return _message(*((1, name) for name in inputs), (2, output), (4, operator))


def _tensor(name: str, array: NDArray[Any]) -> bytes:
    data = np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
    sizes = ((1, size) for size in array.shape)
    return _message(*sizes, (2, _TYPES[array.dtype.name]), (8, name), (9, data))


def _value(name: str, dtype: str, axes: Sequence[int | str]) -> bytes:
    shape = _message(*((1, _message((2 if isinstance(axis, str) else 1, axis))) for axis in axes))
    return _message((1, name), (2, _message((1, _message((1, _TYPES[dtype]), (2, shape))))))


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, str | bytes):
            data = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
        else:
            parts += [_varint(number << 3), _varint(value)]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
