"""Converts the kinds of tensor that ``infer`` takes, and makes the errors for any other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import Error, InvalidInput, InvalidType
from trt_async.events import Shape
from trt_async.models.signature import Signature, TensorSpec
from trt_async.owners.journal import describe
from trt_async.tensors import dlpack
from trt_async.tensors.device_array import DeviceArray, Keeper


@dataclass(frozen=True)
class Importer:
    keeper: Keeper  # It owns the harness's own device outputs.
    device: tuple[int, int]
    intake: Callable[[], int]
    pool: object
    find_pinned: Callable[[int, int], int]

    def convert(self, spec: TensorSpec, given: Any) -> Any:
        """A NumPy array for what is on the host, and a ``Borrowed`` for what is on the device."""
        tensor: Any
        if type(given) is DeviceArray and given._keeper is self.keeper:
            tensor = given._borrow()
        elif isinstance(given, (np.ndarray, np.generic)):
            tensor = np.asarray(given)
        elif hasattr(given, "__dlpack__"):
            try:
                tensor = self._borrow(spec, given)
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
        if tensor.dtype != spec.dtype:
            if type(tensor) is np.ndarray and tensor.dtype == spec.dtype.newbyteorder():
                return tensor.astype(spec.dtype)
            wrong = f"input {spec.name!r} has the type {tensor.dtype}, expected {spec.dtype}"
            raise InvalidType(wrong)
        return tensor

    def _borrow(self, spec: TensorSpec, given: Any) -> Any:
        """This runs in the caller's task, where the producer's current stream is the right one."""
        exchange = dlpack.exchange_of(type(given))  # type: ignore[arg-type]
        tensor = exchange.borrow(given, self.device) if exchange else None
        if tensor is not None and tensor.strides is None:
            return tensor
        device = tuple(map(int, given.__dlpack_device__()))
        if device[0] in (dlpack.CPU, dlpack.PINNED):
            tensor = dlpack.borrow(given.__dlpack__())
            is_pinned = device[0] == dlpack.PINNED and tensor.strides is None and tensor.nbytes
            if is_pinned and (on_device := self.find_pinned(tensor.address, tensor.nbytes)):
                tensor.host, tensor.address, tensor.pool = tensor.address, on_device, self.pool
            return np.asarray(tensor).view(tensor.dtype)
        # Every GPU can read managed memory, and DLPack gives it no device's number.
        if device != self.device and (device[0], self.device[0]) != (dlpack.MANAGED, dlpack.CUDA):
            raise InvalidInput(
                f"input {spec.name!r} is on the DLPack device {device}, "
                f"expected the host or {self.device}"
            )
        intake = self.intake()
        tensor = dlpack.borrow(given.__dlpack__(stream=intake))
        if tensor.strides is not None:  # Only the producer has kernels to make it contiguous.
            dense = given.contiguous() if hasattr(given, "contiguous") else given.copy()
            tensor = dlpack.borrow(dense.__dlpack__(stream=intake))
        if tensor.strides is not None:
            raise InvalidInput(f"input {spec.name!r} is on the GPU, and must be contiguous")
        tensor.streams = (intake,)
        return tensor

    def in_place(self, array: NDArray[Any]) -> "NDArray[Any] | dlpack.Borrowed":
        """The array as the GPU finds it, if it is a contiguous part of pinned memory."""
        owner: Any = array.base
        if type(owner) is np.ndarray:
            owner = owner.base
        if type(owner) is not dlpack.Borrowed or owner.pool is not self.pool:
            return array
        offset, size = (host := array.ctypes.data) - owner.host, array.nbytes
        if not (array.flags.c_contiguous and size and 0 <= offset <= owner.nbytes - size):
            return array
        where = (owner.address + offset, array, owner.allocation, (), host, self.pool, size)
        return dlpack.Borrowed(array.dtype, array.shape, None, *where)

    def example(self, signature: Signature, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Check an example's names and types as a request's are checked, and copy it."""
        if not isinstance(inputs, Mapping) or set(inputs) != set(signature.inputs):
            raise wrong_names(signature, inputs)
        arrays = {name: self.convert(spec, inputs[name]) for name, spec in signature.inputs.items()}
        if any(type(tensor) is dlpack.Borrowed for tensor in arrays.values()):
            raise InvalidType("the tensors must be on the host")
        return {name: np.array(arrays[name], spec.dtype) for name, spec in signature.inputs.items()}


def values_of(spec: TensorSpec, tensor: Any) -> Shape:
    """Return a shape tensor's values."""
    if type(tensor) is dlpack.Borrowed:
        raise InvalidInput(f"input {spec.name!r} is a shape tensor, and must be on the host")
    if tensor.shape != spec.shape:
        raise InvalidInput(
            f"input {spec.name!r} has the shape {tensor.shape}, expected {spec.shape}"
        )
    return tuple(tensor.reshape(-1).tolist())


def extents_of(signature: Signature, arrays: Mapping[str, Any]) -> dict[str, Shape]:
    """The shape of each of these inputs or, for a shape tensor, its values."""
    return {
        name: values_of(spec, arrays[name]) if spec.is_shape_tensor else arrays[name].shape
        for name, spec in signature.inputs.items()
        if name in arrays
    }


def wrong_names(signature: Signature, inputs: object) -> Error:
    names = list(signature.inputs)
    if not isinstance(inputs, Mapping):
        return InvalidType(f"inputs is a {type(inputs).__name__}, expected a dict of {names}")
    faults = {
        "missing": [name for name in names if name not in inputs],
        "unknown": [name for name in inputs if name not in names][:16],
    }
    found = ", ".join(f"{fault} {which}" for fault, which in faults.items() if which)
    return InvalidInput(f"wrong inputs: {found}; expected {names}")
