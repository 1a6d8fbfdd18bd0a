"""Triton's ``Tensor``, and its types. Here a tensor is always on the host."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import dlpack, messages
from .channel import Buffer
from .errors import TritonModelException
from .texts import plain

#: By the protocol's names. Triton numbers them in this order, from 1.
_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{name.upper(): getattr(np, name) for name in ("uint8", "uint16", "uint32", "uint64")},
    **{name.upper(): getattr(np, name) for name in ("int8", "int16", "int32", "int64")},
    **{f"FP{bits}": getattr(np, f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.object_,
}
_NUMBERS = {name: number for number, name in enumerate([*_TYPES, "BF16"], 1)}
_DATATYPES = {np.dtype(kind): name for name, kind in _TYPES.items()}

TRITON_STRING_TO_NUMPY = {
    "TYPE_" + name.replace("BYTES", "STRING"): kind for name, kind in _TYPES.items()
} | {"TYPE_BOOL": bool}


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return next((kind for name, kind in _TYPES.items() if _NUMBERS[name] == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    return _NUMBERS.get(_datatype_of(np.dtype(data_type)))


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes:
    parts: list[bytes] = []
    for element in input_tensor.ravel().tolist():
        data = element if isinstance(element, bytes) else str(element).encode()
        parts += (len(data).to_bytes(4, "little"), data)
    return b"".join(parts)


def deserialize_bytes_tensor(encoded_tensor: Any) -> NDArray[np.object_]:
    data, elements, end = bytes(encoded_tensor), [], 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        elements.append(data[start:end])
    if end != len(data):
        raise TritonModelException("the last element of a BYTES tensor is cut short")
    return np.array(elements, object)


def _datatype_of(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "SU":
        return "BYTES"
    return _DATATYPES.get(dtype) or ("BF16" if dtype.name == "bfloat16" else "")


class Tensor:
    def __init__(self, name: str, numpy_array: NDArray[Any]) -> None:
        if not (isinstance(name, str) and name):
            raise TritonModelException(f"a tensor's name cannot be {name!r}")
        array = np.asarray(numpy_array, order="C")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if not (datatype := _datatype_of(array.dtype)):
            raise TritonModelException(f"tensor {name!r} is of {array.dtype}, which Triton lacks")
        self._name, self._array, self._datatype = plain(name), array, datatype

    @classmethod
    def from_dlpack(cls, name: str, dlpack_tensor: Any) -> "Tensor":
        array, is_bf16 = dlpack.copy_of(dlpack_tensor)
        tensor = cls(name, array)
        tensor._datatype = "BF16" if is_bf16 else tensor._datatype
        return tensor

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}, {self._datatype}{self.shape()}>"

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return _NUMBERS[self._datatype]

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> NDArray[Any]:
        if self._datatype == "BF16":
            raise TritonModelException("NumPy has no type for BF16, so use to_dlpack")
        return self._array

    def to_dlpack(self) -> object:
        if self._datatype == "BYTES":
            raise TritonModelException("DLPack has no type for BYTES, so use as_numpy")
        if self._datatype == "BF16":
            return dlpack.lend(self._array.view(np.uint16), is_bf16=True)
        return dlpack.lend(self._array, is_bf16=False)

    def __dlpack__(self, stream: object = None) -> object:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0


def checked(tensors: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(tensors)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"expected a Tensor, got {type(tensor).__name__}")
    return tensors


def pack(tensors: Iterable[Tensor], buffers: list[Buffer]) -> list[messages.Tensor]:
    """Describe the tensors, and add their data to ``buffers``."""
    packed = []
    for tensor in tensors:
        array = tensor._array
        packed.append((tensor._name, tensor._datatype, array.shape, len(buffers)))
        if tensor._datatype == "BYTES":
            buffers.append(np.frombuffer(serialize_byte_tensor(array), np.uint8))
        else:
            buffers.append(array.ravel().view(np.uint8))
    return packed


def unpack(packed: Iterable[messages.Tensor], buffers: list[Buffer]) -> list[Tensor]:
    tensors = []
    for name, datatype, shape, index in packed:
        data = buffers[index]
        if datatype == "BYTES":
            array = deserialize_bytes_tensor(data.data)
        else:  # Models change their inputs in place.
            array = (data if data.flags.writeable else data.copy()).view(_TYPES.get(datatype, "H"))
        tensor = Tensor.__new__(Tensor)
        tensor._name, tensor._array, tensor._datatype = name, array.reshape(shape), datatype
        tensors.append(tensor)
    return tensors
