"""CUDA streams and graphs. Closing ignores errors: after a fault, every call gives one."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.nvidia.driver import PinnedMemory, capturing, check, error_for, keeping_gil

_NOT_READY = 600
_SLEEPING = int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class CudaGraph:
    def __init__(self, executable: Any) -> None:
        self.executable = executable

    def close(self) -> None:
        cu.cuGraphExecDestroy(self.executable)


class _Mark:
    """Owns its event until the last stream that might follow it lets go."""

    def __init__(self) -> None:
        self.event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        weakref.finalize(self, cu.cuEventDestroy, self.event).atexit = False


class CudaStream:
    """``launch`` and ``done`` need no current context, so the loop's thread is never given one."""

    def __init__(self) -> None:
        self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._event = check(cu.cuEventCreate(_SLEEPING))
        self._mark = _Mark()
        self._hurry: Callable[[], bool] | None = None
        self.handle = int(self._stream)

    @contextmanager
    def hurried(self, when: Callable[[], bool]) -> Iterator[None]:
        self._hurry = when
        try:
            yield
        finally:
            self._hurry = None

    def _calls(self) -> Any:
        return keeping_gil() if self._hurry and self._hurry() else cu

    def copy_in(self, address: int, host: PinnedMemory, offset: int, size: int) -> None:
        for before, source, length in host.pieces(offset, size):
            check(self._calls().cuMemcpyHtoDAsync(address + before, source, length, self._stream))

    def copy_out(self, address: int, host: PinnedMemory, offset: int, size: int) -> None:
        for before, target, length in host.pieces(offset, size):
            check(self._calls().cuMemcpyDtoHAsync(target, address + before, length, self._stream))

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            check(cu.cuMemcpyDtoDAsync(target, source, size, self._stream))

    def wait(self, other: "CudaStream") -> None:
        check(cu.cuEventRecord(self._event, other._stream))
        check(cu.cuStreamWaitEvent(self._stream, self._event, 0))

    def mark(self) -> "_Mark":
        check(self._calls().cuEventRecord(self._mark.event, self._stream))
        return self._mark

    def follow(self, mark: "_Mark") -> None:
        check(self._calls().cuStreamWaitEvent(self._stream, mark.event, 0))

    def hold_back(self, handle: int) -> None:
        """Make a stream that is not ours wait for this one."""
        check(cu.cuEventRecord(self._event, self._stream))
        check(cu.cuStreamWaitEvent(handle, self._event, 0))

    def capture(self, submit: Callable[[], None]) -> CudaGraph:
        with capturing:
            check(cu.cuStreamBeginCapture(self._stream, _THREAD_LOCAL))
            try:
                submit()
            except BaseException:
                failed, graph = cu.cuStreamEndCapture(self._stream)
                if not failed:
                    cu.cuGraphDestroy(graph)
                raise
            graph = check(cu.cuStreamEndCapture(self._stream))
        try:
            return CudaGraph(check(cu.cuGraphInstantiate(graph, 0)))
        finally:
            cu.cuGraphDestroy(graph)

    def launch(self, graph: CudaGraph) -> None:
        (code,) = self._calls().cuGraphLaunch(graph.executable, self._stream)
        if code:
            raise error_for(code)

    def done(self) -> bool:
        (code,) = cu.cuStreamQuery(self._stream)
        if code == _NOT_READY:
            return False
        if code:
            raise error_for(code)
        return True

    def synchronize(self) -> None:
        # cuStreamSynchronize would spin.
        check(self._calls().cuEventRecord(self._event, self._stream))
        check(cu.cuEventSynchronize(self._event))

    def close(self) -> None:
        cu.cuEventDestroy(self._event)
        cu.cuStreamDestroy(self._stream)
