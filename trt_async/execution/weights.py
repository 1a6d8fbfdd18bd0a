"""Moves an engine's weights to the host and back. Their addresses stay, and so do its graphs."""

import contextlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import DeviceFault, InferenceError, OutOfMemory
from trt_async.execution.device import Device
from trt_async.execution.pool import Lease
from trt_async.execution.streams import Allocations, RecordedStream
from trt_async.owners.allocator import Block


class Weights:
    """Only the replica's worker uses it. The GPU is done with each move by the time it returns."""

    def __init__(self, device: Device, allocations: Allocations) -> None:
        self._device = device
        self._blocks = device.allocator.pageable(allocations)
        self.size = sum(block.size for block in self._blocks)
        #: They are kept while it is resident, so that most page-outs need copy nothing.
        self._copies: dict[Block, Lease | NDArray[np.uint8]] = {}
        self._stream: RecordedStream | None = None

    def page_out(self, *, save: bool) -> None:
        """If this raises, they are still on the GPU, or the GPU has failed."""
        if save:
            try:
                for block in self._blocks:
                    self._save(block)
            except MemoryError:
                raise OutOfMemory("the host has no memory for a copy of the weights") from None
            finally:
                self._on_stream().synchronize()
        try:
            for block in self._blocks:
                self._device.allocator.page_out(block)
        except InferenceError as error:  # Nobody can say now which of them may be used.
            raise DeviceFault(
                f"weights cannot be unmapped: {error}. Restart the process."
            ) from error

    def page_in(self, mapped: Callable[[], None]) -> None:
        """Call ``mapped`` while the copy is under way. If this raises, they are still paged out."""
        allocator, stream = self._device.allocator, self._on_stream()
        try:
            allocator.page_in(self._blocks)
        except OutOfMemory:
            if not self._device.outputs.flush():
                raise
            allocator.page_in(self._blocks)
        try:
            for block in self._blocks:
                self._restore(block, stream)
            mapped()
            stream.synchronize()
        except BaseException:
            with contextlib.suppress(InferenceError, DeviceFault):
                stream.synchronize()
            self.page_out(save=False)
            raise

    def _on_stream(self) -> RecordedStream:
        """It has one of its own, so that the copy overlaps the batches of other engines."""
        self._stream = self._stream or self._device.new_stream()
        return self._stream

    def _save(self, block: Block) -> None:
        device, stream = self._device, self._on_stream()
        if (copy := self._copies.get(block)) is None:
            with device.occupying_driver(), contextlib.suppress(OutOfMemory):
                copy = device.pool.lease(block.size, "weights", may_pin=True)
        if isinstance(copy, Lease):
            self._copies[block] = copy
            raw = stream.submit("copy", (block.id, copy.id), (copy.id,))
            raw.copy_out(block.address, copy.host, block.size)
        else:
            copy = self._copies[block] = np.empty(block.size, np.uint8) if copy is None else copy
            stream.submit("copy", (block.id,), ()).read(block.address, copy)

    def _restore(self, block: Block, stream: RecordedStream) -> None:
        if isinstance(copy := self._copies[block], Lease):
            raw = stream.submit("copy", (block.id, copy.id), (block.id,))
            raw.copy_in(block.address, copy.host, block.size)
        else:
            stream.submit("copy", (block.id,), (block.id,)).write(block.address, copy)

    def close(self) -> None:
        self._copies.clear()
        if self._stream:
            self._stream.raw.close()
