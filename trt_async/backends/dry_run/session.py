"""Opens an ONNX Runtime session, and hands it the model's external weights.

Left to itself, ONNX Runtime refuses weights behind some kinds of link, and cannot find any for a
model that is given as bytes.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from trt_async.backends.weights import locate
from trt_async.errors import InvalidModel
from trt_async.owners.journal import describe, scrub

_SMALL = 1 << 12  # Bytes. Shape inference reads tensors like these, and only from the model.


def read_model(path: Path) -> onnx.ModelProto:
    """The main graph's large weights stay in their files, since protobuf holds only 2 GiB."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        remedy = "If it is damaged, export it again."
        raise InvalidModel(f"cannot parse {path}: {describe(error)}. {remedy}") from error
    weights = list(model.graph.initializer)
    main = set(map(id, weights))
    for tensor in filter(_is_external, _tensors(model)):
        entries = _entries(tensor)
        data = _mapped(path, entries["location"])[int(entries.get("offset") or 0) :]
        data = data[: int(entries.get("length") or 0) or None]
        if len(data) <= _SMALL or id(tensor) not in main:
            tensor.raw_data = data.tobytes()
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    return model


def open_session(model: onnx.ModelProto, path: Path) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # Its errors are raised as well as printed.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    locations = {_entries(t)["location"] for t in filter(_is_external, model.graph.initializer)}
    files = [_mapped(path, location) for location in locations]
    try:
        if files:  # It takes copies.
            sizes = [len(file) for file in files]
            settings.add_external_initializers_from_files_in_memory([*locations], files, sizes)
        source = model.SerializeToString()
        return onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"])
    except Exception as error:
        raise InvalidModel(f"ONNX Runtime cannot load {path}: {scrub(str(error))}") from error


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


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _mapped(model: Path, location: str) -> NDArray[np.uint8]:
    path = locate(model, location)
    try:
        return np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise InvalidModel(f"cannot read {path}: {error.strerror}") from error
