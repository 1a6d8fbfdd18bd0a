"""DLPack, read and written with ctypes. The structures are those of dlpack.h.

``cuda.core`` can read DLPack too. It would not serve the dry-run backend, which has no CUDA.
"""

import ctypes
import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
from msgspec import Struct

from trt_async.events import Shape
from trt_async.owners.memory import open_capsule

CPU = 1
CUDA = 2
PINNED = 3
MANAGED = 13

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


class Borrowed(Struct, eq=False):
    """A tensor at an address that the GPU can reach. ``keeper`` keeps its memory alive."""

    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape | None  # In elements. None means row by row, with no gaps.
    address: int
    keeper: object
    allocation: int = 0  # The id of its allocation or block, if that is in our own ledger.
    streams: tuple[int, ...] = ()  # Streams on which another library may still be writing to it.
    host: int = 0  # Its address on the host, if it is in pinned memory.
    pool: object = None  # The pool of the harness for whose GPU it is pinned.
    nbytes: int = -1

    def __post_init__(self) -> None:
        if self.nbytes < 0:
            self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<Borrowed {self.dtype}{list(self.shape)}>"  # With no address.

    @property
    def __array_interface__(self) -> dict[str, Any]:
        size = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.host or self.address, False),
            "shape": self.shape,
            "typestr": f"<u{size}" if size <= 8 else self.dtype.str,
            "strides": self.strides and tuple(stride * size for stride in self.strides),
        }


def borrow(capsule: object) -> Borrowed:
    """The capsule is never marked as consumed, so its own destructor gives the tensor back."""
    return _describe(_open(capsule), capsule)


def _describe(tensor: _Tensor, keeper: object) -> Borrowed:
    dtype = _DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise BufferError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
    rank, steps, data = tensor.ndim, tensor.strides, tensor.data or 0
    shape = tuple(tensor.shape[:rank])
    strides = tuple(steps[:rank]) if steps else None
    if not data and 0 not in shape:
        raise BufferError("it has no memory")
    if strides is not None and _is_dense(shape, strides):
        strides = None
    return Borrowed(dtype, shape, strides, data + tensor.byte_offset, keeper)


@functools.lru_cache(1024)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(strides)
    )


class _ExchangeTable(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Tensor))),
        (
            "current_stream",
            ctypes.PYFUNCTYPE(
                ctypes.c_int, ctypes.c_int, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)
            ),
        ),
    )


class Exchange:
    """A library's C exchange API. For PyTorch it is several times as quick as ``__dlpack__``."""

    def __init__(self, table: _ExchangeTable) -> None:
        self._describe, self._current_stream = table.describe, table.current_stream

    def borrow(self, given: object, device: tuple[int, int]) -> Borrowed | None:
        """Return the tensor with its library's current stream, or None if on another device."""
        tensor, stream = _Tensor(), ctypes.c_void_p()
        if self._describe(given, tensor) or (tensor.device_type, tensor.device_id) != device:
            return None
        if self._current_stream(device[0], device[1], stream):
            return None
        borrowed = _describe(tensor, given)
        borrowed.streams = (stream.value or 0,)
        return borrowed


@functools.lru_cache(64)
def exchange_of(kind: type) -> Exchange | None:
    try:
        capsule = kind.__dlpack_c_exchange_api__  # type: ignore[attr-defined]
        table = _ExchangeTable.from_address(open_capsule(capsule, b"dlpack_exchange_api"))
    except (AttributeError, ValueError):
        return None
    return Exchange(table) if table.major == 1 and table.describe else None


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
