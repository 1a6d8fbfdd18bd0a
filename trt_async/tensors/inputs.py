"""The kinds of tensor that ``infer`` takes."""

from typing import Any

import numpy as np

from trt_async.backends.signature import TensorSpec
from trt_async.errors import Error, InvalidInput, InvalidType
from trt_async.execution.device import Resources
from trt_async.owners.journal import describe
from trt_async.tensors import dlpack
from trt_async.tensors.device_array import DeviceArray


def convert(shared: Resources, spec: TensorSpec, given: Any) -> Any:
    """A NumPy array for what is on the host, and a ``Borrowed`` for what is on the device."""
    tensor: Any
    if isinstance(given, np.ndarray | np.generic):
        tensor = np.asarray(given)
    elif isinstance(given, DeviceArray) and given._allocator is shared.allocator:
        tensor = given._borrow()
    elif hasattr(given, "__dlpack__"):
        try:
            tensor = _borrow(shared, spec, given)
        except Error:
            raise
        except Exception as error:
            unshared = f"input {spec.name!r} cannot be shared: {describe(error)}"
            raise InvalidType(unshared) from error
    else:
        raise InvalidType(
            f"input {spec.name!r} is a {type(given).__name__}, expected a NumPy array "
            f"or a DLPack tensor of {spec.dtype}"
        )
    if tensor.dtype != spec.dtype and tensor.dtype != spec.dtype.newbyteorder():
        raise InvalidType(f"input {spec.name!r} has the type {tensor.dtype}, expected {spec.dtype}")
    return tensor


def _borrow(shared: Resources, spec: TensorSpec, given: Any) -> Any:
    device = tuple(map(int, given.__dlpack_device__()))
    if device[0] in (dlpack.CPU, dlpack.PINNED):
        tensor = dlpack.borrow(given.__dlpack__())
        return np.asarray(tensor).view(tensor.dtype)
    if device != (own := shared.backend.import_device):
        raise InvalidInput(
            f"input {spec.name!r} is on the DLPack device {device}, expected the host or {own}"
        )
    # This runs in the caller's task, where the producer's current stream is the right one.
    intake = shared.intake.handle
    tensor = dlpack.borrow(given.__dlpack__(stream=intake))
    if tensor.strides is not None:  # The producer has the kernels to put that right.
        dense = given.contiguous() if hasattr(given, "contiguous") else given.copy()
        tensor = dlpack.borrow(dense.__dlpack__(stream=intake))
    if tensor.strides is not None:
        raise InvalidInput(f"input {spec.name!r} is on the GPU, and must be contiguous")
    return tensor
