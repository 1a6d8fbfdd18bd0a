"""Opens an ONNX Runtime session, and hands it the model's external weights.

Left to itself, ONNX Runtime refuses weights behind some kinds of link, and cannot find any for a
model that is given as bytes.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from trt_async.errors import InvalidModel
from trt_async.models.weights import locate
from trt_async.owners.journal import describe, scrub

_SMALL = 1 << 10  # Elements. Shape inference reads tensors like these, and only from the model.

#: Bytes in an element, for the types that large weights come in.
_SIZES: dict[int, int] = {
    onnx.TensorProto.INT8: 1,
    onnx.TensorProto.UINT8: 1,
    onnx.TensorProto.FLOAT16: 2,
    onnx.TensorProto.BFLOAT16: 2,
    onnx.TensorProto.FLOAT: 4,
}


def read_model(path: Path) -> onnx.ModelProto:
    """The main graph's large weights stay in their files, since protobuf holds only 2 GiB."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        remedy = "If it is damaged, export it again."
        raise InvalidModel(f"cannot parse {path}: {describe(error)}. {remedy}") from error
    large = [t for t in model.graph.initializer if t.data_type in _SIZES and _count(t) > _SMALL]
    staying = set(map(id, large))
    for tensor in filter(_is_external, _tensors(model)):
        if id(tensor) not in staying:
            tensor.raw_data = _read(path, tensor).tobytes()
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    return model


def open_session(model: onnx.ModelProto, path: Path) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # Its errors are raised as well as printed.
    settings.enable_cpu_mem_arena = False  # It never shrinks, and so would look like a leak.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    tensors = list(filter(_is_external, model.graph.initializer))
    arrays = [_read(path, tensor) for tensor in tensors]
    try:
        values = [
            onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array.view(f"u{_SIZES[tensor.data_type]}").reshape(tensor.dims), tensor.data_type
            )
            for tensor, array in zip(tensors, arrays, strict=True)
        ]
        if values:
            settings.add_external_initializers([tensor.name for tensor in tensors], values)
        source = model.SerializeToString()
        session = onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"])
    except Exception as error:
        raise InvalidModel(f"ONNX Runtime cannot load {path}: {scrub(str(error))}") from error
    session.borrowed_weights = values  # Not every version takes copies.
    return session


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(inner)


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def _count(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims)


def _read(model: Path, tensor: onnx.TensorProto) -> NDArray[np.uint8]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = locate(model, entries["location"])
    offset, length = (int(entries.get(key) or 0) for key in ("offset", "length"))
    try:
        return np.fromfile(path, np.uint8, length or -1, offset=offset)
    except OSError as error:
        raise InvalidModel(f"cannot read {path}: {error.strerror}") from error
