"""Another GPU library, played on the dry-run backend: a DLPack producer and consumer."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trt_async.errors import InvalidInput
from trt_async.runtime.harness import Harness
from trt_async.tensors import dlpack

if TYPE_CHECKING:  # They need ONNX Runtime, which the rest of this package does not.
    from trt_async.backends.dry_run.backend import DryRunBackend
    from trt_async.backends.dry_run.device import DryRunStream


class ForeignStream:
    """A stream that the harness does not own. Like PyTorch's, its methods only queue their work.

    Hold it up with ``paused``, and any wait for it that is missing gives a wrong answer or a fault.
    """

    def __init__(self, harness: Harness) -> None:
        if harness.backend != "dry-run":
            raise InvalidInput("a ForeignStream needs the dry-run backend")
        self._backend = cast("DryRunBackend", harness._device.backend)
        self._stream = self._backend.stream()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stream.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing that is queued in the block runs before its end."""
        resumed = threading.Event()
        self._stream.put(resumed.wait)
        try:
            yield
        finally:
            resumed.set()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def produce(self, values: NDArray[Any]) -> "ForeignTensor":
        """A new device tensor, which holds zeros until this stream has written the values."""
        memory = self._backend.memory
        address = memory.allocate(max(values.nbytes, 1), 0, None)
        memory.view(address, values.nbytes).fill(0)
        borrowed = dlpack.Borrowed(values.dtype, values.shape, None, address, None)
        tensor = ForeignTensor(self._backend, self._stream, borrowed)
        weakref.finalize(tensor, memory.free, address, self._stream.handle)
        tensor.write(values)
        return tensor

    def consume(self, tensor: Any) -> "ForeignTensor":
        """Share a ``DeviceArray``, as ``torch.from_dlpack`` would on this stream."""
        capsule = tensor.__dlpack__(stream=self._stream.handle)
        return ForeignTensor(self._backend, self._stream, dlpack.borrow(capsule))


def _view(backend: "DryRunBackend", tensor: dlpack.Borrowed) -> NDArray[Any]:
    memory = backend.memory.view(tensor.address, tensor.nbytes)
    return memory.view(tensor.dtype).reshape(tensor.shape)


class ForeignTensor:
    """Work that has been queued does not keep it alive, just as a kernel would not."""

    def __init__(
        self, backend: "DryRunBackend", stream: "DryRunStream", borrowed: dlpack.Borrowed
    ) -> None:
        self._backend = backend
        self._stream = stream
        self._borrowed = borrowed

    def write(self, values: NDArray[Any]) -> None:
        content = np.array(values, self._borrowed.dtype).reshape(self._borrowed.shape)
        view = partial(_view, self._backend, replace(self._borrowed, keeper=None))
        self._stream.put(lambda: np.copyto(view(), content))

    def read(self) -> NDArray[Any]:
        """A host array, which has the values once the stream has been synchronized."""
        host = np.zeros(self._borrowed.shape, self._borrowed.dtype)
        view = partial(_view, self._backend, replace(self._borrowed, keeper=None))
        self._stream.put(lambda: np.copyto(host, view()))
        return host

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._backend.import_device

    def __dlpack__(self, *, stream: int) -> object:
        self._backend.memory.streams[stream].follow(self._stream.mark())
        at = self._borrowed
        lent = dlpack.Borrowed(at.dtype, at.shape, None, at.address, keeper=self)
        return dlpack.lend(lent, self._backend.import_device)
