"""The tensors that a configuration declares, and the data that it gives them."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import model_config_pb2

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.events.vocabulary import MAX_RANK
from trt_async.models.signature import DTYPES
from trt_async.serving.models.spec import DeclaredTensor
from trt_async.serving.protocol import CONFIG_TYPES
from trt_async.serving.repository import files
from trt_async.serving.repository.config import Message
from trt_async.serving.repository.fields import RAGGED

MAX_LABELS = 64 << 20

_DTYPES = {name: dtype for dtype, name in CONFIG_TYPES.items()}


def dtype_of(message: Message, about: str) -> np.dtype[Any]:
    name = model_config_pb2.DataType.Name(message.data_type)
    if not message.data_type:
        raise InvalidModel(f"{about} has no data_type")
    if name not in _DTYPES:
        raise InvalidModel(f"data_type {name} of {about} is newer than this release")
    return _DTYPES[name]


def check_for_engine(config: Message) -> None:
    """Refuse what only a Python model or an ensemble can have."""
    batching, known = config.sequence_batching, [CONFIG_TYPES[each] for each in DTYPES.values()]
    typed = [
        *[(f"input {each.name!r}", each) for each in config.input],
        *[(f"output {each.name!r}", each) for each in config.output],
        *[
            (f"control_input {i.name!r}", each)
            for i in batching.control_input
            for each in i.control
        ],
        *[(f"state {each.input_name!r}", each) for each in batching.state],
        *[
            (f"{name!r} of model_warmup {sample.name!r}", given)
            for sample in config.model_warmup
            for name, given in sample.inputs.items()
        ],
    ]
    for about, tensor in typed:
        if tensor.data_type and (name := CONFIG_TYPES[dtype_of(tensor, about)]) not in known:
            raise InvalidModel(
                f"data_type {name} of {about} is refused: an engine's types are {', '.join(known)}"
            )
    for index, tensor in enumerate(config.input):
        if tensor.optional:
            raise InvalidModel(
                f"input[{index}].optional is refused: an engine needs every input in every request."
            )
        if tensor.allow_ragged_batch:
            raise InvalidModel(f"input[{index}].allow_ragged_batch is refused: {RAGGED}.")


def shape_of(dims: Iterable[int], about: str, *, fixed: bool = False) -> Shape:
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise InvalidModel(f"{about} has {len(shape)} axes, and the most is {MAX_RANK}")
    if not all(0 <= size < 2**31 or (size == -1 and not fixed) for size in shape):
        sizes = "fixed sizes" if fixed else "sizes, or -1 for any size"
        raise InvalidModel(f"the dims of {about} must be {sizes}, got {list(shape)}")
    return shape


def check_names(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if not name:
            raise InvalidModel(f"every {kind} needs a name")
        if count > 1:
            raise InvalidModel(f"{kind} {name!r} is declared {count} times")


def declared(config: Message, kind: str) -> tuple[DeclaredTensor, ...]:
    """The kind is "input" or "output"."""
    tensors = getattr(config, kind)
    check_names(kind, (tensor.name for tensor in tensors))
    return tuple(_tensor(t, f"{kind} {t.name!r}", config.max_batch_size) for t in tensors)


def _tensor(tensor: Message, about: str, max_batch_size: int) -> DeclaredTensor:
    if tensor.is_shape_tensor and max_batch_size:
        raise InvalidModel(
            f"is_shape_tensor of {about} is refused with a max_batch_size, since the size of the "
            "batch is not put before its values. Set max_batch_size to 0."
        )
    dims, reshape = shape_of(tensor.dims, about), None
    if tensor.HasField("reshape"):
        if not dims:
            raise InvalidModel(f"{about} has a reshape, so it needs dims")
        reshape = shape_of(tensor.reshape.shape, f"the reshape of {about}")
        if _runs(dims) != _runs(reshape):
            raise InvalidModel(f"{about} cannot be reshaped from {list(dims)} to {list(reshape)}")
    dtype = dtype_of(tensor, about) if tensor.data_type else None
    return DeclaredTensor(tensor.name, dtype, dims, reshape, getattr(tensor, "optional", False))


def _runs(shape: Shape) -> list[int]:
    """The number of elements before, between and after the dynamic axes. A reshape keeps each."""
    runs = [1]
    for size in shape:
        if size == -1:
            runs.append(1)
        else:
            runs[-1] *= size
    return runs


def labels_of(folder: Path, config: Message) -> dict[str, tuple[str, ...]]:
    """A label is a line. An empty line keeps its place, for its number is the class."""
    labels = {}
    for output in config.output:
        if output.label_filename:
            path = files.inside(folder, output.label_filename, "label_filename")
            text = files.read_text(path, MAX_LABELS)
            labels[output.name] = tuple(text.removesuffix("\n").split("\n")) if text else ()
    return labels


class Allowance:
    """Bounds the arrays that a few lines of configuration can ask for."""

    def __init__(self, most: int = 1 << 30) -> None:
        self._most = self._left = most

    def take(self, shape: Shape, dtype: np.dtype[Any], about: str) -> None:
        self._left -= math.prod(size or 1 for size in shape) * dtype.itemsize
        if self._left < 0:
            raise InvalidModel(f"with {about}, the model's own data is over {self._most:,} bytes")


def read_array(path: Path, shape: Shape, dtype: np.dtype[Any], about: str) -> NDArray[Any]:
    """Raw elements, in row-major order. As in Triton, the file may have more than are needed."""
    size = math.prod(shape) * dtype.itemsize
    data = files.read_bytes(path, size)
    if data.startswith(b"\x93NUMPY"):
        raise InvalidModel(f"{path} is an .npy file, but {about} needs raw data, as from tofile()")
    if len(data) < size:
        raise InvalidModel(f"{about} needs {size:,} bytes, but {path} has {len(data):,}")
    return np.frombuffer(data, dtype).reshape(shape)
