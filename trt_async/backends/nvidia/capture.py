"""Making CUDA graphs without disturbing the rest of the process.

While any stream of a context is capturing, to wait for that whole context is an error, on every
thread. ``torch.cuda.synchronize()`` does just that to the primary context. So we capture on a
stream of a green context, which shares the primary one's memory and kernels, and has the whole GPU.
"""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.base import Stream
from trt_async.backends.nvidia.driver import Device, capturing, check
from trt_async.backends.nvidia.streams import CudaStream
from trt_async.errors import InferenceError

_THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

#: By device. Graphs may refer to their context, so they last as the process does.
_streams: dict[int, CudaStream] = {}


class CudaGraph:
    """Owns its executable graph."""

    def __init__(self, executable: Any) -> None:
        self.executable = executable

    def close(self) -> None:
        cu.cuGraphExecDestroy(self.executable)


def capture(device: Device, submit: Callable[[Stream], None]) -> CudaGraph:
    with capturing:
        if device.ordinal not in _streams:
            _streams[device.ordinal] = CudaStream(device, stream=_green_stream(device))
        stream = _streams[device.ordinal]
        check(cu.cuStreamBeginCapture(stream.handle, _THREAD_LOCAL))
        try:
            submit(stream)
        except BaseException:
            failed, graph = cu.cuStreamEndCapture(stream.handle)
            if not failed:
                cu.cuGraphDestroy(graph)
            raise
        graph = check(cu.cuStreamEndCapture(stream.handle))
    try:
        return CudaGraph(check(cu.cuGraphInstantiate(graph, 0)))
    finally:
        cu.cuGraphDestroy(graph)


def _green_stream(device: Device) -> Any:
    """None where there are no green contexts, as before CUDA 12.5."""
    try:
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        everything = check(cu.cuDeviceGetDevResource(device.handle, kind))
        description = check(cu.cuDevResourceGenerateDesc([everything], 1))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = check(cu.cuGreenCtxCreate(description, device.handle, flags))
        return check(
            cu.cuGreenCtxStreamCreate(context, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
        )
    except (InferenceError, RuntimeError):  # The second is for a function that the driver lacks.
        return None
