"""DLPack for the tensors that NumPy will not take or give: bf16, and those on a GPU."""

import ctypes
import math
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import TritonModelException

CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_BFLOAT = 4
_KINDS = {0: "i", 1: "u", 2: "f", _BFLOAT: "u", 6: "b"}


class _Tensor(ctypes.Structure):
    """DLTensor, of dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> _Tensor:
    try:
        return _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            f"expected a DLPack tensor or an unused capsule, got {type(capsule).__name__}"
        ) from None


def lend(array: NDArray[Any], *, is_bf16: bool) -> object:
    """A capsule that shares the array. One of bf16 is kept as its bits."""
    capsule = (array if array.flags.writeable else array.copy()).__dlpack__()
    if is_bf16:
        _open(capsule).code = _BFLOAT
    return capsule


def copy_of(given: Any) -> tuple[NDArray[Any], bool]:
    """The tensor on the host, and whether it is of bf16."""
    capsule = given.__dlpack__() if hasattr(given, "__dlpack__") else given
    tensor = _open(capsule)  # It is left unused, so its own destructor gives the tensor back.
    if tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
        raise TritonModelException(f"DLPack's type {tensor.code} is not one of Triton's")
    shape = tuple(tensor.shape[: tensor.ndim])
    array = np.empty(shape, f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    if array.size:
        for axis, stride in enumerate(tensor.strides[: len(shape)] if tensor.strides else ()):
            if shape[axis] != 1 and stride != math.prod(shape[axis + 1 :]):
                raise TritonModelException("a DLPack tensor must be contiguous, in C's order")
        (kind, device), address = tensor.device, tensor.data + tensor.byte_offset
        if kind in (CPU, _PINNED):
            ctypes.memmove(array.ctypes.data, address, array.nbytes)
        elif kind in (_CUDA, _MANAGED):
            _copy_from_gpu(array, address, device)
        else:
            raise TritonModelException(f"DLPack's device {kind} is neither the CPU nor CUDA")
    return array, tensor.code == _BFLOAT


def _copy_from_gpu(array: NDArray[Any], address: int, ordinal: int) -> None:
    """A capsule does not say which stream wrote it, so this waits for them all."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise TritonModelException(f"cannot copy a tensor from the GPU: {name} gave {status}")

    call("cuDeviceGet", ctypes.byref(device), ordinal)
    with ExitStack() as undo:
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        undo.callback(call, "cuDevicePrimaryCtxRelease_v2", device)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(call, "cuCtxPopCurrent_v2", ctypes.byref(context))
        call("cuCtxSynchronize")
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        call("cuMemcpyDtoH_v2", host, ctypes.c_uint64(address), size)
