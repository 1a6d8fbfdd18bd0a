"""Triton's ``Tensor``, and its types. Here a tensor is always on the host."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import dlpack, messages
from .channel import Buffer, Outgoing, Pieces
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
        if not (datatype := _DATATYPES.get(array.dtype)):
            if not array.dtype.isnative:
                array = array.astype(array.dtype.newbyteorder())
            if not (datatype := _datatype_of(array.dtype)):
                raise TritonModelException(
                    f"tensor {name!r} is of {array.dtype}, which Triton lacks"
                )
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


def pack(alike: Sequence[Sequence[Tensor]], buffers: list[Outgoing]) -> list[messages.Tensor]:
    """Describe the tensors of like requests or responses, and add their data to ``buffers``."""
    packed = []
    for index, first in enumerate(alike[0]):
        packed.append((first._name, first._datatype, first._array.shape, len(buffers)))
        arrays = [tensors[index]._array for tensors in alike]
        if first._datatype == "BYTES":
            buffers += [np.frombuffer(serialize_byte_tensor(array), np.uint8) for array in arrays]
        else:
            buffers.append(Pieces(len(arrays) * first._array.nbytes, arrays))
    return packed


def unpack(
    packed: Iterable[messages.Tensor], buffers: list[Buffer], count: int
) -> list[list[Tensor]]:
    """The tensors of each of so many requests."""
    each: list[list[Tensor]] = [[] for _ in range(count)]
    for name, datatype, shape, index in packed:
        if datatype == "BYTES":
            stacked = deserialize_bytes_tensor(buffers[index].data).reshape((count, *shape))
        else:  # Models change their inputs in place.
            data = buffers[index] if buffers[index].flags.writeable else buffers[index].copy()
            stacked = np.ndarray((count, *shape), _TYPES.get(datatype, "H"), data)
        for position, tensors in enumerate(each):
            tensors.append(tensor := object.__new__(Tensor))
            tensor._name, tensor._array, tensor._datatype = name, stacked[position, ...], datatype
    return each
