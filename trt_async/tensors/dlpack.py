"""DLPack capsules, read and written with ctypes. The structures are those of dlpack.h."""

import ctypes
import math
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from trt_async.events import Shape
from trt_async.owners.memory import open_capsule

CPU = 1
PINNED = 3

_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}  # bf16 is of NumPy's kind "V".
_DTYPES = {
    (_CODES[dtype.kind], dtype.itemsize * 8): dtype
    for dtype in map(np.dtype, [*"?bhiqBHIQefdFD", ml_dtypes.bfloat16])
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _open(capsule: object) -> _Tensor:
    return _Tensor.from_address(open_capsule(capsule, b"dltensor"))


@dataclass(frozen=True, slots=True)
class Borrowed:
    """Somebody else's tensor, which lives at least as long as this does."""

    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape | None  # In elements. None means row by row, with no gaps.
    address: int = field(repr=False)
    keeper: object = field(repr=False)
    allocation: int = 0  # Its id, if it is in our own ledger.
    #: The streams of the libraries that it has been shared with, which may be writing to it.
    unordered: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __array_interface__(self) -> dict[str, Any]:
        size = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": f"<u{size}" if size <= 8 else self.dtype.str,
            "strides": self.strides and tuple(stride * size for stride in self.strides),
        }


def borrow(capsule: object) -> Borrowed:
    """The capsule is never marked as consumed, so its own destructor gives the tensor back."""
    tensor = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise BufferError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else ()
    dense = 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(strides)
    )
    address = (tensor.data or 0) + tensor.byte_offset
    return Borrowed(dtype, shape, None if dense else strides, address, capsule)


def lend(tensor: Borrowed, device: tuple[int, int]) -> object:
    """A capsule that keeps ``tensor`` alive.

    A consumer may call the deleter on any thread, at any time, so it should be C. NumPy has such
    a deleter: let it make the capsule, of an array that it never reads, and then put the device
    and the type right.
    """
    capsule = np.asarray(tensor).__dlpack__()
    described = _open(capsule)
    described.device_type, described.device_id = device
    described.code = _CODES[tensor.dtype.kind]
    return capsule
